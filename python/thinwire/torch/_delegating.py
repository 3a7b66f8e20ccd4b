"""The base of optimizers that add communication to the user's own optimizer."""

import inspect
import traceback
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from thinwire.torch import _compat

_SHARED_ATTRIBUTES = ("param_groups", "state", "defaults")


def is_called_from_grad_scaler(_: Optimizer) -> bool:
    """Whether the caller is inside ``GradScaler.step``.

    This is the ``_step_supports_amp_scaling`` property of an optimizer whose step is a collective.
    ``GradScaler.step`` must see true, or it skips the step on a rank that has overflowed, and only
    there. Lightning must see false, or it leaves the gradients scaled and refuses to clip them.
    """
    return any(
        frame.f_code is GradScaler.step.__code__
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


@_compat.supports_amp_scaling(property(is_called_from_grad_scaler))
class DelegatingOptimizer(Optimizer):
    """An optimizer that forwards unknown attributes to the ``optimizer`` that it wraps.

    The two share their groups, state and defaults, so a scheduler may be given either of them.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected an optimizer to wrap, not {type(optimizer).__name__}")
        self.optimizer = optimizer
        # The wrapped optimizer may step any number of times in one step of the wrapper, so the two
        # have separate step hooks.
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
        """Reset the gradients of the wrapped optimizer's parameters.

        Args:
            set_to_none: Whether to set the gradients to ``None`` instead of to zeros.
        """
        self.optimizer.zero_grad(set_to_none)

    def _unscale(self) -> bool:
        """Unscales the gradients for ``GradScaler``, and returns false if they have overflowed.

        The scaler leaves both jobs to an optimizer that supports AMP scaling, and passes it
        ``grad_scale`` and ``found_inf`` as attributes.
        """
        scale, overflow = (vars(self).get(name) for name in ("grad_scale", "found_inf"))
        for group in self.param_groups:
            for tensor in group["params"]:
                if scale is not None and tensor.grad is not None:
                    tensor.grad.div_(scale.to(tensor.grad.device).reshape(()))
        return not overflow
