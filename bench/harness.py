"""What the benchmarks share: taking turns, the spread beside each figure, and capped hosts."""

import contextlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import thinwire as tw
from thinwire._hosts import Hosts, interface_bytes_sent, parse_rate
from thinwire._launch import launch


@dataclass
class Sample:
    seconds: list[float]
    sent: list[int]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def megabytes(self) -> float:
        return statistics.mean(self.sent) / 1e6

    def show(self, unit: str = "ms") -> str:
        """The median, and half the distance between the quartiles."""
        low, _, high = statistics.quantiles(self.seconds)
        scale = {"ms": 1e3, "us": 1e6}[unit]
        return f"{self.median * scale:7.1f} ± {(high - low) / 2 * scale:4.1f} {unit}"


def take_turns(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    *,
    before: Callable[[], object] = lambda: None,
    warm_up: int = 2,
) -> dict[str, Sample]:
    """Times each contender once per round, so that all see the same state of the machine."""
    samples = {name: Sample([], []) for name in contenders}
    for round_number in range(warm_up + rounds):
        for name, contender in contenders.items():
            before()
            sent, started = _bytes_sent(), time.perf_counter()
            contender()
            seconds = time.perf_counter() - started
            before()  # What was handed to the kernel has now left it.
            if round_number >= warm_up:
                samples[name].seconds.append(seconds)
                samples[name].sent.append(_bytes_sent() - sent)
    return samples


def verdict(value: float, at_least: float | None = None, at_most: float | None = None) -> str:
    if at_least is not None:
        return f"target ≥ {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        return f"target ≤ {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
    return ""


def is_rank() -> bool:
    """Whether this is one of the processes that ``run_ranks`` started."""
    return "BENCH_RANK" in os.environ


def run_ranks(
    ranks: int, link: str | None, arguments: Sequence[object] = (), ranks_per_host: int = 1
) -> None:
    """Runs the calling script again as each rank, on capped hosts or else on loopback."""
    hosts = Hosts(ranks // ranks_per_host, parse_rate(link)) if link else None
    with hosts or contextlib.nullcontext():
        status = launch(
            [sys.executable, sys.argv[0], *map(str, arguments)],
            ranks,
            hosts=hosts,
            environment={"BENCH_RANK": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"},
            on_output=lambda rank, line: _echo(line) if rank == 0 else None,
        )
    if status != 0:
        sys.exit(status)


def share_the_machine() -> None:
    """Each host takes itself for a whole machine. Gives it only its share of the cores."""
    tw.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


def _echo(line: bytes) -> None:
    print(line.decode(), end="", flush=True)


def _bytes_sent() -> int:
    return interface_bytes_sent(os.environ["GLOO_SOCKET_IFNAME"]) if is_rank() else 0
