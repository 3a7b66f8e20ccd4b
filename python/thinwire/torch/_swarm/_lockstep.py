"""One state that the peers of a swarm advance together, a round at a time."""

import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from thinwire import _state
from thinwire._errors import DecodeError, TimeoutError
from thinwire._policy import Policy
from thinwire.swarm import PendingRound, Progress, RoundReport, Swarm, Version
from thinwire.torch._swarm import _trees
from thinwire.torch._swarm._policies import for_updates, only_for
from thinwire.torch._swarm._tensors import Copies, Named

_log = logging.getLogger("thinwire")


class Outcome(NamedTuple):
    version: Version | None = None
    """What the state is to become. Without one there was no round, and nothing has changed."""
    usable: bool = False
    """Whether the tensors hold a mean. They do not if nobody had finite values and a weight."""
    behind: bool = False
    final: bool = True
    """Whether every member has said so."""
    report: RoundReport | None = None


class Lockstep:
    """Peers with equal versions hold the same state, and one that is behind downloads it.

    ``save`` and ``load`` give and take that state. Change it only with ``lock`` held. ``common``
    is the part of it that is watched for differences between peers.
    """

    def __init__(
        self,
        swarm: Swarm,
        key: str,
        common: Named,
        save: Callable[[], Mapping[str, Any]],
        load: Callable[[Mapping[str, Any]], None],
        options: Mapping[str, Any],
    ) -> None:
        if not isinstance(swarm, Swarm):
            raise TypeError(f"expected a thinwire.Swarm, not {type(swarm).__name__}")
        self.lock = threading.RLock()
        self.version = Version()
        self._common, self._warned = common, False
        self._swarm, self._key, self._save, self._load = swarm, key, save, load
        self._options = {"min_group_size": 1, **options}
        if (reply := options.get("reply_codec")) is not None:
            self._options["reply_codec"] = for_updates(reply)
        self._since = time.monotonic()
        self._rate = 0.0

    def enter(self, state_codec: Policy) -> None:
        # Peers that begin alike need no download, and of those that do not, one prevails.
        outline, tensors, _ = _trees.flatten(self._save())
        fingerprint = _digest(tensors.values(), json.dumps(outline))
        self.version = Version(lineage=int.from_bytes(fingerprint, "little"))
        self.report(0)
        self._swarm.offer_state(
            lambda: _trees.flatten(self._save()),
            key=self._key,
            codec=only_for(state_codec, "parameter"),
            lock=self.lock,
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

    def start(
        self, copies: Copies, weight: float, codec: Policy, *, final: bool = False
    ) -> PendingRound:
        """A ``final`` round does not hurry the others."""
        running: PendingRound = self._swarm.average(
            copies.values,
            weight,
            codec,
            key=self._key,
            role=copies.roles,
            note=bytes([final]) + _digest(_samples(self._common.values())),
            version=self.version,
            async_op=True,
            **self._options,
        )
        self.report(weight, waiting=not final)
        return running

    def wait(self, running: PendingRound) -> Outcome:
        try:
            report = running.wait()
        except TimeoutError as error:  # No group came together, which may well change.
            _log.warning("%s. Trying again after the next step", error)
            self.report(0)
            return Outcome()
        if report.behind:
            return Outcome(behind=True)
        if self._swarm.id in report.left_out:
            _log.warning("this peer's values are not finite, and were left out of a round")
        notes = [member.note for member in report.members if not member.auxiliary]
        if len({note[1:] for note in notes}) > 1 and not self._warned:
            self._warned = True
            _log.warning(
                "peers that have seen the same rounds hold different parameters: their devices "
                "round differently, a download was lossy, or something else has changed them"
            )
        final = all(note[:1] == bytes([True]) for note in notes)
        return Outcome(report.version, report.weight > 0, final=final, report=report)

    def advance(self, version: Version) -> None:
        self.version, self._since = version, time.monotonic()
        self.report(0)

    def state_dict(self) -> dict[str, Any]:
        codecs = _state.as_tensors(self._swarm.state_dict(key=self._key))
        return {"version": list(self.version), "codecs": codecs}

    def load_state_dict(self, state: Mapping[str, Any], residuals: bool = True) -> None:
        if "version" not in state:
            raise DecodeError("the state is that of a fixed group, and this is a swarm")
        codecs = state["codecs"] if residuals else state["codecs"] | {"streams": {}}
        self._swarm.load_state_dict(codecs, key=self._key)
        self.advance(Version(*state["version"]))

    def close(self) -> None:
        self._swarm.withdraw(self._key)

    def _others(self) -> list[tuple[Progress, float]]:
        return [
            (peer.progress[self._key], peer.age)
            for peer in self._swarm.peers(fresh=False)
            if peer.id != self._swarm.id and self._key in peer.progress
        ]


def _samples(tensors: Iterable[torch.Tensor]) -> Iterable[torch.Tensor]:
    return (x.detach().flatten()[:: max(x.numel() // 64, 1)] for x in tensors)


def _digest(tensors: Iterable[torch.Tensor], words: str = "") -> bytes:
    digest = hashlib.sha256(words.encode())
    for x in tensors:
        digest.update(
            x.new_empty(x.shape, device="cpu").copy_(x).view(-1).view(torch.uint8).numpy().data
        )
    return digest.digest()[:8]
