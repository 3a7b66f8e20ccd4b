"""``thinwire bench``: measurements on the user's own machines."""

import argparse
from collections.abc import Callable, Sequence

from thinwire._cli.bench import collectives, lowrank, training


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "bench",
        help="compare codecs with Gloo and MPI, on capped links or your own hosts",
        description="Measures Thinwire beside its peers. Without a name, it runs collectives.",
    )
    benchmarks = parser.add_subparsers(title="benchmarks", required=True, metavar="NAME")
    for benchmark in (collectives, training, lowrank):
        benchmark.register(benchmarks.add_parser)


def with_default_name(argv: Sequence[str]) -> list[str]:
    """argparse has no default for a subcommand."""
    match argv:
        case ["bench"]:
            return ["bench", "collectives"]
        case ["bench", first, *rest] if first.startswith("-") and first not in ("-h", "--help"):
            return ["bench", "collectives", first, *rest]
    return list(argv)
