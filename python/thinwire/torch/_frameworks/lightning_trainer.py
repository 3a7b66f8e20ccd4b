"""``compress(trainer)`` for Lightning's ``Trainer``."""

import contextlib
import functools
import importlib
import os
import posixpath
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from thinwire._collective import join
from thinwire._errors import MismatchError
from thinwire.torch import _compat, _model_sync
from thinwire.torch._frameworks import checkpoints, common
from thinwire.torch._handle import Compression

_KEY = "thinwire"


class CompressingCallback:
    """The base of the callbacks of ``compress``, of which a trainer can have one."""


def check_trainer(trainer: Any) -> None:
    if any(isinstance(callback, CompressingCallback) for callback in trainer.callbacks):
        raise RuntimeError("this trainer is already compressed: call compress once")
    kinds = package_of(trainer).strategies
    supported = kinds.DDPStrategy, kinds.ModelParallelStrategy, kinds.SingleDeviceStrategy
    strategy = trainer.strategy
    if not isinstance(strategy, supported) or isinstance(strategy, kinds.DeepSpeedStrategy):
        raise ValueError(
            f"compress needs DDP or FSDP2, not {type(strategy).__name__}: pass strategy='ddp', or "
            "to shard the model, a ModelParallelStrategy"
        )


def attach(trainer: Any, handle: Compression) -> bool:
    check_trainer(trainer)
    trainer.callbacks.insert(0, _make_callback(package_of(trainer).__name__, handle))
    return True


def package_of(trainer: object) -> ModuleType:
    """Lightning is installed under two names, each with classes of its own."""
    modules = [kind.__module__ for kind in type(trainer).__mro__]
    is_unified = any(module.startswith("lightning.pytorch.") for module in modules)
    return importlib.import_module("lightning.pytorch" if is_unified else "pytorch_lightning")


@functools.cache
def _callback_class(package: str) -> Any:
    return type("ThinwireCallback", (_Hooks, importlib.import_module(package).Callback), {})


def _make_callback(package: str, handle: Compression) -> Any:
    return _callback_class(package)(package, handle)


class _Hooks(CompressingCallback):
    """The callback's methods. It changes the strategy only in ``setup``, after any spawning."""

    def __init__(self, package: str, handle: Compression) -> None:
        self._package, self._handle = package, handle
        self._strategy: Any = None
        self._checkpoints: checkpoints.Checkpoints | None = None
        self._loaded: dict[str, Any] | None = None
        self._has_failed = False
        self._own_folders: set[str] = set()
        """The folders in which this rank writes its host's copies of the checkpoints."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_callback, (self._package, self._handle)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._has_failed = False
        if self._strategy is trainer.strategy:
            return
        strategy = self._strategy = trainer.strategy
        if isinstance(strategy, importlib.import_module(self._package).strategies.DDPStrategy):
            common.wrap_method(strategy, "setup", self._set_up)
            common.wrap_method(strategy, "configure_ddp", self._configure_ddp)
        common.wrap_method(strategy, "save_checkpoint", self._save)
        common.wrap_method(strategy, "remove_checkpoint", self._remove)
        common.wrap_method(trainer, "save_checkpoint", self._sync_and_save)
        common.wrap_method(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", self._sigterm)
        common.wrap_method(trainer._signal_connector, "_sigterm_notifier_fn", self._on_sigterm)
        for callback in trainer.checkpoint_callbacks:
            if hasattr(callback, "_link_checkpoint"):
                common.wrap_method(callback, "_link_checkpoint", self._link)

    def _configure_ddp(self, configure: Callable[[], None]) -> None:
        """Makes the weights equal where DDP would, since an optimizer may copy them next."""
        options = self._strategy._ddp_kwargs
        options.setdefault("init_sync", False)
        configure()
        self._begin_training()
        if not options["init_sync"]:
            common.count_skipped_broadcast(self._handle, self._strategy.model)
            if options.get("forward_sync_buffers") is False:  # DDP would still send them once.
                self._handle.sync()

    def _set_up(self, set_up: Callable[[Any], None], trainer: Any) -> None:
        """Replaces the broadcast of all weights that precedes an evaluation."""
        if trainer.state.fn == "fit":
            return set_up(trainer)
        module = trainer.lightning_module
        ignored = _compat.ignored_by_ddp(module)
        names = {*dict(module.named_parameters()), *dict(module.named_buffers())}
        _compat.set_ignored_by_ddp(module, names)
        try:
            set_up(trainer)
        finally:
            _compat.set_ignored_by_ddp(module, ignored)
        with contextlib.ExitStack() as stack:
            group = self._handle._settings.group or stack.enter_context(
                join.init(process_group=dist.group.WORLD)
            )
            _model_sync.broadcast_differing(_model_sync.replicated_tensors(module, ignored), group)
        return None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_training()

    def _begin_training(self) -> None:
        strategy, handle, earlier = self._strategy, self._handle, self._handle._attached
        scaler = getattr(strategy.precision_plugin, "scaler", None)
        common.begin_training(handle, strategy.model, scaler, strategy.world_size)
        if handle._attached is not earlier:
            self._checkpoints = checkpoints.Checkpoints(handle)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._loaded = checkpoint.get(_KEY)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loaded, self._loaded = self._loaded, None
        if self._checkpoints is None:
            return
        planner = self._handle._active.planner
        if len(trainer.optimizers) == 1 and pl_module.automatic_optimization:
            planner.use(trainer.optimizers[0])
        else:
            planner.use(None, "train with one optimizer and automatic optimization")
        own = np.array(trainer.ckpt_path is not None)
        if (resumes := self._handle.group.all_gather(own, key="#checkpoint")).all():
            self._checkpoints.restore(loaded, f"{trainer.ckpt_path}.{_KEY}")
        elif resumes.any():
            raise MismatchError(
                f"rank {resumes.argmax()} resumes from a checkpoint, and rank {resumes.argmin()} "
                "has found none: copy it to that rank's host"
            )

    def _sigterm(self, broadcast: Callable[[], None]) -> None:
        """Lightning asks rank 0 about SIGTERM in every batch, which local steps cannot afford."""
        if not self._handle._is_local:
            broadcast()

    def _on_sigterm(self, handler: Callable[..., None], *arguments: Any) -> None:
        """The handler would wait for the broadcast that ``_sigterm`` leaves out."""
        is_local = self._handle._is_local
        with mock.patch.object(dist, "broadcast") if is_local else contextlib.nullcontext():
            handler(*arguments)

    def on_exception(self, *_: Any) -> None:
        self._has_failed = True

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._handle._sync_if_stepped()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._handle._sync_if_stepped()

    def _sync_and_save(self, save: Callable[..., None], *arguments: Any, **options: Any) -> None:
        # After an exception the other ranks may not come, and this rank's weights must do.
        if not self._has_failed:
            self._handle._sync_if_stepped()
        save(*arguments, **options)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        self._handle.observe_loss(loss)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if not trainer.barebones and (figures := common.metrics(self._handle)):
            pl_module.log_dict(figures, on_step=True, on_epoch=False, batch_size=1)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        common.end_training(self._handle)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._checkpoints is not None:
            checkpoint[_KEY] = self._checkpoints.shared_state()

    def _save(
        self, save: Callable[..., None], checkpoint: Any, filepath: Any, *rest: Any, **options: Any
    ) -> None:
        if self._checkpoints is not None and _KEY in checkpoint:
            self._checkpoints.save_residuals(f"{filepath}.{_KEY}")
        save(checkpoint, filepath, *rest, **options)
        if self._checkpoints is not None and checkpoints.needs_own_copy(
            str(filepath), self._handle
        ):
            self._own_folders.add(posixpath.dirname(filepath))
            self._strategy.checkpoint_io.save_checkpoint(checkpoint, filepath, *rest, **options)

    def _link(self, link: Callable[..., None], trainer: Any, filepath: str, linkpath: str) -> None:
        """Gives each host its link to the last checkpoint."""
        folder = posixpath.dirname(linkpath)
        if folder in self._own_folders and filepath != linkpath:
            Path(linkpath).unlink(missing_ok=True)
            Path(linkpath).symlink_to(os.path.relpath(filepath, folder))
        link(trainer, filepath, linkpath)

    def _remove(self, remove: Callable[[Any], None], filepath: Any) -> None:
        remove(filepath)
        if self._checkpoints is not None:
            self._checkpoints.remove_residuals(f"{filepath}.{_KEY}")
        if posixpath.dirname(filepath) in self._own_folders:
            self._strategy.checkpoint_io.remove_checkpoint(filepath)
