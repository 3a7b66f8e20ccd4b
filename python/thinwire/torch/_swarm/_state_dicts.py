"""Carries a rank's own state inside the ``state`` and ``param_groups`` of a PyTorch optimizer.

``torch.distributed.checkpoint`` dictates the layout. Its ``get_optimizer_state_dict`` drops any
other entry. It stores a key that several ranks have only once, so ours names the rank. And it loads
only the keys that a new optimizer has, but takes a tuple whole, so our state is inside one.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from thinwire._errors import DecodeError

_KEY = "thinwire"


def attach(
    own: Mapping[str, Any], standard: Mapping[str, Any], optimizer: torch.optim.Optimizer
) -> dict[str, Any]:
    """A copy of ``standard`` that has ``own`` in the state of the first trained parameter."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    state = {i: dict(standard["state"].get(i, {})) for i in range(len(parameters))}
    first = next((i for i, p in enumerate(parameters) if p.requires_grad), 0)
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    state[first][_KEY] = {f"rank {rank}": (own,)}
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
            own = _opened(entry.pop(_KEY))
        if entry:
            state[key] = entry
    return own, {**state_dict, "state": state}


def is_standard(state_dict: object) -> bool:
    return isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()


def _opened(by_rank: Mapping[str, Any]) -> Any:
    match list(by_rank.values()):
        case [tuple([own])]:
            return own
    # That option flattens tuples, which loses empty entries and the types of keys.
    raise DecodeError(
        "set_optimizer_state_dict(full_state_dict=True) cannot load a rank's own state: leave that "
        "option out, and give every rank the state that it saved"
    )
