"""Gives each optimizer or averager on a swarm a key of its own."""

import itertools
import logging
import weakref
from collections.abc import Callable, Iterable

import torch

from thinwire.swarm import Swarm

_log = logging.getLogger("thinwire")
_claims: "weakref.WeakKeyDictionary[Swarm, weakref.WeakValueDictionary[str, Claim]]"
_claims = weakref.WeakKeyDictionary()
_used_keys: "weakref.WeakKeyDictionary[Swarm, set[str]]" = weakref.WeakKeyDictionary()


class Claim:
    """The use of ``key`` on a swarm, or of ``"KEY 2"``, ``"KEY 3"`` and so on while it is taken.

    Peers that make their objects in the same order thus agree. An earlier object over the very
    same parameters has been replaced, so its ``close`` is called, and its key is reused.
    """

    def __init__(
        self, swarm: Swarm, key: str, parameters: Iterable[torch.Tensor], close: Callable[[], None]
    ) -> None:
        if not isinstance(swarm, Swarm):
            raise TypeError(f"expected a thinwire.Swarm, not {type(swarm).__name__}")
        self._swarm, self._parameters, self._close = swarm, set(map(id, parameters)), close
        self._taken = _claims.setdefault(swarm, weakref.WeakValueDictionary())
        for number in itertools.count(1):
            self.key = key if number == 1 else f"{key} {number}"
            if (earlier := self._taken.get(self.key)) is None:
                break
            if earlier._parameters == self._parameters:
                earlier._close()
                break
        if self.key != key:
            _log.warning(
                "the key %r is in use on this swarm, so this object takes %r. Every peer must make "
                "its objects in the same order, or else give each a key=",
                key,
                self.key,
            )
        if self.key in _used_keys.setdefault(swarm, set()):
            # A predecessor's residuals belong to other weights.
            swarm.load_state_dict(swarm.state_dict(key=self.key) | {"streams": {}}, key=self.key)
        _used_keys[swarm].add(self.key)
        self._taken[self.key] = self

    def release(self) -> None:
        if self._taken.get(self.key) is self:
            del self._taken[self.key]
            self._swarm.withdraw(self.key)
