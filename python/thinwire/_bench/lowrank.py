"""Times the low-rank codec against the same algorithm written in PyTorch."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import thinwire as tw
from thinwire._base.arguments import Tensor
from thinwire._bench.report import Row
from thinwire._bench.timing import Sample, time_interleaved

# One tensor-parallel slice of an activation gradient, in the GPT models that Optimus-CC times.
MODELS = {"2.5B": (1024, 1920), "8.3B": (1024, 3072), "175B": (2048, 12288)}


def sample_matrix(shape: tuple[int, int]) -> NDArray[np.float32]:
    """Returns a random matrix whose singular values decay roughly as 1/k, like a gradient's."""
    rng = np.random.default_rng(0)
    left = rng.standard_normal((shape[0], 256), np.float32) / np.arange(1, 257, dtype=np.float32)
    return np.asarray(left @ rng.standard_normal((256, shape[1]), np.float32), np.float32)


class TorchLowRank:
    """The PyTorch baseline. Each step is one BLAS or LAPACK call, in place where possible.

    The products are transposed, because MKL is up to eight times slower with a tall, thin result.
    """

    def __init__(self, x: Tensor, rank: int) -> None:
        import torch

        torch.set_num_threads(tw.num_threads())
        self._x = torch.as_tensor(x).clone()
        self._residual, self.out = torch.zeros_like(self._x), torch.empty_like(self._x)
        self._q = torch.randn(x.shape[1], rank, generator=torch.Generator().manual_seed(0))
        self._q = self._q.to(self._x.device)
        self._qr, self._mm = torch.linalg.qr, torch.mm

    def compress(self) -> None:
        a = self._residual.add_(self._x)
        self._p = self._qr((self._qr(self._q).Q.T @ a.T).T).Q
        self._q = (self._p.T @ a).T
        a.addmm_(self._p, self._q.T, alpha=-1)

    def decompress(self) -> None:
        self._mm(self._p, self._q.T, out=self.out)


def measure(x: NDArray[np.float32], rank: int, rounds: int, with_torch: bool) -> Row:
    """Returns the size, error and speed of compressing ``x`` into factors of the given rank."""
    encoder = tw.Encoder(f"lowrank:rank={rank}")
    data = np.empty(tw.encoded_size(x, encoder.codec), np.uint8)
    baseline = TorchLowRank(x, rank) if with_torch else None
    # Both outputs come from the same allocator.
    out = baseline.out.clone().numpy() if baseline else np.empty_like(x)
    variants: dict[str, Callable[[], object]] = {"compress": lambda: encoder.encode(x, data)}
    variants |= {"pytorch_compress": baseline.compress} if baseline else {}
    variants |= {"decompress": lambda: tw.decode(data, out)}
    variants |= {"pytorch_decompress": baseline.decompress} if baseline else {}

    for first_call in variants.values():
        first_call()
    payload = 4 * rank * sum(x.shape)
    row = {
        "shape": x.shape,
        "rank": rank,
        "tensor_bytes": x.nbytes,
        "encoded_bytes": data.nbytes,
        "ratio": x.nbytes / payload,
        "error": _relative_error(out, x),
    }
    if baseline:
        row["pytorch_error"] = _relative_error(baseline.out.numpy(), x)
    # PyTorch's threads spin for a while after a call, which would slow the next variant.
    pause = (lambda: time.sleep(0.01)) if tw.num_threads() > 1 else (lambda: None)
    samples = time_interleaved(variants, rounds, before=pause)
    return row | {name: _summarize(sample, x.nbytes) for name, sample in samples.items()}


def _relative_error(decoded: NDArray[np.float32], exact: NDArray[np.float32]) -> float:
    """Returns the relative error in the Frobenius norm."""
    error_squares, exact_squares = (
        np.square(part).sum(dtype=np.float64) for part in (decoded - exact, exact)
    )
    return float(np.sqrt(error_squares / exact_squares))


def _summarize(sample: Sample, size: int) -> dict[str, float]:
    return {
        "ms": sample.median * 1e3,
        "spread_ms": sample.spread * 1e3,
        "gb_per_s": size / sample.median / 1e9,
    }
