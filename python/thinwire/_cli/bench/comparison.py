"""The options, progress and tables that ``bench collectives`` and ``bench training`` share."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence

import thinwire as tw
from thinwire import _core
from thinwire._base.units import describe_rate
from thinwire._bench import comparison, report
from thinwire._bench.comparison import ONE_HOST, UNCAPPED, Benchmark, parse_link
from thinwire._bench.report import Row, Section
from thinwire._bench.runner import Event
from thinwire._cli.options import (
    MULTI_VALUE,
    add_import_option,
    add_plot_option,
    argument_type,
    positive_int,
)
from thinwire._cli.text import print_plot_path, print_table
from thinwire._launch.hosts import HostsUnavailableError

Cells = Callable[[Section, Row], dict[str, str]]
"""Returns the table cells that follow a row's time, keyed by column heading."""

_LINK_HELP = (
    f"a cap such as 100mbit, {UNCAPPED}, or {ONE_HOST} for ranks on one host (default: 1gbit)"
)


def add_options(parser: argparse.ArgumentParser, codecs: Sequence[str]) -> None:
    add = parser.add_argument
    add("--codec", type=argument_type(tw.Codec), help=f"default: {' '.join(codecs)}", **MULTI_VALUE)
    add_import_option(parser)
    add(
        "-n",
        "--ranks",
        type=positive_int,
        metavar="N",
        help="each on a host of its own (default: 2)",
    )
    add("--link", type=argument_type(parse_link), metavar="RATE", help=_LINK_HELP, **MULTI_VALUE)
    add("--rounds", type=positive_int, default=5, help="timing samples of each (default: 5)")
    add("--json", action="store_true", help="print JSON instead of tables")
    add_plot_option(parser, "the times", "thinwire-bench.png")
    parser.epilog = (
        "To measure real hosts, start the same command on each with torchrun -m, mpirun or srun, "
        "and leave out --ranks and --link."
    )


def run(arguments: argparse.Namespace, benchmark: Benchmark, mpi: bool = False) -> list[Section]:
    """Runs ``benchmark`` with a progress bar, and returns its results.

    The list is empty on every rank but rank 0. A failure exits the process.
    """
    from rich.console import Console
    from rich.progress import Progress

    usage_error, is_launched = arguments.parser.error, _core.launched_size() > 1
    if is_launched and (arguments.ranks or arguments.link):
        usage_error(
            "the launcher has chosen the ranks and their links: leave out --ranks and --link"
        )
    if (ranks := arguments.ranks or 2) < 2:
        usage_error("a benchmark needs at least 2 ranks")

    def show(event: Event) -> None:
        if not event:
            return bars.advance(bar)
        title = event["what"] + (f", link {event['link']}" if event["link"] else "")
        if not live:  # A log file cannot show a progress bar.
            print(f"Measuring {title}", file=sys.stderr, flush=True)
        return bars.reset(bar, description=title, total=event["rounds"])

    console, sections = Console(stderr=True), []
    live = console.is_terminal and _core.launched_rank() == 0
    with Progress(console=console, transient=True, refresh_per_second=2, disable=not live) as bars:
        bar = bars.add_task("Starting the ranks", total=None)
        if is_launched:
            return comparison.run_in_launched_job(benchmark, arguments.rounds, show)
        try:
            for link in dict.fromkeys(arguments.link or [parse_link("1gbit")]):
                sections += comparison.run_locally(
                    benchmark, arguments.rounds, ranks, link, mpi=mpi, on_progress=show
                )
        except HostsUnavailableError as error:
            usage_error(f"cannot make hosts here: {error}. --link {ONE_HOST} needs none")
    return sections


def print_results(
    sections: Sequence[Section],
    arguments: argparse.Namespace,
    cells: Cells,
    recommend: Callable[[Section], str],
    footnote: str,
) -> None:
    if not sections:  # Only rank 0 has results.
        return
    for section in sections:
        section["recommendation"] = recommend(section)
    if arguments.json:
        metadata = {"version": tw.__version__, "instruction_set": tw.instruction_set()}
        print(json.dumps(metadata | {"rounds": arguments.rounds, "sections": sections}, indent=2))
    else:
        for section in sections:
            _print_section(section, cells)
        print(
            "A time is the slowest rank's: the median, ± half the distance between the quartiles."
        )
        print(footnote)
        if arguments.plot:
            print_plot_path(arguments.plot)
        print("\nRecommendation")
        for section in sections:
            print(f"  {section['title']}\n    {section['recommendation']}")
    if arguments.plot:
        report.plot(sections, arguments.plot)


def _print_section(section: Section, cells: Cells) -> None:
    def line(row: Row) -> list[str]:
        digits = 1 if row["ms"] >= 2 else 3
        time = f"{row['ms']:.{digits}f} ± {row['spread_ms']:.{digits}f}"
        return [row["name"], time, *cells(section, row).values()]

    rows, rate = section["results"], section.get("bytes_per_second")
    print(section["title"] + (f" ({describe_rate(8 * rate)} measured)" if rate else ""))
    print_table(["", "ms", *cells(section, rows[0])], map(line, rows))
    for row in rows:
        if "explanation" in row:
            print(row["explanation"], end="\n\n")
