"""What a codec does to a tensor: its size, error and speed."""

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

Floats = NDArray[Any]
"""A contiguous array of float64, float32, float16 or the bfloat16 of ml_dtypes."""

_RUN = 1 << 16  # Errors are summed in fp64, in runs that fit the cache.


@dataclass
class Trial:
    """Totals, so that the trials of several tensors add up."""

    values: int = 0
    original_bytes: int = 0
    encoded_bytes: int = 0
    squares: float = 0
    squared_errors: float = 0
    encode_seconds: float = 0
    decode_seconds: float = 0

    def __add__(self, other: "Trial") -> "Trial":
        return Trial(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def figures(self) -> dict[str, float | None]:
        """The error is None if it has no finite value."""
        error = self.squared_errors and self.squared_errors / (self.squares or math.nan)
        return {
            "bits_per_value": 8 * self.encoded_bytes / self.values,
            "ratio": self.original_bytes / self.encoded_bytes,
            "relative_squared_error": error if math.isfinite(error) else None,
            "encode_gb_per_s": self.original_bytes / self.encode_seconds / 1e9,
            "decode_gb_per_s": self.original_bytes / self.decode_seconds / 1e9,
        }


def peak_of(x: Floats) -> float:
    return float(np.max([np.abs(run).max() for run in _runs(x)]))


def try_codec(x: Floats, codec: tw.Codec) -> Trial:
    y = np.empty_like(x)
    encoder, buffer = tw.Encoder(codec), np.empty(tw.encoded_size(_export(x), codec), np.uint8)
    data = encoder.encode(_export(x), buffer)  # The first call, before any residual.
    tw.decode(data, _export(y))
    trial = Trial(x.size, x.nbytes, len(data))
    with np.errstate(over="ignore", invalid="ignore"):
        for exact, decoded in zip(_runs(x), _runs(y), strict=True):
            trial.squares += float(np.square(exact).sum())
            trial.squared_errors += float(np.square(decoded - exact).sum())
    trial.decode_seconds = _best_time(lambda: tw.decode(data, _export(y)))
    trial.encode_seconds = _best_time(lambda: encoder.encode(_export(x), buffer))
    return trial


def _export(x: Floats) -> Tensor:
    """For one call of the extension. NumPy itself cannot export bfloat16."""
    return _core.as_bfloat16(x.view(np.uint16)) if x.dtype.name == "bfloat16" else x


def _runs(x: Floats) -> Iterator[NDArray[np.float64]]:
    flat = x.reshape(-1)
    return (flat[start : start + _RUN].astype(np.float64) for start in range(0, x.size, _RUN))


def _best_time(call: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 and sum(times) < 0.1:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)
