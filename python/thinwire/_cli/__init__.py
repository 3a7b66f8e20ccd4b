"""The ``thinwire`` command."""

import argparse
import io
import sys
from collections.abc import Sequence

from thinwire import Error, __version__
from thinwire._cli import (
    bench,
    codecs,
    demo,
    info,
    peer,
    run,
    secret,
    serve,
    status,
    topology,
    trace,
)
from thinwire._cli.options import add_commands, import_codecs
from thinwire._cli.text import printable


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="thinwire", description="Compressed collectives for training over slow links."
    )
    parser.add_argument("--version", action="version", version=f"thinwire {__version__}")
    commands = (info, run, serve, secret, peer, status, demo, codecs, topology, trace, bench)
    add_commands(parser, commands, "commands", "COMMAND")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    # File and tensor names may not be encodable in the current locale.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    argv = bench.insert_default_benchmark(sys.argv[1:] if argv is None else argv)
    if argv[:1] != ["run"]:  # Its arguments belong to the user's script.
        import_codecs(argv)
    arguments = parser.parse_args(argv)
    try:
        exit_status: int = arguments.main(arguments)
    except ValueError as error:
        arguments.parser.error(printable(error))
    except Error as error:
        arguments.parser.exit(1, f"{arguments.parser.prog}: {printable(error)}\n")
    except KeyboardInterrupt:
        return 130
    return exit_status
