"""Splits encoded tensors into chunks and joins them, for channels that limit message size."""

import operator
import sys
from collections.abc import Iterable, Iterator

from thinwire import _core
from thinwire._base.arguments import Tensor
from thinwire._errors import DecodeError

CHUNK_BYTES = 65536


def split_chunks(data: Tensor, *, chunk_bytes: int = CHUNK_BYTES) -> list[bytes]:
    """Split an encoded tensor into chunks.

    Args:
        data: A result of ``encode``.
        chunk_bytes: The payload bytes in each chunk. The last chunk may have fewer.

    Returns:
        The chunks, in order. The first chunk also holds the header.

    Raises:
        ValueError: ``chunk_bytes`` is below 1.
        DecodeError: The header or the length of ``data`` is invalid.
    """
    return _core.split_chunks(data, as_chunk_bytes(chunk_bytes))


def join_chunks(chunks: Iterable[Tensor]) -> bytes:
    """Reassemble one encoded tensor from the result of ``split_chunks``.

    Args:
        chunks: The chunks, in order.

    Returns:
        The encoded tensor, for ``decode``.

    Raises:
        DecodeError: A chunk is missing, surplus, damaged or out of order, or the chunks hold more
            than one tensor.
    """
    return expect_one(join_stream(chunks))


def join_stream(chunks: Iterable[Tensor]) -> Iterator[bytes]:
    """Reassemble several encoded tensors from one stream of chunks.

    Args:
        chunks: The chunks of each tensor in turn.

    Returns:
        An iterator that yields each encoded tensor as soon as its last chunk has arrived.

    Raises:
        DecodeError: During iteration, if a chunk is missing, surplus, damaged or out of order.
    """
    return reassemble(_core.ChunkJoiner(), chunks)


def as_chunk_bytes(chunk_bytes: int) -> int:
    if operator.index(chunk_bytes) < 1:
        raise ValueError(f"chunk_bytes must be at least 1, not {chunk_bytes}")
    return min(chunk_bytes, sys.maxsize)


def reassemble(joiner: _core.ChunkJoiner, chunks: Iterable[Tensor]) -> Iterator[bytes]:
    for chunk in chunks:
        if (whole := joiner.add(chunk)) is not None:
            yield whole
    joiner.finish()


def expect_one(tensors: Iterator[bytes]) -> bytes:
    whole = next(tensors)
    if next(tensors, None) is not None:
        raise DecodeError("the chunks hold more than one tensor: use join_stream")
    return whole
