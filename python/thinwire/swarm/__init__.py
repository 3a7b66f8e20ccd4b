"""Runs that peers join and leave at will. ``Swarm`` is one peer, and returns the rest."""

from thinwire.swarm._reports import (
    Download,
    Member,
    PeerInfo,
    Progress,
    RoundReport,
    SwarmStats,
    Version,
)
from thinwire.swarm._round import Round
from thinwire.swarm._swarm import Swarm

__all__ = [
    "Download",
    "Member",
    "PeerInfo",
    "Progress",
    "Round",
    "RoundReport",
    "Swarm",
    "SwarmStats",
    "Version",
]
