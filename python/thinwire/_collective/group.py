"""Collectives over a fixed set of ranks."""

import atexit
import contextlib
import operator
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, TypedDict

import numpy as np

from thinwire import _core
from thinwire._base import state_dicts
from thinwire._base.arguments import Tensor, as_int
from thinwire._codec.policies import Key, Policy, Role, codec_for
from thinwire._collective import exit_flush, op_arguments
from thinwire._collective.op_arguments import (
    as_op,
    as_sizes,
    new_like,
    output_part,
    rows_of,
    shape_of,
)


class GroupStats(TypedDict):
    """Totals for this rank. Bytes include framing and heartbeats."""

    operations: int
    bytes_sent: int
    bytes_received: int
    bytes_sent_to_other_hosts: int
    bytes_sent_to: list[int]
    bytes_received_from: list[int]


class Work:
    """A running operation. Leave its tensors alone until ``wait`` has returned."""

    def __init__(self, group: "Group", future: _core.Future, finish: Callable[[], Any]) -> None:
        self._group = group
        self._future = future
        self._finish = finish

    def done(self) -> bool:
        """Whether the operation has ended, with or without an error."""
        return self._future.done()

    def wait(self) -> Any:
        """Return the output tensor once it is ready, or raise the operation's error.

        Ctrl-C interrupts the wait and leaves the operation running.
        """
        self._group._core.wait(self._future)
        return self._finish()


class Group:
    """Ranks that all call the same collectives in the same order. ``init`` makes one.

    Each collective returns its output, or with ``async_op=True`` a ``Work``. Every rank ends with
    the same bits. ``key`` names the tensor's codec state, and a codec with feedback needs one.
    A policy may go by it, and by the ``role``. ``loss_scale`` is the factor by which the values
    are scaled, and residuals follow its changes.

    After one operation fails, every later one raises the same error.
    """

    def __init__(self, core: _core.Group) -> None:
        if not isinstance(core, _core.Group):
            raise TypeError("a Group comes from thinwire.init()")
        self._core = core
        self._seed = core.streams.seed
        self.rank = core.rank
        self.size = core.size
        self.engine = core.engine
        """What carries the data: "shm", "tcp", "mpi", "torch" or "memory"."""
        self.hosts = tuple(core.hosts)
        """The number of each rank's host."""
        self.host_rank = self.hosts[self.rank]
        self.host_count = max(self.hosts) + 1
        self.local_rank = self.hosts[: self.rank].count(self.host_rank)
        self.local_size = self.hosts.count(self.host_rank)
        self._windows: set[object] = set()
        self._with_servers: Group | None = None
        _open_groups.add(self)
        exit_flush.flush_at_exit()

    def __repr__(self) -> str:
        place = f"rank {self.rank} of {self.size}, host {self.host_rank} of {self.host_count}"
        return f"<thinwire.Group: {place}, engine {self.engine}>"

    def all_reduce(
        self,
        x: Tensor,
        op: str = "sum",
        codec: Policy = "none",
        reply_codec: "Policy | None" = None,
        key: Key = None,
        async_op: bool = False,
        *,
        out: Tensor = None,
        local_codec: Policy = "none",
        role: Role = "unspecified",
        loss_scale: float = 1.0,
    ) -> Any:
        """Replace ``x``, or fill ``out``, with the ``"sum"``, ``"mean"``, ``"min"`` or ``"max"``.

        ``reply_codec`` is for the result's way back, and defaults to ``codec``. On hosts with
        several ranks each, ``local_codec`` is for a first hop inside them.
        """
        reduction = as_op(op)
        part, output = output_part(x, codec, key, role, out)
        reply = None if reply_codec is None else codec_for(x, reply_codec, key, role)
        future = self._core.all_reduce(
            [part], reduction, reply, [codec_for(x, local_codec, key, role)], float(loss_scale)
        )
        return self._conclude(future, output.finish, async_op)

    def reduce_scatter(
        self,
        tensors: Sequence[Tensor] | Tensor,
        op: str = "sum",
        codec: Policy = "none",
        key: Key | Sequence[Key] = None,
        *,
        async_op: bool = False,
        out: Sequence[Tensor] | Tensor = None,
        local_codec: Policy = "none",
        role: Role = "unspecified",
        loss_scale: float = 1.0,
    ) -> Any:
        """Reduce a list of tensors in one exchange, and return this rank's 1-D slice of each.

        Each rank gets ``ceil(count / size)`` values, while they last. The inputs are left alone.
        ``key`` is a list, or a prefix to which ``/0``, ``/1`` and so on are added. Given one tensor
        instead of a list, it returns one.
        """
        reduction, single = as_op(op), not isinstance(tensors, list | tuple)
        if not single and not isinstance(out, list | tuple | None):
            raise TypeError("for a list of tensors, out is a list too")
        xs, outs = ([tensors], [out]) if single else (tensors, out or [None] * len(tensors))
        keys: Sequence[Any] = [key] if single else op_arguments.keys_for(key, len(xs))
        if len(outs) != len(xs):
            raise ValueError(f"there are {len(xs)} tensors and {len(outs)} in out")
        parts, outputs, local_codecs = [], [], []
        for index, (x, name, target) in enumerate(zip(xs, keys, outs, strict=True)):
            if target is None:
                _, count = _core.scattered_range(op_arguments.count_of(x), self.rank, self.size)
                target = new_like(x, (count,))
            position = None if single else index
            part, output = output_part(x, codec, name, role, target, position)
            parts.append(part)
            outputs.append(output)
            local_codecs.append(codec_for(x, local_codec, name, role, position=position))
        future = self._core.reduce_scatter(parts, reduction, None, local_codecs, float(loss_scale))
        finish = outputs[0].finish if single else lambda: [output.finish() for output in outputs]
        return self._conclude(future, finish, async_op)

    def broadcast(
        self,
        x: Tensor,
        src: int = 0,
        codec: Policy = "none",
        key: Key = None,
        *,
        async_op: bool = False,
        out: Tensor = None,
        role: Role = "unspecified",
    ) -> Any:
        """Replace ``x``, or fill ``out``, with the ``x`` of rank ``src``.

        Under a lossy codec ``src`` too gets the decoded values.
        """
        part, output = output_part(x, codec, key, role, out)
        future = self._core.broadcast(part, operator.index(src))
        return self._conclude(future, output.finish, async_op)

    def all_gather(
        self,
        x: Tensor,
        codec: Policy = "none",
        key: Key = None,
        *,
        async_op: bool = False,
        out: Tensor = None,
        sizes: Sequence[int] | Literal["auto"] | None = None,
        role: Role = "unspecified",
    ) -> Any:
        """Stack every rank's ``x`` along a new first axis.

        With ``sizes``, the length of every rank's first axis, they are joined along that axis
        instead. ``"auto"`` first asks the ranks for those, which blocks.

        ``out`` may have any shape with that many values. By default it is a new PyTorch tensor if
        ``x`` is one, and otherwise a NumPy array.
        """
        shape = (self.size, *shape_of(x))
        if isinstance(sizes, str) and sizes == "auto":
            sizes = self.all_gather(np.array(rows_of(x)), key="sizes").tolist()
        rows = [] if sizes is None else as_sizes(sizes, self.size)
        if out is None:
            out = new_like(x, (sum(rows), *shape[2:]) if rows else shape)
        part, output = output_part(x, codec, key, role, out)
        return self._conclude(self._core.all_gather([part], rows), output.finish, async_op)

    def all_to_all(
        self,
        x: Tensor,
        codec: Policy = "none",
        key: Key = None,
        *,
        async_op: bool = False,
        out: Tensor = None,
        sizes: Sequence[int] | None = None,
        role: Role = "unspecified",
    ) -> Any:
        """Divide ``x`` along its first axis among the ranks, and join what each has for this one.

        The pieces are equal, or have ``sizes`` rows. Ranks first tell each other those, which
        blocks. The result is ``out``, or else a new tensor as in ``all_gather``.
        """
        rows, table = rows_of(x), []
        if sizes is not None:
            if sum(own := as_sizes(sizes, self.size)) != rows:
                raise ValueError(f"the sizes add up to {sum(own)}, and the tensor has {rows} rows")
            table = self.all_gather(np.array(own), key="sizes").ravel().tolist()
            rows = sum(table[self.rank :: self.size])
        out = new_like(x, (rows, *shape_of(x)[1:])) if out is None else out
        part, output = output_part(x, codec, key, role, out)
        return self._conclude(self._core.all_to_all(part, table), output.finish, async_op)

    def send(
        self,
        x: Tensor,
        dst: int,
        codec: Policy = "none",
        key: Key = None,
        *,
        async_op: bool = False,
        role: Role = "unspecified",
        loss_scale: float = 1.0,
    ) -> Any:
        """Send ``x`` to one rank. A large send ends only once that rank is in ``recv``."""
        part = op_arguments.input_part(x, codec, key, role)
        future = self._core.send(part, as_int(dst), float(loss_scale))
        return self._conclude(future, lambda: None, async_op)

    def recv(self, out: Tensor, src: int, key: Key = None, *, async_op: bool = False) -> Any:
        """Fill ``out`` with the next tensor from ``src``, in whatever codec that was sent.

        It must have the dtype and shape of ``out``, and the ``key`` if one is given.
        """
        part, output = output_part(out, "none", key, "unspecified", None)
        return self._conclude(self._core.recv(part, operator.index(src)), output.finish, async_op)

    def barrier(self, *, async_op: bool = False) -> Any:
        """Wait until every rank has come this far."""
        return self._conclude(self._core.barrier(), lambda: None, async_op)

    def split(self, color: int | None, key: int = 0) -> "Group | None":
        """A collective that makes a group of the ranks that give the same ``color``.

        They are in the order of ``key``, and then of their ranks here. ``None`` joins no group.
        """
        color = None if color is None else operator.index(color)
        core = self._core.split(color, operator.index(key))
        return None if core is None else Group(core)

    def stats(self) -> GroupStats:
        operations, sent, received = self._core.stats()
        return GroupStats(
            operations=operations,
            bytes_sent=sum(sent),
            bytes_received=sum(received),
            bytes_sent_to_other_hosts=sum(
                count
                for count, host in zip(sent, self.hosts, strict=True)
                if host != self.host_rank
            ),
            bytes_sent_to=sent,
            bytes_received_from=received,
        )

    def state_dict(self) -> dict[str, Any]:
        """This rank's codec state after its last completed operation, by key."""
        saved = self._core.streams.mark().save()
        counts = state_dicts.pack_counts("Group", *saved)
        return state_dicts.with_dcp_entry(state_dicts.pack("Group", *saved), shared=counts)

    def load_state_dict(self, state: Mapping[str, Any], *, residuals: bool = True) -> None:
        """Replace all codec state, or raise and change nothing.

        Residuals suit only the rank and group size that saved them. ``residuals=False`` starts them
        from zero instead, and takes any rank's state.
        """
        self._core.streams.load(*state_dicts.unpack(state, "Group"), residuals)

    def close(self) -> None:
        """Let running operations finish, then leave. Closing again does nothing."""
        with contextlib.ExitStack() as closing:
            closing.callback(self._core.close, drain=True)
            if self._with_servers is not None:
                closing.callback(self._with_servers.close)
            _leave_stores([self])

    def __del__(self) -> None:
        # The C++ destructor would wait for a silent peer with the GIL held, and ignore Ctrl-C.
        # These errors mean that `__init__` failed, or that this is a forked child.
        with contextlib.suppress(AttributeError, RuntimeError):
            self._core.close(drain=False)

    def __enter__(self) -> "Group":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self._abort(error)
        self.close()

    def _conclude(self, future: _core.Future, finish: Callable[[], Any], async_op: bool) -> Any:
        if async_op:
            return Work(self, future, finish)
        try:
            self._core.wait(future)
        except BaseException as error:
            self._abort(error)  # The caller has no handle to wait on, so must get its tensor back.
            raise
        return finish()

    def _abort(self, cause: BaseException) -> None:
        self._core.abort(f"it was stopped by {type(cause).__name__}")
        if self._with_servers is not None:
            self._with_servers._abort(cause)


_open_groups: "weakref.WeakSet[Group]" = weakref.WeakSet()
open_stores: list[Any] = []
"""They may hold shards that others need, so they outlast the caller's references."""
os.register_at_fork(after_in_child=_open_groups.clear)
os.register_at_fork(after_in_child=open_stores.clear)


def _leave_stores(groups: Sequence[Group]) -> None:
    """All at once, as each may go on serving until a peer has heard that another is closed."""
    stores = [store for store in open_stores if store.group in groups]
    for store in stores:
        store.group._core.retire()
    for finish in [store._begin_leaving() for store in stores]:
        finish()


@atexit.register
def close_all() -> None:
    # Others may still need this rank's shards, unless it is ending with an exception.
    _leave_stores([] if hasattr(sys, "last_value") else list(_open_groups))
    for group in list(_open_groups):
        group._core.close(drain=False)
