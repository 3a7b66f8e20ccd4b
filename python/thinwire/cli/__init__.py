"""The ``thinwire`` command."""

import argparse
import sys
from collections.abc import Sequence

from thinwire import __version__
from thinwire.cli import bench, codecs, demo, run, serve, swarm, topology, trace


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="thinwire", description="Compressed collectives for training over slow links."
    )
    parser.add_argument("--version", action="version", version=f"thinwire {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (run, serve, swarm, demo, codecs, topology, trace, bench):
        command.register(commands.add_parser)
    arguments = parser.parse_args(bench.with_default_name(sys.argv[1:] if argv is None else argv))
    try:
        status: int = arguments.main(arguments)
    except KeyboardInterrupt:
        return 130
    return status
