"""Keeps one state equal on all peers of a swarm, and advances it one round at a time."""

import logging
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from thinwire._base import state_dicts
from thinwire._codec.policies import Policy
from thinwire._errors import DecodeError, TimeoutError
from thinwire.swarm import Download, PeerInfo, PendingRound, Progress, Swarm, Version
from thinwire.torch._swarm import versioning
from thinwire.torch._swarm.key_claim import KeyClaim
from thinwire.torch._swarm.provenance import Provenance
from thinwire.torch._swarm.replica import Replica, RoundOutcome
from thinwire.torch._swarm.round_follower import POLL_SECONDS, RoundFollower
from thinwire.torch._swarm.round_tensors import RoundTensors
from thinwire.torch._swarm.state_transfer import StateTransfer
from thinwire.torch._tensors import local_view

_log = logging.getLogger("thinwire")
_SHORT_DOWNLOAD = 2.0  # Seconds for which the other peers delay their next round for a download.

ROUND_OPTIONS = (
    "min_group_size",
    "quorum",
    "matchmaking_time",
    "timeout",
    "reply_codec",
    "part_bytes",
)
"""The options of ``Swarm.average`` under which all peers still get the same result."""


class ReplicatedState:
    """Runs an optimizer's rounds and downloads in a swarm, and reports its progress.

    Peers with equal versions hold the same state, and a peer that is behind downloads the latest
    state. Snapshots for other peers are taken on another thread, so change the replica's state only
    with ``lock`` held.
    """

    def __init__(
        self, swarm: Swarm, claim: KeyClaim, replica: Replica, options: Mapping[str, Any]
    ) -> None:
        self.lock = threading.RLock()
        self.version = Version()
        self._swarm, self._claim, self._key, self._replica = swarm, claim, claim.key, replica
        self._options = {"min_group_size": 1, "matchmaking_time": 15.0, **options}
        self._transfer = StateTransfer(swarm, claim.key, replica.untrained)
        self._advanced_at = self._reported_at = time.monotonic()
        self._rate = 0.0  # This peer's samples per second.
        self._downloads = 0  # Downloads since the last round that this peer was a member of.
        # Each peer's progress, and the time at which it last changed.
        self._last_seen: dict[str, tuple[Progress, float]] = {}
        self._warned = self._mismatched = False

    def find_origin(self) -> versioning.Origin:
        """Gives this peer its initial version, and returns that version's origin."""
        contents = versioning.fingerprint(self._replica.save())
        self.advance(versioning.for_new_peer(self._swarm, self._key, contents))
        return versioning.Origin(versioning.origin_of(self.version))

    def join(self, state_codec: Policy) -> None:
        """Offers this peer's state for download, and catches up if another peer is ahead."""

        def save() -> dict[str, Any]:
            return {**self._replica.save(), "provenance": self._replica.provenance().to_json()}

        self._transfer.offer(save, state_codec, self.lock)
        if self.is_behind():
            self.catch_up()

    def report(self, samples: float, rate: float | None = None, **flags: bool) -> None:
        """Publishes this peer's progress. ``flags`` are ``Progress`` fields, for this report."""
        self._rate, self._reported_at = self._rate if rate is None else rate, time.monotonic()
        self._swarm.report_progress(self._key, Progress(self.version, samples, self._rate, **flags))

    def keep_alive(self, samples: float) -> None:
        """Reports just often enough that peers in ``wait_for_others`` keep waiting."""
        if time.monotonic() - self._reported_at > self._options["matchmaking_time"] / 3:
            self.report(samples)

    def withhold_state(self) -> None:
        """Reports an empty version, so that no peer downloads the state before the next report."""
        self._swarm.report_progress(self._key, Progress())

    def is_behind(self) -> bool:
        return any(
            progress.version > self.version for progress in self._other_progress(fresh=False)
        )

    def latest_version(self) -> Version:
        """The greatest version among this peer and the peers that have had more rounds."""
        others = (progress.version for progress in self._other_progress())
        return max(
            [self.version, *(version for version in others if version.step > self.version.step)]
        )

    def is_awaited(self) -> bool:
        """Whether another peer has begun the next round."""
        return any(map(self._waits_for_this_peer, self._other_progress(fresh=False)))

    def samples_of_others(self) -> float:
        """Estimates how many samples the other peers have seen since the last round.

        Each peer's last report is extrapolated to the present at that peer's throughput.
        """
        total = 0.0
        for peer in self._other_peers(fresh=False):
            if (progress := peer.progress[self._key]).downloading:
                continue
            if progress.version == self.version:
                total += progress.samples + progress.samples_per_second * peer.age
            # The other peer has not reported since the last round ended.
            elif progress.waiting and progress.version.step + 1 == self.version.step:
                total += progress.samples_per_second * (time.monotonic() - self._advanced_at)
        return total

    def wait_for_others(self) -> None:
        """Returns when it is time for a round. Call this after the peer's last step.

        That time has come when another peer begins a round or is ahead, or when no peer is still
        training or downloading.
        """
        self.report(0, finishing=True)
        while True:
            now, busy = time.monotonic(), False
            for other in self._other_peers(fresh=True):
                peer, progress = other.id, other.progress[self._key]
                if progress.version > self.version or self._waits_for_this_peer(progress):
                    return
                if peer not in self._last_seen or self._last_seen[peer][0] != progress:
                    self._last_seen[peer] = progress, now
                finished = progress.finishing and progress.version == self.version
                silent = now - self._last_seen[peer][1] > self._options["matchmaking_time"]
                busy |= progress.downloading or not (finished or silent)
            if not busy:
                return
            time.sleep(POLL_SECONDS)

    def catch_up(self) -> bool:
        """Downloads the latest state, if needed. Returns whether this peer's state was replaced."""
        latest = max(
            (other.version for other in self._other_progress(fresh=False)), default=self.version
        )
        if latest > self.version and versioning.same_initial_state(latest, self.version):
            with self.lock:
                self.advance(latest)
            return False
        follower = None
        # A plain download costs the other peers least, so it is tried first. Being behind again
        # means that a round overtook the download, so this time the rounds are followed.
        if self._downloads:
            follower = RoundFollower(self._replica, self._average, self._other_progress)
        try:
            download = self._transfer.fetch(
                lambda: self._download_and_follow(follower) if follower else self._download()
            )
            if download is None or self._override_run(download):
                return False
            with self.lock, torch.no_grad():
                self._replica.load(download.metadata)
                self.advance(follower.replay(download.version) if follower else download.version)
        finally:
            self.report(0)  # The other peers may be waiting for the download to end.
        self._downloads += 1
        _log.info("caught up with round %d in %.1f s", self.version.step, download.time)
        return True

    def start(self, tensors: RoundTensors, weight: float, *, final: bool = False) -> PendingRound:
        """Begins a round. ``final`` says that this peer has finished training."""
        # The note holds `final`, and a digest that shows whether peers' parameters have diverged.
        sample = versioning.digest(None, _sample_values(self._replica.shared.values()))
        note = bytes([final]) + sample.to_bytes(8, "little")
        pending = self._average(tensors, weight, note=note, version=self.version)
        self.report(weight, waiting=True)
        return pending

    def wait(self, pending: PendingRound) -> RoundOutcome:
        """Waits for a round. A timeout is only logged, and gives an outcome with no version."""
        try:
            report = pending.wait()
        except TimeoutError as error:  # No group formed, but a later attempt may find one.
            _log.warning("%s. Trying again after the next step", error)
            self.report(0)
            return RoundOutcome()
        if report.behind:
            self._swarm.peers()  # Refreshes the peer table, so that `catch_up` sees who is ahead.
            return RoundOutcome(behind=True)
        self._downloads, self._mismatched = 0, False
        if self._swarm.id in report.left_out:
            _log.warning("this peer's values are not finite, and were left out of a round")
        notes = [member.note for member in report.members if member.note]
        if len({note[1:] for note in notes}) > 1 and not self._warned:
            self._warned = True
            _log.warning(
                "peers that have seen the same rounds hold different parameters: their devices "
                "round differently, a download was lossy, or something else has changed them"
            )
        final = all(note[0] for note in notes)
        return RoundOutcome(report.version, report.weight > 0, final=final, report=report)

    def advance(self, version: Version) -> None:
        """Sets this peer's version, and reports it to the other peers."""
        self.version, self._advanced_at = version, time.monotonic()
        self.report(0)

    def state_dict(self) -> dict[str, Any]:
        codecs = state_dicts.as_tensors(self._swarm.state_dict(key=self._key))
        return {"version": list(self.version), "codecs": codecs}

    def saved_version(self, state: Mapping[str, Any]) -> Version:
        if "version" not in state:
            raise DecodeError("the state is that of a fixed group, and this is a swarm")
        return Version(*state["version"])

    def load_codecs(self, state: Mapping[str, Any], residuals: bool) -> None:
        codecs = state["codecs"] if residuals else state["codecs"] | {"streams": {}}
        self._swarm.load_state_dict(codecs, key=self._key)

    def resume(self, version: Version) -> None:
        """Takes a checkpoint's version, without reporting it yet."""
        self.version, self._downloads = version, 0

    def close(self) -> None:
        self._claim.release()

    def _average(self, tensors: RoundTensors, weight: float, **options: Any) -> PendingRound:
        options = self._options | options
        return tensors.average(self._swarm, weight, self._replica.codec, key=self._key, **options)

    def _override_run(self, download: Download) -> bool:
        """Returns whether this peer's state outranks the downloaded one, by their provenance.

        If so, this peer takes a version just above the run's, so that the other peers download its
        state.
        """
        run = Provenance.from_json(download.metadata["provenance"])
        # A founder's second optimizer must not replace the run that its first optimizer was in.
        is_founder = self._swarm._is_founder and not self._claim.is_reused
        if not self._replica.provenance().outranks(run, self._swarm.id if is_founder else None):
            return False
        _log.warning("the other peers began from other weights, and start again from this one's")
        latest = max([download.version, *(other.version for other in self._other_progress())])
        with self.lock:
            contents = versioning.contents_of(self.version)
            self.advance(versioning.just_above(latest, contents)._replace(step=self.version.step))
        return True

    def _download(self) -> Download | None:
        """Downloads the state. Other peers' rounds wait for at most ``_SHORT_DOWNLOAD`` seconds."""
        with self._swarm._start_download(self._key, self.version) as pending:
            deadline = time.monotonic() + _SHORT_DOWNLOAD
            while not pending.done() and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS / 10)
            if not pending.done():
                self.report(0, downloading=True)
            return pending.wait()

    def _download_and_follow(self, follower: RoundFollower) -> Download | None:
        """Downloads the state, while ``follower`` collects the rounds that happen meanwhile."""
        self.report(0, downloading=True, waiting=True)
        follower.begin(self.version)
        with self._swarm._start_download(self._key, self.version) as pending:
            # Starting a download pauses the other peers' rounds, and this report resumes them.
            self.report(0, downloading=True, waiting=True)
            while not pending.done():
                follower.poll()
            download = pending.wait()
        # A first mismatch may come from this peer's outdated state, which the download replaces.
        if follower.mismatch and self._mismatched:
            raise follower.mismatch
        self._mismatched = follower.mismatch is not None
        return download

    def _waits_for_this_peer(self, other: Progress) -> bool:
        return other.waiting and not other.downloading and other.version == self.version

    def _other_peers(self, *, fresh: bool) -> list[PeerInfo]:
        """The other peers that use this key. Without ``fresh``, as last seen, with no wait."""
        peers = self._swarm.peers(fresh=fresh)
        return [peer for peer in peers if peer.id != self._swarm.id and self._key in peer.progress]

    def _other_progress(self, *, fresh: bool = True) -> list[Progress]:
        return [peer.progress[self._key] for peer in self._other_peers(fresh=fresh)]


def _sample_values(tensors: Iterable[torch.Tensor]) -> Iterable[torch.Tensor]:
    """Evenly spaced values of each tensor: about 64, or all the values of a small tensor."""
    return (x.flatten()[:: max(x.numel() // 64, 1)] for x in map(local_view, tensors))
