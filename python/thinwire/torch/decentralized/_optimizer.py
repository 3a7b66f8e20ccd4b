"""The base of all decentralized optimizers, which decides when to communicate."""

import contextlib
import operator
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, TypedDict

import torch
from torch.optim import Optimizer

from thinwire._base.arguments import check_options
from thinwire._codec.policies import Policy
from thinwire._collective.group import Work
from thinwire._gossip.gossip import Gossip
from thinwire.torch._reducer import Parameter, is_small
from thinwire.torch.decentralized._parameters import Exact, Models, Tensors, dense_gradient
from thinwire.torch.decentralized._passes import PassHooks
from thinwire.torch.decentralized._rank_state import RankState


class Options(TypedDict, total=False):
    """The keyword options of every optimizer. The package's docstring describes them."""

    codec: Policy
    exact: Exact
    local_steps: int
    prefix: str
    init_sync: bool
    sync_buffers: bool


class DecentralizedOptimizer(RankState):
    """Wraps an optimizer, and communicates with the other ranks once in ``local_steps`` passes.

    A subclass implements an algorithm in three phases: ``_start_communication`` during a pass, and
    then ``_complete_communication`` and ``_update_parameters`` in ``step``. The first two run only
    when communication is due. The package's docstring describes the options.
    """

    _counts_forward_passes: ClassVar[bool] = True
    """True if forward passes are counted and start the communication, false if backward ones do."""

    def __init__(
        self,
        optimizer: Optimizer,
        model: Models,
        gossip: Gossip,
        *,
        codec: Policy = "none",
        exact: Exact = is_small,
        local_steps: int = 1,
        prefix: str = "",
        init_sync: bool = True,
        sync_buffers: bool = True,
        **unknown: object,
    ) -> None:
        check_options(unknown, list(Options.__annotations__), type(self))
        if not isinstance(gossip, Gossip):
            raise TypeError(f"expected a thinwire.Gossip, not {type(gossip).__name__}")
        same_loss = gossip.group.size == 1 or (self._keeps_replicas_equal and local_steps == 1)
        if isinstance(optimizer, torch.optim.LBFGS) and not same_loss:
            raise ValueError(
                "L-BFGS evaluates its own loss many times a step, so it cannot gossip: "
                "take GradientAllReduce, without local steps"
            )
        if operator.index(local_steps) < 1:
            raise ValueError("local_steps must be at least 1")
        models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
        super().__init__(optimizer, models, gossip, codec, exact, prefix, init_sync, sync_buffers)
        self.local_steps = local_steps
        self._pass_counted = self._warned = self._started = self._synchronized = False
        self._works: list[Work] = []
        self._pass_hooks = PassHooks(self, models, self._all_parameters)

    @property
    def trace_parameters(self) -> bool:
        """Whether the timeline gets each parameter's forward and gradient spans. It may be set."""
        return self._pass_hooks.traced

    @trace_parameters.setter
    def trace_parameters(self, on: bool) -> None:
        self._pass_hooks.traced = bool(on)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuse a new group, since the parameters are fixed when the optimizer is wrapped.

        Args:
            param_group: Not used.

        Raises:
            ValueError: Always. Close this optimizer, add the group to the wrapped optimizer, and
                wrap that again.
        """
        raise ValueError("close() this, add the group to the wrapped optimizer, and wrap that anew")

    def close(self) -> None:
        """Remove the hooks from the models, and wait for communication in flight.

        The optimizer cannot be used afterwards.

        Raises:
            PeerLostError: A rank was lost during the communication in flight.
        """
        self._pass_hooks.remove()
        self._keys.release()
        self._wait()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients of the wrapped optimizer's parameters.

        Args:
            set_to_none: Whether to set the gradients to ``None`` instead of to zeros.

        Raises:
            RuntimeError: The gradients are still being communicated. Call ``step`` or
                ``synchronize`` first.
        """
        if self._started and not self._synchronized and not self._counts_forward_passes:
            raise RuntimeError(
                "these gradients are still being communicated: call step() or synchronize() first"
            )
        self.optimizer.zero_grad(set_to_none)

    def synchronize(self) -> None:
        """Finish the communication that ``step`` would wait for, so that gradients can be clipped.

        Raises:
            PeerLostError: A rank that this rank communicates with has been lost.
        """
        self._init_sync_once()
        self._pass_hooks.reset()
        if not self._pass_counted:  # No hook saw a pass, so the gradients were set in another way.
            self._count_pass(0)
        if self._communication_due and not self._synchronized:
            with torch.no_grad():
                self._ensure_started()
                self._complete_communication()
            self._synchronized = True

    @Optimizer.profile_hook_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take a step. A step that communicates is a collective.

        Args:
            closure: Computes the gradients, and returns the loss. Only L-BFGS calls it repeatedly.

        Returns:
            The closure's loss, or ``None`` without a closure.

        Raises:
            PeerLostError: A rank that this rank communicates with has been lost.
        """
        if self._single_rank:
            if self._unscale():
                return self.optimizer.step(closure) if closure else self.optimizer.step()
            return None
        if closure and isinstance(self.optimizer, torch.optim.LBFGS):
            return self.optimizer.step(lambda: self._evaluate(closure))
        with torch.enable_grad():
            loss = closure() if closure else None
        try:
            self.synchronize()
            with torch.no_grad():
                self._update_parameters(self._communication_due, self._unscale())
                self._finish_step(self._communication_due)
        finally:
            self._count_step()
        return loss

    # Methods that each algorithm overrides

    def _start_communication(self) -> None:
        """Starts the communication that need not wait for the step."""

    def _complete_communication(self) -> None:
        """Finishes the communication that must precede the update."""
        self._wait()

    def _update_parameters(self, communicates: bool, finite: bool) -> None:
        """Does the algorithm's step. If the gradients are not ``finite``, it only communicates."""
        if communicates:
            self._apply_mixed()
        if finite:
            self._descend()

    def _apply_mixed(self) -> None:
        """Writes the result of the communication to the parameters."""
        raise NotImplementedError

    def _descend(self) -> None:
        self.optimizer.step()

    def _finish_step(self, communicates: bool) -> None:
        if communicates and self._statistics:
            self._statistics.write()
        self._read_statistics()

    def _on_gradient(self, parameter: Parameter) -> None:
        pass

    def _on_backward_end(self) -> None:
        pass

    # Helpers for the algorithms

    @property
    def _parameters(self) -> list[Parameter]:
        """The parameters that currently require gradients."""
        return [parameter for parameter in self._all_parameters if parameter.tensor.requires_grad]

    @property
    def _communication_due(self) -> bool:
        return (
            not self._single_rank and max(self._pass_counts.values(), default=0) >= self.local_steps
        )

    def _wait(self) -> None:
        """Waits for every operation in flight, even after an error, as each uses the tensors."""
        with contextlib.ExitStack() as waits:
            while self._works:
                waits.callback(self._works.pop().wait)

    def _step_on_trackers(self, trackers: Tensors, last_gradients: Tensors) -> None:
        """Adds each gradient's change to its tracker, and steps along the trackers."""
        gradients = {p: p.tensor.grad for p in self._parameters}
        for parameter, gradient in gradients.items():
            dense, tracker = dense_gradient(parameter), trackers[parameter]
            tracker.add_(dense - last_gradients[parameter])
            last_gradients[parameter].copy_(dense)
            if gradient is not None:
                self._set_gradient(parameter, tracker.to(parameter.tensor.dtype, copy=True))
        self.optimizer.step()
        for parameter, gradient in gradients.items():
            parameter.tensor.grad = gradient

    def _set_gradient(self, parameter: Parameter, dense: torch.Tensor) -> None:
        sparse = isinstance(self.optimizer, torch.optim.SparseAdam)
        parameter.tensor.grad = dense.to_sparse(1) if sparse else dense

    def _ensure_started(self) -> None:
        if not self._started:
            self._started = True
            self._start_communication()

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """Runs ``closure`` for L-BFGS, whose line search needs the same values on all ranks."""
        try:
            loss = torch.as_tensor(closure()).detach().clone()
            self.synchronize()
        finally:
            self._count_step()
        return self.gossip.group.all_reduce(loss, "mean")

    def _count_step(self) -> None:
        self._stepped_locally = not self._communication_due
        if self._communication_due:
            self.rounds += 1
            self._pass_counts.clear()
        self._pass_counted = self._started = self._synchronized = False

    def _count_pass(self, model: int) -> None:
        """Counts a pass through the model with the index ``model``."""
        if self._pass_counts[model] >= self.local_steps and not (self._warned or self._single_rank):
            self._warned = True
            warnings.warn(
                f"more than local_steps={self.local_steps} passes have gone by without a step",
                stacklevel=2,
            )
        self._pass_counts[model] += 1
        self._pass_counted = True

    def _before_forward(self) -> None:
        self._init_sync_once()

    def _on_forward(self, model: int) -> None:
        if self._counts_forward_passes:
            self._count_pass(model)
            if self._communication_due:
                with torch.no_grad():
                    self._ensure_started()

    def _on_backward(self) -> None:
        self._init_sync_once()
        if not self._counts_forward_passes:
            self._count_pass(0)
