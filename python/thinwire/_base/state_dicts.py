"""The dictionaries in which state is saved. Each says what it is the state of, and its version."""

from collections.abc import Mapping
from typing import Any

from thinwire import _core
from thinwire._base import dcp
from thinwire._base.arguments import is_torch
from thinwire._errors import DecodeError

_VERSION = 1


def kind_of(owner: object) -> str:
    """The name of our own class, so that the states of a subclass and of its base are alike."""
    return next(it.__name__ for it in type(owner).__mro__ if it.__module__.startswith("thinwire."))


def head(kind: str) -> dict[str, Any]:
    return {"format": kind, "version": _VERSION}


def check_head(state: Mapping[str, Any], kind: str) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"expected what state_dict() returns, not {type(state).__name__}")
    if not {"format", "version"} <= state.keys():
        raise DecodeError(f"the state does not come from {kind}.state_dict()")
    if state["format"] != kind:
        raise DecodeError(f"the state comes from {state['format']!r}, not from {kind!r}")
    if state["version"] != _VERSION:
        raise DecodeError(
            f"the state has version {state['version']!r}, and this Thinwire reads {_VERSION}"
        )


def pack(kind: str, seed: int, records: Mapping[str, Any]) -> dict[str, Any]:
    return with_dcp_entry(head(kind) | {"seed": seed, "streams": dict(records)})


def pack_counts(kind: str, seed: int, records: Mapping[str, Any]) -> dict[str, Any]:
    """The state without its residuals, which suits any rank of a group of any size."""
    streams = _core.Streams(seed, 0, 1)
    streams.load(seed, dict(records), False)
    return pack(kind, *streams.mark().save())


def as_tensors(state: dict[str, Any]) -> dict[str, Any]:
    """For ``torch.save``, which stores tensors more compactly than bytes."""
    import torch

    streams = {
        key: torch.frombuffer(bytearray(record), dtype=torch.uint8)
        for key, record in state["streams"].items()
    }
    return with_dcp_entry(state | {"streams": streams})


def unpack(state: Mapping[str, Any], kind: str) -> tuple[int, dict[str, Any]]:
    state = without_dcp_entry(state, kind)
    seed, records = state.get("seed"), state.get("streams")
    if not (
        isinstance(seed, int)
        and 0 <= seed < 2**64
        and isinstance(records, Mapping)
        and all(isinstance(key, str) for key in records)
    ):
        raise DecodeError("the state is damaged: it lacks its seed or its streams")
    # A checkpoint may have been loaded with map_location.
    return seed, {key: value.cpu() if is_torch(value) else value for key, value in records.items()}


def with_dcp_entry(
    state: dict[str, Any], shared: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Adds the content again, in a form that torch.distributed.checkpoint (DCP) restores.

    ``torch.save`` still stores the content once. ``shared`` is a state for ranks that saved none.
    If it is ``state`` itself, it serves all ranks.
    """
    # Copies and pickles keep this one object, and DCP skips an empty dictionary. So a tuple with
    # another origin has been loaded by DCP.
    origin: dict[str, Any] = {}
    entry: dict[str, Any] = {"origin": origin}
    if shared is not None:
        entry["all ranks"] = origin, _content_of(shared)
    if shared is not state:
        entry |= dcp.wrap(origin, _content_of(state))
    return state | {"dcp": entry}


def without_dcp_entry(state: Mapping[str, Any], kind: str) -> Mapping[str, Any]:
    """Moves what DCP has loaded, if anything, to its usual place."""
    check_head(state, kind)
    usual = dict(state)
    try:
        tuples = dict(usual.pop("dcp", {}))
        origin = tuples.pop("origin", None)
        loaded = {owner: items for owner, items in tuples.items() if items[0] is not origin}
        if not loaded:
            return usual
        _, own = dcp.unwrap(loaded)
        # A "pinned" in the usual place prevails, so that the caller can change it.
        return {**own, **usual, "seed": own["seed"], "streams": own["streams"]}
    except (LookupError, TypeError, ValueError):
        raise DecodeError('the state is damaged: its entry "dcp" has another form') from None


def _content_of(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: state[key] for key in ("seed", "streams", "pinned") if key in state}
