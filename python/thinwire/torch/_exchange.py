"""What the DDP and FSDP fronts have in common."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from thinwire import _core
from thinwire._core import Codec
from thinwire._group import Group
from thinwire.policy import Policy, TensorInfo, choose, use

_TINY = 1024
_OPS = {"SUM": "sum", "AVG": "mean", "MIN": "min", "MAX": "max", "PREMUL_SUM": "sum"}


def is_small(name: str, parameter: torch.Tensor) -> bool:
    """Biases, norms and the like: few bytes to save, and much to lose."""
    return parameter.dim() < 2 or parameter.numel() < _TINY


def is_finite(buffer: torch.Tensor) -> bool:
    return buffer.numel() == 0 or all(map(math.isfinite, torch.aminmax(buffer)))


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
        self._scaler = scaler
        self._before_step: _core.Mark | None = None
        self._loss_scale: float | None = None
        """Known only once this step has used a codec with feedback."""

    def settled_state(self) -> _core.Mark:
        """Codec state after the last whole step, even if an exception has cut a later one short."""
        return self._before_step or self.streams.mark()

    def _reduce(
        self, name: str, op: _core.ReduceOp, work: Iterable[tuple[Parameter, object, object]]
    ) -> _core.Future:
        """Starts the named reduction on each parameter's source and output."""
        self._before_step = self._before_step or self.streams.mark()
        parts, local_codecs = [], []
        for parameter, source, out in work:
            codec, local = parameter.gradient.renew(), parameter.local.renew()
            if self._loss_scale is None and (codec.has_feedback or local.has_feedback):
                scale = self._scaler.get_scale() if self._scaler else 1.0
                self._loss_scale = scale if 0 < scale < math.inf else 1.0
            parts.append((source, codec, parameter.name, out))
            local_codecs.append(local)
        future: _core.Future = getattr(self.group._core, name)(
            parts, op, None, local_codecs, self._loss_scale or 1.0, self.streams
        )
        return future

    def _has_residuals(self) -> bool:
        return self._loss_scale is not None

    def _end_step(self, *, keep: bool) -> None:
        """One overflow makes the optimizer skip the whole step, so no residual may remember it."""
        if not keep and self._before_step is not None:
            self.streams.rewind(self._before_step)
        self._before_step = self._loss_scale = None
