"""Runs a benchmark on simulated hosts, or inside a job that the user launched."""

from collections.abc import Callable
from typing import TypeAlias

import thinwire as tw
from thinwire._base.units import describe_rate, parse_rate
from thinwire._bench import runner
from thinwire._bench.context import BenchmarkContext, is_installed_everywhere
from thinwire._bench.report import Section
from thinwire._bench.runner import Event
from thinwire._launch import process_group
from thinwire._launch.hosts import Hosts

Benchmark: TypeAlias = Callable[[BenchmarkContext], None]
"""A function that runs on every rank. It must be picklable."""

ONE_HOST, UNCAPPED = "none", "uncapped"


def parse_link(text: str) -> int | str:
    """Parses ``--link`` into a rate limit in bits per second, `ONE_HOST` or `UNCAPPED`."""
    return text if text in (ONE_HOST, UNCAPPED) else parse_rate(text)


def run_locally(
    benchmark: Benchmark,
    rounds: int,
    ranks: int,
    link: int | str,
    *,
    mpi: bool = False,
    on_progress: Callable[[Event], None] = lambda _: None,
) -> list[Section]:
    """Runs ``benchmark`` on new ranks on this machine. ``link`` comes from `parse_link`."""
    cap = link if isinstance(link, int) else None
    link_info = {"link": describe_rate(cap) if cap else link, "cap": cap}
    hosts = None if link == ONE_HOST else Hosts(ranks, cap)
    arguments = (benchmark, rounds, link_info, runner.emit)
    return runner.run(
        _measure, *arguments, hosts=hosts, ranks=ranks, cores="pin", mpi=mpi, on_event=on_progress
    )


def run_in_launched_job(
    benchmark: Benchmark, rounds: int, on_progress: Callable[[Event], None]
) -> list[Section]:
    """Runs ``benchmark`` as one rank of a job. Only rank 0 gets progress events and results."""
    with tw.init() as group:
        notify = on_progress if group.rank == 0 else lambda _: None
        sections = _measure(group, benchmark, rounds, {"link": None, "cap": None}, notify)
        return sections if group.rank == 0 else []


def _measure(
    group: tw.Group,
    benchmark: Benchmark,
    rounds: int,
    link_info: Section,
    notify: Callable[[Event], None],
) -> list[Section]:
    has_torch = is_installed_everywhere(group, "torch")
    failure = process_group.join(group) if has_torch else "it needs PyTorch"
    benchmark(context := BenchmarkContext(group, rounds, link_info, notify, failure))
    if not failure:
        process_group.leave()
    return context.sections
