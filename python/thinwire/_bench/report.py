"""A benchmark's results as tables, JSON and a plot."""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import thinwire as tw
from thinwire._cli.text import announce_plot
from thinwire._base.units import describe_rate

Event: TypeAlias = dict[str, Any]
Section: TypeAlias = dict[str, Any]
"""One comparison, with a row for each contender among its ``results``."""
Row: TypeAlias = dict[str, Any]

_PLOTS_ACROSS = 2


def times(section: Section) -> dict[str, float]:
    return {row["name"]: row["ms"] for row in section["results"]}


def title(what: str, section: Section) -> str:
    ranks, hosts, link = section["ranks"], section["hosts"], section["link"]
    if hosts == 1:
        return f"{what}, {ranks} ranks on one host"
    who = f"{hosts} hosts" if ranks == hosts else f"{ranks} ranks on {hosts} hosts"
    return f"{what}, {who}" + (
        "" if link is None else f" at {link}" if section["cap"] else f", {link}"
    )


def show(
    sections: Sequence[Section],
    arguments: argparse.Namespace,
    cells: Callable[[Section, Row], dict[str, str]],
    footnote: str,
) -> None:
    if not sections:  # Another rank has them.
        return
    if arguments.json:
        about = {"version": tw.__version__, "instruction_set": tw.instruction_set()}
        print(json.dumps(about | {"rounds": arguments.rounds, "sections": sections}, indent=2))
    else:
        for section in sections:
            _print_table(section, cells)
        print(
            "A time is the slowest rank's: the median, ± half the distance between the quartiles."
        )
        print(footnote)
        if arguments.plot:
            announce_plot(arguments.plot)
        print("\nRecommendation")
        for section in sections:
            print(f"  {section['title']}\n    {section['recommendation']}")
    if arguments.plot:
        plot(sections, arguments.plot)


def _print_table(section: Section, cells: Callable[[Section, Row], dict[str, str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    rows = section["results"]
    headings = (Column(name, justify="right") for name in ("ms", *cells(section, rows[0])))
    table = Table(Column(overflow="fold"), *headings, box=box.SIMPLE)
    for row in rows:
        digits = 1 if row["ms"] >= 2 else 3
        time = f"{row['ms']:.{digits}f} ± {row['spread_ms']:.{digits}f}"
        table.add_row(row["name"], time, *cells(section, row).values())
    rate = section.get("bytes_per_second")
    print(section["title"] + (f" ({describe_rate(8 * rate)} measured)" if rate else ""))
    Console(markup=False, emoji=False).print(table)
    for row in rows:
        if "explanation" in row:
            print(row["explanation"], end="\n\n")


def plot(sections: Sequence[Section], path: Path) -> None:
    from matplotlib.figure import Figure

    across = min(len(sections), _PLOTS_ACROSS)
    down = -(-len(sections) // across)
    height = 0.9 + 0.26 * len(sections[0]["results"])
    figure = Figure(figsize=(5 * across, height * down), dpi=110, layout="constrained")
    for number, section in enumerate(sections, 1):
        axes, rows = figure.add_subplot(down, across, number), section["results"]
        bars = axes.barh(
            [row["name"] for row in rows],
            [row["ms"] for row in rows],
            xerr=[row["spread_ms"] for row in rows],
            color=["darkgray" if row["peer"] else "tab:blue" for row in rows],
        )
        axes.bar_label(bars, fmt=lambda ms: f"{ms:.{0 if ms >= 10 else 2}f}", padding=3, fontsize=8)
        axes.set_title(section["title"], fontsize=10)
        axes.set_xlabel("ms")
        axes.margins(x=0.12)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
