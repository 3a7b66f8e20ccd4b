"""Encoded tensors in pieces, for a channel that limits the size of a message."""

import operator
import sys
from collections.abc import Iterable, Iterator

from thinwire import _core
from thinwire._base.arguments import Tensor
from thinwire._errors import DecodeError

CHUNK_BYTES = 65536


def split_chunks(data: Tensor, *, chunk_bytes: int = CHUNK_BYTES) -> list[bytes]:
    """Cut what ``encode`` made after every ``chunk_bytes`` of its payload.

    The first chunk has the header too.
    """
    return _core.split_chunks(data, as_chunk_bytes(chunk_bytes))


def join_chunks(chunks: Iterable[Tensor]) -> bytes:
    """Undo ``split_chunks``. A missing, surplus or damaged chunk raises ``DecodeError``."""
    return only_one(join_stream(chunks))


def join_stream(chunks: Iterable[Tensor]) -> Iterator[bytes]:
    """As ``join_chunks`` for the chunks of several tensors. Yields each as soon as it is whole."""
    return joined(_core.ChunkJoiner(), chunks)


def as_chunk_bytes(chunk_bytes: int) -> int:
    if operator.index(chunk_bytes) < 1:
        raise ValueError(f"chunk_bytes must be at least 1, not {chunk_bytes}")
    return min(chunk_bytes, sys.maxsize)


def joined(joiner: _core.ChunkJoiner, chunks: Iterable[Tensor]) -> Iterator[bytes]:
    for chunk in chunks:
        if (whole := joiner.add(chunk)) is not None:
            yield whole
    joiner.finish()


def only_one(tensors: Iterator[bytes]) -> bytes:
    whole = next(tensors)
    if next(tensors, None) is not None:
        raise DecodeError("the chunks hold more than one tensor: use join_stream")
    return whole
