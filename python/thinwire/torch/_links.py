"""Carries what the stages of ``torch.distributed.pipelining`` send to each other.

A schedule asks its stage for lists of sends and receives, and starts them itself. Those lists are
the one place where a tensor's direction and micro-batch are known. So they are intercepted there,
and pointed at a process group of ours. Shapes and other metadata stay on the stage's own group.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from thinwire import _core, _parts
from thinwire._group import Group, Work
from thinwire.policy import Policy
from thinwire.torch import _backend
from thinwire.torch._exchange import loss_scale_of

Direction = Literal["forward", "backward"]
_Plan: TypeAlias = "tuple[Direction, Policy, str | None]"
_Lister = Callable[[int], list[dist.P2POp]]


def in_epilogue(stage: int, stages: int, microbatch: int, microbatches: int) -> bool:
    """Whether 1F1B sends this gradient with no forward pass left to hide it behind."""
    return microbatch >= microbatches - (stages - stage)


class Links(_backend.ProcessGroup):
    def __init__(
        self,
        group: Group,
        codecs: dict[Direction, Policy],
        scaler: GradScaler | None,
        *,
        epilogue_only: bool,
    ) -> None:
        super().__init__(group)
        self.streams = _core.Streams(group._seed, group.rank, group.size)
        self.sends: Counter[tuple[Direction, bool]] = Counter()
        """By direction, and by whether they went through a codec."""
        self._codecs, self._scaler, self._epilogue_only = codecs, scaler, epilogue_only
        self._tags = itertools.count(1)
        self._planned: dict[int, _Plan] = {}

    def attach(self, stage: Any) -> None:
        stage.get_fwd_send_ops = self._sending(stage, "forward", stage.get_fwd_send_ops)
        stage.get_bwd_send_ops = self._sending(stage, "backward", stage.get_bwd_send_ops)
        stage.get_fwd_recv_ops = self._receiving(stage.get_fwd_recv_ops)
        stage.get_bwd_recv_ops = self._receiving(stage.get_bwd_recv_ops)

    def _sending(self, stage: Any, direction: Direction, original: _Lister) -> _Lister:
        def listed(microbatch: int) -> list[dist.P2POp]:
            operations = original(microbatch)
            for slot, operation in enumerate(operations):
                operation.group, operation.tag = self, next(self._tags)
                self._planned[operation.tag] = self._plan(stage, direction, microbatch, slot)
            return operations

        return listed

    def _plan(self, stage: Any, direction: Direction, microbatch: int, slot: int) -> _Plan:
        """All micro-batches share a key, so that one's error goes with the next."""
        place = stage.stage_index, stage.num_stages, microbatch, stage.chunks
        if direction == "backward" and self._epilogue_only and not in_epilogue(*place):
            return direction, "none", None
        kind = direction if stage.has_backward else "evaluation"  # Its errors are not for training.
        return direction, self._codecs[direction], f"{kind}/{stage.stage_index}/{slot}"

    def _receiving(self, original: _Lister) -> _Lister:
        def listed(microbatch: int) -> list[dist.P2POp]:
            operations = original(microbatch)
            for operation in operations:
                operation.group = self
            return operations

        return listed

    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> _backend.TorchWork:
        [x], (direction, policy, key) = tensors, self._planned.pop(tag)
        backward = direction == "backward"
        part = _parts.input_part(
            _backend.real(x), policy, key, "gradient" if backward else "activation"
        )
        scale = loss_scale_of(self._scaler) if backward else 1.0
        future = self.group._core.send(part, dst, scale, self.streams)
        self.sends[direction, x.is_floating_point() and part[1].name != "none"] += 1
        return _backend.TorchWork([Work(self.group, future, lambda: None)], tensors)

    def recv(self, tensors: list[Tensor], src: int, tag: int = 0) -> _backend.TorchWork:
        [out] = tensors
        return _backend.TorchWork(
            [self.group.recv(_backend.real(out), src, async_op=True)], tensors
        )
