"""What all the optimizers share: their parameters, and when it is time to communicate."""

import contextlib
import operator
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias, TypedDict

import torch
from torch.optim import Optimizer

from thinwire import _state
from thinwire._arguments import check_options
from thinwire._gossip import Gossip
from thinwire._group import Work
from thinwire._policy import Policy, checked
from thinwire.torch._exchange import Parameter, is_small, parameters_of
from thinwire.torch.decentralized._passes import Passes

Models: TypeAlias = torch.nn.Module | Sequence[torch.nn.Module]
Exact: TypeAlias = Callable[[str, torch.Tensor], bool] | None


class Options(TypedDict, total=False):
    codec: Policy
    exact: Exact
    local_steps: int
    prefix: str


class Wrapper(Optimizer):
    """It shares the wrapped optimizer's groups and state, so a scheduler may have either.

    ``codec`` is for what is sent, and ``exact`` picks the parameters that it spares, as in
    ``compress``. With ``local_steps``, only every so many passes communicate. ``prefix`` sets its
    keys and windows apart from those of another optimizer on the same gossip.
    """

    # GradScaler must not skip step() on the one rank that has overflowed, as the others are in it.
    _step_supports_amp_scaling = True
    _counts_forward: ClassVar[bool] = True
    """Whether its passes are the forward ones, after which it can already communicate."""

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
        **unknown: object,
    ) -> None:
        check_options(unknown, list(Options.__annotations__), type(self))
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected an optimizer to wrap, not {type(optimizer).__name__}")
        if not isinstance(gossip, Gossip):
            raise TypeError(f"expected a thinwire.Gossip, not {type(gossip).__name__}")
        if isinstance(optimizer, torch.optim.LBFGS) and gossip.group.size > 1:
            raise ValueError("L-BFGS evaluates its own loss many times a step, so it cannot gossip")
        if operator.index(local_steps) < 1:
            raise ValueError("local_steps must be at least 1")
        self.optimizer = optimizer
        self.gossip = gossip
        self.local_steps = local_steps
        self.rounds = 0
        """How often it has communicated."""
        models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
        self._alone = gossip.group.size == 1
        self._prefix = prefix
        self._all = _optimized(optimizer, models, checked(codec), exact)
        self._memory: dict[str, torch.Tensor] = {}
        self._counts: Counter[int] = Counter()  # Of passes since it communicated, by model.
        self._passed = self._warned = self._started = self._synchronized = False
        self._works: list[Work] = []
        self._passes = Passes(self, models, self._all)

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optimizer!r})"

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("an optimizer that communicates cannot be copied: save its state_dict()")

    @property
    def trace_parameters(self) -> bool:
        """Whether the timeline gets each parameter's forward and gradient spans."""
        return self._passes.traced

    @trace_parameters.setter
    def trace_parameters(self, on: bool) -> None:
        self._passes.traced = bool(on)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ValueError("close() this, add the group to the wrapped optimizer, and wrap that anew")

    def close(self) -> None:
        """Take its hooks off the models, after which it is of no more use."""
        self._passes.remove()
        self._wait()

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._started and not self._synchronized and not self._counts_forward:
            raise RuntimeError(
                "these gradients are still being communicated: call step() or synchronize() first"
            )
        self.optimizer.zero_grad(set_to_none)

    def synchronize(self) -> None:
        """Finish the communication that precedes this step, so that gradients can be clipped."""
        self._passes.reset()
        if not self._passed:  # The gradients have come some other way.
            self._count(0)
        if self._due and not self._synchronized:
            with torch.no_grad():
                self._begin()
                self._complete()
            self._synchronized = True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A collective, where it communicates. ``closure`` is called once."""
        if self._alone:
            if self._unscale():
                return self.optimizer.step(closure) if closure else self.optimizer.step()
            return None
        with torch.enable_grad():
            loss = closure() if closure else None
        try:
            self.synchronize()
            with torch.no_grad():
                self._step(self._due, self._unscale())
        finally:
            if self._due:
                self.rounds += 1
                self._counts.clear()
            self._passed = self._started = self._synchronized = False
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, and this rank's own. Each rank saves its own, between steps."""
        own = _state.head(_state.kind_of(self)) | {
            "rounds": self.rounds,
            "passes": max(self._counts.values(), default=0),
            "memory": dict(self._memory),
            "links": self._save_links(),
        }
        return self.optimizer.state_dict() | {"thinwire": own}

    def load_state_dict(self, state_dict: dict[str, Any], *, residuals: bool = True) -> None:
        """A plain optimizer's state will do too, if every rank loads such a one.

        ``residuals`` is as in ``Group.load_state_dict``.
        """
        if own := state_dict.get("thinwire"):
            _state.check_head(own, _state.kind_of(self))
            if own["memory"].keys() != self._memory.keys():
                raise ValueError("the state is that of another model")
        self.optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != "thinwire"})
        if own:
            self._load_links(own["links"], residuals)
            for name, tensor in self._memory.items():
                tensor.copy_(own["memory"][name])
            self.rounds, self._counts = own["rounds"], Counter({0: own["passes"]})

    # What a method fills in.

    def _start(self) -> None:
        """Starts what need not wait for the step."""

    def _complete(self) -> None:
        self._wait()

    def _step(self, communicates: bool, finite: bool) -> None:
        """Unless the gradients are ``finite``, it only communicates."""
        raise NotImplementedError

    def _save_links(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load_links(self, state: Mapping[str, Any], residuals: bool) -> None:
        raise NotImplementedError

    def _on_gradient(self, parameter: Parameter) -> None:
        pass

    def _on_backward_end(self) -> None:
        pass

    # What it has to work with.

    @property
    def _parameters(self) -> list[Parameter]:
        return [parameter for parameter in self._all if parameter.tensor.requires_grad]

    @property
    def _due(self) -> bool:
        return not self._alone and max(self._counts.values(), default=0) >= self.local_steps

    def _remember(self, kind: str) -> dict[Parameter, torch.Tensor]:
        """Zeros for each parameter, in at least fp32, which are saved with the state."""
        made = {p: torch.zeros_like(p.tensor, dtype=wide(p.tensor)) for p in self._all}
        self._memory |= {f"{p.name}#{kind}": tensor for p, tensor in made.items()}
        return made

    def _wait(self) -> None:
        """For all that was started, even after an error, as that still has the tensors."""
        with contextlib.ExitStack() as waits:
            while self._works:
                waits.callback(self._works.pop().wait)

    def _step_along(self, directions: Mapping[Parameter, torch.Tensor]) -> None:
        """The wrapped optimizer's step, with these in place of the gradients."""
        gradients = {parameter: parameter.tensor.grad for parameter in directions}
        for parameter, direction in directions.items():
            self._set_gradient(parameter, direction.to(parameter.tensor.dtype, copy=True))
        self.optimizer.step()
        for parameter, gradient in gradients.items():
            parameter.tensor.grad = gradient

    def _set_gradient(self, parameter: Parameter, dense: torch.Tensor) -> None:
        sparse = isinstance(self.optimizer, torch.optim.SparseAdam)
        parameter.tensor.grad = dense.to_sparse(1) if sparse else dense

    def _begin(self) -> None:
        if not self._started:
            self._started = True
            self._start()

    def _count(self, model: int) -> None:
        if self._counts[model] >= self.local_steps and not (self._warned or self._alone):
            self._warned = True
            warnings.warn(
                f"more than local_steps={self.local_steps} passes have gone by without a step",
                stacklevel=2,
            )
        self._counts[model] += 1
        self._passed = True

    def _on_forward(self, model: int) -> None:
        if self._counts_forward:
            self._count(model)
            if self._due:
                with torch.no_grad():
                    self._begin()

    def _on_backward(self) -> None:
        if not self._counts_forward:
            self._count(0)

    def _unscale(self) -> bool:
        """Does what GradScaler leaves to such an optimizer. Says whether to use the gradients."""
        scale, overflow = (vars(self).get(name) for name in ("grad_scale", "found_inf"))
        for parameter in self._all:
            if scale is not None and (gradient := parameter.tensor.grad) is not None:
                gradient.div_(scale.to(gradient.device).reshape(()))
        return not overflow


def wide(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def gradient_of(parameter: Parameter) -> torch.Tensor:
    gradient = parameter.tensor.grad
    return torch.zeros_like(parameter.tensor) if gradient is None else gradient.to_dense()


def _optimized(
    optimizer: Optimizer, models: Iterable[torch.nn.Module], codec: Policy, exact: Exact
) -> list[Parameter]:
    wanted = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
    by_name: dict[str, Parameter] = {}
    for model in models:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"expected a model or a list of them, not {type(model).__name__}")
        for parameter in parameters_of(model, (codec, "none", codec), exact):
            if by_name.setdefault(parameter.name, parameter).tensor is not parameter.tensor:
                raise ValueError(
                    f"two models have a parameter {parameter.name!r}: pass them in a ModuleDict"
                )
    found = {id(p.tensor): p for p in reversed(by_name.values()) if id(p.tensor) in wanted}
    if len(found) != len(wanted):
        raise ValueError("the optimizer has a parameter that belongs to none of the models")
    return [
        parameter for parameter in reversed(found.values()) if parameter.tensor.is_floating_point()
    ]
