"""What the commands print. rich is imported on first use, so that commands start quickly."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

if TYPE_CHECKING:
    from rich.console import Console

_T = TypeVar("_T")


def printable(text: object) -> str:
    """With escapes for whatever a terminal would act on."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def print_table(
    headings: Sequence[str],
    rows: Iterable[Sequence[str]],
    first_column: Literal["left", "right"] = "left",
    **style: Any,
) -> None:
    """A column of names, and then columns of figures. ``style`` goes to rich's ``Table``."""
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
    """Shows a bar on standard error, if that is a terminal."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(items, title, console=console, transient=True, disable=not console.is_terminal)


def wide_console() -> "Console":
    """Takes no text for markup, and does not fold addresses and names in a file or a pipe."""
    from rich.console import Console

    console = Console(markup=False, emoji=False)
    console.width = max(console.width, 0 if console.is_terminal else 160)
    return console


def announce_plot(path: object) -> None:
    print(f"The plot is in {printable(path)}")
