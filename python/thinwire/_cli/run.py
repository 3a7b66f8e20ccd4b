"""``thinwire run``: runs a job's ranks as processes on this machine."""

import argparse
import contextlib
import shutil
import sys
from pathlib import Path

from thinwire._base.units import parse_rate
from thinwire._cli.options import argument_type, positive_int
from thinwire._launch.hosts import Hosts, HostsUnavailableError
from thinwire._launch.processes import launch

HELP = "run a script as N ranks on this machine"
DESCRIPTION = "Runs a script as N ranks on this machine, and stops them all if one fails."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--ranks", type=positive_int, required=True, metavar="N")
    parser.add_argument(
        "--link",
        type=argument_type(parse_rate),
        metavar="RATE",
        help="put the ranks on separate hosts, each behind a link capped at RATE, such as 100mbit",
    )
    parser.add_argument(
        "--ranks-per-host",
        type=positive_int,
        default=1,
        metavar="N",
        help="with --link (default: 1)",
    )
    parser.add_argument(
        "--servers",
        type=positive_int,
        default=0,
        metavar="S",
        help="also start S parameter servers",
    )
    parser.add_argument(
        "--keep-going", action="store_true", help="let the other ranks go on when one fails"
    )
    parser.add_argument(
        "--trace", metavar="PREFIX", help="make rank r write its timeline to PREFIX<r>.json"
    )
    parser.add_argument(
        "-m", "--module", action="store_true", help="SCRIPT is a module, as with python -m"
    )
    parser.add_argument("script", metavar="SCRIPT", help="a Python script, or any program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="its arguments")


def main(arguments: argparse.Namespace) -> int:
    script: str = arguments.script
    if arguments.module:
        command = [sys.executable, "-m", script]
    elif not script.endswith(".py") and shutil.which(script):
        command = [script]
    elif Path(script).is_file():
        command = [sys.executable, script]
    else:
        arguments.parser.error(f"there is no script or program {script!r}")

    host_count, rest = divmod(arguments.ranks, arguments.ranks_per_host)
    if rest or (arguments.ranks_per_host > 1 and not arguments.link):
        arguments.parser.error("--ranks-per-host needs --link, and must divide the number of ranks")
    environment = {}
    if arguments.trace:
        first = Path(f"{arguments.trace}0").absolute()
        if not first.parent.is_dir():
            arguments.parser.error(f"there is no folder {str(first.parent)!r} for the trace")
        environment["THINWIRE_TRACE"] = str(first).removesuffix("0")
    try:
        hosts = Hosts(host_count + arguments.servers, arguments.link) if arguments.link else None
    except HostsUnavailableError as error:
        arguments.parser.error(f"cannot cap the link: {error}")
    with hosts or contextlib.nullcontext():
        try:
            command += arguments.arguments
            return launch(
                command,
                arguments.ranks,
                hosts=hosts,
                environment=environment,
                servers=arguments.servers,
                keep_going=arguments.keep_going,
            )
        except OSError as error:
            print(f"thinwire: cannot start {script}: {error.strerror}", file=sys.stderr)
            return 126
