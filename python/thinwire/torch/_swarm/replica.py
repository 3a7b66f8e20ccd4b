"""What an optimizer and its link to the other peers know of each other."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from thinwire._codec.policies import Policy
from thinwire.swarm import RoundReport, Version
from thinwire.torch._swarm._provenance import Provenance
from thinwire.torch._swarm.named_tensors import NamedTensors
from thinwire.torch._swarm.round_tensors import RoundTensors
from thinwire.torch._swarm.untrained_parameters import UntrainedParameters


class RoundOutcome(NamedTuple):
    version: Version | None = None
    """What the state is to become. Without one there was no round, and nothing has changed."""
    usable: bool = False
    """Whether the tensors hold a mean. They do not if nobody had finite values and a weight."""
    behind: bool = False
    final: bool = True
    """Whether every member has said so."""
    report: RoundReport | None = None


class Replica(NamedTuple):
    """One peer's copy of the state that all advance together."""

    shared: NamedTensors
    """The part of the state that is watched for differences between peers."""
    untrained: UntrainedParameters
    codec: Policy
    save: Callable[[], Mapping[str, Any]]
    load: Callable[[Mapping[str, Any]], None]
    provenance: Callable[[], Provenance]
    round_tensors: Callable[[int], RoundTensors]
    """The tensors of the round that follows so many others."""
    replay: Callable[[RoundTensors, bool], None]
    """Applies a round that this peer took no steps for. The flag is ``RoundOutcome.usable``."""
