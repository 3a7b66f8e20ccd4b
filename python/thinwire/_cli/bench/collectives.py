"""``thinwire bench collectives``: each codec beside Gloo and MPI."""

import argparse
from functools import partial

from thinwire._base.units import parse_size
from thinwire._bench.collectives import measure
from thinwire._bench.report import Row, Section
from thinwire._cli.bench import comparison
from thinwire._cli.options import LIST, explained
from thinwire._core import Codec

HELP = "time the collectives with each codec, beside Gloo and MPI (the default)"
DESCRIPTION = """Times collectives on float32 values with each codec, and with Gloo and MPI where
they are installed, and recommends a codec."""

COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast")
CODECS = ("none", "fp16", "int8", "int4", "eden4", "eden2")
_CLOSE_ENOUGH = 1.1
_BUDGET_FOR_WEIGHTS = 1e-3
"""What is not reduced is seldom a gradient, and its errors do not average out."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--size", type=explained(parse_size), help="of the tensor (default: 16MiB)", **LIST)
    add("--collective", choices=COLLECTIVES, metavar="NAME", help=_COLLECTIVE_HELP, **LIST)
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
    """The best that can be had without Thinwire, or else without a codec."""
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
    """The smallest error among those that keep to a budget and are close to the best."""
    reduces = section["what"] in ("all_reduce", "reduce_scatter")
    budget = Codec("auto").error_budget if reduces else _BUDGET_FOR_WEIGHTS
    allowed = [row for row in section["results"] if row["error"] <= budget]
    if not allowed:
        return f"none of these, as each errs by more than {budget:g}"
    quickest = min(row["ms"] for row in allowed)
    close = [row for row in allowed if row["ms"] <= _CLOSE_ENOUGH * quickest]
    # Exact sums differ in their rounding, which is no error.
    best = min(close, key=lambda row: (max(row["error"], 1e-12), row["ms"]))
    if best["peer"]:
        return f"{best['name']}: no codec is clearly faster here"
    if best["name"] == "none":
        return "codec none: compression does not pay here"
    baseline = _baseline(section)
    gain = (
        f"{baseline['ms'] / best['ms']:.1f} x as fast as {baseline['name']}, " if baseline else ""
    )
    return f"codec {best['name']}: {gain}with an error of {best['error']:.2g}"
