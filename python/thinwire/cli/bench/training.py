"""``thinwire bench training``: a DDP step with each codec, beside PyTorch's own ways."""

import argparse
import importlib.util
from collections.abc import Callable

from thinwire._core import Codec
from thinwire.cli.bench import job, report
from thinwire.cli.bench.report import Row, Section
from thinwire.cli.options import explained

ALONE, PLAIN, FP16_HOOK = "no communication", "plain DDP", "fp16 hook"
CODECS = ("int8", "eden2", "auto")
_WORTH_IT = 1.05


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "training",
        help="time a DDP step with each codec, beside plain DDP and its fp16 hook",
        description="Times a DDP step of a transformer of 3.3M parameters on the CPU, and says "
        "whether compression pays.",
    )
    parser.add_argument(
        "--codec", type=explained(Codec), nargs="+", help=f"default: {' '.join(CODECS)}"
    )
    job.add_options(parser, rounds=5)
    parser.set_defaults(main=main, parser=parser)


def main(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        arguments.parser.error("this needs torch: pip install torch")
    codecs = list(dict.fromkeys(map(str, arguments.codec or CODECS)))
    sections = job.run(arguments, {"benchmark": "training", "codecs": codecs})
    for section in sections:
        section["title"] = report.title("DDP step", section)
        section["recommendation"] = recommend(section)
    report.show(sections, arguments, _cells, "A turn is 4 steps, and says nothing of the loss.")
    return 0


def _cells(section: Section, row: Row) -> dict[str, str]:
    times = report.times(section)
    return {
        "over no communication": f"{row['ms'] / times[ALONE]:.2f}",
        "x plain DDP": f"{times[PLAIN] / row['ms']:.2f}",
    }


def recommend(section: Section) -> str:
    """``auto`` unless another is clearly quicker, as only it follows the link."""
    times = report.times(section)
    ours = [row for row in section["results"] if not row["peer"]]
    best = min(ours, key=lambda row: row["ms"] / (_WORTH_IT**2 if "choice" in row else 1))
    peer = min((PLAIN, FP16_HOOK), key=lambda name: times[name])
    if times[peer] < _WORTH_IT * best["ms"]:
        return f"{peer}: Thinwire is not clearly faster here"
    choice = f" It sent {best['choice']}." if "choice" in best else ""
    gain = times[PLAIN] / best["ms"]
    return f'compress(model, "{best["name"]}"): {gain:.1f} x as fast as plain DDP.{choice}'
