"""What the DDP, FSDP and pipeline fronts have in common."""

import contextlib
import math
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeAlias

import torch
from torch.amp.grad_scaler import GradScaler

from thinwire import _core
from thinwire._base import state_dicts
from thinwire._base.arguments import export
from thinwire._codec.policies import Policy, TensorInfo, choose, use
from thinwire._collective.group import Group
from thinwire._core import Codec
from thinwire.torch import _compat
from thinwire.torch._auto.tuner import Tuner
from thinwire.torch._tensors import as_real
from thinwire.torch._zeros import Zeros

WEIGHT_SUFFIX = "#weight"
"""Tells the key of a weight's stream from that of its gradient."""

_UNNAMED = ""
_EXACT = Codec("none")
_TINY = 1024
_OPS = {"SUM": "sum", "AVG": "mean", "MIN": "min", "MAX": "max", "PREMUL_SUM": "sum"}


def is_small(name: str, parameter: torch.Tensor) -> bool:
    """Biases, norms and the like: few bytes to save, and much to lose."""
    return parameter.dim() < 2 or parameter.numel() < _TINY


def is_finite(buffer: torch.Tensor) -> bool:
    values = as_real(buffer.resolve_conj())
    return values.numel() == 0 or all(map(math.isfinite, torch.aminmax(values)))


def check_scaler(scaler: GradScaler | None) -> None:
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise TypeError(f"scaler must be a GradScaler, not {type(scaler).__name__}")


def loss_scale_of(scaler: GradScaler | None) -> float:
    scale = scaler.get_scale() if scaler else 1.0
    return scale if 0 < scale < math.inf else 1.0


def as_reduction(op: Any) -> tuple[str, float]:
    """Our name for one of PyTorch's, and the factor by which it multiplies."""
    name = getattr(op, "op", op).name
    if name not in _OPS:
        raise ValueError(f"Thinwire has no {name}: it has {', '.join(_OPS)}")
    return _OPS[name], _compat.premul_sum_factor(op) if name == "PREMUL_SUM" else 1


@dataclass(eq=False)
class Choice:
    """A policy's answers for one tensor."""

    policy: Policy
    info: TensorInfo
    codec: Codec
    """The latest."""

    def renew(self) -> Codec:
        if callable(self.policy):
            self.codec = use(self.policy, self.info)
        return self.codec


@dataclass(eq=False)
class Parameter:
    name: str
    tensor: torch.Tensor
    gradient: Choice
    local: Choice
    """For the gradient's hop inside a host."""
    weight: Choice

    def refresh(self) -> None:
        """Describes the tensor anew for its policies: it may have been cast, moved or frozen."""
        for choice in (self.gradient, self.local, self.weight):
            if callable(choice.policy):
                choice.info = _describe(self.tensor, choice.info)


Reduction: TypeAlias = tuple[Parameter, Any, Any]
"""A gradient, and where its result goes, or None for in place."""


def _describe(tensor: torch.Tensor, info: TensorInfo) -> TensorInfo:
    return replace(
        info,
        shape=tuple(tensor.shape),
        dtype=_name_of(tensor.dtype),
        device="cpu" if tensor.is_meta else str(tensor.device),
        requires_grad=info.role == "parameter" and tensor.requires_grad,
    )


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parameters_of(
    module: torch.nn.Module,
    codecs: tuple[Policy, Policy, Policy],
    exact: Callable[[str, torch.Tensor], bool] | None,
    ignored: Container[str] = (),
    *,
    takes_complex: bool = False,
) -> Iterator[Parameter]:
    """A policy is not asked about a frozen or ``ignored`` parameter until it has a gradient."""
    for position, (name, tensor) in enumerate(module.named_parameters()):
        trained = tensor.requires_grad and name not in ignored
        supported = tensor.is_cpu or tensor.is_cuda or tensor.is_meta
        if trained and (not supported or (tensor.is_complex() and not takes_complex)):
            raise TypeError(
                f"only {'' if takes_complex else 'real '}parameters on the CPU or CUDA are "
                f"supported, and {name!r} is {tensor.dtype} on {tensor.device}"
            )
        name = _compat.uncompiled_name(name)  # So that compiling leaves checkpoints valid.
        info = _describe(tensor, TensorInfo((), key=name, position=position, role="gradient"))
        as_weight = _describe(tensor, replace(info, role="parameter"))
        *hops, weight = (_EXACT,) * 3 if exact and exact(name, tensor) else codecs
        gradient, local = (
            Choice(hop, info, choose(hop, info) if trained or not callable(hop) else _EXACT)
            for hop in hops
        )
        yield Parameter(
            name, tensor, gradient, local, Choice(weight, as_weight, choose(weight, as_weight))
        )


def unnamed_parameter(tensor: torch.Tensor) -> Parameter:
    """No policy can be asked about it, so its gradient goes exact."""
    exact = Choice(_EXACT, _describe(tensor, TensorInfo(())), _EXACT)
    return Parameter(_UNNAMED, tensor, exact, exact, exact)


class GradientReducer:
    """Reduces a model's gradients through their codecs, and keeps the codecs' state."""

    _scatters: ClassVar[bool] = False
    """Whether each rank gets only its own shard of a result."""

    def __init__(
        self, parameters: Iterable[Parameter], group: Group, scaler: GradScaler | None
    ) -> None:
        self.parameters = list(parameters)
        self.group = group
        self.groups = [group]
        """With those that were split from it."""
        self.streams = _core.Streams(group._seed, group.rank, group.size)
        self.steps = 0
        self.gradient_bytes = 0
        self.wait_seconds = 0.0
        self.tuner: Tuner | None = None
        """Without one, ``auto`` stays undecided."""
        self._scaler = scaler
        self._zeros = Zeros(group, scattered=self._scatters)
        self._running: list[_core.Future] = []
        self._before_step: _core.Mark | None = None
        self._loss_scale: float | None = None
        """Known only once this step has used a codec that remembers."""

    def settled_state(self) -> _core.Mark:
        """Codec state after the last whole step, even if an exception has cut a later one short."""
        return self._before_step or self.streams.mark()

    def state_dict(self) -> dict[str, Any]:
        return state_dicts.as_tensors(state_dicts.pack("Compression", *self.settled_state().save()))

    def may_keep_residuals(self) -> bool:
        """Whether the state may ever differ between ranks. A policy may come to any codec."""
        choices = (choice for p in self.parameters for choice in (p.gradient, p.local, p.weight))
        return any(callable(choice.policy) or choice.codec.remembers for choice in choices)

    def check_names(self, names: Iterable[str], what_is: str) -> None:
        if unknown := sorted({*names} - {parameter.name for parameter in self.parameters}):
            raise ValueError(f"{what_is} another model's: this one has no {unknown[0]!r}")

    def load(self, state: Mapping[str, Any], residuals: bool) -> None:
        seed, records = state_dicts.unpack(state, "Compression")
        names = {key.removesuffix(WEIGHT_SUFFIX) for key in records}
        self.check_names(names - {_UNNAMED}, "the state is")
        self.streams.load(seed, records, residuals)

    def _reduce(self, work: Iterable[Reduction], op: str = "mean") -> None:
        """Starts the reduction on each parameter's source and output."""
        self._before_step = self._before_step or self.streams.mark()
        parts, local_codecs = [], []
        for parameter, source, out in work:
            parameter.refresh()
            codec, local = self._codec_of(parameter, source), parameter.local.renew()
            if self._loss_scale is None and (codec.remembers or local.remembers):
                self._loss_scale = loss_scale_of(self._scaler)
            self._zeros.note((codec, local), source, source if out is None else out)
            parts.append((export(source), codec, parameter.name, export(out)))
            local_codecs.append(local)
        start = self.group._core.reduce_scatter if self._scatters else self.group._core.all_reduce
        scale = self._loss_scale or 1.0
        self._running.append(
            start(parts, _core.ReduceOp[op], None, local_codecs, scale, self.streams)
        )

    def _finish_reductions(self) -> None:
        """A collective that waits for all that ``_reduce`` has started."""
        running, self._running = self._running, []
        self._zeros.finish(running)

    def _codec_of(self, parameter: Parameter, gradient: torch.Tensor) -> Codec:
        asked = parameter.gradient.renew()
        if self.tuner is None:
            return asked
        self.tuner.device = gradient.device
        return self.tuner.resolve(parameter.name, gradient.numel(), _name_of(gradient.dtype), asked)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """Times a wait for other ranks. An exception aborts the group, so that none waits on."""
        started = time.perf_counter()
        try:
            yield
        except BaseException as error:
            self.group._abort(error)
            self._end_step(keep=False)
            raise
        self.wait_seconds += time.perf_counter() - started

    def _has_residuals(self) -> bool:
        return self._loss_scale is not None

    def _restore_residuals(self, unused: Iterable[Parameter]) -> None:
        """Call it if these parameters' results are discarded, as their residuals went into them."""
        if self._has_residuals() and self._before_step is not None:
            self.streams.rewind_keys(self._before_step, [parameter.name for parameter in unused])

    def _end_step(self, *, keep: bool) -> None:
        """One overflow makes the optimizer skip the whole step, so no residual may remember it."""
        if not keep and self._before_step is not None:
            self.streams.rewind(self._before_step)
        self._before_step = self._loss_scale = None
