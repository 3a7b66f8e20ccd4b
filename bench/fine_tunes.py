"""Fine-tunes pretrained models under Hugging Face's Trainer, at a link ratio of 10.

The link ratio is plain DDP's step over the step with no communication. ``loss`` compares the
held-out loss under ``compress(trainer)`` with plain DDP's and with that of PyTorch's hooks.
``speed`` times distilgpt2, and reads the bytes before the first step and the peak memory.
"""

import argparse
import contextlib
import io
import os
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.utils import DistributedDataParallelKwargs
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import thinwire as tw
import thinwire.torch
from ddp_low_rank import ONE_BUCKET, add_power_sgd_hook
from harness import peak_mebibytes, verdict
from thinwire._base.units import describe_rate
from thinwire._bench.runner import run
from thinwire._launch.hosts import Hosts, interface_bytes_sent
from workloads import WORKLOADS

LINK_RATIO = 10
ALONE, PLAIN, FP16, POWER_SGD = "no communication", "plain DDP", "fp16 hook", "PowerSGD hook"
AUTO, LOOSE = "auto", "auto:error=0.15"
CASES = ("distilgpt2", "gpt2-lora", "classifier", "resnet18", "resnet18:4")
WARM_UP_STEPS = 2
"""The first steps allocate memory and rebuild DDP's buckets. PowerSGD sends them uncompressed."""


@dataclass(frozen=True)
class Trial:
    """One training run. Without ``steps`` it is the workload's whole run, and is evaluated."""

    variant: str
    seed: int = 0
    steps: int | None = None


@dataclass
class Result:
    """What rank 0 measured in a trial."""

    seconds: list[float] = field(default_factory=list)
    loss: float = 0
    start_bytes: int = 0
    step_bytes: float = 0
    model_bytes: int = 0
    gradient_bytes: int = 0
    peak_mebibytes: float = 0
    choice: str = ""

    @property
    def step(self) -> float:
        return statistics.mean(self.seconds[WARM_UP_STEPS:])


class WithoutInitSync(DistributedDataParallelKwargs):  # type: ignore[misc]
    def to_kwargs(self) -> dict[str, Any]:
        return {**super().to_kwargs(), "init_sync": False}


class Recorder(transformers.TrainerCallback):
    """Sets up a baseline, and records each step's time and the bytes on the network interface."""

    def __init__(self, trainer: transformers.Trainer, variant: str, power_sgd_rank: int) -> None:
        self._trainer, self._variant, self._power_sgd_rank = trainer, variant, power_sgd_rank
        self.result, self._sent, self._time = Result(), interface_bytes_sent(), 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        ddp: Any = self._trainer.model_wrapped
        if self._variant == ALONE:
            ddp.require_backward_grad_sync = False
        elif self._variant == FP16:
            ddp.register_comm_hook(None, fp16_compress_hook)
        elif self._variant == POWER_SGD:
            add_power_sgd_hook(ddp, self._power_sgd_rank)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if not self._time:
            self.result.start_bytes = interface_bytes_sent() - self._sent
            self._sent, self._time = interface_bytes_sent(), time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        before, self._time = self._time, time.perf_counter()
        self.result.seconds.append(self._time - before)
        self.result.step_bytes = (interface_bytes_sent() - self._sent) / len(self.result.seconds)


def train(group: tw.Group, name: str, trial: Trial) -> Result:
    workload = WORKLOADS[name]
    training, held_out = workload.data()
    # New heads and adapters start at random, as they do in a script that sets no seed.
    torch.manual_seed(trial.seed + 1000 * group.rank)
    model = workload.model()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            bf16=True,
            max_steps=trial.steps or workload.steps,
            per_device_train_batch_size=workload.batch,
            learning_rate=workload.rate,
            seed=trial.seed,
            save_strategy="no",
            disable_tqdm=True,
            prediction_loss_only=True,
            ddp_bucket_cap_mb=ONE_BUCKET if trial.variant == POWER_SGD else None,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=training)  # type: ignore[arg-type]
        handle = None
        if trial.variant in (AUTO, LOOSE):
            handle = thinwire.torch.compress(trainer, trial.variant)
        elif trial.steps:  # A run that is only timed need not wait for DDP's first broadcast.
            trainer.accelerator.ddp_handler = WithoutInitSync(
                **vars(trainer.accelerator.ddp_handler)
            )
        group.barrier()
        trainer.add_callback(recorder := Recorder(trainer, trial.variant, workload.power_sgd_rank))
        trainer.train()
        result = recorder.result
        result.peak_mebibytes = float(group.all_reduce(np.array(peak_mebibytes()), "max"))
        if trial.steps is None:
            result.loss = trainer.evaluate(held_out)["eval_loss"]  # type: ignore[arg-type]
    result.model_bytes = sum(p.nbytes for p in model.parameters())
    result.gradient_bytes = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    if handle and (decision := handle.decision):
        result.choice = f"{decision.summary}; budget {decision.error_budget:.3f}"
    return result


def run_trials(group: tw.Group, name: str, trials: list[Trial]) -> list[Result]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return [train(group, name, trial) for trial in trials]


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
