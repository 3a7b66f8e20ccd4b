"""``thinwire secret``: a new secret for a run."""

import argparse
from collections.abc import Callable

import thinwire as tw


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    add_parser(
        "secret",
        help="make a secret for a run",
        description="Prints 64 random hexadecimal digits. Give every peer or rank the same, as "
        "THINWIRE_SECRET or secret=.",
    ).set_defaults(main=main)


def main(_: argparse.Namespace) -> int:
    print(tw.make_secret())
    return 0
