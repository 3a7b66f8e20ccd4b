"""Keeps up with a run's rounds during a download that takes longer than a round."""

import time
from collections.abc import Callable, Iterable

from thinwire._errors import MismatchError, TimeoutError
from thinwire.swarm import PendingRound, Progress, RoundReport, Version
from thinwire.torch._swarm.replica import Replica
from thinwire.torch._swarm.zero_rows import restore_zeros

POLL_SECONDS = 0.05
"""The interval at which the other peers' progress is checked."""

_REPORT_DELAY = 0.25  # Seconds until a round that has begun shows in its members' reports.
# A peer that waits alone for `matchmaking_time` forms a group of one, which a follower must not.
_LONG_TIMEOUTS = {"matchmaking_time": 600.0, "timeout": 600.0}


class RoundFollower:
    """Takes part in rounds with a weight of 0, and keeps their results to apply them later.

    The other peers thus never wait for the download, and their rounds already take as long as they
    will with this peer. The results stay encoded, so they take no more memory than the bytes
    received.

    ``average`` starts a round, and ``others`` returns the other peers' progress.
    """

    def __init__(
        self,
        replica: Replica,
        average: Callable[..., PendingRound],
        others: Callable[[], Iterable[Progress]],
    ) -> None:
        self._replica, self._average, self._others = replica, average, others
        # Keyed by the version from which the round began. None if the round gave no result.
        self._rounds: dict[Version, RoundReport | None] = {}
        self.mismatch: MismatchError | None = None
        """The error from a round whose tensors or options differed from this peer's."""

    def begin(self, own: Version) -> None:
        """Makes the other peers wait for this peer in every later round."""
        # This request fails, because `own` is outdated. Its purpose is a side effect: later rounds
        # wait for a peer that has asked to join.
        self._join_round(own)
        time.sleep(_REPORT_DELAY)
        self.poll()

    def poll(self) -> None:
        """Takes part in the next round, if a peer has begun it."""
        others = [progress for progress in self._others() if not progress.downloading]
        latest = max((progress.version for progress in others), default=None)
        begun = any(progress.waiting and progress.version == latest for progress in others)
        if latest is not None and begun and latest not in self._rounds and not self.mismatch:
            self._join_round(latest)
        else:
            time.sleep(POLL_SECONDS)

    def replay(self, version: Version) -> Version:
        """Applies the rounds that followed ``version``, and returns the version after them."""
        while (report := self._rounds.pop(version, None)) and report.version is not None:
            tensors = self._replica.round_tensors(version.step)
            if report.weight > 0:
                tensors.decode_replies(report.replies)
                restore_zeros(tensors)
            self._replica.replay(tensors, report.weight > 0)
            version = report.version
        return version

    def _join_round(self, version: Version) -> None:
        tensors = self._replica.round_tensors(version.step)
        pending = self._average(tensors, 0, version=version, keep_replies=True, **_LONG_TIMEOUTS)
        self._rounds[version] = None
        try:
            while not pending.done():
                if not self._is_under_way(version):
                    return
                time.sleep(POLL_SECONDS / 5)
            report = pending.wait()
        except TimeoutError:
            return
        except MismatchError as error:
            self.mismatch = error
            return
        finally:
            pending.cancel()
        if any(member.note for member in report.members):  # Followers send no note.
            self._rounds[version] = report

    def _is_under_way(self, version: Version) -> bool:
        """Whether another peer is in the round that begins from ``version``, or has ended it."""
        return any(
            progress.version > version or (progress.version == version and progress.waiting)
            for progress in self._others()
            if not progress.downloading
        )
