"""Carries the activations and gradients between the stages of ``torch.distributed.pipelining``.

A schedule asks its stage for lists of sends and receives, and starts them itself. A tensor's
direction and micro-batch are known only in the methods that make those lists. This module therefore
wraps the methods, and redirects each operation to ``StageLinks``, a process group that compresses.
Shapes and other metadata stay on the stage's original process group.
"""

import itertools
from collections import Counter
from functools import partial
from typing import Any, Literal, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from thinwire import _core
from thinwire._base.arguments import export
from thinwire._codec.policies import Policy
from thinwire._collective import op_arguments
from thinwire._collective.group import Group, Work
from thinwire.torch._compat import ListOperations, wrap_stage_operations
from thinwire.torch._distributed import backend
from thinwire.torch._pipeline.zero_masks import ZeroMasks, restore_zeros
from thinwire.torch._reducer import loss_scale_of
from thinwire.torch._tensors import as_real

Direction = Literal["forward", "backward"]
_GRADIENT_TAG = 1
"""The tag of a gradient's receive. An activation's receive has the tag 0."""


class _SendPlan(NamedTuple):
    """How one tensor is to be sent."""

    direction: Direction
    policy: Policy
    key: str
    keeps_state: bool
    """If false, the tensor is encoded with fresh codec state, which is then discarded."""


def in_epilogue(stage: int, stages: int, microbatch: int, microbatches: int) -> bool:
    """Whether 1F1B sends this gradient when no forward pass is left to overlap with the send."""
    return microbatch >= microbatches - (stages - stage)


class StageLinks(backend.ProcessGroup):
    """A process group whose ``send`` and ``recv`` compress what pipeline stages exchange.

    ``ranks`` has the global rank of each member of ``group``.
    """

    def __init__(
        self,
        group: Group,
        ranks: list[int],
        codecs: dict[Direction, Policy],
        scaler: GradScaler | None,
        *,
        epilogue_only: bool,
    ) -> None:
        super().__init__(group)
        self.streams = self._new_streams(group._seed)
        self.zero_masks = ZeroMasks(group, codecs["backward"])
        self.sends: Counter[tuple[Direction, bool]] = Counter()
        """The number of sends, by direction and by whether they were compressed."""
        self._ranks, self._codecs, self._scaler = ranks, codecs, scaler
        self._epilogue_only = epilogue_only
        self._tags = itertools.count(1)
        self._plans_by_tag: dict[int, _SendPlan] = {}
        """Each listed send gets a unique tag, by which ``send`` finds its plan."""
        self._before_step: _core.Mark | None = None

    def attach(self, stage: Any) -> None:
        """Redirects the stage's sends and receives to this process group."""
        wrap_stage_operations(stage, partial(self._reroute_sends, stage), self._reroute)

    def end_step(self, *, keep: bool) -> None:
        """Commits the step's codec state if ``keep`` is true, and otherwise rolls it back."""
        if not keep and self._before_step is not None:
            self.streams.rewind(self._before_step)
        self._before_step = None

    def _new_streams(self, seed: int) -> _core.Streams:
        return _core.Streams(seed, self.group.rank, self.group.size)

    def _reroute(self, backward: bool, original: ListOperations) -> ListOperations:
        """Wraps ``original`` so that the operations it lists use this process group."""

        def list_operations(microbatch: int) -> list[dist.P2POp]:
            operations = original(microbatch)
            for operation in operations:
                assert operation.peer is not None
                operation.group, operation.group_peer = self, self._ranks.index(operation.peer)
                operation.tag = _GRADIENT_TAG if backward else 0
            return operations

        return list_operations

    def _reroute_sends(
        self, stage: Any, backward: bool, original: ListOperations
    ) -> ListOperations:
        """Like ``_reroute``, but also makes a plan for each send."""
        direction: Direction = "backward" if backward else "forward"

        def list_operations(microbatch: int) -> list[dist.P2POp]:
            operations = self._reroute(backward, original)(microbatch)
            for slot, operation in enumerate(operations):
                operation.tag = next(self._tags)
                self._plans_by_tag[operation.tag] = self._plan_send(
                    stage, direction, microbatch, slot
                )
            return operations

        return list_operations

    def _plan_send(self, stage: Any, direction: Direction, microbatch: int, slot: int) -> _SendPlan:
        """Plans the send of tensor number ``slot`` of a micro-batch.

        All micro-batches share a key, so each one's residual is sent with the next (lazy error
        propagation).
        """
        key = f"{direction}/{stage.stage_index}/{slot}"
        position = stage.stage_index, stage.num_stages, microbatch, stage.chunks
        if direction == "backward" and self._epilogue_only and not in_epilogue(*position):
            return _SendPlan(direction, "none", key, keeps_state=False)
        return _SendPlan(direction, self._codecs[direction], key, keeps_state=stage.has_backward)

    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> backend.TorchWork:
        x, plan = as_real(tensors[0]), self._plans_by_tag.pop(tag)
        backward = plan.direction == "backward"
        part = op_arguments.input_part(
            x, plan.policy, plan.key, "gradient" if backward else "activation"
        )
        streams = self.streams if plan.keeps_state else self._new_streams(self.streams.seed)
        if self._scaler and plan.keeps_state:
            self._before_step = self._before_step or streams.mark()
        applied = _core.next_codec(export(x), part[1], streams, f"{plan.key} to {dst}")
        scale = loss_scale_of(self._scaler) if backward else 1.0
        masks = self.zero_masks.send(x, applied, dst) if backward else []
        future = self.group._core.send(part, dst, scale, streams)
        self.sends[plan.direction, applied.name != "none"] += 1
        return backend.TorchWork([Work(self.group, future, lambda: None), *masks], tensors)

    def recv(self, tensors: list[Tensor], src: int, tag: int = 0) -> backend.TorchWork:
        x = as_real(tensors[0])
        work = self.group.recv(x, src, async_op=True)
        mask = self.zero_masks.recv(src) if tag == _GRADIENT_TAG else None
        return backend.TorchWork([work], tensors, partial(restore_zeros, x, mask) if mask else None)
