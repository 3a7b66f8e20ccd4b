"""Measures the time to come within 1% of plain DDP's 300-step loss, on 2 hosts at 100 Mbit/s.

The variants train interleaved: the one that has used the least time runs next, so all see the same
machine load. Validation is not timed, but the measurements that ``auto`` makes are.
"""

import argparse
import math
import time
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import convnet
import thinwire as tw
from ddp_low_rank import ONE_BUCKET, add_power_sgd_hook
from harness import plot_path, verdict
from thinwire._bench.runner import capped_hosts, run
from thinwire.demo import _training as training

STEPS, STEPS_PER_INTERVAL = 300, 20
POWER_SGD_RANKS = (1, 4, 8, 16, 32)
PLOTTED_SEED, PLOTTED_SPAN = 0, 1.5
"""The plotted seed runs this many times as long as ``auto`` needs to reach the goal.

The other seeds stop as soon as ``auto`` reaches it.
"""
OURS = "Thinwire, auto"

Trainer = training.Trainer | convnet.Trainer
TRAINERS: dict[str, type[Trainer]] = {"transformer": training.Trainer, "convnet": convnet.Trainer}
VALIDATION_SIZES = {"transformer": 128, "convnet": 1024}


@dataclass
class TrainingRun:
    """One variant's trainer, with its cumulative time and loss after each interval."""

    trainer: Trainer
    validation_size: int
    seconds: list[float] = field(default_factory=lambda: [0.0])
    losses: list[float] = field(default_factory=lambda: [math.inf])

    @property
    def steps(self) -> int:
        return (len(self.losses) - 1) * STEPS_PER_INTERVAL

    def train_interval(self) -> None:
        dist.barrier()
        started = time.perf_counter()
        for _ in range(STEPS_PER_INTERVAL):
            self.trainer.step()
        spent = torch.tensor(time.perf_counter() - started)
        dist.all_reduce(spent, dist.ReduceOp.MAX)
        self.seconds.append(self.seconds[-1] + spent.item())
        self.losses.append(self.trainer.validation_loss(self.validation_size))

    def time_to(self, goal: float) -> float:
        """Returns when the loss reached ``goal``, interpolating between validations."""
        for interval, loss in enumerate(self.losses):
            if loss <= goal:
                early = (goal - loss) / (self.losses[interval - 1] - loss)
                return self.seconds[interval] - early * (
                    self.seconds[interval] - self.seconds[interval - 1]
                )
        return math.inf


def plain_loss(name: str, seed: int) -> float:
    trainer = TRAINERS[name](None, seed)
    for _ in range(STEPS):
        trainer.step()
    return trainer.validation_loss(VALIDATION_SIZES[name])


def make_variants(name: str, codec: str, seed: int) -> dict[str, TrainingRun]:
    make = TRAINERS[name]
    trainers = {OURS: make(codec, seed), "fp16 hook": make(None, seed)}
    trainers["fp16 hook"].model.register_comm_hook(None, fp16_compress_hook)
    for rank in POWER_SGD_RANKS:
        hooked = make(None, seed, bucket_cap_mb=ONE_BUCKET)
        add_power_sgd_hook(hooked.model, rank, seed)
        trainers[f"PowerSGD hook, rank {rank}"] = hooked
    if seed == PLOTTED_SEED:
        trainers["plain DDP"] = make(None, seed)
    return {
        label: TrainingRun(trainer, VALIDATION_SIZES[name]) for label, trainer in trainers.items()
    }


def compare_variants(name: str, codec: str, seed: int, plain: float) -> dict[str, Any]:
    variants, goal = make_variants(name, codec, seed), 1.01 * plain
    ours, span = variants[OURS], PLOTTED_SPAN if seed == PLOTTED_SEED else 1
    while running := [
        variant
        for variant in variants.values()
        if min(variant.losses) > goal
        and variant.seconds[-1] < span * ours.time_to(goal)
        and variant.steps < 3 * STEPS
    ]:
        min(running, key=lambda variant: variant.seconds[-1]).train_interval()

    print(f"{name}, seed {seed}: plain DDP reaches {plain:.4f}, so the goal is {goal:.4f}")
    for label, variant in variants.items():
        goal_seconds = variant.time_to(goal)
        print(
            f"  {label:24}{1e3 * variant.seconds[-1] / variant.steps:5.0f} ms a step  "
            + (
                f"there in {goal_seconds:.1f} s"
                if goal_seconds < math.inf
                else f"{min(variant.losses) / goal - 1:.1%} short after {variant.seconds[-1]:.1f} s"
            )
        )
    curves = {
        label: (variant.seconds[1:], variant.losses[1:]) for label, variant in variants.items()
    }
    won = all(ours.time_to(goal) < r.time_to(goal) for r in variants.values() if r is not ours)
    while ours.steps < STEPS:
        ours.train_interval()
    gap = 100 * (ours.losses[STEPS // STEPS_PER_INTERVAL] / plain - 1)
    print(f"  auto comes first: {'met' if won else 'MISSED'}")
    print(f"  its loss after {STEPS} steps is {gap:+.2f}%  {verdict(gap, at_most=1)}")
    print(f"  it sent {getattr(ours.trainer.compression.decision, 'summary', '')}", flush=True)
    return {"goal": goal, "curves": curves}


def plot(results: dict[str, Any]) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    colours = {OURS: "tab:blue", "plain DDP": "black", "fp16 hook": "gray"} | {
        f"PowerSGD hook, rank {rank}": colormaps["Oranges"](0.3 + 0.15 * number)
        for number, rank in enumerate(POWER_SGD_RANKS)
    }
    figure = Figure(figsize=(10, 4), dpi=110, layout="constrained")
    for number, (name, result) in enumerate(results.items(), 1):
        axes = figure.add_subplot(1, len(results), number)
        for label, colour in colours.items():
            axes.plot(
                *result["curves"][label],
                label=label,
                color=colour,
                lw=2.8 if label == OURS else 1.3,
            )
        axes.axhline(result["goal"], color="black", ls=":", lw=1, label="plain DDP's loss + 1%")
        axes.set(xlabel="seconds", ylabel="validation loss", title=f"{name}, 2 hosts at 100 Mbit/s")
        axes.set_xlim(0, PLOTTED_SPAN * result["curves"][OURS][0][-1])
        axes.set_ylim(top=min(axes.get_ylim()[1], 2.5 * result["goal"]))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(plot_path("time-to-loss"))


def plain_losses(_: tw.Group, name: str, seeds: int) -> list[float]:
    return [plain_loss(name, seed) for seed in range(seeds)]


def compare_each_seed(_: tw.Group, name: str, codec: str, plain: list[float]) -> dict[str, Any]:
    return [compare_variants(name, codec, *each) for each in enumerate(plain)][PLOTTED_SEED]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--codec", default="auto")
    parser.add_argument("--seeds", type=int, default=3)
    arguments, results = parser.parse_args(), {}
    for name in arguments.models:
        # The loss does not depend on the link, so this runs on loopback.
        plain = run(plain_losses, name, arguments.seeds, backend="gloo")
        results[name] = run(
            compare_each_seed,
            name,
            arguments.codec,
            plain,
            hosts=capped_hosts("100mbit"),
            backend="gloo",
        )
    plot(results)
