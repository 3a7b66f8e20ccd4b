"""Gives each optimizer or averager on a swarm a key of its own."""

import logging
import weakref
from collections.abc import Callable, Iterable

import torch

from thinwire._base import claims
from thinwire.swarm import Swarm

_log = logging.getLogger("thinwire")
_used_keys: "weakref.WeakKeyDictionary[Swarm, set[str]]" = weakref.WeakKeyDictionary()


class KeyClaim:
    """Reserves ``key`` on a swarm, or if it is taken, the first free one of ``"KEY 2"`` and so on.

    Peers that create their objects in the same order thus get the same keys. A new object over
    exactly the same parameters replaces the earlier object: it calls that object's ``close``, and
    reuses its key.
    """

    def __init__(
        self, swarm: Swarm, key: str, parameters: Iterable[torch.Tensor], close: Callable[[], None]
    ) -> None:
        if not isinstance(swarm, Swarm):
            raise TypeError(f"expected a thinwire.Swarm, not {type(swarm).__name__}")
        self._swarm, self._parameters, self._close = swarm, set(map(id, parameters)), close

        def keys_for(number: int) -> list[str]:
            return [key if number == 1 else f"{key} {number}"]

        [self.key] = keys_for(claims.claim(swarm, keys_for, self, self._close_if_replaced))
        if self.key != key:
            _log.warning(
                "the key %r is in use on this swarm, so this object takes %r. Every peer must make "
                "its objects in the same order, or else give each a key=",
                key,
                self.key,
            )
        self.is_reused = self.key in _used_keys.setdefault(swarm, set())
        if self.is_reused:
            # The residuals of the key's previous user belong to other weights, so they are dropped.
            swarm.load_state_dict(swarm.state_dict(key=self.key) | {"streams": {}}, key=self.key)
        _used_keys[swarm].add(self.key)

    def _close_if_replaced(self, earlier: "KeyClaim") -> bool:
        if same := earlier._parameters == self._parameters:
            earlier._close()
        return same

    def release(self) -> None:
        if claims.release(self._swarm, [self.key], self):
            self._swarm.withdraw(self.key)
