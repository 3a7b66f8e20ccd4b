"""``thinwire peer``: runs a long-lived peer through which others join a swarm."""

import argparse
import signal
import sys
import time

from thinwire._base.units import parse_rate
from thinwire._cli.options import add_import_option, add_swarm_options, argument_type, join_swarm

HELP = "be a swarm's lasting entry point"
DESCRIPTION = "Keeps a run's directory, relays for peers behind NAT, and reduces for all."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_swarm_options(parser, peers="*")
    add = parser.add_argument
    add("--listen", default="0.0.0.0:4747", metavar="HOST:PORT", help="(default: %(default)s)")
    add("--announce", metavar="HOST:PORT", help="what others are to dial, if that is not the same")
    add_exclusive = parser.add_mutually_exclusive_group().add_argument
    add_exclusive(
        "--bandwidth", type=argument_type(parse_rate), metavar="RATE", help="such as 100mbit"
    )
    add_exclusive(
        "--no-reduce", dest="bandwidth", action="store_const", const=0, help="carry no tensors"
    )
    add("--label", default="", help="for `thinwire status` to show")
    add_import_option(parser)


def main(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    options = {name: getattr(arguments, name) for name in ("listen", "announce", "label")}
    speed = None if arguments.bandwidth is None else arguments.bandwidth / 8
    with join_swarm(arguments, kind="auxiliary", bytes_per_second=speed, **options) as swarm:
        print(f"Peers can join {arguments.run!r} through {swarm.address}", flush=True)
        while True:
            time.sleep(3600)
