"""The one line that a DDP or FSDP2 script adds, and the handle that it returns."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import torch
import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

from thinwire._base import claims, state_dicts
from thinwire._base.arguments import as_codec
from thinwire._codec.policies import Policy, checked
from thinwire._collective import join
from thinwire._collective.group import Group
from thinwire._core import Codec
from thinwire.torch import _compat, _fsdp
from thinwire.torch._auto.decision import Decision
from thinwire.torch._ddp.reducer import DdpReducer, check_compressible
from thinwire.torch._reducer import GradientReducer, check_scaler, is_small, parameters_of


class CompressionStats(TypedDict):
    """Totals for this rank."""

    steps: int
    gradient_bytes: int
    """The size of the gradients that were averaged, before compression."""
    bytes_sent: int
    bytes_received: int
    bytes_sent_to_other_hosts: int
    wait_seconds: float
    """How long training stood still for the exchange: the part that computing did not hide."""


class Compression:
    """What ``compress`` returns. The compression stays in force even if this is dropped."""

    def __init__(self, exchange: GradientReducer) -> None:
        assert exchange.tuner is not None
        self._exchange, self._tuner = exchange, exchange.tuner

    @property
    def group(self) -> Group:
        return self._exchange.group

    @property
    def codecs(self) -> dict[str, Codec]:
        """The codec that each parameter's gradient had last, by name."""
        return {p.name: p.gradient.codec for p in self._exchange.parameters} | self._tuner.used

    @property
    def decision(self) -> Decision | None:
        """What ``auto`` chose last and why, or None before it has. Print it."""
        return self._tuner.decision

    def pin(self, codecs: Mapping[str, Codec | str] | None = None) -> dict[str, str]:
        """Stop ``auto`` from measuring and choosing, and return its codecs by parameter name.

        It keeps its latest choice, or takes ``codecs``: what an earlier ``pin`` returned. From then
        on, no result depends on timing. Call it on every rank, between the same two steps.
        """
        pinned = self._tuner.pin(None if codecs is None else self._pinnable(codecs))
        return {name: codec.name for name, codec in pinned.items()}

    def _pinnable(self, codecs: Mapping[str, Codec | str]) -> dict[str, Codec]:
        if not isinstance(codecs, Mapping):
            raise TypeError(f"expected codecs by parameter name, not {type(codecs).__name__}")
        self._exchange.check_names(codecs, "the pinned codecs are")
        return {name: as_codec(codec) for name, codec in codecs.items()}

    def stats(self) -> CompressionStats:
        traffic = [group.stats() for group in self._exchange.groups]
        return CompressionStats(
            steps=self._exchange.steps,
            gradient_bytes=self._exchange.gradient_bytes,
            bytes_sent=sum(own["bytes_sent"] for own in traffic),
            bytes_received=sum(own["bytes_received"] for own in traffic),
            bytes_sent_to_other_hosts=sum(own["bytes_sent_to_other_hosts"] for own in traffic),
            wait_seconds=self._exchange.wait_seconds,
        )

    def state_dict(self) -> dict[str, Any]:
        """Codec state by parameter name, for ``torch.save`` or ``torch.distributed.checkpoint``.

        Returns:
            A dictionary that loads with ``torch.load(weights_only=True)``. Without feedback, any
            rank's serves all. With it, each rank saves its own.
        """
        saved = self._exchange.settled_state().save()
        pinned = {} if self._tuner.pinned is None else {"pinned": self.pin()}
        state = shared = state_dicts.as_tensors(state_dicts.pack("Compression", *saved)) | pinned
        in_subgroup = dist.is_initialized() and self.group.size < dist.get_world_size()
        if in_subgroup or self._exchange.may_keep_residuals():
            shared = state_dicts.as_tensors(state_dicts.pack_counts("Compression", *saved)) | pinned
        return state_dicts.with_dcp_entry(state, shared)

    def load_state_dict(self, state: Mapping[str, Any], *, residuals: bool = True) -> None:
        """Replace all codec state. If ``auto`` was pinned, it is again, budget permitting.

        Args:
            state: What ``state_dict`` returned.
            residuals: ``False`` starts the residuals from zero, and takes any rank's state.

        Raises:
            ValueError: The state is another model's, or has another rank's residuals.
            DecodeError: The state is damaged, or does not come from ``compress``.
        """
        state = state_dicts.without_dcp_entry(state, "Compression")
        pinned = self._pinnable(state.get("pinned", {}))
        self._exchange.load(state, residuals)
        for parameter in self._exchange.parameters:
            codec, asked = pinned.get(parameter.name), parameter.gradient.codec
            if codec and not self._tuner.fits(codec, asked):
                warnings.warn(
                    f"the state pins {codec} for {parameter.name!r}, which on {self.group.size} "
                    f"ranks errs by more than {asked} allows: auto will choose afresh",
                    stacklevel=2,
                )
                return
        if pinned:
            self._tuner.pin(pinned)


def compress(
    model: torch.nn.Module,
    codec: Policy = "auto",
    group: Group | None = None,
    scaler: GradScaler | None = None,
    *,
    exact: Callable[[str, torch.Tensor], bool] | None = is_small,
    local_codec: Policy = "none",
    weight_codec: "Policy | None" = None,
) -> Compression:
    """Make a DDP or FSDP2 model average its gradients through ``codec``.

    Call it once on every rank, after wrapping or sharding, and not inside a step.

    Args:
        model: A ``DistributedDataParallel``, or a module on which ``fully_shard`` was called.
        codec: A codec, or a policy, which is asked about each gradient in every step. ``"auto"``
            measures the link and the steps, and gives each gradient the least lossy codec that
            keeps the link from holding training up. ``"auto:error=E"`` bounds its squared error.
            On hosts with several ranks each, it is for the hop between hosts.
        group: By default a new one, with the ranks and the timeout of the model's process group.
            Several models may be given the same group.
        scaler: The ``GradScaler``, if there is one, so that residuals follow the loss scale.
        exact: ``exact(name, parameter)`` picks the parameters to leave uncompressed. By default
            those have fewer than two axes or fewer than 1024 values. ``None`` picks none.
        local_codec: For the hop inside hosts that have several ranks each.
        weight_codec: For FSDP2's all-gather.

    Returns:
        A handle with the statistics and the state. The compression outlasts it.

    Raises:
        TypeError: The model is neither DDP nor FSDP2, or is not on the CPU or CUDA.
        ValueError: A codec is unknown, the group has other ranks than the model, or FSDP2's mesh
            has several axes.
        RuntimeError: The DDP model has a communication hook already.
    """
    codecs = (
        checked(codec),
        checked(local_codec),
        checked("none" if weight_codec is None else weight_codec),
    )
    check_scaler(scaler)
    inner = _compat.uncompiled(model)

    if isinstance(inner, DistributedDataParallel):
        if weight_codec is not None:
            raise ValueError("DDP sends no weights: weight_codec= is for FSDP2")
        check_compressible(inner)
        ignored = inner.parameters_to_ignore
        parameters = list(parameters_of(inner.module, codecs, exact, ignored, takes_complex=True))
        group = group_for(inner.process_group, group)
        return Compression(DdpReducer(inner, parameters, group, scaler))

    if not isinstance(inner, torch.nn.Module) or not (sharded := _compat.fsdp_groups(inner)):
        raise TypeError(
            f"compress takes a DistributedDataParallel or FSDP2 model, not {type(model).__name__}: "
            "wrap the model or call fully_shard on it first"
        )
    process_group = _fsdp.shard_process_group(sharded)
    for each in sharded:
        each.module.reshard()  # So that the parameters are the shards, even after a forward pass.
    parameters = list(parameters_of(inner, codecs, exact, takes_complex=True))
    group = group_for(process_group, group)
    if group.rank != process_group.rank():
        raise ValueError(
            f"rank {group.rank} of the group holds the shards of rank {process_group.rank()}"
        )
    gathers = weight_codec is not None
    return Compression(_fsdp.FsdpReducer(sharded, parameters, group, scaler, weights=gathers))


def group_for(process_group: dist.ProcessGroup, group: Group | None) -> Group:
    if group is None:
        return _claim(join.init(process_group=process_group))
    if not isinstance(group, Group):
        raise TypeError(f"group must come from thinwire.init(), not be a {type(group).__name__}")
    if group.size != process_group.size():
        raise ValueError(
            f"the group has {group.size} ranks, and the model's has {process_group.size()}"
        )
    return _claim(group)


def _claim(group: Group) -> Group:
    """Ranks interleave two models' gradients differently, so each model needs its own queue."""
    if claims.claim(group, lambda number: [f"#compress {number}"], group) == 1:
        return group
    own = group.split(0)
    assert own is not None
    return _claim(own)
