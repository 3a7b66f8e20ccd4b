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
        self._scheduler_steps: list[int] = []
        """How often each of the trainer's schedulers has stepped."""
        common.wrap_method(trainer.fit_loop.epoch_loop, "update_lr_schedulers", self._update)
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
        if (total := trainer.estimated_stepping_batches) < 0:
            raise ValueError("in a swarm, data without a length needs the trainer's max_steps")
        scaler = getattr(trainer.strategy.precision_plugin, "scaler", None)
        self._handle._use(trainer.strategy.model, trainer.optimizers[0], scaler)
        self._handle._join(trainer.global_step)
        self._total_steps = total
        self._scheduler_steps = [
            getattr(it.scheduler, "last_epoch", self._due(it, trainer.global_step))
            for it in trainer.lr_scheduler_configs
        ]
        self._follow_run()

    def _follows(self, interval: str) -> bool:
        """Without a length there is no telling where the run's epochs end."""
        return interval == "step" or math.isfinite(self._trainer.num_training_batches)

    def _update(
        self, update: Callable[..., None], interval: str, update_plateau_schedulers: bool
    ) -> None:
        if update_plateau_schedulers or not self._follows(interval):
            update(interval, update_plateau_schedulers)

    def _due(self, config: Any, step: int) -> int:
        """How often a scheduler should have stepped by the run's ``step``."""
        trainer = self._trainer
        if config.interval != "step" and self._follows(config.interval):
            step //= math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        return int(step // config.frequency)

    def _follow_run(self) -> int:
        """Brings the schedulers to the run's step, and returns that."""
        trainer = self._trainer
        step = max(self._handle._progress(in_epochs=trainer.max_steps < 0), trainer.global_step)
        step = int(min(step, self._total_steps))
        for i, config in enumerate(trainer.lr_scheduler_configs):
            if config.reduce_on_plateau or not self._follows(config.interval):
                continue
            while self._scheduler_steps[i] < self._due(config, step):
                self._scheduler_steps[i] += 1
                with warnings.catch_warnings():  # It warns if it steps before the optimizer has.
                    warnings.simplefilter("ignore", UserWarning)
                    trainer.lightning_module.lr_scheduler_step(config.scheduler, None)
        return step

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if not trainer.barebones:
            figures = self._handle._metrics() | {"thinwire/step": self._handle.step}
            pl_module.log_dict(figures, on_step=True, on_epoch=False, batch_size=1)
        if self._follow_run() >= self._total_steps:  # The last validation and checkpoint follow.
            # These count the host's own steps, and would keep it from stopping.
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
            trainer.should_stop = True
            self._handle._sync_if_stepped()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._handle._sync_if_stepped()
        self._handle.close()

    def on_exception(self, *_: Any) -> None:
        self._handle.close()
