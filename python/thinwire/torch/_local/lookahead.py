"""Sends, with a rank's progress, the movement that Adam's momentum will make during the round.

A round's result comes some steps late, and by then the ranks have drifted apart again. Much of that
drift is known beforehand, and so can be averaged in time. The mean of the ranks' weights is not
changed by this.
"""

import torch

from thinwire.torch._tensors import local_view

_MAX_STEPS = 3
"""Momentum alone would last for 9, but it reverses where the loss is sharply curved."""


class Lookahead:
    """Predicts from the state of ``optimizer`` after a step.

    ``rate_factor`` is the step scale. Optimizers other than Adam and AdamW get no prediction.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, rate_factor: float) -> None:
        self._states, self._rate_factor = optimizer.state, rate_factor
        is_adam = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
        groups = optimizer.param_groups if is_adam else []
        self._groups = {p: group for group in groups for p in group["params"]}

    def add_to(self, values: torch.Tensor, parameter: torch.Tensor, rows: slice | None) -> None:
        """Adds the coming movement of these ``rows`` of ``parameter`` to ``values``."""
        group, state = self._groups.get(parameter), self._states.get(parameter, {})
        # Adam skips a parameter that has no gradient, whatever its momentum.
        if group is None or parameter.grad is None or not (step := float(state.get("step", 0))):
            return
        first, second = (float(beta) for beta in group["betas"])
        momentum, variance = (
            local_view(state[name])[rows or ...].to(values) for name in ("exp_avg", "exp_avg_sq")
        )
        correction = (1 - second**step) ** 0.5
        steps = min(first / (1 - first), _MAX_STEPS)
        length = steps * self._rate_factor * float(group["lr"]) * correction / (1 - first**step)
        divisor = variance.sqrt().add_(group["eps"] * correction)
        values.view_as(momentum).addcdiv_(momentum, divisor, value=-length)
