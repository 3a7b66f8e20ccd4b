"""What a host does when a round shows that its state is not sound, or not that of the others."""

from collections import Counter

from thinwire._errors import MismatchError
from thinwire.torch import _report
from thinwire.torch._elastic.catch_up import CatchUp
from thinwire.torch._elastic.presence import Presence
from thinwire.torch._elastic.records import Note, RoundRecord
from thinwire.torch._elastic.run import Run

_MAX_FAULTS = 3
_SOUND_ROUNDS = 100
"""After so many, a fault no longer counts as one of a series."""
_YIELD_SECONDS = 1


class Repairs:
    """All members of a round see the same notes, and so agree on who has to give way."""

    def __init__(self, run: Run, presence: Presence, catch_up: CatchUp) -> None:
        self._run, self._presence, self._catch_up = run, presence, catch_up
        self._series: dict[str, tuple[int, int]] = {}
        """For each kind of fault, how many there have been in a row, and the round of the last."""

    def _keeps_happening(self, fault: str) -> bool:
        count, last_round = self._series.get(fault, (0, 0))
        this_round = self._run.version.step
        count = 1 if this_round > last_round + _SOUND_ROUNDS else count + 1
        self._series[fault] = count, this_round
        return count > _MAX_FAULTS

    def after_non_finite(self) -> None:
        """Goes back to the shared values. Call this with the peer's lock held."""
        if self._keeps_happening("non-finite"):
            raise FloatingPointError(
                "this host's weights keep becoming NaN or infinite, so its training has diverged"
            )
        _report.log.warning("this host's weights were not finite, so it drops its last steps.")
        for part in self._run.mirror.slices.values():
            part.drop_unsent()

    def after_void_round(self, record: RoundRecord, own: Note) -> None:
        sound = [note for note in record.notes if not note.is_damaged] or record.notes
        [(digest, _)] = Counter(note.digest for note in sound).most_common(1)
        if own.digest != digest:
            pairs = zip(record.ids, record.notes, strict=True)
            self._catch_up.repair([host for host, note in pairs if note.digest == digest])

    def after_mismatch(self, error: MismatchError) -> None:
        """Hosts with one key have one model, so a round of another shape means a damaged state."""
        if self._keeps_happening("mismatch"):
            raise error
        others = self._presence.active()
        if len(others) > 1 or any(host < self._presence.swarm.id for host in others):
            self._catch_up.repair(others)
        else:  # Of two hosts, both get the error, and only one may give way.
            self._presence.pause(_YIELD_SECONDS)

    def even_out_extras(self, record: RoundRecord, own: Note) -> None:
        """The most common extras prevail, and else those of the host that has trained longest."""
        pairs = zip(record.ids, record.notes, strict=True)
        notes = {host: note for host, note in pairs if own.wants_probe or note.is_syncing}
        votes = Counter(note.extras_digest for note in notes.values())

        def precedence(host: str) -> tuple[object, ...]:
            note = notes[host]
            return votes[note.extras_digest], not note.wants_probe, note.step, host

        if notes and notes[donor := max(notes, key=precedence)].extras_digest != own.extras_digest:
            self._catch_up.take_extras(donor)
