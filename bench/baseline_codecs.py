"""Other libraries' codecs and Thinwire's behind one interface, each called in its fastest way."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import thinwire as tw


@dataclass
class Implementation:
    name: str
    encode: Callable[[], Any]
    decode: Callable[[Any], torch.Tensor]


def thinwire(x: torch.Tensor, codec: str) -> Implementation:
    encoder = tw.Encoder(codec)
    buffer, out = np.empty(tw.encoded_size(x, codec), np.uint8), torch.empty_like(x)
    return Implementation(
        "thinwire", lambda: encoder.encode(x, buffer), lambda d: tw.decode(d, out)
    )


def hivemind(x: torch.Tensor, compression: str) -> Implementation | None:
    if not importlib.util.find_spec("hivemind"):
        return None
    from hivemind.compression import deserialize_torch_tensor, serialize_torch_tensor
    from hivemind.proto.runtime_pb2 import CompressionType

    number = CompressionType.Value(compression)
    return Implementation(
        "hivemind", lambda: serialize_torch_tensor(x, number), deserialize_torch_tensor
    )


def bitsandbytes(x: torch.Tensor) -> Implementation | None:
    if not importlib.util.find_spec("bitsandbytes"):
        return None
    from bitsandbytes.functional import dequantize_blockwise, quantize_blockwise

    return Implementation(
        "bitsandbytes",
        lambda: quantize_blockwise(x, blocksize=4096),
        lambda data: dequantize_blockwise(*data),  # It accepts no out= on a CPU.
    )


def pi_quant(x: torch.Tensor, bits: int, rounding: str) -> Implementation | None:
    if not importlib.util.find_spec("piquant"):
        return None
    from piquant import Context, DataType, ReduceOp, RoundMode

    context, mode = Context(1), RoundMode[rounding.upper()]
    real, coded, count = DataType.F32, DataType[f"UINT{bits}"], x.numel()
    codes, out = torch.empty(count * bits // 8, dtype=torch.uint8), torch.empty_like(x)

    def encode() -> Any:
        grid = context.compute_quant_params_ptr_float32(x.data_ptr(), coded, count)
        context.quantize_ptr(x.data_ptr(), real, codes.data_ptr(), coded, count, *grid, mode)
        return grid

    def decode(grid: Any) -> torch.Tensor:
        context.dequantize_ptr(
            codes.data_ptr(), coded, out.data_ptr(), real, count, *grid, ReduceOp.SET
        )
        return out

    return Implementation("pi-quant", encode, decode)


# Eager PyTorch baselines. They preallocate every large tensor.


def eager_cast(x: torch.Tensor, dtype: torch.dtype) -> Implementation:
    narrow, out = torch.empty_like(x, dtype=dtype), torch.empty_like(x)
    return Implementation("PyTorch", lambda: narrow.copy_(x), out.copy_)


def eager_meanstd(x: torch.Tensor) -> Implementation:
    half, out = torch.empty_like(x, dtype=torch.float16), torch.empty_like(x)

    def encode() -> Any:
        mean = x.mean(-1, keepdim=True)
        deviation = torch.sub(x, mean, out=out).norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5
        return half.copy_(out.div_(deviation)), deviation, mean

    return Implementation("PyTorch", encode, lambda d: out.copy_(d[0]).mul_(d[1]).add_(d[2]))


def eager_int8(x: torch.Tensor) -> Implementation:
    blocks = x.view(-1, 256)
    codes, out = torch.empty_like(blocks, dtype=torch.int8), torch.empty_like(blocks)

    def encode() -> Any:
        step = torch.abs(blocks, out=out).amax(1, keepdim=True) / 127
        return codes.copy_(torch.div(blocks, step, out=out).round_()), step

    return Implementation("PyTorch", encode, lambda d: out.copy_(d[0]).mul_(d[1]).view_as(x))


def eager_topk(x: torch.Tensor, block: int) -> Implementation:
    """Top-k with the magnitudes precomputed, so that only ``torch.topk`` is timed."""
    blocks, out = x.view(-1, block), torch.empty_like(x)
    magnitudes, k = blocks.abs(), round(0.01 * block)

    def decode(chosen: torch.Tensor) -> torch.Tensor:
        out.zero_().view(-1, block).scatter_(1, chosen, blocks.gather(1, chosen))
        return out

    name = "torch.topk" if block == x.numel() else "torch.topk by block"
    return Implementation(name, lambda: torch.topk(magnitudes, k, sorted=False).indices, decode)
