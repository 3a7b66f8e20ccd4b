"""Reads and writes hivemind's serialized ``Tensor`` message, without needing hivemind.

hivemind's six codecs are named ``none``, ``fp16``, ``meanstd16``, ``uniform8``, ``quantile8`` and
``blockwise8`` here, and take no options.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from thinwire import _core
from thinwire._base.arguments import Tensor, export, is_complex, is_torch, new_array
from thinwire._codec.chunks import CHUNK_BYTES, as_chunk_bytes, expect_one, reassemble
from thinwire._codec.encode import decode_into, written_bytes
from thinwire._codec.policies import Key, Policy, Role, codec_for

__all__ = ["dumps", "encoded_size", "join_chunks", "join_stream", "loads", "split_chunks"]


def dumps(
    x: Tensor,
    codec: Policy = "none",
    *,
    out: Tensor = None,
    raw_bfloat16: bool = False,
    key: Key = None,
    role: Role = "unspecified",
) -> Any:
    """Serialize a tensor as a message that ``runtime_pb2.Tensor.FromString`` parses.

    Args:
        x: The tensor. Only the codec ``none`` accepts complex numbers.
        codec: One of hivemind's codecs, or a policy that picks one.
        out: A uint8 buffer of at least ``encoded_size`` bytes to write to.
        raw_bfloat16: Whether ``none`` stores bfloat16 in 16 bits. By default it stores float32, as
            hivemind does. hivemind reads both.
        key: The tensor's name or position, for policies.
        role: What the tensor holds, for policies that choose by role.

    Returns:
        The message as ``bytes``, or a view of the part of ``out`` that was written.

    Raises:
        ValueError: hivemind does not support the codec, the dtype or the shape, or ``out`` is too
            small or overlaps ``x``.
    """
    real, options = _prepare(x, raw_bfloat16)
    chosen = codec_for(x, codec, key, role)
    return written_bytes(_core.hivemind.dumps(export(real), chosen, export(out), options), out)


def encoded_size(
    x: Tensor,
    codec: Policy = "none",
    *,
    raw_bfloat16: bool = False,
    key: Key = None,
    role: Role = "unspecified",
) -> int:
    """Compute the size of the message that ``dumps`` would produce.

    Args:
        x: The tensor. Its values are not read.
        codec: One of hivemind's codecs, or a policy that picks one.
        raw_bfloat16: As in ``dumps``.
        key: The tensor's name or position, for policies.
        role: What the tensor holds, for policies that choose by role.

    Returns:
        The exact number of bytes.

    Raises:
        ValueError: hivemind does not support the codec, the dtype or the shape.
    """
    real, options = _prepare(x, raw_bfloat16)
    chosen = codec_for(x, codec, key, role, encoding=False)
    return _core.hivemind.encoded_size(export(real), chosen, options)


def loads(data: Tensor, *, out: Tensor = None, as_torch: bool = False) -> Any:
    """Decode a serialized message.

    Args:
        data: The message.
        out: A tensor to fill. It has the message's shape, and the message's dtype or a wider
            floating-point dtype.
        as_torch: Whether a new result is a PyTorch tensor, with the sender's dtype and
            ``requires_grad``. Otherwise it is a NumPy array, with bfloat16 widened to float32.

    Returns:
        ``out``, or the new tensor.

    Raises:
        DecodeError: The message is malformed.
        ValueError: ``out`` has the wrong shape or dtype, or overlaps ``data``.
    """
    dtype, shape, options = _core.hivemind.inspect(data)
    if out is None:
        if options.complex:
            dtype, shape = {"float32": "complex64", "float64": "complex128"}[dtype], shape[:-1]
        out = _new_tensor(dtype, shape, options) if as_torch else new_array(dtype, shape)
    elif is_complex(out) != options.complex:
        raise ValueError("either the data or out is complex, and the other is not")
    decode_into(_as_pairs(out) if is_complex(out) else out, data, _core.hivemind.loads)
    return out


def split_chunks(data: Tensor, *, chunk_bytes: int = CHUNK_BYTES) -> list[bytes]:
    """Split a message into smaller messages, as hivemind's ``split_for_streaming`` does.

    Args:
        data: A result of ``dumps``.
        chunk_bytes: The bytes of the message's buffer in each chunk. The last chunk may have fewer.

    Returns:
        The chunks, in order. The first chunk also holds the message's other fields.

    Raises:
        ValueError: ``chunk_bytes`` is below 1.
        DecodeError: The message is malformed.
    """
    return _core.hivemind.split_chunks(data, as_chunk_bytes(chunk_bytes))


def join_chunks(chunks: Iterable[Tensor]) -> bytes:
    """Reassemble one message from the result of ``split_chunks``.

    Args:
        chunks: The chunks, in order. The format has no checksum, so damaged or reordered contents
            are not detected.

    Returns:
        The message.

    Raises:
        DecodeError: A chunk is missing, surplus or malformed, or there are several messages.
    """
    return expect_one(join_stream(chunks))


def join_stream(chunks: Iterable[Tensor]) -> Iterator[bytes]:
    """Reassemble several messages from one stream of chunks.

    Args:
        chunks: The chunks of each message in turn.

    Returns:
        An iterator that yields each message as soon as its last chunk has arrived.

    Raises:
        DecodeError: During iteration, if a chunk is missing, surplus or malformed.
    """
    return reassemble(_core.hivemind.ChunkJoiner(), chunks)


def _prepare(x: Tensor, raw_bfloat16: bool) -> tuple[Tensor, "_core.hivemind.Options"]:
    """Returns ``x`` as a real tensor, and the options that describe the original."""
    options = _core.hivemind.Options(
        requires_grad=is_torch(x) and x.requires_grad,
        raw_bfloat16=bool(raw_bfloat16),
        complex=is_complex(x),
    )
    if options.complex:
        x = _as_pairs(x.resolve_conj() if is_torch(x) else x)
    return x, options


def _as_pairs(x: Tensor) -> Tensor:
    """Views a complex tensor as real, with a last dimension of 2."""
    if not is_torch(x):
        return x[..., np.newaxis].view(x.real.dtype)
    import torch

    return torch.view_as_real(x)


def _new_tensor(dtype: str, shape: list[int], options: "_core.hivemind.Options") -> Tensor:
    import torch

    tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    differentiable = tensor.is_floating_point() or tensor.is_complex()
    return tensor.requires_grad_(options.requires_grad and differentiable)
