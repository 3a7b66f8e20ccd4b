"""Methods that reach the optimum at a constant rate, however the ranks' data differs."""

import warnings
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.optim import Optimizer

from thinwire import topology
from thinwire._gossip.gossip import Gossip
from thinwire.torch.decentralized._averaging import AdaptWithCombine
from thinwire.torch.decentralized._mixing import Mixing, MixOptions
from thinwire.torch.decentralized._parameters import Models

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ExactDiffusion(Mixing):
    """Yuan et al. (2019): ``psi' = x - lr * g(x)``, and ``x = Mix(psi' + x - psi)``.

    The topology should be symmetric. If ``lazy``, it mixes by ``(I + W) / 2``, which is stable.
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
        self._corrections = self._remember("correction")  # x - psi
        matrix = gossip.host_topology if self.mix == "hierarchical" else None
        if self.mix == "gossip":
            matrix = gossip.topology if gossip.weighted else topology.unweighted(gossip.topology)
        if matrix is not None and not self.schedule and not np.allclose(matrix, matrix.T):
            warnings.warn(
                "exact diffusion may diverge on this topology, which is not symmetric: "
                "take topology.symmetric_exponential, ring or mesh",
                stacklevel=2,
            )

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
        descent = torch.optim.SGD(model.parameters(), lr / (gossip.group.size * batches))
        options["local_steps"] = batches
        return cls(descent, model, gossip, **options)

    def _step(self, communicates: bool, finite: bool) -> None:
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
        self._trackers = self._remember("tracker")
        self._last = self._remember("gradient")

    def _start(self) -> None:
        super()._start()
        self._start_mixing({p: self._trackers[p] for p in self._parameters}, "#tracker")

    def _step(self, communicates: bool, finite: bool) -> None:
        if communicates:
            self._take_mixed()
        if finite:
            self._step_along(self._trackers, self._last)
