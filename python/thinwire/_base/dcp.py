"""Puts a rank's own state in a form that ``torch.distributed.checkpoint`` (DCP) restores.

DCP loads only the keys and tensor sizes that a new object's state already has, and keeps only one
rank's value of each key. However, it treats a tuple as one opaque value. So each rank's state goes
in a tuple, under a key that names the rank.
"""

import sys
from collections.abc import Mapping
from typing import Any

from thinwire._errors import DecodeError

_KEY = "thinwire"


def wrap(*items: Any) -> dict[str, tuple[Any, ...]]:
    """Returns ``{"rank N": items}``.

    N is the global rank that DCP uses, because ranks of different groups can have the same number.
    """
    dist = sys.modules.get("torch.distributed")
    joined = dist and dist.is_available() and dist.is_initialized()
    return {f"rank {dist.get_rank() if dist and joined else 0}": items}


def unwrap(by_rank: Mapping[str, Any]) -> tuple[Any, ...]:
    """Returns this rank's items, or the last entry's items if this rank has no entry."""
    [own] = wrap()
    match by_rank.get(own) or [None, *by_rank.values()][-1]:
        case tuple(items):
            return items
    # full_state_dict=True flattens tuples, which loses empty entries and the types of keys.
    raise DecodeError(
        "set_optimizer_state_dict(full_state_dict=True) cannot load a rank's own state: leave that "
        "option out, and give every rank the state that it saved"
    )


def attach(own: Mapping[str, Any], standard: Mapping[str, Any], optimizer: Any) -> dict[str, Any]:
    """Returns a copy of an optimizer's ``standard`` state dict that also holds ``own``.

    ``get_optimizer_state_dict`` keeps only ``state`` and ``param_groups``, so ``own`` goes in the
    state of the first trainable parameter.
    """
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    state = {i: dict(standard["state"].get(i, {})) for i in range(len(parameters))}
    first = next((i for i, p in enumerate(parameters) if p.requires_grad), 0)
    state[first][_KEY] = wrap(own)
    return {"state": state, "param_groups": [dict(group) for group in standard["param_groups"]]}


def detach(state_dict: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
    """Undoes ``attach``, and returns ``(own, standard)``. ``own`` is None if none was attached."""
    if not is_standard(state_dict):
        return None, state_dict
    own, state = None, {}
    for key in (key for group in state_dict["param_groups"] for key in group["params"]):
        # For an integer key, dcp.load puts the non-tensor values under str(key).
        entry = {**state_dict["state"].get(key, {}), **state_dict["state"].get(str(key), {})}
        if _KEY in entry:
            [own] = unwrap(entry.pop(_KEY))
        if entry:
            state[key] = entry
    return own, {**state_dict, "state": state}


def is_standard(state_dict: object) -> bool:
    """Returns whether this has the layout of a ``torch.optim`` state dict."""
    return isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()
