"""Carries what the stages of ``torch.distributed.pipelining`` send to each other.

A schedule asks its stage for lists of sends and receives, and starts them itself. Those lists are
the one place where a tensor's direction and micro-batch are known. So they are intercepted there,
and pointed at a process group of ours. Shapes and other metadata stay on the stage's own group.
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

Direction = Literal["forward", "backward"]
_GRADIENT_TAG = 1
"""Marks the receives of gradients."""


class _Plan(NamedTuple):
    direction: Direction
    policy: Policy
    key: str
    remembered: bool
    """Otherwise it is like the first call of a stream, and leaves no trace."""


def in_epilogue(stage: int, stages: int, microbatch: int, microbatches: int) -> bool:
    """Whether 1F1B sends this gradient with no forward pass left to hide it behind."""
    return microbatch >= microbatches - (stages - stage)


class Links(backend.ProcessGroup):
    def __init__(
        self,
        group: Group,
        ranks: list[int],
        codecs: dict[Direction, Policy],
        scaler: GradScaler | None,
        *,
        epilogue_only: bool,
    ) -> None:
        """``ranks`` are those of the group, as the job numbers them."""
        super().__init__(group)
        self.streams = self._new_streams(group._seed)
        self.zero_masks = ZeroMasks(group, codecs["backward"])
        self.sends: Counter[tuple[Direction, bool]] = Counter()
        """By direction, and by whether they went through a codec."""
        self._ranks, self._codecs, self._scaler = ranks, codecs, scaler
        self._epilogue_only = epilogue_only
        self._tags = itertools.count(1)
        self._planned: dict[int, _Plan] = {}
        self._before_step: _core.Mark | None = None

    def attach(self, stage: Any) -> None:
        wrap_stage_operations(stage, partial(self._sending, stage), self._rerouted)

    def end_step(self, *, keep: bool) -> None:
        if not keep and self._before_step is not None:
            self.streams.rewind(self._before_step)
        self._before_step = None

    def _new_streams(self, seed: int) -> _core.Streams:
        return _core.Streams(seed, self.group.rank, self.group.size)

    def _rerouted(self, backward: bool, original: ListOperations) -> ListOperations:
        def listed(microbatch: int) -> list[dist.P2POp]:
            operations = original(microbatch)
            for operation in operations:
                assert operation.peer is not None
                operation.group, operation.group_peer = self, self._ranks.index(operation.peer)
                operation.tag = _GRADIENT_TAG if backward else 0
            return operations

        return listed

    def _sending(self, stage: Any, backward: bool, original: ListOperations) -> ListOperations:
        direction: Direction = "backward" if backward else "forward"

        def listed(microbatch: int) -> list[dist.P2POp]:
            operations = self._rerouted(backward, original)(microbatch)
            for slot, operation in enumerate(operations):
                operation.tag = next(self._tags)
                self._planned[operation.tag] = self._plan(stage, direction, microbatch, slot)
            return operations

        return listed

    def _plan(self, stage: Any, direction: Direction, microbatch: int, slot: int) -> _Plan:
        """All micro-batches share a key, so that one's error goes with the next."""
        key = f"{direction}/{stage.stage_index}/{slot}"
        place = stage.stage_index, stage.num_stages, microbatch, stage.chunks
        if direction == "backward" and self._epilogue_only and not in_epilogue(*place):
            return _Plan(direction, "none", key, remembered=False)
        return _Plan(direction, self._codecs[direction], key, remembered=stage.has_backward)

    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> backend.TorchWork:
        x, plan = backend.real(tensors[0]), self._planned.pop(tag)
        backward = plan.direction == "backward"
        part = op_arguments.input_part(
            x, plan.policy, plan.key, "gradient" if backward else "activation"
        )
        streams = self.streams if plan.remembered else self._new_streams(self.streams.seed)
        if self._scaler and plan.remembered:
            self._before_step = self._before_step or streams.mark()
        applied = _core.next_codec(export(x), part[1], streams, f"{plan.key} to {dst}")
        scale = loss_scale_of(self._scaler) if backward else 1.0
        masks = self.zero_masks.send(x, applied, dst) if backward else []
        future = self.group._core.send(part, dst, scale, streams)
        self.sends[plan.direction, applied.name != "none"] += 1
        return backend.TorchWork([Work(self.group, future, lambda: None), *masks], tensors)

    def recv(self, tensors: list[Tensor], src: int, tag: int = 0) -> backend.TorchWork:
        x = backend.real(tensors[0])
        work = self.group.recv(x, src, async_op=True)
        mask = self.zero_masks.recv(src) if tag == _GRADIENT_TAG else None
        return backend.TorchWork([work], tensors, partial(restore_zeros, x, mask) if mask else None)
