"""Fine-tunes pretrained models under Hugging Face's Trainer, at a link ratio of 10.

The link ratio is plain DDP's step over the step with no communication. ``loss`` compares the
held-out loss under ``compress(trainer)`` with plain DDP's and with that of PyTorch's hooks.
``speed`` times distilgpt2, and reads the bytes before the first step and the peak memory. ``local``
fine-tunes it at a link ratio of 400, where ``compress`` takes local steps.
"""

import argparse
import os
import statistics

import transformers

from harness import verdict
from thinwire._base.units import describe_rate
from thinwire._bench.runner import run
from thinwire._launch.hosts import Hosts
from trainer_trials import (
    ALONE,
    AUTO,
    FP16,
    LOCAL,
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
_SHORT = WARM_UP_STEPS + 10
CASES = ("distilgpt2", "gpt2-lora", "classifier", "resnet18", "resnet18:4")


def on_hosts(name: str, ranks: int, rate: int | None, trials: list[Trial]) -> list[Result]:
    return run(run_trials, name, trials, hosts=Hosts(ranks, rate), backend="gloo", cores="pin")


def rate_for_link_ratio(alone: Result, ranks: int, ratio: int = LINK_RATIO) -> int:
    """The cap for ``ratio``. TCP's headers add 4%, and backward hides a fifth of a step."""
    bits = 8 * 1.04 * alone.gradient_bytes * 2 * (ranks - 1) / ranks
    return round(bits / (alone.step * (ratio - 0.8)))


def compare_losses(case: str, seeds: int) -> None:
    """The baselines' losses do not depend on the link, so they are taken uncapped."""
    name, _, count = case.partition(":")
    ranks, baselines = int(count or 2), (PLAIN, FP16, POWER_SGD)
    trials = [Trial(variant, seed) for variant in baselines for seed in range(seeds)]
    *results, alone = on_hosts(name, ranks, None, [*trials, Trial(ALONE, steps=10)])
    rate = rate_for_link_ratio(alone, ranks)
    *ours, timed = on_hosts(
        name, ranks, rate, [*(Trial(AUTO, seed) for seed in range(seeds)), Trial(PLAIN, steps=4)]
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


def compare_uncapped(name: str) -> tuple[Result, Result]:
    """Returns a run of plain DDP, which was the first in its process, and one with no exchange."""
    variants = PLAIN, AUTO, AUTO, PLAIN, ALONE, FP16, POWER_SGD  # The machine's speed drifts.
    trials = [
        Trial(variant, steps=_SHORT if variant in (PLAIN, AUTO, ALONE) else 6)
        for variant in variants
    ]
    results = on_hosts(name, 2, None, trials)
    steps = mean_steps(trials, results)
    print(f"{name}, uncapped: {PLAIN} {steps[PLAIN]:.2f} s")
    for variant in (AUTO, FP16, POWER_SGD, ALONE):
        ratio = steps[variant] / steps[PLAIN]
        score = f"{results[1].choice}  {verdict(ratio, at_most=1.03)}" * (variant == AUTO)
        print(f"  {variant:18}{ratio:5.2f} x  {score}", flush=True)
    return results[0], results[variants.index(ALONE)]


def mean_steps(trials: list[Trial], results: list[Result]) -> dict[str, float]:
    pairs = list(zip(trials, results, strict=True))
    return {
        variant: statistics.mean(it.step for trial, it in pairs if trial.variant == variant)
        for variant in {trial.variant for trial in trials}
    }


def compare_speeds(name: str = "distilgpt2") -> None:
    plain, alone = compare_uncapped(name)
    rate, idle = rate_for_link_ratio(alone, 2), Trial(ALONE, steps=_SHORT)
    trials = [Trial(AUTO), idle, Trial(LOOSE), idle, Trial(PLAIN, steps=4)]
    results = on_hosts(name, 2, rate, trials)
    alone_step = mean_steps(trials, results)[ALONE]
    rows = {trial.variant: it for trial, it in zip(trials, results, strict=True) if trial != idle}
    # A process's peak memory counts only for its first trial.
    for hook in (FP16, POWER_SGD):
        [rows[hook]] = on_hosts(name, 2, rate, [Trial(hook, steps=5)])

    print(f"{name}, {describe_rate(rate)}: {ALONE} {alone_step:.2f} s")
    for variant, result in rows.items():
        ratio = result.step / alone_step
        score = verdict(ratio, at_most=1.1) if variant == AUTO else ""
        print(f"  {variant:18}{ratio:5.2f} x  {result.choice}  {score}")
        if result.loss:
            whole, late = (statistics.mean(result.seconds[i:]) / alone_step for i in (0, -_SHORT))
            print(
                f"    all steps {whole:.2f}, the last {_SHORT} {late:.2f}; loss {result.loss:.4f}"
            )
    start = rows[AUTO].start_bytes
    share = 100 * start / rows[AUTO].model_bytes
    print(f"  before the first step {start} bytes, {share:.4f}%  {verdict(share, at_most=1)}")
    print(f"  peak memory of {PLAIN} {plain.peak_mebibytes:.0f} MiB")
    for variant in (AUTO, FP16, POWER_SGD):
        extra = 100 * (rows[variant].peak_mebibytes / plain.peak_mebibytes - 1)
        print(f"  {variant:18}{extra:+5.1f}%  {verdict(extra, at_most=5) * (variant == AUTO)}")


def compare_local_steps(seeds: int, name: str = "distilgpt2-long") -> None:
    idle = Trial(ALONE, steps=_SHORT)
    *plain, alone = on_hosts(name, 2, None, [*(Trial(PLAIN, it) for it in range(seeds)), idle])
    rate, gaps, slowdowns = rate_for_link_ratio(alone, 2, 400), [], []
    print(f"{name}, {describe_rate(rate)}: {ALONE} {alone.step:.2f} s", flush=True)
    for seed, baseline in enumerate(plain):
        before, ours, after = on_hosts(name, 2, rate, [idle, Trial(LOCAL, seed), idle])
        step = (before.step + after.step) / 2
        gaps.append(100 * (ours.loss / baseline.loss - 1))
        slowdowns.append(ours.step / step)
        print(
            f"  seed {seed}: loss {baseline.loss:.4f} {gaps[-1]:+.2f}%, step {slowdowns[-1]:.3f} "
            f"x, and {ours.ending / step:.1f} steps' time to end; "
            f"{ours.gradient_bytes / ours.step_bytes:.0f} x fewer bytes; {ours.choice}",
            flush=True,
        )
    gap, slowdown = statistics.mean(gaps), statistics.mean(slowdowns)
    print(f"  loss {gap:+.2f}%  {verdict(gap, at_most=1)}")
    print(f"  step {slowdown:.3f} x  {verdict(slowdown, at_most=1.15)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"speed, local, or for the loss any of {CASES}")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    parts = arguments.parts or ("speed", "local", *CASES)
    for name in {part.partition(":")[0] for part in parts}:  # Emulated hosts cannot reach the hub.
        workload = WORKLOADS.get(name, WORKLOADS["distilgpt2"])
        workload.model(), workload.data()
    os.environ["HF_HUB_OFFLINE"] = "1"
    for part in parts:
        if part == "speed":
            compare_speeds()
        elif part == "local":
            compare_local_steps(arguments.seeds)
        else:
            compare_losses(part, arguments.seeds)
