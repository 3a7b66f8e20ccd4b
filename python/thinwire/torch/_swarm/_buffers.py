"""Puts a model's buffers, or the caller's extra tensors, into rounds and downloads."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from thinwire._errors import MismatchError
from thinwire.torch._buffers import Buffers
from thinwire.torch._swarm import _tensors
from thinwire.torch._swarm._copies import Copies
from thinwire.torch._swarm._tensors import Extras, Named

_SMALL = 2**13  # A buffer of up to so many values is in every round, in case it has changed.


class AveragedBuffers:
    """The caller's ``extra_tensors``, or by default the persistent buffers of the model.

    Of the model's buffers, only those that some peer has changed are averaged. So constants keep
    their bits, and large ones such as attention masks cost no traffic.
    """

    def __init__(
        self, parameters: Named, models: Sequence[nn.Module], extra_tensors: Extras | None
    ) -> None:
        self._extras = _tensors.extras_of(() if extra_tensors is None else extra_tensors)
        if shared := sorted(parameters.keys() & self._extras.keys()):
            raise ValueError(f"a parameter is called {shared[0]!r}: give extra_tensors other names")
        self._model = Buffers(nn.ModuleList(models if extra_tensors is None else ()), distinct=True)
        self._names = [f"#buffer.{number}" for number in range(len(self._model.owners))]
        self.varying = [
            name
            for name, (module, _) in zip(self._names, self._model.owners.values(), strict=True)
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
        flags = zip(found.items(), self._model.changed(), strict=True)
        changed = [name in self.varying or (flag and _is_averaged(x)) for (name, x), flag in flags]
        copies.add_numbers("changed", changed)

    def take_flags(self, copies: Copies) -> None:
        """Call it before ``copies.write_back``, which then leaves the constants alone."""
        if "#changed" not in copies.values:
            return
        varying = {*copies.names_set_in("changed", self._names), *self.varying}
        self.varying = [name for name in self._names if name in varying]
        for name in set(self._names) - varying:
            copies.discard(name)

    def check_fit(self, given: Mapping[str, torch.Tensor]) -> None:
        if not self._names:
            _tensors.check_fit(self._extras, given)
        elif len(given) != len(self._names):
            raise MismatchError(
                f"this model has {len(self._names)} buffers, and the state has {len(given)}: "
                "give every peer the same extra_tensors"
            )

    def overwrite(self, given: Mapping[str, torch.Tensor]) -> None:
        if self._names:
            self._model.overwrite(dict(enumerate(given.values())))
        else:
            _tensors.overwrite(self._extras, given)
        self.mark()

    def mark(self) -> None:
        """The buffers have been loaded, which does not make them varying."""
        self._model.mark(i for i, x in enumerate(self._model.tensors()) if _is_averaged(x))

    def _found(self) -> Named:
        return dict(zip(self._names, self._model.tensors(), strict=True))


def _is_averaged(x: torch.Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()
