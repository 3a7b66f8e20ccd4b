"""The base of optimizers that add communication to the user's own optimizer."""

import inspect
import traceback
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from thinwire.torch import _compat

_SHARED_ATTRIBUTES = ("param_groups", "state", "defaults")


def is_asked_by_grad_scaler(_: Optimizer) -> bool:
    """The ``_step_supports_amp_scaling`` of an optimizer whose step is a collective.

    ``GradScaler.step`` must see true, or it skips the step on the one rank that has overflowed.
    Lightning must see false, or it leaves the gradients scaled and refuses to clip them.
    """
    return any(
        frame.f_code is GradScaler.step.__code__
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


@_compat.supports_amp_scaling(property(is_asked_by_grad_scaler))
class DelegatingOptimizer(Optimizer):
    """Shares the wrapped optimizer's groups and state, so a scheduler may have either."""

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected an optimizer to wrap, not {type(optimizer).__name__}")
        self.optimizer = optimizer
        # The wrapped optimizer may step never or many times in one step, so these are separate.
        _compat.reset_step_hooks(self)

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SHARED_ATTRIBUTES:
            setattr(self.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optimizer!r})"

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("an optimizer that communicates cannot be copied: save its state_dict()")

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def _unscale(self) -> bool:
        """Does what GradScaler leaves to such an optimizer. Says whether to use the gradients."""
        scale, overflow = (vars(self).get(name) for name in ("grad_scale", "found_inf"))
        for group in self.param_groups:
            for tensor in group["params"]:
                if scale is not None and tensor.grad is not None:
                    tensor.grad.div_(scale.to(tensor.grad.device).reshape(()))
        return not overflow
