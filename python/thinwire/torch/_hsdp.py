"""Replaces the all-reduce between the replicas of an FSDP2 model on a mesh of two dimensions.

The ranks of one replica gather and reduce among themselves, through PyTorch. Thinwire then averages
each rank's shard of the gradients with the same shard of the other replicas.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import GradScaler

from thinwire._collective.group import Group
from thinwire.torch._compat import FsdpGroup
from thinwire.torch._fsdp import BufferLayout, ShardedReducer
from thinwire.torch._hooks import Hook
from thinwire.torch._reducer import Parameter
from thinwire.torch._report import Totals


class HsdpReducer(ShardedReducer):
    """Installs itself as the all-reduce hook of every FSDP2 module of ``model``."""

    def __init__(
        self,
        model: nn.Module,
        fsdp_groups: Sequence[FsdpGroup],
        parameters: Sequence[Parameter],
        group: Group,
        scaler: GradScaler | None,
        totals: Totals,
    ) -> None:
        super().__init__(fsdp_groups, parameters, group, scaler, totals)
        self._shard_group, self._is_silent = fsdp_groups[0].mesh.get_group(1), False
        totals.reports &= self._shard_group.rank() == 0
        alone = dist.new_group([dist.get_rank()], use_local_synchronization=True)
        assert isinstance(alone, dist.ProcessGroup)
        for layout in self._layouts:
            layout.fsdp_group.set_replicate_group(alone)
            layout.fsdp_group.set_all_reduce_hook(Hook(self._all_reduce, layout))
        self._forward_hook = model.register_forward_pre_hook(Hook(self._on_forward))

    def _on_forward(self, *_: object) -> None:
        self._note_forward()

    def _all_reduce(self, layout: BufferLayout, gradients: torch.Tensor) -> None:
        self._forward_hook.remove()
        self._begin_first_step()
        if not self._is_silent:
            self._reduce_buffer(layout, gradients, None, "mean")

    def replicated_parameters(self) -> list[Parameter]:
        for layout in self._layouts:
            layout.follow_replaced_tensors()
        return super().replicated_parameters()

    def obstacle_to_local_steps(self) -> str | None:
        return None

    def set_silent(self, silent: bool) -> None:
        self._is_silent = silent
        self._end_step(keep=True)
        self._reduced_ids = set()

    def agree(self, own: Sequence[float]) -> list[float]:
        figures = torch.tensor(own, dtype=torch.float64, device=self.parameters[0].tensor.device)
        dist.all_reduce(figures, dist.ReduceOp.MAX, self._shard_group)
        return figures.tolist()
