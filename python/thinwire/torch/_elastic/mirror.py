"""The copy of a host's weights on which its rounds work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from thinwire._core import Codec
from thinwire.torch._local import slices
from thinwire.torch._local.plan import Demand
from thinwire.torch._local.updates import UpdateRound
from thinwire.torch._swarm.named_tensors import NamedTensors
from thinwire.torch._tensors import digest_of

_FLAG_CODEC = Codec("lossless")


@dataclass(eq=False)
class MirroredSlice(slices.Slice):
    """A slice whose ``parameter`` is a copy in host memory, as of the step ``read_at``.

    The model may be in the middle of a step, so changes wait in ``residual`` until it is not.
    """

    has_change: bool = False
    replaces_model: bool = False
    """Whether the model is to take the copy's values, and lose its later steps."""
    read_at: int = 0
    sent_at: int = 0
    """What ``read_at`` was when the slice was last sent."""

    def move_local(self, change: torch.Tensor) -> None:
        change = change.reshape(self.shared.shape)
        self.residual = change if self.residual is None else self.residual.add_(change)
        self.has_change = True

    def show_shared(self) -> None:
        super().show_shared()
        self.replaces_model = self.has_change = True

    def drop_unsent(self) -> None:
        self.values().copy_(self.shared)
        self.residual, self.has_change, self.replaces_model = None, False, True
        self.sent_at = self.read_at

    def take_write(self, *, with_change: bool) -> "Write | None":
        """What the model has to take. It must then be read again."""
        change = None
        if with_change and self.has_change:
            change, self.residual, self.has_change = self.residual, None, False
        if self.replaces_model:
            self.replaces_model = False
            return Write(self.values().clone() if change is None else self.values() + change, True)
        return None if change is None else Write(change, False)

    def keep_remainder(self, remainder: torch.Tensor) -> None:
        """Keeps what a 16-bit parameter could not hold, until the next change."""
        self.residual = remainder if self.residual is None else self.residual.add_(remainder)

    def own_state(self) -> dict[str, torch.Tensor | None]:
        """What the model's own checkpoint lacks."""
        return {
            "residual": None if self.residual is None else self.residual.clone(),
            "replacement": self.values().clone() if self.replaces_model else None,
        }

    def load_own_state(self, state: Mapping[str, torch.Tensor | None]) -> None:
        if (residual := state["residual"]) is not None:
            self.move_local(residual.to("cpu", copy=True))
        if (replacement := state["replacement"]) is not None:
            self.values().copy_(replacement)
            self.replaces_model = True

    def shared_state(self) -> dict[str, Any]:
        """The bases have 8 significant bits, so bf16 holds them exactly."""
        state = super().shared_state()
        return state | {"bases": [x if x is None else x.bfloat16() for x in state["bases"]]}

    def load_shared_state(self, state: dict[str, Any]) -> None:
        bases = [x if x is None else x.float() for x in state["bases"]]
        super().load_shared_state(state | {"bases": bases})


class Write(NamedTuple):
    values: torch.Tensor
    replaces: bool
    """Otherwise the values are added."""


class Averaged(NamedTuple):
    """A parameter or a buffer that rounds average."""

    copy: torch.Tensor
    """In host memory, and in at least fp32."""
    codec: Codec
    is_small: bool


class Extra(NamedTuple):
    """A tensor that no round averages, such as a frozen parameter."""

    values: torch.Tensor | None
    """None if this host has it only in shards, and so cannot serve it."""
    digest: int


class Mirror:
    """A host's averaged tensors, cut into slices, and its other tensors."""

    def __init__(self, averaged: Mapping[str, Averaged], extras: dict[str, Extra]) -> None:
        total = sum(it.copy.numel() for it in averaged.values())
        self.slices: dict[str, MirroredSlice] = {}
        self.demands: list[Demand] = []
        for name, (x, codec, is_small) in averaged.items():
            parts = slices.cut(MirroredSlice(name, name, x, None, x.clone()), total)
            self.slices |= {part.name: part for part in parts}
            self.demands.append(Demand(name, [part.matrix for part in parts], codec, is_small))
        self.nbytes = sum(it.copy.nbytes for it in averaged.values())
        self.extras = extras
        self.received_extras: NamedTensors = {}
        """Extras from other hosts, which the model has yet to take."""

    def digests(self) -> dict[str, int]:
        """Of each slice's shared values, and of each extra."""
        shared = {name: digest_of([part.shared]) for name, part in self.slices.items()}
        return shared | {name: extra.digest for name, extra in self.extras.items()}

    def tensors(self) -> NamedTensors:
        """The tensors that another host can download, under the names of ``digests``."""
        extras = {name: x for name, (x, _) in self.extras.items() if x is not None}
        return {name: part.shared for name, part in self.slices.items()} | extras

    def receive_extra(self, name: str, x: torch.Tensor, digest: int) -> None:
        self.extras[name], self.received_extras[name] = Extra(x, digest), x


class SwarmRound(UpdateRound):
    """A round in a swarm, which has only means. A host may be in it without contributing."""

    def __init__(self, parts: Sequence[MirroredSlice], *, contributes: bool) -> None:
        super().__init__(overlapped=True)
        self.parts, self.contributes = parts, contributes

    def progress_of(self, part: slices.Slice) -> torch.Tensor:
        return part.unsent() if self.contributes else part.shared.new_zeros(part.matrix)

    def add_flags(self, name: str, flags: torch.Tensor) -> None:
        # The mean of a flag that one host has set is never too small for bf16.
        self.add({name: flags.bfloat16()}, "unspecified", _FLAG_CODEC)

    def flagged(self, name: str, count: int) -> torch.Tensor:
        return self.values[name] > 0
