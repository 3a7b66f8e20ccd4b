"""Helpers for dicts of tensors by name."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import torch

from thinwire._errors import MismatchError
from thinwire.torch._tensors import local_view

NamedTensors: TypeAlias = dict[str, torch.Tensor]
ExtraTensors: TypeAlias = Mapping[str, torch.Tensor] | Iterable[torch.Tensor]


def optimizer_parameters(optimizer: torch.optim.Optimizer) -> NamedTensors:
    """The optimizer's parameters, by name if it has names, and otherwise by position."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected an optimizer, not {type(optimizer).__name__}")
    named: NamedTensors = {}
    for group in optimizer.param_groups:
        names = group.get("param_names") or [None] * len(group["params"])
        for name, parameter in zip(names, group["params"], strict=True):
            named[str(len(named)) if name is None or name in named else name] = parameter
    return named


def name_extra_tensors(tensors: ExtraTensors) -> NamedTensors:
    entries = tensors.items() if isinstance(tensors, Mapping) else enumerate(tensors)
    named = {f"extra.{name}": x for name, x in entries}
    if not all(isinstance(x, torch.Tensor) for x in named.values()):
        raise TypeError("extra_tensors is a list or a map of tensors, such as model.buffers()")
    return named


def views(tensors: NamedTensors) -> NamedTensors:
    return {name: local_view(x) for name, x in tensors.items()}


def describe_shard(parameters: Iterable[torch.Tensor]) -> str:
    """Describes which shard of the DTensors this process holds, or returns "" if it holds all."""
    shards = []
    for parameter in parameters:
        if (mesh := getattr(parameter, "device_mesh", None)) is not None:
            dimensions = zip(parameter.placements, mesh.get_coordinate(), mesh.shape, strict=True)  # type: ignore[attr-defined]
            shards.append(
                " x ".join(
                    f"{i} of {n}" for placement, i, n in dimensions if not placement.is_replicate()
                )
            )
    return ", ".join(filter(None, dict.fromkeys(shards)))


def copy_to_host(tensors: NamedTensors) -> NamedTensors:
    """Copies the tensors to the CPU, where they take no device memory."""
    return {name: local_view(x).to("cpu", copy=True) for name, x in tensors.items()}


def pseudo_gradient(shared: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """``shared - parameter``, without the error of rounding ``shared`` to the parameter's dtype."""
    own = local_view(parameter)
    return shared.to(own.dtype).to(shared.dtype) - own


def check_shapes(own: NamedTensors, source: Mapping[str, torch.Tensor]) -> None:
    """Raises ``MismatchError`` unless ``source`` has tensors of the same shapes, in order."""
    if len(own) != len(source):
        raise MismatchError(f"this peer has {len(own)} tensors, and the state has {len(source)}")
    for (name, x), other in zip(own.items(), source.values(), strict=True):
        if (own_shape := list(local_view(x).shape)) != (
            source_shape := list(local_view(other).shape)
        ):
            raise MismatchError(
                f"tensor {name!r} is {own_shape} here, and {source_shape} in the state"
            )


@torch.no_grad()
def overwrite(own: NamedTensors, source: Mapping[str, torch.Tensor]) -> None:
    """Copies ``source`` into ``own``. Tensors are matched by position, not by name."""
    for x, value in zip(own.values(), source.values(), strict=True):
        local_view(x).copy_(local_view(value))
