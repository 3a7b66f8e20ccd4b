"""Brings a host's ``Run`` up to date: by replaying rounds if it can, and otherwise by download."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from functools import partial

from thinwire._errors import Error
from thinwire.swarm import Version
from thinwire.torch._elastic.presence import Presence
from thinwire.torch._elastic.records import RoundRecord
from thinwire.torch._elastic.run import Run
from thinwire.torch._elastic.transfer import STALL_SECONDS, DonorLostError, Donors, Download
from thinwire.torch._swarm import versioning

_SHORT_ABSENCE = 8
"""A host that has missed no more rounds than this keeps its unsent steps."""
_MAX_FAILED_DOWNLOADS = 5
_RETRY_SECONDS = 0.05

_log = logging.getLogger("thinwire")


class CatchUp:
    """Its methods raise ``DonorLostError``, and go on where they were if called again.

    ``replay`` applies a round that this host has missed. ``drop_unsent`` gives up the host's own
    weights, which after a long absence would only set the run back. Both need ``lock`` held.
    """

    def __init__(
        self,
        run: Run,
        presence: Presence,
        lock: threading.Lock,
        replay: Callable[[RoundRecord], object],
        drop_unsent: Callable[[], None],
    ) -> None:
        self._run, self._presence, self._lock = run, presence, lock
        self._replay, self._drop_unsent = replay, drop_unsent
        self._donors = Donors(presence.swarm, presence.key, presence.pause)
        self._download: Download | None = None
        self._failed_downloads = 0

    def follow(self, solo_work: float) -> None:
        """Catches up with the host that is furthest on, unless this one has done more alone."""
        run, others = self._run, self._presence.active()
        best = max(others.items(), key=lambda it: it[1].version, default=None)
        if best is None or best[1].version <= run.version:
            return
        donor, progress = best
        if versioning.same_initial_state(progress.version, run.version):
            with self._lock:
                run.jump_to(progress.version)
            return
        gap = self._donors.gap(donor, run.version, 0)
        if gap and gap.rounds <= _SHORT_ABSENCE:
            self._replay_from(donor)
        elif run.version.work + solo_work > progress.version.work + progress.samples:
            with self._lock:  # The others then find themselves behind, and come to this state.
                run.jump_to(versioning.just_above(progress.version, run.version.lineage))
        else:
            with self._presence.downloading():
                self._follow_after_long_absence(
                    donor, replays=gap is not None and gap.nbytes <= run.mirror.nbytes
                )

    def _follow_after_long_absence(self, donor: str, *, replays: bool) -> None:
        run, before = self._run, self._run.version
        try:
            if not replays:
                self._replace_state(donor, partial(self._presence.donors_after, before), drops=True)
            self._replay_from(next(iter(self._presence.donors_after(run.version)), donor))
        finally:
            if run.version != before:
                with self._lock:
                    self._drop_unsent()

    def repair(self, donors: Collection[str]) -> None:
        """Takes the shared state of ``donors``, and keeps this host's own weights."""
        _log.warning("this host's shared state differed from the others', so it fetches theirs")
        self._download = None
        with self._presence.downloading():
            self._replace_state(min(donors), partial(self._active_among, donors), drops=False)

    def take_extras(self, donor: str) -> None:
        """Takes the tensors that no round averages from ``donor``."""
        own = {name: extra.digest for name, extra in self._run.mirror.extras.items()}
        with self._presence.downloading():
            download = Download(self._donors.manifest(donor), own)
            download.fetch(self._donors, partial(self._active_among, [donor]))
            with self._lock:
                download.install_extras(self._run)

    def _active_among(self, hosts: Collection[str]) -> list[str]:
        return [host for host in self._presence.active() if host in hosts]

    def _replace_state(
        self, donor: str, candidates: Callable[[], list[str]], *, drops: bool
    ) -> None:
        # A download that the rounds have outrun is tried again while they wait.
        self._hold_rounds(self._failed_downloads > 0)
        try:
            # The run may have gone back to a checkpoint from before the earlier try's manifest.
            if self._download is None or not self._donors.gap(donor, self._download.version, 0):
                self._download = Download(self._donors.manifest(donor), self._run.mirror.digests())
            download = self._download
            download.fetch(self._donors, candidates)
            donor = next(iter(candidates()), donor)
            records = self._records_between(donor, download.version, download.last_version)
        finally:
            self._hold_rounds(False)
        self._download = None
        if records is None or not download.fits(records):
            self._failed_downloads += 1
            if self._failed_downloads == _MAX_FAILED_DOWNLOADS:
                raise Error("this host cannot catch up, as the run's state keeps being replaced")
            raise DonorLostError("the rounds since the download began are no longer to be had")
        self._failed_downloads = 0
        with self._lock:
            download.install(self._run, records)
            if drops:  # At once, as a checkpoint must not pair this state with the old weights.
                self._drop_unsent()

    def _records_between(
        self, donor: str, first: Version, last: Version
    ) -> list[RoundRecord] | None:
        records: list[RoundRecord] = []
        deadline = time.monotonic() + STALL_SECONDS
        while (version := records[-1].version if records else first) < last:
            if (gap := self._donors.gap(donor, version)) is None:
                return None
            if gap.records:
                deadline = time.monotonic() + STALL_SECONDS
            elif time.monotonic() > deadline:  # The only host that had the round is lost.
                return None
            else:  # This donor should be about to apply the round.
                self._presence.pause(_RETRY_SECONDS)
            records += gap.records
        return records

    def _replay_from(self, donor: str) -> None:
        left = None
        try:
            while (gap := self._donors.gap(donor, self._run.version)) and gap.records:
                # The last few rounds, or rounds that come nearly as fast as they can be fetched,
                # would never be overtaken.
                gains = left is None or gap.nbytes < left[0] - left[1] / 2
                self._hold_rounds(gap.rounds <= _SHORT_ABSENCE or not gains)
                left = gap.nbytes, sum(record.nbytes for record in gap.records)
                for record in gap.records:
                    with self._lock:
                        self._replay(record)
                    self._presence.report_if_due()
        finally:
            self._hold_rounds(False)

    def _hold_rounds(self, holds: bool) -> None:
        self._donors.holds_rounds = holds
        self._presence.set_waiting(holds)
