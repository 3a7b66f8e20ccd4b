"""The thread that makes a snapshot when another peer asks for one."""

import json
import logging
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from thinwire import _core
from thinwire._arguments import export
from thinwire._policy import Policy, codec_for
from thinwire.swarm._reports import Version
from thinwire.swarm._tensors import listed

_log = logging.getLogger("thinwire")
_LAST_SNAPSHOT = 5.0  # Seconds that closing waits for one.


@dataclass
class Offer:
    get_state: Callable[[], tuple[Any, ...]]
    codec: Policy
    lock: AbstractContextManager[Any]


class Offers:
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
            self._thread.join(_LAST_SNAPSHOT)
        self._offers.clear()

    def _serve(self) -> None:
        while requests := self.mailbox.take():
            for request in requests:
                try:
                    request.deliver(self._snapshot(request.key))
                except Exception as error:
                    _log.warning("cannot make a snapshot for another peer", exc_info=True)
                    request.refuse(f"it cannot make a snapshot ({error!r})")

    def _snapshot(self, key: str) -> _core.Snapshot:
        offer = self._offers[key]
        with offer.lock:
            metadata, *tensors = offer.get_state()
            parts = [
                (export(x), codec_for(x, offer.codec, name, role, position=position), "", None)
                for position, (x, name, role) in enumerate(listed(*tensors))
            ]
            version = self.versions.get(key, Version())
            return _core.Snapshot(json.dumps(metadata).encode(), parts, version)
