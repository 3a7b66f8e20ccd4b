"""One training run of a workload under Hugging Face's Trainer, with or without Thinwire."""

import contextlib
import copy
import io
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
from ddp_low_rank import add_power_sgd_hook
from harness import peak_mebibytes
from thinwire._launch.hosts import interface_bytes_sent
from workloads import WORKLOADS, Examples

ALONE, PLAIN, FP16, POWER_SGD = "no communication", "plain DDP", "fp16 hook", "PowerSGD hook"
AUTO, LOOSE, LOCAL = "auto", "auto:error=0.15", "local steps"
OPTIONS: dict[str, dict[str, Any]] = {
    AUTO: {"local_steps": 1},
    LOOSE: {"codec": LOOSE, "local_steps": 1},
    LOCAL: {},
}
"""The arguments of ``compress``."""
POWER_SGD_OPTIONS: dict[str, Any] = {"ddp_bucket_cap_mb": 1000, "ddp_find_unused_parameters": False}
"""With any other collective in backward, the hook's all-reduces get out of order on Gloo."""
CURVE_EXAMPLES = 24
WARM_UP_STEPS = 2
"""The first steps allocate memory and rebuild DDP's buckets. PowerSGD sends them uncompressed."""


@dataclass(frozen=True)
class Trial:
    """One training run. Without ``steps`` it is the workload's whole run, and is evaluated."""

    variant: str
    seed: int = 0
    steps: int | None = None
    snapshot_every: int = 0
    """If set, the run has a loss curve with a point for every so many steps."""
    time_limit: float | None = None
    """The seconds after which a run with a curve stops."""


@dataclass
class Result:
    """What rank 0 measured in a trial."""

    seconds: list[float] = field(default_factory=list)
    ending: float = 0
    """The seconds after the last step, in which local steps send what is left."""
    loss: float = 0
    start_bytes: int = 0
    sent: list[int] = field(default_factory=list)
    model_bytes: int = 0
    gradient_bytes: int = 0
    peak_mebibytes: float = 0
    choice: str = ""
    curve: list[tuple[float, float]] = field(default_factory=list)
    """Pairs of training time in seconds and held-out loss."""

    @property
    def step(self) -> float:
        return statistics.mean(self.seconds[WARM_UP_STEPS:])

    @property
    def step_bytes(self) -> float:
        return statistics.mean(self.sent[WARM_UP_STEPS:])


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
            add_power_sgd_hook(ddp, self._power_sgd_rank, self._trainer.args.seed)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if not self._time:
            self.result.start_bytes = interface_bytes_sent() - self._sent
            self._sent, self._time = interface_bytes_sent(), time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        before, self._time = self._time, time.perf_counter()
        self.result.seconds.append(self._time - before)
        sent_before, self._sent = self._sent, interface_bytes_sent()
        self.result.sent.append(self._sent - sent_before)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.result.ending = time.perf_counter() - self._time


class Snapshots(transformers.TrainerCallback):
    """Copies the weights during a run, to evaluate them afterwards.

    An evaluation in the middle of the run would give an exchange in the background free time.
    """

    def __init__(
        self, group: tw.Group, model: torch.nn.Module, trial: Trial, result: Result
    ) -> None:
        self._group, self._model, self._trial, self._result = group, model, trial, result
        self._saved: list[tuple[float, dict[str, torch.Tensor]]] = []
        self._save()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (limit := self._trial.time_limit) is not None:
            is_late = np.array(sum(self._result.seconds) > limit)
            control.should_training_stop |= bool(self._group.broadcast(is_late))
        if state.global_step % self._trial.snapshot_every == 0 and not control.should_training_stop:
            self._save()

    @torch.no_grad()
    def curve(self, examples: Examples) -> list[tuple[float, float]]:
        """Returns the losses of the copies and of the final weights. Ranks share the examples."""
        self._save()
        batch = torch.utils.data.default_collate(examples[self._group.rank :: self._group.size])
        losses = np.zeros(len(self._saved))
        for number, (_, weights) in enumerate(self._saved):
            self._model.load_state_dict(weights)
            losses[number] = self._model.eval()(**batch).loss
        self._group.all_reduce(losses, "mean")
        return [(seconds, loss) for (seconds, _), loss in zip(self._saved, losses, strict=True)]

    def _save(self) -> None:
        seconds = sum(self._result.seconds) + self._result.ending
        self._saved.append((seconds, copy.deepcopy(self._model.state_dict())))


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
            bf16=torch.backends.cpu.get_cpu_capability() == "AVX512",  # Otherwise it is emulated.
            max_steps=trial.steps or workload.steps,
            per_device_train_batch_size=workload.batch,
            learning_rate=workload.rate,
            seed=trial.seed,
            save_strategy="no",
            disable_tqdm=True,
            prediction_loss_only=True,
            **POWER_SGD_OPTIONS if trial.variant == POWER_SGD else {},
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=training)
        handle = None
        if trial.variant in OPTIONS:
            handle = thinwire.torch.compress(trainer, **OPTIONS[trial.variant])
        elif trial.steps or trial.snapshot_every:  # A timed run skips DDP's first broadcast.
            trainer.accelerator.ddp_handler = WithoutInitSync(
                **vars(trainer.accelerator.ddp_handler)
            )
        group.barrier()
        trainer.add_callback(recorder := Recorder(trainer, trial.variant, workload.power_sgd_rank))
        result = recorder.result
        if trial.snapshot_every:
            trainer.add_callback(snapshots := Snapshots(group, model, trial, result))
        trainer.train()
        result.peak_mebibytes = float(group.all_reduce(np.array(peak_mebibytes()), "max"))
        if trial.snapshot_every:
            result.curve = snapshots.curve(held_out[:CURVE_EXAMPLES])
        elif trial.steps is None:
            result.loss = trainer.evaluate(held_out)["eval_loss"]  # type: ignore[arg-type]
    result.model_bytes = sum(p.nbytes for p in model.parameters())
    result.gradient_bytes = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    if handle and (decision := handle.decision):
        local_steps = f"{decision.local_steps} local steps" * (decision.local_steps > 1)
        result.choice = (
            f"{decision.summary}; {local_steps or f'budget {decision.error_budget:.3f}'}"
        )
    return result


def run_trials(group: tw.Group, name: str, trials: list[Trial]) -> list[Result]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return [train(group, name, trial) for trial in trials]
