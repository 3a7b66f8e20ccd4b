"""An optimizer's tensors by name."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import torch

from thinwire._errors import MismatchError
from thinwire.torch._tensors import plain

NamedTensors: TypeAlias = dict[str, torch.Tensor]
ExtraTensors: TypeAlias = Mapping[str, torch.Tensor] | Iterable[torch.Tensor]


def parameters_of(optimizer: torch.optim.Optimizer) -> NamedTensors:
    """By their names if the optimizer was given those, and otherwise numbered across its groups."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected an optimizer, not {type(optimizer).__name__}")
    named: NamedTensors = {}
    for group in optimizer.param_groups:
        names = group.get("param_names") or [None] * len(group["params"])
        for name, parameter in zip(names, group["params"], strict=True):
            named[str(len(named)) if name is None or name in named else name] = parameter
    return named


def extras_of(tensors: ExtraTensors) -> NamedTensors:
    entries = tensors.items() if isinstance(tensors, Mapping) else enumerate(tensors)
    named = {f"extra.{name}": x for name, x in entries}
    if not all(isinstance(x, torch.Tensor) for x in named.values()):
        raise TypeError("extra_tensors is a list or a map of tensors, such as model.buffers()")
    return named


def views(tensors: NamedTensors) -> NamedTensors:
    return {name: plain(x) for name, x in tensors.items()}


def shard_of(parameters: Iterable[torch.Tensor]) -> str:
    """Names the part of the DTensors that this process holds. It is empty if they are whole."""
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


def on_host(tensors: NamedTensors) -> NamedTensors:
    """Copies that take no device memory."""
    return {name: plain(x).to("cpu", copy=True) for name, x in tensors.items()}


def displacement(shared: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """``shared`` less ``parameter``, without the error of rounding ``shared`` to its dtype."""
    own = plain(parameter)
    return shared.to(own.dtype).to(shared.dtype) - own


def check_shapes(own: NamedTensors, source: Mapping[str, torch.Tensor]) -> None:
    """Before anything is overwritten."""
    if len(own) != len(source):
        raise MismatchError(f"this peer has {len(own)} tensors, and the state has {len(source)}")
    for (name, x), other in zip(own.items(), source.values(), strict=True):
        if (own_shape := list(plain(x).shape)) != (source_shape := list(plain(other).shape)):
            raise MismatchError(
                f"tensor {name!r} is {own_shape} here, and {source_shape} in the state"
            )


@torch.no_grad()
def overwrite(own: NamedTensors, source: Mapping[str, torch.Tensor]) -> None:
    for x, value in zip(own.values(), source.values(), strict=True):
        plain(x).copy_(plain(value))
