"""``thinwire bench lowrank``: compares the codec with the same algorithm in PyTorch."""

import argparse
import importlib.util
import json
import re

import thinwire as tw
from thinwire._bench.lowrank import MODELS, measure, sample_matrix
from thinwire._bench.report import Row
from thinwire._cli.options import MULTI_VALUE, positive_int
from thinwire._cli.text import print_table, with_progress

HELP = "time the low-rank codec, beside PyTorch if it is installed"
DESCRIPTION = """Compresses and decompresses float32 matrices, with warm start and error feedback,
and shows time, throughput, ratio and error."""

RANKS = range(8, 41, 4)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--shape",
        type=_parse_shape,
        dest="shapes",
        metavar="SHAPE",
        help=_SHAPES_HELP,
        **MULTI_VALUE,
    )
    add(
        "--matrix-rank",
        type=positive_int,
        dest="ranks",
        metavar="R",
        help=_RANKS_HELP,
        **MULTI_VALUE,
    )
    add("--threads", type=positive_int, default=1, help="for each of the two (default: 1)")
    add("--rounds", type=positive_int, default=11, help="timed calls of each (default: 11)")
    add("--json", action="store_true", help="print JSON instead of tables")


_RANKS_HELP = "(default: 8 to 40 in fours)"
_SHAPES_HELP = f"ROWSxCOLUMNS, or a GPT model's (default: {' '.join(MODELS)})"


def _parse_shape(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text):
        return int(match[1]), int(match[2])
    if text not in MODELS:
        raise argparse.ArgumentTypeError(
            f"expected {', '.join(MODELS)} or ROWSxCOLUMNS, not {text!r}"
        )
    return MODELS[text]


def main(arguments: argparse.Namespace) -> int:
    arguments.shapes = arguments.shapes or list(MODELS.values())
    arguments.ranks = arguments.ranks or list(RANKS)
    for n, m in arguments.shapes:
        if (rank := max(arguments.ranks)) * (n + m) >= n * m:
            arguments.parser.error(f"factors of rank {rank} are no smaller than a {n} x {m} matrix")
    with_torch = importlib.util.find_spec("torch") is not None
    rows = []
    try:
        tw.set_num_threads(arguments.threads)
        for shape in arguments.shapes:
            x = sample_matrix(shape)
            for rank in with_progress(arguments.ranks, f"{shape[0]} x {shape[1]}"):
                rows.append(measure(x, rank, arguments.rounds, with_torch))
    except (ValueError, MemoryError) as error:
        arguments.parser.error(str(error))
    report = {
        "instruction_set": tw.instruction_set(),
        "threads": arguments.threads,
        "results": rows,
    }
    print(json.dumps(report, indent=2)) if arguments.json else _print_report(report, with_torch)
    return 0


def _print_report(report: Row, with_torch: bool) -> None:
    for shape in dict.fromkeys(row["shape"] for row in report["results"]):
        headings = ["rank", "ratio", "error"] + ["PyTorch's\nerror"] * with_torch
        for operation in ("compress", "decompress"):
            headings += [f"{operation}\nms", "GB/s"] + ["x\nPyTorch"] * with_torch
        rows = [_cells(row, with_torch) for row in report["results"] if row["shape"] == shape]
        print(f"{shape[0]} x {shape[1]} float32, {4 * shape[0] * shape[1]:,} bytes")
        print_table(headings, rows, "right", collapse_padding=True, pad_edge=False, padding=0)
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
    for operation in ("compress", "decompress"):
        timing = row[operation]
        cells += [f"{timing['ms']:.1f} ± {timing['spread_ms']:.1f}", f"{timing['gb_per_s']:.1f}"]
        cells += [f"{row[f'pytorch_{operation}']['ms'] / timing['ms']:.2f}"] if with_torch else []
    return cells
