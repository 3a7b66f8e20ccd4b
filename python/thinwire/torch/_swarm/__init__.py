"""Training in a swarm. DiLoCo also works in a fixed group."""

from thinwire.torch._swarm._diloco import DiLoCo
from thinwire.torch._swarm.collaborative import CollaborativeOptimizer
from thinwire.torch._swarm.training_averager import TrainingAverager

__all__ = ["CollaborativeOptimizer", "DiLoCo", "TrainingAverager"]
