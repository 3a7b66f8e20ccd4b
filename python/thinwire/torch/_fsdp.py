"""Replaces FSDP2's reduce-scatter and all-gather with compressed versions.

FSDP2 passes each collective one flat buffer, which holds every rank's shards of a module's
parameters, rank after rank. If the buffer is viewed as a matrix with a row for each rank, a
parameter is a range of columns. Each parameter can therefore have its own codec and residual
without being copied.
"""

import math
import time
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler

from thinwire import _core
from thinwire._base.arguments import export
from thinwire._collective.group import Group
from thinwire._core import Codec
from thinwire.torch._auto.tuner import Tuner
from thinwire.torch._compat import VERSION, FsdpGroup
from thinwire.torch._hooks import Hook
from thinwire.torch._reducer import (
    WEIGHT_SUFFIX,
    GradientReducer,
    Parameter,
    as_reduction,
)
from thinwire.torch._report import Totals, ring_bytes
from thinwire.torch._tensors import as_real, is_finite


def averaging_process_group(fsdp_groups: Sequence[FsdpGroup]) -> dist.ProcessGroup:
    """Checks that the model can be compressed, and returns its mesh's first process group."""
    if VERSION < (2, 9):
        raise ValueError(f"compress needs PyTorch 2.9 or later for FSDP2, not {torch.__version__}")
    if any(
        isinstance(it.reduce_scatter, _CustomCollective) or isinstance(it.all_reduce_hook, Hook)
        for it in fsdp_groups
    ):
        raise ValueError("this model is already compressed")
    mesh = fsdp_groups[0].mesh
    if mesh.ndim > 2 or not all(
        fsdp_group.is_sharded and fsdp_group.mesh == mesh for fsdp_group in fsdp_groups
    ):
        raise ValueError("compress needs all of the model sharded on one mesh")
    return mesh.get_group(0)


class ShardedReducer(GradientReducer):
    """Reduces the flat buffers in which FSDP2 holds each module's gradients."""

    def __init__(
        self,
        fsdp_groups: Sequence[FsdpGroup],
        parameters: Sequence[Parameter],
        group: Group,
        scaler: GradScaler | None,
        totals: Totals,
    ) -> None:
        super().__init__(parameters, group, scaler, totals)
        self.tuner: Tuner = Tuner(group, totals, overlaps=False, scatters=self._scatters)
        self._waited_before_step = 0.0
        self._finite = True
        """Whether the step's gradients so far are finite on all ranks. Needed for residuals."""
        self._reduced_ids: set[int] = set()
        """The ``id`` of the layout of each module that has been reduced in the current step."""
        by_tensor = {id(parameter.tensor): parameter for parameter in parameters}
        self._layouts = [
            BufferLayout(it, [by_tensor[id(p)] for p in it.registered_parameters()])
            for it in fsdp_groups
        ]
        for fsdp_group in fsdp_groups:
            fsdp_group.track_gradients()

    def reshard(self) -> None:
        for layout in self._layouts:
            layout.fsdp_group.module.reshard()

    def committed_state(self) -> _core.Mark:
        return self.streams.mark()  # A step that overflows is rolled back at once.

    def _reduce_buffer(
        self, layout: "BufferLayout", source: torch.Tensor, out: torch.Tensor | None, op: str
    ) -> None:
        """Reduce-scatters ``source`` to ``out``, or without one all-reduces it in place."""
        # FSDP2 does not report the end of a backward pass. It reduces each module once per pass, so
        # a repeated module marks a new step.
        if id(layout) in self._reduced_ids or not self._reduced_ids:
            self._begin_step()
        self._reduced_ids.add(id(layout))

        rows = source if out is None else source.view(self.group.size, -1)
        if columns := _column_ranges(layout.reduce_scatter_shards(), rows.shape[-1]):
            reductions = [
                (p, as_real(rows[..., span]), None if out is None else as_real(out[span]))
                for p, span in columns
            ]
            with self._waiting():
                self._reduce(reductions, op)
                self._finish_reductions()
        else:
            name = layout.all_gather_shards()[0][0].name
            warnings.warn(
                f"PyTorch {torch.__version__} packs the gradients of the module of {name!r} in a "
                "way that Thinwire does not know, so they go uncompressed",
                stacklevel=1,
            )
            if out is None:
                self.group.all_reduce(as_real(source), op)
            else:
                self.group.reduce_scatter(as_real(source), op, out=as_real(out))
        ring = ring_bytes(source.nbytes, self.group.size)
        self.totals.gradient_bytes += source.nbytes
        self.totals.bytes_without_thinwire += ring if out is None else ring // 2
        if self._has_residuals():
            finite = np.array(self._finite and is_finite(source if out is None else out))
            self._finite = bool(self.group.all_reduce(finite, "min"))
        if not self._finite and self._before_step is not None:
            self.streams.rewind(self._before_step)

    def _begin_step(self) -> None:
        self._end_step(keep=True)
        if self._reduced_ids:
            waited = self.totals.wait_seconds - self._waited_before_step
            with self._waiting():
                self.tuner.end_step(time.perf_counter(), waited)
        self._reduced_ids, self._finite = set(), True
        self._waited_before_step = self.totals.wait_seconds
        self.totals.steps += 1

    def _codec_for(self, parameter: Parameter, gradient: torch.Tensor) -> Codec:
        return _with_row_length(super()._codec_for(parameter, gradient), parameter)


class FsdpReducer(ShardedReducer):
    """Installs itself as the custom reduce-scatter of every FSDP2 module of a model.

    With ``compress_weights``, it also replaces the all-gather.
    """

    _scatters = True

    def __init__(
        self,
        fsdp_groups: Sequence[FsdpGroup],
        parameters: Sequence[Parameter],
        group: Group,
        scaler: GradScaler | None,
        totals: Totals,
        *,
        compress_weights: bool,
    ) -> None:
        super().__init__(fsdp_groups, parameters, group, scaler, totals)
        self._groups_by_ranks = {_ranks(fsdp_groups[0].mesh.get_group()): group}
        for fsdp_group, layout in zip(fsdp_groups, self._layouts, strict=True):
            fsdp_group.module.set_custom_reduce_scatter(
                _CustomCollective(self._reduce_scatter, layout)
            )
            if compress_weights:
                fsdp_group.module.set_custom_all_gather(_CustomCollective(self._all_gather, layout))
                self._add_secondary_group(fsdp_group.post_forward_process_group)
            else:
                counted = _CountedAllGather(fsdp_group.all_gather, group.size, totals)
                fsdp_group.module.set_custom_all_gather(counted)

    def _add_secondary_group(self, process_group: dist.ProcessGroup | None) -> None:
        """Mirrors the smaller process group that ``reshard_after_forward=<int>`` creates (hpZ)."""
        if process_group is None or (ranks := _ranks(process_group)) in self._groups_by_ranks:
            return
        secondary = self.group.split(ranks[0], ranks.index(dist.get_rank()))
        assert secondary is not None
        self._groups_by_ranks[ranks] = secondary
        self.totals.add_group(secondary)

    def _reduce_scatter(
        self,
        layout: "BufferLayout",
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        op_name, factor = as_reduction(op)
        self._reduce_buffer(layout, input_tensor, output_tensor, op_name)
        if factor != 1:
            output_tensor.mul_(factor)

    def _all_gather(
        self,
        layout: "BufferLayout",
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> None:
        gather_group = self._groups_by_ranks[_ranks(group)]
        if gather_group is self.group:
            self.totals.bytes_without_thinwire += output_tensor.nbytes - input_tensor.nbytes
        # Secondary shards hold decoded weights, which a second encoding would change again.
        shards = layout.all_gather_shards() if gather_group is self.group else []
        if not (columns := _column_ranges(shards, input_tensor.numel())):
            gather_group.all_gather(as_real(input_tensor), out=as_real(output_tensor))
            return
        # The input is a view of one of the output's rows, so it must be copied.
        rows, own_shards = output_tensor.view(gather_group.size, -1), input_tensor.clone()
        parts = []
        for parameter, span in columns:
            parameter.refresh_info()
            codec, key = _with_row_length(parameter.weight.reselect(), parameter), parameter.name
            shard, gathered = export(as_real(own_shards[span])), export(as_real(rows[:, span]))
            parts.append((shard, codec, key + WEIGHT_SUFFIX, gathered))
        future = gather_group._core.all_gather(parts, streams=self.streams)
        with self._waiting():
            self.group._core.wait(future)


_Shards = list[tuple[Parameter, int]]
"""Parameters, each with the number of values in one rank's padded shard of it."""


class BufferLayout:
    """The order and sizes of one FSDP2 module's parameters in the buffers of its collectives.

    The layout is read from FSDP2 on every call, because it can change between calls.
    """

    def __init__(self, fsdp_group: FsdpGroup, parameters: Sequence[Parameter]) -> None:
        self.fsdp_group, self._parameters = fsdp_group, parameters

    def follow_replaced_tensors(self) -> None:
        registered = self.fsdp_group.registered_parameters()
        for parameter, tensor in zip(self._parameters, registered, strict=True):
            if hasattr(tensor, "to_local"):  # Between forward and backward it is a gathered copy.
                parameter.tensor = tensor

    def all_gather_shards(self) -> _Shards:
        """The shards in the all-gather's buffer, in order."""
        shards = []
        for parameter, shard in zip(self._parameters, self.fsdp_group.shards(), strict=True):
            parameter.tensor, count = shard  # Loading and casting may replace the tensor.
            shards.append((parameter, count))
        return shards

    def reduce_scatter_shards(self) -> _Shards:
        """The shards in the buffer of the current reduce-scatter, in order."""
        shards = self.all_gather_shards()
        return [shards[index] for index in self.fsdp_group.reduced_indices()]


class _CustomCollective(partial[None]):
    """A callable with the interface that FSDP2 requires of a custom collective."""

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _CountedAllGather:
    """FSDP2's own all-gather, with a count of what it sends across the whole mesh."""

    def __init__(self, all_gather: Any, ranks: int, totals: Totals) -> None:
        self._all_gather, self._ranks, self._totals = all_gather, ranks, totals
        self.allocate = all_gather.allocate

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> Any:
        if group.size() == self._ranks:  # A smaller group is meant to lie inside a host.
            self._totals.leave_to_pytorch(output_tensor.nbytes - input_tensor.nbytes)
        return self._all_gather(output_tensor, input_tensor, group, async_op)


def _column_ranges(shards: _Shards, width: int) -> list[tuple[Parameter, slice]]:
    """Each parameter's range of columns, or an empty list if they do not add up to ``width``."""
    columns, start = [], 0
    for parameter, count in shards:
        columns.append((parameter, slice(start, start + count)))
        start += count
    return columns if start == width else []


def _with_row_length(codec: Codec, parameter: Parameter) -> Codec:
    """Tells ``lowrank`` the length of the parameter's rows, which a flat shard does not show."""
    return codec._with_columns(math.prod(parameter.tensor.shape[1:]))


def _ranks(process_group: dist.ProcessGroup) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(process_group))
