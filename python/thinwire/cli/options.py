"""Argument types that several commands share."""

import argparse
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def explained(parse: Callable[[str], _T]) -> Callable[[str], _T]:
    """Shows the reason for a refusal, which argparse would replace by "invalid value"."""

    def checked(text: str) -> _T:
        try:
            return parse(text)
        except (ValueError, OSError) as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return checked
