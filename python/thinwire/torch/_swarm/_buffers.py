"""The tensors that belong to a model's state and not to its optimizer, such as BatchNorm's."""

import gc
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from thinwire._errors import MismatchError
from thinwire.torch import _compat
from thinwire.torch._swarm import _tensors
from thinwire.torch._swarm._tensors import Copies, Extras, Named

_SMALL = 2**13  # A buffer of up to so many values is in every round, in case it has changed.


class Buffers:
    """The caller's ``extra_tensors``, or by default the persistent buffers of the model.

    Of the model's buffers, only those that some peer has changed are averaged. So constants keep
    their bits, and large ones such as attention masks cost no traffic.
    """

    def __init__(self, parameters: Named, extra_tensors: Extras | None) -> None:
        self._extras = _tensors.extras_of(() if extra_tensors is None else extra_tensors)
        if shared := sorted(parameters.keys() & self._extras.keys()):
            raise ValueError(f"a parameter is called {shared[0]!r}: give extra_tensors other names")
        found = _find_buffers(list(parameters.values())) if extra_tensors is None else []
        # By module and attribute, since a module may assign a new tensor to its buffer.
        self._places = {f"#buffer.{number}": place for number, place in enumerate(found)}
        self.varying = [
            name
            for name, (module, _) in self._places.items()
            if getattr(module, "track_running_stats", False)
        ]
        """The buffers that are known to change. Peers in lockstep agree on this list."""
        self.mark()

    def tensors(self) -> Named:
        return self._extras | self._found()

    def add_to(self, copies: Copies, *, large_too: bool = False) -> None:
        """Without ``large_too``, a large buffer is in the rounds after the one that flags it."""
        copies.copy(self._extras, "unspecified")
        if not (found := self._found()):
            return
        sent = {
            name: x
            for name, x in found.items()
            if large_too or x.numel() <= _SMALL or name in self.varying
        }
        copies.copy(sent, "unspecified")
        changed = [
            name in self.varying or _tensors.checksum(x) != self._checksums[name]
            for name, x in found.items()
        ]
        copies.add_numbers("changed", changed)

    def take_flags(self, copies: Copies) -> None:
        """Call it before ``copies.write_back``, which then leaves the constants alone."""
        if "#changed" not in copies.values:
            return
        flags = dict(zip(self._places, copies.numbers("changed"), strict=True))
        self.varying = [name for name in flags if flags[name] > 0 or name in self.varying]
        for name in flags.keys() - self.varying:
            copies.discard(name)

    def check_fit(self, given: Mapping[str, torch.Tensor]) -> None:
        if not self._places:
            _tensors.check_fit(self._extras, given)
        elif len(given) != len(self._places):
            raise MismatchError(
                f"this model has {len(self._places)} buffers, and the state has {len(given)}: "
                "give every peer the same extra_tensors"
            )

    def overwrite(self, given: Mapping[str, torch.Tensor]) -> None:
        for (module, attribute), value in zip(self._places.values(), given.values(), strict=False):
            # Some buffers, such as those of quantization observers, get their shape in training.
            if (own := getattr(module, attribute)).shape != value.shape and not own.is_complex():
                setattr(module, attribute, own.new_empty(value.shape))
        _tensors.overwrite(self.tensors(), given)
        self.mark()

    def mark(self) -> None:
        """The buffers have been loaded, which does not make them varying."""
        self._checksums = {name: _tensors.checksum(x) for name, x in self._found().items()}

    def _found(self) -> Named:
        return {name: getattr(*place) for name, place in self._places.items()}


def _find_buffers(parameters: list[torch.Tensor]) -> list[tuple[nn.Module, str]]:
    """The dense buffers that ``state_dict`` has, in the models that own these parameters."""
    places: dict[int, tuple[nn.Module, str]] = {}
    for model in _models_of(parameters):
        for module in model.modules():
            for name, x in module.named_buffers(recurse=False):
                persistent = _compat.is_persistent(module, name)
                dense = x.layout == torch.strided and not (
                    x.is_quantized or nn.parameter.is_lazy(x)
                )
                if persistent and dense and (x.is_cpu or x.is_cuda):
                    places.setdefault(id(x), (module, name))
    return list(places.values())


def _models_of(parameters: list[torch.Tensor]) -> list[nn.Module]:
    """The outermost modules that hold any of the parameters, in one order on every peer."""
    # The search is slow for many parameters, and one usually leads to a model that has them all.
    models, rest = [], parameters
    while found := _outermost(rest[-1:]) or _outermost(rest[:-1]):
        models += found
        covered = {id(p) for model in found for p in model.parameters()}
        rest = [p for p in rest[:-1] if id(p) not in covered]
    positions = {id(parameter): position for position, parameter in enumerate(parameters)}

    def order(model: nn.Module) -> tuple[int, list[int]]:
        held = [positions[id(p)] for p in model.parameters() if id(p) in positions]
        return -len(held), held

    return sorted(models, key=order)


def _outermost(members: Sequence[object]) -> list[nn.Module]:
    ancestors: dict[int, nn.Module] = {}
    while members := [module for module in _holders(members) if id(module) not in ancestors]:
        ancestors |= {id(module): module for module in members}
    inner = {id(child) for module in ancestors.values() for child in module.children()}
    return [module for key, module in ancestors.items() if key not in inner]


def _holders(members: Sequence[object]) -> list[nn.Module]:
    """The modules that have one of ``members`` as a parameter or a child.

    PyTorch keeps no link in that direction, so this asks the garbage collector. A member is in a
    dict, to which the module refers either directly or through its ``__dict__``.
    """

    def referrers(objects: Sequence[object]) -> list[object]:
        return gc.get_referrers(*objects) if objects else []

    tables = [it for it in referrers(members) if isinstance(it, dict)]
    near = referrers(tables)
    far = referrers([it for it in near if _compat.is_module_dict(it)])
    wanted = set(map(id, members))
    return [
        module
        for module in near + far
        if isinstance(module, nn.Module)
        and not wanted.isdisjoint(map(id, [*module.parameters(recurse=False), *module.children()]))
    ]
