"""Tells of every attempt at a step of the user's optimizer, even one that a scaler skips."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from thinwire.torch import _compat


def innermost(optimizer: object) -> Optimizer:
    """The optimizer inside a framework's wrappers, whose own ``step`` may do nothing."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}"
        )
    return optimizer


class StepHooks:
    """Calls ``before`` when the gradients are complete, and ``after`` when the step is over.

    A scaler skips a step only on the ranks that have overflowed. Those must count it all the same,
    or the ranks would begin their rounds after different steps.
    """

    def __init__(
        self, optimizer: Optimizer, before: Callable[[], None], after: Callable[[], None]
    ) -> None:
        self._optimizer, self._before, self._after = optimizer, before, after
        self._is_stepping, self._attempts = False, 0
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(optimizer.register_step_pre_hook(self._on_enter))
        self._undo.enter_context(optimizer.register_step_post_hook(self._on_exit))

    def watch(self, scaler: GradScaler) -> None:
        vars(scaler)["step"] = _ScalerStep(scaler, self)

    def remove(self) -> None:
        self._undo.close()
        self._before = self._after = lambda: None

    @_compat.disable_dynamo
    def _on_enter(self, _: Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        is_positional = len(arguments) > 1
        if not callable(closure := arguments[1] if is_positional else options.get("closure")):
            self._begin()
            return None

        def compute_then_begin() -> Any:
            loss = closure()
            self._begin()
            return loss

        if is_positional:
            return (arguments[0], compute_then_begin, *arguments[2:]), options
        return arguments, options | {"closure": compute_then_begin}

    @_compat.disable_dynamo
    def _on_exit(self, *_: object) -> None:
        # A subclass's step runs the hooks again if it calls that of its base.
        if self._is_stepping:
            self._is_stepping = False
            self._attempts += 1
            self._after()

    def _begin(self) -> None:
        if not self._is_stepping:
            self._before()
            self._is_stepping = True

    def run_scaler_step(self, step: Callable[[], Any], optimizer: object) -> Any:
        attempts, result = self._attempts, step()
        if attempts == self._attempts and innermost(optimizer) is self._optimizer:
            self._begin()
            self._on_exit()
        return result


class _ScalerStep:
    """Replaces ``step`` on one scaler, which may serve several optimizers."""

    def __init__(self, scaler: GradScaler, hooks: StepHooks) -> None:
        self._scaler, self._hooks, self._step = scaler, weakref.ref(hooks), scaler.step

    def __call__(self, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        def step() -> Any:
            return self._step(optimizer, *arguments, **options)

        hooks = self._hooks()
        return hooks.run_scaler_step(step, optimizer) if hooks else step()

    def __reduce__(self) -> tuple[Any, ...]:
        """Gives a copy of the scaler its own method."""
        return getattr, (self._scaler, "step")
