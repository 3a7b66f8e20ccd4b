"""One state that the peers of a swarm advance together, a round at a time."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from thinwire import _state
from thinwire._errors import DecodeError, TimeoutError
from thinwire.policy import Policy
from thinwire.swarm import Progress, Round, RoundReport, Swarm, Version
from thinwire.torch.swarm import _trees
from thinwire.torch.swarm._tensors import Copies

_log = logging.getLogger("thinwire")


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of ``Swarm.average`` that leave all peers with one state."""
    known = ("min_group_size", "quorum", "matchmaking_time", "timeout", "reply_codec", "part_bytes")
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"unknown option {unknown[0]!r} (a round takes {', '.join(known)})")
    return dict(options)


class Outcome(NamedTuple):
    version: Version | None = None
    """What the state is to become. Without one there was no round, and nothing has changed."""
    usable: bool = False
    """Whether the tensors hold a mean. They do not if nobody had finite values and a weight."""
    behind: bool = False
    report: RoundReport | None = None


class Lockstep:
    """Peers with equal versions hold the same state, and one that is behind downloads it.

    ``save`` and ``load`` give and take that state. Change it only with ``lock`` held.
    """

    def __init__(
        self,
        swarm: Swarm,
        key: str,
        initial: Iterable[torch.Tensor],
        save: Callable[[], Mapping[str, Any]],
        load: Callable[[Mapping[str, Any]], None],
        options: Mapping[str, Any],
    ) -> None:
        if not isinstance(swarm, Swarm):
            raise TypeError(f"expected a thinwire.Swarm, not {type(swarm).__name__}")
        self.lock = threading.RLock()
        self.version = Version(lineage=_fingerprint(initial))
        self._swarm, self._key, self._save, self._load = swarm, key, save, load
        self._options = {"min_group_size": 1, **_checked(options)}
        self._since = time.monotonic()
        self._rate = 0.0

    def enter(self, state_codec: Policy) -> None:
        _trees.flatten(self._save())  # What cannot be shared should fail now, and here.
        self.report(0)
        self._swarm.offer_state(
            lambda: _trees.flatten(self._save()), key=self._key, codec=state_codec, lock=self.lock
        )
        try:
            if self.behind():
                self.catch_up()
        except BaseException:
            self.close()
            raise

    def report(self, samples: float, rate: float | None = None, *, waiting: bool = False) -> None:
        self._rate = self._rate if rate is None else rate
        self._swarm.report_progress(self._key, Progress(self.version, samples, self._rate, waiting))

    def behind(self) -> bool:
        return any(progress.version > self.version for progress, _ in self._others())

    def awaited(self) -> bool:
        """Whether another peer has begun the next round."""
        return any(it.waiting and it.version == self.version for it, _ in self._others())

    def samples_of_others(self) -> float:
        """Since the last round, carried forward to now at each one's own pace."""
        total = 0.0
        for progress, age in self._others():
            if progress.version == self.version:
                total += progress.samples + progress.samples_per_second * age
            elif progress.waiting and progress.version.step + 1 == self.version.step:
                total += progress.samples_per_second * (time.monotonic() - self._since)
        return total

    def catch_up(self) -> bool:
        """Returns whether the state has been replaced."""
        download = self._swarm.download_state(key=self._key, newer_than=self.version)
        if download is None:
            return False
        try:
            with self.lock:
                self._load(_trees.unflatten(download))
                self.advance(download.version)
        finally:
            self.report(0)  # The others are waiting for that.
        _log.info("caught up with round %d in %.1f s", download.version.step, download.time)
        return True

    def start(self, copies: Copies, weight: float, codec: Policy) -> Round:
        running: Round = self._swarm.average(
            copies.values,
            weight,
            codec,
            key=self._key,
            role=copies.roles,
            version=self.version,
            async_op=True,
            **self._options,
        )
        self.report(weight, waiting=True)
        return running

    def wait(self, running: Round) -> Outcome:
        try:
            report = running.wait()
        except TimeoutError as error:  # No group came together, which may well change.
            _log.warning("%s. Trying again after the next step", error)
            return Outcome()
        if report.behind:
            return Outcome(behind=True)
        return Outcome(report.version, report.weight > 0, report=report)

    def advance(self, version: Version) -> None:
        self.version, self._since = version, time.monotonic()
        self.report(0)

    def state_dict(self) -> dict[str, Any]:
        codecs = _state.as_tensors(self._swarm.state_dict(self._key))
        return {"version": list(self.version), "codecs": codecs}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "version" not in state:
            raise DecodeError("the state is that of a fixed group, and this is a swarm")
        self._swarm.load_state_dict(self._key, state["codecs"])
        self.advance(Version(*state["version"]))

    def close(self) -> None:
        self._swarm.withdraw(self._key)

    def _others(self) -> list[tuple[Progress, float]]:
        return [
            (peer.progress[self._key], peer.age)
            for peer in self._swarm.peers(fresh=False)
            if peer.id != self._swarm.id and self._key in peer.progress
        ]


def _fingerprint(tensors: Iterable[torch.Tensor]) -> int:
    """Peers that begin alike need no download, and of those that do not, one prevails."""
    digest = hashlib.sha256()
    for x in tensors:
        digest.update(x.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return int.from_bytes(digest.digest()[:8], "little")
