"""Keeps the rows and columns that are zero on every peer exactly zero in a round's means.

Many codecs spread their error over a block, and Adam turns that noise into steps of full size. A
round is a single weighted mean, so it cannot intersect bitmaps as ``Zeros`` does for DDP. Instead
each peer adds a flag for each row and column that it has values in. The flags are averaged exactly,
and their mean is zero only if no contributor has set them.
"""

from collections.abc import Iterable

import torch

from thinwire._codec.policies import Policy, codec_for
from thinwire._core import Codec
from thinwire.torch._swarm._copies import Copies
from thinwire.torch._swarm._tensors import Named

_KEEPING_ZEROS = {Codec(it) for it in ("none", "lossless", "fp16", "bf16", "int8", "int4", "auto")}
_LONGEST_VECTOR = 2**13  # A vector has a flag for each value, which is too costly for a long one.
_FLAGS = "#nonzero"


class ZeroRows:
    """``policies`` are those for both ways. ``prefix`` is what a fixed group puts before a name."""

    def __init__(
        self,
        policies: Iterable["Policy | None"],
        prefix: str = "",
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self._policies = [policy for policy in policies if policy is not None]
        self._prefix, self._dtype = prefix, dtype
        self.touched: Named = {}
        """For tensors with error feedback, the flags that this peer has ever set."""

    def add_flags(self, copies: Copies) -> None:
        """Call it after the round's other tensors have been added."""
        flags = []
        for i, ((name, x), role) in enumerate(
            zip(copies.values.items(), copies.roles, strict=True)
        ):
            key, position = self._prefix + name, None if self._prefix else i
            codecs = {
                codec_for(x, policy, key, role, position=position, encoding=False)
                for policy in self._policies
            }
            too_long = x.dim() == 1 and len(x) > _LONGEST_VECTOR
            if codecs <= _KEEPING_ZEROS or x.numel() < 2 or too_long:
                continue
            own = _flags_of(x)
            # A row that had values may still be owed their residual, which clearing would lose.
            if any(codec.remembers for codec in codecs):
                own = self.touched[name] = own | self.touched.get(name, own).to(own.device)
            copies.flagged.append(name)
            flags.append(own)
        if flags:
            joined = torch.cat([own.to(flags[0].device) for own in flags]).to(self._dtype)
            copies.add({_FLAGS: joined}, "unspecified")


def restore_zeros(copies: Copies) -> None:
    """Call it once ``copies`` holds the means."""
    start = 0
    for x in (copies.values[name] for name in copies.flagged):
        for dim, length in enumerate(x.shape[:2]):
            zero = copies.values[_FLAGS][start : start + length].to(x.device) == 0
            x.movedim(dim, -1).masked_fill_(zero, 0)
            start += length


def _flags_of(x: torch.Tensor) -> torch.Tensor:
    """For each index of the first dimension, and then of the second."""
    nonzero = x != 0
    if x.dim() == 1:
        return nonzero
    matrix = nonzero.flatten(2).any(2) if x.dim() > 2 else nonzero
    return torch.cat([matrix.any(1), matrix.any(0)])
