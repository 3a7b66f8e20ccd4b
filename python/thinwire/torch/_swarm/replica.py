"""The types through which an optimizer talks to its ``ReplicatedState`` or ``FixedGroup``."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from thinwire._codec.policies import Policy
from thinwire.swarm import RoundReport, Version
from thinwire.torch._swarm.named_tensors import NamedTensors
from thinwire.torch._swarm.provenance import Provenance
from thinwire.torch._swarm.round_tensors import RoundTensors
from thinwire.torch._swarm.untrained_parameters import UntrainedParameters


class RoundOutcome(NamedTuple):
    """How a round ended."""

    version: Version | None = None
    """The state's next version. With ``None`` there was no round, and nothing has changed."""
    usable: bool = False
    """Whether the tensors hold a mean. False if no peer sent finite values with a weight over 0."""
    behind: bool = False
    """Whether the peers' versions differed, so that this peer must call ``catch_up``."""
    final: bool = True
    """Whether every member of the round has finished training."""
    report: RoundReport | None = None
    seconds: float = 0
    """In a fixed group, how long the exchange took."""


class Replica(NamedTuple):
    """One peer's copy of the replicated state, and the optimizer's callbacks that access it."""

    shared: NamedTensors
    """The tensors that must be equal on all peers. They are checked for differences."""
    untrained: UntrainedParameters
    codec: Policy
    save: Callable[[], Mapping[str, Any]]
    """Returns the state to send to a peer that is behind."""
    load: Callable[[Mapping[str, Any]], None]
    """Loads another peer's result of ``save``."""
    provenance: Callable[[], Provenance]
    round_tensors: Callable[[int], RoundTensors]
    """Builds a round's tensors, given the number of earlier rounds."""
    replay: Callable[[RoundTensors, bool], None]
    """Applies a round that happened during a download. The flag is ``RoundOutcome.usable``."""
