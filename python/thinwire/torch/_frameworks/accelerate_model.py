"""``compress(model)`` for a model that Accelerate's ``prepare`` has returned."""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn

from thinwire.torch import _attach, _compat
from thinwire.torch._frameworks import common
from thinwire.torch._frameworks.model_hooks import ModelHooks
from thinwire.torch._handle import Compression
from thinwire.torch._hooks import Hook
from thinwire.torch._model_search import live_instances


def attach(model: nn.Module, handle: Compression) -> bool:
    inner = _compat.uncompiled(model)
    accelerator = next((it for it in live_instances(Accelerator) if _holds(it, inner)), None)
    if accelerator is None or (accelerator.num_processes > 1 and not _attach.is_distributed(inner)):
        return False
    if common.begin_training(handle, model, accelerator.scaler, accelerator.num_processes):
        _Hooks(accelerator, handle)
    return True


def _holds(accelerator: Accelerator, model: object) -> bool:
    """An accelerator lists a model as it was before or after wrapping, depending on the wrapper."""
    forms = model, getattr(model, "module", model)
    listed = map(_compat.uncompiled, vars(accelerator).get("_models", ()))
    return any(held is _compat.uncompiled(form) for held in listed for form in forms)


class _Hooks(ModelHooks):
    def __init__(self, accelerator: Accelerator, handle: Compression) -> None:
        self._accelerator = weakref.ref(accelerator)
        # Every host gets the shared state, since save_on_each_node may be on.
        self._writes_shared_state = accelerator.is_local_main_process
        super().__init__(accelerator, handle)
        accelerator.register_save_state_pre_hook(Hook(self._save, weak=True))
        accelerator.register_load_state_pre_hook(Hook(self._load, weak=True))
        self._loaded_from: str | None = None
        self._wrap(accelerator, "load_state", self._load_state)
        self._wrap(accelerator, "save_state", self._sync_first)
        self._wrap(accelerator, "log", self._log)
        self._wrap(accelerator, "backward", self._backward)

    def is_in_use(self) -> bool:
        """After ``free_memory``, an accelerator no longer saves the model."""
        accelerator, model = self._accelerator(), self._handle._active.model()
        return accelerator is not None and model is not None and _holds(accelerator, model)

    def _save(self, models: object, weights: object, folder: str) -> None:
        if self.is_in_use():
            prefix = str(Path(folder, self._key))
            self._checkpoints.save(prefix, writes_shared_state=self._writes_shared_state)

    def _load(self, models: object, folder: str) -> None:
        self._loaded_from = folder

    def _load_state(self, load_state: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Loads this rank's own state last, so that rank 0's scaler does not replace it."""
        result = load_state(*arguments, **options)
        self._checkpoints.load(str(Path(str(self._loaded_from), self._key)))
        return result

    def _sync_first(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return common.sync_first(self._handle, method, *arguments, **options)

    def _log(self, log: Callable[..., Any], values: Any, *arguments: Any, **options: Any) -> Any:
        return log(self._with_metrics(values), *arguments, **options)
