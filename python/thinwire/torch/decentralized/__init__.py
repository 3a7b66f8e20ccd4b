"""Optimizers that wrap any other, and keep the ranks' models together by gossip.

The model is not wrapped in DDP. Making one of these is a collective.
"""

from thinwire.torch._broadcast import (
    average_parameters,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from thinwire.torch.decentralized._averaging import AdaptThenCombine, AdaptWithCombine
from thinwire.torch.decentralized._gradients import GradientAllReduce
from thinwire.torch.decentralized._one_sided import PullGet, PushDIGing, PushSum, WindowPut
from thinwire.torch.decentralized._unbiased import ExactDiffusion, GradientTracking
from thinwire.torch.decentralized._warm_up import WarmUp

__all__ = [
    "AdaptThenCombine",
    "AdaptWithCombine",
    "ExactDiffusion",
    "GradientAllReduce",
    "GradientTracking",
    "PullGet",
    "PushDIGing",
    "PushSum",
    "WarmUp",
    "WindowPut",
    "average_parameters",
    "broadcast_optimizer_state",
    "broadcast_parameters",
]
