"""Gives all ranks rank 0's weights and buffers, as DDP does, but sends only what differs."""

import collections
import hashlib
import itertools
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn

from thinwire._base.units import describe_traffic
from thinwire._collective.group import Group, Work
from thinwire._errors import MismatchError
from thinwire.torch import _compat, _report
from thinwire.torch._buffers import Snapshots
from thinwire.torch._replicas import broadcast_packed
from thinwire.torch._tensors import as_real, digest_of, is_dense

_PIECE_VALUES = 1 << 19
_PIECES_IN_FLIGHT = 8
_HASHING_THREADS = 4


def replicated_tensors(
    model: nn.Module, ignored: Container[str], *, buffers: bool = True
) -> dict[str, torch.Tensor]:
    """The plain tensors that hold what DDP would broadcast, by name. Shards are left out."""
    named = itertools.chain(model.named_parameters(), model.named_buffers() if buffers else ())
    return {
        path: part
        for name, x in named
        if name not in ignored
        for path, part in _plain_parts(name, x)
    }


def _plain_parts(name: str, x: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields ``x``, or the tensors that it wraps, such as a quantized weight's codes and scales."""
    if hasattr(x, "to_local"):
        return
    if _compat.is_wrapper_subclass(x):
        for attribute, inner in _compat.wrapped_tensors(x).items():
            yield from _plain_parts(f"{name}.{attribute}", inner)
    elif is_dense(x):
        yield name, x


def broadcast_differing(
    named: dict[str, torch.Tensor], group: Group, src: int = 0, what: str = "weights"
) -> None:
    """A collective that compares hashes, and broadcasts the tensors that differ from ``src``'s."""
    if group.size == 1:
        return
    _check_same_layout(named, group)
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        own = np.array(list(pool.map(lambda x: digest_of([x]), named.values())), np.int64)
    digests = group.all_gather(own, key="#digests")
    differs = digests != digests[src]
    sent = list(itertools.compress(named.values(), differs.any(axis=0)))
    if not sent:
        return
    total = sum(x.nbytes for x in sent)
    if group.rank == 0 and what == "weights":
        _report.log.info(
            "%d of %d tensors differ between the ranks: sending those of rank 0, %s.",
            *(len(sent), len(named), describe_traffic(total)),
        )
    with _report.progress_bar(what, total, shown=group.local_rank == 0) as advance:
        in_flight: collections.deque[tuple[Work, torch.Tensor, bool]] = collections.deque()

        def finish_oldest() -> None:
            work, piece, is_wanted = in_flight.popleft()
            received = work.wait()
            if is_wanted:  # An equal tensor is not written, since its memory may be read-only.
                piece.copy_(received.view(piece.dtype).view(piece.shape))
            advance(piece.nbytes)

        for x, is_wanted in zip(sent, differs[group.rank][differs.any(axis=0)], strict=True):
            for piece in _pieces(as_real(x.data)):
                work = group.broadcast(_sendable(piece), src, "lossless", "#weights", async_op=True)
                in_flight.append((work, piece, is_wanted))
                if len(in_flight) > _PIECES_IN_FLIGHT:
                    finish_oldest()
        while in_flight:
            finish_oldest()


def _pieces(x: torch.Tensor) -> Iterator[torch.Tensor]:
    """Splits ``x`` into views by its shape alone, as its strides may differ between ranks."""
    if x.numel() <= _PIECE_VALUES:
        yield x
    elif len(x) == 1:
        yield from _pieces(x[0])
    else:
        for rows in x.split(max(_PIECE_VALUES * len(x) // x.numel(), 1)):
            yield from _pieces(rows)


def _sendable(piece: torch.Tensor) -> torch.Tensor:
    """A flat copy in host memory, as bytes unless ``lossless`` can compress the dtype."""
    flat = piece.to("cpu", memory_format=torch.contiguous_format, copy=True).view(-1)
    compressible = flat.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return flat if compressible else flat.view(torch.uint8)


def _check_same_layout(named: dict[str, torch.Tensor], group: Group) -> None:
    """Raises on all ranks unless their tensors have the same shapes, dtypes and trainability."""

    def layout(x: torch.Tensor) -> str:
        return f"{'trained ' * x.requires_grad}{x.dtype} of shape {tuple(x.shape)}"

    counts = group.all_gather(np.array(len(named)), key="#digests")
    if rank := int((counts != counts[0]).argmax()):
        raise MismatchError(
            f"the ranks have different models: {counts[0]} parameters and buffers on rank 0, and "
            f"{counts[rank]} on rank {rank}"
        )
    own = b"".join(hashlib.sha256(layout(x).encode()).digest()[:4] for x in named.values())
    layouts = group.all_gather(np.frombuffer(own, np.int32), key="#digests")
    for rank, position in np.argwhere(layouts != layouts[0])[:1]:
        name, x = list(named.items())[position]
        raise MismatchError(
            f"the ranks have different models: {name!r} has another shape, dtype or requires_grad "
            f"on rank {rank} than on rank 0. On rank {group.rank} it is {layout(x)}"
        )


class BufferSync:
    """Replaces DDP's broadcast of the buffers before a forward pass, and skips unchanged ones.

    All ranks must begin with the same ``buffers``. ``ranks`` maps DDP's ranks to the group's.
    """

    def __init__(
        self,
        buffers: Sequence[torch.Tensor],
        group: Group,
        ranks: list[int],
        totals: _report.Totals,
    ) -> None:
        self._group, self._ranks, self._totals = group, ranks, totals
        self._snapshots = Snapshots()
        self._snapshots.mark(buffers, range(len(buffers)))

    def broadcast(self, buffers: Sequence[torch.Tensor], ddp_src: int) -> bool:
        """A collective that sends the buffers that any rank has changed since it last ran.

        Returns False if the group has closed, as it may have before a last evaluation.
        """
        if self._group._closed:
            return False
        src, own = self._ranks[ddp_src], np.array(self._snapshots.changed(buffers), bool)
        changed = np.flatnonzero(self._group.all_reduce(own, "max", key="#buffers")).tolist()
        broadcast_packed([buffers[i] for i in changed], self._group, src)
        self._snapshots.mark(buffers, changed)
        if self._group.rank == src:
            self._totals.bytes_without_thinwire += sum(x.nbytes for x in buffers)
        return True
