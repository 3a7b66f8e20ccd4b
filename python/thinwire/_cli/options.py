"""Command-line options and argument types that several commands share."""

import argparse
import importlib.util
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import thinwire as tw
from thinwire._bench import runner
from thinwire._cli.text import printable

_T = TypeVar("_T")

MULTI_VALUE: dict[str, Any] = {"nargs": "+", "action": "extend"}
"""Settings for an option that takes several values, after one flag or by repeating the flag."""


def add_commands(
    parser: argparse.ArgumentParser, modules: Iterable[ModuleType], title: str, metavar: str
) -> None:
    """Adds each module as a subcommand with the module's name.

    A module defines ``HELP``, ``DESCRIPTION`` and ``add_arguments(parser)``. Unless it only groups
    further subcommands, it also defines ``main(arguments)``, which returns the exit status.
    """
    commands = parser.add_subparsers(title=title, required=True, metavar=metavar)
    for module in modules:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.HELP, description=module.DESCRIPTION)
        command.set_defaults(main=getattr(module, "main", None), parser=command)
        module.add_arguments(command)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def argument_type(parse: Callable[[str], _T]) -> Callable[[str], _T]:
    """Wraps ``parse`` so that argparse shows its error message instead of "invalid value"."""

    def checked(text: str) -> _T:
        try:
            return parse(text)
        except (ValueError, OSError) as error:
            raise argparse.ArgumentTypeError(printable(error)) from error

    return checked


def add_import_option(parser: argparse.ArgumentParser) -> None:
    text = "a .py file or a module that registers your own codecs, and may be repeated"
    parser.add_argument("--import", action="append", dest="imports", metavar="MODULE", help=text)


def import_codecs(argv: Sequence[str]) -> None:
    """Imports what ``--import`` names. This comes before parsing, which checks codec names."""
    parser = argparse.ArgumentParser(prog="thinwire", add_help=False, allow_abbrev=False)
    add_import_option(parser)
    for name in parser.parse_known_args(argv)[0].imports or ():
        path = Path(name)
        folder, module = (path.parent, path.stem) if path.suffix == ".py" else (Path(), name)
        sys.path.insert(0, str(folder.absolute()))
        try:
            file = importlib.import_module(module).__file__
        except ModuleNotFoundError as error:
            parser.error(f"cannot import {printable(name)}: {printable(error)}")
        if path.suffix == ".py" and not (file and path.exists() and path.samefile(file)):
            parser.error(f"cannot import {printable(name)}: another module is named {module!r}")
        runner.imports.append(module)


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ValueError("this needs torch: pip install torch")


def add_secret_file_option(parser: argparse.ArgumentParser) -> None:
    text = "holds the secret (default: THINWIRE_SECRET does)"
    parser.add_argument(
        "--secret-file", type=argument_type(_read_secret), dest="secret", metavar="FILE", help=text
    )


def _read_secret(path: str) -> str:
    from charset_normalizer import from_path

    # PowerShell's > writes UTF-16. Legacy encodings are excluded, because a wrong guess would give
    # a wrong secret.
    if (text := from_path(path, cp_isolation=["utf_8", "utf_16"]).best()) is None:
        raise ValueError(f"{path} is not text in UTF-8 or UTF-16")
    return str(text)


def add_swarm_options(parser: argparse.ArgumentParser, peers: str) -> None:
    """Adds the options that `join_swarm` reads. ``peers`` is the ``nargs`` of the addresses."""
    add = parser.add_argument
    add("run", metavar="RUN", help="the run's name")
    add("peers", nargs=peers, metavar="HOST:PORT", help="any that are in the run already")
    add_secret_file_option(parser)
    add("--timeout", type=float, default=30, help="seconds that joining may take (default: 30)")


def join_swarm(arguments: argparse.Namespace, **options: Any) -> tw.Swarm:
    return tw.Swarm(
        arguments.run, arguments.secret, arguments.peers, timeout=arguments.timeout, **options
    )


def add_plot_option(parser: argparse.ArgumentParser, what: str, default: str) -> None:
    text = f"draw {what} (default: {default})"
    parser.add_argument(
        "--plot", type=_plot_path, nargs="?", const=default, metavar="FILE", help=text
    )


def _plot_path(text: str) -> Path:
    """Validates the plot's path up front, so that saving cannot fail on it after a long run."""
    path = Path(text)
    if path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise argparse.ArgumentTypeError("the plot's name must end in .png, .svg, .pdf or .jpg")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r} for the plot")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("this needs matplotlib: pip install matplotlib")
    return path
