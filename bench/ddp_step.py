"""A DDP step of the demo's transformer on two hosts: ``auto`` beside fixed codecs and PyTorch."""

import sys
from functools import partial

from harness import plot_path, verdict
from thinwire._bench import comparison, report, training
from thinwire._bench.timing import Sample
from thinwire._bench.training import ALONE, PEERS, PLAIN

ROUNDS = {"100mbit": 7, "1gbit": 25, "10gbit": 25, "uncapped": 25}
FIXED = ("none", "bf16", "int8", "int4", "eden2")
"""Each keeps the loss within 1%."""
MOST_OVER_ALONE = {"100mbit": 1.35, "1gbit": 1.15}


def measure(link: str) -> report.Section:
    benchmark = partial(training.measure, codecs=[*FIXED, "auto"])
    [section] = comparison.on_this_machine(benchmark, ROUNDS[link], 2, comparison.parse_link(link))
    print(section["title"])
    for row in section["results"]:
        choice = f"  {row['choice']}; forecast {row['forecast_ms']:.0f}" if "choice" in row else ""
        print(f"  {row['name']:18}{row['ms']:7.1f} ± {row['spread_ms']:4.1f} ms{choice}")

    ms = report.times(section)
    turns = {row["name"]: row["turns_ms"] for row in section["results"]}

    def compare(one: str, other: str, **bound: float | None) -> None:
        """Round by round, as the machine's speed drifts."""
        ratios = Sample([a / b for a, b in zip(turns[one], turns[other], strict=True)])
        figure = f"{ratios.median:5.2f} ± {ratios.spread:.2f}"
        print(f"  {f'{one} / {other}':30}{figure}  {verdict(ratios.median, **bound)}", flush=True)

    for peer in PEERS:
        compare("auto", peer, at_most=1.03)
    compare("auto", min(FIXED, key=lambda name: ms[name]), at_most=1.1)
    compare("auto", ALONE)
    compare("eden2", ALONE, at_most=MOST_OVER_ALONE.get(link))
    if link == "100mbit":
        compare(PLAIN, "eden2", at_least=6)
    return section


if __name__ == "__main__":
    report.plot([measure(link) for link in sys.argv[1:] or ROUNDS], plot_path("ddp-step"))
