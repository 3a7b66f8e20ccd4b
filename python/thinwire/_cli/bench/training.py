"""``thinwire bench training``: compares DDP steps with each codec against PyTorch's options."""

import argparse
from functools import partial

from thinwire._bench import report
from thinwire._bench.report import Row, Section
from thinwire._bench.training import (
    BASELINES,
    NO_COMMUNICATION,
    PLAIN_DDP,
    TUNED_DDP_OPTIONS,
    measure,
)
from thinwire._cli.bench import comparison
from thinwire._cli.options import require_torch
from thinwire._core import Codec

HELP = "time a DDP step with each codec, beside plain DDP and its fp16 hook"
DESCRIPTION = """Times a DDP step of a transformer of 3.3M parameters on the CPU, and says whether
compression pays."""

CODECS = ("int8", "eden2", "auto")
_MIN_SPEEDUP = 1.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    comparison.add_options(parser, CODECS)


def main(arguments: argparse.Namespace) -> int:
    require_torch()
    codecs = list(dict.fromkeys(map(str, arguments.codec or CODECS)))
    sections = comparison.run(arguments, partial(measure, codecs=codecs))
    comparison.print_results(sections, arguments, _cells, recommend, _FOOTNOTE)
    return 0


_FOOTNOTE = (
    "A timing sample is 4 steps, and says nothing of the loss. Tuned is with "
    f"{' and '.join(f'{option}={value}' for option, value in TUNED_DDP_OPTIONS.items())}."
)


def _cells(section: Section, row: Row) -> dict[str, str]:
    times = report.times_by_name(section)
    return {
        "over no communication": f"{row['ms'] / times[NO_COMMUNICATION]:.2f}",
        "x plain DDP": f"{times[PLAIN_DDP] / row['ms']:.2f}",
    }


def recommend(section: Section) -> str:
    """Recommends a codec or a baseline.

    ``auto`` is preferred unless another codec is clearly faster, because only ``auto`` adapts to
    changes in the link.
    """
    times, budget = report.times_by_name(section), Codec("auto").error_budget
    candidates = [row for row in section["results"] if not row["peer"] and row["error"] <= budget]
    baseline = next(
        name for name in BASELINES if times[name] <= _MIN_SPEEDUP * min(times[n] for n in BASELINES)
    )
    if not candidates:
        return f"{baseline}, as each of these codecs errs by more than {budget:g}"
    best = min(candidates, key=lambda row: row["ms"] / (_MIN_SPEEDUP**2 if "choice" in row else 1))
    if times[baseline] < _MIN_SPEEDUP * best["ms"]:
        return f"{baseline}: Thinwire is not clearly faster here"
    choice = f" It sent {best['choice']}." if "choice" in best else ""
    gain = times[PLAIN_DDP] / best["ms"]
    return f'compress(model, "{best["name"]}"): {gain:.1f} x as fast as plain DDP.{choice}'
