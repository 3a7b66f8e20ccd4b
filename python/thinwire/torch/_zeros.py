"""Keeps the entries of a gradient that are zero on every rank exactly zero in the mean.

Codecs such as ``eden`` and ``sign`` turn a zero among other values into noise, and Adam turns that
noise into full-size updates. So each rank records its zeros in a bitmap with one bit per value, and
the ranks intersect the bitmaps in up to three rounds: by tensor, by block of 256 values, and by
value. Each round covers only what the previous round left undecided, so a gradient without zeros
costs two bytes.

A GPU only computes and copies the bitmaps. This module never synchronises with the GPU.
"""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from thinwire import _core
from thinwire._codec.options import is_eden
from thinwire._collective.group import Group
from thinwire._core import Codec

_BLOCK = 256
_BLOCK_BYTES = _BLOCK // 8
_NO_ZEROS, _SOME_ZEROS, _ALL_ZEROS = range(3)
_KEY = "#zeros"
_ZERO_PRESERVING = re.compile(
    r"(none|lossless|auto|fp16|bf16|int[48]|blockwise8|topk)\b(?!.*asymmetric)"
)
_GATHER_BITS = 0x0102040810204080
"""Multiplying a 64-bit word by this collects the lowest bit of each byte in the highest byte."""

_Bytes: TypeAlias = NDArray[np.uint8]


def preserves_zeros(codec: Codec) -> bool:
    """Whether a zero always decodes to zero. Error feedback can add a residual to a zero."""
    return not codec.remembers and _is_zero_preserving(codec.name)


@functools.cache
def _is_zero_preserving(name: str) -> bool:
    return _ZERO_PRESERVING.match(name) is not None


@dataclass
class _Recorded:
    """The zeros of one gradient that is being reduced, and the tensor that gets its result."""

    bitmap: torch.Tensor | None
    """In host memory, with a row for each block. None if the gradient has no zeros."""
    result: torch.Tensor
    zero_blocks_survive: bool
    """Whether the codecs keep a block of all zeros, as ``eden`` does, whose blocks are the same."""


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
        noisy = [codec for codec in codecs if not preserves_zeros(codec)]
        if self._group.size == 1 or not noisy or source.numel() == 0:
            return
        # With error feedback, the result at a zero may hold a residual, which clearing would lose.
        if not any(codec.remembers for codec in noisy):
            bitmap = make_zero_bitmap(source.detach(), self._shards)
            only_eden = all(is_eden(codec) for codec in noisy)
            self._recorded.append(_Recorded(bitmap, result, zero_blocks_survive=only_eden))

    def finish(self, reductions: Sequence[_core.Future]) -> None:
        """A collective that restores the zeros, for which it may wait for the reductions."""
        recorded, self._recorded = self._recorded, []
        if any(entry.result.is_cuda for entry in recorded):
            # A reduction starts only after its CUDA stream has copied the bitmaps to the host.
            self._wait(reductions)
        common = self._intersect(recorded) if recorded else {}
        if common:
            self._wait(reductions)
        for index, bitmap in common.items():
            own_bitmap = bitmap.reshape(self._shards, -1)[self._own_shard]
            if own_bitmap.any():
                clear(recorded[index].result, own_bitmap)

    def _wait(self, reductions: Sequence[_core.Future]) -> None:
        for reduction in reductions:
            self._group._core.wait(reduction)

    def _intersect(self, recorded: Sequence[_Recorded]) -> dict[int, _Bytes]:
        """Returns bitmaps of the shared zeros that need restoring, by index into ``recorded``."""
        own_bitmaps = {
            i: it.bitmap.numpy() for i, it in enumerate(recorded) if it.bitmap is not None
        }
        states = {index: _block_states(bitmap) for index, bitmap in own_bitmaps.items()}

        # Round 1, by tensor.
        flags = np.tile(np.array([False, True]), (len(recorded), 1))
        for index, state in states.items():
            survives = recorded[index].zero_blocks_survive and not (state == _SOME_ZEROS).any()
            flags[index] = state.any(), survives
        all_have_zeros, all_survive = self._group.all_reduce(flags, "min", key=_KEY).T
        if not (candidates := np.flatnonzero(all_have_zeros & ~all_survive).tolist()):
            return {}

        # Round 2, by block.
        state = np.concatenate([states[index] for index in candidates])
        common_state = self._group.all_reduce(state, "min", key=_KEY)
        lengths = [len(own_bitmaps[index]) for index in candidates]
        survive = np.repeat([recorded[index].zero_blocks_survive for index in candidates], lengths)
        blocks = np.zeros((len(state), _BLOCK_BYTES), np.uint8)
        blocks[(common_state == _ALL_ZEROS) & ~survive] = 0xFF

        # Round 3, by value.
        if (mixed := common_state == _SOME_ZEROS).any():
            own_blocks = np.concatenate([own_bitmaps[index] for index in candidates])
            blocks[mixed] = self._all_reduce_and(own_blocks[mixed])
        return dict(zip(candidates, np.split(blocks, np.cumsum(lengths)[:-1]), strict=True))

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
