"""Stands in for FSDP2's reduce-scatter and all-gather.

Both come as one flat buffer, in which every rank's shards of a module's parameters lie in turn.
Seen as a matrix with a row for each rank, a parameter is a range of columns. So each one gets its
own codec and residual, with no copy.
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
from thinwire.torch._reducer import (
    WEIGHT_SUFFIX,
    GradientReducer,
    Parameter,
    as_reduction,
    is_finite,
)
from thinwire.torch._tensors import as_real


def shard_process_group(sharded: Sequence[FsdpGroup]) -> dist.ProcessGroup:
    if VERSION < (2, 9):
        raise ValueError(f"compress needs PyTorch 2.9 or later for FSDP2, not {torch.__version__}")
    if any(isinstance(each.reduce_scatter, _Collective) for each in sharded):
        raise ValueError("this model is already compressed")
    mesh = sharded[0].mesh
    if mesh.ndim != 1 or not all(each.is_sharded and each.mesh == mesh for each in sharded):
        raise ValueError(
            "compress needs all of the model sharded on one mesh with one axis. To keep traffic "
            "inside hosts, pass reshard_after_forward=<ranks per host> to fully_shard instead"
        )
    return mesh.get_group()


class FsdpReducer(GradientReducer):
    _scatters = True

    def __init__(
        self,
        sharded: Sequence[FsdpGroup],
        parameters: Sequence[Parameter],
        group: Group,
        scaler: GradScaler | None,
        *,
        weights: bool,
    ) -> None:
        super().__init__(parameters, group, scaler)
        self.tuner: Tuner = Tuner(group, overlaps=False)
        self._waited_before_step = 0.0
        self._finite = True
        self._reduced: set[int] = set()
        """The modules that have been in this step."""
        self._by_ranks = {_ranks(sharded[0].mesh.get_group()): group}
        by_tensor = {id(parameter.tensor): parameter for parameter in parameters}
        for each in sharded:
            members = _Members(each, [by_tensor[id(p)] for p in each.registered_parameters()])
            each.track_gradients()
            each.module.set_custom_reduce_scatter(_Collective(self._reduce_scatter, members))
            if weights:
                each.module.set_custom_all_gather(_Collective(self._all_gather, members))
                self._add_secondary_group(each.post_forward_process_group)

    def _add_secondary_group(self, process_group: dist.ProcessGroup | None) -> None:
        if process_group is None or (ranks := _ranks(process_group)) in self._by_ranks:
            return
        secondary = self.group.split(ranks[0], ranks.index(dist.get_rank()))
        assert secondary is not None
        self._by_ranks[ranks] = secondary
        self.groups.append(secondary)

    def _reduce_scatter(
        self,
        members: "_Members",
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        reduction, factor = as_reduction(op)
        # FSDP does not say where a backward pass ends, but a module comes once in each.
        if id(members) in self._reduced or not self._reduced:
            self._begin_step()
        self._reduced.add(id(members))

        rows = input_tensor.view(self.group.size, -1)
        if columns := _columns(members.scattered(), rows.shape[1]):
            work = [(p, as_real(rows[:, at]), as_real(output_tensor[at])) for p, at in columns]
            with self._waiting():
                self._reduce(work, reduction)
                self._finish_reductions()
        else:
            name = members.gathered()[0][0].name
            warnings.warn(
                f"PyTorch {torch.__version__} packs the gradients of the module of {name!r} in a "
                "way that Thinwire does not know, so they go uncompressed",
                stacklevel=1,
            )
            self.group.reduce_scatter(as_real(input_tensor), reduction, out=as_real(output_tensor))
        if factor != 1:
            output_tensor.mul_(factor)
        self.gradient_bytes += input_tensor.nbytes
        if self._has_residuals():
            finite = np.array(self._finite and is_finite(output_tensor))
            self._finite = bool(self.group.all_reduce(finite, "min"))
        if not self._finite and self._before_step is not None:
            self.streams.rewind(self._before_step)

    def _begin_step(self) -> None:
        self._end_step(keep=True)
        if self.steps > 0:
            waited = self.wait_seconds - self._waited_before_step
            with self._waiting():
                self.tuner.end_step(time.perf_counter(), waited)
        self._reduced, self._finite, self._waited_before_step = set(), True, self.wait_seconds
        self.steps += 1

    def settled_state(self) -> _core.Mark:
        return self.streams.mark()  # A step that has overflowed is undone as it goes.

    def _all_gather(
        self,
        members: "_Members",
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> None:
        among = self._by_ranks[_ranks(group)]
        # A secondary copy holds what was decoded, which must not change again.
        shards = members.gathered() if among is self.group else []
        if not (columns := _columns(shards, input_tensor.numel())):
            among.all_gather(as_real(input_tensor), out=as_real(output_tensor))
            return
        rows, own = output_tensor.view(among.size, -1), input_tensor.clone()  # It is one of them.
        parts = []
        for parameter, at in columns:
            parameter.refresh()
            codec, key = _as_matrix(parameter.weight.renew(), parameter), parameter.name
            shard, whole = export(as_real(own[at])), export(as_real(rows[:, at]))
            parts.append((shard, codec, key + WEIGHT_SUFFIX, whole))
        future = among._core.all_gather(parts, streams=self.streams)
        with self._waiting():
            self.group._core.wait(future)

    def _codec_of(self, parameter: Parameter, gradient: torch.Tensor) -> Codec:
        return _as_matrix(super()._codec_of(parameter, gradient), parameter)


_Shards = list[tuple[Parameter, int]]
"""Each with the number of values in a rank's padded shard of it."""


class _Members:
    """The parameters of one sharded module, as they are whenever FSDP calls."""

    def __init__(self, fsdp_group: FsdpGroup, parameters: Sequence[Parameter]) -> None:
        self._fsdp_group, self._parameters = fsdp_group, parameters

    def gathered(self) -> _Shards:
        """In the order of the all-gather's buffer."""
        shards = []
        for parameter, shard in zip(self._parameters, self._fsdp_group.shards(), strict=True):
            parameter.tensor, count = shard  # Loading and casting may replace the tensor.
            shards.append((parameter, count))
        return shards

    def scattered(self) -> _Shards:
        """In the order of the reduce-scatter's buffer."""
        shards = self.gathered()
        return [shards[index] for index in self._fsdp_group.reduced_indices()]


class _Collective(partial[None]):
    """A function with the interface that FSDP2 wants of a custom collective."""

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)


def _columns(shards: _Shards, width: int) -> list[tuple[Parameter, slice]]:
    """None at all unless these parameters are just what a row holds."""
    columns, start = [], 0
    for parameter, count in shards:
        columns.append((parameter, slice(start, start + count)))
        start += count
    return columns if start == width else []


def _as_matrix(codec: Codec, parameter: Parameter) -> Codec:
    """Shards are flat, so ``lowrank`` has to be told the length of their rows."""
    return codec._with_columns(math.prod(parameter.tensor.shape[1:]))


def _ranks(process_group: dist.ProcessGroup) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(process_group))
