"""What a swarm tells its caller. Peers go by their ``id``, and times are in seconds."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict


class Version(NamedTuple):
    """Names a state that peers advance in lockstep.

    Equal versions have seen the same rounds. Of two that differ, the greater prevails.
    """

    work: float = 0.0
    """The total weight of those rounds."""
    step: int = 0
    lineage: int = 0


class Progress(NamedTuple):
    version: Version = Version()
    samples: float = 0.0
    """Since the peer reached that version."""
    samples_per_second: float = 0.0
    waiting: bool = False
    """Whether it has begun the next round."""
    downloading: bool = False
    """Whether it is fetching a newer state. Rounds wait for it only if it is also ``waiting``."""
    finishing: bool = False
    """Whether it has taken its last step, and waits for the others."""


class SwarmStats(TypedDict):
    """Totals for one peer. Bytes include heartbeats and the directory, but not TLS."""

    rounds: int
    bytes_sent: int
    bytes_received: int


@dataclass(frozen=True)
class PeerInfo:
    """What a peer said of itself, ``age`` seconds ago."""

    id: str
    address: str | None
    kind: str
    label: str
    bytes_per_second: float | None
    stats: SwarmStats
    progress: dict[str, Progress]
    age: float


@dataclass(frozen=True)
class RoundMember:
    id: str
    weight: float
    """What it counted for."""
    finite: bool
    """If not, its values were left out."""
    auxiliary: bool
    share: int
    """How many values it reduced."""
    note: bytes


@dataclass(frozen=True)
class RoundReport:
    members: tuple[RoundMember, ...]
    version: Version | None
    """What the given version has become."""
    id: int
    behind: bool
    """Another peer has a greater version, so there was no round."""
    failures: tuple[str, ...]
    """Why each earlier attempt failed."""
    search_time: float
    failed_time: float
    """In exchanges that failed, which is mostly waiting to know it."""
    exchange_time: float
    bytes_sent: int
    bytes_received: int
    replies: tuple[bytes, ...] = field(default=(), repr=False)
    """With ``keep_replies``, each part's reply for ``decode``, in the order of the values."""

    @property
    def contributors(self) -> tuple[str, ...]:
        """Those whose values are in the mean, all of them in every part of it."""
        return tuple(member.id for member in self.members if member.weight > 0)

    @property
    def left_out(self) -> tuple[str, ...]:
        """Those that had a NaN or an infinity."""
        return tuple(member.id for member in self.members if not member.finite)

    @property
    def weight(self) -> float:
        return sum(member.weight for member in self.members)


@dataclass(frozen=True)
class Download:
    metadata: Any
    tensors: Any
    """NumPy arrays, in a list or in the map that was offered. bfloat16 is widened to float32."""
    version: Version
    donor: str
    failures: tuple[str, ...]
    """Why it had to move on from other donors."""
    bytes_received: int
    time: float


def stats_from(fields: tuple[int, int, int]) -> SwarmStats:
    return {"rounds": fields[0], "bytes_sent": fields[1], "bytes_received": fields[2]}


def peer_from(fields: tuple[Any, ...]) -> PeerInfo:
    name, address, kind, label, bytes_per_second, stats, progress, age = fields
    progress = {key: Progress(Version(*of[0]), *of[1:]) for key, of in progress.items()}
    return PeerInfo(
        name, address or None, kind.name, label, bytes_per_second, stats_from(stats), progress, age
    )
