"""Puts a model's buffers, or the caller's extra tensors, into rounds and downloads."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from thinwire._errors import MismatchError
from thinwire.torch._buffers import Buffers
from thinwire.torch._swarm import named_tensors
from thinwire.torch._swarm.named_tensors import ExtraTensors, NamedTensors
from thinwire.torch._swarm.round_tensors import RoundTensors

# A buffer of up to this many values is sent in every round, in case it has changed.
_MAX_SMALL_VALUES = 2**13


class AveragedBuffers:
    """The caller's ``extra_tensors``, or by default the persistent buffers of the model.

    Of the model's buffers, only those that some peer has changed are averaged. So constants keep
    their exact values, and large constants such as attention masks cost no traffic.
    """

    def __init__(
        self,
        parameters: NamedTensors,
        models: Sequence[nn.Module],
        extra_tensors: ExtraTensors | None,
        ignored: Iterable[str] = (),
    ) -> None:
        """``ignored`` names buffers of the first model that each peer keeps for itself."""
        self._extras = named_tensors.name_extra_tensors(
            () if extra_tensors is None else extra_tensors
        )
        if clashes := sorted(parameters.keys() & self._extras.keys()):
            raise ValueError(
                f"a parameter is called {clashes[0]!r}: give extra_tensors other names"
            )
        self._buffers = Buffers(
            nn.ModuleList(models if extra_tensors is None else ()), distinct=True
        )
        for name in ignored:
            self._buffers.owners.pop(f"0.{name}", None)
        self._names = [f"#buffer.{number}" for number in range(len(self._buffers.owners))]
        self.varying = [
            name
            for name, (module, _) in zip(self._names, self._buffers.owners.values(), strict=True)
            if getattr(module, "track_running_stats", False)
        ]
        """The buffers that are known to change. Peers with equal versions agree on this list."""
        self.mark()

    def tensors(self) -> NamedTensors:
        return self._extras | self._named_buffers()

    def varying_values(self) -> int:
        return sum(x.numel() for name, x in self._named_buffers().items() if name in self.varying)

    def add_to(
        self, tensors: RoundTensors, *, include_large: bool = False, keep_changes: bool = False
    ) -> None:
        """Adds the tensors to a round, with a flag for each buffer that says whether it changed.

        Without ``include_large``, a large buffer is sent only in the rounds after the round that
        first flags it. Without ``keep_changes``, the mean undoes what happens during the round, so
        buffers that are in one round after another would never change.
        """
        tensors.add_copies(self._extras, "unspecified", keep_changes=keep_changes)
        if not (buffers := self._named_buffers()):
            return
        sent = {
            name: x
            for name, x in buffers.items()
            if include_large or x.numel() <= _MAX_SMALL_VALUES or name in self.varying
        }
        tensors.add_copies(sent, "unspecified", keep_changes=keep_changes)
        flags = zip(buffers.items(), self._buffers.changed(), strict=True)
        changed = [name in self.varying or (flag and _is_averaged(x)) for (name, x), flag in flags]
        tensors.add_numbers("changed", changed)

    def apply_change_flags(self, tensors: RoundTensors) -> None:
        """Updates ``varying`` from a finished round's flags.

        Call this before ``tensors.write_back``, which then skips the buffers that no peer has
        changed.
        """
        if "#changed" not in tensors.values:
            return
        varying = {*tensors.flagged_names("changed", self._names), *self.varying}
        self.varying = [name for name in self._names if name in varying]
        for name in set(self._names) - varying:
            tensors.discard(name)

    def check_shapes(self, loaded: Mapping[str, torch.Tensor]) -> None:
        """Raises ``MismatchError`` if ``loaded`` does not fit.

        The model's buffers are only counted, since ``overwrite`` can resize them.
        """
        if not self._names:
            named_tensors.check_shapes(self._extras, loaded)
        elif len(loaded) != len(self._names):
            raise MismatchError(
                f"this model has {len(self._names)} buffers, and the state has {len(loaded)}: "
                "give every peer the same extra_tensors"
            )

    def overwrite(self, loaded: Mapping[str, torch.Tensor]) -> None:
        if self._names:
            self._buffers.overwrite(dict(enumerate(loaded.values())))
        else:
            named_tensors.overwrite(self._extras, loaded)
        self.mark()

    def mark(self) -> None:
        """Records the buffers' current values, so that loading them does not count as a change."""
        self._buffers.mark(i for i, x in enumerate(self._buffers.tensors()) if _is_averaged(x))

    def _named_buffers(self) -> NamedTensors:
        return dict(zip(self._names, self._buffers.tensors(), strict=True))


def _is_averaged(x: torch.Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()
