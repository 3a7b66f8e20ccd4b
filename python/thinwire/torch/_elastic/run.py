"""The state that all hosts of a run share, and what a round does to it."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from thinwire._core import Codec
from thinwire.swarm import Version
from thinwire.torch._elastic.mirror import Mirror, MirroredSlice, SwarmRound
from thinwire.torch._elastic.pace import Pace
from thinwire.torch._elastic.records import Note, RoundLog, RoundRecord
from thinwire.torch._local.fragments import Fragments
from thinwire.torch._local.plan import Plan
from thinwire.torch._local.planned_steps import passes_for_sync
from thinwire.torch._swarm import versioning
from thinwire.torch._tensors import checksums

_MIN_LOG_BYTES = 64 << 20
_MIN_PART_BYTES, _MAX_PART_BYTES = 1 << 11, 1 << 16


class Kind(enum.Enum):
    """What a round is for."""

    PROBE = enum.auto()
    """Measures the link, after a host has come."""
    DENSE = enum.auto()
    """Sends all that a host has learnt while it was alone."""
    PLANNED = enum.auto()
    CLOSING = enum.auto()
    """Ends a ``sync``, if the hosts' digests of all their tensors agree."""


@dataclass
class Counts:
    step: int = 0
    """That of the host that is furthest on."""
    samples: int = 0
    """Of all hosts together."""
    stream_end: int = 0
    """How many samples have been handed out to hosts."""
    hosts: int = 1
    """In the last round."""
    turn: int = 0
    dense_rounds_left: int = 0
    rounds_since_sync: int = 0
    """Those in which some host had something to send."""
    final_rounds: int = 0
    """The latest rounds in a row in which all hosts were in ``sync``."""


class Outcome(NamedTuple):
    """What a round means for each of its members."""

    grants: list[range]
    """For each member, its next positions in the run's stream of samples."""
    is_void: bool = False
    """Whether the members' shared values differed, so that nothing was merged."""
    ends_sync: bool = False


def _checksums_of(part: MirroredSlice) -> list[int]:
    return sorted(checksums([part.shared, *part.bases.values()]))


class Run:
    """Hosts with the same ``version`` have the same bits in all of this, and in the shared values.

    Nothing here reads a clock, or depends on which host it runs on.
    """

    def __init__(self, mirror: Mirror, local_steps: int | None) -> None:
        self.mirror, self.pace, self.counts = mirror, Pace(mirror.demands, local_steps), Counts()
        self.version = Version()
        self.log = RoundLog(self.version, max(mirror.nbytes, _MIN_LOG_BYTES))
        self.merged_checksums: dict[str, list[int]] = {}
        """Those of each slice after its last merge. Of two hosts, they tell which is at fault."""
        self._fragments = Fragments(list(mirror.slices.values()), self.pace.traffic)

    @property
    def kind(self) -> Kind:
        """Of the next round."""
        counts, plan = self.counts, self.pace.plan
        if self.pace.is_probing or plan is None:
            return Kind.PROBE
        if counts.dense_rounds_left:
            return Kind.DENSE
        passes = counts.rounds_since_sync and passes_for_sync(counts.rounds_since_sync, plan)
        is_over = counts.final_rounds >= max(passes * plan.fragments, 1)
        return Kind.CLOSING if is_over else Kind.PLANNED

    @property
    def is_settled(self) -> bool:
        """Whether the rounds that follow a host's arrival are over."""
        return self.kind in (Kind.PLANNED, Kind.CLOSING)

    @property
    def plan(self) -> Plan | None:
        """Of the next round, if that has updates."""
        if self.kind is Kind.DENSE:
            return self.pace.dense_plan()
        return self.pace.plan if self.kind is Kind.PLANNED else None

    def next_slices(self) -> list[MirroredSlice]:
        if (plan := self.plan) is None:
            return []
        self._fragments.assign(plan)
        parts = self._fragments.slices_of(self.counts.turn)
        return [self.mirror.slices[part.name] for part in parts]

    def next_round(self, *, contributes: bool) -> SwarmRound:
        """Builds the next round's tensors, and changes nothing."""
        tensors = SwarmRound(self.next_slices(), contributes=contributes)
        if tensors.parts:
            self._fragments.add_updates(tensors, self.counts.turn)
        elif self.kind is Kind.PROBE:
            zeros = torch.zeros(self.pace.probe_values, dtype=torch.float32, device="cpu")
            tensors.add({"#probe": zeros}, "unspecified", Codec("none"))
        return tensors

    def part_bytes(self, tensors: SwarmRound) -> int:
        """Small enough that every host reduces some parts. A residual needs the same cut always."""
        if any(codec.remembers for codec in tensors.codecs.values()):
            return _MAX_PART_BYTES
        share = int(self._fragments.bytes_of(tensors) / (3 * self.counts.hosts))
        return min(max(share, _MIN_PART_BYTES), _MAX_PART_BYTES)

    def digest_and_damage(self) -> tuple[int, bool]:
        """A digest of what the next round builds on, and whether that is known to be damaged.

        Each slice is thus compared between the hosts before it is used.
        """
        parts = self.mirror.slices.values() if self.kind is Kind.CLOSING else self.next_slices()
        sums = {part.name: _checksums_of(part) for part in parts}
        is_damaged = any(self.merged_checksums.get(name, it) != it for name, it in sums.items())
        numbers = [dataclasses.astuple(self.counts), self.pace.bytes_per_second]
        return versioning.digest([numbers, sums]), is_damaged

    def apply(self, record: RoundRecord, tensors: SwarmRound | None = None) -> Outcome:
        """Applies a round. ``tensors`` are this host's, with the means, if it was a member."""
        is_void = len({note.digest for note in record.notes}) > 1
        kind, has_means = self.kind, any(record.weights)
        self.version = record.version
        self.log.add(record)
        grants = self._count(record.notes)
        if is_void:
            return Outcome(is_void=True, grants=grants)

        if tensors is None:
            tensors = self.next_round(contributes=False)
            if has_means:
                tensors.decode_replies(record.replies)
        nbytes = self._fragments.bytes_of(tensors) if has_means and tensors.values else 0
        if has_means:
            tensors.merge()
            self.merged_checksums |= {part.name: _checksums_of(part) for part in tensors.parts}
        self.counts.turn += kind in (Kind.DENSE, Kind.PLANNED)
        self.counts.dense_rounds_left -= kind is Kind.DENSE
        self.pace.record(record.notes, nbytes)
        ends_sync = self._follow_sync(kind, record.notes, has_means and bool(tensors.parts))
        if any(note.wants_probe for note in record.notes):
            self.pace.begin_probe()
        elif kind is Kind.PROBE and not self.pace.is_probing:
            self._plan_dense_rounds(max(note.solo_steps for note in record.notes))
        return Outcome(ends_sync=ends_sync, grants=grants)

    def _count(self, notes: Sequence[Note]) -> list[range]:
        counts = self.counts
        counts.hosts = len(notes)
        counts.step = max(counts.step, *(note.step for note in notes))
        counts.samples = max(counts.samples, *(note.resumed_samples for note in notes))
        counts.samples += sum(note.samples for note in notes)
        counts.stream_end = max(counts.stream_end, *(note.stream_end for note in notes))
        grants = []
        for note in notes:
            grants.append(range(counts.stream_end, counts.stream_end + note.wanted_samples))
            counts.stream_end += note.wanted_samples
        return grants

    def _plan_dense_rounds(self, solo_steps: int) -> None:
        if self.pace.is_worth_dense_rounds(solo_steps):
            self.counts.dense_rounds_left = self.pace.dense_plan().fragments
        self.counts.rounds_since_sync += solo_steps > 0

    def _follow_sync(self, kind: Kind, notes: Sequence[Note], has_updates: bool) -> bool:
        """Counts the rounds of a ``sync``, and returns whether this one has ended it."""
        counts = self.counts
        syncing = [note for note in notes if note.is_syncing]
        is_final = bool(syncing) and all(note.is_syncing or note.is_idle for note in notes)
        is_final &= all(note.known_hosts <= len(notes) for note in notes)
        has_stepped = any(note.samples for note in notes)
        counts.rounds_since_sync += has_stepped or (has_updates and not is_final)
        if not is_final:
            counts.final_rounds = 0
        elif kind is Kind.PLANNED:
            counts.final_rounds += 1
        elif kind is Kind.CLOSING and len({note.extras_digest for note in syncing}) == 1:
            counts.final_rounds = counts.rounds_since_sync = 0
            return True
        return False

    def jump_to(self, version: Version) -> None:
        """Takes a version that no round of this host's log has led to."""
        self.version = version
        self.log.restart(version)

    def state(self) -> dict[str, Any]:
        """All but the shared values."""
        return {
            "version": list(self.version),
            "counts": dataclasses.asdict(self.counts),
            "pace": self.pace.state(),
            "slices": [part.shared_state() for part in self.mirror.slices.values()],
        }

    def load(self, state: Mapping[str, Any]) -> None:
        self.jump_to(Version(*state["version"]))
        self.counts = Counts(**state["counts"])
        self.pace.load(state["pace"])
        for part, saved in zip(self.mirror.slices.values(), state["slices"], strict=True):
            part.load_shared_state(saved)
