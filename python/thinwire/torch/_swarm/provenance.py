"""Keeps peers that started sooner from replacing a founder's weights or a checkpoint.

The founder is the peer that began the swarm. Versions compare the work done, so one round on a new
peer's random weights would beat the founder's weights. Therefore a state also records which weights
its run began from, and a recent run yields to weights of a higher ``Origin``.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from thinwire._errors import MismatchError
from thinwire.torch._swarm.versioning import Origin

# A run up to this old may be dropped in favour of initial weights of a higher origin.
_MAX_DROPPABLE_AGE_SECONDS = 600.0


@dataclass
class Provenance:
    """Where a run's initial weights came from, and when the run began."""

    origin: Origin
    weights: int | None
    """A digest of the run's initial weights. With ``None``, the state outranks no run."""
    peers: Sequence[str] = ()
    """The ids of the peers that were in the swarm when the run began."""
    began: float = field(default_factory=time.monotonic)

    def to_json(self) -> list[Any]:
        return [int(self.origin), self.weights, list(self.peers), time.monotonic() - self.began]

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> "Provenance":
        origin, weights, peers, age = values
        return cls(Origin(origin), weights, peers, time.monotonic() - age)

    def outranks(self, run: "Provenance", founder: str | None) -> bool:
        """Whether this state should replace ``run``, although ``run`` has done more work.

        ``founder`` is this peer's id if this peer began the swarm. A restarted founder has a new
        id, so it counts as new to the run. Raises ``MismatchError`` if the founder finds a run that
        is too old to drop.
        """
        if self.origin <= run.origin or self.weights in (None, run.weights):
            return False
        is_founder = founder in run.peers
        if (age := time.monotonic() - run.began) < _MAX_DROPPABLE_AGE_SECONDS:
            return is_founder or self.origin == Origin.TRAINED
        if is_founder:
            raise MismatchError(
                f"this peer began the swarm, but others have trained from other weights for "
                f"{age:.0f} s. To join their run, make the Swarm with peers=. To begin from this "
                "peer's weights, stop the others and start them again"
            )
        return False
