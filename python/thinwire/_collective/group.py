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
from numpy.typing import NDArray

from thinwire import _core
from thinwire._base import state_dicts
from thinwire._base.arguments import Tensor, as_int, export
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
from thinwire._errors import MismatchError


class GroupStats(TypedDict):
    """One rank's totals since its group was created. Bytes include framing and heartbeats.

    Attributes:
        operations: The number of completed operations.
        bytes_sent: Bytes sent to all peers.
        bytes_received: Bytes received from all peers.
        bytes_sent_to_other_hosts: Bytes sent to peers on other hosts.
        bytes_sent_to: Bytes sent to each rank.
        bytes_received_from: Bytes received from each rank.
    """

    operations: int
    bytes_sent: int
    bytes_received: int
    bytes_sent_to_other_hosts: int
    bytes_sent_to: list[int]
    bytes_received_from: list[int]


class Work:
    """A handle on a running operation. Do not touch its tensors until ``wait`` has returned."""

    def __init__(self, group: "Group", future: _core.Future, finish: Callable[[], Any]) -> None:
        self._group = group
        self._future = future
        self._finish = finish

    def done(self) -> bool:
        """Check whether the operation has ended, without blocking.

        Returns:
            True if the operation has ended, with or without an error.
        """
        return self._future.done()

    def wait(self) -> Any:
        """Wait for the operation to end. Ctrl-C interrupts only the wait, not the operation.

        Returns:
            What the call would have returned without ``async_op``.

        Raises:
            Error: The operation failed, usually with ``PeerLostError``, ``MismatchError`` or
                ``TimeoutError``.
        """
        self._group._core.wait(self._future)
        return self._finish()


class Group:
    """A fixed set of ranks that all call the same collectives in the same order.

    ``thinwire.init`` creates a group. As a context manager, the group closes on exit, and an
    exception first aborts its running operations. Every rank gets the same bits from a collective
    whose result all ranks share, under any codec.

    An invalid argument raises ``TypeError`` or ``ValueError`` before anything is sent, and the
    group stays usable. Besides the errors that each method lists, any operation raises
    ``ValueError`` if the group is closed, ``PeerLostError`` if a rank that it needs is lost, and
    ``TimeoutError`` after the group's timeout with no progress. With ``async_op``, ``Work.wait``
    raises the errors that involve other ranks. After such an error, every later operation raises
    the same error.

    Attributes:
        rank: This process's rank, from 0.
        size: The number of ranks.
        engine: The transport: ``"shm"``, ``"tcp"``, ``"mpi"``, ``"torch"`` or ``"memory"``.
        hosts: The index of each rank's host.
        host_rank: The index of this rank's host.
        host_count: The number of hosts.
        local_rank: This rank's index among the ranks of its host.
        local_size: The number of ranks on this rank's host.
    """

    def __init__(self, core: _core.Group) -> None:
        if not isinstance(core, _core.Group):
            raise TypeError("a Group comes from thinwire.init()")
        self._core = core
        self._seed = core.streams.seed
        self.rank = core.rank
        self.size = core.size
        self.engine = core.engine
        self.hosts = tuple(core.hosts)
        self.host_rank = self.hosts[self.rank]
        self.host_count = max(self.hosts) + 1
        self.local_rank = self.hosts[: self.rank].count(self.host_rank)
        self.local_size = self.hosts.count(self.host_rank)
        self._closed = False
        self._windows: set[object] = set()
        self._with_servers: Group | None = None
        """The group of these ranks and the dedicated store servers, once a store has joined it."""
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
        """Reduce a tensor across all ranks, and give every rank the result.

        Args:
            x: This rank's input.
            op: ``"sum"``, ``"mean"``, ``"min"`` or ``"max"``. Integers have no mean.
            codec: The codec or policy for the input.
            reply_codec: The codec or policy for the reduced result. Defaults to ``codec``.
            key: Names the tensor's codec state. Error feedback and ``lowrank`` need a key.
            async_op: Whether to return a ``Work`` at once, without waiting.
            out: Receives the result, and must not overlap ``x``. By default the result overwrites
                ``x``.
            local_codec: The codec or policy within a host, if hosts have several ranks each.
                ``codec`` then applies between hosts.
            role: What the tensor holds, for policies that choose by role.
            loss_scale: The factor by which the values are scaled. Residuals are rescaled when the
                factor changes.

        Returns:
            ``out``, or else ``x``. With ``async_op``, a ``Work`` whose ``wait`` returns that.

        Raises:
            ValueError: ``op`` or a codec is invalid, a needed key is missing, or ``out`` does not
                fit.
            MismatchError: The ranks disagree on the operation, shape, dtype, codecs or key.
        """
        reduction = as_op(op)
        part, output = output_part(x, codec, key, role, out)
        reply = None if reply_codec is None else codec_for(x, reply_codec, key, role)
        future = self._core.all_reduce(
            [part], reduction, reply, [codec_for(x, local_codec, key, role)], float(loss_scale)
        )
        return self._wait_unless_async(future, output.finish, async_op)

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
        """Reduce tensors across all ranks in one operation, and give each rank a slice of each.

        Each rank gets ``ceil(count / size)`` consecutive values of a flattened tensor, so the last
        ranks may get fewer values or none.

        Args:
            tensors: A tensor or a list of tensors. They are not modified.
            op: ``"sum"``, ``"mean"``, ``"min"`` or ``"max"``. Integers have no mean.
            codec: The codec, or a policy that picks one.
            key: Names each tensor's codec state. For a list of tensors, pass a list of keys, or a
                prefix to which ``/0``, ``/1`` and so on are appended.
            async_op: Whether to return a ``Work`` at once, without waiting.
            out: Receives the slices, and is a list if ``tensors`` is. By default they are allocated
                as in ``all_gather``.
            local_codec: The codec or policy within a host, as in ``all_reduce``.
            role: What the tensor holds, for policies that choose by role.
            loss_scale: The factor by which the values are scaled. Residuals are rescaled when the
                factor changes.

        Returns:
            This rank's 1-D slice, or a list of slices if ``tensors`` is a list. With ``async_op``,
            a ``Work`` whose ``wait`` returns that.

        Raises:
            TypeError: ``tensors`` is a list, and ``out`` is not.
            ValueError: ``op`` or a codec is invalid, a needed key is missing, or ``key`` or ``out``
                does not fit the tensors.
            MismatchError: The ranks disagree on the operation, shapes, dtypes, codecs or keys.
        """

        def new_slice(x: Tensor) -> Tensor:
            _, count = _core.scattered_range(op_arguments.count_of(x), self.rank, self.size)
            return new_like(x, (count,))

        reduction = as_op(op)
        call = op_arguments.Call(tensors, codec, key, role, out, new_slice)
        local = call.codecs(local_codec)
        future = self._core.reduce_scatter(call.parts, reduction, None, local, float(loss_scale))
        return self._wait_unless_async(future, call.finish, async_op)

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
        """Copy one rank's tensor to every rank.

        Under a lossy codec, the source rank also ends with the decoded values.

        Args:
            x: The values on rank ``src``. On other ranks, a tensor of the same shape and dtype.
            src: The source rank.
            codec: The codec, or a policy that picks one.
            key: Names the tensor's codec state. Error feedback and ``lowrank`` need a key.
            async_op: Whether to return a ``Work`` at once, without waiting.
            out: Receives the result, and must not overlap ``x``. By default the result overwrites
                ``x``.
            role: What the tensor holds, for policies that choose by role.

        Returns:
            ``out``, or else ``x``. With ``async_op``, a ``Work`` whose ``wait`` returns that.

        Raises:
            ValueError: ``src`` or the codec is invalid, a needed key is missing, or ``out`` does
                not fit.
            MismatchError: The ranks disagree on the operation, source, shape, dtype, codec or key.
        """
        part, output = output_part(x, codec, key, role, out)
        future = self._core.broadcast(part, operator.index(src))
        return self._wait_unless_async(future, output.finish, async_op)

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
        """Give every rank all ranks' tensors, stacked along a new first dimension.

        Args:
            x: This rank's tensor.
            codec: The codec, or a policy that picks one.
            key: Names the tensor's codec state. Error feedback and ``lowrank`` need a key.
            async_op: Whether to return a ``Work`` at once, without waiting.
            out: Receives the result, and may have any shape with the right number of values. By
                default it is a new PyTorch tensor if ``x`` is one, and otherwise a NumPy array.
            sizes: Every rank's first dimension. If given, the tensors are concatenated along that
                dimension instead of stacked. ``"auto"`` first gathers the sizes, which blocks even
                with ``async_op``.
            role: What the tensor holds, for policies that choose by role.

        Returns:
            The gathered tensor. With ``async_op``, a ``Work`` whose ``wait`` returns that.

        Raises:
            ValueError: ``sizes`` or the codec is invalid, a needed key is missing, or ``out`` does
                not fit.
            MismatchError: The ranks disagree on the operation, shape, dtype, codec or key.
        """
        shape = (self.size, *shape_of(x))
        if isinstance(sizes, str) and sizes == "auto":
            sizes = self.all_gather(np.array(rows_of(x)), key="sizes").tolist()
        rows = [] if sizes is None else as_sizes(sizes, self.size)
        if out is None:
            out = new_like(x, (sum(rows), *shape[2:]) if rows else shape)
        part, output = output_part(x, codec, key, role, out)
        return self._wait_unless_async(self._core.all_gather([part], rows), output.finish, async_op)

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
        """Split a tensor along its first dimension, and send one piece to each rank.

        Args:
            x: This rank's tensor.
            codec: The codec, or a policy that picks one.
            key: Names the tensor's codec state. Error feedback and ``lowrank`` need a key.
            async_op: Whether to return a ``Work`` at once, without waiting.
            out: Receives the result, and must not overlap ``x``. By default it is allocated as in
                ``all_gather``.
            sizes: The number of rows for each rank. By default the pieces are equal. If given, the
                ranks first exchange their sizes, which blocks even with ``async_op``, and the codec
                must have no error feedback.
            role: What the tensor holds, for policies that choose by role.

        Returns:
            The pieces for this rank, concatenated in rank order. With ``async_op``, a ``Work``
            whose ``wait`` returns that.

        Raises:
            ValueError: ``x`` is a scalar or cannot be split as asked, the codec is invalid, a
                needed key is missing, or ``out`` does not fit.
            MismatchError: The ranks disagree on the operation, shape, dtype, codec or key.
        """
        rows, table = rows_of(x), []
        if sizes is not None:
            if sum(own := as_sizes(sizes, self.size)) != rows:
                raise ValueError(f"the sizes add up to {sum(own)}, and the tensor has {rows} rows")
            table = self.all_gather(np.array(own), key="sizes").ravel().tolist()
            rows = sum(table[self.rank :: self.size])
        out = new_like(x, (rows, *shape_of(x)[1:])) if out is None else out
        part, output = output_part(x, codec, key, role, out)
        return self._wait_unless_async(self._core.all_to_all(part, table), output.finish, async_op)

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
        """Send a tensor to one rank. A large send ends only once that rank has called ``recv``.

        Args:
            x: The tensor.
            dst: The receiving rank.
            codec: The codec, or a policy that picks one.
            key: Names the tensor's codec state, which is separate for each destination. Error
                feedback and ``lowrank`` need a key.
            async_op: Whether to return a ``Work`` at once, without waiting.
            role: What the tensor holds, for policies that choose by role.
            loss_scale: The factor by which the values are scaled. Residuals are rescaled when the
                factor changes.

        Returns:
            None, or with ``async_op`` a ``Work``.

        Raises:
            ValueError: ``dst`` is not another rank of the group, the codec is invalid, or a needed
                key is missing.
        """
        part = op_arguments.input_part(x, codec, key, role)
        future = self._core.send(part, as_int(dst), float(loss_scale))
        return self._wait_unless_async(future, lambda: None, async_op)

    def recv(self, out: Tensor, src: int, key: Key = None, *, async_op: bool = False) -> Any:
        """Receive the next tensor from one rank. The sender picks the codec.

        Args:
            out: The tensor to fill.
            src: The sending rank.
            key: If given, the key that the sender must have used.
            async_op: Whether to return a ``Work`` at once, without waiting.

        Returns:
            ``out``. With ``async_op``, a ``Work`` whose ``wait`` returns that.

        Raises:
            ValueError: ``src`` is not another rank of the group.
            MismatchError: The tensor that was sent has another dtype, shape or key.
        """
        part, output = output_part(out, "none", key, "unspecified", None)
        return self._wait_unless_async(
            self._core.recv(part, operator.index(src)), output.finish, async_op
        )

    def barrier(self, *, async_op: bool = False) -> Any:
        """Wait until every rank has called ``barrier``.

        Args:
            async_op: Whether to return a ``Work`` at once, without waiting.

        Returns:
            None, or with ``async_op`` a ``Work``.

        Raises:
            MismatchError: Another rank called a different collective.
        """
        return self._wait_unless_async(self._core.barrier(), lambda: None, async_op)

    def split(self, color: int | None, key: int = 0) -> "Group | None":
        """Split the group into subgroups, like ``MPI_Comm_split``. A collective.

        A subgroup shares this group's connections and thread, and is otherwise independent. Split
        only one group at a time.

        Args:
            color: Ranks that pass the same color form a subgroup. With None, this rank joins none.
            key: Orders the ranks of a subgroup. Ties go by the rank in this group.

        Returns:
            This rank's subgroup, or None if ``color`` is None.

        Raises:
            MismatchError: Another rank called a different collective.
        """
        color = None if color is None else operator.index(color)
        core = self._core.split(color, operator.index(key))
        return None if core is None else Group(core)

    def stats(self) -> GroupStats:
        """Count this rank's operations and traffic. This also works after ``close``.

        Returns:
            The totals since the group was created.
        """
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

    def residual(self, key: str | int) -> NDArray[np.float32]:
        """Return the error that feedback has not yet sent for one of this rank's tensors.

        Args:
            key: The tensor's key. In a list of tensors with one key, it is ``"KEY/POSITION"``.

        Returns:
            A flat copy of the residual. An empty array means all zeros.
        """
        return np.frombuffer(self._core.streams.residual(str(key)), np.float32)

    def set_residual(self, key: str | int, values: Tensor) -> None:
        """Replace this rank's residual of a tensor, which its next call with error feedback adds.

        Args:
            key: The tensor's key, as in ``residual``.
            values: As in ``Encoder.set_residual``.

        Raises:
            ValueError: A value is not finite or not floating-point, the key's residual has another
                length, or an operation on the key is running.
        """
        self._core.streams.set_residual(str(key), export(values))

    def state_dict(self) -> dict[str, Any]:
        """Save this rank's codec state, such as the residuals of error feedback.

        Returns:
            The state of every key after the last completed operation. Each rank saves its own.
        """
        saved = self._core.streams.mark().save()
        counts = state_dicts.pack_counts("Group", *saved)
        return state_dicts.with_dcp_entry(state_dicts.pack("Group", *saved), shared=counts)

    def load_state_dict(self, state: Mapping[str, Any], *, residuals: bool = True) -> None:
        """Replace all codec state. After an error, the state is unchanged.

        Args:
            state: A result of ``state_dict``.
            residuals: Whether to load the residuals, which suit only the rank and group size that
                saved them. If false, they start from zero, and any rank's state is accepted.

        Raises:
            TypeError: ``state`` is not a mapping.
            DecodeError: ``state`` is damaged, or does not come from a ``Group``.
            ValueError: A residual is of another rank or group size, or an operation is running.
        """
        self._core.streams.load(*state_dicts.unpack(state, "Group"), residuals)

    def close(self) -> None:
        """Let running operations finish, then leave the group. Closing again does nothing."""
        self._closed = True
        with contextlib.ExitStack() as closing:
            closing.callback(self._core.close, drain=True)
            if self._with_servers is not None:
                closing.callback(self._with_servers.close)
            _leave_stores([self])

    def _close_now(self) -> None:
        """Leaves the group without waiting for running operations."""
        self._closed = True
        self._core.close(drain=False)

    def __del__(self) -> None:
        # The C++ destructor would wait for a silent peer with the GIL held, and ignore Ctrl-C.
        # These errors mean that `__init__` failed, or that this is a forked child.
        with contextlib.suppress(AttributeError, RuntimeError):
            self._close_now()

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

    def _wait_unless_async(
        self, future: _core.Future, finish: Callable[[], Any], async_op: bool
    ) -> Any:
        """Returns a ``Work`` if ``async_op``. Otherwise waits, and returns ``finish()``."""
        if async_op:
            return Work(self, future, finish)
        self._wait(future)
        return finish()

    def _wait(self, future: _core.Future) -> None:
        try:
            self._core.wait(future)
        except MismatchError:
            # The group has already failed. An abort would cut off the peers, which on a slow link
            # may still be waiting for the data that shows them the mismatch.
            raise
        except BaseException as error:
            # The caller has no handle to wait on, so the operation must stop using its tensors.
            self._abort(error)
            raise

    def _abort(self, cause: BaseException) -> None:
        self._core.abort(f"it was stopped by {type(cause).__name__}")
        if self._with_servers is not None:
            self._with_servers._abort(cause)


def check_group(group: Group) -> None:
    if not isinstance(group, Group):
        raise TypeError(f"group must come from thinwire.init(), not be a {type(group).__name__}")


_open_groups: "weakref.WeakSet[Group]" = weakref.WeakSet()
open_stores: list[Any] = []
"""Strong references to the open stores, which may hold shards that other ranks still need."""
os.register_at_fork(after_in_child=_open_groups.clear)
os.register_at_fork(after_in_child=open_stores.clear)


def _leave_stores(groups: Sequence[Group]) -> None:
    """Closes the stores of these groups.

    All stores begin to close before any is waited for. Otherwise ranks could deadlock, because a
    store may keep serving until a peer has learnt that a different store is closed.
    """
    stores = [store for store in open_stores if store.group in groups]
    for store in stores:
        store.group._core.retire()
    for finish in [store._begin_leaving() for store in stores]:
        finish()


@atexit.register
def close_all() -> None:
    """Closes all open stores and groups when the interpreter exits."""
    # Keep serving shards until the other ranks are done, unless an exception is ending this rank.
    _leave_stores([] if hasattr(sys, "last_value") else list(_open_groups))
    for group in list(_open_groups):
        group._close_now()
