"""Times the low-rank codec beside the same algorithm in PyTorch."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import thinwire as tw
from thinwire._base.arguments import Tensor
from thinwire._bench.report import Row
from thinwire._bench.timing import Sample, take_turns

# One tensor-parallel slice of an activation gradient, in the GPT models that Optimus-CC times.
MODELS = {"2.5B": (1024, 1920), "8.3B": (1024, 3072), "175B": (2048, 12288)}


def sample_matrix(shape: tuple[int, int]) -> NDArray[np.float32]:
    """Its singular values fall about as 1, 1/2, 1/3 and so on, as those of gradients tend to."""
    draws = np.random.default_rng(0)
    left = draws.standard_normal((shape[0], 256), np.float32) / np.arange(1, 257, dtype=np.float32)
    return np.asarray(left @ draws.standard_normal((256, shape[1]), np.float32), np.float32)


class InPyTorch:
    """Each step is one call of BLAS or LAPACK, in place where it can be.

    The products are transposed, because with a thin result MKL is up to eight times slower.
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
    encoder = tw.Encoder(f"lowrank:rank={rank}")
    data = np.empty(tw.encoded_size(x, encoder.codec), np.uint8)
    peer = InPyTorch(x, rank) if with_torch else None
    out = peer.out.clone().numpy() if peer else np.empty_like(x)  # From the same allocator.
    contenders: dict[str, Callable[[], object]] = {"compress": lambda: encoder.encode(x, data)}
    contenders |= {"pytorch_compress": peer.compress} if peer else {}
    contenders |= {"decompress": lambda: tw.decode(data, out)}
    contenders |= {"pytorch_decompress": peer.decompress} if peer else {}

    for first_call in contenders.values():
        first_call()
    payload = 4 * rank * sum(x.shape)
    row = {
        "shape": x.shape,
        "rank": rank,
        "tensor_bytes": x.nbytes,
        "encoded_bytes": data.nbytes,
        "ratio": x.nbytes / payload,
        "error": _error(out, x),
    }
    if peer:
        row["pytorch_error"] = _error(peer.out.numpy(), x)
    # PyTorch's threads spin for a while after a call, which would slow the next contender.
    pause = (lambda: time.sleep(0.01)) if tw.num_threads() > 1 else (lambda: None)
    samples = take_turns(contenders, rounds, before=pause)
    return row | {name: _figures(sample, x.nbytes) for name, sample in samples.items()}


def _error(got: NDArray[np.float32], exact: NDArray[np.float32]) -> float:
    lost, whole = (np.square(part).sum(dtype=np.float64) for part in (got - exact, exact))
    return float(np.sqrt(lost / whole))


def _figures(sample: Sample, size: int) -> dict[str, float]:
    return {
        "ms": sample.median * 1e3,
        "spread_ms": sample.spread * 1e3,
        "gb_per_s": size / sample.median / 1e9,
    }
