"""The time to come within 1% of plain DDP's loss after 300 steps, on 2 hosts at 100 Mbit/s.

It is a race. Whoever has used the least time takes the next turn, so all see the same machine.
Validation is not timed. Everything that ``auto`` measures is.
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
from thinwire._bench.runner import capped, run
from thinwire.demo import _training as training

STEPS, STEPS_IN_A_TURN = 300, 20
POWER_SGD_RANKS = (1, 4, 8, 16, 32)
PLOTTED_SEED, PLOTTED_SPAN = 0, 1.5
"""That seed's race lasts so many times as long as ``auto`` needs. Others end when it arrives."""
OURS = "Thinwire, auto"

Trainer = training.Trainer | convnet.Trainer
TRAINERS: dict[str, type[Trainer]] = {"transformer": training.Trainer, "convnet": convnet.Trainer}
VALIDATION_SIZES = {"transformer": 128, "convnet": 1024}


@dataclass
class Racer:
    trainer: Trainer
    validation_size: int
    seconds: list[float] = field(default_factory=lambda: [0.0])
    losses: list[float] = field(default_factory=lambda: [math.inf])

    @property
    def steps(self) -> int:
        return (len(self.losses) - 1) * STEPS_IN_A_TURN

    def take_turn(self) -> None:
        dist.barrier()
        started = time.perf_counter()
        for _ in range(STEPS_IN_A_TURN):
            self.trainer.step()
        spent = torch.tensor(time.perf_counter() - started)
        dist.all_reduce(spent, dist.ReduceOp.MAX)
        self.seconds.append(self.seconds[-1] + spent.item())
        self.losses.append(self.trainer.validation_loss(self.validation_size))

    def time_to(self, goal: float) -> float:
        """Between two validations, the loss is taken to fall evenly."""
        for turn, loss in enumerate(self.losses):
            if loss <= goal:
                early = (goal - loss) / (self.losses[turn - 1] - loss)
                return self.seconds[turn] - early * (self.seconds[turn] - self.seconds[turn - 1])
        return math.inf


def plain_loss(name: str, seed: int) -> float:
    trainer = TRAINERS[name](None, seed)
    for _ in range(STEPS):
        trainer.step()
    return trainer.validation_loss(VALIDATION_SIZES[name])


def line_up(name: str, seed: int) -> dict[str, Racer]:
    make = TRAINERS[name]
    trainers = {OURS: make("auto", seed), "fp16 hook": make(None, seed)}
    trainers["fp16 hook"].model.register_comm_hook(None, fp16_compress_hook)
    for rank in POWER_SGD_RANKS:
        hooked = make(None, seed, bucket_cap_mb=ONE_BUCKET)
        add_power_sgd_hook(hooked.model, rank, seed)
        trainers[f"PowerSGD hook, rank {rank}"] = hooked
    if seed == PLOTTED_SEED:
        trainers["plain DDP"] = make(None, seed)
    return {who: Racer(trainer, VALIDATION_SIZES[name]) for who, trainer in trainers.items()}


def race(name: str, seed: int, plain: float) -> dict[str, Any]:
    racers, goal = line_up(name, seed), 1.01 * plain
    ours, span = racers[OURS], PLOTTED_SPAN if seed == PLOTTED_SEED else 1
    while running := [
        racer
        for racer in racers.values()
        if min(racer.losses) > goal
        and racer.seconds[-1] < span * ours.time_to(goal)
        and racer.steps < 3 * STEPS
    ]:
        min(running, key=lambda racer: racer.seconds[-1]).take_turn()

    print(f"{name}, seed {seed}: plain DDP reaches {plain:.4f}, so the goal is {goal:.4f}")
    for who, racer in racers.items():
        arrived = racer.time_to(goal)
        print(
            f"  {who:24}{1e3 * racer.seconds[-1] / racer.steps:5.0f} ms a step  "
            + (
                f"there in {arrived:.1f} s"
                if arrived < math.inf
                else f"{min(racer.losses) / goal - 1:.1%} short after {racer.seconds[-1]:.1f} s"
            )
        )
    curves = {who: (racer.seconds[1:], racer.losses[1:]) for who, racer in racers.items()}
    won = all(ours.time_to(goal) < r.time_to(goal) for r in racers.values() if r is not ours)
    while ours.steps < STEPS:
        ours.take_turn()
    gap = 100 * (ours.losses[STEPS // STEPS_IN_A_TURN] / plain - 1)
    print(f"  auto comes first: {'met' if won else 'MISSED'}")
    print(f"  its loss after {STEPS} steps is {gap:+.2f}%  {verdict(gap, at_most=1)}")
    print(f"  it sent {getattr(ours.trainer.compression.decision, 'summary', '')}", flush=True)
    return {"goal": goal, "curves": curves}


def plot(races: dict[str, Any]) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    colours = {OURS: "tab:blue", "plain DDP": "black", "fp16 hook": "gray"} | {
        f"PowerSGD hook, rank {rank}": colormaps["Oranges"](0.3 + 0.15 * number)
        for number, rank in enumerate(POWER_SGD_RANKS)
    }
    figure = Figure(figsize=(10, 4), dpi=110, layout="constrained")
    for number, (name, one) in enumerate(races.items(), 1):
        axes = figure.add_subplot(1, len(races), number)
        for who, colour in colours.items():
            axes.plot(*one["curves"][who], label=who, color=colour, lw=2.8 if who == OURS else 1.3)
        axes.axhline(one["goal"], color="black", ls=":", lw=1, label="plain DDP's loss + 1%")
        axes.set(xlabel="seconds", ylabel="validation loss", title=f"{name}, 2 hosts at 100 Mbit/s")
        axes.set_xlim(0, PLOTTED_SPAN * one["curves"][OURS][0][-1])
        axes.set_ylim(top=min(axes.get_ylim()[1], 2.5 * one["goal"]))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(plot_path("time-to-loss"))


def plain_losses(_: tw.Group, name: str, seeds: int) -> list[float]:
    return [plain_loss(name, seed) for seed in range(seeds)]


def race_each_seed(_: tw.Group, name: str, plain: list[float]) -> dict[str, Any]:
    return [race(name, *each) for each in enumerate(plain)][PLOTTED_SEED]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments, races = parser.parse_args(), {}
    for name in arguments.models:
        plain = run(plain_losses, name, arguments.seeds, backend="gloo")  # The link has no bearing.
        races[name] = run(race_each_seed, name, plain, hosts=capped("100mbit"), backend="gloo")
    plot(races)
