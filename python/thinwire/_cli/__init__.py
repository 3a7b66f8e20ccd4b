"""The ``thinwire`` command."""

import argparse
import io
import sys
from collections.abc import Sequence

from thinwire import __version__
from thinwire._cli import bench, codecs, demo, info, run, serve, swarm, topology, trace


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="thinwire", description="Compressed collectives for training over slow links."
    )
    parser.add_argument("--version", action="version", version=f"thinwire {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (info, run, serve, swarm, demo, codecs, topology, trace, bench):
        command.register(commands.add_parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name need not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = parser.parse_args(bench.with_default_name(sys.argv[1:] if argv is None else argv))
    try:
        status: int = arguments.main(arguments)
    except KeyboardInterrupt:
        return 130
    return status
