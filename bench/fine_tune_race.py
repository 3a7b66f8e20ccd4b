"""Races a fine-tune of distilgpt2 under Hugging Face's Trainer, on 2 hosts with a slow link.

The goal is 1% above the held-out loss at which plain DDP ends on an uncapped link. Thinwire is
``compress(trainer)`` with its defaults. The baselines get as much time as Thinwire took.
"""

import argparse
import itertools
import os

from matplotlib.figure import Figure

from fine_tunes import on_hosts
from harness import plot_path
from thinwire._base.units import describe_rate, parse_rate
from trainer_trials import FP16, LOCAL, PLAIN, POWER_SGD, Result, Trial
from workloads import WORKLOADS

WORKLOAD = "distilgpt2"
FREE_LINK, OURS = "plain DDP, uncapped link", "Thinwire"
STYLES = {
    OURS: ("tab:blue", "-"),
    FREE_LINK: ("black", "--"),
    POWER_SGD: ("tab:orange", "-"),
    FP16: ("tab:green", "-"),
    PLAIN: ("tab:red", "-"),
}


def race(rate: int, seed: int) -> tuple[dict[str, Result], float]:
    """Prints each run as it ends. Returns the results by name, and the goal."""

    def run(cap: int | None, variant: str, every: int, limit: float | None = None) -> Result:
        trial = Trial(variant, seed, snapshot_every=every, time_limit=limit)
        return on_hosts(WORKLOAD, 2, cap, [trial])[0]

    results = {FREE_LINK: run(None, PLAIN, 4)}
    (_, first_loss), *_, (_, last_loss) = results[FREE_LINK].curve
    goal = 1.01 * last_loss
    print(f"From a loss of {first_loss:.4f} to the goal of {goal:.4f}")
    report(FREE_LINK, results[FREE_LINK], goal)
    results[OURS] = run(rate, LOCAL, 4)
    report(OURS, results[OURS], goal)
    for variant, every in ((POWER_SGD, 4), (FP16, 2), (PLAIN, 1)):
        results[variant] = run(rate, variant, every, limit=results[OURS].curve[-1][0])
        report(variant, results[variant], goal)
    return results, goal


def time_to(goal: float, curve: list[tuple[float, float]]) -> float | None:
    """Returns when the loss reached ``goal``, interpolating between the curve's points."""
    for (start, before), (end, after) in itertools.pairwise(curve):
        if after <= goal:
            return start + (end - start) * (before - goal) / (before - after)
    return None


def report(name: str, result: Result, goal: float) -> None:
    (seconds, loss), arrival = result.curve[-1], time_to(goal, result.curve)
    outcome = f"at the goal in {arrival:.0f} s" if arrival else f"{loss / goal - 1:.1%} above it"
    print(
        f"  {name:26}{result.step:6.2f} s and {result.step_bytes / 1e6:5.1f} MB a step, "
        f"{result.start_bytes} bytes before; {len(result.seconds)} steps in {seconds:.0f} s "
        f"to a loss of {loss:.4f}; {outcome}  {result.choice}",
        flush=True,
    )


def plot(results: dict[str, Result], goal: float, title: str) -> None:
    figure = Figure(figsize=(8, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for name, (colour, line) in STYLES.items():
        seconds, losses = zip(*results[name].curve, strict=True)
        axes.plot(seconds, losses, line, color=colour, label=name, lw=3 if name == OURS else 1.5)
    axes.axhline(goal, color="gray", ls=":", lw=1, label="1% above plain DDP's final loss")
    axes.set(xlabel="seconds of training", ylabel="held-out loss", title=title)
    axes.set_xlim(0, results[OURS].curve[-1][0])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(plot_path("fine-tune"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", type=parse_rate, default="100mbit")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    WORKLOADS[WORKLOAD].model(), WORKLOADS[WORKLOAD].data()  # Emulated hosts cannot reach the hub.
    os.environ["HF_HUB_OFFLINE"] = "1"
    title = f"Fine-tuning {WORKLOAD} on 2 hosts at {describe_rate(arguments.link)}"
    plot(*race(arguments.link, arguments.seed), title)
