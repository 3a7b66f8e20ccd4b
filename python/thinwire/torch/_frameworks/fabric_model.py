"""``compress(model)`` for a model that Fabric's ``setup`` has returned."""

import importlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from thinwire.torch._frameworks import common
from thinwire.torch._frameworks.checkpoints import needs_own_copy
from thinwire.torch._frameworks.model_hooks import ModelHooks
from thinwire.torch._handle import Compression
from thinwire.torch._model_search import live_instances


def attach(model: Any, handle: Compression) -> bool:
    strategy = model._strategy
    scaler = getattr(strategy.precision, "scaler", None)
    ranks = getattr(strategy, "world_size", 1)
    if common.begin_training(handle, model._forward_module, scaler, ranks):
        # The package is `lightning.fabric` or `lightning_fabric`.
        package = importlib.import_module(type(model).__module__.removesuffix(".wrappers"))
        fabrics = live_instances(package.Fabric)
        _Hooks(strategy, [it for it in fabrics if vars(it).get("_strategy") is strategy], handle)
    return True


class _Hooks(ModelHooks):
    def __init__(self, strategy: Any, fabrics: list[Any], handle: Compression) -> None:
        super().__init__(strategy, handle)
        self._strategy = weakref.proxy(strategy)
        self._wrap(strategy, "save_checkpoint", self._save)
        self._wrap(strategy, "load_checkpoint", self._load)
        self._wrap(strategy, "backward", self._backward)
        for fabric in fabrics:
            self._wrap(fabric, "log_dict", self._log)

    def _has_model(self, state: object) -> bool:
        """Whether the state to save or load includes the compressed model."""
        module = self._handle._active.module()
        values = state.values() if isinstance(state, Mapping) else ()
        models = [value for value in values if isinstance(value, nn.Module)]
        return any(inner is module for model in models for inner in model.modules())

    def _without_handle(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Fabric would save only rank 0's state of a handle, and load it on all ranks."""
        return {name: value for name, value in state.items() if value is not self._handle}

    def _save(self, save: Callable[..., None], path: Any, state: Any, **options: Any) -> None:
        if not self._has_model(state):
            return save(path, state, **options)
        self._handle._sync_if_stepped()
        state = self._without_handle(state) | {self._key: self._checkpoints.shared_state()}
        self._checkpoints.save_residuals(f"{path}.{self._key}")
        save(path, state, **options)
        if needs_own_copy(str(path), self._handle):
            filters = options.get("filter") or {}
            contents = self._strategy._convert_stateful_objects_in_state(state, filters)
            self._strategy.checkpoint_io.save_checkpoint(contents, path)
        return None

    def _load(self, load: Callable[..., Any], path: Any, state: Any = None, **options: Any) -> Any:
        if not self._has_model(state):
            return load(path, state, **options)
        rest = load(path, wanted := self._without_handle(state), **options)
        state.update(wanted)
        self._checkpoints.restore(rest.pop(self._key, None), f"{path}.{self._key}")
        return rest

    def _log(self, log: Callable[..., None], metrics: Mapping[str, Any], step: Any = None) -> None:
        log(self._with_metrics(metrics), step)
