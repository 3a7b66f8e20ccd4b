"""The one line that a DDP script adds, and the handle that it returns."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

from thinwire import _core, _join, _state
from thinwire._core import Codec
from thinwire._group import Group
from thinwire.policy import Policy, TensorInfo, checked
from thinwire.torch._ddp import Gradient, GradientExchange
from thinwire.torch._rendezvous import join_process_group

_TINY = 1024


class CompressionStats(TypedDict):
    """Totals for this rank."""

    steps: int
    gradient_bytes: int
    """The size of the gradients that were averaged, before compression."""
    bytes_sent: int
    bytes_received: int
    wait_seconds: float
    """How long backward stood still for the exchange: the part that computing did not hide."""


class Compression:
    """What ``compress`` returns. The compression stays in force even if this is dropped."""

    def __init__(self, exchange: GradientExchange) -> None:
        self._exchange = exchange

    @property
    def group(self) -> Group:
        return self._exchange.group

    @property
    def codecs(self) -> dict[str, Codec]:
        """The codec that each parameter had last, by name."""
        return {gradient.name: gradient.codec for gradient in self._exchange.gradients.values()}

    def stats(self) -> CompressionStats:
        traffic = self.group.stats()
        return CompressionStats(
            steps=self._exchange.steps,
            gradient_bytes=self._exchange.gradient_bytes,
            bytes_sent=traffic["bytes_sent"],
            bytes_received=traffic["bytes_received"],
            wait_seconds=self._exchange.wait_seconds,
        )

    def state_dict(self) -> dict[str, Any]:
        """Codec state by parameter name. It loads with ``torch.load(weights_only=True)``.

        Without ``+ef``, any rank's state serves all. With it, each rank saves its own.
        """
        seed, records = self._exchange.settled_state().save()
        tensors = {
            name: torch.frombuffer(bytearray(record), dtype=torch.uint8)
            for name, record in records.items()
        }
        return _state.pack(seed, tensors)

    def load_state_dict(self, state: Mapping[str, Any], *, residuals: bool = True) -> None:
        """As ``Group.load_state_dict``."""
        seed, records = _state.unpack(state)
        if unknown := sorted(records.keys() - self.codecs.keys()):
            raise ValueError(f"the state is another model's: this one has no {unknown[0]!r}")
        # A checkpoint may have been loaded with map_location.
        records = {k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in records.items()}
        self._exchange.streams.load(seed, records, residuals)


def is_small(name: str, parameter: torch.Tensor) -> bool:
    """Biases, norms and the like: few bytes to save, and much to lose."""
    return parameter.dim() < 2 or parameter.numel() < _TINY


def compress(
    model: torch.nn.Module,
    codec: Policy = "auto",
    group: Group | None = None,
    scaler: GradScaler | None = None,
    *,
    exact: Callable[[str, torch.Tensor], bool] | None = is_small,
) -> Compression:
    """Make a ``DistributedDataParallel`` model average its gradients through ``codec``.

    Call it once on every rank, before the first forward pass. ``group`` defaults to a new one with
    the ranks of the model's process group. Pass the ``scaler`` if there is one, so that residuals
    follow the loss scale. ``exact(name, parameter)`` picks the parameters to leave uncompressed: by
    default, those with fewer than two axes or fewer than 1024 values, and with ``None``, none. A
    policy is asked about each of the others in every step.
    """
    codec = checked(codec)
    ddp = getattr(model, "_orig_mod", model)  # Inside torch.compile's wrapper.
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(
            f"compress takes a DistributedDataParallel model, not {type(model).__name__}: "
            "wrap the model first"
        )
    if getattr(ddp, "skip_all_reduce_unused_params", False):
        raise ValueError("compress needs every bucket: leave skip_all_reduce_unused_params off")
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise TypeError(f"scaler must be a GradScaler, not {type(scaler).__name__}")

    gradients = []
    for position, (name, parameter) in enumerate(ddp.module.named_parameters()):
        if name in ddp.parameters_to_ignore:
            continue
        if parameter.requires_grad and (not parameter.is_cpu or parameter.is_complex()):
            raise TypeError(
                f"only real parameters on the CPU are supported, and {name!r} is "
                f"{parameter.dtype} on {parameter.device}"
            )
        name = name.replace("_orig_mod.", "")  # So that compiling leaves checkpoints valid.
        dtype = str(parameter.dtype).removeprefix("torch.")
        info = TensorInfo(tuple(parameter.shape), dtype, name, position, "gradient")
        # A policy need not know of frozen parameters, which have no gradient to send.
        spared = (callable(codec) and not parameter.requires_grad) or (
            exact and exact(name, parameter)
        )
        gradients.append(Gradient(name, parameter, "none" if spared else codec, info))

    size = ddp.process_group.size()
    if group is None:
        options = _core.GroupOptions(_join.TIMEOUT, _join.HEARTBEAT_TIMEOUT, 0)
        group = Group(join_process_group(ddp.process_group, options), seed=0)
    elif not isinstance(group, Group):
        raise TypeError(f"group must come from thinwire.init(), not be a {type(group).__name__}")
    elif group.size != size:
        raise ValueError(f"the group has {group.size} ranks, and the model's has {size}")
    return Compression(GradientExchange(ddp, gradients, group, scaler))
