"""Reads options from a codec's canonical name, which leaves out those that have their default."""

import re

from thinwire._core import Codec


def option_of(codec: Codec, name: str) -> str | None:
    found = re.search(f"[:,]{name}=([^,+]+)", codec.name)
    return found[1] if found else None


def rank_of(codec: Codec) -> int | None:
    """The rank of ``lowrank``, or None for another codec."""
    return int(option_of(codec, "rank") or 12) if codec.name.startswith("lowrank") else None


def fraction_of(codec: Codec) -> float | None:
    """The fraction of ``topk``, or None for another codec."""
    return float(option_of(codec, "fraction") or 0.01) if codec.name.startswith("topk") else None
