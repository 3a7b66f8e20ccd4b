"""Makes the versions of initial and loaded states, which are the result of no round.

The greatest version prevails, so these versions decide whose weights all peers get. A version's
``lineage`` holds an ``Origin`` in its top two bits, and below them a digest of the state, here
called its ``contents``.
"""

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
    """Where a peer's weights came from. Before the first round, the greatest origin prevails."""

    JOINED = 0
    """The weights of a peer that found another peer already using the key."""
    FIRST = 1  # The weights of the first peer to use the key.
    FOUNDER = 2
    """The weights of the founder, which is the peer that began the swarm."""
    LOADED = 3
    """Weights that were loaded after the optimizer was made."""
    TRAINED = 4
    """Weights from a checkpoint, or loaded between steps. This value does not fit in a lineage."""


def digest(data: object, tensors: Iterable[torch.Tensor] = ()) -> int:
    """A 62-bit hash of ``data``, which must be JSON-serializable, and of the tensors' bits."""
    return digest_of(tensors, json.dumps(data).encode()) % (1 << _DIGEST_BITS)


def fingerprint(state: Mapping[str, Any]) -> int:
    """The digest of a nested state, with its tensors."""
    structure, tensors, _ = _state_tree.flatten(state)
    return digest(structure, tensors.values())


def initial(origin: Origin, contents: int) -> Version:
    return Version(lineage=origin << _DIGEST_BITS | contents)


def for_new_peer(swarm: Swarm, key: str, contents: int) -> Version:
    """The version of a peer that has just begun to use ``key``.

    The founder's version is the greatest even if the founder is slower to start, as rank 0's
    weights prevail in DDP.
    """
    if swarm._is_founder:
        return initial(Origin.FOUNDER, contents)
    late = any(key in peer.progress and peer.id != swarm.id for peer in swarm.peers())
    return initial(Origin.JOINED if late else Origin.FIRST, contents)


def just_above(version: Version, contents: int) -> Version:
    """A version that prevails over ``version``, but not over the result of its next round."""
    return Version(version.work + _work_epsilon(version), version.step, contents)


def just_below(version: Version, contents: int) -> Version:
    """A version that yields to ``version``, but not to the result of an earlier round."""
    return Version(version.work - _work_epsilon(version), version.step, contents)


def origin_of(version: Version) -> int:
    return version.lineage >> _DIGEST_BITS


def contents_of(version: Version) -> int:
    return version.lineage % (1 << _DIGEST_BITS)


def same_initial_state(a: Version, b: Version) -> bool:
    """Whether both versions name the same state before any round, whatever their origins."""
    return a[:2] == b[:2] == (0, 0) and contents_of(a) == contents_of(b)


def _work_epsilon(version: Version) -> float:
    """An amount of work that is far less than any round's."""
    return max(version.work, 1) * 2**-40
