"""What a host publishes about itself between rounds, and what it knows of the others."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from thinwire._errors import Error
from thinwire.swarm import PeerInfo, Progress, Swarm, Version
from thinwire.swarm._reports import TRAINING_HOSTS

_POLL_SECONDS, _LOOKUP_SECONDS, _REPORT_SECONDS, _STATUS_SECONDS = 0.005, 0.1, 1, 3
_RETURN_SECONDS = 10
"""How long a ``sync`` waits for a host that has just been lost.

A stall, or the reset of a connection from before an outage, drops a live host for a few seconds. If
the others finished meanwhile, that host would end with different weights.
"""


class ClosedError(Error):
    """Ends the thread that runs the rounds."""


class Standing(NamedTuple):
    version: Version
    solo_work: float
    """What the host has done alone since ``version``, which counts when two states compete."""
    samples_per_second: float
    is_finishing: bool
    """Whether a ``sync`` need not wait for this host's steps."""
    status: Mapping[str, Any]
    """For ``thinwire status``."""


class Presence:
    """All waiting of the rounds' thread goes through ``pause``, which keeps the reports fresh."""

    def __init__(self, swarm: Swarm, key: str, standing: Callable[[], Standing]) -> None:
        self.swarm, self.key, self._standing = swarm, key, standing
        self.closed = threading.Event()
        self.is_downloading = self._is_waiting = False
        self._reported_at = self._status_at = self._looked_at = 0.0
        self._others: list[PeerInfo] = []
        self._lost_at: dict[str, float] = {}

    def pause(self, seconds: float = _POLL_SECONDS) -> None:
        if self.closed.wait(seconds) or not self.swarm._is_open:
            raise ClosedError
        self.report_if_due()

    def report_soon(self) -> None:
        """Any thread may call this."""
        self._reported_at = 0

    def report_if_due(self) -> None:
        if time.monotonic() - self._reported_at > _REPORT_SECONDS:
            self.report()

    def report(self) -> None:
        version, solo_work, speed, is_finishing, status = self._standing()
        flags = self._is_waiting, self.is_downloading, is_finishing and not self.is_downloading
        self.swarm.report_progress(self.key, Progress(version, solo_work, speed, *flags))
        self._reported_at = time.monotonic()
        if self._reported_at - self._status_at > _STATUS_SECONDS:
            self._status_at, text = self._reported_at, json.dumps(status).encode()
            # Nothing waits for the result, which a frozen peer could delay.
            self.swarm._core.put(TRAINING_HOSTS, self.swarm.id, text, 4 * _STATUS_SECONDS)

    @contextlib.contextmanager
    def downloading(self) -> Iterator[None]:
        """Meanwhile, rounds go ahead without this host."""
        self.is_downloading = True
        self.report()
        try:
            yield
        finally:
            self.is_downloading = False
            self.report()

    def set_waiting(self, is_waiting: bool) -> None:
        """With ``is_waiting``, rounds wait for this host even while it downloads."""
        if is_waiting != self._is_waiting:
            self._is_waiting = is_waiting
            self.report()

    def others(self, *, fresh: bool = False) -> list[PeerInfo]:
        """The other hosts of the run, as last seen unless ``fresh``."""
        if fresh or time.monotonic() - self._looked_at > _LOOKUP_SECONDS:
            peers, own = self.swarm.peers(fresh=fresh), self.swarm.id
            self._looked_at = time.monotonic()
            self._record_losses({peer.id for peer in peers}, self._looked_at)
            self._others = [it for it in peers if it.id != own and self.key in it.progress]
        return self._others

    def _record_losses(self, live: set[str], now: float) -> None:
        """Notes the hosts that have vanished, until they return or their time is up."""
        for host in self._others:
            if host.id not in live:
                self._lost_at[host.id] = now
        for lost, since in list(self._lost_at.items()):
            if lost in live or now - since >= _RETURN_SECONDS:
                del self._lost_at[lost]

    def active(self) -> dict[str, Progress]:
        """The progress of those that take part in rounds. Hosts that need a relay come last."""
        hosts = sorted(self.others(), key=lambda it: it.address is None)
        progress = {host.id: host.progress[self.key] for host in hosts}
        return {host: it for host, it in progress.items() if not it.downloading}

    def donors_after(self, version: Version) -> list[str]:
        return [host for host, progress in self.active().items() if progress.version > version]

    def has_downloaders(self) -> bool:
        return any(host.progress[self.key].downloading for host in self.others())

    def are_all_finishing(self) -> bool:
        """A host that has just been lost counts as unfinished, because it may return."""
        others = self.others()
        return not self._lost_at and all(host.progress[self.key].finishing for host in others)
