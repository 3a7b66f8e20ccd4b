"""``compress(trainer)`` for Hugging Face's ``Trainer`` and its subclasses."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch.distributed as dist
import transformers.trainer
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import DistributedDataParallelKwargs
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainerCallback

from thinwire.torch import _attach, _compat, _report
from thinwire.torch._frameworks import common
from thinwire.torch._frameworks.checkpoints import Checkpoints, is_first_to_see
from thinwire.torch._handle import Compression


class CompressingCallback(TrainerCallback):
    """The base of the callbacks of ``compress``, of which a trainer can have one."""


def check_trainer(trainer: Trainer) -> None:
    if any(isinstance(it, CompressingCallback) for it in trainer.callback_handler.callbacks):
        raise RuntimeError("this trainer is already compressed: call compress once")
    if trainer.is_deepspeed_enabled or (
        trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    ):
        raise ValueError(
            "compress needs DDP or FSDP2, not DeepSpeed or FSDP1: to shard the model, pass "
            "fsdp=True and fsdp_config={'version': 2}"
        )
    if isinstance(_compat.uncompiled(trainer.model), DistributedDataParallel):
        raise ValueError("the Trainer wraps its model in DDP itself: give it the bare model")


def attach(trainer: Trainer, handle: Compression) -> bool:
    check_trainer(trainer)
    # It comes first, so that other callbacks see weights that are already equal.
    trainer.callback_handler.callbacks.insert(0, ThinwireCallback(trainer, handle))
    return True


def _without_gathering(loss: Any) -> AbstractContextManager[object]:
    """Has each rank log its own loss. The Trainer has no method or option for this gather."""
    gather = vars(transformers.trainer)["nested_gather"]

    def gather_others(x: Any, *arguments: Any, **options: Any) -> Any:
        return x if x is loss else gather(x, *arguments, **options)

    return mock.patch.object(transformers.trainer, "nested_gather", gather_others)


class _DdpHandler:
    """Stands in for Accelerate's DDP options, so that DDP leaves its first broadcast to us."""

    def __init__(self, trainer: Trainer) -> None:
        self.options = trainer.accelerator.ddp_handler or DistributedDataParallelKwargs()
        self._trainer = trainer

    def to_kwargs(self) -> dict[str, Any]:
        return {**self.options.to_kwargs(), "init_sync": False}

    def register_comm_hook(self, ddp: DistributedDataParallel) -> None:
        """Accelerate calls this on each new DDP model."""
        self.options.register_comm_hook(ddp)
        if ddp.module is not self._trainer.model:  # A subclass's second model is not compressed.
            for x in itertools.chain(ddp.parameters(), ddp.buffers()):
                dist.broadcast(x.data, 0)


class ThinwireCallback(CompressingCallback):
    """Compresses the model when training begins, and takes part in logs and checkpoints."""

    def __init__(self, trainer: Trainer, handle: Compression) -> None:
        self._trainer, self._handle = trainer, handle
        self._checkpoints: Checkpoints | None = None
        self._resumed_from: str | None = None
        # In on_log it would be too late for the log's history and for the reporting callbacks.
        common.wrap_method(trainer, "log", self._log)
        common.wrap_method(trainer, "train", self._train)
        common.wrap_method(trainer, "save_model", self._save_model)
        # A hyperparameter search makes a new accelerator for each trial.
        common.wrap_method(trainer, "create_accelerator_and_postprocess", self._create_accelerator)
        common.wrap_method(trainer.accelerator, "backward", partial(common.observe_loss, handle))
        common.wrap_method(trainer, "_maybe_log_save_evaluate", self._after_step)
        common.wrap_method(trainer, "store_flos", self._store_flos)
        for name in ("evaluation_loop", "_save_checkpoint"):
            common.wrap_method(trainer, name, partial(common.sync_first, handle))
        self._averages_tokens = trainer.args.average_tokens_across_devices
        self._has_warned = False
        # No callback is told a checkpoint's folder, and on_save comes after it has been uploaded.
        common.wrap_method(trainer, "_save_rng_state", self._save)
        common.wrap_method(trainer, "_load_optimizer_and_scheduler", self._load)

    def _train(self, train: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        if trainer.model_wrapped is trainer.model and not trainer.is_fsdp_enabled:
            # An evaluation before training marks the model as prepared, and it would get no DDP.
            vars(_compat.uncompiled(trainer.model)).pop("_is_accelerate_prepared", None)
        trainer.accelerator.ddp_handler = _DdpHandler(trainer)
        self._averages_tokens = trainer.args.average_tokens_across_devices
        try:
            return train(*arguments, **options)
        finally:
            trainer.args.average_tokens_across_devices = self._averages_tokens
            if isinstance(handler := trainer.accelerator.ddp_handler, _DdpHandler):
                trainer.accelerator.ddp_handler = handler.options

    def _create_accelerator(self, create: Callable[[], None]) -> None:
        create()
        trainer, observe = self._trainer, partial(common.observe_loss, self._handle)
        common.wrap_method(trainer.accelerator, "backward", observe)
        if trainer.is_in_train:
            trainer.accelerator.ddp_handler = _DdpHandler(trainer)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer, handle = self._trainer, self._handle
        model, earlier = trainer.model_wrapped, handle._attached
        resumed_from, self._resumed_from = self._resumed_from, None
        if not common.begin_training(
            handle, model, trainer.accelerator.scaler, trainer.args.world_size
        ):
            return
        if handle._attached is not earlier or self._checkpoints is None:
            if isinstance(trainer.accelerator.ddp_handler, _DdpHandler):
                common.count_skipped_broadcast(handle, model)
            self._checkpoints = Checkpoints(handle)
        handle._active.planner.scheduler = trainer.lr_scheduler
        handle._active.planner.use(trainer.optimizer)
        if resumed_from is not None:
            self._checkpoints.load(str(Path(resumed_from, "thinwire")))
        if trainer.args.save_strategy != "no" and not trainer.is_fsdp_enabled:
            self._save_on_each_disk()
        self._follow_planner()

    def _after_step(
        self, log_save_evaluate: Callable[..., None], loss: Any, *rest: Any, **options: Any
    ) -> None:
        """Runs when all callbacks have said what is to follow the step or the epoch."""
        logs_own_loss = self._handle._has_unsent_steps and not self._may_act_on_loss()
        with _without_gathering(loss) if logs_own_loss else nullcontext():
            log_save_evaluate(loss, *rest, **options)
        if self._trainer.control.should_training_stop:  # The best model may be loaded next.
            self._handle._sync_if_stepped()
        self._follow_planner()

    def _may_act_on_loss(self) -> bool:
        """Whether the user's code may stop or save for a logged loss, on which ranks must agree."""
        others = (it for it in self._trainer.callback_handler.callbacks if it is not self)
        readers = [type(self._trainer).log, *map(type, others)]
        return not all(it.__module__.startswith("transformers.") for it in readers)

    def _store_flos(self, store: Callable[[], None]) -> None:
        """Leaves the sum over the ranks' operations to the next checkpoint, or the end."""
        if not self._handle._has_unsent_steps:
            store()

    def _follow_planner(self) -> None:
        """Under local steps, turns off the Trainer's count of all ranks' tokens in each step."""
        trainer, is_local = self._trainer, self._handle._is_local
        trainer.args.average_tokens_across_devices = self._averages_tokens and not is_local
        if is_local and not self._has_warned and self._handle._totals.reports:
            self._has_warned = True
            if isinstance(trainer.callback_handler.train_dataloader, DataLoaderDispatcher):
                _report.log.warning(
                    "rank 0 sends every batch over the link. For each rank to read its own, pass "
                    "accelerator_config={'dispatch_batches': False}."
                )

    def on_train_end(self, *_: Any, **__: Any) -> None:
        common.end_training(self._handle)

    def _save_on_each_disk(self) -> None:
        """If each host has a disk of its own, has each save checkpoints, so that all can resume."""
        args, group = self._trainer.args, self._handle.group
        is_first = is_first_to_see(str(args.output_dir), group)
        agrees = np.array(is_first == (args.local_process_index == 0))
        if group.all_reduce(agrees, "min", key="#disks"):
            args.save_on_each_node = True

    def _save_model(self, save: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Has each host write the weights, which ``save_pretrained`` would leave to rank 0."""
        model = _compat.uncompiled(self._trainer.model)
        if self._trainer.args.save_on_each_node and not _attach.is_distributed(model):
            vars(model)["should_save_on_this_rank"] = lambda is_main_process: is_main_process
        try:
            save(*arguments, **options)
        finally:
            vars(model).pop("should_save_on_this_rank", None)

    def _log(
        self, log: Callable[..., None], logs: dict[str, float], *arguments: Any, **options: Any
    ) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(common.metrics(self._handle))
        log(logs, *arguments, **options)

    def _save(self, save_rng_state: Callable[[str], None], output_dir: str) -> None:
        save_rng_state(output_dir)
        if self._checkpoints is not None:
            prefix = str(Path(output_dir, "thinwire"))
            self._checkpoints.save(prefix, writes_shared_state=self._trainer.args.should_save)

    def _load(self, load_optimizer: Callable[[str | None], None], checkpoint: str | None) -> None:
        load_optimizer(checkpoint)
        self._resumed_from = checkpoint
