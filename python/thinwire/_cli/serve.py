"""``thinwire serve``: runs a dedicated parameter server."""

import argparse

import thinwire as tw
from thinwire._cli.options import add_import_option, add_secret_file_option, positive_int
from thinwire._collective.join import TIMEOUT

HELP = "be one of a job's dedicated parameter servers"
DESCRIPTION = """Serves a job's stores until its workers have gone. Give the workers
THINWIRE_STORE=HOST:PORT and THINWIRE_SERVERS=S."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("address", metavar="HOST:PORT", help="where worker 0 waits for the servers")
    add("-n", "--workers", type=positive_int, required=True, metavar="W")
    add(
        "--servers",
        type=positive_int,
        default=1,
        metavar="S",
        help="how many there are (default: 1)",
    )
    add("--index", type=int, default=0, metavar="I", help="which one this is (default: 0)")
    add("--timeout", type=float, default=TIMEOUT, help="seconds to wait for the others")
    add_secret_file_option(parser)
    add_import_option(parser)


def main(arguments: argparse.Namespace) -> int:
    tw.serve(
        arguments.address,
        workers=arguments.workers,
        servers=arguments.servers,
        index=arguments.index,
        secret=arguments.secret,
        timeout=arguments.timeout,
    )
    return 0
