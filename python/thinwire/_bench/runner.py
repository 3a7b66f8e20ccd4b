"""Runs a benchmark's ranks: on hosts made here, or as part of a job that the user has launched."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

from thinwire import _core
from thinwire._bench.report import Event, Section
from thinwire._cli.options import LIST, add_plot, explained, positive
from thinwire._launch import mpirun
from thinwire._launch.hosts import Hosts, HostsUnavailableError
from thinwire._base.units import describe_rate, parse_rate
from thinwire._launch.processes import launch

_ONE_HOST, _UNCAPPED = "none", "uncapped"
_LINK_HELP = (
    f"a cap such as 100mbit, {_UNCAPPED}, or {_ONE_HOST} for ranks on one host (default: 1gbit)"
)
EPILOG = (
    "To measure real hosts, start the same command on each with torchrun -m, mpirun or srun, and "
    "leave out --ranks and --link."
)


def add_options(parser: argparse.ArgumentParser, rounds: int) -> None:
    add = parser.add_argument
    add("-n", "--ranks", type=positive, metavar="N", help="each on a host of its own (default: 2)")
    add("--link", type=explained(_link), metavar="RATE", help=_LINK_HELP, **LIST)
    add("--rounds", type=positive, default=rounds, help=f"turns of each (default: {rounds})")
    add("--json", action="store_true", help="print JSON instead of tables")
    add_plot(parser, "the times", "thinwire-bench.png")
    parser.epilog = EPILOG


def _link(text: str) -> int | str:
    return text if text in (_ONE_HOST, _UNCAPPED) else parse_rate(text)


def run(
    arguments: argparse.Namespace, settings: dict[str, Any], *, wants_mpi: bool = False
) -> list[Section]:
    """The results, or none on a rank other than the first. A failure ends the process."""
    settings = settings | {"rounds": arguments.rounds}
    refuse = arguments.parser.error
    sections: list[Section] = []
    if _core.launched_size() > 1:
        from thinwire._bench import rank

        if arguments.ranks or arguments.link:
            refuse(
                "the launcher has chosen the ranks and their links: leave out --ranks and --link"
            )
        with _collecting(sections, {}, shown=_core.launched_rank() == 0) as hear:
            rank.measure(settings, hear)
        return sections

    if (ranks := arguments.ranks or 2) < 2:
        refuse("a benchmark needs at least 2 ranks")
    for link in dict.fromkeys(arguments.link or [parse_rate("1gbit")]):
        cap = link if isinstance(link, int) else None
        try:
            hosts = None if link == _ONE_HOST else Hosts(ranks, cap)
        except HostsUnavailableError as error:
            refuse(f"cannot make hosts here: {error}. --link {_ONE_HOST} needs none")
        where = {"link": describe_rate(cap) if cap else link, "cap": cap}
        with hosts or contextlib.nullcontext(), _collecting(sections, where) as hear:
            if status := _launch(settings, ranks, hosts, hear, wants_mpi):
                sys.exit(status)
    return sections


def _launch(
    settings: dict[str, Any],
    ranks: int,
    hosts: Hosts | None,
    hear: Callable[[Event], None],
    wants_mpi: bool,
) -> int:
    def on_output(rank: int, line: bytes) -> None:
        if line.startswith(b'{"event"'):
            hear(json.loads(line))
        else:
            print(f"[{rank}] {line.decode(errors='replace')}", end="", file=sys.stderr)

    command = [sys.executable, "-m", "thinwire._bench.rank", json.dumps(settings)]
    quiet = {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # It warns that our hosts have no names.
    with mpirun.starter(ranks, hosts) if wants_mpi else contextlib.nullcontext() as starter:
        if starter:
            return launch([*starter, *command], 1, environment=quiet, on_output=on_output)
    return launch(command, ranks, hosts=hosts, environment=quiet, on_output=on_output)


@contextlib.contextmanager
def _collecting(
    sections: list[Section], where: Section, *, shown: bool = True
) -> Iterator[Callable[[Event], None]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    live = shown and console.is_terminal
    with Progress(console=console, transient=True, refresh_per_second=2, disable=not live) as bars:
        bar = bars.add_task("Starting the ranks", total=None)

        def hear(event: Event) -> None:
            if event["event"] == "begin":
                title = f"{event['what']}, link {where['link']}" if where else event["what"]
                bars.reset(bar, description=title, total=event["rounds"])
                if not live:  # No bars move in a log file.
                    print(f"Measuring {title}", file=sys.stderr, flush=True)
            elif event["event"] == "round":
                bars.advance(bar)
            else:
                sections.append({"link": None, "cap": None} | where | event["section"])

        yield hear
