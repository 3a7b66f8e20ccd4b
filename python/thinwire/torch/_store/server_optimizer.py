"""An optimizer that a store's servers run, and whose state they hold."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import optim

from thinwire._base import state_dicts
from thinwire._collective.group import open_stores
from thinwire._store.arguments import StoreKey
from thinwire._store.store import ParameterStore
from thinwire.torch._replicas import has_stepped
from thinwire.torch._store.transfers import read_optimizer_state, write_optimizer_state, write_value

_COMMON_SETTINGS = ("lr", "weight_decay", "maximize")
SERVER_OPTIMIZERS: dict[type, tuple[str, tuple[str, ...]]] = {
    optim.SGD: ("sgd", (*_COMMON_SETTINGS, "momentum", "dampening", "nesterov")),
    optim.Adam: ("adam", (*_COMMON_SETTINGS, "betas", "eps", "amsgrad")),
    optim.AdamW: ("adamw", (*_COMMON_SETTINGS, "betas", "eps", "amsgrad")),
    optim.SparseAdam: ("adam", ("lr", "maximize", "betas", "eps")),
    optim.Adagrad: ("adagrad", (*_COMMON_SETTINGS, "lr_decay", "initial_accumulator_value", "eps")),
}
"""The servers' name for each optimizer, and the settings that they take from its param groups."""

_ParamGroup = dict[str, Any]
_State = dict[str, Any]


class ServerOptimizer:
    """Connects a PyTorch optimizer to the servers that run it and hold its state.

    Hooks make the optimizer's ``state_dict`` and ``load_state_dict`` reach the servers. The state
    has PyTorch's layout, so a checkpoint also suits the same optimizer without a store. The state
    of the ``unsaved`` parameters is left out.

    Creating the object is a collective. It adds a key for each param group's settings, so that the
    store's checkpoints hold them.
    """

    def __init__(
        self,
        optimizer: optim.Optimizer,
        store: ParameterStore,
        keys: Mapping[torch.Tensor, StoreKey],
        unsaved: Container[torch.Tensor],
    ) -> None:
        self.store, self.keys = store, keys
        self._optimizer, self._unsaved = optimizer, unsaved
        self._name, self._setting_names = SERVER_OPTIMIZERS[type(optimizer)]
        self._sent_settings: dict[int, tuple[str, dict[str, Any]]] = {}
        self._loading: tuple[dict[torch.Tensor, _State], dict[Any, Any]] = {}, {}
        for key, group in self._groups_by_key().items():
            if key not in store:
                store.init(key, self._packed_settings(group))
        self._hooks = [
            optimizer.register_state_dict_post_hook(self._add_state),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load),
        ]
        vars(optimizer)["_hosted"] = self

    @staticmethod
    def of(optimizer: optim.Optimizer) -> "ServerOptimizer | None":
        """Returns the ``ServerOptimizer`` that is attached to the optimizer, if any."""
        found: ServerOptimizer | None = vars(optimizer).get("_hosted")
        return found

    def move_state_to_servers(self, *, send: bool) -> None:
        """Frees the optimizer's local state. With ``send``, first sends it to the servers."""
        states = self._optimizer.state
        stepped = {tensor: states[tensor] for tensor in self.keys if has_stepped(states[tensor])}
        if send:
            self._write_state(stepped)
        # With no entries at all, torch.distributed.checkpoint would run a step to create them.
        states.update({tensor: {} for tensor in stepped})

    def release(self, *, fetch: bool) -> None:
        """Removes the hooks. With ``fetch``, the optimizer gets its state back."""
        state = self._optimizer.state_dict() if fetch and self.store in open_stores else None
        for hook in self._hooks:
            hook.remove()
        del vars(self._optimizer)["_hosted"]
        if state is not None:
            self._optimizer.load_state_dict(state)

    def send_settings(self, batch_size: float) -> None:
        """Sends the settings of each param group that has changed. Only rank 0 sends."""
        for index, group in enumerate(self._optimizer.param_groups * (self.store.rank == 0)):
            name = "adamw" if group.get("decoupled_weight_decay") else self._name
            settings = {key: _as_floats(group[key]) for key in self._setting_names}
            settings["rescale"] = 1 / batch_size
            if self._sent_settings.get(index) != (name, settings):
                keys = [self.keys[tensor] for tensor in group["params"]]
                self.store.set_optimizer(name, keys=keys, **settings)
                self._sent_settings[index] = name, settings

    def write_settings(self) -> None:
        """Writes the groups' current settings to the store, for its next checkpoint.

        The settings that the servers last used lag behind these by one scheduler step.
        """
        for key, group in self._groups_by_key().items():
            write_value(self.store, key, self._packed_settings(group))

    def restore_settings(self, loaded: Container[StoreKey]) -> None:
        """Gives the groups a loaded checkpoint's settings, as ``load_state_dict`` does."""
        self._sent_settings.clear()
        for key, group in self._groups_by_key().items():
            if key in loaded:
                numbers = iter(self.store.pull(key).tolist())
                group.update(
                    {name: _unpack_setting(group[name], numbers) for name in self._setting_names}
                )

    def _groups_by_key(self) -> dict[str, _ParamGroup]:
        """Returns the param groups by their settings' key, which names their first parameter."""
        kind = type(self._optimizer).__name__
        return {
            f"{self.keys[group['params'][0]]}#{kind}": group
            for group in self._optimizer.param_groups
            if group["params"] and group["params"][0] in self.keys
        }

    def _packed_settings(self, group: _ParamGroup) -> torch.Tensor:
        return torch.from_numpy(
            np.hstack([_as_floats(group[name]) for name in self._setting_names])
        )

    def _indices(
        self, state_dict: Mapping[str, Any]
    ) -> Iterator[tuple[Any, torch.Tensor, _ParamGroup]]:
        """Yields each parameter's index in ``state_dict``, the parameter, and its saved group.

        Groups of different sizes are left for PyTorch to refuse.
        """
        for own_group, saved in zip(
            self._optimizer.param_groups, state_dict["param_groups"], strict=False
        ):
            for tensor, index in zip(own_group["params"], saved["params"], strict=False):
                if tensor in self.keys:
                    yield index, tensor, saved

    def _array_names(self, group: _ParamGroup) -> list[str]:
        if self._name == "sgd":
            return ["momentum_buffer"] if group.get("momentum") else []
        if self._name == "adagrad":
            return ["sum"]
        return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if group.get("amsgrad") else 2]

    def _add_state(self, _: optim.Optimizer, state_dict: dict[str, Any]) -> None:
        for index, tensor, group in self._indices(state_dict):
            state_dict["state"].pop(index, None)
            if tensor not in self._unsaved and (state := self._read_state(tensor, group)):
                state_dict["state"][index] = state
        state_dict["thinwire"] = state_dicts.make_header("StoreTrainer")

    def _read_state(self, tensor: torch.Tensor, group: _ParamGroup) -> _State:
        info = self.store.info(key := self.keys[tensor])
        dtype = torch.promote_types(getattr(torch, info.dtype), torch.float32)
        state = {
            name: torch.empty(info.shape, dtype=dtype, device="cpu")
            for name in self._array_names(group)
        }
        steps = read_optimizer_state(self.store, key, self._name, state.values())
        if steps == 0:
            # Zeros give a checkpoint something to load into. Under dampening they would be wrong.
            if not tensor.requires_grad or group.get("dampening"):
                return {}
            state = {name: array.zero_() for name, array in state.items()}
        if self._name == "adagrad":
            state["sum"] += group["initial_accumulator_value"]
        if self._name == "sgd":
            return state
        is_sparse = isinstance(self._optimizer, optim.SparseAdam)
        return {"step": steps if is_sparse else torch.tensor(float(steps))} | state

    def _before_load(self, optimizer: optim.Optimizer, state_dict: dict[str, Any]) -> _State:
        """Sets the state aside, as PyTorch would copy all of it to the parameters' device."""
        saved, loaded = state_dict["state"], {}
        # A checkpoint without the "thinwire" entry may hold no state, and must not reset the
        # servers' state.
        if "thinwire" in state_dict or any(map(has_stepped, saved.values())):
            for index, tensor, group in self._indices(state_dict):
                if state := saved.get(index):
                    self._check_state(tensor, group, state)
                if state or tensor not in self._unsaved:
                    loaded[tensor] = state or {}
        self._loading = loaded, dict(optimizer.state)
        return state_dict | {"state": {}}

    def _after_load(self, optimizer: optim.Optimizer) -> None:
        (loaded, local), self._loading = self._loading, ({}, {})
        optimizer.state.update(local)
        self._write_state(loaded)

    def _check_state(self, tensor: torch.Tensor, group: _ParamGroup, state: _State) -> None:
        shape = self.store.info(key := self.keys[tensor]).shape
        for name in self._array_names(group):
            if has_stepped(state) and getattr(state.get(name), "shape", None) != shape:
                raise ValueError(f"the state has no {name!r} of shape {shape} for key {key!r}")

    def _write_state(self, states: Mapping[torch.Tensor, _State]) -> None:
        for group in self._optimizer.param_groups:
            for tensor in filter(states.__contains__, group["params"]):
                state, steps, arrays = states[tensor], 0, []
                if has_stepped(state):
                    steps = int(state.get("step", 1))
                    arrays = [state[name].to_dense() for name in self._array_names(group)]
                if arrays and self._name == "adagrad":
                    arrays = [(arrays[0] - group["initial_accumulator_value"]).clamp_(min=0)]
                write_optimizer_state(self.store, self.keys[tensor], self._name, steps, arrays)


def _unpack_setting(setting: Any, numbers: Iterator[float]) -> Any:
    """Takes the next numbers, and returns them in the type and structure of ``setting``."""
    if isinstance(setting, tuple | list):
        return tuple(_unpack_setting(part, numbers) for part in setting)
    if isinstance(setting, torch.Tensor):
        return torch.full_like(setting, next(numbers))
    return bool(next(numbers)) if isinstance(setting, bool) else next(numbers)


def _as_floats(setting: Any) -> Any:
    return tuple(map(float, setting)) if isinstance(setting, tuple | list) else float(setting)
