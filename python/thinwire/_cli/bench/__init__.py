"""``thinwire bench``: runs benchmarks on the user's own machines."""

import argparse
from collections.abc import Sequence

from thinwire._cli.bench import collectives, lowrank, training
from thinwire._cli.options import add_commands

HELP = "compare codecs with Gloo and MPI, on capped links or your own hosts"
DESCRIPTION = "Measures Thinwire beside baselines. Without a name, it runs collectives."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_commands(parser, (collectives, training, lowrank), "benchmarks", "NAME")


def insert_default_benchmark(argv: Sequence[str]) -> list[str]:
    """Inserts ``collectives`` if no benchmark is named, as argparse has no default subcommand."""
    match argv:
        case ["bench"]:
            return ["bench", "collectives"]
        case ["bench", first, *rest] if first.startswith("-") and first not in ("-h", "--help"):
            return ["bench", "collectives", first, *rest]
    return list(argv)
