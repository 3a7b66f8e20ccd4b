"""Collectives over a fixed set of ranks."""

import atexit
import operator
import os
import weakref
from collections.abc import Mapping
from types import TracebackType
from typing import Any, TypedDict

import numpy as np

from thinwire import _core, _state
from thinwire._arguments import Output, Tensor, check_choice, export, is_torch
from thinwire._core import Codec
from thinwire.policy import Key, Policy, Role, codec_for


class GroupStats(TypedDict):
    """Totals for this rank. Bytes include framing and heartbeats."""

    operations: int
    bytes_sent: int
    bytes_received: int
    bytes_sent_to: list[int]
    bytes_received_from: list[int]


class Work:
    """A running operation. Leave its tensors alone until ``wait`` has returned."""

    def __init__(self, group: "Group", future: _core.Future, output: Output) -> None:
        self._group = group
        self._future = future
        self._output = output

    def done(self) -> bool:
        """Whether the operation has ended, with or without an error."""
        return self._future.done()

    def wait(self) -> Any:
        """Return the output tensor once it is ready, or raise the operation's error.

        Ctrl-C interrupts the wait and leaves the operation running.
        """
        self._group._core.wait(self._future)
        return self._output.finish()


class Group:
    """Ranks that all call the same collectives in the same order. ``init`` makes one.

    Each collective returns its output, or with ``async_op=True`` a ``Work``. Every rank ends with
    the same bits. ``key`` names the tensor's codec state, and a codec with feedback needs one.
    A policy may go by it, and by the ``role``.

    After one operation fails, every later one raises the same error.
    """

    def __init__(self, core: _core.Group, seed: int) -> None:
        self._core = core
        self._seed = seed
        self.rank = core.rank
        self.size = core.size
        _open_groups.add(self)

    def __repr__(self) -> str:
        return f"<thinwire.Group: rank {self.rank} of {self.size}>"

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
        role: Role = "unspecified",
    ) -> Any:
        """Replace ``x``, or fill ``out``, with the ``"sum"`` or ``"mean"`` over all ranks.

        ``reply_codec`` is for the result's way back, and defaults to ``codec``.
        """
        check_choice("op", op, ("sum", "mean"))
        part, output = _part(x, codec, key, role, out)
        reply = None if reply_codec is None else codec_for(x, reply_codec, key, role)
        return self._conclude(self._core.all_reduce([part], op == "mean", reply), output, async_op)

    def broadcast(
        self,
        x: Tensor,
        src: int = 0,
        codec: Policy = "none",
        key: Key = None,
        async_op: bool = False,
        *,
        out: Tensor = None,
        role: Role = "unspecified",
    ) -> Any:
        """Replace ``x``, or fill ``out``, with the ``x`` of rank ``src``.

        Under a lossy codec ``src`` too gets the decoded values.
        """
        part, output = _part(x, codec, key, role, out)
        return self._conclude(self._core.broadcast(part, operator.index(src)), output, async_op)

    def all_gather(
        self,
        x: Tensor,
        codec: Policy = "none",
        key: Key = None,
        async_op: bool = False,
        *,
        out: Tensor = None,
        role: Role = "unspecified",
    ) -> Any:
        """Stack every rank's ``x`` along a new first axis.

        ``out`` may have any shape with that many values. By default it is a new PyTorch tensor if
        ``x`` is one, and otherwise a NumPy array.
        """
        if out is None:
            dtype, shape = _core.describe(export(x))
            stacked = (self.size, *shape)
            out = x.new_empty(stacked) if is_torch(x) else np.empty(stacked, dtype)
        part, output = _part(x, codec, key, role, out)
        return self._conclude(self._core.all_gather(part), output, async_op)

    def barrier(self, *, async_op: bool = False) -> Any:
        """Wait until every rank has come this far."""
        return self._conclude(self._core.barrier(), Output(None), async_op)

    def stats(self) -> GroupStats:
        operations, sent, received = self._core.stats()
        return GroupStats(
            operations=operations,
            bytes_sent=sum(sent),
            bytes_received=sum(received),
            bytes_sent_to=sent,
            bytes_received_from=received,
        )

    def state_dict(self) -> dict[str, Any]:
        """This rank's codec state after its last completed operation, by key."""
        return _state.pack(*self._core.streams.mark().save())

    def load_state_dict(self, state: Mapping[str, Any], *, residuals: bool = True) -> None:
        """Replace all codec state, or raise and change nothing.

        Residuals suit only the rank and group size that saved them. ``residuals=False`` starts them
        from zero instead, and takes any rank's state.
        """
        self._core.streams.load(*_state.unpack(state), residuals)

    def close(self) -> None:
        """Let running operations finish, then leave. Closing again does nothing."""
        self._core.close(drain=True)

    def __enter__(self) -> "Group":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            self._abort(error)
        self.close()

    def _conclude(self, future: _core.Future, output: Output, async_op: bool) -> Any:
        if async_op:
            return Work(self, future, output)
        try:
            self._core.wait(future)
        except BaseException as error:
            self._abort(error)  # The caller has no handle to wait on, so must get its tensor back.
            raise
        return output.finish()

    def _abort(self, cause: BaseException) -> None:
        self._core.abort(f"it was stopped by {type(cause).__name__}")


def _part(
    x: Tensor, codec: Policy, key: Key, role: Role, out: Tensor
) -> tuple[tuple[Tensor, Codec, str, Tensor], Output]:
    if x is None:
        raise TypeError("expected a tensor, not None")
    output = Output(x if out is None else out)
    source, target = (output.export(), None) if out is None else (export(x), output.export())
    return (source, codec_for(x, codec, key, role), "" if key is None else str(key), target), output


_open_groups: "weakref.WeakSet[Group]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_open_groups.clear)


@atexit.register
def _close_all() -> None:
    for group in list(_open_groups):
        group._core.close(drain=False)
