"""Measures a codec's encoded size, error and speed on a tensor."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import thinwire as tw
from thinwire import _core
from thinwire._base.arguments import Tensor

FloatArray = NDArray[Any]
"""A contiguous array of float64, float32, float16 or the bfloat16 of ml_dtypes."""

_CHUNK_SIZE = 1 << 16  # Errors are summed in fp64, in chunks that fit in the cache.


@dataclass
class CodecStats:
    """Measurements of one codec. The fields are sums, so the stats of several tensors add up."""

    values: int = 0
    original_bytes: int = 0
    encoded_bytes: int = 0
    squares: float = 0
    squared_errors: float = 0
    encode_seconds: float = 0
    decode_seconds: float = 0

    def __add__(self, other: "CodecStats") -> "CodecStats":
        return CodecStats(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def summary(self) -> dict[str, float | None]:
        """Returns ratios and rates. The error is None if it is not finite."""
        error = self.squared_errors and self.squared_errors / (self.squares or math.nan)
        return {
            "bits_per_value": 8 * self.encoded_bytes / self.values,
            "ratio": self.original_bytes / self.encoded_bytes,
            "relative_squared_error": error if math.isfinite(error) else None,
            "encode_gb_per_s": self.original_bytes / self.encode_seconds / 1e9,
            "decode_gb_per_s": self.original_bytes / self.decode_seconds / 1e9,
        }


def max_abs(x: FloatArray) -> float:
    return float(np.max([np.abs(chunk).max() for chunk in _chunks(x)]))


def measure_codec(x: FloatArray, codec: tw.Codec) -> CodecStats:
    y = np.empty_like(x)
    encoder, buffer = tw.Encoder(codec), np.empty(tw.encoded_size(_export(x), codec), np.uint8)
    # The first call has no error-feedback residual.
    data = encoder.encode(_export(x), buffer)
    tw.decode(data, _export(y))
    stats = CodecStats(x.size, x.nbytes, len(data))
    with np.errstate(over="ignore", invalid="ignore"):
        for exact, decoded in zip(_chunks(x), _chunks(y), strict=True):
            stats.squares += float(np.square(exact).sum())
            stats.squared_errors += float(np.square(decoded - exact).sum())
    stats.decode_seconds = _best_time(lambda: tw.decode(data, _export(y)))
    stats.encode_seconds = _best_time(lambda: encoder.encode(_export(x), buffer))
    return stats


def _export(x: FloatArray) -> Tensor:
    """Wraps ``x`` for one call into the extension, because NumPy cannot export bfloat16."""
    return _core.as_bfloat16(x.view(np.uint16)) if x.dtype.name == "bfloat16" else x


def _chunks(x: FloatArray) -> Iterator[NDArray[np.float64]]:
    flat = x.reshape(-1)
    return (
        flat[start : start + _CHUNK_SIZE].astype(np.float64)
        for start in range(0, x.size, _CHUNK_SIZE)
    )


def _best_time(call: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 and sum(times) < 0.1:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)
