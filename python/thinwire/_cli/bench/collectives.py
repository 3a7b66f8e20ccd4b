"""``thinwire bench collectives``: compares each codec with Gloo and MPI."""

import argparse
import math
from functools import partial

from thinwire._base.units import parse_size
from thinwire._bench.collectives import measure
from thinwire._bench.report import Row, Section
from thinwire._cli.bench import comparison
from thinwire._cli.options import MULTI_VALUE, argument_type
from thinwire._core import Codec

HELP = "time the collectives with each codec, beside Gloo and MPI (the default)"
DESCRIPTION = """Times collectives on float32 values with each codec, and with Gloo and MPI where
they are installed, and recommends a codec."""

COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast")
CODECS = ("none", "fp16", "int8", "int4", "eden4", "eden2")
_TIME_TOLERANCE = 1.1
"""A variant within this factor of the fastest time counts as equally fast."""
_BURST_FACTOR = 2
"""Bytes that go this many times faster than the link's rate have passed in one burst."""
_NON_REDUCING_BUDGET = 1e-3
"""The error budget of collectives that do not reduce.

They seldom carry gradients, and their errors do not average out.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--size",
        type=argument_type(parse_size),
        help="of the tensor (default: 16MiB)",
        **MULTI_VALUE,
    )
    add("--collective", choices=COLLECTIVES, metavar="NAME", help=_COLLECTIVE_HELP, **MULTI_VALUE)
    comparison.add_options(parser, CODECS)


_COLLECTIVE_HELP = f"of {', '.join(COLLECTIVES)} (default: the first three)"


def main(arguments: argparse.Namespace) -> int:
    benchmark = partial(
        measure,
        sizes=list(dict.fromkeys(arguments.size or [16 << 20])),
        codecs=list(dict.fromkeys(map(str, arguments.codec or CODECS))),
        collectives=list(dict.fromkeys(arguments.collective or COLLECTIVES[:3])),
    )
    sections = comparison.run(arguments, benchmark, mpi=True)
    comparison.print_results(sections, arguments, _cells, recommend, _FOOTNOTE)
    return 0


_FOOTNOTE = "The error is squared, relative to the exact result's square, on normal values."


def _baseline(section: Section) -> Row | None:
    """Returns the faster of Gloo and MPI, or Thinwire without a codec if neither ran."""
    rows = section["results"]
    exact = [row for row in rows if row["peer"]] or [row for row in rows if row["name"] == "none"]
    return min(exact, key=lambda row: row["ms"], default=None)


def _cells(section: Section, row: Row) -> dict[str, str]:
    cells = {}
    if baseline := _baseline(section):
        cells[f"x {baseline['name']}"] = f"{baseline['ms'] / row['ms']:.2f}"
    cells["MB sent"] = f"{row['bytes_sent'] / 1e6:.3g}" if "bytes_sent" in row else ""
    if section["what"] == "all_reduce":
        cells["ms to code"] = f"{row['coding_ms']:.3g}" if "coding_ms" in row else ""
    return cells | {"error": f"{row['error']:.1e}" if row["error"] else "0"}


def recommend(section: Section) -> str:
    """Recommends the least lossy variant that is within the error budget and nearly the fastest."""
    reduces = section["what"] in ("all_reduce", "reduce_scatter")
    budget = Codec("auto").error_budget if reduces else _NON_REDUCING_BUDGET
    allowed = [row for row in section["results"] if row["error"] <= budget]
    if not allowed:
        return f"none of these, as each errs by more than {budget:g}"
    fastest = min(row["ms"] for row in allowed)
    close = [row for row in allowed if row["ms"] <= _TIME_TOLERANCE * fastest]
    # Exact sums differ only in rounding, so errors below 1e-12 count as equal.
    best = min(close, key=lambda row: (max(row["error"], 1e-12), row["ms"]))
    if best["peer"] or best["name"] == "none":
        name = best["name"] if best["peer"] else "codec none"
        if any(_TIME_TOLERANCE * row["ms"] < fastest for row in section["results"]):
            return f"{name}: the faster codecs err by more than {budget:g}"
        return f"{name}: compression does not pay here"
    baseline = _baseline(section)
    gain = (
        f"{baseline['ms'] / best['ms']:.1f} x as fast as {baseline['name']}, " if baseline else ""
    )
    advice = f"codec {best['name']}: {gain}with an error of {best['error']:.2g}"
    if _fits_in_burst(section, best):
        advice += ". So few bytes pass the link in one burst: confirm this with a larger --size"
    return advice


def _fits_in_burst(section: Section, row: Row) -> bool:
    """Whether the bytes went much faster than the link carries steady traffic."""
    rate = section.get("bytes_per_second", math.inf)
    return bool(row.get("bytes_sent", 0) / rate > _BURST_FACTOR * row["ms"] / 1e3)
