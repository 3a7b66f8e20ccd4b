"""Reads and writes hivemind's serialized ``Tensor`` message. It does not need hivemind.

Its six codecs go by the names ``none``, ``fp16``, ``meanstd16``, ``uniform8``, ``quantile8`` and
``blockwise8``, and take no options here.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from thinwire import _core
from thinwire._base.arguments import Tensor, export, is_complex, is_torch, new_array
from thinwire._codec.chunks import CHUNK_BYTES, as_chunk_bytes, joined, only_one
from thinwire._codec.encode import decode_into, part_used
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
    """The bytes that ``runtime_pb2.Tensor.FromString`` parses. Otherwise as ``thinwire.encode``.

    Under ``none``, bfloat16 goes as float32, as hivemind sends it, or with ``raw_bfloat16`` as its
    own 16 bits. hivemind reads both.
    """
    real, options = _prepare(x, raw_bfloat16)
    chosen = codec_for(x, codec, key, role)
    return part_used(_core.hivemind.dumps(export(real), chosen, export(out), options), out)


def encoded_size(
    x: Tensor,
    codec: Policy = "none",
    *,
    raw_bfloat16: bool = False,
    key: Key = None,
    role: Role = "unspecified",
) -> int:
    """Exactly how many bytes ``dumps`` makes."""
    real, options = _prepare(x, raw_bfloat16)
    chosen = codec_for(x, codec, key, role, encoding=False)
    return _core.hivemind.encoded_size(export(real), chosen, options)


def loads(data: Tensor, *, out: Tensor = None, as_torch: bool = False) -> Any:
    """Read a message, or raise ``DecodeError``. Otherwise as ``thinwire.decode``.

    ``as_torch`` makes the result a PyTorch tensor, with the sender's dtype and ``requires_grad``.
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
    """The messages that hivemind's ``split_for_streaming`` makes of this one."""
    return _core.hivemind.split_chunks(data, as_chunk_bytes(chunk_bytes))


def join_chunks(chunks: Iterable[Tensor]) -> bytes:
    """Undo ``split_chunks``. A missing or surplus chunk raises ``DecodeError``."""
    return only_one(join_stream(chunks))


def join_stream(chunks: Iterable[Tensor]) -> Iterator[bytes]:
    """As ``join_chunks`` for the chunks of several tensors. Yields each as soon as it is whole."""
    return joined(_core.hivemind.ChunkJoiner(), chunks)


def _prepare(x: Tensor, raw_bfloat16: bool) -> tuple[Tensor, "_core.hivemind.Options"]:
    options = _core.hivemind.Options(
        requires_grad=is_torch(x) and x.requires_grad,
        raw_bfloat16=bool(raw_bfloat16),
        complex=is_complex(x),
    )
    if options.complex:
        x = _as_pairs(x.resolve_conj() if is_torch(x) else x)
    return x, options


def _as_pairs(x: Tensor) -> Tensor:
    if not is_torch(x):
        return x[..., np.newaxis].view(x.real.dtype)
    import torch

    return torch.view_as_real(x)


def _new_tensor(dtype: str, shape: list[int], options: "_core.hivemind.Options") -> Tensor:
    import torch

    tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    differentiable = tensor.is_floating_point() or tensor.is_complex()
    return tensor.requires_grad_(options.requires_grad and differentiable)
