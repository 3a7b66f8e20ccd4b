"""Making the ranks' models and optimizers equal."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from thinwire._collective.group import Group
from thinwire._errors import DecodeError
from thinwire.torch._compat import tree_map_only

Parameters: TypeAlias = torch.nn.Module | Mapping[str, Any] | Iterable[Any]
"""A model, a state dictionary, or tensors with or without their names."""


def broadcast_parameters(parameters: Parameters, group: Group, src: int = 0) -> None:
    """A collective that overwrites the tensors, buffers included, with those of rank ``src``."""
    for work in [group.broadcast(x, src, key=k, async_op=True) for k, x in _tensors(parameters)]:
        work.wait()


def average_parameters(parameters: Parameters, group: Group) -> None:
    """A collective that replaces each floating-point tensor by its mean over all ranks."""
    floats = [(key, x) for key, x in _tensors(parameters) if x.is_floating_point()]
    for work in [group.all_reduce(x, "mean", key=key, async_op=True) for key, x in floats]:
        work.wait()


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, group: Group, src: int = 0) -> None:
    """A collective that copies the state and group options of rank ``src``, bit for bit.

    The optimizer may be fresh. Values are tensors, numbers, strings, and containers of those.
    """
    groups = optimizer.param_groups
    parameters = [tensor for options in groups for tensor in options["params"]]
    layout = [[list(tensor.shape) for tensor in options["params"]] for options in groups]
    tensors: list[torch.Tensor] = []
    outline: dict[str, Any] = {}
    if group.rank == src:
        settings = [{k: v for k, v in options.items() if k != "params"} for options in groups]
        state = [optimizer.state.get(tensor) for tensor in parameters]
        try:
            outline = {"layout": layout, "tree": _describe([settings, state], tensors)}
        except TypeError as error:  # All ranks are to hear of it.
            outline = {"error": str(error)}
    outline = _broadcast_json(outline, group, src)
    if "error" in outline:
        raise TypeError(outline["error"])
    if group.rank != src:
        settings, state = _build(outline["tree"], tensors)
    broadcast_parameters(tensors, group, src)
    if group.rank == src:
        return
    if outline["layout"] != layout:
        raise ValueError(
            f"the optimizer of rank {src} has other groups or parameters than this one"
        )
    for options, own in zip(settings, groups, strict=True):
        own.update(_placed(options, parameters[0].device))
    for entry, tensor in zip(state, parameters, strict=True):
        optimizer.state.pop(tensor, None)
        if entry is not None:
            optimizer.state[tensor] = _placed(entry, tensor.device)


def _tensors(parameters: Parameters) -> list[tuple[str | None, torch.Tensor]]:
    if isinstance(parameters, torch.nn.Module):
        parameters = parameters.state_dict()
    if isinstance(parameters, Mapping):  # A module's extra state need not be a tensor.
        parameters = [item for item in parameters.items() if isinstance(item[1], torch.Tensor)]
    named = [item if isinstance(item, tuple) else (None, item) for item in parameters]
    if strays := [x for _, x in named if not isinstance(x, torch.Tensor)]:
        raise TypeError(f"expected tensors, not {type(strays[0]).__name__}")
    return named


def _broadcast_json(value: Any, group: Group, src: int) -> Any:
    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    length = int(group.broadcast(np.array(text.size), src))
    return json.loads(group.broadcast(np.resize(text, length), src).tobytes())


def _describe(value: Any, tensors: list[torch.Tensor]) -> Any:
    """As JSON, which keeps every bit of a float. Nothing is pickled."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return {"tensor": [str(value.dtype).removeprefix("torch."), value.shape, value.is_cpu]}
    if isinstance(value, np.number | np.bool_):
        return {"numpy": [value.dtype.name, value.item()]}
    if isinstance(value, dict):
        return {"dict": _describe([list(item) for item in value.items()], tensors)}
    if isinstance(value, list | tuple):
        items = [_describe(item, tensors) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, bool | int | float | str | None):
        return value
    raise TypeError(f"the optimizer's state holds a {type(value).__name__}, which cannot be sent")


def _build(tree: Any, tensors: list[torch.Tensor]) -> Any:
    match tree:
        case {"tensor": [name, shape, on_cpu]} if isinstance(getattr(torch, name, 0), torch.dtype):
            tensors.append(torch.empty(shape, dtype=getattr(torch, name)))
            return tensors[-1] if on_cpu else _ForDevice(tensors[-1])
        case {"numpy": [name, number]}:
            return np.dtype(name).type(number)
        case {"dict": items}:
            return dict(_build(items, tensors))
        case {"tuple": items}:
            return tuple(_build(items, tensors))
        case list():
            return [_build(item, tensors) for item in tree]
        case dict():
            raise DecodeError("the optimizer's state holds something unknown")
    return tree


class _ForDevice:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


def _placed(tree: Any, device: torch.device) -> Any:
    return tree_map_only(_ForDevice, lambda held: held.tensor.to(device), tree)
