"""Puts a rank's own state in a form that ``torch.distributed.checkpoint`` (DCP) restores.

DCP loads only the keys and tensor sizes that a new object's state has already, and keeps one rank's
value of each key. But it takes a tuple whole, so the state goes in a tuple under the rank's name.
"""

import sys
from collections.abc import Mapping
from typing import Any

from thinwire._errors import DecodeError

_KEY = "thinwire"


def wrap(*items: Any) -> dict[str, tuple[Any, ...]]:
    """Under DCP's number for this rank, as ranks of different groups may share their own."""
    dist = sys.modules.get("torch.distributed")
    joined = dist and dist.is_available() and dist.is_initialized()
    return {f"rank {dist.get_rank() if dist and joined else 0}": items}


def unwrap(by_rank: Mapping[str, Any]) -> tuple[Any, ...]:
    """This rank's items, or else the last that there are."""
    [own] = wrap()
    match by_rank.get(own) or [None, *by_rank.values()][-1]:
        case tuple(items):
            return items
    # That option flattens tuples, which loses empty entries and the types of keys.
    raise DecodeError(
        "set_optimizer_state_dict(full_state_dict=True) cannot load a rank's own state: leave that "
        "option out, and give every rank the state that it saved"
    )


def attach(own: Mapping[str, Any], standard: Mapping[str, Any], optimizer: Any) -> dict[str, Any]:
    """A copy of an optimizer's ``standard`` state dict that also holds ``own``.

    ``get_optimizer_state_dict`` keeps only ``state`` and ``param_groups``, so ``own`` goes in the
    state of the first trained parameter.
    """
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    state = {i: dict(standard["state"].get(i, {})) for i in range(len(parameters))}
    first = next((i for i, p in enumerate(parameters) if p.requires_grad), 0)
    state[first][_KEY] = wrap(own)
    return {"state": state, "param_groups": [dict(group) for group in standard["param_groups"]]}


def detach(state_dict: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
    """The inverse of ``attach``. Any other dictionary is returned as it is, after ``None``."""
    if not is_standard(state_dict):
        return None, state_dict
    own, state = None, {}
    for key in (key for group in state_dict["param_groups"] for key in group["params"]):
        # Where a key is a number, dcp.load puts all but tensors under that number as a string.
        entry = {**state_dict["state"].get(key, {}), **state_dict["state"].get(str(key), {})}
        if _KEY in entry:
            [own] = unwrap(entry.pop(_KEY))
        if entry:
            state[key] = entry
    return own, {**state_dict, "state": state}


def is_standard(state_dict: object) -> bool:
    return isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()
