"""Averaging among peers that join and leave at any time.

``Swarm`` is one peer. The other classes are its arguments and results.
"""

from thinwire.swarm._reports import (
    Download,
    PeerInfo,
    Progress,
    RoundMember,
    RoundReport,
    SwarmStats,
    Version,
)
from thinwire.swarm._round import PendingRound
from thinwire.swarm._swarm import Swarm

__all__ = [
    "Download",
    "PeerInfo",
    "PendingRound",
    "Progress",
    "RoundMember",
    "RoundReport",
    "Swarm",
    "SwarmStats",
    "Version",
]
