"""Reads the fields of an encoded tensor as arrays. docs/formats.md has the layouts."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from thinwire import _core
from thinwire._base.arguments import Tensor, is_torch
from thinwire._codec.encode import decode
from thinwire._codec.options import family_of, option_of
from thinwire._core import Codec

Arrays: TypeAlias = dict[str, NDArray[Any]]
_Bytes: TypeAlias = NDArray[np.uint8]
_Reader: TypeAlias = Callable[[Codec, _Bytes, int], Arrays]
"""Reads blocks of equal length, given a row of bytes for each block and that length."""


def unpack(data: Tensor) -> Arrays:
    """Read the codes and scales of an encoded tensor, or its low-rank factors.

    ``codes`` has an entry for each value, in row-major order. The other arrays have one for each
    block, except under ``lowrank`` and ``topk``.

    | Codec | Arrays | A value is |
    |---|---|---|
    | `int8`, `int4` | `codes`, `scales`, and `offsets` if asymmetric | code x scale + offset |
    | `meanstd16` | `codes` in float16, `scales`, `offsets` | code x scale + offset |
    | `sign`, `threshold1`, `threshold2` | `codes` of -1, 0 or 1, `scales` | code x scale |
    | `uniform8`, `quantile8` | `codes`, `codebooks` | the block's codebook at the code |
    | `blockwise8` | `codes`, `scales` | the fixed codebook at the code, x scale |
    | `eden1` to `eden4` | `codes`, padded to whole blocks, `scales` | rotated from its block |
    | `topk` | the flat `indices` and the `values` that are not 0 | 0 elsewhere |
    | `lowrank` | `p`, `q` | an entry of `p @ q.T` |
    | Any other | the decoded `values` | itself |

    Args:
        data: A result of ``encode`` or ``Encoder.encode``.

    Returns:
        New NumPy arrays, by name.

    Raises:
        DecodeError: ``data`` is damaged.
    """
    data = data.cpu() if is_torch(data) else data
    codec, shape, payload = _core.payload_of(data)
    family, count = family_of(codec), math.prod(shape)
    if family == "lowrank":
        return dict(zip("pq", _core.factors_of(codec, count, payload), strict=True))
    if family == "topk":
        values = decode(data).ravel()
        return {"indices": (indices := np.flatnonzero(values)), "values": values[indices]}
    if family not in _READERS:
        return {"values": decode(data)}

    (length, size), read = _core.block_layout(codec), _READERS[family]
    whole, blocks = count // length, np.frombuffer(payload, np.uint8)
    parts = [read(codec, blocks[: whole * size].reshape(whole, size), length)]
    if count % length:
        parts.append(read(codec, blocks[None, whole * size :], count % length))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _floats(blocks: _Bytes, index: int) -> NDArray[np.float32]:
    """Returns the float32 at this index of each block."""
    return blocks[:, 4 * index : 4 * index + 4].copy().view(np.float32).ravel()


def _fields(data: _Bytes, bits: int, length: int) -> _Bytes:
    """Returns the first ``length`` fields of each row. They fill a byte from its top bit down."""
    shifts = np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    fields: _Bytes = (data[:, :, None] >> shifts) & np.uint8(2**bits - 1)
    return fields.reshape(len(data), data.shape[1] * len(shifts))[:, :length].ravel()


def _read_int(codec: Codec, blocks: _Bytes, length: int) -> Arrays:
    bits, names = int(family_of(codec)[-1]), ["scales"]
    if option_of(codec, "mode") == "asymmetric":
        names.append("offsets")
    codes = _fields(blocks[:, 4 * len(names) :], bits, length)
    signed = (codes << (8 - bits)).view(np.int8) >> (8 - bits)
    return {"codes": signed} | {name: _floats(blocks, i) for i, name in enumerate(names)}


def _read_meanstd(codec: Codec, blocks: _Bytes, length: int) -> Arrays:
    codes = blocks[:, 8 : 8 + 2 * length].copy().view(np.float16).ravel()
    return {"codes": codes, "scales": _floats(blocks, 1), "offsets": _floats(blocks, 0)}


def _read_signs(codec: Codec, blocks: _Bytes, length: int) -> Arrays:
    bits, levels = (2, [0, 0, -1, 1]) if family_of(codec) == "threshold2" else (1, [-1, 1])
    codes = np.array(levels, np.int8)[_fields(blocks[:, 4:], bits, length)]
    return {"codes": codes, "scales": _floats(blocks, 0)}


def _read_bins(codec: Codec, blocks: _Bytes, length: int) -> Arrays:
    codebooks = blocks[:, :1024].copy().view(np.float32)
    return {"codes": _fields(blocks[:, 1024:], 8, length), "codebooks": codebooks}


def _read_blockwise(codec: Codec, blocks: _Bytes, length: int) -> Arrays:
    return {"codes": _fields(blocks[:, 4:], 8, length), "scales": _floats(blocks, 0)}


def _read_eden(codec: Codec, blocks: _Bytes, length: int) -> Arrays:
    bits = int(family_of(codec)[-1])
    words = blocks[:, 4:].copy().view(np.uint16).reshape(len(blocks), bits, 16)
    steps = np.arange(16, dtype=np.uint64)[:, None]
    columns = (words << 16 * steps[:bits]).sum(axis=1, keepdims=True)
    codes = (columns >> bits * steps).astype(np.uint8) & (2**bits - 1)
    return {"codes": codes.ravel(), "scales": _floats(blocks, 0)}


_READERS: dict[str, _Reader] = {
    **dict.fromkeys(("int8", "int4"), _read_int),
    "meanstd16": _read_meanstd,
    **dict.fromkeys(("sign", "threshold1", "threshold2"), _read_signs),
    **dict.fromkeys(("uniform8", "quantile8"), _read_bins),
    "blockwise8": _read_blockwise,
    **dict.fromkeys(("eden1", "eden2", "eden3", "eden4"), _read_eden),
}
