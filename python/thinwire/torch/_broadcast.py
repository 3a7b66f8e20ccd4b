"""Collectives that make the ranks' models and optimizers equal."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import torch

from thinwire._collective.group import Group
from thinwire.torch import _state_tree
from thinwire.torch._tensors import refuse_dtensors

Parameters: TypeAlias = torch.nn.Module | Mapping[str, Any] | Iterable[Any]
"""A model, a state dictionary, or tensors with or without their names."""


def broadcast_parameters(parameters: Parameters, group: Group, src: int = 0) -> None:
    """Overwrite every rank's tensors with those of rank ``src``. This is a collective.

    Args:
        parameters: A model (with its buffers), a state dict, or an iterable of tensors or of
            ``(name, tensor)`` pairs.
        group: The ranks to broadcast to.
        src: The rank whose values all ranks get.

    Raises:
        TypeError: An iterable holds something other than a tensor.
        MismatchError: The ranks' tensors do not match.
        PeerLostError: Another rank has been lost.
    """
    for work in [
        group.broadcast(x, src, key=k, async_op=True) for k, x in _named_tensors(parameters)
    ]:
        work.wait()


def average_parameters(parameters: Parameters, group: Group) -> None:
    """Replace each floating-point tensor by its mean over all ranks. This is a collective.

    Args:
        parameters: A model (with its buffers), a state dict, or an iterable of tensors or of
            ``(name, tensor)`` pairs. Tensors of other dtypes are left alone.
        group: The ranks to average over.

    Raises:
        TypeError: An iterable holds something other than a tensor.
        MismatchError: The ranks' tensors do not match.
        PeerLostError: Another rank has been lost.
    """
    floats = [(key, x) for key, x in _named_tensors(parameters) if x.is_floating_point()]
    for work in [group.all_reduce(x, "mean", key=key, async_op=True) for key, x in floats]:
        work.wait()


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, group: Group, src: int = 0) -> None:
    """Copy the optimizer state and group options of rank ``src`` to every rank, bit for bit.

    This is a collective. Nothing is pickled, so the values must be tensors, numbers, strings, or
    containers of those.

    Args:
        optimizer: This rank's optimizer. It need not have taken a step.
        group: The ranks to broadcast to.
        src: The rank whose state all ranks get.

    Raises:
        TypeError: A parameter is a DTensor, or the state holds a value that cannot be sent.
        ValueError: This rank's optimizer has other groups or parameter shapes than that of ``src``.
        PeerLostError: Another rank has been lost.
    """
    groups = optimizer.param_groups
    parameters = [tensor for options in groups for tensor in options["params"]]
    refuse_dtensors(parameters, "broadcast_optimizer_state")
    own = {
        "shapes": [[list(tensor.shape) for tensor in options["params"]] for options in groups],
        "options": [{k: v for k, v in options.items() if k != "params"} for options in groups],
        "state": [optimizer.state.get(tensor) for tensor in parameters],
    }

    def device_of(path: str) -> torch.device:
        section, position, *_ = path.split("/")
        is_state = section == "state" and int(position) < len(parameters)
        device: torch.device = parameters[int(position) if is_state else 0].device
        return device

    received = _state_tree.broadcast(own, src, group, device_of)
    if group.rank == src:
        return
    if received["shapes"] != own["shapes"]:
        raise ValueError(
            f"the optimizer of rank {src} has other groups or parameters than this one"
        )
    for options, new in zip(groups, received["options"], strict=True):
        options.update(new)
    for tensor, entry in zip(parameters, received["state"], strict=True):
        optimizer.state.pop(tensor, None)
        if entry is not None:
            optimizer.state[tensor] = entry


def _named_tensors(parameters: Parameters) -> list[tuple[str | None, torch.Tensor]]:
    if isinstance(parameters, torch.nn.Module):
        parameters = parameters.state_dict()
    if isinstance(parameters, Mapping):  # A module's extra state need not be a tensor.
        parameters = [item for item in parameters.items() if isinstance(item[1], torch.Tensor)]
    named = [item if isinstance(item, tuple) else (None, item) for item in parameters]
    if non_tensors := [x for _, x in named if not isinstance(x, torch.Tensor)]:
        raise TypeError(f"expected tensors, not {type(non_tensors[0]).__name__}")
    return named
