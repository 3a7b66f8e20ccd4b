"""Optimizers for training in a swarm, and the rounds on which ``thinwire.torch._local`` builds.

A *round* is one weighted average among the peers. ``CollaborativeOptimizer`` and ``LocalSteps``
decide when a round is due, what goes into it (``RoundTensors``), and how its result is applied.
Their base, ``RoundOptimizer``, runs the rounds, handles checkpoints, and notices weights that the
user loads. It talks to the other peers through ``ReplicatedState`` in a swarm, or ``FixedGroup`` in
a group, and those call back through a ``Replica``.

Every state has a ``Version``. Peers with equal versions hold the same bits, and the greatest
version prevails. A peer that is behind downloads the state (``StateTransfer``), and if a round
overtakes the download, replays the rounds that it missed (``RoundFollower``). Initial and loaded
weights are the result of no round, so ``versioning`` and ``Provenance`` rank them.

``TrainingAverager`` keeps no replicated state. It uses only the parts that build rounds and
transfer state. In all three classes, ``AveragedBuffers`` and ``UntrainedParameters`` cover the
tensors that the optimizer does not update, and ``ZeroRows`` keeps codec noise out of zero rows.
"""

from thinwire.torch._swarm.collaborative import CollaborativeOptimizer
from thinwire.torch._swarm.training_averager import TrainingAverager

__all__ = ["CollaborativeOptimizer", "TrainingAverager"]
