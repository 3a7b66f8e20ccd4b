"""Methods that reach the optimum at a constant learning rate, however the ranks' data differs."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.optim import Optimizer

from thinwire import _core, topology
from thinwire._gossip.gossip import Gossip
from thinwire.torch.decentralized._averaging import AdaptWithCombine
from thinwire.torch.decentralized._mixing import MixingOptimizer, MixOptions
from thinwire.torch.decentralized._parameters import Models

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ExactDiffusion(MixingOptimizer):
    """Exact diffusion (Yuan et al., 2019): ``psi' = x - lr * g(x)``, ``x = Mix(psi' + x - psi)``.

    The method needs a symmetric mixing matrix ``W``. For any other topology it mixes by
    ``(W + W.T) / 2``, and so sends both ways on every edge.

    Args:
        optimizer: The optimizer to wrap. The two share their parameter groups and state.
        model: The module that holds its parameters, or a list of modules.
        gossip: The ranks and their topology.
        lazy: Whether to mix by ``(I + W) / 2``, which is stable, instead of by ``W``.
        **options: ``mix``, ``schedule`` and ``rate``, as in ``AdaptWithCombine``. Also ``codec``,
            ``exact``, ``local_steps``, ``prefix``, ``init_sync`` and ``sync_buffers``, as described
            in ``thinwire.torch.decentralized``.

    Attributes:
        rounds: The number of steps in which this rank has communicated.
        self_weight: This rank's own weight. It, ``src``, ``dst``, ``check`` and ``rate`` are passed
            to ``Gossip.average``, and may be set between steps.
        src: The weights of the ranks to receive from.
        dst: The ranks to send to, with or without weights.
        check: Whether each round checks that the ranks' ``src`` and ``dst`` agree. It is off by
            default.

    Raises:
        TypeError: An argument has the wrong type, or an option is unknown.
        ValueError: The optimizer is L-BFGS on several ranks or has a parameter that is in no model,
            two models have a parameter of the same name, ``local_steps`` is below 1, or ``mix`` is
            unknown.
    """

    _counts_forward_passes = False

    def __init__(
        self,
        optimizer: Optimizer,
        model: Models,
        gossip: Gossip,
        *,
        lazy: bool = True,
        **options: "Unpack[MixOptions]",
    ) -> None:
        super().__init__(optimizer, model, gossip, **options)
        self._lazy = lazy
        self._corrections = self._add_state("correction")  # x - psi

    @classmethod
    def over_batches(
        cls,
        model: torch.nn.Module,
        gossip: Gossip,
        lr: float,
        batches: int = 1,
        **options: "Unpack[MixOptions]",
    ) -> "ExactDiffusion":
        """Create exact diffusion over plain SGD, on gradients summed over several batches.

        Args:
            model: The module to train.
            gossip: The ranks and their topology.
            lr: The learning rate. SGD gets ``lr / (ranks * batches)``.
            batches: The number of backward passes to accumulate before each step. It becomes
                ``local_steps``.
            **options: The other keyword arguments of ``ExactDiffusion``.

        Returns:
            The optimizer.

        Raises:
            ValueError: ``lr`` is negative or NaN, or ``batches`` is below 1.
        """
        if not lr >= 0 or batches < 1:
            raise ValueError("lr must be from 0 up, and batches from 1 up")
        sgd = torch.optim.SGD(model.parameters(), lr / (gossip.group.size * batches))
        options["local_steps"] = batches
        return cls(sgd, model, gossip, **options)

    def _weights(self) -> Mapping[str, Any]:
        explicit, gossip, by_host = super()._weights(), self.gossip, self.mix == "hierarchical"
        graph = gossip._host_graph if by_host else gossip._graph
        if graph is None or any(weight is not None for weight in explicit.values()):
            return explicit
        return _symmetric_round(graph, gossip.group.host_rank if by_host else gossip.group.rank)

    def _update_parameters(self, communicates: bool, finite: bool) -> None:
        if finite:
            self.optimizer.step()
        if not communicates:
            return
        corrected = {p: p.tensor + self._corrections[p] for p in self._parameters}
        mixed = {p: torch.empty_like(tensor) for p, tensor in corrected.items()}
        self._start_mixing(corrected, outs=mixed)
        self._wait()
        for parameter, x in mixed.items():
            if self._lazy:
                x.lerp_(corrected[parameter], 0.5)
            torch.sub(x, parameter.tensor, out=self._corrections[parameter])
            parameter.tensor.copy_(x)


class GradientTracking(AdaptWithCombine):
    """Gradient tracking (Di Lorenzo and Scutari, 2016): ``x = Mix(x) - lr * y``.

    The tracker ``y`` follows the mean of all ranks' gradients. Both ``x`` and ``y`` are mixed
    during the backward pass.

    Args:
        optimizer: The optimizer to wrap. The two share their parameter groups and state.
        model: The module that holds its parameters, or a list of modules.
        gossip: The ranks and their topology.
        **options: ``mix``, ``schedule`` and ``rate``, as in ``AdaptWithCombine``. Also ``codec``,
            ``exact``, ``local_steps``, ``prefix``, ``init_sync`` and ``sync_buffers``, as described
            in ``thinwire.torch.decentralized``.

    Attributes:
        rounds: The number of steps in which this rank has communicated.
        self_weight: This rank's own weight. It, ``src``, ``dst``, ``check`` and ``rate`` are passed
            to ``Gossip.average``, and may be set between steps.
        src: The weights of the ranks to receive from.
        dst: The ranks to send to, with or without weights.
        check: Whether each round checks that the ranks' ``src`` and ``dst`` agree. It is off by
            default.

    Raises:
        TypeError: An argument has the wrong type, or an option is unknown.
        ValueError: The optimizer is L-BFGS on several ranks or has a parameter that is in no model,
            two models have a parameter of the same name, ``local_steps`` is below 1, or ``mix`` is
            unknown.
    """

    def __init__(
        self, optimizer: Optimizer, model: Models, gossip: Gossip, **options: "Unpack[MixOptions]"
    ) -> None:
        super().__init__(optimizer, model, gossip, **options)
        self._trackers = self._add_state("tracker")
        self._last_gradients = self._add_state("gradient")

    def _start_communication(self) -> None:
        super()._start_communication()
        self._start_mixing({p: self._trackers[p] for p in self._parameters}, "#tracker")

    def _descend(self) -> None:
        self._step_on_trackers(self._trackers, self._last_gradients)


@functools.lru_cache(maxsize=16)
def _symmetric_round(graph: _core.Topology, rank: int) -> Mapping[str, Any]:
    """A rank's gossip weights in ``(W + W.T) / 2``, or an empty map if ``W`` is symmetric."""
    matrix = graph.matrix()
    if np.allclose(matrix, matrix.T):
        return {}
    edges = (matrix + matrix.T) / 2
    np.fill_diagonal(edges, 0)
    edges /= max(1, edges.sum(0).max())  # The rows of W need not add up to 1.
    return topology.round_of(edges + np.diag(np.maximum(1 - edges.sum(0), 0)), rank)
