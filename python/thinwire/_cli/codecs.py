"""``thinwire codecs``: each codec's size, error and speed on the user's own tensors."""

import argparse
import fnmatch
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import thinwire as tw
from thinwire._bench.codec_stats import CodecStats, FloatArray, max_abs, measure_codec
from thinwire._cli import tensor_files
from thinwire._cli.options import add_import_option, add_plot_option, argument_type
from thinwire._cli.tensor_files import Loader, UnsuitableError
from thinwire._cli.text import print_plot_path, print_table, printable, with_progress

HELP = "compare the codecs on your own tensors"
DESCRIPTION = """Encodes and decodes the floating-point tensors of a file with each codec, and shows
bits per value, error and speed."""

Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, nargs="?", metavar="FILE", help=_FILE_HELP)
    add("--codec", type=argument_type(tw.Codec), action="append", help=_CODEC_HELP)
    add_import_option(parser)
    add("--tensor", default="*", metavar="PATTERN", help="only tensors named so, as in '*.weight'")
    add("--each", action="store_true", help="give figures for each tensor too")
    add("--json", action="store_true", help="print JSON instead of tables")
    add_plot_option(parser, "error against bits per value", "thinwire-codecs.png")


_FILE_HELP = "a .npy, .npz or .safetensors file (default: normally distributed sample data)"
_CODEC_HELP = "a codec string to try, and may be repeated (default: every codec)"


def main(arguments: argparse.Namespace) -> int:
    codecs = arguments.codec or [tw.Codec(name) for name in tw.codec_names() if name != "auto"]
    source = str(arguments.file or "sample data")
    try:
        loaders = tensor_files.index(arguments.file) if arguments.file else {"normal": _sample}
        chosen = _filter_by_name(loaders, arguments.tensor)
        report: Row = {"source": source} | _measure_all(
            chosen, list(dict.fromkeys(codecs)), arguments.each
        )
    except (ValueError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        arguments.parser.exit(2, f"thinwire codecs: cannot use {printable(source)}: {reason}\n")

    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report)
    if arguments.plot:
        _plot(report["codecs"], printable(Path(source).name), arguments.plot)
        if not arguments.json:
            print_plot_path(arguments.plot)
    return 0


def _sample() -> FloatArray:
    return np.random.default_rng(0).standard_normal((1024, 4096), np.float32)


def _filter_by_name(loaders: Mapping[str, Loader], pattern: str) -> Mapping[str, Loader]:
    names = [pattern] if pattern in loaders else fnmatch.filter(loaders, pattern)
    if loaders and not names:
        raise ValueError(f"no tensor matches {pattern!r}. The first is {next(iter(loaders))!r}")
    return {name: loaders[name] for name in names}


def _measure_all(loaders: Mapping[str, Loader], codecs: Sequence[tw.Codec], each: bool) -> Row:
    """Measures every codec on every suitable tensor, and returns the report."""
    totals = {codec: CodecStats() for codec in codecs}
    tensors, skipped = [], {}
    for name in with_progress(loaders, "Measuring"):
        try:
            x = _check_suitable(loaders[name]())
        except UnsuitableError as error:
            skipped[name] = str(error)
            continue
        stats_by_codec = {codec: measure_codec(x, codec) for codec in codecs}
        totals = {codec: totals[codec] + stats_by_codec[codec] for codec in codecs}
        tensor = {"name": name, "dtype": x.dtype.name, "shape": x.shape}
        tensors.append(tensor | {"codecs": _rows(stats_by_codec)} if each else tensor)
    if not tensors:
        raise ValueError(
            f"it has no finite floating-point tensor. {_describe_skipped(skipped)}".strip()
        )
    return {
        "instruction_set": tw.instruction_set(),
        "threads": tw.num_threads(),
        "values": totals[codecs[0]].values,
        "codecs": _rows(totals),
        "tensors": tensors,
        "skipped": skipped,
    }


def _check_suitable(x: FloatArray) -> FloatArray:
    """Returns ``x``, or raises `UnsuitableError` if the codecs cannot be measured on it."""
    if x.size == 0:
        raise UnsuitableError("it is empty")
    if x.ndim > 32:
        raise UnsuitableError("it has more than 32 dimensions")
    if not math.isfinite(peak := max_abs(x)):
        raise UnsuitableError("it has a NaN or an infinity")
    if peak != 0 and not 1e-45 < peak < 3.5e38:
        raise UnsuitableError("it lies outside the range of float32, in which lossy codecs compute")
    return x


def _rows(stats_by_codec: Mapping[tw.Codec, CodecStats]) -> list[Row]:
    rows: list[Row] = [
        {"codec": codec.name, **stats.summary()} for codec, stats in stats_by_codec.items()
    ]
    return sorted(rows, key=lambda row: -row["bits_per_value"])


def _describe_skipped(skipped: Mapping[str, str]) -> str:
    listed = [f"{name!r} ({reason})" for name, reason in skipped.items()]
    more = f", and {len(listed) - 5} more" if len(listed) > 5 else ""
    return f"Left out: {', '.join(listed[:5])}{more}." if listed else ""


def _print_report(report: Row) -> None:
    for tensor in report["tensors"]:
        if "codecs" in tensor:
            print(f"{tensor['name']!r}: {tensor['dtype']}{list(tensor['shape'])}")
            _print_table(tensor["codecs"])
    count = len(report["tensors"])
    print(
        f"{printable(report['source'])}: {report['values']:,} values "
        f"in {count} tensor{'s' * (count != 1)}, "
        f"with {report['instruction_set']} on up to {report['threads']} of this machine's threads"
    )
    _print_table(report["codecs"])
    print("The error is squared, relative to the values, and that of one call without a residual.")
    if any(row["codec"] == "meanstd16" and row["bits_per_value"] > 17 for row in report["codecs"]):
        print("meanstd16 has short rows here. In a collective it is meanstd16:block=4096.")
    if report["skipped"]:
        print(_describe_skipped(report["skipped"]))


def _print_table(rows: Sequence[Row]) -> None:
    def line(row: Row) -> list[str]:
        error = row["relative_squared_error"]
        return [
            row["codec"],
            f"{row['bits_per_value']:.3f}",
            f"{row['ratio']:.2f} x",
            "unbounded" if error is None else f"{error:.3g}",
            f"{row['encode_gb_per_s']:.2f}",
            f"{row['decode_gb_per_s']:.2f}",
        ]

    headings = ("codec", "bits/value", "smaller by", "error", "encode GB/s", "decode GB/s")
    print_table(headings, map(line, rows), collapse_padding=True)


def _plot(rows: Sequence[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), dpi=150, layout="constrained")
    axes = figure.subplots()
    markers = "osD^vP*X"
    for number, row in enumerate(rows):
        bits, error = row["bits_per_value"], row["relative_squared_error"]
        if error == 0:  # Zero cannot be drawn on a logarithmic axis.
            axes.axvline(bits, linestyle=":", color=f"C{number}", label=f"{row['codec']} (exact)")
        elif error is not None:
            marker = markers[number % len(markers)]
            axes.plot(bits, error, marker, color=f"C{number}", alpha=0.8, label=row["codec"])
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="bits per value", ylabel="relative squared error", yscale="log")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(path)
