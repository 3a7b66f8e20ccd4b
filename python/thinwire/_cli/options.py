"""Argument types that several commands share."""

import argparse
import importlib.util
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import thinwire as tw
from thinwire._cli.text import printable

_T = TypeVar("_T")

LIST: dict[str, Any] = {"nargs": "+", "action": "extend"}
"""Its values may follow one flag, or each have their own."""


def add_commands(
    parser: argparse.ArgumentParser, modules: Iterable[ModuleType], title: str, metavar: str
) -> None:
    """Makes each module a command of the same name.

    A module has ``HELP``, ``DESCRIPTION`` and ``add_arguments(parser)``. Unless it only holds
    further commands, it also has ``main(arguments)``, which returns the exit status.
    """
    commands = parser.add_subparsers(title=title, required=True, metavar=metavar)
    for module in modules:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.HELP, description=module.DESCRIPTION)
        command.set_defaults(main=getattr(module, "main", None), parser=command)
        module.add_arguments(command)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def explained(parse: Callable[[str], _T]) -> Callable[[str], _T]:
    """Shows the reason for a refusal, which argparse would replace by "invalid value"."""

    def checked(text: str) -> _T:
        try:
            return parse(text)
        except (ValueError, OSError) as error:
            raise argparse.ArgumentTypeError(printable(error)) from error

    return checked


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ValueError("this needs torch: pip install torch")


def add_secret_file(parser: argparse.ArgumentParser) -> None:
    text = "holds the secret (default: THINWIRE_SECRET does)"
    parser.add_argument(
        "--secret-file", type=explained(_read_secret), dest="secret", metavar="FILE", help=text
    )


def _read_secret(path: str) -> str:
    from charset_normalizer import from_path

    # PowerShell's > writes UTF-16. A guess among legacy encodings could give a wrong secret.
    if (text := from_path(path, cp_isolation=["utf_8", "utf_16"]).best()) is None:
        raise ValueError(f"{path} is not text in UTF-8 or UTF-16")
    return str(text)


def add_swarm(parser: argparse.ArgumentParser, peers: str) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="the run's name")
    add("peers", nargs=peers, metavar="HOST:PORT", help="any that are in the run already")
    add_secret_file(parser)
    add("--timeout", type=float, default=30, help="seconds that joining may take (default: 30)")


def join_swarm(arguments: argparse.Namespace, **options: Any) -> tw.Swarm:
    return tw.Swarm(
        arguments.run, arguments.secret, arguments.peers, timeout=arguments.timeout, **options
    )


def add_plot(parser: argparse.ArgumentParser, what: str, default: str) -> None:
    text = f"draw {what} (default: {default})"
    parser.add_argument(
        "--plot", type=_plot_path, nargs="?", const=default, metavar="FILE", help=text
    )


def _plot_path(text: str) -> Path:
    """Finds what would otherwise fail once the work is done."""
    path = Path(text)
    if path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise argparse.ArgumentTypeError("the plot's name must end in .png, .svg, .pdf or .jpg")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r} for the plot")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("this needs matplotlib: pip install matplotlib")
    return path
