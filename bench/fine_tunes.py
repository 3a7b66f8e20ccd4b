"""Fine-tunes pretrained models under Hugging Face's Trainer, at a link ratio of 10.

The link ratio is plain DDP's step over the step with no communication. ``loss`` compares the
held-out loss under ``compress(trainer)`` with plain DDP's and with that of PyTorch's hooks.
``speed`` times distilgpt2, and reads the bytes before the first step and the peak memory.
"""

import argparse
import os
import statistics

from harness import verdict
from thinwire._base.units import describe_rate
from thinwire._bench.runner import run
from thinwire._launch.hosts import Hosts
from trainer_trials import (
    ALONE,
    AUTO,
    FP16,
    LOOSE,
    PLAIN,
    POWER_SGD,
    WARM_UP_STEPS,
    Result,
    Trial,
    run_trials,
)
from workloads import WORKLOADS

LINK_RATIO = 10
CASES = ("distilgpt2", "gpt2-lora", "classifier", "resnet18", "resnet18:4")


def on_hosts(name: str, ranks: int, rate: int | None, trials: list[Trial]) -> list[Result]:
    return run(run_trials, name, trials, hosts=Hosts(ranks, rate), backend="gloo", cores="pin")


def rate_for_link_ratio(alone: Result, ranks: int) -> int:
    """The cap for ``LINK_RATIO``. TCP's headers add 4%, and backward hides a fifth of a step."""
    bits = 8 * 1.04 * alone.gradient_bytes * 2 * (ranks - 1) / ranks
    return round(bits / (alone.step * (LINK_RATIO - 0.8)))


def compare_losses(case: str, seeds: int) -> None:
    """The baselines' losses do not depend on the link, so they are taken uncapped."""
    name, _, count = case.partition(":")
    ranks, baselines = int(count or 2), (PLAIN, FP16, POWER_SGD)
    trials = [Trial(variant, seed) for variant in baselines for seed in range(seeds)]
    *results, alone = on_hosts(name, ranks, None, [*trials, Trial(ALONE, steps=10)])
    rate = rate_for_link_ratio(alone, ranks)
    *ours, timed = on_hosts(
        name, ranks, rate, [*(Trial(AUTO, seed) for seed in range(seeds)), Trial(PLAIN, steps=3)]
    )
    rows = {variant: results[i * seeds :][:seeds] for i, variant in enumerate(baselines)}
    plain = [result.loss for result in rows[PLAIN]]
    spread = 100 * (max(plain) - min(plain)) / statistics.mean(plain)
    print(f"{name}, {ranks} ranks, {describe_rate(rate)}: link ratio {timed.step / alone.step:.1f}")
    print(f"  {PLAIN:14}{''.join(f'{loss:8.4f}' for loss in plain)}  spread {spread:.2f}%")
    for variant, row in [(FP16, rows[FP16]), (POWER_SGD, rows[POWER_SGD]), (AUTO, ours)]:
        gaps = [100 * (result.loss / loss - 1) for result, loss in zip(row, plain, strict=True)]
        saving = rows[PLAIN][0].step_bytes / statistics.mean(result.step_bytes for result in row)
        mean = statistics.mean(gaps)
        score = verdict(mean, at_most=max(0.5, round(spread, 2))) if variant == AUTO else ""
        print(
            f"  {variant:14}{''.join(f'{gap:+7.2f}%' for gap in gaps)}  mean {mean:+.2f}%  "
            f"{saving:.1f} x fewer bytes  {score}"
        )
    slowdown = statistics.mean(result.step for result in ours) / alone.step
    start = ours[0].start_bytes / ours[0].model_bytes
    print(
        f"  auto: step {slowdown:.2f} x {ALONE}, start {start:.3%} of the model; {ours[0].choice}"
    )


def compare_speeds(name: str = "distilgpt2") -> None:
    """Each ratio's runs alternate in one job, as the machine's speed drifts."""
    short, peaks = WARM_UP_STEPS + 10, {}
    uncapped = [Trial(variant, steps=short) for variant in (PLAIN, AUTO, AUTO, PLAIN, ALONE)]
    plain, auto, auto_again, plain_again, alone = on_hosts(name, 2, None, uncapped)
    ratio = (auto.step + auto_again.step) / (plain.step + plain_again.step)
    print(
        f"{name}, uncapped: {PLAIN} {plain.step:.2f} s and {plain_again.step:.2f} s; {auto.choice}"
    )
    print(f"  auto / {PLAIN} {ratio:.2f}  {verdict(ratio, at_most=1.03)}", flush=True)
    peaks[PLAIN] = plain.peak_mebibytes  # A process's peak counts only for its first trial.

    rate, idle = rate_for_link_ratio(alone, 2), Trial(ALONE, steps=short)
    timed = [Trial(PLAIN, steps=4), Trial(FP16, steps=4), Trial(POWER_SGD, steps=6)]
    trials = [Trial(AUTO), idle, Trial(LOOSE), idle, *timed]
    results = on_hosts(name, 2, rate, trials)
    alone_step = statistics.mean(
        it.step for t, it in zip(trials, results, strict=True) if t == idle
    )
    print(f"{name}, {describe_rate(rate)}: {ALONE} {alone_step:.2f} s")
    for trial, result in zip(trials, results, strict=True):
        if trial != idle:
            ratio = result.step / alone_step
            loss = f"loss {result.loss:.4f}  " * bool(result.loss)
            score = verdict(ratio, at_most=1.1) if trial.variant == AUTO else ""
            print(f"  {trial.variant:16}{ratio:6.2f} x  {loss}{result.choice}  {score}")
    start, memory = results[0].start_bytes, results[0].peak_mebibytes / peaks[PLAIN] - 1
    share = 100 * start / results[0].model_bytes
    print(f"  before the first step {start} bytes, {share:.4f}%  {verdict(share, at_most=1)}")
    print(f"  peak memory {memory:+.1%} of {peaks[PLAIN]:.0f} MiB  {verdict(memory, at_most=0.05)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"speed, or for the loss any of {CASES}")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for workload in WORKLOADS.values():  # Emulated hosts cannot reach the hub.
        workload.model(), workload.data()
    os.environ["HF_HUB_OFFLINE"] = "1"
    for part in arguments.parts or ("speed", *CASES):
        compare_speeds() if part == "speed" else compare_losses(part, arguments.seeds)
