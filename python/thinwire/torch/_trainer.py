"""Trains a model through a parameter store."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import optim

from thinwire._group import Work
from thinwire._policy import Policy, checked
from thinwire._store import ParameterStore
from thinwire._store_arguments import StoreKey
from thinwire.torch._embedding import StoreEmbedding
from thinwire.torch._exchange import is_small

_SHARED = ("lr", "weight_decay", "maximize")
_HOSTED: dict[type, tuple[str, tuple[str, ...]]] = {
    optim.SGD: ("sgd", (*_SHARED, "momentum", "dampening", "nesterov")),
    optim.Adam: ("adam", (*_SHARED, "betas", "eps", "amsgrad")),
    optim.AdamW: ("adamw", (*_SHARED, "betas", "eps", "amsgrad")),
    optim.SparseAdam: ("adam", ("lr", "maximize", "betas", "eps")),
    optim.Adagrad: ("adagrad", (*_SHARED, "lr_decay", "initial_accumulator_value", "eps")),
}
_LARGEST_BESIDE_ITSELF = 1 << 24
"""A lone process keeps a larger parameter's update to itself, which saves two copies of it."""


@dataclass(eq=False)
class _Trained:
    key: StoreKey
    tensor: torch.Tensor
    table: StoreEmbedding | None


class StoreTrainer:
    """Stands in for ``optimizer.step()``. The model is not wrapped in DDP.

    Making one is a collective, which gives every rank the parameters of rank 0. With
    ``update_on_store`` the servers run the optimizer, by its groups' present settings. Without,
    they only sum the gradients. By default they run it wherever they can.

    ``codec`` is for gradients and ``pull_codec`` for what comes back. Small parameters stay exact.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: optim.Optimizer,
        store: ParameterStore,
        *,
        update_on_store: bool | None = None,
        codec: Policy = "none",
        pull_codec: Policy = "none",
        prefix: str = "",
    ) -> None:
        if not isinstance(store, ParameterStore):
            raise TypeError(f"expected a thinwire.ParameterStore, not {type(store).__name__}")
        self.optimizer, self.store = optimizer, store
        self._codecs = checked(codec), checked(pull_codec)
        tables = {m.weight: m for m in model.modules() if isinstance(m, StoreEmbedding)}
        wanted = {tensor for group in optimizer.param_groups for tensor in group["params"]}
        self._all = {
            tensor: _Trained(
                table.key if (table := tables.get(tensor)) else prefix + name, tensor, table
            )
            for name, tensor in model.named_parameters()
            if tensor in wanted
        }
        if len(self._all) != len(wanted):
            raise ValueError("the optimizer has a parameter that does not belong to the model")
        if any(table.store is not store for table in tables.values()):
            raise ValueError("an embedding of the model lives in another store")
        if any(weight.requires_grad and weight not in wanted for weight in tables):
            raise ValueError(
                "an embedding of the model is not in the optimizer: add it, or freeze it"
            )
        self.update_on_store = self._decide(model, update_on_store)
        if self.update_on_store and any(map(_has_stepped, optimizer.state.values())):
            raise ValueError("the servers would not have this optimizer's state: pass a fresh one")
        self._steps = 0
        self._dense = [trained for trained in self._all.values() if trained.table is None]
        self._told: dict[int, tuple[str, dict[str, Any]]] = {}
        self._reduced: bool | None = None

        keys, known = [trained.key for trained in self._dense], set(store.keys())
        # After a load, the store has the values. Without the update, it has only old gradients.
        new = [trained for trained in self._dense if trained.key not in known]
        store.init([trained.key for trained in new], [trained.tensor for trained in new])
        for tensor in model.parameters():
            if tensor not in tables and not (self.update_on_store and tensor in wanted):
                store.group.broadcast(tensor)
        if self.update_on_store:
            self._pull_values()
            self._tell_servers(1)
            for module in model.modules():
                own = module.named_parameters(recurse=False)
                if held := [name for name, tensor in own if tensor in wanted]:
                    module._register_load_state_dict_pre_hook(_Guard(held))
        else:
            store.set_optimizer(None, keys=keys)
        store.barrier()
        store._by_trainer = True

    def step(self, batch_size: float = 1) -> bool:
        """Update by the sum of all workers' gradients, over ``batch_size``.

        It returns whether all gradients were finite. If not, servers skip those parameters, and
        workers the whole update.
        """
        if not self.update_on_store:
            self.reduce_gradients()
            return self.update(batch_size)
        self._check_groups()
        self._tell_servers(_checked(batch_size) if self.store.mode == "sync" else 1)
        self._steps += 1
        self.store._begin_step(self._steps - 1)
        if self.store.mode == "async":  # The servers cannot know each worker's batch.
            self._divide_gradients(_checked(batch_size))
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # A scheduler asks.
        return self._exchange(into_gradients=False)

    def reduce_gradients(self) -> bool:
        """The first half of ``step`` on the workers. A sum that is not finite comes back as NaN."""
        self._require_update_on_store(False)
        self._check_groups()
        self._reduced = self._exchange(into_gradients=True)
        return self._reduced

    def update(self, batch_size: float = 1) -> bool:
        """The second half."""
        self._require_update_on_store(False)
        if self._reduced is None:
            raise RuntimeError("call reduce_gradients() before update()")
        scale, finite, self._reduced = _checked(batch_size), self._reduced, None
        self._divide_gradients(scale)
        if finite:
            self.optimizer.step()
        return finite

    def save(self, path: str | os.PathLike[str]) -> None:
        """``ParameterStore.save``, by one worker."""
        self._require_update_on_store(True)
        self.store.save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """``ParameterStore.load``, after which the model has those values. A collective."""
        self._require_update_on_store(True)
        loaded = self.store.load(path)
        self._pull_values()
        self._told.clear()
        if missing := [trained.key for trained in self._all.values() if trained.key not in loaded]:
            raise ValueError(f"the checkpoint has nothing for {missing}, which stay as they were")

    def _pull_values(self) -> None:
        self.store.pull([t.key for t in self._dense], [t.tensor for t in self._dense])

    def _divide_gradients(self, divisor: float) -> None:
        for tensor in self._all:
            if tensor.grad is not None and divisor != 1:
                tensor.grad /= divisor

    def _check_groups(self) -> None:
        if sum(len(group["params"]) for group in self.optimizer.param_groups) != len(self._all):
            raise ValueError("the optimizer has gained or lost parameters: make a new trainer")

    def _decide(self, model: torch.nn.Module, wish: bool | None) -> bool:
        alone = self.store.size == 1 and self.store.servers == (0,)
        sparse = any(
            getattr(m, "sparse", False) is True and m.weight in self._all for m in model.modules()
        )
        needs = {
            "an embedding's table lives there": any(t.table for t in self._all.values()),
            "the store is in async mode": self.store.mode == "async",
            "a gradient is sparse": sparse and not alone,
        }
        need = next((reason for reason, holds in needs.items() if holds), None)
        if need and wish is False:
            raise ValueError(f"the update must run on the store, as {need}")
        if type(self.optimizer) not in _HOSTED:
            if need or wish:
                raise ValueError(
                    f"servers cannot run {type(self.optimizer).__name__}"
                    f"{f', and must, as {need}' if need else ''}: take SGD, Adam, AdamW or Adagrad"
                )
            return False
        large = any(tensor.numel() > _LARGEST_BESIDE_ITSELF for tensor in self._all)
        return bool(need or not (alone and (sparse or large))) if wish is None else bool(wish)

    def _require_update_on_store(self, wanted: bool) -> None:
        if self.update_on_store and not wanted:
            raise RuntimeError(
                "the store runs the update: call step(), or pass update_on_store=False"
            )
        if wanted and not self.update_on_store:
            raise RuntimeError("the workers run the update: save the model and optimizer as usual")

    def _tell_servers(self, batch_size: float) -> None:
        if self.store.rank != 0:
            return  # Several voices would undo each other's changes.
        kind, names = _HOSTED[type(self.optimizer)]
        for number, group in enumerate(self.optimizer.param_groups):
            name = "adamw" if group.get("decoupled_weight_decay") else kind
            settings = {key: _plain(group[key]) for key in names} | {"rescale": 1 / batch_size}
            if self._told.get(number) != (name, settings):
                keys = [self._all[tensor].key for tensor in group["params"]]
                self.store.set_optimizer(name, keys=keys, **settings)
                self._told[number] = name, settings

    @torch.no_grad()
    def _exchange(self, *, into_gradients: bool) -> bool:
        pushes: dict[torch.Tensor, Work] = {}
        pulls: list[Work] = []
        for position, trained in enumerate(self._all.values()):
            key, tensor = trained.key, trained.tensor
            if not tensor.requires_grad:
                continue
            if trained.table is not None:
                pushes[tensor] = trained.table.push(priority=-position)
                continue
            if into_gradients and tensor.grad is not None and tensor.grad.is_sparse:
                continue  # Only a lone process has such a one here, and it is its own sum.
            if tensor.grad is None and (into_gradients or tensor.dim() == 0):
                tensor.grad = torch.zeros_like(tensor)
            there, back = ("none", "none") if is_small("", tensor) else self._codecs
            if tensor.grad is None:
                pushes[tensor] = self.store.push_rows(key, [], tensor[:0], priority=-position)
            else:
                pushes[tensor] = self.store.push(key, tensor.grad, there, priority=-position)
            out = tensor.grad if into_gradients else tensor
            pulls.append(self.store.pull(key, out, back, priority=-position, async_op=True))
        for pull in pulls:
            pull.wait()
        skipped = [tensor for tensor, push in pushes.items() if not push.wait()]
        for tensor in skipped:
            if into_gradients and tensor.grad is not None:
                tensor.grad.fill_(torch.nan)
        return not skipped


class _Guard:
    """In a copy of the model it does nothing."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self._names = names

    def __call__(self, state: Mapping[str, Any], prefix: str, *_: object) -> None:
        if any(prefix + name in state for name in self._names):
            raise RuntimeError(
                "the store holds these parameters, and would overwrite what is loaded: load them "
                "before making the trainer, or use its load()"
            )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Guard, ()


def _has_stepped(state: Mapping[str, Any]) -> bool:
    return bool(state) and float(state.get("step", 1)) > 0


def _checked(batch_size: float) -> float:
    if not 0 < batch_size < float("inf"):
        raise ValueError(f"batch_size must be above 0, not {batch_size}")
    return float(batch_size)


def _plain(setting: Any) -> Any:
    return tuple(map(float, setting)) if isinstance(setting, tuple | list) else float(setting)
