"""``thinwire secret``: generates a secret for a run."""

import argparse

import thinwire as tw

HELP = "make a secret for a run"
DESCRIPTION = """Prints 64 random hexadecimal digits. Give every peer or rank the same, as
THINWIRE_SECRET or secret=."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds nothing, because the command takes no arguments."""


def main(_: argparse.Namespace) -> int:
    print(tw.make_secret())
    return 0
