"""Keeps peers that were quicker to start from replacing a founder's weights or a checkpoint.

Versions compare the work done, so one round on a newcomer's random weights would beat any founder.
So a state also says which weights its run began from, and a young run yields to a better origin.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from thinwire._errors import MismatchError
from thinwire.torch._swarm.versioning import Origin

_YOUNG = 600.0  # Seconds of a run that may be dropped for better initial weights.


@dataclass
class Provenance:
    origin: Origin
    weights: int | None
    """A digest of the weights that the run began from. A state without one outranks none."""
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
        """Whether this state is to replace ``run``, although that has done more work.

        ``founder`` is this peer's id, if it began the swarm. A founder that has been restarted has
        a new id, so it is a newcomer to the run.
        """
        if self.origin <= run.origin or self.weights in (None, run.weights):
            return False
        is_founder = founder in run.peers
        if (age := time.monotonic() - run.began) < _YOUNG:
            return is_founder or self.origin == Origin.TRAINED
        if is_founder:
            raise MismatchError(
                f"this peer began the swarm, but others have trained from other weights for "
                f"{age:.0f} s. To join their run, make the Swarm with peers=. To begin from this "
                "peer's weights, stop the others and start them again"
            )
        return False
