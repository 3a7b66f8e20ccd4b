"""What the commands print."""

from rich.console import Console
from rich.table import Table


def printable(text: object) -> str:
    """With escapes for whatever a terminal would act on."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def print_wide(table: Table) -> None:
    """A file or a pipe has no edge at which to fold addresses and names."""
    console = Console()
    console.width = max(console.width, 0 if console.is_terminal else 160)
    console.print(table)


def announce_plot(path: object) -> None:
    print(f"The plot is in {printable(path)}")
