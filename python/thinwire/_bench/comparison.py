"""The comparisons of ``thinwire bench``: on hosts made here, or in a job that the user launched."""

from collections.abc import Callable
from typing import TypeAlias

import thinwire as tw
from thinwire._base.units import describe_rate, parse_rate
from thinwire._bench import runner
from thinwire._bench.report import Section
from thinwire._bench.runner import Event
from thinwire._bench.turns import Turns, is_installed_everywhere
from thinwire._launch import process_group
from thinwire._launch.hosts import Hosts

Benchmark: TypeAlias = Callable[[Turns], None]
"""Runs on every rank, so it must be possible to pickle it."""

ONE_HOST, UNCAPPED = "none", "uncapped"


def parse_link(text: str) -> int | str:
    """A cap in bits per second, `ONE_HOST` or `UNCAPPED`."""
    return text if text in (ONE_HOST, UNCAPPED) else parse_rate(text)


def on_this_machine(
    benchmark: Benchmark,
    rounds: int,
    ranks: int,
    link: int | str,
    *,
    mpi: bool = False,
    on_progress: Callable[[Event], None] = lambda _: None,
) -> list[Section]:
    """Starts the ranks behind ``link``, which is what `parse_link` returns."""
    cap = link if isinstance(link, int) else None
    where = {"link": describe_rate(cap) if cap else link, "cap": cap}
    hosts = None if link == ONE_HOST else Hosts(ranks, cap)
    arguments = (benchmark, rounds, where, runner.emit)
    return runner.run(
        _measure, *arguments, hosts=hosts, ranks=ranks, cores="pin", mpi=mpi, on_event=on_progress
    )


def in_launched_job(
    benchmark: Benchmark, rounds: int, on_progress: Callable[[Event], None]
) -> list[Section]:
    """Takes part as one rank. Only rank 0 gets progress and results."""
    with tw.init() as group:
        tell = on_progress if group.rank == 0 else lambda _: None
        sections = _measure(group, benchmark, rounds, {"link": None, "cap": None}, tell)
        return sections if group.rank == 0 else []


def _measure(
    group: tw.Group,
    benchmark: Benchmark,
    rounds: int,
    where: Section,
    tell: Callable[[Event], None],
) -> list[Section]:
    has_torch = is_installed_everywhere(group, "torch")
    obstacle = process_group.join(group) if has_torch else "it needs PyTorch"
    benchmark(turns := Turns(group, rounds, where, tell, obstacle))
    if not obstacle:
        process_group.leave()
    return turns.sections
