"""Trains a model through a parameter store."""

import os
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import optim

from thinwire._codec.policies import Policy, as_policy
from thinwire._store.arguments import StoreKey
from thinwire._store.store import ParameterStore
from thinwire.torch import _compat
from thinwire.torch._delegating import DelegatingOptimizer
from thinwire.torch._replicas import Replicas, has_stepped
from thinwire.torch._store.gradients import push_and_pull
from thinwire.torch._store.parameters import trained_parameters, updates_on_store
from thinwire.torch._store.server_optimizer import ServerOptimizer
from thinwire.torch._store.stored_model import StoredModel, init_keys

Closure = Callable[[], Any]


class StoreTrainer(DelegatingOptimizer):
    """Wraps an optimizer, and steps on the sum of all workers' gradients, which a store adds up.

    Creating a trainer is a collective, which gives every rank the parameters and buffers of rank 0.
    Do not wrap the model in DDP.

    Args:
        model: The module that has the optimizer's parameters.
        optimizer: The optimizer to wrap. It shares its param groups and state with the trainer, so
            a scheduler may be given either.
        store: The store to which the gradients are pushed.
        update_on_store: Whether the servers run the optimizer, or only sum the gradients. By
            default they run it wherever they can, except for a single process with sparse gradients
            or a very large parameter.
        codec: The codec or policy for dense gradients, by default the store's. Small parameters
            stay exact.
        pull_codec: The codec or policy for the pulled parameters, or sums of gradients.
        prefix: Goes before each parameter's name to make its key.
        batch_size: The default divisor of ``step``.
        sync_buffers: Whether the store's checkpoints hold the buffers, and whether in sync mode all
            ranks get rank 0's buffers in each step.

    Attributes:
        optimizer: The wrapped optimizer.
        store: The store to which the gradients are pushed.
        batch_size: The default divisor of ``step``.
        update_on_store: Whether the servers run the optimizer.

    Raises:
        TypeError: ``optimizer`` or ``store`` has the wrong type.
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
        codec: "Policy | None" = None,
        pull_codec: Policy = "none",
        prefix: str = "",
        batch_size: float = 1,
        sync_buffers: bool = True,
    ) -> None:
        super().__init__(optimizer)
        if not isinstance(store, ParameterStore):
            raise TypeError(f"expected a thinwire.ParameterStore, not {type(store).__name__}")
        self.store, self.batch_size = store, _checked_batch_size(batch_size)
        self._codec = None if codec is None else as_policy(codec)
        self._pull_codec = as_policy(pull_codec)
        self._trained = trained_parameters(optimizer, model, store, prefix)
        self.update_on_store = updates_on_store(
            model, optimizer, store, self._trained, update_on_store
        )
        self._steps = 0
        self._reduced_finite: bool | None = None
        self._synchronized = store.mode == "sync" and store.size > 1
        self._needs_init_sync = self._synchronized

        # Send what the user has written since earlier trainers' last steps, before the pull below
        # overwrites it.
        if store._trainers.active:
            store.barrier()
            for trainer in store._trainers.active:
                trainer._write_changes()
            store.barrier()
        dense = {
            tensor: param.key for tensor, param in self._trained.items() if param.table is None
        }
        init_keys(store, dense, for_values=self.update_on_store)
        keys = {tensor: param.key for tensor, param in self._trained.items()}
        if earlier := ServerOptimizer.of(optimizer):
            same_servers = earlier.store is store and earlier.keys.items() <= keys.items()
            earlier.release(fetch=not (same_servers and self.update_on_store))

        if self.update_on_store:
            self._stored_model = StoredModel(model, store, dense, prefix, with_buffers=sync_buffers)
            unsaved = {
                t
                for t, param in self._trained.items()
                if param.table and not param.table.persistent
            }
            self._server_optimizer = ServerOptimizer(optimizer, store, keys, unsaved)
            self._server_optimizer.send_settings(1)
        else:
            store.set_optimizer(None, keys=list(dense.values()))
        each_step = sync_buffers and self._synchronized
        self._replicas = Replicas([model], optimizer, store.group, sync_buffers=each_step)
        self._replicas.broadcast(0, also=model.parameters())
        if self.update_on_store:
            self._stored_model.mark_synced()
            [loaded] = self._replicas.gather_flags(any(map(has_stepped, optimizer.state.values())))
            self._server_optimizer.move_state_to_servers(send=store.rank == loaded.argmax())
        store.barrier()
        store._trainers.add(self, keys.values())

    @optim.Optimizer.profile_hook_step
    def step(  # type: ignore[override]
        self, batch_size: float | Closure | None = None, closure: Closure | None = None
    ) -> Any:
        """Update by the sum of all workers' gradients, divided by ``batch_size``.

        In async mode, the update is by this worker's gradients alone. If any gradient is not
        finite, or too large to add up, the whole update is skipped. A parameter for which no worker
        has a gradient is left alone.

        Args:
            batch_size: The divisor, by default the trainer's. The closure may be passed here
                instead.
            closure: Computes the gradients, and returns the loss.

        Returns:
            The closure's loss, or without a closure whether all gradients were finite.

        Raises:
            ValueError: ``batch_size`` is not above 0, or the optimizer's parameters have changed.
            RuntimeError: In async mode, another rank has loaded frozen parameters that neither this
                rank nor the store has.
            PeerLostError: A server, or in sync mode a worker, is lost.
        """
        if callable(batch_size):
            batch_size, closure = None, batch_size
        divisor = _checked_batch_size(self.batch_size if batch_size is None else batch_size)
        self._init_sync_once()
        if closure and isinstance(self.optimizer, optim.LBFGS):
            return self.optimizer.step(lambda: self._evaluate(closure, divisor))
        with torch.enable_grad():
            loss = closure() if closure else None
        locally_finite = self._unscale()
        self._check_groups()
        if self.update_on_store:
            finite = self._step_on_store(divisor, locally_finite)
        else:
            self._reduced_finite = self._push_and_pull(locally_finite)
            finite = self.update(divisor)
        return loss if closure else finite

    def reduce_gradients(self) -> bool:
        """Replace each gradient with its sum over all workers.

        This is the first half of ``step`` when the workers run the optimizer. The sums can be
        clipped before ``update``.

        Returns:
            Whether all gradients were finite. If not, the gradients are now NaN.

        Raises:
            RuntimeError: The store runs the update.
            ValueError: The optimizer's parameters have changed.
            PeerLostError: A server or a worker is lost.
        """
        self._require_update_on_store(False)
        self._check_groups()
        self._init_sync_once()
        self._reduced_finite = self._push_and_pull(locally_finite=True)
        return self._reduced_finite

    def update(self, batch_size: float | None = None) -> bool:
        """Divide the summed gradients by ``batch_size``, and run the wrapped optimizer.

        This is the second half of ``step`` when the workers run the optimizer.

        Args:
            batch_size: The divisor, by default the trainer's.

        Returns:
            Whether all gradients were finite, and so the optimizer has stepped.

        Raises:
            RuntimeError: The store runs the update, or ``reduce_gradients`` has not been called.
            ValueError: ``batch_size`` is not above 0.
        """
        self._require_update_on_store(False)
        if self._reduced_finite is None:
            raise RuntimeError("call reduce_gradients() before update()")
        self._divide_gradients(
            _checked_batch_size(self.batch_size if batch_size is None else batch_size)
        )
        finite, self._reduced_finite = self._reduced_finite, None
        if finite:
            with self._replicas.stepping():
                self.optimizer.step()
        return finite

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuse a new param group. Add it to the wrapped optimizer, and make a new trainer.

        Args:
            param_group: Not used.

        Raises:
            ValueError: Always.
        """
        raise ValueError("add the group to the wrapped optimizer, and make a new trainer")

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped optimizer's ``state_dict``. Call it before the store closes.

        Returns:
            The state in PyTorch's layout, including the state that the servers hold.

        Raises:
            PeerLostError: A server is lost.
        """
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the wrapped optimizer's state, also on the servers. One rank may call it, or all.

        Args:
            state_dict: The state of a trainer, or of the same optimizer without a trainer.

        Raises:
            ValueError: The state is for other parameters. Nothing has changed.
        """
        self.optimizer.load_state_dict(state_dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the store's checkpoint, as ``ParameterStore.save`` does. One worker calls it.

        Args:
            path: The file.

        Raises:
            RuntimeError: The workers run the update, so the store has no model to save.
            Error: As for ``ParameterStore.save``.
        """
        self._require_update_on_store(True)
        self.store.save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Load a checkpoint into the store, the model and the param groups. A collective.

        Args:
            path: The file, which only rank 0 reads.

        Raises:
            RuntimeError: The workers run the update.
            ValueError: The checkpoint does not fit, or lacks a parameter. In the second case its
                other keys have been loaded.
            Error: As for ``ParameterStore.load``.
        """
        self._require_update_on_store(True)
        loaded = set(self.store.load(path))
        if missing := [
            trained.key for trained in self._trained.values() if trained.key not in loaded
        ]:
            raise ValueError(f"the checkpoint has nothing for {missing}, which stay as they were")

    def _before_save(self) -> None:
        if self.update_on_store:
            self._write_changes()
            self._stored_model.write_buffers()
            self._server_optimizer.write_settings()

    def _after_load(self, keys: Collection[StoreKey]) -> None:
        if self.update_on_store:
            self._stored_model.pull(keys)
            self._server_optimizer.restore_settings(keys)

    def _write_changes(self) -> None:
        if self.update_on_store:
            self._stored_model.write_changes(self._changed())

    def _changed(self) -> list[torch.Tensor]:
        # In async mode a slow worker's initialisation would undo the others' steps.
        skip_first = self._steps == 0 and self.store.mode == "async" and self.store.rank != 0
        return [] if skip_first else self._stored_model.changed()

    def _init_sync_once(self) -> None:
        """Makes the replicas equal before the first step, as the user may have changed them."""
        if self._needs_init_sync:
            self._needs_init_sync = False
            if self._replicas.synchronize():  # The gradients were computed with the old weights.
                self.zero_grad()

    def _step_on_store(self, batch_size: float, locally_finite: bool) -> bool:
        self._server_optimizer.send_settings(batch_size if self.store.mode == "sync" else 1)
        if self.store.mode == "async":  # The servers cannot know each worker's batch size.
            self._divide_gradients(batch_size)
        _compat.mark_stepped(self.optimizer)
        with self._stored_model.stepping():
            return self._push_and_pull(locally_finite)

    def _evaluate(self, closure: Closure, batch_size: float) -> Any:
        """Evaluates the closure for L-BFGS, whose line search needs equal results on all ranks."""
        loss = torch.as_tensor(closure()).detach().clone()
        self.reduce_gradients()
        self._reduced_finite = None
        self._divide_gradients(batch_size)
        return self.store.group.all_reduce(loss) / batch_size

    def _divide_gradients(self, divisor: float) -> None:
        for tensor in self._trained:
            if tensor.grad is not None and divisor != 1:
                tensor.grad /= divisor

    def _check_groups(self) -> None:
        if sum(len(group["params"]) for group in self.optimizer.param_groups) != len(self._trained):
            raise ValueError("the optimizer has gained or lost parameters: make a new trainer")

    def _require_update_on_store(self, wanted: bool) -> None:
        if self.update_on_store and not wanted:
            raise RuntimeError(
                "the store runs the update: call step(), or pass update_on_store=False"
            )
        if wanted and not self.update_on_store:
            raise RuntimeError("the workers run the update: save the model and optimizer as usual")

    @torch.no_grad()
    def _push_and_pull(self, locally_finite: bool) -> bool:
        """Pushes the gradients and pulls the results, while the ranks check for user writes."""
        comparison = self._replicas.begin_step() if self._synchronized else None
        if self.update_on_store:
            changed = self._changed()
            if changed and comparison:
                comparison.wait()  # Until then, a slow rank may still be saving the last step.
            self._stored_model.write_changes(changed)
            self.store._save_schedule.begin_step(self._steps)
        elif self.store._save_schedule.periodic and list(self.store._trainers.active) == [self]:
            raise RuntimeError(
                "the workers run the update, so save_every has nothing to save: save the model and "
                "optimizer as usual"
            )
        self._steps += 1
        finite = push_and_pull(
            self.store,
            self._trained.values(),
            (self.store.codec if self._codec is None else self._codec, self._pull_codec),
            update_on_store=self.update_on_store,
            locally_finite=locally_finite,
        )
        if comparison:
            self._replicas.end_step(comparison)
        return finite


def _checked_batch_size(batch_size: float) -> float:
    if not 0 < batch_size < float("inf"):
        raise ValueError(f"batch_size must be above 0, not {batch_size}")
    return float(batch_size)
