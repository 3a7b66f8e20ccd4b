"""Versions of states that no round has made. The greatest prevails, so they say whose is kept."""

import enum
import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from thinwire.swarm import Swarm, Version
from thinwire.torch import _state_tree
from thinwire.torch._tensors import digest_of

_DIGEST_BITS = 62  # The two bits of a lineage above these hold its origin.


class Origin(enum.IntEnum):
    """Before the first round, the weights with the greatest origin prevail."""

    JOINED = 0
    """Another peer was there before."""
    FIRST = 1
    FOUNDER = 2
    """On the peer that began the swarm."""
    LOADED = 3
    """Loaded after the optimizer was made."""
    TRAINED = 4
    """From a checkpoint, or loaded between steps. A lineage has no room for this one."""


def digest(data: object, tensors: Iterable[torch.Tensor] = ()) -> int:
    """Of anything fit for JSON, and of the tensors' bits."""
    return digest_of(tensors, json.dumps(data).encode()) % (1 << _DIGEST_BITS)


def fingerprint(state: Mapping[str, Any]) -> int:
    structure, tensors, _ = _state_tree.flatten(state)
    return digest(structure, tensors.values())


def initial(origin: Origin, contents: int) -> Version:
    return Version(lineage=origin << _DIGEST_BITS | contents)


def for_new_peer(swarm: Swarm, key: str, contents: int) -> Version:
    """The founder's is the greatest even if it is slower to start, as rank 0 prevails in DDP."""
    if swarm._is_founder:
        return initial(Origin.FOUNDER, contents)
    late = any(key in peer.progress and peer.id != swarm.id for peer in swarm.peers())
    return initial(Origin.JOINED if late else Origin.FIRST, contents)


def just_above(version: Version, contents: int) -> Version:
    return Version(version.work + _work_epsilon(version), version.step, contents)


def just_below(version: Version, contents: int) -> Version:
    return Version(version.work - _work_epsilon(version), version.step, contents)


def origin_of(version: Version) -> int:
    return version.lineage >> _DIGEST_BITS


def contents_of(version: Version) -> int:
    return version.lineage % (1 << _DIGEST_BITS)


def same_initial_state(a: Version, b: Version) -> bool:
    """Whether both name the same initial state, whatever their origins."""
    return a[:2] == b[:2] == (0, 0) and contents_of(a) == contents_of(b)


def _work_epsilon(version: Version) -> float:
    """Far less work than any round's."""
    return max(version.work, 1) * 2**-40
