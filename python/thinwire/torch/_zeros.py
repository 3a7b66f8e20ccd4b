"""Keeps the entries of a gradient that are zero on every rank exactly zero in the mean.

``eden`` spreads its error over a block of 256 values. A block of all zeros stays zero, but a zero
among other values becomes noise, and Adam turns that noise into full-size updates. So each rank
records its zeros in a bitmap with one bit per value, and the ranks intersect the bitmaps in up to
three rounds: by tensor, by block and by value. Each round covers only what the previous round left
undecided, so a gradient without zeros costs two bytes.

A GPU only computes and copies the bitmaps. This module never synchronises with the GPU.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from thinwire import _core
from thinwire._collective.group import Group
from thinwire._core import Codec

_BLOCK = 256
_BLOCK_BYTES = _BLOCK // 8
_NO_ZEROS, _SOME_ZEROS, _ALL_ZEROS = range(3)
_KEY = "#zeros"
_ZERO_LOSING_CODECS = {Codec(f"eden{bits}") for bits in (1, 2, 3, 4)}
"""The codecs that turn zeros into noise. The other candidates of ``auto`` preserve zeros."""
_GATHER_BITS = 0x0102040810204080
"""Multiplying a 64-bit word by this collects the lowest bit of each byte in the highest byte."""

_Bytes: TypeAlias = NDArray[np.uint8]


@dataclass
class _Recorded:
    """The zeros of one gradient that is being reduced, and the tensor that gets its result."""

    bitmap: torch.Tensor | None
    """In host memory, with a row for each block. None if the gradient has no zeros."""
    result: torch.Tensor


class ZeroTracker:
    """Records where gradients are zero, and restores the zeros common to all ranks afterwards.

    ``scattered`` is for reduce-scatter: a gradient then has a row for each rank, and each rank gets
    the mean of its own row.
    """

    def __init__(self, group: Group, *, scattered: bool) -> None:
        self._group = group
        self._shards, self._own_shard = (group.size, group.rank) if scattered else (1, 0)
        self._recorded: list[_Recorded] = []

    def record(self, codecs: Collection[Codec], source: torch.Tensor, result: torch.Tensor) -> None:
        """Records the zeros of ``source``. Call this just before reducing it into ``result``."""
        if self._group.size == 1 or _ZERO_LOSING_CODECS.isdisjoint(codecs) or source.numel() == 0:
            return
        # With error feedback, the result at a zero may hold a residual, which clearing would lose.
        if not any(codec.remembers for codec in codecs):
            self._recorded.append(
                _Recorded(make_zero_bitmap(source.detach(), self._shards), result)
            )

    def finish(self, reductions: Sequence[_core.Future]) -> None:
        """A collective that waits for the reductions, and then restores the zeros."""
        recorded, self._recorded = self._recorded, []
        if any(entry.result.is_cuda for entry in recorded):
            # A reduction starts only after its CUDA stream has copied the bitmaps to the host.
            self._wait(reductions)
        bitmaps = [None if entry.bitmap is None else entry.bitmap.numpy() for entry in recorded]
        common = self._intersect(bitmaps) if recorded else {}
        self._wait(reductions)
        for index, bitmap in common.items():
            own_bitmap = bitmap.reshape(self._shards, -1)[self._own_shard]
            if own_bitmap.any():
                clear(recorded[index].result, own_bitmap)

    def _wait(self, reductions: Sequence[_core.Future]) -> None:
        for reduction in reductions:
            self._group._core.wait(reduction)

    def _intersect(self, bitmaps: Sequence[_Bytes | None]) -> dict[int, _Bytes]:
        """Returns bitmaps of the zeros that all ranks share, by index into ``bitmaps``.

        Blocks that are entirely zero on every rank are left out, because the codec preserves them.
        """
        own_bitmaps = {index: bitmap for index, bitmap in enumerate(bitmaps) if bitmap is not None}
        states = {index: _block_states(bitmap) for index, bitmap in own_bitmaps.items()}

        # Round 1, by tensor.
        flags = np.tile(np.array([False, True]), (len(bitmaps), 1))
        for index, state in states.items():
            flags[index] = state.any(), not (state == _SOME_ZEROS).any()
        all_have_zeros, none_has_mixed = self._group.all_reduce(flags, "min", key=_KEY).T
        if not (candidates := np.flatnonzero(all_have_zeros & ~none_has_mixed).tolist()):
            return {}

        # Round 2, by block.
        state = np.concatenate([states[index] for index in candidates])
        mixed = self._group.all_reduce(state, "min", key=_KEY) == _SOME_ZEROS
        if not mixed.any():
            return {}

        # Round 3, by value.
        blocks = np.concatenate([own_bitmaps[index] for index in candidates])
        blocks[mixed], blocks[~mixed] = self._all_reduce_and(blocks[mixed]), 0
        ends = np.cumsum([len(own_bitmaps[index]) for index in candidates])
        return dict(zip(candidates, np.split(blocks, ends[:-1]), strict=True))

    def _all_reduce_and(self, bits: _Bytes) -> _Bytes:
        """Bitwise AND over the ranks. Each reduces one shard, so its traffic stays bounded."""
        size = self._group.size
        shards = np.pad(bits.ravel(), (0, -bits.size % size)).reshape(size, -1)
        shard = np.bitwise_and.reduce(self._group.all_to_all(shards, key=_KEY))
        gathered: _Bytes = self._group.all_gather(shard, key=_KEY)
        return gathered.ravel()[: bits.size].reshape(bits.shape)


def make_zero_bitmap(x: torch.Tensor, shards: int = 1) -> torch.Tensor | None:
    """Returns a bitmap in which a set bit marks a zero of ``x``, with a row for each block.

    The result may be None if ``x`` has no zeros. Each shard starts a new block, as it does in the
    codec. For a GPU tensor, the copy of the bitmap to the host is only queued on the current
    stream.
    """
    if x.is_cpu and x.dtype in (torch.float32, torch.float64):  # NumPy compares much faster.
        if not (found := np.asarray(x.numpy() == 0)).any():
            return None
        is_zero = torch.from_numpy(found)
    else:
        is_zero = x == 0
    is_zero = is_zero.reshape(shards, -1)
    if padding := -is_zero.shape[1] % _BLOCK:
        is_zero = torch.nn.functional.pad(is_zero, (0, padding))
    words = is_zero.contiguous().view(torch.int64)
    packed = words.mul_(_GATHER_BITS).bitwise_right_shift_(56).to(torch.uint8)
    return packed.view(-1, _BLOCK_BYTES).to("cpu", non_blocking=True)


def _block_states(bitmap: _Bytes) -> _Bytes:
    """For each block, ``_NO_ZEROS``, ``_SOME_ZEROS`` or ``_ALL_ZEROS``."""
    a, b, c, d = bitmap.view(np.int64).T
    states: _Bytes = ((a | b | c | d) != 0).astype(np.uint8)
    states[(a & b & c & d) == -1] = _ALL_ZEROS
    return states


def clear(result: torch.Tensor, bitmap: _Bytes) -> None:
    """Zeroes the values of ``result`` whose bits are set in the flat ``bitmap``."""
    packed = torch.from_numpy(bitmap)
    if result.is_cuda:
        packed = packed.pin_memory().to(result.device, non_blocking=True)
    shifts = torch.arange(8, dtype=torch.uint8, device=result.device)
    is_zero = (packed[:, None] >> shifts).bitwise_and_(1).view(torch.bool)
    result.detach().masked_fill_(is_zero.view(-1)[: result.numel()].view(result.shape), 0)
