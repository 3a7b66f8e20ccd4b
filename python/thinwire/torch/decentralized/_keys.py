"""Keeps the keys and the codec state of several optimizers on one group apart."""

from collections.abc import Iterable, Mapping
from typing import Any

from thinwire import _core
from thinwire._base import claims, state_dicts
from thinwire._collective.group import Group
from thinwire._gossip.gossip import Gossip


def _scope_of(number: int) -> str:
    return "" if number == 1 else f"{number}:"


class StreamKeys:
    """The keys under which one optimizer's codec state is kept in a ``Group`` or ``Gossip``.

    If an earlier optimizer uses any of the keys, all of them get a numeric prefix, the *scope*.
    Saved state leaves the scope out, so it does not depend on which other optimizers a job has
    created.
    """

    def __init__(self, group: Group, prefix: str, names: Iterable[str]) -> None:
        self._group = group
        self._unscoped = {prefix + name for name in names}
        number = claims.claim(group, lambda number: self._keys_in(_scope_of(number)), group)
        self._scope = _scope_of(number)
        self._claimed = self._keys_in(self._scope)
        self.prefix = self._scope + prefix

    def release(self) -> None:
        claims.release(self._group, self._claimed, self._group)
        self._claimed = set()

    def save(self, owner: Gossip | Group) -> dict[str, Any]:
        """The owner's ``state_dict``, with only the streams of these keys."""
        state = owner.state_dict()
        own = self._select(state["streams"], self._scope)
        streams = {key.removeprefix(self._scope): record for key, record in own.items()}
        return state_dicts.as_tensors(state | {"streams": streams})

    def load(self, owner: Gossip | Group, state: Mapping[str, Any], residuals: bool) -> None:
        """Replaces the streams of these keys, and leaves the owner's other streams as they are."""
        current = owner.state_dict()
        # A temporary object validates the saved streams, and drops their residuals if asked to.
        validated = _core.Streams(0, self._group.rank, self._group.size)
        validated.load(*state_dicts.unpack(state, current["format"]), residuals)
        seed, saved = validated.mark().save()
        own = self._select(saved, "")
        # Earlier releases saved all of the owner's streams, including those of other keys.
        streams = {key: record for key, record in saved.items() if key not in own}
        streams |= self._other_streams(current)
        streams |= {self._scope + key: record for key, record in own.items()}
        owner.load_state_dict(current | {"seed": seed, "streams": streams})

    def reset(self, owner: Gossip | Group) -> None:
        """Drops the streams of these keys from ``owner``."""
        current = owner.state_dict()
        owner.load_state_dict(current | {"streams": self._other_streams(current)})

    def _keys_in(self, scope: str) -> set[str]:
        return {scope + key for key in self._unscoped}

    def _other_streams(self, state: Mapping[str, Any]) -> dict[str, Any]:
        own = self._select(state["streams"], self._scope)
        return {key: record for key, record in state["streams"].items() if key not in own}

    def _select(self, streams: Mapping[str, Any], scope: str) -> dict[str, Any]:
        """The streams of these keys within ``scope``.

        A stream's name is its key, optionally followed by a space or a ``#`` and a suffix.
        """
        starts = tuple(key + mark for key in self._keys_in(scope) for mark in " #")
        return {key: record for key, record in streams.items() if f"{key} ".startswith(starts)}
