"""The data format of benchmark results, and their bar charts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

Section: TypeAlias = dict[str, Any]
"""One comparison. Its ``results`` hold a `Row` for each variant that was timed."""
Row: TypeAlias = dict[str, Any]
"""The measurements of one variant. ``row["peer"]`` is true for a baseline, such as Gloo."""

_PLOT_COLUMNS = 2


def times_by_name(section: Section) -> dict[str, float]:
    return {row["name"]: row["ms"] for row in section["results"]}


def format_title(subject: str, section: Section) -> str:
    ranks, hosts, link = section["ranks"], section["hosts"], section["link"]
    if hosts == 1:
        return f"{subject}, {ranks} ranks on one host"
    placement = f"{hosts} hosts" if ranks == hosts else f"{ranks} ranks on {hosts} hosts"
    return f"{subject}, {placement}" + (
        "" if link is None else f" at {link}" if section["cap"] else f", {link}"
    )


def plot(sections: Sequence[Section], path: Path) -> None:
    """Saves a figure with one bar chart for each section."""
    from matplotlib.figure import Figure

    columns = min(len(sections), _PLOT_COLUMNS)
    row_count = -(-len(sections) // columns)
    height = 0.9 + 0.26 * len(sections[0]["results"])
    figure = Figure(figsize=(5 * columns, height * row_count), dpi=110, layout="constrained")
    for number, section in enumerate(sections, 1):
        axes, rows = figure.add_subplot(row_count, columns, number), section["results"]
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
