"""Sends only the rows of an embedding's gradient that matter.

A batch touches few rows of an embedding, so the ranks first agree on the size of each row, in one
byte, and leave out the rows that are zero on all of them.

An embedding that is tied to the output layer has no zero rows, but most are tiny. Under a low-bit
codec, a row that is 2^k times smaller than a threshold is sent with probability 2^-k, multiplied by
2^k. That leaves the mean unbiased.
"""

import math
import zlib
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from thinwire._collective.group import Group
from thinwire._core import Codec, CostModel

_MIN_VALUES = 1 << 18
"""A smaller table is not worth a round trip."""
_MAX_PACKED_FRACTION = 0.5
"""More rows than this are not worth a copy, and the whole table is sent."""
_NOT_FINITE = 255
_MAX_SHIFT = 14
"""2^14 is finite in every dtype."""
_SAMPLING_ERRORS = {
    codec.name: CostModel(2, 2).error(codec)
    for codec in CostModel.candidates()
    if codec.name.startswith("eden")
}
"""The codecs under which rows are sampled, with their errors."""


def embedding_weights(model: nn.Module) -> Iterator[torch.Tensor]:
    """Yields the weights of the model's large embeddings."""
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            yield from (p for p in module.parameters(recurse=False) if p.numel() >= _MIN_VALUES)


class RowSizes:
    """The size of each row of a gradient, as the largest fp32 exponent that any rank has there.

    A zero row has size 0. All ranks have the same sizes, and so select the same rows.
    """

    def __init__(self, sizes: NDArray[np.uint8], seed: int) -> None:
        self._sizes, self._seed = sizes, seed
        self._counts = {size: int(n) for size, n in enumerate(np.bincount(sizes)) if size and n}
        nonzero = sum(self._counts.values()) / len(sizes)
        self.is_sparse = nonzero <= _MAX_PACKED_FRACTION
        self.fraction = nonzero if self.is_sparse else 1
        """The fraction of the rows that is sent without sampling."""

    def nonzero_rows(self) -> NDArray[np.intp]:
        return np.flatnonzero(self._sizes)

    def significant_fraction(self) -> float:
        """Of the rows that are sent without sampling, the fraction that has 90% of their size.

        Adam's progress comes from those rows, so the error of the rest does little harm.
        """
        total = math.fsum(math.ldexp(count, size) for size, count in self._counts.items())
        rows = mass = 0.0
        for size, count in sorted(self._counts.items(), reverse=True):
            if mass < 0.9 * total:
                rows, mass = rows + count, mass + math.ldexp(count, size)
        return rows / (self.fraction * len(self._sizes)) if rows else 1

    def sampled_fractions(self) -> dict[str, float]:
        """For each codec that would sample the rows, the fraction of them that it would send."""
        thresholds = {name: self._threshold(name) for name in _SAMPLING_ERRORS}
        return {name: self._fraction_sent(it) for name, it in thresholds.items() if it}

    def sample(self, codec: Codec) -> tuple[NDArray[np.intp], NDArray[np.float32]] | None:
        """A sample of the rows with their factors, or None if the rows are not sampled."""
        if not (threshold := self._threshold(codec.name)):
            return None
        shifts = np.clip(threshold - self._sizes.astype(np.int32), 0, _MAX_SHIFT)
        # Unlike a Generator's methods, random_raw gives the same numbers in every NumPy.
        words = np.random.PCG64(self._seed).random_raw(len(shifts)).astype(np.uint16)
        rows = np.flatnonzero((words % (1 << shifts) == 0) & (self._sizes > 0))
        return rows, (1 << shifts[rows]).astype(np.float32)

    def _threshold(self, codec: str) -> int:
        """The size below which rows are sampled, or 0 if sampling would save too little.

        Sampling may shorten Adam's steps as much as the codec does, and may add a tenth to its
        squared error. Only exactly rounded operations are used, so all ranks agree.
        """
        error = _SAMPLING_ERRORS.get(codec)
        if error is None or self.is_sparse or _NOT_FINITE in self._counts:
            return 0
        mass = {size: math.ldexp(count, size) for size, count in self._counts.items()}
        energy = {size: math.ldexp(count, 2 * size) for size, count in self._counts.items()}
        best = 0
        for threshold in range(min(self._counts) + 1, max(self._counts) + 1):
            odds = {size: _probability(size, threshold) for size in self._counts}
            lost = math.fsum(mass[size] * (1 - math.sqrt(p)) for size, p in odds.items())
            variance = math.fsum(energy[size] * (1 / p - 1) for size, p in odds.items())
            if lost > error / 2 * math.fsum(mass.values()):
                break
            if variance > error / 10 * math.fsum(energy.values()):
                break
            best = threshold
        return best if best and self._fraction_sent(best) <= _MAX_PACKED_FRACTION else 0

    def _fraction_sent(self, threshold: int) -> float:
        sent = math.fsum(n * _probability(size, threshold) for size, n in self._counts.items())
        return sent / len(self._sizes)


def _probability(size: int, threshold: int) -> float:
    return math.ldexp(1, -min(max(threshold - size, 0), _MAX_SHIFT))


class TableGradient:
    """An embedding's gradient on its way through one step. ``out`` is None to reduce in place."""

    def __init__(self, gradient: torch.Tensor, out: torch.Tensor | None) -> None:
        self._gradient, self._out = gradient, out
        # Two reductions are quicker than abs(), which would copy the table.
        self._largest = torch.maximum(gradient.amax(1), -gradient.amin(1))
        self._packed: tuple[torch.Tensor, torch.Tensor] | None = None
        """The indices of the rows that are sent, and those rows."""

    def agree_on_sizes(self, group: Group) -> RowSizes:
        """A collective that finds the size of each row."""
        largest = self._largest.cpu()
        bits = largest.float().numpy().view(np.uint32)
        sizes = np.maximum((bits >> 23).astype(np.uint8), (largest != 0).numpy())
        # The seed comes from the gradient's own bits, so sampling has no state to save.
        seed = np.array([zlib.crc32(bits.data)], "<u4").view(np.uint8)
        agreed = group.all_reduce(np.concatenate([sizes, seed]), "max", key="#rows")
        return RowSizes(agreed[: len(sizes)], int(agreed[len(sizes) :].view("<u4")[0]))

    def pack(self, sizes: RowSizes, codec: Codec) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the tensor to reduce, and its output or None to reduce it in place."""
        sample = sizes.sample(codec)
        if sample is None and not sizes.is_sparse:
            return self._gradient, self._out
        rows = sizes.nonzero_rows() if sample is None else sample[0]
        indices = torch.from_numpy(rows).to(self._gradient.device)
        values = self._gradient.index_select(0, indices)
        if sample is not None:
            values *= torch.from_numpy(sample[1]).to(values)[:, None]
        self._packed = indices, values
        return values, None

    def unpack(self) -> None:
        """Once the reduction has finished, writes the mean of the whole table."""
        if self._packed is not None:
            out = self._gradient if self._out is None else self._out
            out.zero_().index_copy_(0, *self._packed)
