"""How much a codec's error harms each gradient, measured on a sample of its values.

A codec spreads its error evenly over a block. Where a few values of a block are always much larger
than the rest, that error drowns the rest, and Adam shortens their steps the most.
"""

import math

import torch

from thinwire.torch._tensors import to_list

_BLOCK = 256
_SAMPLED_BLOCKS = 16
_REFERENCE_ERROR = 0.036
"""The error at which sensitivity is measured: that of ``eden3``, in the middle of the range."""


class Sensitivities:
    """Sums the squares of the same few blocks of each gradient, as Adam's second moment does."""

    def __init__(self) -> None:
        self._squares: dict[str, torch.Tensor] = {}

    def record(self, name: str, gradient: torch.Tensor) -> None:
        while not gradient.is_contiguous():
            gradient = gradient[0]  # Flattening would copy the whole gradient.
        count = gradient.numel() // _BLOCK
        blocks = gradient.detach().view(-1)[: count * _BLOCK].view(count, _BLOCK)
        stride = max(count // _SAMPLED_BLOCKS, 1)
        while math.gcd(stride, count) != 1:  # A stride of whole rows would miss most columns.
            stride -= 1
        sample = blocks[::stride][:_SAMPLED_BLOCKS]
        squares = sample.float().square().nan_to_num_(0, 0)  # A step may have overflowed.
        earlier = self._squares.get(name)
        if earlier is not None and (earlier.shape, earlier.device) == (sample.shape, sample.device):
            squares += earlier
        self._squares[name] = squares

    def measure(self, names: list[str]) -> list[float]:
        """For each gradient, how much more its steps shorten than if its values had one scale."""
        known = [name for name in names if name in self._squares]
        shortenings = to_list([_shortening(self._squares[name]) for name in known])
        even = 1 - 1 / math.sqrt(1 + _REFERENCE_ERROR)
        ratios = {name: it / even for name, it in zip(known, shortenings, strict=True) if it > even}
        return [ratios.get(name, 1) for name in names]


def _shortening(squares: torch.Tensor) -> torch.Tensor:
    """The fraction of Adam's progress that the reference error takes away. NaN if all are zero.

    A value adds to the progress in proportion to its size.
    """
    noisy = squares + _REFERENCE_ERROR * squares.mean(1, keepdim=True)
    return 1 - (squares * noisy.rsqrt()).nansum() / squares.sqrt().sum()
