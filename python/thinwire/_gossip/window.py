"""Tensors that neighbours read and write by themselves."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from thinwire import _core
from thinwire._base import state_dicts
from thinwire._base.arguments import Output, Tensor, as_int, export, is_torch
from thinwire._codec.policies import Policy, checked, codec_for
from thinwire._collective.group import Work
from thinwire._collective.op_arguments import new_like, shape_of
from thinwire._gossip.neighbors import Weights, as_ranks, as_round, as_weight, as_weights

if TYPE_CHECKING:
    from thinwire._gossip.gossip import Gossip

Codecs: TypeAlias = "Policy | Mapping[int, Policy] | None"
"""In place of the window's own codec: for all neighbours, or for some by rank."""


class Window:
    """A tensor, and beside it a slot for each source. ``Gossip.window`` makes one.

    The group's thread serves the neighbours, whatever Python is doing. This rank's calls run one
    after the other, and each is applied whole. One that fails leaves the window and the group in
    use. With ``async_op=True``, a call returns a ``Work``.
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
        self._codec = checked(codec)
        self._gossip = gossip
        self._core: _core.Window | None = gossip._core.window(
            name, export(x), bool(zero_init), bool(push_sum)
        )
        gossip._windows[name] = self
        gossip.group._windows.add(self)  # It serves even if the caller drops it.
        gossip._wait(self._core.ready())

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
        """Set this rank's slot on each of ``dst`` to ``x`` times that rank's weight.

        ``x``, by default the window's tensor, is then multiplied by ``self_weight`` in place.
        ``dst`` defaults to all destinations, with weight 1. On return, they have the values.
        """
        options = self._transfer(dst, self_weight, codec, None, require_mutex)
        tensor = Output(self.tensor if x is None else x)
        return self._conclude(self._open().put(tensor.export(), options), tensor.finish, async_op)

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
        """As ``put``, but it adds to the slots.

        Under push-sum, whatever does not arrive stays in ``x``: what a lossy codec loses, and the
        share of a destination that fails. ``rate`` is as in ``Gossip.average``.
        """
        options = self._transfer(dst, self_weight, codec, rate, require_mutex)
        tensor = Output(self.tensor if x is None else x)
        future = self._open().accumulate(tensor.export(), options)
        return self._conclude(future, tensor.finish, async_op)

    def get(
        self,
        src: Weights | None = None,
        *,
        codec: Codecs = None,
        require_mutex: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Set the slot of each of ``src`` to that rank's tensor times its weight."""
        future = self._open().get(self._transfer(src, 1, codec, None, require_mutex))
        return self._conclude(future, lambda: None, async_op)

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
        """Replace the tensor by a weighted sum of itself and the slots, and return it.

        The weights default to the topology's. ``reset`` then zeroes the slots that took part. With
        ``clone`` or ``out`` the result goes elsewhere, and the tensor and ``p`` stay as they are.
        After lossy puts or gets, an update that averages takes the step of ``Gossip.average``.
        """
        if out is None:
            out = new_like(self.tensor, shape_of(self.tensor)) if clone else self.tensor
        output, weights = Output(out), as_round(self_weight, src)
        future = self._open().update(output.export(), weights, bool(reset), bool(require_mutex))
        return self._conclude(future, output.finish, async_op)

    def collect(self, *, require_mutex: bool = True, async_op: bool = False) -> Any:
        """Empty all slots into the tensor, and return it."""
        future = self._open().collect(export(self.tensor), bool(require_mutex))
        return self._conclude(future, lambda: self.tensor, async_op)

    @property
    def p(self) -> float:
        """Under push-sum, the tensor over this tends to the mean."""
        return self._open().p()

    @property
    def versions(self) -> dict[int, int]:
        """For each source, the writes to its slot since an update last read it."""
        return self._open().versions()

    @contextlib.contextmanager
    def mutex(
        self,
        ranks: Iterable[int] | None = None,
        *,
        for_self: bool = False,
        timeout: float | None = None,
    ) -> Iterator[None]:
        """Hold this rank's lock on each of ``ranks``, by default its destinations.

        ``for_self`` instead holds their locks on this rank, by default those of its sources. That
        keeps off their calls with ``require_mutex``. If a holder is lost, the next to ask gets a
        ``PeerLostError``, and the lock is free.
        """
        ranks = as_ranks(ranks)
        self._conclude(self._open().lock(ranks, bool(for_self), timeout), lambda: None, False)
        ignored: tuple[type[Exception], ...] = (Exception,)  # They would hide the body's error.
        try:
            yield
            ignored = ()
        finally:
            with contextlib.suppress(*ignored):
                self._conclude(self._open().unlock(ranks, bool(for_self)), lambda: None, False)

    def free(self) -> None:
        """A collective, which waits for the calls that all ranks have started."""
        core = self._open()
        try:
            self._gossip._wait(core.free())
        finally:
            self._drop()

    def state_dict(self) -> dict[str, Any]:
        """All but the tensor itself. All ranks save, and load, between two barriers."""
        return state_dicts.pack("Window", *self._open().save())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._open().load(*state_dicts.unpack(state, "Window"))

    def _open(self) -> _core.Window:
        if self._core is None:
            raise ValueError(f"the window {self.name!r} has been freed")
        return self._core

    def _drop(self) -> None:
        """Frees it on this rank alone."""
        if self._core is not None:
            self._core = None
            del self._gossip._windows[self.name]
            self._gossip.group._windows.discard(self)

    def _transfer(
        self,
        peers: Weights | None,
        self_weight: float,
        codec: Codecs,
        rate: float | None,
        require_mutex: bool,
    ) -> _core.TransferOptions:
        by_rank, usual = (codec, None) if isinstance(codec, Mapping) else ({}, codec)
        choose = functools.partial(codec_for, self.tensor, key=self.name)
        chosen = choose(self._codec if usual is None else usual)
        special = {as_int(rank): choose(policy) for rank, policy in by_rank.items()}
        weights = as_weights(peers), as_weight(self_weight)
        return _core.TransferOptions(*weights, chosen, special, rate, bool(require_mutex))

    def _conclude(self, future: _core.Future, finish: Callable[[], Any], async_op: bool) -> Any:
        work = Work(self._gossip.group, future, finish)
        try:
            return work if async_op else work.wait()
        except BaseException as error:
            if not future.done():  # Ctrl-C, with no handle left to wait on.
                self._gossip.group._abort(error)
            raise
