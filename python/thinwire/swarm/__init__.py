"""Runs that peers join and leave at will. ``Swarm`` is one peer, and returns the rest."""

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
