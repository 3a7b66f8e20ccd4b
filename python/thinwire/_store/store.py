"""``ParameterStore``, a worker's handle on the parameter server."""

import contextlib
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict

from thinwire import _core
from thinwire._base import state_dicts
from thinwire._base.arguments import (
    Output,
    Tensor,
    as_codec,
    as_int,
    check_choice,
    export,
    is_torch,
)
from thinwire._codec.policies import Policy, Role, TensorInfo, as_policy, use
from thinwire._collective.group import Group, Work, check_group, open_stores
from thinwire._errors import Error
from thinwire._store.arguments import (
    Keys,
    StoreKey,
    as_key,
    as_keys,
    as_rows,
    as_settings,
    distinct_rows,
    dtype_name,
    group_by_key,
    is_sparse,
    may_overwrite_unsent,
    new_output,
    rows_of_sparse,
)
from thinwire._store.calls import CallTracker
from thinwire._store.checkpoints import SaveSchedule, TrainerRegistry
from thinwire._store.servers import with_dedicated_servers

_MAX_QUEUED_WHILE_BLOCKED = 8 << 20
"""A caller that waits anyway needs no long queue, and a short one stays in the cache."""


@dataclass(frozen=True)
class KeyInfo:
    """A description of one key of a ``ParameterStore``.

    Attributes:
        dtype: The name of the value's dtype, such as ``"float32"``.
        shape: The value's shape.
        servers: The ranks that hold the key's shards. Dedicated servers are numbered after the
            workers.
        pushes: The number of this worker's pushes of the key.
    """

    dtype: str
    shape: tuple[int, ...]
    servers: tuple[int, ...]
    pushes: int


class StoreStats(TypedDict):
    """One worker's totals for a ``ParameterStore``.

    The byte counts include all other traffic of the store's group with the servers' ranks.

    Attributes:
        skipped: Pushes whose update was skipped, because it was not finite or too large to add up.
        bytes_sent: Bytes sent to the servers.
        bytes_received: Bytes received from the servers.
    """

    skipped: int
    bytes_sent: int
    bytes_received: int


class ParameterStore:
    """A parameter server: workers push gradients, servers update the values, and workers pull them.

    Creating a store is a collective. A key is a string or an integer. Most calls take one key or a
    list of keys, and for each key a tensor or a list of tensors.

    A call that fails leaves the store usable. Besides the errors that each method lists, a call
    raises ``TypeError`` for a key, a tensor or a codec of the wrong type, ``ValueError`` if a codec
    is invalid or the store is closed, ``PeerLostError`` if a server or a worker that it needs is
    lost, and ``TimeoutError`` after the group's timeout with no progress. A push's error is raised
    by its ``Work``, and by the next push or pull of its key or the next ``wait``.

    Args:
        group: The workers.
        mode: With ``"sync"``, a key is updated once all workers have pushed it, by the sum of their
            gradients. With ``"async"``, each push is an update.
        staleness: For async mode. A pull waits while its worker is more than this many pushes ahead
            of another. By default there is no bound.
        servers: The ranks of ``group`` that hold the values. By default the job's dedicated
            servers, or else all ranks.
        shard_above: A value with at least this many elements is sharded over the servers.

    Attributes:
        group: The workers.
        mode: ``"sync"`` or ``"async"``.
        rank: This worker's rank.
        size: The number of workers.
        codec: The codec or policy of the pushes that name none. It begins as ``"none"``.
        servers: The ranks of the servers. Dedicated servers are numbered after the workers.

    Raises:
        TypeError: ``group`` is not a ``Group``.
        ValueError: An option is out of range, or ``staleness`` is given in sync mode.
        MismatchError: The workers passed different options.
    """

    def __init__(
        self,
        group: Group,
        mode: Literal["sync", "async"] = "sync",
        *,
        staleness: int | None = None,
        servers: Iterable[int] | None = None,
        shard_above: int = 1_000_000,
    ) -> None:
        check_group(group)
        check_choice("mode", mode, ("sync", "async"))
        ranks = None if servers is None else [as_int(rank) for rank in servers]
        if ranks == [] or min(as_int(staleness or 0), operator.index(shard_above)) < 0:
            raise ValueError("a store needs a server, and staleness and shard_above are from 0 up")
        self.group, self.mode, self.rank, self.size = group, mode, group.rank, group.size
        self._server_group = (ranks is None and with_dedicated_servers(group)) or group
        self._core = _core.Store(
            self._server_group._core,
            mode == "sync",
            staleness,
            group.size,
            ranks or [],
            shard_above,
        )
        self.servers = tuple(self._core.servers())
        self.codec = as_policy("none")
        self._calls = CallTracker(self._server_group)
        self._may_lack_optimizer = mode == "async"
        self._save_schedule, self._trainers = SaveSchedule(), TrainerRegistry()
        self._calls.run([self._core.ready()])
        open_stores.append(self)

    def keys(self) -> list[StoreKey]:
        """List the store's keys.

        Returns:
            Every key that has been initialised or loaded.
        """
        return _parse_keys(self._core.keys())

    def __contains__(self, key: StoreKey) -> bool:
        return as_key(key) in self.keys()

    def info(self, key: StoreKey) -> KeyInfo:
        """Describe a key.

        Args:
            key: The key.

        Returns:
            The key's dtype, shape and servers, and this worker's count of pushes.

        Raises:
            ValueError: The key is unknown.
        """
        dtype, shape, servers, pushes = self._core.info(as_key(key))
        return KeyInfo(dtype, tuple(shape), tuple(servers), pushes)

    def init(self, key: Keys, x: Tensor | Sequence[Tensor]) -> None:
        """Create keys with rank 0's values, which also fix their shapes and dtypes. A collective.

        Args:
            key: One key, or a list.
            x: One tensor for each key. It is stored exactly.

        Raises:
            ValueError: A key exists already, has several tensors, or has a boolean tensor.
            MismatchError: The workers passed different shapes or dtypes.
            Error: A server has no memory for its shard.
        """
        items = group_by_key(key, x)
        if any(len(tensors) > 1 for _, tensors in items):
            raise ValueError("a key begins with one value")
        if len(items) > 1 and (taken := {name for name, _ in items} & set(self.keys())):
            raise ValueError(f"the store already has key {taken.pop()!r}")
        values = [(name, export(x.to_dense() if is_sparse(x) else x)) for name, [x] in items]
        self._calls.run(self._core.init(*item) for item in values)

    def init_normal(
        self, key: StoreKey, shape: Sequence[int], *, std: float = 1.0, dtype: Any = "float32"
    ) -> None:
        """Create a key with normal values that the servers draw. A collective.

        Use it for a table that no worker can hold.

        Args:
            key: The new key.
            shape: The value's shape.
            std: The standard deviation. The mean is 0.
            dtype: The value's dtype, from PyTorch or NumPy or by name.

        Raises:
            ValueError: The key exists already, the shape is invalid, the dtype is boolean, ``std``
                is negative or not finite, or ``std`` is not 0 for an integer dtype.
            MismatchError: The workers passed different arguments.
            Error: A server has no memory for its shard.
        """
        lengths = [operator.index(length) for length in shape]
        self._calls.run([self._core.init_normal(as_key(key), dtype_name(dtype), lengths, std)])

    def set_codec(self, codec: Policy) -> None:
        """Set the codec of this worker's later pushes, including those of its trainers and tables.

        A push that names a codec uses that one instead. Pulls stay exact unless they name one.

        Args:
            codec: The codec or policy for gradients.

        Raises:
            ValueError: The codec is invalid.
        """
        self.codec = as_policy(codec)

    def push(
        self,
        key: Keys,
        grad: Tensor | Sequence[Tensor],
        codec: "Policy | None" = None,
        *,
        priority: int = 0,
        step: int | None = None,
    ) -> Work:
        """Push gradients. The call returns once they are encoded, and the tensors can be reused.

        It blocks while eight pushes of the key are in flight. With error feedback, it waits for the
        key's previous push. It also waits while over 96 MiB of one gradient are on their way, or
        more if a long link needs that.

        Args:
            key: One key, or a list.
            grad: For each key a tensor, or a list of tensors whose sum is pushed. A sparse COO
                tensor is pushed as rows.
            codec: The codec or policy for the gradient. By default that of ``set_codec``.
            priority: Messages of a higher priority are sent first.
            step: If this is no higher than the key's last step, the push is a retry, and is
                ignored.

        Returns:
            A ``Work`` that ends with the update, and says whether the update was applied. The whole
            update is skipped if a gradient is not finite, or too large to add up.

        Raises:
            TypeError: A sparse tensor is not COO with one sparse dimension, or its key also has a
                dense tensor.
            ValueError: A key is unknown, a tensor does not fit its key, or in async mode the key
                has no optimizer.
            Error: An earlier push of the key has failed.
        """
        return self._push_all(key, grad, codec, priority, step)

    def push_rows(
        self,
        key: StoreKey,
        ids: Tensor,
        values: Tensor,
        codec: "Policy | None" = None,
        *,
        priority: int = 0,
        step: int | None = None,
    ) -> Work:
        """Like ``push``, for a gradient that is zero except in some rows.

        Args:
            key: One key.
            ids: The row ids, in any order. The values of repeated ids are added.
            values: One row for each id.
            codec: The codec or policy for the rows. By default that of ``set_codec``.
            priority: Messages of a higher priority are sent first.
            step: As in ``push``.

        Returns:
            A ``Work`` that ends with the update, and says whether the update was applied.

        Raises:
            TypeError: ``ids`` are not numbers, or ``values`` is not one tensor.
            ValueError: The key is unknown, an id is out of range, ``values`` does not fit, or in
                async mode the key has no optimizer.
            Error: An earlier push of the key has failed.
        """
        return self._calls.work_for_pushes(
            [self._push_rows(key, ids, values, codec, priority, step)]
        )

    def pull(
        self,
        key: Keys,
        out: Tensor | Sequence[Tensor] = None,
        codec: Policy = "none",
        *,
        priority: int = 0,
        async_op: bool = False,
    ) -> Any:
        """Fetch the values of keys, after this worker's earlier pushes of those keys.

        Args:
            key: One key, or a list.
            out: For each key a tensor to fill, or a list of tensors. By default new NumPy arrays.
            codec: The codec or policy for the values. A lossy codec encodes the difference from
                this worker's last such pull, so errors do not add up.
            priority: Messages of a higher priority are sent first.
            async_op: Whether to return a ``Work`` at once.

        Returns:
            ``out`` or the new arrays, or with ``async_op`` a ``Work`` whose ``wait`` returns them.

        Raises:
            TypeError: A tensor of ``out`` is sparse.
            ValueError: A key is unknown, or a tensor is read-only or does not fit its key.
        """
        if out is None:
            allocated = [
                new_output(info.shape, info.dtype) for info in map(self.info, as_keys(key))
            ]
            out = (
                allocated[0] if isinstance(key, str) or not isinstance(key, Sequence) else allocated
            )
        starts, finish = self._prepare_pulls(key, out, codec, priority)
        return self._calls.run((start() for start in starts.values()), finish, async_op, [*starts])

    def pull_rows(
        self,
        key: StoreKey,
        ids: Tensor,
        codec: Policy = "none",
        *,
        dtype: Any = None,
        priority: int = 0,
        async_op: bool = False,
    ) -> Any:
        """Fetch some rows of a value, after this worker's earlier pushes of the key.

        Args:
            key: One key.
            ids: The row ids, in any shape and order. They may repeat.
            codec: The codec or policy for the rows. It must have no error feedback.
            dtype: The dtype of the returned rows. By default the key's.
            priority: Messages of a higher priority are sent first.
            async_op: Whether to return a ``Work`` at once.

        Returns:
            A pair of the distinct ids, flat and sorted, and their rows, or with ``async_op`` a
            ``Work`` whose ``wait`` returns the pair. If ``ids`` is a PyTorch tensor, both are
            tensors on its device. Otherwise both are NumPy arrays.

        Raises:
            TypeError: ``ids`` are not numbers.
            ValueError: The key is unknown, an id is out of range, or the codec has error feedback.
        """
        future, rows, values = self._pull_rows(key, ids, codec, dtype, priority)
        return self._calls.run([future], lambda: (rows, values), async_op, [as_key(key)])

    def pull_sparse(
        self,
        key: StoreKey,
        ids: Tensor,
        codec: Policy = "none",
        *,
        priority: int = 0,
        async_op: bool = False,
    ) -> Any:
        """Like ``pull_rows``, but return the rows as a sparse PyTorch tensor.

        Args:
            key: One key.
            ids: The row ids, in any shape and order. They may repeat.
            codec: The codec or policy for the rows. It must have no error feedback.
            priority: Messages of a higher priority are sent first.
            async_op: Whether to return a ``Work`` at once.

        Returns:
            A coalesced COO tensor with the key's shape and dtype, or with ``async_op`` a ``Work``
            whose ``wait`` returns it. It is on the device of ``ids``, and its other rows are zero.

        Raises:
            ImportError: PyTorch is not installed.
            TypeError: ``ids`` are not numbers.
            ValueError: The key is unknown, an id is out of range, or the codec has error feedback.
        """
        import torch

        ids = ids if is_torch(ids) else torch.from_numpy(as_rows(ids).copy())
        future, rows, values = self._pull_rows(key, ids, codec, None, priority)
        options: dict[str, Any] = {"is_coalesced": True, "check_invariants": False}
        finish = partial(
            torch.sparse_coo_tensor, rows[None], values, self.info(key).shape, **options
        )
        return self._calls.run([future], finish, async_op, [as_key(key)])

    def pushpull(
        self,
        key: Keys,
        grad: Tensor | Sequence[Tensor],
        codec: "Policy | None" = None,
        *,
        out: Tensor | Sequence[Tensor] = None,
        pull_codec: Policy = "none",
        priority: int = 0,
        async_op: bool = False,
    ) -> Any:
        """Push gradients and pull the updated values, in one round trip.

        Args:
            key: One key, or a list.
            grad: As in ``push``.
            codec: The codec or policy for the gradients. By default that of ``set_codec``.
            out: As in ``pull``. By default the values overwrite ``grad``.
            pull_codec: The codec or policy for the values.
            priority: Messages of a higher priority are sent first.
            async_op: Whether to return a ``Work`` once the gradients are encoded.

        Returns:
            The filled tensors, or with ``async_op`` a ``Work`` whose ``wait`` returns them.

        Raises:
            TypeError: An output is sparse.
            ValueError: As for ``push`` and ``pull``.
        """
        out = grad if out is None else out
        starts, finish = self._prepare_pulls(key, out, as_policy(pull_codec), priority)
        keys, outs = [*starts], dict(group_by_key(key, out))
        for tensors in outs.values():
            for tensor in tensors:
                _core.check_writable(export(tensor))
        early: list[_core.Future] = []

        def pull_early(name: StoreKey) -> None:
            if self._may_lack_optimizer:
                return  # A push that is refused must leave its gradient as it is.
            if not may_overwrite_unsent(name, outs[name], group_by_key(key, grad)):
                early.append(starts.pop(name)())

        def futures() -> Iterator[_core.Future]:
            limit = None if async_op else _MAX_QUEUED_WHILE_BLOCKED
            try:
                self._push_all(key, grad, codec, priority, None, limit, pull_early)
            finally:
                yield from early
            yield from (start() for start in starts.values())

        return self._calls.run(futures(), finish, async_op, keys)

    def broadcast(
        self, key: Keys, x: Tensor | Sequence[Tensor], out: Any = None, *, priority: int = 0
    ) -> Any:
        """Create keys with rank 0's values, and pull those values on every worker. A collective.

        Args:
            key: One new key, or a list.
            x: As in ``init``.
            out: As in ``pull``. By default the values overwrite ``x``.
            priority: The priority of the pull.

        Returns:
            The filled tensors.

        Raises:
            ValueError: As for ``init`` and ``pull``.
            MismatchError: The workers passed different shapes or dtypes.
        """
        self.init(key, x)
        result = self.pull(key, x if out is None else out, priority=priority)
        # Otherwise a fast worker's push could precede a slow worker's pull.
        if self.mode == "async":
            self.barrier()
        return result

    def set_optimizer(self, name: str | None, *, keys: Keys | None = None, **settings: Any) -> None:
        """Set the optimizer that the servers run, after this worker's earlier pushes.

        ``"sgd"``, ``"adam"``, ``"adamw"`` and ``"adagrad"`` take the settings of ``torch.optim``,
        and also ``rescale``, ``clip`` and ``lazy``. ``"add"`` adds ``rescale`` times the gradient.
        With ``None``, the gradient replaces the value. Optimizer state is kept while the kind of
        optimizer stays the same.

        One worker's call holds for all workers. If several make the same call between two barriers,
        only the first counts. So a slow worker that runs the same script does not undo a fast
        worker's later calls, however many steps each has taken.

        Args:
            name: The optimizer's name, or None.
            keys: The keys that use the optimizer. By default all keys, including later ones.
            **settings: The settings that differ from the optimizer's defaults.

        Raises:
            ValueError: The name, a key or a setting is unknown, or a setting is out of range.
            TypeError: The name is not a string, or a setting is not a number.
        """
        if not isinstance(name, str | None):
            raise TypeError(
                f"an optimizer goes by its name, such as 'sgd', not {type(name).__name__}"
            )
        if (chosen := [] if keys is None else as_keys(keys)) or keys is None:
            kind = "none" if name is None else name.lower()
            self._calls.run([self._core.set_optimizer(kind, as_settings(settings), chosen)])
            self._may_lack_optimizer &= kind == "none"

    def update_optimizer(self, *, keys: Keys | None = None, **settings: Any) -> None:
        """Change some settings of the current optimizers, and keep their other settings.

        Args:
            keys: The keys whose optimizers change. By default all keys.
            **settings: The new settings, such as ``lr``.

        Raises:
            ValueError: A key or a setting is unknown, or a setting is out of range.
            TypeError: A setting is not a number.
        """
        if (chosen := [] if keys is None else as_keys(keys)) or keys is None:
            self._calls.run([self._core.update_optimizer(as_settings(settings), chosen)])

    def wait(self) -> None:
        """Wait for the updates of all of this worker's pushes.

        Raises:
            Error: A push has failed. The first such push's own error is raised.
        """
        self._calls.run([], after_pushes_of=list(self._calls.pushes))

    def barrier(self) -> None:
        """Call ``wait``, and then wait for all workers, or in async mode for those that remain.

        Raises:
            MismatchError: Another worker called a different collective of the store.
        """
        self.wait()
        self._calls.run([self._core.barrier()])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all values, optimizers and optimizer state to a file, which is replaced atomically.

        One worker calls it, and the others need not stop. The file reflects each of their pushes
        wholly or not at all.

        Args:
            path: The file. Symbolic links are followed, and an existing file keeps its permissions.

        Raises:
            Error: The file cannot be written, or a failed synchronous round has left a key half
                updated. The old file stays as it was.
            PeerLostError: A server is lost.
        """
        self.wait()
        for trainer in self._trainers.active:
            trainer._before_save()
        self._core.save(os.fsencode(path))

    def save_every(self, path: str | os.PathLike[str], steps: int | None) -> None:
        """Make rank 0 call ``save`` periodically.

        With a ``StoreTrainer``, the trainer's steps are counted. Otherwise a step begins with a
        push of the key that has had the most pushes.

        Args:
            path: The file, which each save replaces.
            steps: The number of steps between saves, or None to stop saving.

        Raises:
            ValueError: ``steps`` is below 1, or on rank 0 the file's folder does not exist.
        """
        if steps is not None and operator.index(steps) < 1:
            raise ValueError("steps is from 1 up, or None to stop")
        if steps and self.rank == 0 and not Path(path).absolute().parent.is_dir():
            raise ValueError(f"there is no folder for the checkpoint {os.fspath(path)!r}")
        self._save_schedule.periodic = (
            (partial(self.save, path), steps) if steps and self.rank == 0 else None
        )

    def load(self, path: str | os.PathLike[str]) -> list[StoreKey]:
        """Load a checkpoint that ``save`` wrote, with any number of servers. A collective.

        Keys that the store lacks are created. If the file is damaged or does not fit, nothing
        changes.

        Args:
            path: The file, which only rank 0 reads.

        Returns:
            The file's keys.

        Raises:
            DecodeError: The file is damaged.
            ValueError: A key has another dtype or shape in the store than in the file.
            Error: The file cannot be read.
        """
        self.wait()
        keys = _parse_keys(self._core.load(os.fsencode(path)))
        self._trainers.after_load(keys)
        if self._trainers.active:  # No later write or step may change what a slow rank pulls.
            self.barrier()
        return keys

    def state_dict(self) -> dict[str, Any]:
        """Return this worker's codec state, after waiting for its pushes.

        Each worker saves its own state. The values and optimizers are in the file of ``save``.

        Returns:
            The error-feedback residuals, and the references of lossy pulls.

        Raises:
            Error: An earlier push has failed.
        """
        self.wait()
        return state_dicts.pack("ParameterStore", *self._core.save_state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore this worker's codec state. The keys must already exist.

        Args:
            state: What ``state_dict`` returned on the same rank.

        Raises:
            TypeError: ``state`` is not a mapping.
            ValueError: The state is another rank's or has an unknown key, or a pull is in flight.
            DecodeError: The state is damaged, or does not come from a ``ParameterStore``.
        """
        self.wait()
        self._core.load_state(*state_dicts.unpack(state, "ParameterStore"))

    def stats(self) -> StoreStats:
        """Return this worker's totals.

        Returns:
            The count of skipped pushes, and the bytes exchanged with the servers.

        Raises:
            Error: An earlier push has failed, and no call has reported it yet.
        """
        for key in list(self._calls.pushes):
            self._calls.report(key)
        traffic = self._server_group.stats()
        return StoreStats(
            skipped=self._calls.skipped,
            bytes_sent=sum(traffic["bytes_sent_to"][rank] for rank in self.servers),
            bytes_received=sum(traffic["bytes_received_from"][rank] for rank in self.servers),
        )

    def close(self) -> None:
        """Finish this worker's calls, and leave the store.

        A worker that is also a server goes on serving until all workers have left. Closing the
        group, or a normal exit, also closes the store. So does the end of a ``with`` block, unless
        the block raises.

        Raises:
            Error: An earlier push has failed. The store is closed nonetheless.
        """
        try:
            self.wait()
        finally:
            self._begin_leaving()()

    def __enter__(self) -> "ParameterStore":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()

    def __deepcopy__(self, memo: object) -> "ParameterStore":
        return self  # A copy of a model shares its tables.

    def _begin_leaving(self) -> Callable[[], None]:
        """Starts to close the store, and returns a function that waits until it is closed."""
        futures = []
        if self in open_stores:
            open_stores.remove(self)
            self._save_schedule, self._trainers = SaveSchedule(), TrainerRegistry()
            futures.append(self._core.close())

        def finish() -> None:
            with contextlib.suppress(Error):  # The other ranks have been told, or are lost.
                self._calls.run(futures)

        return finish

    def _check_tensors(self, key: StoreKey, tensors: list[Tensor]) -> None:
        """Checks shapes and dtypes first, so that one bad tensor stops a call on several keys."""
        info = self.info(key)
        for x in tensors:
            dtype, shape = (dtype_name(x.dtype), x.shape) if is_torch(x) else _core.describe(x)
            if tuple(shape) != info.shape or (
                dtype != info.dtype and not ("float" in dtype and "float" in info.dtype)
            ):
                raise ValueError(
                    f"key {key!r} is {info.dtype}{list(info.shape)}, not {dtype}{list(shape)}"
                )

    def _choose_codec(self, key: StoreKey, policy: "Policy | None", role: Role) -> _core.Codec:
        policy = self.codec if policy is None and role == "gradient" else policy
        if not callable(policy):
            return as_codec(policy)
        info = self.info(key)
        return use(policy, TensorInfo(info.shape, info.dtype, key, role=role))

    def _push_all(
        self,
        key: Keys,
        grad: Tensor | Sequence[Tensor],
        codec: "Policy | None",
        priority: int,
        step: int | None = None,
        max_queued_bytes: int | None = None,
        before_waiting: Callable[[StoreKey], None] | None = None,
    ) -> Work:
        items = group_by_key(key, grad)
        for name, tensors in items:
            self._check_tensors(name, tensors)
        sparse = {name: rows_of_sparse(xs) for name, xs in items if any(map(is_sparse, xs))}

        def track(name: StoreKey, push: _core.Push) -> None:
            self._calls.track(name, push)  # The push goes on even if its wait is interrupted.
            if before_waiting:
                before_waiting(name)

        pushes = []
        for name, tensors in items:
            if name in sparse:
                pushes.append(self._push_rows(name, *sparse[name], codec, priority, step))
                continue
            views, chosen = list(map(export, tensors)), self._choose_codec(name, codec, "gradient")
            pacing = max_queued_bytes, partial(track, name)
            start = partial(self._core.push, name, views, chosen, as_int(priority), step, *pacing)
            pushes.append(self._push(name, start, step))
        return self._calls.work_for_pushes(pushes)

    def _prepare_pulls(
        self, key: Keys, out: Any, codec: Policy, priority: int
    ) -> tuple[dict[StoreKey, Callable[[], _core.Future]], Callable[[], Any]]:
        """Returns a call that starts each key's pull, and one that then returns ``out``."""
        starts: dict[StoreKey, Callable[[], _core.Future]] = {}
        outputs = []
        for name, tensors in group_by_key(key, out):
            if any(map(is_sparse, tensors)):
                raise TypeError(
                    "a pull needs a dense out: for some rows, use pull_sparse or pull_rows"
                )
            self._check_tensors(name, tensors)
            outputs += (key_outputs := [Output(tensor) for tensor in tensors])
            views = [output.export() for output in key_outputs]
            chosen = self._choose_codec(name, codec, "parameter")
            starts[name] = partial(self._core.pull, name, views, chosen, as_int(priority))

        def finish() -> Any:
            for output in outputs:
                output.finish()
            return out

        return starts, finish

    def _pull_rows(
        self, key: StoreKey, ids: Tensor, codec: Policy, dtype: Any, priority: int
    ) -> tuple[_core.Future, Tensor, Tensor]:
        """Starts a pull, and returns it with the distinct ids and the tensor that it will fill."""
        info, rows = self.info(key), distinct_rows(ids)
        name = info.dtype if dtype is None else dtype_name(dtype)
        values = new_output((len(rows), *info.shape[1:]), name, ids)
        chosen = self._choose_codec(key, codec, "parameter")
        future = self._core.pull_rows(as_key(key), rows, export(values), chosen, as_int(priority))
        row_ids = new_output((0,), "int64", ids).new_tensor(rows) if is_torch(ids) else rows
        return future, row_ids, values

    def _push_rows(
        self,
        key: StoreKey,
        ids: Tensor,
        values: Tensor,
        codec: "Policy | None",
        priority: int,
        step: int | None,
        needs_optimizer: bool = False,
    ) -> _core.Push:
        if isinstance(values, list | tuple | None):
            raise TypeError("values is one tensor, with a row for each id")
        key, rows = as_key(key), as_rows(ids)
        id_shape = tuple(getattr(ids, "shape", (0,)))
        if len(id_shape) != 1 and tuple(values.shape[: len(id_shape)]) == id_shape:
            values = values.reshape(len(rows), *values.shape[len(id_shape) :])
        chosen = self._choose_codec(key, codec, "gradient")
        arguments = key, rows, export(values), needs_optimizer, chosen, as_int(priority), step
        return self._push(key, partial(self._core.push_rows, *arguments), step)

    def _push_nothing(self, key: StoreKey, finite: bool, priority: int) -> _core.Push:
        """Pushes an empty gradient, which is marked as non-finite unless ``finite``."""
        key = as_key(key)
        return self._push(key, partial(self._core.push_nothing, key, finite, as_int(priority)))

    def _push(
        self, key: StoreKey, start: Callable[[], _core.Push], step: int | None = None
    ) -> _core.Push:
        """Runs ``start``, after reporting earlier pushes' errors and making any periodic save."""
        if step is not None and self._core.is_repeat(key, operator.index(step)):
            return start()  # This returns the earlier push, which is already tracked.
        self._calls.report(key)
        if not self._trainers.active:
            self._save_schedule.begin_push(self.info(key).pushes)
        try:
            push = start()
        except Exception:  # The error may be an earlier push's, which must not be raised twice.
            self._calls.report(key)
            raise
        self._calls.track(key, push)
        if self._may_lack_optimizer:  # Wait, so that this call raises if there is no optimizer.
            self._calls.report(key, wait_for_oldest=True)
            self._may_lack_optimizer = False
        return push


def _parse_keys(texts: list[str]) -> list[StoreKey]:
    """Parses keys from the extension's form: a number, or a name in single quotes."""
    return [text[1:-1] if text[0] == "'" else int(text) for text in texts]
