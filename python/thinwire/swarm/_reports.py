"""The values that a swarm reports. Peers are identified by ``id``, and times are in seconds."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

TRAINING_HOSTS = "training hosts"
"""The key in the directory under which each host of ``compress`` has its status, as JSON."""


class Version(NamedTuple):
    """Identifies a state that peers advance in lockstep.

    Equal versions have seen the same rounds. Of two different versions, the greater wins.

    Attributes:
        work: The total weight of the rounds so far.
        step: The number of rounds so far.
        lineage: A hash of the rounds' ids.
    """

    work: float = 0.0
    step: int = 0
    lineage: int = 0


class Progress(NamedTuple):
    """A peer's progress in one piece of shared work, such as training one model.

    Attributes:
        version: The version of the peer's state.
        samples: Samples processed since the peer reached ``version``.
        samples_per_second: The peer's throughput.
        waiting: Whether the peer has begun the next round.
        downloading: Whether the peer is fetching a newer state. Rounds then wait for the peer only
            if it is also ``waiting``.
        finishing: Whether the peer has taken its last step and waits for the others.
    """

    version: Version = Version()
    samples: float = 0.0
    samples_per_second: float = 0.0
    waiting: bool = False
    downloading: bool = False
    finishing: bool = False


class SwarmStats(TypedDict):
    """Totals for one peer. The byte counts include heartbeats and the directory, but not TLS.

    Attributes:
        rounds: Completed averaging rounds.
        bytes_sent: Bytes sent to other peers.
        bytes_received: Bytes received from other peers.
    """

    rounds: int
    bytes_sent: int
    bytes_received: int


@dataclass(frozen=True)
class PeerInfo:
    """What a peer last published about itself.

    Attributes:
        id: The peer's ``Swarm.id``.
        address: The peer's ``"HOST:PORT"``, or ``None`` for a client.
        kind: ``"full"``, ``"client"`` or ``"auxiliary"``.
        label: The label that the peer was given.
        bytes_per_second: The declared or measured speed of the peer's link, or ``None`` if unknown.
        stats: The peer's totals of rounds and bytes.
        progress: The peer's latest progress report under each key.
        age: Seconds since the peer published this.
    """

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
    """One member of a completed averaging round.

    Attributes:
        id: The member's ``Swarm.id``.
        weight: The member's weight in the mean.
        finite: If false, the member had non-finite values and was left out of the mean.
        auxiliary: Whether the member only reduced, and sent no tensors.
        share: How many values the member reduced.
        note: The ``note`` that the member passed to ``Swarm.average``.
    """

    id: str
    weight: float
    finite: bool
    auxiliary: bool
    share: int
    note: bytes


@dataclass(frozen=True)
class RoundReport:
    """The outcome of ``Swarm.average``.

    Attributes:
        members: The group, including this peer.
        version: The ``version`` argument as advanced by this round, or ``None`` if none was given.
        id: The round's id, which is the same on all members.
        behind: Whether another peer has a greater version, in which case there was no round.
        failures: Why each earlier attempt failed.
        search_time: Seconds spent in matchmaking.
        failed_time: Seconds spent in failed exchanges, mostly on detecting the failure.
        exchange_time: Seconds spent in the exchange that succeeded.
        bytes_sent: Bytes of encoded parts that this peer sent to other reducers.
        bytes_received: Bytes of encoded replies that this peer received from other reducers.
        replies: With ``keep_replies``, each part's encoded reply, in the order of the tensors'
            values. Pass a reply to ``decode``.
    """

    members: tuple[RoundMember, ...]
    version: Version | None
    id: int
    behind: bool
    failures: tuple[str, ...]
    search_time: float
    failed_time: float
    exchange_time: float
    bytes_sent: int
    bytes_received: int
    replies: tuple[bytes, ...] = field(default=(), repr=False)

    @property
    def contributors(self) -> tuple[str, ...]:
        """The ids of the members whose values are in the mean. Every part has the same ones."""
        return tuple(member.id for member in self.members if member.weight > 0)

    @property
    def left_out(self) -> tuple[str, ...]:
        """The ids of the members that had a NaN or an infinity."""
        return tuple(member.id for member in self.members if not member.finite)

    @property
    def weight(self) -> float:
        """The total weight of the members."""
        return sum(member.weight for member in self.members)


@dataclass(frozen=True)
class Download:
    """The state that ``Swarm.download_state`` fetched.

    Attributes:
        metadata: The metadata that the donor, the peer that served the state, offered.
        tensors: NumPy arrays, in a list or a dict as they were offered. bfloat16 is widened to
            float32.
        version: The version of the state.
        donor: The id of the peer that delivered the state.
        failures: Why each earlier donor failed.
        bytes_received: Bytes downloaded, including those from donors that failed.
        time: Seconds that the download took.
    """

    metadata: Any
    tensors: Any
    version: Version
    donor: str
    failures: tuple[str, ...]
    bytes_received: int
    time: float


def to_swarm_stats(fields: tuple[int, int, int]) -> SwarmStats:
    return {"rounds": fields[0], "bytes_sent": fields[1], "bytes_received": fields[2]}


def to_peer_info(fields: tuple[Any, ...]) -> PeerInfo:
    peer_id, address, kind, label, bytes_per_second, stats, progress, age = fields
    progress = {key: Progress(Version(*values[0]), *values[1:]) for key, values in progress.items()}
    return PeerInfo(
        peer_id,
        address or None,
        kind.name,
        label,
        bytes_per_second,
        to_swarm_stats(stats),
        progress,
        age,
    )
