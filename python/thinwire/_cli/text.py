"""Terminal output for the commands. rich is imported lazily, so that commands start quickly."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

if TYPE_CHECKING:
    from rich.console import Console

_T = TypeVar("_T")


def printable(text: object) -> str:
    """Escapes the non-printable characters of ``text``, so that a terminal cannot act on them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def print_table(
    headings: Sequence[str],
    rows: Iterable[Sequence[str]],
    first_column: Literal["left", "right"] = "left",
    **style: Any,
) -> None:
    """Prints a column of names, then columns of numbers. ``style`` goes to rich's ``Table``."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    names = Column(headings[0], justify=first_column, overflow="fold")
    figures = (Column(heading, justify="right") for heading in headings[1:])
    table = Table(names, *figures, box=box.SIMPLE, **style)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False).print(table)


def with_progress(items: Iterable[_T], title: str) -> Iterable[_T]:
    """Iterates over ``items`` with a progress bar on standard error, if that is a terminal."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(items, title, console=console, transient=True, disable=not console.is_terminal)


def wide_console() -> "Console":
    """Returns a console without markup, wide enough in files and pipes not to wrap addresses."""
    from rich.console import Console

    console = Console(markup=False, emoji=False)
    console.width = max(console.width, 0 if console.is_terminal else 160)
    return console


def print_plot_path(path: object) -> None:
    print(f"The plot is in {printable(path)}")
