"""Trains a model through a parameter store."""

import os
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import optim

from thinwire._codec.policies import Policy, checked
from thinwire._store.arguments import StoreKey
from thinwire._store.store import ParameterStore
from thinwire.torch import _compat
from thinwire.torch._delegating import DelegatingOptimizer
from thinwire.torch._replicas import Replicas, has_stepped
from thinwire.torch._store.gradients import push_and_pull
from thinwire.torch._store.parameters import trained_by, updates_on_store
from thinwire.torch._store.server_optimizer import HostedOptimizer
from thinwire.torch._store.stored_model import StoredModel, init_keys

Closure = Callable[[], Any]


class StoreTrainer(DelegatingOptimizer):
    """An optimizer that wraps another, and updates by the sum of all workers' gradients.

    Making one is a collective, which gives every rank the parameters and buffers of rank 0. The
    model is not wrapped in DDP.

    Args:
        model: The module that has the optimizer's parameters.
        optimizer: It shares its groups and state with the trainer, so a scheduler may have either.
        store: Where the gradients go.
        update_on_store: Whether the servers run the optimizer, or only sum the gradients. By
            default they run it wherever they can.
        codec: For dense gradients. Small parameters stay exact.
        pull_codec: For what comes back.
        prefix: Goes before each parameter's name to make its key.
        batch_size: The default of ``step``.
        sync_buffers: Whether the store's checkpoints hold the buffers, and in sync mode all ranks
            get rank 0's in each step.

    Raises:
        TypeError: ``optimizer`` or ``store`` is something else.
        ValueError: The optimizer does not fit the model, cannot run where it must, or has keys that
            another model is using.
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
        batch_size: float = 1,
        sync_buffers: bool = True,
    ) -> None:
        super().__init__(optimizer)
        if not isinstance(store, ParameterStore):
            raise TypeError(f"expected a thinwire.ParameterStore, not {type(store).__name__}")
        self.store, self.batch_size = store, _checked(batch_size)
        self._codecs = checked(codec), checked(pull_codec)
        self._all = trained_by(optimizer, model, store, prefix)
        self.update_on_store = updates_on_store(model, optimizer, store, self._all, update_on_store)
        self._steps = 0
        self._reduced: bool | None = None
        self._in_step = store.mode == "sync" and store.size > 1
        self._must_align = self._in_step

        if store._trainers.active:  # Writes since their last step must outlast the pull below.
            store.barrier()
            for trainer in store._trainers.active:
                trainer._write_changes()
            store.barrier()
        dense = {tensor: it.key for tensor, it in self._all.items() if it.table is None}
        init_keys(store, dense, for_values=self.update_on_store)
        keys = {tensor: it.key for tensor, it in self._all.items()}
        if earlier := HostedOptimizer.of(optimizer):
            stays = earlier.store is store and earlier.keys.items() <= keys.items()
            earlier.release(fetch=not (stays and self.update_on_store))

        if self.update_on_store:
            self._stored = StoredModel(model, store, dense, prefix, with_buffers=sync_buffers)
            unsaved = {t for t, it in self._all.items() if it.table and not it.table.persistent}
            self._hosted = HostedOptimizer(optimizer, store, keys, unsaved)
            self._hosted.tell_servers(1)
        else:
            store.set_optimizer(None, keys=list(dense.values()))
        each_step = sync_buffers and self._in_step
        self._replicas = Replicas([model], optimizer, store.group, sync_buffers=each_step)
        self._replicas.broadcast(0, also=model.parameters())
        if self.update_on_store:
            self._stored.mark()
            [loaded] = self._replicas.gather(any(map(has_stepped, optimizer.state.values())))
            self._hosted.hand_over(send=store.rank == loaded.argmax())
        store.barrier()
        store._trainers.add(self, keys.values())

    @optim.Optimizer.profile_hook_step
    def step(  # type: ignore[override]
        self, batch_size: float | Closure | None = None, closure: Closure | None = None
    ) -> Any:
        """Update by the sum of all workers' gradients, over ``batch_size``.

        If any gradient is not finite, or too large to add up, the whole update is skipped. A
        parameter for which no worker has a gradient is left alone.

        Args:
            batch_size: The divisor, by default the trainer's. The closure may stand here instead.
            closure: Computes the gradients, and returns the loss.

        Returns:
            The closure's loss, or without a closure whether all gradients were finite.

        Raises:
            ValueError: ``batch_size`` is not above 0, or the optimizer's parameters have changed.
            RuntimeError: In async mode, another rank has loaded frozen parameters that neither
                this rank nor the store has.
            PeerLostError: A server, or in sync mode a worker, has gone.
        """
        if callable(batch_size):
            batch_size, closure = None, batch_size
        divisor = _checked(self.batch_size if batch_size is None else batch_size)
        self._align_once()
        if closure and isinstance(self.optimizer, optim.LBFGS):
            return self.optimizer.step(lambda: self._evaluate(closure, divisor))
        with torch.enable_grad():
            loss = closure() if closure else None
        usable = self._unscale()
        self._check_groups()
        if self.update_on_store:
            finite = self._step_on_store(divisor, usable)
        else:
            self._reduced = self._exchange(usable)
            finite = self.update(divisor)
        return loss if closure else finite

    def reduce_gradients(self) -> bool:
        """The first half of ``step`` on the workers, after which the gradients are the sums.

        Returns:
            Whether all gradients were finite. If not, they are now NaN.

        Raises:
            RuntimeError: The store runs the update.
        """
        self._require_update_on_store(False)
        self._check_groups()
        self._align_once()
        self._reduced = self._exchange(usable=True)
        return self._reduced

    def update(self, batch_size: float | None = None) -> bool:
        """The second half of ``step`` on the workers.

        Args:
            batch_size: The divisor, by default the trainer's.

        Returns:
            Whether all gradients were finite, and so the optimizer has stepped.

        Raises:
            RuntimeError: The store runs the update, or ``reduce_gradients`` has not been called.
        """
        self._require_update_on_store(False)
        if self._reduced is None:
            raise RuntimeError("call reduce_gradients() before update()")
        self._divide_gradients(_checked(self.batch_size if batch_size is None else batch_size))
        finite, self._reduced = self._reduced, None
        if finite:
            with self._replicas.stepping():
                self.optimizer.step()
        return finite

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ValueError("add the group to the wrapped optimizer, and make a new trainer")

    def state_dict(self) -> dict[str, Any]:
        """Returns the wrapped optimizer's ``state_dict``, with what the servers hold for it."""
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load into the wrapped optimizer, and so into the servers. One rank may call it, or all.

        Args:
            state_dict: From a trainer, or from the same optimizer without one.

        Raises:
            ValueError: The state is for other parameters. Nothing has changed.
        """
        self.optimizer.load_state_dict(state_dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """``ParameterStore.save``, by one worker."""
        self._require_update_on_store(True)
        self.store.save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """``ParameterStore.load``, which also restores the model and the groups. A collective."""
        self._require_update_on_store(True)
        loaded = set(self.store.load(path))
        if missing := [trained.key for trained in self._all.values() if trained.key not in loaded]:
            raise ValueError(f"the checkpoint has nothing for {missing}, which stay as they were")

    def _before_save(self) -> None:
        if self.update_on_store:
            self._write_changes()
            self._stored.write_buffers()
            self._hosted.write_settings()

    def _after_load(self, keys: Collection[StoreKey]) -> None:
        if self.update_on_store:
            self._stored.pull(keys)
            self._hosted.restore_settings(keys)

    def _write_changes(self) -> None:
        if self.update_on_store:
            self._stored.write_changes(self._changed())

    def _changed(self) -> list[torch.Tensor]:
        # In async mode a slow worker's initialisation would undo the others' steps.
        is_late = self._steps == 0 and self.store.mode == "async" and self.store.rank != 0
        return [] if is_late else self._stored.changed()

    def _align_once(self) -> None:
        """The model may have been loaded or initialised after it was wrapped."""
        if self._must_align:
            self._must_align = False
            if self._replicas.align():  # The gradients belong to other weights.
                self.zero_grad()

    def _step_on_store(self, batch_size: float, usable: bool) -> bool:
        self._hosted.tell_servers(batch_size if self.store.mode == "sync" else 1)
        if self.store.mode == "async":  # The servers cannot know each worker's batch.
            self._divide_gradients(batch_size)
        _compat.mark_stepped(self.optimizer)
        with self._stored.stepping():
            return self._exchange(usable)

    def _evaluate(self, closure: Closure, batch_size: float) -> Any:
        """For L-BFGS, whose line search must see the same loss and gradients on all ranks."""
        loss = torch.as_tensor(closure()).detach().clone()
        self.reduce_gradients()
        self._reduced = None
        self._divide_gradients(batch_size)
        return self.store.group.all_reduce(loss) / batch_size

    def _divide_gradients(self, divisor: float) -> None:
        for tensor in self._all:
            if tensor.grad is not None and divisor != 1:
                tensor.grad /= divisor

    def _check_groups(self) -> None:
        if sum(len(group["params"]) for group in self.optimizer.param_groups) != len(self._all):
            raise ValueError("the optimizer has gained or lost parameters: make a new trainer")

    def _require_update_on_store(self, wanted: bool) -> None:
        if self.update_on_store and not wanted:
            raise RuntimeError(
                "the store runs the update: call step(), or pass update_on_store=False"
            )
        if wanted and not self.update_on_store:
            raise RuntimeError("the workers run the update: save the model and optimizer as usual")

    @torch.no_grad()
    def _exchange(self, usable: bool) -> bool:
        """Pushes the gradients and pulls the results, while the replicas compare themselves."""
        comparison = self._replicas.begin_step() if self._in_step else None
        if self.update_on_store:
            changed = self._changed()
            if changed and comparison:
                comparison.wait()  # Until then, a slow rank may still be saving the last step.
            self._stored.write_changes(changed)
            self.store._saves.begin_step(self._steps)
        self._steps += 1
        finite = push_and_pull(
            self.store,
            self._all.values(),
            self._codecs,
            update_on_store=self.update_on_store,
            usable=usable,
        )
        if comparison:
            self._replicas.end_step(comparison)
        return finite


def _checked(batch_size: float) -> float:
    if not 0 < batch_size < float("inf"):
        raise ValueError(f"batch_size must be above 0, not {batch_size}")
    return float(batch_size)
