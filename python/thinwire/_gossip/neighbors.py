"""Converts a call's neighbours and weights to the forms that the extension takes."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from thinwire import _core
from thinwire._base.arguments import as_int

Weights: TypeAlias = Mapping[int, float] | Iterable[int]
"""A mapping from rank to weight, or a list of ranks that each have weight 1."""


def as_ranks(ranks: Iterable[int] | None) -> list[int] | None:
    return None if ranks is None else [as_int(rank) for rank in ranks]


def as_weight(weight: float) -> float:
    if isinstance(weight, str | bytes):
        raise TypeError(f"a weight is a number, not {weight!r}")
    return float(weight)


def as_weights(weights: Weights | None) -> dict[int, float] | None:
    if isinstance(weights, Mapping):
        return {as_int(rank): as_weight(weight) for rank, weight in weights.items()}
    if (ranks := as_ranks(weights)) is None:
        return None
    if len(set(ranks)) != len(ranks):
        raise ValueError(f"a rank is listed twice in {ranks}")
    return dict.fromkeys(ranks, 1.0)


def as_round(
    self_weight: float | None, src: Weights | None, dst: Weights | None = None
) -> _core.Round | None:
    """Returns a call's explicit weights, or None if the call uses those of the topology."""
    if self_weight is None and src is None and dst is None:
        return None
    if self_weight is None or src is None:
        raise ValueError("give self_weight and src together, or no weights at all")
    if not isinstance(src, Mapping):
        raise TypeError(f"src maps each source to its weight, and is no {type(src).__name__}")
    return _core.Round(as_weight(self_weight), as_weights(src) or {}, as_weights(dst))
