"""``thinwire bench lowrank``: the codec beside the same algorithm in PyTorch."""

import argparse
import importlib.util
import json
import re
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import thinwire as tw
from thinwire._base.arguments import Tensor
from thinwire._bench.timing import Sample, take_turns
from thinwire._cli.options import LIST, positive

Row = dict[str, Any]

# One tensor-parallel slice of an activation gradient, in the GPT models that Optimus-CC times.
MODELS = {"2.5B": (1024, 1920), "8.3B": (1024, 3072), "175B": (2048, 12288)}
RANKS = range(8, 41, 4)


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "lowrank",
        help="time the low-rank codec, beside PyTorch if it is installed",
        description="Compresses and decompresses float32 matrices, with warm start and error "
        "feedback, and shows time, throughput, ratio and error.",
    )
    add = parser.add_argument
    add("--shape", type=_shape, dest="shapes", metavar="SHAPE", help=_SHAPES_HELP, **LIST)
    add(
        "--matrix-rank",
        type=positive,
        dest="ranks",
        metavar="R",
        help="(default: 8 to 40 in fours)",
        **LIST,
    )
    add("--threads", type=positive, default=1, help="for each of the two (default: 1)")
    add("--rounds", type=positive, default=11, help="timed calls of each (default: 11)")
    add("--json", action="store_true", help="print JSON instead of tables")
    parser.set_defaults(main=main, parser=parser)


_SHAPES_HELP = f"ROWSxCOLUMNS, or a GPT model's (default: {' '.join(MODELS)})"


def _shape(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text):
        return int(match[1]), int(match[2])
    if text not in MODELS:
        raise argparse.ArgumentTypeError(
            f"expected {', '.join(MODELS)} or ROWSxCOLUMNS, not {text!r}"
        )
    return MODELS[text]


def main(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import track

    arguments.shapes = arguments.shapes or list(MODELS.values())
    arguments.ranks = arguments.ranks or list(RANKS)
    for n, m in arguments.shapes:
        if (rank := max(arguments.ranks)) * (n + m) >= n * m:
            arguments.parser.error(f"factors of rank {rank} are no smaller than a {n} x {m} matrix")
    with_torch = importlib.util.find_spec("torch") is not None
    console, rows = Console(stderr=True), []
    try:
        tw.set_num_threads(arguments.threads)
        for shape in arguments.shapes:
            x, title = _matrix(shape), f"{shape[0]} x {shape[1]}"
            for rank in track(
                arguments.ranks,
                title,
                console=console,
                transient=True,
                disable=not console.is_terminal,
            ):
                rows.append(_measure(x, rank, arguments.rounds, with_torch))
    except (ValueError, MemoryError) as error:
        arguments.parser.error(str(error))
    report = {
        "instruction_set": tw.instruction_set(),
        "threads": arguments.threads,
        "results": rows,
    }
    print(json.dumps(report, indent=2)) if arguments.json else _print(report, with_torch)
    return 0


def _matrix(shape: tuple[int, int]) -> NDArray[np.float32]:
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


def _measure(x: NDArray[np.float32], rank: int, rounds: int, with_torch: bool) -> Row:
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


def _print(report: Row, with_torch: bool) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    for shape in dict.fromkeys(row["shape"] for row in report["results"]):
        headings = ["rank", "ratio", "error"] + ["PyTorch's\nerror"] * with_torch
        for job in ("compress", "decompress"):
            headings += [f"{job}\nms", "GB/s"] + ["x\nPyTorch"] * with_torch
        columns = (Column(heading, justify="right") for heading in headings)
        table = Table(*columns, box=box.SIMPLE, collapse_padding=True, pad_edge=False, padding=0)
        for row in (row for row in report["results"] if row["shape"] == shape):
            table.add_row(*_cells(row, with_torch))
        print(f"{shape[0]} x {shape[1]} float32, {4 * shape[0] * shape[1]:,} bytes")
        Console().print(table)
    print(
        f"{report['instruction_set']} on {report['threads']} of this machine's threads.\n"
        "A time is the median, ± half the distance between the quartiles.\n"
        "GB/s counts the matrix's bytes, and the ratio leaves out the header.\n"
        "The error is the first call's, relative and in the Frobenius norm."
    )
    if not with_torch:
        print("Install PyTorch to compare with it.")


def _cells(row: Row, with_torch: bool) -> list[str]:
    cells = [str(row["rank"]), f"{row['ratio']:.2f}", f"{row['error']:.3f}"]
    cells += [f"{row['pytorch_error']:.3f}"] if with_torch else []
    for job in ("compress", "decompress"):
        ours = row[job]
        cells += [f"{ours['ms']:.1f} ± {ours['spread_ms']:.1f}", f"{ours['gb_per_s']:.1f}"]
        cells += [f"{row[f'pytorch_{job}']['ms'] / ours['ms']:.2f}"] if with_torch else []
    return cells
