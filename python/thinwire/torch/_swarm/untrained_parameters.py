"""The parameters that no round averages, such as frozen ones. Peers compare them by digest."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from thinwire.torch import _compat
from thinwire.torch._loads import ignore_writes
from thinwire.torch._model_search import held_by_other_optimizers
from thinwire.torch._swarm import named_tensors
from thinwire.torch._swarm.named_tensors import NamedTensors
from thinwire.torch._tensors import checksums, digest_of, is_dense, local_view


class UntrainedParameters:
    """The optimizer's ``parameters`` that are not ``averaged``, and the models' other parameters.

    Parameters that another optimizer trains are left alone, and so are parameters that only some
    peers have. A shared state holds the digests of the rest under ``"untrained"``, and under
    ``"missing"`` the values that its receiver lacks.
    """

    def __init__(
        self, parameters: NamedTensors, averaged: NamedTensors, models: Sequence[nn.Module]
    ) -> None:
        self._in_optimizer = set(parameters.values())
        found = {
            str(i): p for i, (name, p) in enumerate(parameters.items()) if name not in averaged
        }
        for number, model in enumerate(models):
            found |= {
                f"{number}.{name}": p
                for name, p in _unprefixed_parameters(model)
                if p not in self._in_optimizer
            }
        # The name includes the shard, as one shard must never replace another.
        self._candidates = {
            f"{name} {named_tensors.describe_shard([p])}".strip(): p
            for name, p in found.items()
            if is_dense(p)
        }
        # For each name: a checksum, and the digest of the values that had this checksum.
        self._digests: dict[str, tuple[int, int]] = {}
        self.replaced: NamedTensors = {}
        """Host copies of the values that ``load`` has overwritten since this dict was cleared."""

    def tensors(self) -> NamedTensors:
        trainable = {p for p in self._candidates.values() if p.requires_grad}
        held = trainable and trainable & held_by_other_optimizers(self._in_optimizer)
        return {name: p for name, p in self._candidates.items() if p not in held}

    def checksums(self) -> dict[str, int]:
        tensors = self.tensors()
        return dict(zip(tensors, checksums(tensors.values()), strict=True))

    def differ_from(self, saved: Mapping[str, int]) -> bool:
        """Whether any parameter has changed since ``saved``, an earlier result of ``checksums``."""
        return any(saved.get(name, value) != value for name, value in self.checksums().items())

    def digests(self) -> dict[str, int]:
        """Each parameter's digest. Hashing is slow, so it is redone only on a new checksum."""
        sums = self.checksums()
        for name, checksum in sums.items():
            if name not in self._digests or self._digests[name][0] != checksum:
                x = local_view(self._candidates[name])
                self._digests[name] = checksum, digest_of([x], f"{name} {[*x.shape]}".encode())
        return {name: self._digests[name][1] for name in sums}

    def missing(self, digests: Mapping[str, int]) -> list[str]:
        """The names of the parameters whose digests differ from another peer's ``digests``."""
        return [name for name, value in self.digests().items() if digests.get(name, value) != value]

    def values(self, names: Sequence[str]) -> NamedTensors:
        """Views to send or to overwrite. 8-bit floats become bytes, as no codec takes them."""
        views = named_tensors.views({name: self._candidates[name] for name in names})
        return {n: x.view(torch.uint8) if x.element_size() == 1 else x for n, x in views.items()}

    def load(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        """Overwrites the parameters that differ from those in another peer's ``state``.

        If their shapes differ, this raises ``MismatchError`` before it overwrites anything.
        """
        own = self.values(self.missing(state["untrained"]))
        received = {name: state["missing"][name] for name in own}
        named_tensors.check_shapes(own, received)
        self.replaced = named_tensors.copy_to_host(own) | self.replaced
        named_tensors.overwrite(own, received)
        ignore_writes(self._candidates[name] for name in own)

    def restore(self) -> None:
        """Puts back the values in ``replaced``."""
        replaced, self.replaced = self.replaced, {}
        named_tensors.overwrite(self.values(list(replaced)), replaced)


def _unprefixed_parameters(model: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Named parameters, without the prefixes of wrappers such as DDP, which some peers may lack."""
    paths = {p: _compat.uncompiled_name(name).split(".") for name, p in model.named_parameters()}
    levels = zip(*(path[:-1] for path in paths.values()), strict=False)
    depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return [(".".join(path[depth:]), p) for p, path in paths.items()]
