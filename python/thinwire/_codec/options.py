"""Reads options from a codec's canonical name, which leaves out those that have their default."""

import re

from thinwire._core import Codec


def family_of(codec: Codec) -> str:
    """The codec's name without its options, such as "int4"."""
    return re.split("[:+]", codec.name)[0]


def is_eden(codec: Codec) -> bool:
    return family_of(codec) in ("eden1", "eden2", "eden3", "eden4")


def option_of(codec: Codec, name: str) -> str | None:
    found = re.search(f"[:,]{name}=([^,+]+)", codec.name)
    return found[1] if found else None


def rank_of(codec: Codec) -> int | None:
    """The rank of ``lowrank``, or None for another codec."""
    return int(option_of(codec, "rank") or 12) if family_of(codec) == "lowrank" else None


def fraction_of(codec: Codec) -> float | None:
    """The fraction of ``topk``, or None for another codec."""
    return float(option_of(codec, "fraction") or 0.01) if family_of(codec) == "topk" else None
