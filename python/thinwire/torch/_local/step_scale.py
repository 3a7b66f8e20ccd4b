"""Makes a local step as long as the step that DDP would have taken.

Adam and its relatives divide by the size of the gradient. One rank's gradient is noisier than the
mean over R ranks, so it is larger by up to the square root of R, and the same rate makes that much
less progress. How much less follows from the correlation between the ranks' gradients, which a few
hundred signs in each round measure.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from thinwire.torch._tensors import local_view

_TENSORS, _VALUES = 16, 32
"""A round samples this many tensors, and this many values of each."""
_WINDOW = 100
"""The correlation is a mean over about this many steps."""
_COUPLED_DECAY = ("Adadelta", "Adagrad", "Adamax", "RMSprop")
"""Optimizers that add the weight decay to the gradient, and have no option that says so."""


class StepScale:
    """The factor for the learning rates of ``optimizer``, which is equal on all ranks.

    ``view`` gives the values of a parameter or a gradient that other ranks have too.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        parameters: Sequence[torch.Tensor],
        ranks: float,
        view: Callable[[torch.Tensor], torch.Tensor] = local_view,
    ) -> None:
        self._optimizer, self.ranks, self._view = optimizer, ranks, view
        large = [p for p in parameters if view(p).numel() >= 2 * _VALUES]
        self._sampled = [p for p in large if p.dim() > 1] or large
        self._kinds = {kind.__name__ for kind in type(optimizer).__mro__}
        self.is_needed = not any("SGD" in kind for kind in self._kinds)
        """SGD is linear in the gradient, so the mean of its local steps needs no correction."""
        self._correlation, self._steps = 1.0, 0
        # Adam's second moment forgets the smaller gradients of any earlier steps only slowly.
        first: dict[str, Any] = next(iter(optimizer.state.values()), {})
        self.earlier_steps = float(first.get("step", 0))
        self._unscaled: list[tuple[dict[str, Any], str, Any, Any]] = []
        """A group, an option's name, and its own and its scaled value."""

    @property
    def factor(self) -> float:
        if not self.is_needed or not self._steps:
            return 1
        squared = self.ranks / (1 + (self.ranks - 1) * max(self._correlation, 0))
        beta = float(self._optimizer.param_groups[0].get("betas", [0])[-1])
        recent = (1 - beta**self._steps) / (1 - beta ** (self._steps + self.earlier_steps))
        # Rounded, because the last bits of a sine and a power differ between processors.
        return round(math.sqrt(1 + recent * (squared - 1)), 3)

    def sample(self, turn: int) -> torch.Tensor:
        """The signs of some gradient values, two bits each. ``turn`` says which values."""
        rows = []
        for i in range(turn * _TENSORS, (turn + 1) * _TENSORS) if self._sampled else ():
            parameter = self._sampled[i % len(self._sampled)]
            x = None if parameter.grad is None else parameter.grad.detach()
            if x is None or x.is_sparse or 0 in (x := self._view(x)).stride():
                rows.append(local_view(parameter).new_zeros(_VALUES))
            else:
                stride = (x.numel() // _VALUES - 1) | 1  # An odd stride visits all columns.
                rows.append(x.as_strided((_VALUES,), (stride,), x.storage_offset() + i % stride))
        bits = np.zeros((2, _TENSORS * _VALUES), bool)
        if rows:
            values = torch.cat([row.to(rows[0].device, torch.float32) for row in rows])
            bits[:] = torch.stack([values > 0, values < 0]).cpu().numpy()
        return torch.from_numpy(np.packbits(bits))

    def record(self, samples: torch.Tensor, steps: int) -> None:
        """Takes in every rank's ``sample``, which stands for ``steps`` steps."""
        bits = np.unpackbits(samples.numpy(), axis=1).reshape(len(samples), 2, -1).astype(np.int64)
        signs = bits[:, 0] - bits[:, 1]
        if not (nonzero := int(np.square(signs).sum())):
            return
        agreement = (int(np.square(signs.sum(0)).sum()) / nonzero - 1) / (len(signs) - 1)
        self._steps += steps
        weight = min(steps / min(self._steps, _WINDOW), 1)
        self._correlation += weight * (math.sin(math.pi / 2 * agreement) - self._correlation)

    def scale_rates(self, factor: float) -> None:
        """Scales the rates for one step. Decoupled weight decay keeps its strength."""
        self.restore_rates()
        if factor == 1:
            return
        for group in self._optimizer.param_groups:
            if not isinstance(group.get("lr"), numbers.Real | torch.Tensor):
                continue
            scaled = {"lr": group["lr"] * factor}
            decoupled = group.get("decoupled_weight_decay", self._kinds.isdisjoint(_COUPLED_DECAY))
            if decoupled and group.get("weight_decay"):
                scaled["weight_decay"] = group["weight_decay"] / factor
            self._unscaled += [(group, name, group[name], x) for name, x in scaled.items()]
            group.update(scaled)

    def restore_rates(self) -> None:
        while self._unscaled:
            group, name, own, scaled = self._unscaled.pop()
            if group[name] is scaled:  # After a step that raised, a scheduler may have set it.
                group[name] = own

    def rescale_moments(self) -> None:
        """Gives Adam's second moment the size that it has when gradients are averaged."""
        for state in self._optimizer.state.values():
            if isinstance(moment := state.get("exp_avg_sq"), torch.Tensor):
                moment.div_(self.factor**2)

    def state(self) -> list[float]:
        return [self._correlation, self._steps, self.earlier_steps]

    def load(self, state: Sequence[float]) -> None:
        self._correlation, steps, self.earlier_steps = state
        self._steps = int(steps)
