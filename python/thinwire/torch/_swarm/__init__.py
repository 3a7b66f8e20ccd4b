"""Training in a swarm. DiLoCo also works in a fixed group."""

from thinwire.torch._swarm._averager import TrainingAverager
from thinwire.torch._swarm._collaborative import CollaborativeOptimizer
from thinwire.torch._swarm._diloco import DiLoCo

__all__ = ["CollaborativeOptimizer", "DiLoCo", "TrainingAverager"]
