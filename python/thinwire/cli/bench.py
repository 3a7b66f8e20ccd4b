"""``thinwire bench``: measurements on the user's own machine."""

import argparse
from collections.abc import Callable

from thinwire.cli import bench_lowrank


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser("bench", help="measure Thinwire on this machine")
    benchmarks = parser.add_subparsers(title="benchmarks", required=True, metavar="NAME")
    bench_lowrank.register(benchmarks.add_parser)
