"""Keeps the entries of a gradient that are zero on every rank exactly zero in its mean.

``eden`` spreads its error over a block of 256 values. A block that is all zeros stays so, but a
zero among other values does not, and Adam turns that noise into steps of full size. So each rank
notes where its zeros are, one bit a value, and the ranks intersect those bitmaps in up to three
rounds: by tensor, by block and by value. Each round covers only what the last left open, so dense
gradients cost two bytes a tensor.

A device only computes and copies the bitmaps. Nothing here waits for it.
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
_SPREADING = {Codec(f"eden{bits}") for bits in (1, 2, 3, 4)}
"""The other codecs that ``auto`` chooses keep zeros by themselves."""
_GATHER_BITS = 0x0102040810204080
"""Multiplying by it collects the lowest bits of eight bytes in the highest byte."""

_Bytes: TypeAlias = NDArray[np.uint8]


@dataclass
class _Noted:
    bitmap: torch.Tensor | None
    """On the host, a row for each block. None stands for no zeros."""
    result: torch.Tensor


class Zeros:
    """With ``scattered``, a gradient has a row for each rank, and that rank gets the row's mean."""

    def __init__(self, group: Group, *, scattered: bool) -> None:
        self._group = group
        self._shards, self._own_shard = (group.size, group.rank) if scattered else (1, 0)
        self._noted: list[_Noted] = []

    def note(self, codecs: Collection[Codec], source: torch.Tensor, result: torch.Tensor) -> None:
        """Call it just before starting to reduce ``source`` into ``result`` through ``codecs``."""
        if self._group.size == 1 or _SPREADING.isdisjoint(codecs) or source.numel() == 0:
            return
        # With feedback, the result at a zero may be a residual, which clearing would lose.
        if not any(codec.remembers for codec in codecs):
            self._noted.append(_Noted(bitmap_of(source.detach(), self._shards), result))

    def finish(self, reductions: Sequence[_core.Future]) -> None:
        """A collective that waits for the reductions, and then puts the zeros back."""
        noted, self._noted = self._noted, []
        if any(one.result.is_cuda for one in noted):
            self._wait(reductions)  # Each began after its stream had delivered the bitmaps.
        bitmaps = [None if one.bitmap is None else one.bitmap.numpy() for one in noted]
        common = self._intersect(bitmaps) if noted else {}
        self._wait(reductions)
        for index, bitmap in common.items():
            own = bitmap.reshape(self._shards, -1)[self._own_shard]
            if own.any():
                clear(noted[index].result, own)

    def _wait(self, reductions: Sequence[_core.Future]) -> None:
        for reduction in reductions:
            self._group._core.wait(reduction)

    def _intersect(self, bitmaps: Sequence[_Bytes | None]) -> dict[int, _Bytes]:
        """By index, the zeros that all ranks share in blocks that also hold other values."""
        own = {index: bitmap for index, bitmap in enumerate(bitmaps) if bitmap is not None}
        states = {index: _block_states(bitmap) for index, bitmap in own.items()}

        flags = np.tile(np.array([False, True]), (len(bitmaps), 1))
        for index, state in states.items():
            flags[index] = state.any(), not (state == _SOME_ZEROS).any()
        all_have_zeros, none_has_mixed = self._group.all_reduce(flags, "min", key=_KEY).T
        if not (tensors := np.flatnonzero(all_have_zeros & ~none_has_mixed).tolist()):
            return {}

        state = np.concatenate([states[index] for index in tensors])
        mixed = self._group.all_reduce(state, "min", key=_KEY) == _SOME_ZEROS
        if not mixed.any():
            return {}

        blocks = np.concatenate([own[index] for index in tensors])
        blocks[mixed], blocks[~mixed] = self._all_reduce_and(blocks[mixed]), 0
        ends = np.cumsum([len(own[index]) for index in tensors])
        return dict(zip(tensors, np.split(blocks, ends[:-1]), strict=True))

    def _all_reduce_and(self, bits: _Bytes) -> _Bytes:
        """Each rank combines one share, so that the traffic does not grow with the ranks."""
        size = self._group.size
        shares = np.pad(bits.ravel(), (0, -bits.size % size)).reshape(size, -1)
        share = np.bitwise_and.reduce(self._group.all_to_all(shares, key=_KEY))
        whole: _Bytes = self._group.all_gather(share, key=_KEY)
        return whole.ravel()[: bits.size].reshape(bits.shape)


def bitmap_of(x: torch.Tensor, shards: int = 1) -> torch.Tensor | None:
    """One bit for each value that is zero, or perhaps None if there is no such value.

    Each shard begins a block, as it does in the codec. From a device, the bitmap reaches the host
    in the order of the current stream.
    """
    if x.is_cpu and x.dtype in (torch.float32, torch.float64):  # NumPy compares them far faster.
        if not (found := np.asarray(x.numpy() == 0)).any():
            return None
        zero = torch.from_numpy(found)
    else:
        zero = x == 0
    zero = zero.reshape(shards, -1)
    if padding := -zero.shape[1] % _BLOCK:
        zero = torch.nn.functional.pad(zero, (0, padding))
    words = zero.contiguous().view(torch.int64)
    packed = words.mul_(_GATHER_BITS).bitwise_right_shift_(56).to(torch.uint8)
    return packed.view(-1, _BLOCK_BYTES).to("cpu", non_blocking=True)


def _block_states(bitmap: _Bytes) -> _Bytes:
    a, b, c, d = bitmap.view(np.int64).T
    states: _Bytes = ((a | b | c | d) != 0).astype(np.uint8)
    states[(a & b & c & d) == -1] = _ALL_ZEROS
    return states


def clear(result: torch.Tensor, bitmap: _Bytes) -> None:
    """Sets the values that a flat bitmap marks to zero."""
    packed = torch.from_numpy(bitmap)
    if result.is_cuda:
        packed = packed.pin_memory().to(result.device, non_blocking=True)
    places = torch.arange(8, dtype=torch.uint8, device=result.device)
    zero = (packed[:, None] >> places).bitwise_and_(1).view(torch.bool)
    result.detach().masked_fill_(zero.view(-1)[: result.numel()].view(result.shape), 0)
