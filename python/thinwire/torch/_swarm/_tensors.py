"""An optimizer's tensors by name."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import torch

from thinwire._errors import MismatchError
from thinwire.torch._tensors import plain

Named: TypeAlias = dict[str, torch.Tensor]
Extras: TypeAlias = Mapping[str, torch.Tensor] | Iterable[torch.Tensor]


def parameters_of(optimizer: torch.optim.Optimizer) -> Named:
    """By their names if the optimizer was given those, and otherwise numbered across its groups."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected an optimizer, not {type(optimizer).__name__}")
    named: Named = {}
    for group in optimizer.param_groups:
        names = group.get("param_names") or [None] * len(group["params"])
        for name, parameter in zip(names, group["params"], strict=True):
            named[str(len(named)) if name is None or name in named else name] = parameter
    return named


def extras_of(tensors: Extras) -> Named:
    entries = tensors.items() if isinstance(tensors, Mapping) else enumerate(tensors)
    named = {f"extra.{name}": x for name, x in entries}
    if not all(isinstance(x, torch.Tensor) for x in named.values()):
        raise TypeError("extra_tensors is a list or a map of tensors, such as model.buffers()")
    return named


def views(tensors: Named) -> Named:
    return {name: plain(x) for name, x in tensors.items()}


def shard_of(parameters: Iterable[torch.Tensor]) -> str:
    """Names the part of the DTensors that this process holds. It is empty if they are whole."""
    places = []
    for parameter in parameters:
        if (mesh := getattr(parameter, "device_mesh", None)) is not None:
            axes = zip(parameter.placements, mesh.get_coordinate(), mesh.shape, strict=True)  # type: ignore[attr-defined]
            places.append(" x ".join(f"{i} of {n}" for how, i, n in axes if not how.is_replicate()))
    return ", ".join(filter(None, dict.fromkeys(places)))


def on_host(tensors: Named) -> Named:
    """Copies that take no device memory."""
    return {name: plain(x).to("cpu", copy=True) for name, x in tensors.items()}


def displacement(common: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """``common`` less ``parameter``, without the error of rounding ``common`` to its dtype."""
    own = plain(parameter)
    return common.to(own.dtype).to(common.dtype) - own


def check_fit(own: Named, given: Mapping[str, torch.Tensor]) -> None:
    """Before anything is overwritten."""
    if len(own) != len(given):
        raise MismatchError(f"this peer has {len(own)} tensors, and the state has {len(given)}")
    for (name, x), other in zip(own.items(), given.values(), strict=True):
        if (ours := list(plain(x).shape)) != (theirs := list(plain(other).shape)):
            raise MismatchError(f"tensor {name!r} is {ours} here, and {theirs} in the state")


@torch.no_grad()
def overwrite(own: Named, given: Mapping[str, torch.Tensor]) -> None:
    for x, value in zip(own.values(), given.values(), strict=True):
        plain(x).copy_(plain(value))
