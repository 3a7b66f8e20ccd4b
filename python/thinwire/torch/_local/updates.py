"""What a round sends for each slice, and how its result is merged.

Dense and low-rank updates send a part of a rank's unsent progress. The mean of those parts is added
to the shared values, and each rank trades its own part for that mean. What was not sent stays in
the rank's weights, where training goes on to build on it. So a late result loses no steps, and the
mean of the ranks' weights moves exactly as their optimizers have moved it.
"""

import abc
import functools
from collections.abc import Sequence

import numpy as np
import torch

from thinwire import _core
from thinwire._codec import options
from thinwire._core import Codec
from thinwire.torch._local.exact_products import MAX_RANK, as_factor, orthonormal_factor
from thinwire.torch._local.lookahead import Lookahead
from thinwire.torch._local.slices import Slice
from thinwire.torch._swarm.round_tensors import RoundTensors
from thinwire.torch._zeros import preserves_zeros

_ERROR_DECAY = 0.95
"""SparseLoCo's beta."""


def sparse_fraction(codec: Codec) -> float | None:
    """The share of the values to send, if ``codec`` stands for SparseLoCo."""
    return None if codec.has_feedback else options.fraction_of(codec)


def rank_of(codec: Codec) -> int | None:
    """The rank, if ``codec`` stands for low-rank updates."""
    rank = options.rank_of(codec)
    return rank and min(rank, MAX_RANK)


def factor_codec(codec: Codec) -> Codec:
    """The codec for the factors of ``lowrank``."""
    return Codec(options.option_of(codec, "factors") or "eden2")


class Update(abc.ABC):
    """One part of a round. Making it adds to the round's tensors, and changes nothing else."""

    def is_finite(self, tensors: RoundTensors) -> bool:
        """Checks what the round has gathered. It checks its means itself."""
        return True

    @abc.abstractmethod
    def merge(self, tensors: "UpdateRound") -> None:
        """Applies the finished round to the shared and the local values."""


class UpdateRound(RoundTensors):
    """A round's tensors, with the updates that they belong to."""

    def __init__(self, *, overlapped: bool, lookahead: Lookahead | None = None) -> None:
        super().__init__(overlapped=overlapped)
        self.updates: list[Update] = []
        self._lookahead = lookahead

    def progress_of(self, part: Slice) -> torch.Tensor:
        """A new matrix with all that this rank has to send of ``part``."""
        unsent = part.unsent()
        if self._lookahead:
            self._lookahead.add_to(unsent, part.parameter, part.rows)
        return unsent

    def add_flags(self, name: str, flags: torch.Tensor) -> None:
        self.gathered[name] = torch.from_numpy(np.packbits(flags.cpu().numpy()))

    def flagged(self, name: str, count: int) -> torch.Tensor:
        """After the round, which of the ``count`` flags any rank has set."""
        bits = np.unpackbits(np.bitwise_or.reduce(self.gathered[name].numpy()), count=count)
        return torch.from_numpy(bits > 0)

    def is_finite(self) -> bool:
        return all(update.is_finite(self) for update in self.updates)

    def merge(self) -> None:
        while self.updates:  # Each update's memory is freed before the next one needs more.
            self.updates.pop().merge(self)


class _StillRows:
    """Finds the rows that no rank has moved, which a codec's noise must leave where they are."""

    def __init__(self, tensors: UpdateRound, part: Slice, unsent: torch.Tensor) -> None:
        self._part, self._key = part, f"{part.name}#moved"
        if part.has_still_rows:
            tensors.add_flags(self._key, unsent.any(1))

    def clear(self, tensors: UpdateRound, matrix: torch.Tensor) -> None:
        """Zeroes those rows of ``matrix``."""
        if not self._part.has_still_rows:
            return
        still = ~tensors.flagged(self._key, self._part.matrix[0])
        self._part.has_still_rows = bool(still.any())
        if self._part.has_still_rows:
            matrix.masked_fill_(still.to(matrix.device)[:, None], 0)


def _own_dtype(part: Slice, codec: Codec) -> torch.dtype:
    """Under a codec of at most 4 bits, bf16 is precise enough for a matrix, and saves memory."""
    is_coarse = part.matrix[0] > 1 and (
        options.is_eden(codec) or options.family_of(codec) == "int4"
    )
    return torch.bfloat16 if is_coarse else part.values().dtype


class DenseUpdate(Update):
    """Sends all the unsent progress of some slices, as one tensor."""

    def __init__(
        self, tensors: UpdateRound, key: str, parts: Sequence[Slice], codec: Codec
    ) -> None:
        self._key, self._parts = key, parts
        unsent = [tensors.progress_of(part) for part in parts]
        # Where the own part is kept in 16 bits, the rest of it stays unsent.
        self._own = [
            x.to(_own_dtype(part, codec), copy=len(parts) == 1)
            for part, x in zip(parts, unsent, strict=True)
        ]
        self._still = None
        if len(parts) > 1:
            message = torch.cat([x.view(-1) for x in self._own]).to(unsent[0].dtype)
        else:
            [message], [own] = unsent, self._own
            if own.dtype != message.dtype:
                message.copy_(own)
            if not (preserves_zeros(codec) or codec.remembers):
                self._still = _StillRows(tensors, parts[0], message)
        tensors.add({key: message}, "gradient", codec)

    def merge(self, tensors: UpdateRound) -> None:
        means = tensors.values.pop(self._key)
        if self._still:
            self._still.clear(tensors, means)
        sizes = [own.numel() for own in self._own]
        for part, own, mean in zip(
            self._parts, self._own, means.view(-1).split(sizes), strict=True
        ):
            part.move_shared(mean)
            part.move_local(mean.sub_(own.view(-1)))


class LowRankUpdate(Update):
    """Sends the unsent progress within a subspace that all ranks share.

    This is half a step of power iteration. A slice's rounds alternate between its dimensions: the
    mean factor along one becomes the basis for the next round, which finds the factor along the
    other. A round is therefore one small all-reduce, for any number of ranks.
    """

    def __init__(
        self, tensors: UpdateRound, part: Slice, rank: int, dim: int, codec: Codec, turn: int
    ) -> None:
        """The factor is along ``dim``. ``turn`` seeds any random vectors."""
        self._part, self._dim, self._seed = part, dim, f"{part.name} {turn}"
        unsent = tensors.progress_of(part).float()
        self._basis = self._resized_basis(rank, unsent)
        self._own = self._basis @ (unsent.T if dim == 0 else unsent)
        self._still = _StillRows(tensors, part, unsent)
        tensors.add({part.name: self._own.clone()}, "gradient", codec)

    def _resized_basis(self, rank: int, unsent: torch.Tensor) -> torch.Tensor:
        length = unsent.shape[1 - self._dim]
        basis = self._part.bases.get(1 - self._dim, unsent.new_empty(0, length))
        if len(basis) >= rank:
            return basis[:rank].clone() if self._part.has_still_rows else basis[:rank]
        padded = torch.cat([basis, basis.new_zeros(rank - len(basis), length)])
        return orthonormal_factor(padded, self._seed)

    def merge(self, tensors: UpdateRound) -> None:
        part, mean, basis = self._part, tensors.values[self._part.name], self._basis
        self._still.clear(tensors, (mean if self._dim == 0 else basis).T)

        def operands(factor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return (factor.T, basis) if self._dim == 0 else (basis.T, factor)

        change = torch.mm(*operands(as_factor(mean)))
        part.move_shared(change)
        part.move_local(change.addmm_(*operands(self._own), alpha=-1))
        part.bases[self._dim] = orthonormal_factor(mean, self._seed)


@functools.cache
def sparse_format(matrix: tuple[int, int], fraction: float) -> _core.SparseFormat:
    return _core.SparseFormat(*matrix, fraction)


class SparseUpdate(Update):
    """SparseLoCo (Sarfi et al., 2025). It runs where the shared values are.

    Unlike the others, it moves the unsent progress out of the weights, into an error that decays.
    """

    def __init__(self, tensors: RoundTensors, part: Slice, fraction: float, rate: float) -> None:
        self._part, self._rate = part, rate
        self._format = sparse_format(part.matrix, fraction)
        self._start = part.values().clone()
        # A 16-bit parameter began at the rounded shared values, and has moved from there.
        shared, local = (
            x.to(part.shared.device, torch.float32).contiguous()
            for x in (part.shared.to(self._start.dtype), self._start)
        )
        error = torch.zeros_like(shared) if part.error is None else part.error
        payload = torch.empty(self._format.size, dtype=torch.uint8, device="cpu")
        encode = _encode_on_host if shared.is_cpu else _encode_on_device
        self._next_error = encode(self._format, part.matrix, (shared, local, error), payload)
        tensors.gathered[part.name] = payload

    def is_finite(self, tensors: RoundTensors) -> bool:
        levels = tensors.gathered[self._part.name].view(torch.float32)[:, :4]
        return bool(levels.isfinite().all())

    def merge(self, tensors: UpdateRound) -> None:
        part, payloads = self._part, tensors.gathered[self._part.name]
        if part.shared.is_cpu and part.shared.dtype == torch.float32:
            self._format.apply(payloads, self._rate, part.shared)
        else:
            _apply_by_index(self._format, payloads, self._rate, part.shared)
        x = part.values()
        x.copy_(part.shared.to(x.device) + (x - self._start))
        part.error = self._next_error


def _encode_on_host(
    form: _core.SparseFormat,
    matrix: tuple[int, int],
    inputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    payload: torch.Tensor,
) -> torch.Tensor:
    """Fills ``payload`` from the shared values, the local ones and the error. Returns the next."""
    form.encode(*inputs, _ERROR_DECAY, next_error := torch.empty_like(inputs[0]), payload)
    return next_error


def _encode_on_device(
    form: _core.SparseFormat,
    matrix: tuple[int, int],
    inputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    payload: torch.Tensor,
) -> torch.Tensor:
    """The same, but only the selected values go to the host, to be coded."""
    (shared, local, error), (rows, columns, kept) = inputs, form.tile
    next_error = (error * _ERROR_DECAY).add_(shared - local)
    by_tile = next_error.view(matrix[0] // rows, rows, -1, columns).transpose(1, 2)
    tiles = by_tile.reshape(-1, rows * columns)
    indices = tiles.abs().topk(kept, sorted=False).indices.sort().values
    values = tiles.gather(1, indices).cpu()
    form.encode_selected(indices.cpu(), values, payload)
    by_tile.copy_(tiles.scatter(1, indices, values.to(tiles.device)).view(by_tile.shape))
    return next_error


def _apply_by_index(
    form: _core.SparseFormat, payloads: torch.Tensor, rate: float, shared: torch.Tensor
) -> None:
    """Does the work of ``form.apply``, with the same bits, on any device."""
    indices, means = form.means(payloads)
    changes = torch.frombuffer(means, dtype=torch.float32) * -rate
    at = torch.frombuffer(indices, dtype=torch.int64).to(shared.device)
    flat = shared.view(-1)
    flat[at] = flat[at] + changes.to(shared)
