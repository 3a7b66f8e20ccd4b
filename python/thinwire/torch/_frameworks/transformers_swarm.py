"""``compress(trainer, group=swarm)`` for Hugging Face's ``Trainer``."""

import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from thinwire.torch import _report
from thinwire.torch._elastic.handle import SwarmCompression
from thinwire.torch._frameworks import checkpoints, common
from thinwire.torch._frameworks.transformers_trainer import CompressingCallback, check_trainer

_FILE = "thinwire.swarm.pt"
_MIN_TRAINED_SHARE = 0.1
_STEPS_IN_AVERAGES = "_globalstep_last_logged", "_initial_global_step"
"""The Trainer divides its sums of losses by the steps since these."""


def attach(trainer: Trainer, handle: SwarmCompression) -> None:
    check_trainer(trainer)
    trainer.callback_handler.callbacks.insert(0, SwarmCallback(trainer, handle))


class SwarmCallback(CompressingCallback):
    """Joins the run when training begins, and keeps ``global_step`` at the run's progress."""

    def __init__(self, trainer: Trainer, handle: SwarmCompression) -> None:
        self._trainer, self._handle = trainer, handle
        self._acted_at: dict[str, int] = {}
        common.wrap_method(trainer, "train", self._train)
        common.wrap_method(trainer, "log", self._log)
        common.wrap_method(trainer, "get_train_dataloader", self._prepare_loader)
        common.wrap_method(trainer, "save_model", self._save)
        common.wrap_method(trainer, "_maybe_log_save_evaluate", self._after_step)
        common.wrap_method(trainer, "_load_optimizer_and_scheduler", self._load)

    def _train(
        self,
        train: Callable[..., Any],
        resume_from_checkpoint: Any = None,
        *rest: Any,
        **options: Any,
    ) -> Any:
        """The same script must serve for a host's first start and for its later ones."""
        if resume_from_checkpoint is None or resume_from_checkpoint is True:
            resume_from_checkpoint = self._find_checkpoint(any_run=bool(resume_from_checkpoint))
        args = self._trainer.args
        skips_data, args.ignore_data_skip = args.ignore_data_skip, True  # The run knows the place.
        try:
            return train(resume_from_checkpoint, *rest, **options)
        finally:
            args.ignore_data_skip = skips_data
            self._handle.close()

    def _find_checkpoint(self, *, any_run: bool) -> str | None:
        """The Trainer's state is written last, so a checkpoint that has it is complete."""
        states = Path(str(self._trainer.args.output_dir)).glob(f"checkpoint-*/{TRAINER_STATE_NAME}")
        for path in sorted(states, key=lambda path: -path.stat().st_mtime):
            marker = path.with_name(f"{_FILE}.run")
            is_of_run = marker.exists() and marker.read_text("utf-8") == self._handle.group.run_name
            if path.stat().st_size and (any_run or is_of_run):
                if self._trainer.args.process_index == 0:
                    _report.log.info(
                        "resuming from %s. To start afresh, give the Swarm another run name.",
                        path.parent,
                    )
                return str(path.parent)
        return None

    def _prepare_loader(self, make_loader: Callable[[], Any]) -> Any:
        accumulated = self._trainer.args.gradient_accumulation_steps
        return self._handle.prepare(make_loader(), batches_per_step=accumulated)

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        trainer = self._trainer
        self._handle._use(trainer.model_wrapped, trainer.optimizer, trainer.accelerator.scaler)
        self._handle._join(state.global_step)
        self._skip_to(min(self._run_step(), state.max_steps - 1))

    def on_step_end(self, args: Any, state: Any, control: Any, *_: Any, **__: Any) -> None:
        before = state.global_step
        self._skip_to(min(self._run_step(), state.max_steps))

        def has_skipped(period: int | None) -> bool:
            """Whether a multiple of ``period`` was passed, which the Trainer would not notice."""
            return bool(period and (state.global_step - 1) // period > (before - 1) // period)

        control.should_log |= args.logging_strategy == "steps" and has_skipped(state.logging_steps)
        if args.save_strategy == "steps" and has_skipped(state.save_steps):
            control.should_save |= self._has_trained_since("save", state.save_steps)
        may_evaluate = args.eval_strategy == "steps" and args.eval_delay <= state.global_step
        if may_evaluate and has_skipped(state.eval_steps):
            control.should_evaluate |= self._has_trained_since("evaluation", state.eval_steps)
        if has_length(loader := self._trainer.callback_handler.train_dataloader):
            per_epoch = max(math.ceil(len(loader) / args.gradient_accumulation_steps), 1)
            state.epoch = state.global_step / per_epoch
            control.should_epoch_stop |= state.global_step // per_epoch > (before - 1) // per_epoch
        if state.global_step >= state.max_steps:  # The last evaluation and checkpoint follow.
            self._handle.sync()

    def _has_trained_since(self, action: str, period: int) -> bool:
        """On a slow host, the run may pass another period during each evaluation or save."""
        steps = self._handle.stats()["steps"]
        if is_due := abs(steps - self._acted_at.get(action, 0)) >= _MIN_TRAINED_SHARE * period:
            self._acted_at[action] = steps
        return is_due

    def _after_step(
        self, log_save_evaluate: Callable[..., None], *rest: Any, **options: Any
    ) -> None:
        log_save_evaluate(*rest, **options)
        if self._trainer.control.should_training_stop:  # The best model may be loaded next.
            self._handle._sync_if_stepped()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._handle._sync_if_stepped()

    def _run_step(self) -> int:
        """As under DDP, more hosts take as many steps, or else share the epochs among them."""
        return self._handle._progress(in_epochs=self._trainer.args.max_steps <= 0)

    def _skip_to(self, step: int) -> None:
        trainer = self._trainer
        trainer.state.global_step += (skipped := max(step - trainer.state.global_step, 0))
        for name in vars(trainer).keys() & _STEPS_IN_AVERAGES:
            vars(trainer)[name] += skipped
        scheduler: Any = trainer.lr_scheduler
        follows = isinstance(scheduler, LRScheduler) and not isinstance(
            scheduler, ReduceLROnPlateau
        )
        if follows and scheduler.last_epoch < trainer.state.global_step:
            with warnings.catch_warnings():  # It warns if it steps before the optimizer has.
                warnings.simplefilter("ignore", UserWarning)
                # It is also behind after a checkpoint that has only the model.
                for _ in range(trainer.state.global_step - scheduler.last_epoch):
                    scheduler.step()

    def _log(
        self, log: Callable[..., None], logs: dict[str, float], *arguments: Any, **options: Any
    ) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._handle._metrics())
        log(logs, *arguments, **options)

    def _save(
        self, save: Callable[..., None], output_dir: Any = None, *rest: Any, **options: Any
    ) -> None:
        """Every checkpoint has the model, even under ``save_only_model``."""
        save(output_dir, *rest, **options)
        is_checkpoint = Path(output_dir or "").name.startswith("checkpoint-")
        if is_checkpoint and self._trainer.is_in_train and self._trainer.args.process_index == 0:
            checkpoints.write(self._handle.state_dict(), str(Path(output_dir, _FILE)))
            Path(output_dir, f"{_FILE}.run").write_text(self._handle.group.run_name, "utf-8")

    def _load(self, load_optimizer: Callable[[str | None], None], checkpoint: str | None) -> None:
        load_optimizer(checkpoint)
        is_read = checkpoint is not None and self._trainer.args.process_index == 0
        if is_read and (state := checkpoints.read(str(Path(str(checkpoint), _FILE)))):
            self._handle.load_state_dict(state)
