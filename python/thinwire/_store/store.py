"""The parameter server's front."""

import contextlib
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from thinwire._codec.policies import Policy, Role, TensorInfo, checked, use
from thinwire._collective.group import Group, Work, open_stores
from thinwire._errors import Error
from thinwire._store.arguments import (
    Keys,
    StoreKey,
    as_key,
    as_keys,
    as_rows,
    as_settings,
    by_key,
    distinct_rows,
    dtype_name,
    is_sparse,
    new_output,
    rows_of_sparse,
)
from thinwire._store.calls import Calls
from thinwire._store.checkpoints import SaveSchedule, Trainers
from thinwire._store.servers import with_dedicated_servers


@dataclass(frozen=True)
class KeyInfo:
    dtype: str
    shape: tuple[int, ...]
    servers: tuple[int, ...]
    """The ranks that hold it. Dedicated servers are numbered on from the workers."""
    pushes: int
    """By this worker."""


class StoreStats(TypedDict):
    """Totals for this worker. Bytes include all else that its group has sent to the servers."""

    skipped: int
    """Pushes whose update was left out, as it was not finite or too large to add up."""
    bytes_sent: int
    bytes_received: int


class ParameterStore:
    """Values that live on servers, to which workers push gradients, and from which they pull.

    Making one is a collective. In ``"sync"`` mode a key is updated once all workers have pushed it,
    by their sum. In ``"async"`` mode each push is an update, and with ``staleness`` a pull waits
    while its worker is more than so many pushes ahead of another.

    The servers are the job's dedicated ones, or else the ranks in ``servers``, by default all.
    Values with ``shard_above`` numbers are spread over them.

    A key is a string or a number. Calls take one or a list, and for each key a tensor or a list of
    them. One that fails leaves the store in use.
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
        if not isinstance(group, Group):
            raise TypeError(
                f"group must come from thinwire.init(), not be a {type(group).__name__}"
            )
        check_choice("mode", mode, ("sync", "async"))
        ranks = None if servers is None else [as_int(rank) for rank in servers]
        if ranks == [] or min(as_int(staleness or 0), operator.index(shard_above)) < 0:
            raise ValueError("a store needs a server, and staleness and shard_above are from 0 up")
        self.group, self.mode, self.rank, self.size = group, mode, group.rank, group.size
        self._links = (ranks is None and with_dedicated_servers(group)) or group
        self._core = _core.Store(
            self._links._core, mode == "sync", staleness, group.size, ranks or [], shard_above
        )
        self.servers = tuple(self._core.servers())
        self._calls = Calls(self._links)
        self._may_lack_optimizer = mode == "async"
        self._saves, self._trainers = SaveSchedule(), Trainers()
        self._calls.run([self._core.ready()])
        open_stores.append(self)

    def keys(self) -> list[StoreKey]:
        return _keys_in(self._core.keys())

    def __contains__(self, key: StoreKey) -> bool:
        return as_key(key) in self.keys()

    def info(self, key: StoreKey) -> KeyInfo:
        dtype, shape, servers, pushes = self._core.info(as_key(key))
        return KeyInfo(dtype, tuple(shape), tuple(servers), pushes)

    def init(self, key: Keys, x: Tensor | Sequence[Tensor]) -> None:
        """A collective that stores rank 0's ``x`` as it is, and fixes the key's shape and dtype."""
        items = by_key(key, x)
        if any(len(tensors) > 1 for _, tensors in items):
            raise ValueError("a key begins with one value")
        if len(items) > 1 and (taken := {name for name, _ in items} & set(self.keys())):
            raise ValueError(f"the store already has key {taken.pop()!r}")
        values = [(name, export(x.to_dense() if is_sparse(x) else x)) for name, [x] in items]
        self._calls.run(self._core.init(*item) for item in values)

    def init_normal(
        self, key: StoreKey, shape: Sequence[int], *, std: float = 1.0, dtype: Any = "float32"
    ) -> None:
        """``init`` with values that the servers draw, for a table that no worker need hold."""
        lengths = [operator.index(length) for length in shape]
        self._calls.run([self._core.init_normal(as_key(key), dtype_name(dtype), lengths, std)])

    def push(
        self,
        key: Keys,
        grad: Tensor | Sequence[Tensor],
        codec: Policy = "none",
        *,
        priority: int = 0,
        step: int | None = None,
    ) -> Work:
        """Encode the sum of a key's tensors, and return. They are then free for other use.

        It blocks while eight pushes of the key are in flight. With error feedback, it waits for the
        key's previous push.

        Args:
            key: One key, or a list.
            grad: For each key a tensor, or a list of them.
            codec: How the gradient travels.
            priority: Messages of a higher one leave first.
            step: If it is no higher than the key's last, the push is a repeat, and is ignored.

        Returns:
            A ``Work`` that ends with the update, and says whether that was applied. The whole
            update is skipped if a gradient is not finite, or too large to add up.

        Raises:
            ValueError: A key is unknown, a tensor does not fit it, or it needs an optimizer.
            Error: An earlier push of the key has failed.
        """
        items = by_key(key, grad)
        for name, tensors in items:
            self._check(name, tensors)
        sparse = {name: rows_of_sparse(xs) for name, xs in items if any(map(is_sparse, xs))}
        pushes = []
        for name, tensors in items:
            if name in sparse:
                pushes.append(self._push_rows(name, *sparse[name], codec, priority, step))
                continue
            views, chosen = list(map(export, tensors)), self._codec(name, codec, "gradient")
            start = partial(self._core.push, name, views, chosen, as_int(priority), step)
            pushes.append(self._push(name, start, step))
        return self._calls.outcome(pushes)

    def push_rows(
        self,
        key: StoreKey,
        ids: Tensor,
        values: Tensor,
        codec: Policy = "none",
        *,
        priority: int = 0,
        step: int | None = None,
    ) -> Work:
        """``push`` for a gradient that is zero but for these rows. Repeated ids add up."""
        return self._calls.outcome([self._push_rows(key, ids, values, codec, priority, step)])

    def pull(
        self,
        key: Keys,
        out: Tensor | Sequence[Tensor] = None,
        codec: Policy = "none",
        *,
        priority: int = 0,
        async_op: bool = False,
    ) -> Any:
        """Fill ``out``, or a new array, with the value after this worker's earlier pushes of it.

        A lossy ``codec`` carries the difference from the last such pull, so errors do not add up.
        """
        if out is None:
            made = [new_output(info.shape, info.dtype) for info in map(self.info, as_keys(key))]
            out = made[0] if isinstance(key, str) or not isinstance(key, Sequence) else made
        calls, outputs = [], []
        for name, tensors in (items := by_key(key, out)):
            if any(map(is_sparse, tensors)):
                raise TypeError("pull fills dense tensors: for some rows, use pull_rows")
            self._check(name, tensors)
            outputs += (own := [Output(tensor) for tensor in tensors])
            calls.append((name, [o.export() for o in own], self._codec(name, codec, "parameter")))

        def finish() -> Any:
            for output in outputs:
                output.finish()
            return out

        futures = (self._core.pull(*call, as_int(priority)) for call in calls)
        return self._calls.run(futures, finish, async_op, [name for name, _ in items])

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
        """Return the ids, flat, sorted and each once, and their rows.

        If ``ids`` is a PyTorch tensor, so are both, on its device. Otherwise they are NumPy arrays.
        """
        info, rows = self.info(key), distinct_rows(ids)
        name = info.dtype if dtype is None else dtype_name(dtype)
        values = new_output((len(rows), *info.shape[1:]), name, ids)
        chosen = self._codec(key, codec, "parameter")
        future = self._core.pull_rows(as_key(key), rows, export(values), chosen, as_int(priority))
        found = new_output((0,), "int64", ids).new_tensor(rows) if is_torch(ids) else rows
        return self._calls.run([future], lambda: (found, values), async_op, [as_key(key)])

    def pushpull(
        self,
        key: Keys,
        grad: Tensor | Sequence[Tensor],
        codec: Policy = "none",
        *,
        out: Tensor | Sequence[Tensor] = None,
        pull_codec: Policy = "none",
        priority: int = 0,
        async_op: bool = False,
    ) -> Any:
        """``push`` and ``pull`` in one round trip. Without ``out``, the value replaces ``grad``."""
        out, pull_codec = grad if out is None else out, checked(pull_codec)
        for name, tensors in by_key(key, out):
            if any(map(is_sparse, tensors)):
                raise TypeError("the value needs a dense out")
            for tensor in tensors:
                _core.check_writable(export(tensor))
            self._check(name, tensors)
        self.push(key, grad, codec, priority=priority)
        return self.pull(key, out, pull_codec, priority=priority, async_op=async_op)

    def broadcast(
        self, key: Keys, x: Tensor | Sequence[Tensor], out: Any = None, *, priority: int = 0
    ) -> Any:
        """``init``, and then a ``pull`` into ``out``, or else over ``x``."""
        self.init(key, x)
        result = self.pull(key, x if out is None else out, priority=priority)
        if self.mode == "async":  # Or another's first push might get there first.
            self.barrier()
        return result

    def set_optimizer(self, name: str | None, *, keys: Keys | None = None, **settings: Any) -> None:
        """Say what the servers do with gradients, after this worker's earlier pushes.

        ``"sgd"``, ``"adam"``, ``"adamw"`` and ``"adagrad"`` take the settings of ``torch.optim``,
        and ``rescale``, ``clip`` and ``lazy``. ``"add"`` adds ``rescale`` times the gradient, and
        with ``None`` it replaces the value. State is kept while the kind stays the same.

        One worker's call holds for all. If several make the same call between two barriers, only
        the first counts. So a slow worker that runs the same script does not undo a fast one's
        later calls, however many steps each has taken.

        Args:
            name: The kind of optimizer.
            keys: Those that it is for. By default all, including later ones.
            **settings: Those that differ from its defaults.

        Raises:
            ValueError: The name, a key or a setting is unknown, or a setting is out of range.
            TypeError: The name is no string, or a setting no number.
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
        """Change only these settings, such as ``lr``, of the optimizers in force."""
        if (chosen := [] if keys is None else as_keys(keys)) or keys is None:
            self._calls.run([self._core.update_optimizer(as_settings(settings), chosen)])

    def wait(self) -> None:
        """Wait for the updates of all of this worker's pushes, and raise the first's error."""
        self._calls.run([], follows=list(self._calls.pushes))

    def barrier(self) -> None:
        """``wait``, and then for all workers. In async mode, for those that remain."""
        self.wait()
        self._calls.run([self._core.barrier()])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Fetch all values, optimizers and their state into a file, which is never half written.

        One worker calls it, and the others need not stop. The file has each of their pushes wholly
        or not at all.

        Args:
            path: Symbolic links are followed, and a file that exists keeps its permissions.

        Raises:
            Error: The file cannot be written, or a failed synchronous round has left a key half
                updated. The old file stays as it was.
            PeerLostError: A server has gone.
        """
        self.wait()
        for trainer in self._trainers.active:
            trainer._before_save()
        self._core.save(os.fsencode(path))

    def save_every(self, path: str | os.PathLike[str], steps: int | None) -> None:
        """Make rank 0 ``save`` every so many steps.

        A step is a trainer's, or else begins with a push of the key that has had the most.
        """
        if steps is not None and operator.index(steps) < 1:
            raise ValueError("steps is from 1 up, or None to stop")
        if steps and self.rank == 0 and not Path(path).absolute().parent.is_dir():
            raise ValueError(f"there is no folder for the checkpoint {os.fspath(path)!r}")
        self._saves.periodic = (
            (partial(self.save, path), steps) if steps and self.rank == 0 else None
        )

    def load(self, path: str | os.PathLike[str]) -> list[StoreKey]:
        """A collective, in which rank 0 reads what ``save`` wrote, with any number of servers.

        It returns the file's keys, and makes those that are missing. If the file is damaged or does
        not fit, nothing changes.
        """
        self.wait()
        keys = _keys_in(self._core.load(os.fsencode(path)))
        self._trainers.after_load(keys)
        if self._trainers.active:  # A later write or step must not reach a slow rank's pulls.
            self.barrier()
        return keys

    def state_dict(self) -> dict[str, Any]:
        """What this worker's codecs remember. Each saves its own, and loads it after the keys."""
        self.wait()
        return state_dicts.pack("ParameterStore", *self._core.save_state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.wait()
        self._core.load_state(*state_dicts.unpack(state, "ParameterStore"))

    def stats(self) -> StoreStats:
        for key in list(self._calls.pushes):
            self._calls.report(key)
        traffic = self._links.stats()
        return StoreStats(
            skipped=self._calls.skipped,
            bytes_sent=sum(traffic["bytes_sent_to"][rank] for rank in self.servers),
            bytes_received=sum(traffic["bytes_received_from"][rank] for rank in self.servers),
        )

    def close(self) -> None:
        """Finish this worker's calls, and leave. One that also serves goes on until all have left.

        Closing the group, or a normal exit, does this too.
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
        """Returns what waits for the end of it."""
        futures = []
        if self in open_stores:
            open_stores.remove(self)
            self._saves, self._trainers = SaveSchedule(), Trainers()
            futures.append(self._core.close())

        def finish() -> None:
            with contextlib.suppress(Error):  # The others have been told, or have gone.
                self._calls.run(futures)

        return finish

    def _check(self, key: StoreKey, tensors: list[Tensor]) -> None:
        """So that a mistake in a list stops all of it."""
        info = self.info(key)
        for x in tensors:
            dtype, shape = (dtype_name(x.dtype), x.shape) if is_torch(x) else _core.describe(x)
            if tuple(shape) != info.shape or (
                dtype != info.dtype and not ("float" in dtype and "float" in info.dtype)
            ):
                raise ValueError(
                    f"key {key!r} is {info.dtype}{list(info.shape)}, not {dtype}{list(shape)}"
                )

    def _codec(self, key: StoreKey, policy: Policy, role: Role) -> _core.Codec:
        if not callable(policy):
            return as_codec(policy)
        info = self.info(key)
        return use(policy, TensorInfo(info.shape, info.dtype, key, role=role))

    def _push_rows(
        self,
        key: StoreKey,
        ids: Tensor,
        values: Tensor,
        codec: Policy,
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
        chosen = self._codec(key, codec, "gradient")
        arguments = key, rows, export(values), needs_optimizer, chosen, as_int(priority), step
        return self._push(key, partial(self._core.push_rows, *arguments), step)

    def _push_nothing(self, key: StoreKey, finite: bool, priority: int) -> _core.Push:
        """Says that this worker has no gradient, or unless ``finite``, that it has overflowed."""
        key = as_key(key)
        return self._push(key, partial(self._core.push_nothing, key, finite, as_int(priority)))

    def _push(
        self, key: StoreKey, start: Callable[[], _core.Push], step: int | None = None
    ) -> _core.Push:
        if step is not None and self._core.is_repeat(key, operator.index(step)):
            return start()  # The earlier push, which is reported only once.
        self._calls.report(key)
        if not self._trainers.active:
            self._saves.begin_push(self.info(key).pushes)
        try:
            push = start()
        except Exception:  # It may be an earlier push's error, which must not be raised twice.
            self._calls.report(key)
            raise
        self._calls.pushes[key].append(push)
        if self._may_lack_optimizer:  # If so, this is the call to say it.
            self._calls.report(key, wait_for_oldest=True)
            self._may_lack_optimizer = False
        return push


def _keys_in(texts: list[str]) -> list[StoreKey]:
    return [text[1:-1] if text[0] == "'" else int(text) for text in texts]
