"""The dictionaries in which state is saved. Each says what it is the state of, and its version."""

from collections.abc import Mapping
from typing import Any

from thinwire._arguments import is_torch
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
    return head(kind) | {"seed": seed, "streams": dict(records)}


def as_tensors(state: dict[str, Any]) -> dict[str, Any]:
    """For ``torch.save``, which stores tensors more compactly than bytes."""
    import torch

    streams = {
        key: torch.frombuffer(bytearray(record), dtype=torch.uint8)
        for key, record in state["streams"].items()
    }
    return state | {"streams": streams}


def unpack(state: Mapping[str, Any], kind: str) -> tuple[int, dict[str, Any]]:
    check_head(state, kind)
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


def with_dcp_entry(state: dict[str, Any], owner: str) -> dict[str, Any]:
    """Adds the streams and the pinned codecs again, in a form for torch.distributed.checkpoint.

    That loads only the keys and tensor sizes that a new handle's state has already, but takes a
    tuple whole. It also keeps just one rank's value of each key, so the ``owner`` of state that
    differs between ranks must name the rank. ``torch.save`` stores the shared tensors once.
    """
    return state | {"dcp": {owner: (state["streams"], state.get("pinned", {}))}}


def without_dcp_entry(state: Mapping[str, Any], kind: str) -> Mapping[str, Any]:
    """Moves what ``with_dcp_entry`` added to its usual place. The last owner prevails."""
    check_head(state, kind)
    usual = {key: value for key, value in state.items() if key != "dcp"}
    try:
        for streams, pinned in state.get("dcp", {}).values():
            usual["streams"] = usual["streams"] | streams
            if pinned and "pinned" in usual:  # Deleting that key unpins.
                usual["pinned"] = pinned
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DecodeError("the state is damaged: it lacks its streams") from None
    return usual
