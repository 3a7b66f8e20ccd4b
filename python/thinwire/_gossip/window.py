"""``Window``: one-sided communication between neighbours, for asynchronous gossip."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from thinwire import _core
from thinwire._base import state_dicts
from thinwire._base.arguments import Output, Tensor, as_int, export, is_torch
from thinwire._codec.policies import Policy, as_policy, codec_for
from thinwire._collective.group import Work
from thinwire._collective.op_arguments import new_like, shape_of
from thinwire._gossip.neighbors import Weights, as_ranks, as_round, as_weight, as_weights

if TYPE_CHECKING:
    from thinwire._gossip.gossip import Gossip

Codecs: TypeAlias = "Policy | Mapping[int, Policy] | None"
"""Replaces the window's own codec, for all neighbours or in a mapping by rank."""


class Window:
    """A tensor that neighbours can read, with one slot for each source to write to.

    ``Gossip.window`` creates a window. The group's thread serves the neighbours, whatever Python is
    doing. This rank's calls run one after the other, and each is applied atomically.

    Besides the errors that each method lists, any call raises ``ValueError`` if the window has been
    freed, and ``TimeoutError`` after the group's timeout with no progress. A failed call leaves the
    window and the group usable, unless the call was a collective.

    Attributes:
        name: The window's name.
        tensor: The tensor that was passed to ``Gossip.window``.
    """

    def __init__(
        self, gossip: "Gossip", name: str, x: Tensor, zero_init: bool, push_sum: bool, codec: Policy
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a window's name is a string, not {type(name).__name__}")
        if is_torch(x) and x.is_neg():
            raise ValueError("a negated view's memory does not hold its values: use resolve_neg()")
        self.name = name
        self.tensor = x
        self._codec = as_policy(codec)
        self._gossip = gossip
        self._core: _core.Window | None = gossip._core.window(
            name, export(x), bool(zero_init), bool(push_sum)
        )
        gossip._windows[name] = self
        # The window must keep serving neighbours even if the caller drops its reference.
        gossip.group._windows.add(self)
        gossip.group._wait(self._core.ready())

    def __repr__(self) -> str:
        return f"<thinwire.Window {self.name!r}{'' if self._core else ', freed'}>"

    def put(
        self,
        x: Tensor = None,
        self_weight: float = 1.0,
        dst: Weights | None = None,
        *,
        codec: Codecs = None,
        require_mutex: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Overwrite this rank's slot on each destination with ``x`` times that rank's weight.

        When the call ends, the destinations have the values.

        Args:
            x: A tensor with the shape, dtype and device of the window's tensor, which is the
                default.
            self_weight: After sending, ``x`` is multiplied by this in place.
            dst: The destinations, or a mapping from them to weights. The default is all
                destinations, with weight 1.
            codec: Replaces the window's codec, for all neighbours or in a mapping by rank.
            require_mutex: Whether to hold this rank's lock on each neighbour while that neighbour
                applies the call.
            async_op: Whether to return a ``Work`` at once, without waiting.

        Returns:
            ``x``. With ``async_op``, a ``Work`` whose ``wait`` returns that.

        Raises:
            ValueError: ``x`` does not fit the window, or a rank, a weight or a codec is invalid.
            PeerLostError: A destination is lost. The other destinations still get their values.
        """
        options = self._transfer_options(dst, self_weight, codec, None, require_mutex)
        tensor = Output(self.tensor if x is None else x)
        return self._wait_unless_async(
            self._live_core().put(tensor.export(), options), tensor.finish, async_op
        )

    def accumulate(
        self,
        x: Tensor = None,
        self_weight: float = 1.0,
        dst: Weights | None = None,
        *,
        codec: Codecs = None,
        rate: float | None = None,
        require_mutex: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Add ``x`` times each destination's weight to this rank's slot on that destination.

        Under push-sum, whatever does not arrive stays in ``x``: the error of a lossy codec, and the
        share of a destination that fails.

        Args:
            x: A tensor with the shape, dtype and device of the window's tensor, which is the
                default.
            self_weight: After sending, ``x`` is multiplied by this in place.
            dst: The destinations, or a mapping from them to weights. The default is all
                destinations, with weight 1.
            codec: Replaces the window's codec, for all neighbours or in a mapping by rank.
            rate: As in ``Gossip.average``, for a lossy codec under push-sum.
            require_mutex: Whether to hold this rank's lock on each neighbour while that neighbour
                applies the call.
            async_op: Whether to return a ``Work`` at once, without waiting.

        Returns:
            ``x``. With ``async_op``, a ``Work`` whose ``wait`` returns that.

        Raises:
            ValueError: ``x`` does not fit the window, or a rank, a weight, a codec or ``rate`` is
                invalid.
            PeerLostError: A destination is lost. The other destinations still get their values.
        """
        options = self._transfer_options(dst, self_weight, codec, rate, require_mutex)
        tensor = Output(self.tensor if x is None else x)
        future = self._live_core().accumulate(tensor.export(), options)
        return self._wait_unless_async(future, tensor.finish, async_op)

    def get(
        self,
        src: Weights | None = None,
        *,
        codec: Codecs = None,
        require_mutex: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Fetch each source's tensor, times its weight, into that source's slot on this rank.

        Args:
            src: The sources, or a mapping from them to weights. The default is all sources, with
                weight 1.
            codec: Replaces the window's codec, for all neighbours or in a mapping by rank.
            require_mutex: Whether to hold this rank's lock on each neighbour while that neighbour
                applies the call.
            async_op: Whether to return a ``Work`` at once, without waiting.

        Returns:
            None, or with ``async_op`` a ``Work``.

        Raises:
            ValueError: A rank, a weight or a codec is invalid.
            PeerLostError: A source is lost.
        """
        future = self._live_core().get(self._transfer_options(src, 1, codec, None, require_mutex))
        return self._wait_unless_async(future, async_op=async_op)

    def update(
        self,
        self_weight: float | None = None,
        src: Mapping[int, float] | None = None,
        *,
        reset: bool = False,
        clone: bool = False,
        out: Tensor = None,
        require_mutex: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Replace the tensor by a weighted sum of itself and the slots.

        After lossy puts or gets, an update that averages takes the CHOCO step of
        ``Gossip.average``, so that the ranks' mean is kept.

        Args:
            self_weight: The weight of the tensor. Pass it together with ``src``. By default the
                weights are the topology's.
            src: Maps each source to the weight of its slot.
            reset: Whether to then zero the slots that took part.
            clone: Whether the result goes to a new tensor. The window's tensor and ``p`` then stay
                unchanged.
            out: Like ``clone``, but the result goes to this tensor.
            require_mutex: Whether to hold the locks of the slots while reading them.
            async_op: Whether to return a ``Work`` at once, without waiting.

        Returns:
            The tensor that holds the result. With ``async_op``, a ``Work`` whose ``wait`` returns
            that.

        Raises:
            ValueError: Only one of ``self_weight`` and ``src`` is given, a rank or a weight is
                invalid, or ``out`` does not fit.
            PeerLostError: A source that takes part is lost.
        """
        if out is None:
            out = new_like(self.tensor, shape_of(self.tensor)) if clone else self.tensor
        output, weights = Output(out), as_round(self_weight, src)
        future = self._live_core().update(
            output.export(), weights, bool(reset), bool(require_mutex)
        )
        return self._wait_unless_async(future, output.finish, async_op)

    def collect(self, *, require_mutex: bool = True, async_op: bool = False) -> Any:
        """Add all slots to the tensor, and zero them. A lost source is not an error.

        Args:
            require_mutex: Whether to hold the locks of the slots while reading them.
            async_op: Whether to return a ``Work`` at once, without waiting.

        Returns:
            The window's tensor. With ``async_op``, a ``Work`` whose ``wait`` returns that.
        """
        future = self._live_core().collect(export(self.tensor), bool(require_mutex))
        return self._wait_unless_async(future, lambda: self.tensor, async_op)

    @property
    def p(self) -> float:
        """The weight of push-sum. The tensor divided by ``p`` converges to the ranks' mean.

        Raises:
            ValueError: The window was created without ``push_sum``.
        """
        return self._live_core().p()

    @property
    def versions(self) -> dict[int, int]:
        """For each source, the number of writes to its slot since an update last read the slot."""
        return self._live_core().versions()

    @contextlib.contextmanager
    def mutex(
        self,
        ranks: Iterable[int] | None = None,
        *,
        for_self: bool = False,
        timeout: float | None = None,
    ) -> Iterator[None]:
        """Hold advisory locks for the length of a ``with`` block.

        A window has a lock for every ordered pair of ranks, which either of the two may hold. Calls
        with ``require_mutex`` wait for these locks.

        Args:
            ranks: The other rank of each lock. The default is this rank's destinations, or with
                ``for_self`` its sources.
            for_self: Whether to take those ranks' locks on this rank, rather than this rank's locks
                on them. That delays their calls with ``require_mutex``.
            timeout: Seconds to wait for the locks. The default is the group's timeout.

        Yields:
            None, once all the locks are held.

        Raises:
            ValueError: A rank or ``timeout`` is invalid, or this rank already holds a lock.
            TimeoutError: A lock was not granted in time.
            PeerLostError: A rank is lost. If that rank held a lock, the lock is now free.
        """
        ranks = as_ranks(ranks)
        self._wait_unless_async(self._live_core().lock(ranks, bool(for_self), timeout))
        # If the block raises, an error from unlocking must not hide the block's own error.
        ignored: tuple[type[Exception], ...] = (Exception,)
        try:
            yield
            ignored = ()
        finally:
            with contextlib.suppress(*ignored):
                self._wait_unless_async(self._live_core().unlock(ranks, bool(for_self)))

    def free(self) -> None:
        """Free the window, after the calls that all ranks have started on it. A collective.

        Raises:
            PeerLostError: A rank is lost. The window is still freed on this rank.
        """
        core = self._live_core()
        try:
            self._gossip.group._wait(core.free())
        finally:
            self._drop()

    def state_dict(self) -> dict[str, Any]:
        """Save the window's state. All ranks must save, and later load, between two barriers.

        Returns:
            The slots, ``p`` and the copies that lossy codecs keep, but not the tensor itself.
        """
        return state_dicts.pack("Window", *self._live_core().save())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the window's state. All ranks must load between two barriers.

        Args:
            state: What ``state_dict`` returned on the same rank.

        Raises:
            TypeError: ``state`` is not a mapping.
            DecodeError: ``state`` is damaged, or does not come from a window like this one.
            ValueError: A call is running, or the state is for other sources.
        """
        self._live_core().load(*state_dicts.unpack(state, "Window"))

    def _live_core(self) -> _core.Window:
        if self._core is None:
            raise ValueError(f"the window {self.name!r} has been freed")
        return self._core

    def _drop(self) -> None:
        """Frees the window on this rank only."""
        if self._core is not None:
            self._core = None
            del self._gossip._windows[self.name]
            self._gossip.group._windows.discard(self)

    def _transfer_options(
        self,
        peers: Weights | None,
        self_weight: float,
        codec: Codecs,
        rate: float | None,
        require_mutex: bool,
    ) -> _core.TransferOptions:
        by_rank, for_all = (codec, None) if isinstance(codec, Mapping) else ({}, codec)
        choose = functools.partial(codec_for, self.tensor, key=self.name)
        chosen = choose(self._codec if for_all is None else for_all)
        peer_codecs = {as_int(rank): choose(policy) for rank, policy in by_rank.items()}
        weights = as_weights(peers), as_weight(self_weight)
        return _core.TransferOptions(*weights, chosen, peer_codecs, rate, bool(require_mutex))

    def _wait_unless_async(
        self, future: _core.Future, finish: Callable[[], Any] = lambda: None, async_op: bool = False
    ) -> Any:
        work = Work(self._gossip.group, future, finish)
        try:
            return work if async_op else work.wait()
        except BaseException as error:
            if not future.done():  # After Ctrl-C the caller has no handle to wait on.
                self._gossip.group._abort(error)
            raise
