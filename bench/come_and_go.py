"""Trains on four hosts at a link ratio of 100, while they are killed, frozen, slowed and cut off.

The last host is behind a NAT, except under torchft, whose hosts must all reach each other.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import come_and_go_hosts as hosts_script
import thinwire as tw
from come_and_go_hosts import LIGHTHOUSE_PORT, PORT, STEP_SECONDS, make_model
from harness import verdict
from thinwire._base.units import describe_rate, describe_traffic
from thinwire._launch.internet import Internet
from thinwire.demo._training import BATCH

HOSTS, VICTIM, KILL_PERIOD = 4, 2, 30
SURVIVORS = [index for index in range(HOSTS) if index != VICTIM]
ENVIRONMENT = {
    "THINWIRE_SECRET": tw.make_secret(),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": Internet.INTERFACE,
    "HF_HUB_OFFLINE": "1",
    "RUST_LOG": "error",
}


class Host:
    """A process of ``come_and_go_hosts``, and what it has reported."""

    def __init__(self, command: list[str]) -> None:
        self.steps: list[dict[str, Any]] = []
        self.end: dict[str, Any] = {}
        self.started = time.monotonic()
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=os.environ | ENVIRONMENT
        )
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self) -> None:
        for line in self.process.stdout or ():
            if line.startswith('{"time"'):
                fields = json.loads(line)
                self.end.update(fields) if "digest" in fields else self.steps.append(fields)

    def wait(self, seconds: float = 600) -> dict[str, Any]:
        self._reader.join(seconds)
        assert self.end, "a host has not ended"
        return self.end

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def step_times(self) -> list[float]:
        return [b["time"] - a["time"] for a, b in itertools.pairwise(self.steps)]


class Run(contextlib.ExitStack):
    def __init__(self, ratio: float, *, nat: bool = True, rate: int | None = None) -> None:
        super().__init__()
        # A ring sends 1.5 times the gradients, and TCP's headers add 4%.
        nbytes = 1.04 * 1.5 * sum(p.nbytes for p in make_model().parameters())
        self.rate = rate or round(8 * nbytes / ((ratio - 1) * STEP_SECONDS))
        self.internet = internet = self.enter_context(Internet(HOSTS, self.rate))
        self._places = [internet.place(index) for index in range(HOSTS)]
        if nat:
            self._places[-1] = internet.behind_nat(HOSTS - 1)
        self.entries = [f"{internet.address(index)}:{PORT}" for index in range(2)]

    def start(self, index: int, name: str, *arguments: object) -> Host:
        command = [sys.executable, hosts_script.__file__, json.dumps([name, arguments])]
        host = Host(self.internet.command_at(self._places[index], command))
        self.callback(host.kill)
        return host

    def start_all(self, samples: int, slowdown: float = 1) -> list[Host]:
        return [
            self.start(index, "thinwire", self.entries, samples, slowdown if index == VICTIM else 1)
            for index in range(HOSTS)
        ]


def wait_until(condition: Callable[[], object], seconds: float = 300) -> float:
    started = time.monotonic()
    while not condition():
        assert time.monotonic() < started + seconds, "it never happened"
        time.sleep(0.05)
    return time.monotonic() - started


def are_together(hosts: list[Host]) -> bool:
    """Whether all hosts have lately had the same round, with all of them in it."""
    recent = [{it["round"] for it in host.steps[-5:] if it["hosts"] == HOSTS} for host in hosts]
    return bool(set.intersection(*recent))


def rate_of(hosts: Iterable[Host]) -> float:
    """Steps a second, of each host."""
    return statistics.mean(1 / statistics.mean(host.step_times()) for host in hosts)


def print_longest_delay(hosts: Iterable[Host]) -> None:
    delay = max(max(times := host.step_times()) - statistics.median(times) for host in hosts)
    print(f"  longest step {delay:.2f} s over the usual  {verdict(delay, at_most=1)}", flush=True)


def have_equal_bits(hosts: Iterable[Host]) -> bool:
    return len({host.wait()["digest"] for host in hosts}) == 1


def churn(
    hosts: list[Host], restart: Callable[[], Host], goes_on: Callable[[], bool]
) -> Iterator[Host]:
    """Kills and restarts one host, without a checkpoint. Yields each of its finished lives."""
    while True:
        deadline = hosts[VICTIM].started + KILL_PERIOD
        wait_until(lambda: time.monotonic() > deadline or not goes_on())  # noqa: B023
        if not goes_on():
            return
        hosts[VICTIM].kill()
        yield hosts[VICTIM]
        hosts[VICTIM] = restart()


def samples_for(minutes: float, hosts: float) -> int:
    return round(60 * minutes * hosts * BATCH / STEP_SECONDS)


def compare_churn(ratio: float, minutes: float) -> None:
    samples = samples_for(minutes, 3.3)  # The restarted host trains for a part of its time.
    with Run(ratio) as run:
        calm = run.start_all(samples)
        calm_end, calm_rate = calm[0].wait(120 * minutes + 60), rate_of(calm[i] for i in SURVIVORS)
        print(f"{describe_rate(run.rate)}: {calm_end['choice']}")
        print(f"undisturbed: {calm_rate:.2f} steps/s, loss {calm_end['loss']:.4f}")
        print(f"  equal bits: {have_equal_bits(calm)}", flush=True)
    with Run(ratio) as run:
        hosts = run.start_all(samples)
        # A host that starts after the others have ended would begin a run of its own.
        last_kill = samples - samples_for(0.25, HOSTS)
        restart = partial(run.start, VICTIM, "thinwire", run.entries, samples)
        wait_until(lambda: hosts[0].steps)
        lives = list(churn(hosts, restart, lambda: hosts[0].steps[-1]["samples"] < last_kill))
        end, survivors = hosts[0].wait(), [hosts[index] for index in SURVIVORS]
        share, gap = rate_of(survivors) / calm_rate, 100 * (end["loss"] / calm_end["loss"] - 1)
        joins = [life.steps[0]["time"] - life.started for life in lives[1:] if life.steps]
        print(f"killed {len(lives)} times in {end['time'] - hosts[0].started:.0f} s")
        print(
            f"  {len(joins)} restarts trained again, after {statistics.median(joins or [0]):.1f} s"
        )
        print(f"  survivors' rate {share:.3f}  {verdict(share, at_least=0.9)}")
        print(f"  loss {end['loss']:.4f}, {gap:+.2f}%  {verdict(gap, at_most=2)}")
        print_longest_delay(survivors)
        print(f"  equal bits: {have_equal_bits(hosts)}")


def run_torchft(ratio: float, minutes: float, interval: int, *, kills: bool) -> float:
    with Run(ratio, nat=False) as run:
        internet, began = run.internet, time.monotonic()
        program = [str(Path(sys.executable).with_name("torchft_lighthouse")), "--min_replicas", "1"]
        first = internet.address(0)
        options = ["--bind", f"{first}:{LIGHTHOUSE_PORT}", "--join_timeout_ms", "3000"]
        run.callback(Host(internet.command(0, program + options)).kill)
        ends = began + 60 * minutes

        def start(index: int) -> Host:
            own = internet.address(index)
            return run.start(index, "torchft", own, first, interval, began, ends)

        hosts = list(map(start, range(HOSTS)))
        lives = list(churn(hosts, lambda: start(VICTIM), lambda: kills and time.monotonic() < ends))
        end, survivors = hosts[0].wait(60 * minutes + 300), [hosts[index] for index in SURVIVORS]
        rounds = f"{hosts[0].steps[-1]['round']} of {len(hosts[0].steps) // interval} rounds kept"
        print(f"torchft, every {interval} steps, killed {len(lives)} times: {rounds}")
        print(f"  {rate_of(survivors):.2f} steps/s, loss {end['loss']:.4f}")
        print_longest_delay(survivors)
        return rate_of(survivors)


def compare_slow_host(ratio: float) -> None:
    rates = []
    for slowdown in (1, 3):
        with Run(ratio) as run:
            hosts = run.start_all(samples_for(0.75, 3 + 1 / slowdown), slowdown)
            assert have_equal_bits(hosts)
            rates.append(rate_of(hosts[index] for index in SURVIVORS))
    share = rates[1] / rates[0]
    print(f"rate beside a slow host: {share:.3f}  {verdict(share, at_least=0.95)}")


def freeze_and_cut_off(ratio: float) -> None:
    with Run(ratio) as run:
        hosts = run.start_all(samples_for(2.5, HOSTS))
        wait_until(lambda: are_together(hosts) and len(hosts[-1].steps) > 100)
        hosts[VICTIM].process.send_signal(signal.SIGSTOP)
        time.sleep(10)
        hosts[VICTIM].process.send_signal(signal.SIGCONT)
        time.sleep(1)
        print(
            f"frozen for 10 s: together after {1 + wait_until(lambda: are_together(hosts)):.1f} s"
        )
        time.sleep(5)
        run.internet.cut_off([HOSTS - 1])
        time.sleep(60)
        run.internet.cut_off([])
        seconds = wait_until(lambda: are_together(hosts))
        print(f"cut off for 60 s: together after {seconds:.1f} s  {verdict(seconds, at_most=10)}")
        print(f"  equal bits: {have_equal_bits(hosts)}, loss {hosts[0].end['loss']:.4f}")
        print_longest_delay(hosts[index] for index in SURVIVORS)


def join_lora(model_name: str) -> None:
    import transformers

    transformers.AutoModelForCausalLM.from_pretrained(model_name)  # The hosts cannot reach the hub.
    with Run(0, rate=10**8) as run:
        first = run.start(0, "lora", run.entries, model_name, 300)
        wait_until(lambda: len(first.steps) > 20)
        late = run.start(HOSTS - 1, "lora", run.entries, model_name, 300)
        is_equal, start = have_equal_bits([first, late]), late.steps[0]
        share = 100 * start["received"] / late.end["model_bytes"]
        print(
            f"joining LoRA at step {start['step']} took {describe_traffic(start['received'])}, "
            f"{share:.2f}% of the model  {verdict(share, at_most=2)}; equal bits: {is_equal}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="churn, slow, outage, lora or torchft")
    parser.add_argument("--ratio", type=float, default=100)
    parser.add_argument("--minutes", type=float, default=10, help="of the runs with kills")
    parser.add_argument("--interval", type=int, default=100, help="torchft's local steps")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub id or a folder")
    given = parser.parse_args()
    parts = given.parts or ["churn", "slow", "outage", "lora", "torchft"]
    if "churn" in parts:
        compare_churn(given.ratio, given.minutes)
    if "slow" in parts:
        compare_slow_host(given.ratio)
    if "outage" in parts:
        freeze_and_cut_off(given.ratio)
    if "lora" in parts:
        join_lora(given.model)
    if "torchft" in parts:
        calm_rate = run_torchft(given.ratio, min(given.minutes, 1.5), given.interval, kills=False)
        share = run_torchft(given.ratio, given.minutes, given.interval, kills=True) / calm_rate
        print(f"  its survivors' rate is {share:.3f} of its own undisturbed rate")
