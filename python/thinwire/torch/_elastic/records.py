"""What a round leaves behind: its members' notes and its result, and a log of those records."""

import struct
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from thinwire._errors import DecodeError
from thinwire.swarm import RoundReport, Version

_LAYOUT = struct.Struct("<qqqqqqIIHffff????")
_BYTES_PER_MEMBER = 256


class Note(NamedTuple):
    """What a host tells the others in a round."""

    digest: int
    """Of the shared state that the round builds on. Hosts that differ must not merge."""
    extras_digest: int
    """Of the tensors that no round averages."""
    step: int
    stream_end: int
    """How far the host has taken samples from the run's stream by itself."""
    resumed_samples: int
    """The run's samples at the host's checkpoint, which other hosts may have loaded too."""
    samples: int
    """How many it has trained on since its last round."""
    wanted_samples: int
    solo_steps: int
    """The unsent steps that it took while it had nobody to average with."""
    known_hosts: int
    """How many it sees in the run, itself included. A ``sync`` must not end without any."""
    step_seconds: float
    round_seconds: float
    """The time of the round before, or 0 if that is not known."""
    pass_seconds: float
    product_seconds: float
    wants_probe: bool
    is_damaged: bool
    """Whether its shared values have changed since it last merged into them."""
    is_syncing: bool
    is_idle: bool
    """Whether it has long taken no step, so that ``sync`` need not wait for it."""
    signs: bytes
    """A sample of its gradients for ``StepScale``, or nothing."""

    def pack(self) -> bytes:
        return _LAYOUT.pack(*self[:-1]) + self.signs

    @staticmethod
    def unpack(data: bytes) -> "Note":
        if len(data) < _LAYOUT.size:
            raise DecodeError("a host has sent a note that is too short")
        return Note._make([*_LAYOUT.unpack_from(data), data[_LAYOUT.size :]])


class RoundRecord(NamedTuple):
    """All that it takes to apply a round. The members are in the same order on all hosts."""

    version: Version
    """The version after the round."""
    ids: list[str]
    weights: list[float]
    notes: list[Note]
    replies: list[bytes]

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.replies)) + _BYTES_PER_MEMBER * len(self.ids)

    @staticmethod
    def of(report: RoundReport) -> "RoundRecord":
        assert report.version is not None
        hosts = [member for member in report.members if not member.auxiliary]
        return RoundRecord(
            report.version,
            [host.id for host in hosts],
            [host.weight for host in hosts],
            [Note.unpack(host.note) for host in hosts],
            list(report.replies),
        )

    def to_state(self) -> dict[str, Any]:
        blocks = [*(note.pack() for note in self.notes), *self.replies]
        data = torch.frombuffer(bytearray().join(blocks), dtype=torch.uint8)
        members = {"ids": self.ids, "weights": self.weights, "sizes": list(map(len, blocks))}
        return {"version": list(self.version), "data": data, **members}

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> "RoundRecord":
        ids, data = state["ids"], state["data"].numpy()
        blocks = [x.tobytes() for x in np.split(data, np.cumsum(state["sizes"])[:-1])]
        notes, replies = list(map(Note.unpack, blocks[: len(ids)])), blocks[len(ids) :]
        return RoundRecord(Version(*state["version"]), ids, state["weights"], notes, replies)


class RoundLog:
    """The latest records, up to ``max_bytes`` of them, for hosts that have missed those rounds."""

    def __init__(self, version: Version, max_bytes: int) -> None:
        self._first, self._max_bytes, self._nbytes = version, max_bytes, 0
        self._records: deque[RoundRecord] = deque()

    def restart(self, version: Version) -> None:
        """Forgets all records, as no round has led to ``version``."""
        self._first, self._nbytes = version, 0
        self._records.clear()

    def add(self, record: RoundRecord) -> None:
        self._records.append(record)
        self._nbytes += record.nbytes
        while self._nbytes > self._max_bytes and len(self._records) > 1:
            oldest = self._records.popleft()
            self._first, self._nbytes = oldest.version, self._nbytes - oldest.nbytes

    def after(self, version: Version) -> list[RoundRecord] | None:
        """The rounds since ``version``, or None if that is too old or on another branch."""
        if not 0 <= (skipped := version.step - self._first.step) <= len(self._records):
            return None
        start = self._records[skipped - 1].version if skipped else self._first
        return list(islice(self._records, skipped, None)) if start == version else None
