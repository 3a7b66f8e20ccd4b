"""Optimizers that wrap any other optimizer, and keep the ranks' models together by gossip.

The model is not wrapped in DDP. Creating one of these optimizers is a collective. Below, ``Mix(x)``
is a weighted average of ``x`` with the rank's neighbours, ``W`` is the matrix of those weights, and
``- lr * g`` is a step of the wrapped optimizer on the rank's own gradient.

``AdaptWithCombine``, ``AdaptThenCombine``, ``ExactDiffusion`` and ``GradientTracking`` mix
synchronously with their neighbours. ``WindowPut``, ``PullGet``, ``PushSum`` and ``PushDIGing`` use
one-sided windows, so a rank need not wait for a slower rank. ``GradientAllReduce`` is the
centralized baseline.

All share one base class, ``DecentralizedOptimizer``. Hooks on the model (``PassHooks``) report each
forward and backward pass to that class. It counts the passes, and when communication is due, calls
the algorithm to start the communication, to complete it, and to update the parameters. Its own
base, ``RankState``, saves and loads the state and makes the replicas equal at the start.
``MixingOptimizer`` and ``WindowOptimizer`` add the two kinds of communication.

Every optimizer takes the keyword options below.

Args:
    codec: The codec or policy for what is sent. The default is ``"none"``.
    exact: A function of a parameter's name and tensor that picks the parameters to send exactly, as
        in ``thinwire.torch.compress``. The default is ``is_small``.
    local_steps: Only one in this many passes communicates. The default is 1.
    prefix: Goes before the names of the optimizer's keys and windows.
    init_sync: Whether the first pass gives all ranks the same weights and buffers, as it does by
        default. They come from rank 0, or from the first rank that has loaded weights since the
        wrapping. If all ranks have loaded this optimizer's state, each keeps its own.
    sync_buffers: Whether buffers are kept together during training too, as they are by default.
        ``GradientAllReduce`` broadcasts rank 0's buffers. The other optimizers mix the running
        statistics of normalisation layers.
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
