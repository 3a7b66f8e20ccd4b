"""What the DDP, FSDP and pipeline fronts have in common."""

import contextlib
import math
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from thinwire import _core, _state
from thinwire._core import Codec
from thinwire._group import Group
from thinwire._policy import Policy, TensorInfo, choose, use
from thinwire.torch._auto import Tuner

WEIGHT_SUFFIX = "#weight"
"""Tells the key of a weight's stream from that of its gradient."""

_TINY = 1024
_OPS = {"SUM": "sum", "AVG": "mean", "MIN": "min", "MAX": "max", "PREMUL_SUM": "sum"}


def is_small(name: str, parameter: torch.Tensor) -> bool:
    """Biases, norms and the like: few bytes to save, and much to lose."""
    return parameter.dim() < 2 or parameter.numel() < _TINY


def is_finite(buffer: torch.Tensor) -> bool:
    return buffer.numel() == 0 or all(map(math.isfinite, torch.aminmax(buffer)))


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
    return _OPS[name], float(op.__getstate__()[1]) if name == "PREMUL_SUM" else 1


@dataclass(eq=False)
class Choice:
    """A policy's answers for one tensor."""

    policy: Policy
    info: TensorInfo
    codec: Codec = field(init=False)
    """The latest."""

    def __post_init__(self) -> None:
        self.codec = choose(self.policy, self.info)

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


def parameters_of(
    module: torch.nn.Module,
    codecs: tuple[Policy, Policy, Policy],
    exact: Callable[[str, torch.Tensor], bool] | None,
    ignored: Container[str] = (),
) -> Iterator[Parameter]:
    for position, (name, tensor) in enumerate(module.named_parameters()):
        if name in ignored:
            continue
        supported = tensor.is_cpu or tensor.is_cuda or tensor.is_meta
        if tensor.requires_grad and (not supported or tensor.is_complex()):
            raise TypeError(
                f"only real parameters on the CPU or CUDA are supported, and {name!r} is "
                f"{tensor.dtype} on {tensor.device}"
            )
        name = name.replace("_orig_mod.", "")  # So that compiling leaves checkpoints valid.
        dtype = str(tensor.dtype).removeprefix("torch.")
        device = "cpu" if tensor.is_meta else str(tensor.device)
        info = TensorInfo(tuple(tensor.shape), dtype, name, position, "gradient", device)
        gradient, local, weight = ("none",) * 3 if exact and exact(name, tensor) else codecs
        if not tensor.requires_grad:  # A policy need not know of it, as it has no gradient to send.
            gradient, local = (
                "none" if callable(choice) else choice for choice in (gradient, local)
            )
        as_weight = replace(info, role="parameter", requires_grad=tensor.requires_grad)
        yield Parameter(
            name, tensor, Choice(gradient, info), Choice(local, info), Choice(weight, as_weight)
        )


class Exchange:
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
        self._gradient_dtype: str | None = None
        """Where it need not be the parameter's."""
        self._scaler = scaler
        self._before_step: _core.Mark | None = None
        self._loss_scale: float | None = None
        """Known only once this step has used a codec that remembers."""

    def settled_state(self) -> _core.Mark:
        """Codec state after the last whole step, even if an exception has cut a later one short."""
        return self._before_step or self.streams.mark()

    def check_names(self, names: Iterable[str], what_is: str) -> None:
        if unknown := sorted({*names} - {parameter.name for parameter in self.parameters}):
            raise ValueError(f"{what_is} another model's: this one has no {unknown[0]!r}")

    def load(self, state: Mapping[str, Any], residuals: bool) -> None:
        seed, records = _state.unpack(state, "Compression")
        self.check_names({key.removesuffix(WEIGHT_SUFFIX) for key in records}, "the state is")
        self.streams.load(seed, records, residuals)

    def _reduce(
        self,
        reduction: Callable[..., _core.Future],
        op: _core.ReduceOp,
        work: Iterable[tuple[Parameter, object, object]],
    ) -> _core.Future:
        """Starts the reduction on each parameter's source and output."""
        self._before_step = self._before_step or self.streams.mark()
        parts, local_codecs = [], []
        for parameter, source, out in work:
            codec, local = self._codec_of(parameter), parameter.local.renew()
            if self._loss_scale is None and (codec.remembers or local.remembers):
                self._loss_scale = loss_scale_of(self._scaler)
            parts.append((source, codec, parameter.name, out))
            local_codecs.append(local)
        return reduction(parts, op, None, local_codecs, self._loss_scale or 1.0, self.streams)

    def _codec_of(self, parameter: Parameter) -> Codec:
        asked, info = parameter.gradient.renew(), parameter.gradient.info
        dtype = self._gradient_dtype or info.dtype
        return self.tuner.resolve(parameter.name, info.count, dtype, asked) if self.tuner else asked

    def _tune(self, *, overlaps: bool) -> Tuner:
        device = self.parameters[0].gradient.info.device if self.parameters else "cpu"
        self.tuner = Tuner(self.group, device, overlaps=overlaps)
        return self.tuner

    @contextlib.contextmanager
    def _or_abort(self) -> Iterator[None]:
        """After any exception the ranks are out of step, so the others must not be left waiting."""
        try:
            yield
        except BaseException as error:
            self.group._abort(error)
            self._end_step(keep=False)
            raise

    def _wait(self, future: _core.Future) -> None:
        started = time.perf_counter()
        with self._or_abort():
            self.group._core.wait(future)
        self.wait_seconds += time.perf_counter() - started

    def _has_residuals(self) -> bool:
        return self._loss_scale is not None

    def _end_step(self, *, keep: bool) -> None:
        """One overflow makes the optimizer skip the whole step, so no residual may remember it."""
        if not keep and self._before_step is not None:
            self.streams.rewind(self._before_step)
        self._before_step = self._loss_scale = None
