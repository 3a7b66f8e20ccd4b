"""``compress(trainer, group=swarm)`` for Lightning's ``Trainer``."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from thinwire.torch._elastic.handle import SwarmCompression
from thinwire.torch._frameworks import common
from thinwire.torch._frameworks.lightning_trainer import (
    CompressingCallback,
    check_trainer,
    package_of,
)

_KEY = "thinwire_swarm"


def attach(trainer: Any, handle: SwarmCompression) -> None:
    check_trainer(trainer)
    if "MultiProcessing" in type(trainer.strategy.launcher).__name__:
        raise ValueError("a swarm cannot be passed to spawned processes: use strategy='ddp'")
    kind = type("ThinwireCallback", (_Hooks, package_of(trainer).Callback), {})
    trainer.callbacks.insert(0, kind(trainer, handle))


class _Hooks(CompressingCallback):
    """Lightning's own counters stay this host's. The schedulers and the end follow the run."""

    def __init__(self, trainer: Any, handle: SwarmCompression) -> None:
        self._trainer, self._handle = trainer, handle
        self._total_steps = math.inf
        common.wrap_method(trainer.strategy, "process_dataloader", self._prepare_loader)

    def _prepare_loader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        trainer, loader = self._trainer, process(loader)
        if not trainer.training:
            return loader
        return self._handle.prepare(loader, batches_per_step=trainer.accumulate_grad_batches)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if _KEY in checkpoint and trainer.state.fn == "fit":
            self._handle.load_state_dict(checkpoint[_KEY])

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = self._handle.state_dict()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if len(trainer.optimizers) != 1 or not pl_module.automatic_optimization:
            raise ValueError("in a swarm, train with one optimizer and automatic optimization")
        scaler = getattr(trainer.strategy.precision_plugin, "scaler", None)
        self._handle._use(trainer.strategy.model, trainer.optimizers[0], scaler)
        self._handle._join(trainer.global_step)
        total = trainer.estimated_stepping_batches
        self._total_steps = total if total > 0 else math.inf
        self._step_scheduler = pl_module.lr_scheduler_step
        common.wrap_method(pl_module, "lr_scheduler_step", self._step_if_plateau)
        self._follow_run()

    def _step_if_plateau(
        self, step: Callable[[Any, Any], None], scheduler: Any, metric: Any
    ) -> None:
        if all(config.scheduler is not scheduler for config in self._followed_schedulers()):
            step(scheduler, metric)

    def _followed_schedulers(self) -> list[Any]:
        configs = self._trainer.lr_scheduler_configs
        return [
            it for it in configs if not it.reduce_on_plateau and hasattr(it.scheduler, "last_epoch")
        ]

    def _follow_run(self) -> int:
        """Brings the schedulers to the run's step, and returns that."""
        trainer = self._trainer
        step = max(self._handle._progress(in_epochs=trainer.max_steps < 0), trainer.global_step)
        step = int(min(step, self._total_steps))
        batches = step * trainer.accumulate_grad_batches
        for config in self._followed_schedulers():
            due = (
                step if config.interval == "step" else int(batches // trainer.num_training_batches)
            )
            with warnings.catch_warnings():  # It warns if it steps before the optimizer has.
                warnings.simplefilter("ignore", UserWarning)
                for _ in range(due // config.frequency - config.scheduler.last_epoch):
                    self._step_scheduler(config.scheduler, None)
        return step

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if not trainer.barebones:
            figures = self._handle._metrics() | {"thinwire/step": self._handle.step}
            pl_module.log_dict(figures, on_step=True, on_epoch=False, batch_size=1)
        if self._follow_run() >= self._total_steps:  # The last validation and checkpoint follow.
            trainer.should_stop = True
            self._handle._sync_if_stepped()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._handle._sync_if_stepped()
        self.on_exception(trainer, pl_module)

    def on_exception(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        vars(pl_module).pop("lr_scheduler_step", None)
        self._handle.close()
