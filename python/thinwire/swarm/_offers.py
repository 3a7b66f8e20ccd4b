"""Serving state to other peers: snapshots, and the thread that makes them on request.

A snapshot's metadata is JSON. If the tensors were a mapping, a NUL byte and a JSON list of their
names follow.
"""

import json
import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from thinwire import _core
from thinwire._base.arguments import export
from thinwire._codec.encode import decode
from thinwire._codec.policies import Policy, codec_for
from thinwire._errors import DecodeError
from thinwire.swarm._reports import Version
from thinwire.swarm._tensors import flatten_tensors

_log = logging.getLogger("thinwire")
_CLOSE_TIMEOUT = 5.0  # Seconds that closing waits for a snapshot in progress.


@dataclass
class Offer:
    """The arguments of one call of ``Swarm.offer_state``."""

    get_state: Callable[[str], tuple[Any, ...]]
    """It is given the query of the peer that asks."""
    codec: Policy
    lock: AbstractContextManager[Any]


class Offers:
    """A peer's offers by key, and the thread that answers the snapshot requests in ``mailbox``."""

    def __init__(self) -> None:
        self.mailbox = _core.Mailbox()
        self.versions: dict[str, Version] = {}
        self._offers: dict[str, Offer] = {}
        self._thread = threading.Thread(target=self._serve, name="thinwire-donor", daemon=True)

    def add(self, key: str, offer: Offer) -> None:
        self._offers[key] = offer
        if self._thread.ident is None:
            self._thread.start()

    def remove(self, key: str) -> None:
        self._offers.pop(key, None)
        self.versions.pop(key, None)

    def close(self) -> None:
        self.mailbox.close()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_CLOSE_TIMEOUT)
        self._offers.clear()

    def _serve(self) -> None:
        while requests := self.mailbox.take():
            for request in requests:
                try:
                    request.deliver(self._snapshot(request.key, request.query))
                except Exception as error:
                    _log.warning("cannot make a snapshot for another peer", exc_info=True)
                    request.refuse(f"it cannot make a snapshot ({error!r})")

    def _snapshot(self, key: str, query: str) -> _core.Snapshot:
        offer = self._offers[key]
        with offer.lock:
            metadata, tensors, *roles = offer.get_state(query)
            items = flatten_tensors(tensors, *roles)
            parts = [
                (export(x), codec_for(x, offer.codec, name, role, position=position), "", None)
                for position, (x, name, role) in enumerate(items)
            ]
            text = json.dumps(metadata)
            if isinstance(tensors, Mapping):
                text += "\0" + json.dumps([item.name for item in items])
            version = self.versions.get(key, Version())
            return _core.Snapshot(text.encode(), parts, version)


def decode_snapshot(snapshot: _core.Snapshot) -> tuple[Any, list[Any] | dict[str, Any]]:
    """Return the metadata and the decoded tensors, as a list or a dict as they were offered."""
    tensors = [decode(snapshot.tensor(position)) for position in range(len(snapshot))]
    text, _, names = snapshot.metadata.partition(b"\0")
    try:
        named = dict(zip(json.loads(names), tensors, strict=True)) if names else tensors
        return json.loads(text), named
    except (ValueError, TypeError, RecursionError) as error:
        raise DecodeError(f"the state's metadata is not JSON: {error}") from None
