"""Keeps the rows and columns that are zero on every peer exactly zero in a round's means.

Many codecs spread their error over a block, and Adam turns that noise into steps of full size. A
round is a single weighted mean, so it cannot intersect bitmaps as ``thinwire.torch._zeros`` does
for DDP. Instead each peer sets a flag for each row and column in which it has non-zero values. The
flags are averaged exactly, and a flag's mean is zero only if no contributor has set it.
"""

from collections.abc import Iterable

import torch

from thinwire._codec.policies import Policy, codec_for
from thinwire.torch._swarm.named_tensors import NamedTensors
from thinwire.torch._swarm.round_tensors import RoundTensors
from thinwire.torch._zeros import preserves_zeros

# A vector needs a flag for each value, which costs too much for a long vector.
_MAX_VECTOR_LENGTH = 2**13
_FLAGS = "#nonzero"


class ZeroRows:
    """Adds the flags to a round, for the tensors whose codecs do not preserve zeros.

    ``policies`` are the codecs for the requests and the replies. ``prefix`` is what a fixed group
    puts before a tensor's name to form its key. ``dtype`` is that of the flags.
    """

    def __init__(
        self,
        policies: Iterable["Policy | None"],
        prefix: str = "",
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self._policies = [policy for policy in policies if policy is not None]
        self._prefix, self._dtype = prefix, dtype
        self.ever_nonzero: NamedTensors = {}
        """For tensors with error feedback, the flags that this peer has ever set."""

    def add_flags(self, tensors: RoundTensors) -> None:
        """Adds the flags as one tensor. Call this after adding the round's other tensors."""
        flags = []
        for i, ((name, x), role) in enumerate(
            zip(tensors.values.items(), tensors.roles, strict=True)
        ):
            if name in tensors.codecs:
                continue
            key, position = self._prefix + name, None if self._prefix else i
            codecs = {
                codec_for(x, policy, key, role, position=position, encoding=False)
                for policy in self._policies
            }
            too_long = x.dim() == 1 and len(x) > _MAX_VECTOR_LENGTH
            if all(map(preserves_zeros, codecs)) or x.numel() < 2 or too_long:
                continue
            nonzero = _nonzero_flags(x)
            # A row that once had values may still have a residual, which zeroing the row would
            # lose.
            if any(codec.remembers for codec in codecs):
                nonzero = self.ever_nonzero[name] = nonzero | self.ever_nonzero.get(
                    name, nonzero
                ).to(nonzero.device)
            tensors.zero_flagged.append(name)
            flags.append(nonzero)
        if flags:
            joined = torch.cat([nonzero.to(flags[0].device) for nonzero in flags]).to(self._dtype)
            tensors.add({_FLAGS: joined}, "unspecified")


def restore_zeros(tensors: RoundTensors) -> None:
    """Zeroes the rows and columns that no peer flagged. Call this once the round has finished."""
    start = 0
    for x in (tensors.values[name] for name in tensors.zero_flagged):
        for dim, length in enumerate(x.shape[:2]):
            zero = tensors.values[_FLAGS][start : start + length].to(x.device) == 0
            x.movedim(dim, -1).masked_fill_(zero, 0)
            start += length


def _nonzero_flags(x: torch.Tensor) -> torch.Tensor:
    """Whether each index of the first dimension, and then of the second, has a non-zero value."""
    nonzero = x != 0
    if x.dim() == 1:
        return nonzero
    matrix = nonzero.flatten(2).any(2) if x.dim() > 2 else nonzero
    return torch.cat([matrix.any(1), matrix.any(0)])
