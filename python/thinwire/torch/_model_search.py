"""Finds the models that hold an optimizer's parameters, and the other live optimizers."""

import gc
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import nn

from thinwire.torch import _compat

_T = TypeVar("_T")


def find_models(parameters: list[torch.Tensor]) -> list[nn.Module]:
    """The outermost modules that hold any of the parameters, in the same order on every peer."""
    # Searching from many parameters is slow, and a single parameter usually leads to a model that
    # holds them all.
    models, uncovered = [], parameters
    while found := _outermost(uncovered[-1:]) or _outermost(uncovered[:-1]):
        models += found
        covered = {id(p) for model in found for p in model.parameters()}
        uncovered = [p for p in uncovered[:-1] if id(p) not in covered]
    positions = {id(parameter): position for position, parameter in enumerate(parameters)}

    def order(model: nn.Module) -> tuple[int, list[int]]:
        held = [positions[id(p)] for p in model.parameters() if id(p) in positions]
        return -len(held), held

    return sorted(models, key=order)


def live_instances(kind: type[_T]) -> Iterator[_T]:
    """Yields the objects of a class. Use it where nothing else links to them."""
    gc.collect()  # All ranks must agree on which earlier models are gone.
    return (obj for obj in gc.get_objects() if issubclass(type(obj), kind))


def held_by_other_optimizers(parameters: set[torch.Tensor]) -> set[torch.Tensor]:
    """The parameters of every live optimizer that holds none of ``parameters``."""
    held: set[torch.Tensor] = set()
    for obj in gc.get_objects():
        if issubclass(type(obj), torch.optim.Optimizer):
            own = {p for group in vars(obj).get("param_groups", ()) for p in group["params"]}
            held |= own if own.isdisjoint(parameters) else set()
    return held


def _outermost(members: Sequence[object]) -> list[nn.Module]:
    """The top-level modules that contain any of ``members``, at any depth."""
    ancestors: dict[int, nn.Module] = {}
    while members := [module for module in _parents(members) if id(module) not in ancestors]:
        ancestors |= {id(module): module for module in members}
    inner = {id(child) for module in ancestors.values() for child in module.children()}
    return [module for key, module in ancestors.items() if key not in inner]


def _parents(members: Sequence[object]) -> list[nn.Module]:
    """The modules that have one of ``members`` as a parameter or a child.

    PyTorch keeps no link from a child to its parent, so this asks the garbage collector. A member
    is in a dict, to which the module refers either directly or through its ``__dict__``.
    """

    def referrers(objects: Sequence[object]) -> list[object]:
        return gc.get_referrers(*objects) if objects else []

    dicts = [obj for obj in referrers(members) if isinstance(obj, dict)]
    direct = referrers(dicts)
    indirect = referrers([obj for obj in direct if _compat.is_module_dict(obj)])
    wanted = set(map(id, members))
    return [
        module
        for module in direct + indirect
        if isinstance(module, nn.Module)
        and not wanted.isdisjoint(map(id, [*module.parameters(recurse=False), *module.children()]))
    ]
