"""The form of a benchmark's results, and their plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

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
