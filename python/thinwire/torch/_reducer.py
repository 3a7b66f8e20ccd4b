"""Gradient reduction through codecs, shared by the DDP, FSDP2 and pipeline frontends."""

import contextlib
import math
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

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
from thinwire.torch._report import Totals
from thinwire.torch._tensors import dtype_name
from thinwire.torch._zeros import ZeroTracker

WEIGHT_SUFFIX = "#weight"
"""Appended to a parameter's name, so that its weight and gradient have different stream keys."""

_UNNAMED = ""
_EXACT = Codec("none")
_MIN_COMPRESSED_VALUES = 1024
_OPS = {"SUM": "sum", "AVG": "mean", "MIN": "min", "MAX": "max", "PREMUL_SUM": "sum"}


def is_small(name: str, parameter: torch.Tensor) -> bool:
    """Say whether a parameter is too small to be worth compressing.

    This function is the default ``exact`` of ``compress`` and ``compress_pipeline``. Compressing
    biases, norms and the like saves few bytes, and can cost much accuracy.

    Args:
        name: The parameter's name, which is ignored.
        parameter: The parameter.

    Returns:
        Whether the parameter has fewer than two dimensions or fewer than 1024 values.
    """
    return parameter.dim() < 2 or parameter.numel() < _MIN_COMPRESSED_VALUES


def check_scaler(scaler: GradScaler | None) -> None:
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise TypeError(f"scaler must be a GradScaler, not {type(scaler).__name__}")


def loss_scale_of(scaler: GradScaler | None) -> float:
    """The loss scale, or 1 if there is no scaler or its scale is not positive and finite."""
    scale = scaler.get_scale() if scaler else 1.0
    return scale if 0 < scale < math.inf else 1.0


def as_reduction(op: Any) -> tuple[str, float]:
    """Converts PyTorch's ``ReduceOp`` to Thinwire's name for it and a factor to multiply by."""
    name = getattr(op, "op", op).name
    if name not in _OPS:
        raise ValueError(f"Thinwire has no {name}: it has {', '.join(_OPS)}")
    return _OPS[name], _compat.premul_sum_factor(op) if name == "PREMUL_SUM" else 1


@dataclass(eq=False)
class CodecChoice:
    """A policy, the description of one tensor, and the codec that the policy chose for it."""

    policy: Policy
    info: TensorInfo
    codec: Codec
    """The most recent choice."""

    def reselect(self) -> Codec:
        """Asks the policy again, because the tensor is about to be sent, and returns the codec."""
        if callable(self.policy):
            self.codec = use(self.policy, self.info)
        return self.codec


@dataclass(eq=False)
class Parameter:
    """A model's parameter, with the codecs for its gradient and its weight."""

    name: str
    tensor: torch.Tensor
    gradient: CodecChoice
    local: CodecChoice
    """The codec for the gradient's hop inside a host."""
    weight: CodecChoice

    def refresh_info(self) -> None:
        """Updates what the policies see, as the tensor may have been cast, moved or frozen."""
        for choice in (self.gradient, self.local, self.weight):
            if callable(choice.policy):
                choice.info = _updated_info(self.tensor, choice.info)


Reduction: TypeAlias = tuple[Parameter, Any, Any]
"""A parameter, its gradient, and the output tensor, which is None to reduce in place."""


class CodedReduction(NamedTuple):
    """A ``Reduction`` with the codecs that the policies have chosen for this step."""

    parameter: Parameter
    source: torch.Tensor
    out: torch.Tensor | None
    codec: Codec
    local: Codec


def _updated_info(tensor: torch.Tensor, info: TensorInfo) -> TensorInfo:
    return replace(
        info,
        shape=tuple(tensor.shape),
        dtype=dtype_name(tensor.dtype),
        device="cpu" if tensor.is_meta else str(tensor.device),
        requires_grad=info.role == "parameter" and tensor.requires_grad,
    )


def wrap_parameters(
    module: torch.nn.Module,
    codecs: tuple[Policy, Policy, Policy],
    exact: Callable[[str, torch.Tensor], bool] | None,
    ignored: Container[str] = (),
    *,
    takes_complex: bool = False,
) -> Iterator[Parameter]:
    """Yields the module's parameters, each with its codecs.

    ``codecs`` has the policies for the gradient, for its hop inside a host, and for the weight. A
    gradient's policy is not called for a frozen or ``ignored`` parameter until that parameter has a
    gradient.
    """
    for position, (name, tensor) in enumerate(module.named_parameters()):
        trained = tensor.requires_grad and name not in ignored
        supported = tensor.is_cpu or tensor.is_cuda or tensor.is_meta
        if trained and (not supported or (tensor.is_complex() and not takes_complex)):
            raise TypeError(
                f"only {'' if takes_complex else 'real '}parameters on the CPU or CUDA are "
                f"supported, and {name!r} is {tensor.dtype} on {tensor.device}"
            )
        name = _compat.uncompiled_name(name)  # Compiling must not change a checkpoint's keys.
        info = _updated_info(tensor, TensorInfo((), key=name, position=position, role="gradient"))
        weight_info = _updated_info(tensor, replace(info, role="parameter"))
        *gradient_policies, weight = (_EXACT,) * 3 if exact and exact(name, tensor) else codecs
        gradient, local = (
            CodecChoice(
                policy, info, choose(policy, info) if trained or not callable(policy) else _EXACT
            )
            for policy in gradient_policies
        )
        yield Parameter(
            name,
            tensor,
            gradient,
            local,
            CodecChoice(weight, weight_info, choose(weight, weight_info)),
        )


def unnamed_parameter(tensor: torch.Tensor) -> Parameter:
    """Wraps a tensor that has no name for a policy to go by, and so is sent uncompressed."""
    exact = CodecChoice(_EXACT, _updated_info(tensor, TensorInfo(())), _EXACT)
    return Parameter(_UNNAMED, tensor, exact, exact, exact)


class GradientReducer:
    """Reduces a model's gradients through their codecs, and keeps the codecs' state."""

    _scatters: ClassVar[bool] = False
    """True for reduce-scatter, where a rank gets only its own shard. False for all-reduce."""

    def __init__(
        self,
        parameters: Iterable[Parameter],
        group: Group,
        scaler: GradScaler | None,
        totals: Totals | None = None,
    ) -> None:
        self.parameters = list(parameters)
        self.group = group
        self.totals = totals or Totals()
        self.streams = _core.Streams(group._seed, group.rank, group.size)
        self.tuner: Tuner | None = None
        """Chooses the codecs for ``auto``. Without a tuner, ``auto`` is passed on unresolved."""
        self.framework_hooks: object = None
        """Lives as long as the model does. The framework itself refers to it only weakly."""
        self.on_first_step: Callable[[float], None] | None = None
        """Called before any gradient is sent, with an estimate of the step's seconds."""
        self.scaler = scaler
        self._forwards_began: list[float] = []
        """The times at which the first and the latest forward pass of the first step began."""
        self._zeros = ZeroTracker(group, scattered=self._scatters)
        self._in_flight: list[_core.Future] = []
        self._before_step: _core.Mark | None = None
        """The codec state before the current step, to roll back to. None between steps."""
        self._loss_scale: float | None = None
        """The current step's loss scale. None until the step uses a codec with error feedback."""

    def committed_state(self) -> _core.Mark:
        """The codec state after the last complete step, even if a later step was interrupted."""
        return self._before_step or self.streams.mark()

    def state_dict(self) -> dict[str, Any]:
        return state_dicts.as_tensors(
            state_dicts.pack("Compression", *self.committed_state().save())
        )

    def may_keep_residuals(self) -> bool:
        """Whether the state may ever differ between ranks. A policy may return any codec."""
        choices = (choice for p in self.parameters for choice in (p.gradient, p.local, p.weight))
        return any(callable(choice.policy) or choice.codec.remembers for choice in choices)

    def check_names(self, names: Iterable[str], subject: str) -> None:
        """Raises if a name is not one of this model's parameters. ``subject`` starts the error."""
        if unknown := sorted({*names} - {parameter.name for parameter in self.parameters}):
            raise ValueError(f"{subject} another model's: this one has no {unknown[0]!r}")

    def load(self, state: Mapping[str, Any], residuals: bool) -> None:
        seed, records = state_dicts.unpack(state, "Compression")
        names = {key.removesuffix(WEIGHT_SUFFIX) for key in records}
        self.check_names(names - {_UNNAMED}, "the state is")
        self.streams.load(seed, records, residuals)

    def close(self) -> None:
        """Stops acting on the parameters, which a new wrapper and reducer may take over."""

    def replicated_parameters(self) -> list[Parameter]:
        """The parameters that all ranks of the group should have alike, frozen or not."""
        return self.parameters

    def obstacle_to_local_steps(self) -> str | None:
        """What the user must change before the model can take local steps, if anything."""
        return "give each host a whole replica, with DDP or with FSDP2 on a mesh of two dimensions"

    def set_silent(self, silent: bool) -> None:
        """Leaves each rank's gradients as they are, or averages them again."""
        raise NotImplementedError

    def reshard(self) -> None:
        """Drops any gathered copies of the parameters, which are about to be changed."""

    def agree(self, own: Sequence[float]) -> list[float]:
        """A collective that returns the largest values of the ranks that share this replica."""
        return list(own)

    def _note_forward(self) -> None:
        if torch.is_grad_enabled():
            now = time.perf_counter()
            self._forwards_began = [min([now, *self._forwards_began]), now]

    def _begin_first_step(self) -> None:
        """Call this when a backward pass is about to send gradients. Later calls do nothing."""
        began, self._forwards_began = self._forwards_began, []
        callback, self.on_first_step = self.on_first_step, None
        if began and (device := self.parameters[0].tensor.device).type == "cuda":
            torch.cuda.synchronize(device)
        now = time.perf_counter()
        if callback:  # A backward pass takes about twice as long as its forward pass.
            callback(now - began[0] + 2 * (now - began[1]) if began else math.inf)
        if began and self.tuner:
            self.tuner.begin_timing(now - began[0])

    def _reduce(self, reductions: Iterable[Reduction], op: str = "mean") -> None:
        """Starts one collective that reduces all the given gradients, and does not wait for it."""
        self._before_step = self._before_step or self.streams.mark()
        coded = []
        for parameter, source, out in reductions:
            parameter.refresh_info()
            codec, local = self._codec_for(parameter, source), parameter.local.reselect()
            coded.append(CodedReduction(parameter, source, out, codec, local))
        self._start(coded, op)

    def _start(self, reductions: Iterable[CodedReduction], op: str) -> None:
        parts, local_codecs = [], []
        for parameter, source, out, codec, local in reductions:
            if self._loss_scale is None and (codec.remembers or local.remembers):
                self._loss_scale = loss_scale_of(self.scaler)
            self._zeros.record((codec, local), source, source if out is None else out)
            parts.append((export(source), codec, parameter.name, export(out)))
            local_codecs.append(local)
        start = self.group._core.reduce_scatter if self._scatters else self.group._core.all_reduce
        scale = self._loss_scale or 1.0
        self._in_flight.append(
            start(parts, _core.ReduceOp[op], None, local_codecs, scale, self.streams)
        )

    def _finish_reductions(self) -> None:
        """A collective that waits for every reduction that ``_reduce`` has started."""
        in_flight, self._in_flight = self._in_flight, []
        self._zeros.finish(in_flight)

    def _codec_for(self, parameter: Parameter, gradient: torch.Tensor) -> Codec:
        """The codec for a gradient that is about to be sent, with ``auto`` resolved."""
        requested = parameter.gradient.reselect()
        if self.tuner is None:
            return requested
        return self.tuner.resolve(parameter.name, gradient, requested)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """Adds the time spent inside the block to ``wait_seconds``.

        An exception aborts the group, so that no other rank keeps waiting, and rolls the codec
        state back.
        """
        started = time.perf_counter()
        try:
            yield
        except BaseException as error:
            self.group._abort(error)
            self._end_step(keep=False)
            raise
        self.totals.wait_seconds += time.perf_counter() - started

    def _has_residuals(self) -> bool:
        """Whether the current step has used a codec with error feedback."""
        return self._loss_scale is not None

    def _restore_residuals(self, unused: Iterable[Parameter]) -> None:
        """Rolls back the residuals of parameters whose reduced gradients will be discarded.

        The residuals were added to those gradients, and would otherwise be lost with them.
        """
        if self._has_residuals() and self._before_step is not None:
            self.streams.rewind_keys(self._before_step, [parameter.name for parameter in unused])

    def _end_step(self, *, keep: bool) -> None:
        """Commits the step's codec state if ``keep`` is true, and otherwise rolls it back.

        A single overflow makes the optimizer skip the whole step, so no residual may keep anything
        from that step.
        """
        if not keep and self._before_step is not None:
            self.streams.rewind(self._before_step)
        self._before_step = self._loss_scale = None
