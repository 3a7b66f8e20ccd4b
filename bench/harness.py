"""What the benchmarks share: capped hosts, the bytes that leave them, and verdicts."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import thinwire as tw
from thinwire._bench import timing
from thinwire._bench.report import Section
from thinwire._launch.hosts import Hosts, interface_bytes_sent
from thinwire._base.units import parse_rate
from thinwire._launch.processes import launch


def _bytes_sent() -> int:
    return interface_bytes_sent(os.environ["GLOO_SOCKET_IFNAME"]) if is_rank() else 0


take_turns = partial(timing.take_turns, bytes_sent=_bytes_sent)


def verdict(value: float, at_least: float | None = None, at_most: float | None = None) -> str:
    if at_least is not None:
        return f"target ≥ {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        return f"target ≤ {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
    return ""


def plot_path(name: str) -> Path:
    folder = Path(__file__).parents[1] / "build" / "plots"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{name}.png"


def thinwire_bench(options: str) -> list[Section]:
    """The results of the command that users run."""
    command = [sys.executable, "-m", "thinwire", "bench", *options.split(), "--json"]
    sections: list[Section] = json.loads(subprocess.check_output(command))["sections"]
    return sections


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
