"""Methods that reach the optimum at a constant rate, however the ranks' data differs."""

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
    """Yuan et al. (2019): ``psi' = x - lr * g(x)``, and ``x = Mix(psi' + x - psi)``.

    The method needs a symmetric ``W``, so it uses each edge of any other topology in both
    directions. If ``lazy``, it mixes by ``(I + W) / 2``, which is stable.
    """

    _counts_forward = False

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
        """Plain descent on the gradients of so many ``batches``, at ``lr / (ranks * batches)``."""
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
    """Di Lorenzo and Scutari (2016): ``x = Mix(x) - lr * y``, where ``y`` tracks the mean gradient.

    Both mixes run beside the backward pass.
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

    def _update_parameters(self, communicates: bool, finite: bool) -> None:
        if communicates:
            self._apply_mixed()
        if finite:
            self._step_along(self._trackers, self._last_gradients)


@functools.lru_cache(maxsize=16)
def _symmetric_round(graph: _core.Topology, rank: int) -> Mapping[str, Any]:
    """A rank's weights in ``(W + W.T) / 2``, or none if ``W`` is symmetric already."""
    matrix = graph.matrix()
    if np.allclose(matrix, matrix.T):
        return {}
    edges = (matrix + matrix.T) / 2
    np.fill_diagonal(edges, 0)
    edges /= max(1, edges.sum(0).max())  # The rows of W need not add up to 1.
    return topology.round_of(edges + np.diag(np.maximum(1 - edges.sum(0), 0)), rank)
