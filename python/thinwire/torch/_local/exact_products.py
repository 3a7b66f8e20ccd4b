"""Matrix products and orthonormal bases that have the same bits on every processor and GPU.

A BLAS sums in an order of its own choice. That makes no difference if no sum is ever rounded, so
the factors are first rounded to small integers times powers of two.
"""

import hashlib

import numpy as np
import torch

from thinwire import _core

MAX_RANK = 512
"""So many products of 8-bit integers add up exactly in fp32."""

_EXPONENT_BITS = 0x7F800000
_SMALLEST_SCALE = 2.0**-40
"""Keeps products away from the subnormal numbers, which some devices flush to zero."""


def _grid_step(x: torch.Tensor, dim: int, bits: int) -> torch.Tensor:
    """The powers of two that divide each line of an fp32 matrix to at most ``2**(bits - 1)``."""
    largest = x.abs().amax(dim, keepdim=True).clamp_(min=_SMALLEST_SCALE)
    return (largest.view(torch.int32) & _EXPONENT_BITS).view(torch.float32) * 2.0 ** (2 - bits)


def _rounded(x: torch.Tensor, dim: int, bits: int) -> torch.Tensor:
    step = _grid_step(x, dim, bits)
    return (x / step).round_().mul_(step)


def as_factor(vectors: torch.Tensor) -> torch.Tensor:
    """Rounds ``vectors``, one to a row, so that ``a.T @ b`` is exact for any two such results.

    Eight bits also survive TF32 and bf16, which PyTorch may be allowed to multiply in.
    """
    return _rounded(vectors, 0, 8)


def orthonormal_factor(vectors: torch.Tensor, seed: str) -> torch.Tensor:
    """Orthonormalizes the rows from first to last, and rounds them as ``as_factor`` does.

    A row that depends on the earlier rows is replaced by a random one.
    """
    integers = (vectors / _grid_step(vectors, 1, 15)).round_().double()
    transform = _transform_of(integers)
    if len(dependent := np.flatnonzero(transform.diagonal() == 0)):
        noise = hashlib.shake_128(seed.encode()).digest(len(dependent) * vectors.shape[1])
        rows = torch.frombuffer(bytearray(noise), dtype=torch.int8).view(len(dependent), -1)
        integers[dependent.tolist()] = rows.to(integers)
        transform = _transform_of(integers)
    exact = _rounded(torch.from_numpy(transform).float(), 1, 21).to(integers)
    return as_factor((exact @ integers).float())


def _transform_of(integers: torch.Tensor) -> "np.typing.NDArray[np.float64]":
    gram = (integers @ integers.T).cpu().numpy()
    _core.orthonormalizing_transform(gram, transform := np.empty_like(gram))
    return transform
