"""The dictionary in which codec state is saved. It holds only strings, integers and bytes."""

from collections.abc import Mapping
from typing import Any

from thinwire._arguments import is_torch
from thinwire._errors import DecodeError

_VERSION = 1


def pack(seed: int, records: Mapping[str, Any]) -> dict[str, Any]:
    return {"version": _VERSION, "seed": seed, "streams": dict(records)}


def as_tensors(state: dict[str, Any]) -> dict[str, Any]:
    """For ``torch.save``, which stores tensors more compactly than bytes."""
    import torch

    streams = {
        key: torch.frombuffer(bytearray(record), dtype=torch.uint8)
        for key, record in state["streams"].items()
    }
    return state | {"streams": streams}


def unpack(state: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
    if not isinstance(state, Mapping):
        raise TypeError(f"expected what state_dict() returns, not {type(state).__name__}")
    if (version := state.get("version", _VERSION)) != _VERSION:
        raise DecodeError(
            f"the state has version {version!r}, and this Thinwire reads version {_VERSION}"
        )
    seed, records = state.get("seed"), state.get("streams")
    if not (
        "version" in state
        and isinstance(seed, int)
        and 0 <= seed < 2**64
        and isinstance(records, Mapping)
        and all(isinstance(key, str) for key in records)
    ):
        raise DecodeError("the state does not come from a Thinwire state_dict()")
    # A checkpoint may have been loaded with map_location.
    return seed, {key: value.cpu() if is_torch(value) else value for key, value in records.items()}
