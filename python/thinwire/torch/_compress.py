"""``compress``, which adds gradient compression to a DDP or FSDP2 model, and its handle."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import torch
import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

from thinwire._base import claims, state_dicts
from thinwire._base.arguments import as_codec
from thinwire._codec.policies import Policy, as_policy
from thinwire._collective import join
from thinwire._collective.group import Group, check_group
from thinwire._core import Codec
from thinwire.torch import _compat, _fsdp
from thinwire.torch._auto.decision import Decision
from thinwire.torch._ddp.reducer import DdpReducer, check_compressible
from thinwire.torch._reducer import GradientReducer, check_scaler, is_small, wrap_parameters


class CompressionStats(TypedDict):
    """This rank's totals, as ``Compression.stats`` returns them.

    Attributes:
        steps: The number of steps in which gradients were averaged.
        gradient_bytes: The size of the gradients that were averaged, before compression.
        bytes_sent: The bytes sent by the handle's group and by any groups split off for FSDP2.
        bytes_received: The bytes that those groups have received.
        bytes_sent_to_other_hosts: The part of ``bytes_sent`` that left this host.
        wait_seconds: How long training was blocked on communication, which is the part of the
            communication that did not overlap with computation.
    """

    steps: int
    gradient_bytes: int
    bytes_sent: int
    bytes_received: int
    bytes_sent_to_other_hosts: int
    wait_seconds: float


class Compression:
    """The handle that ``compress`` returns, with the statistics and the codec state.

    The model stays compressed even if the handle is dropped.
    """

    def __init__(self, reducer: GradientReducer) -> None:
        assert reducer.tuner is not None
        self._reducer, self._tuner = reducer, reducer.tuner

    @property
    def group(self) -> Group:
        """The group that averages the gradients."""
        return self._reducer.group

    @property
    def codecs(self) -> dict[str, Codec]:
        """The codec most recently used for each parameter's gradient, by parameter name."""
        return {p.name: p.gradient.codec for p in self._reducer.parameters} | self._tuner.used

    @property
    def decision(self) -> Decision | None:
        """The latest choice of ``auto``, or ``None`` before the first. Print it for the reasons."""
        return self._tuner.decision

    def pin(self, codecs: Mapping[str, Codec | str] | None = None) -> dict[str, str]:
        """Stop ``auto`` from measuring and choosing, so that no later result depends on timing.

        Call this method on every rank, between the same two steps.

        Args:
            codecs: The codecs to use, by parameter name, such as the result of an earlier ``pin``.
                By default ``auto`` keeps its latest choice.

        Returns:
            The name of each pinned codec, by parameter name.

        Raises:
            TypeError: ``codecs`` is not a mapping.
            ValueError: ``codecs`` has an unknown parameter or codec, or it is omitted and ``auto``
                has not chosen yet.
        """
        pinned = self._tuner.pin(None if codecs is None else self._parse_pinned_codecs(codecs))
        return {name: codec.name for name, codec in pinned.items()}

    def _parse_pinned_codecs(self, codecs: Mapping[str, Codec | str]) -> dict[str, Codec]:
        if not isinstance(codecs, Mapping):
            raise TypeError(f"expected codecs by parameter name, not {type(codecs).__name__}")
        self._reducer.check_names(codecs, "the pinned codecs are")
        return {name: as_codec(codec) for name, codec in codecs.items()}

    def stats(self) -> CompressionStats:
        """Report this rank's steps, traffic and waiting time.

        Returns:
            The totals so far.
        """
        traffic = [group.stats() for group in self._reducer.groups]
        return CompressionStats(
            steps=self._reducer.steps,
            gradient_bytes=self._reducer.gradient_bytes,
            bytes_sent=sum(stats["bytes_sent"] for stats in traffic),
            bytes_received=sum(stats["bytes_received"] for stats in traffic),
            bytes_sent_to_other_hosts=sum(stats["bytes_sent_to_other_hosts"] for stats in traffic),
            wait_seconds=self._reducer.wait_seconds,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the codec state, for ``torch.save`` or ``torch.distributed.checkpoint``.

        Returns:
            The state by parameter name, in a dictionary that loads with
            ``torch.load(weights_only=True)``. Without error feedback, any rank's state can be
            loaded on all ranks. With error feedback, each rank must save its own.
        """
        saved = self._reducer.committed_state().save()
        pinned = {} if self._tuner.pinned is None else {"pinned": self.pin()}
        state = dcp_state = state_dicts.as_tensors(state_dicts.pack("Compression", *saved)) | pinned
        in_subgroup = dist.is_initialized() and self.group.size < dist.get_world_size()
        if in_subgroup or self._reducer.may_keep_residuals():
            dcp_state = (
                state_dicts.as_tensors(state_dicts.pack_counts("Compression", *saved)) | pinned
            )
        return state_dicts.with_dcp_entry(state, dcp_state)

    def load_state_dict(self, state: Mapping[str, Any], *, residuals: bool = True) -> None:
        """Replace all codec state.

        If the state has pinned codecs, ``auto`` is pinned to them again. If a pinned codec now
        exceeds its error budget, this method warns and does not pin any.

        Args:
            state: What ``state_dict`` returned.
            residuals: With ``False`` the residuals start from zero, and any rank's state is
                accepted.

        Raises:
            ValueError: The state is another model's, or has another rank's residuals.
            DecodeError: The state is damaged, or does not come from ``compress``.
        """
        state = state_dicts.without_dcp_entry(state, "Compression")
        pinned = self._parse_pinned_codecs(state.get("pinned", {}))
        self._reducer.load(state, residuals)
        for parameter in self._reducer.parameters:
            codec, requested = pinned.get(parameter.name), parameter.gradient.codec
            if codec and not self._tuner.is_within_budget(codec, requested):
                warnings.warn(
                    f"the state pins {codec} for {parameter.name!r}, which on {self.group.size} "
                    f"ranks errs by more than {requested} allows: auto will choose afresh",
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

    Call this function once on every rank, after wrapping or sharding the model, and not during a
    step.

    Args:
        model: A ``DistributedDataParallel``, or a module on which ``fully_shard`` was called.
        codec: A codec, or a policy, which is called for each gradient in every step. ``"auto"``
            measures the link and the steps, and gives each gradient the least lossy codec that
            keeps the link from slowing training down. ``"auto:error=E"`` bounds the relative
            squared error. If hosts have several ranks each, this codec is for the hop between
            hosts.
        group: The group that averages the gradients. By default a new group is made, with the ranks
            and the timeout of the model's process group. Several models may be given the same
            group.
        scaler: The ``GradScaler``, if there is one, so that residuals follow the loss scale.
        exact: ``exact(name, parameter)`` selects the parameters to leave uncompressed. The default
            selects those with fewer than two dimensions or fewer than 1024 values. ``None`` selects
            none.
        local_codec: The codec or policy for the hop inside hosts that have several ranks each.
        weight_codec: The codec or policy for FSDP2's all-gather of the weights. By default the
            all-gather is left to PyTorch.

    Returns:
        A handle with the statistics and the codec state. The model stays compressed even if the
        handle is dropped.

    Raises:
        TypeError: The model is neither DDP nor FSDP2, or is not on the CPU or CUDA, or ``group`` or
            ``scaler`` has the wrong type.
        ValueError: A codec is unknown, or the group's ranks differ from the model's. Under DDP,
            ``weight_codec`` is given, or every parameter's all-reduce is delayed. Under FSDP2, the
            model is not sharded on a single one-dimensional mesh or is already compressed, or
            PyTorch is older than 2.9.
        RuntimeError: The DDP model already has a communication hook.
    """
    codecs = (
        as_policy(codec),
        as_policy(local_codec),
        as_policy("none" if weight_codec is None else weight_codec),
    )
    check_scaler(scaler)
    inner = _compat.uncompiled(model)

    if isinstance(inner, DistributedDataParallel):
        if weight_codec is not None:
            raise ValueError("DDP sends no weights: weight_codec= is for FSDP2")
        check_compressible(inner)
        ignored = inner.parameters_to_ignore
        parameters = list(wrap_parameters(inner.module, codecs, exact, ignored, takes_complex=True))
        group = _resolve_group(inner.process_group, group)
        return Compression(DdpReducer(inner, parameters, group, scaler))

    if not isinstance(inner, torch.nn.Module) or not (fsdp_groups := _compat.fsdp_groups(inner)):
        raise TypeError(
            f"compress takes a DistributedDataParallel or FSDP2 model, not {type(model).__name__}: "
            "wrap the model or call fully_shard on it first"
        )
    process_group = _fsdp.shard_process_group(fsdp_groups)
    for fsdp_group in fsdp_groups:
        fsdp_group.module.reshard()  # After a forward pass, the parameters may still be unsharded.
    parameters = list(wrap_parameters(inner, codecs, exact, takes_complex=True))
    group = _resolve_group(process_group, group)
    if group.rank != process_group.rank():
        raise ValueError(
            f"rank {group.rank} of the group holds the shards of rank {process_group.rank()}"
        )
    compress_weights = weight_codec is not None
    return Compression(
        _fsdp.FsdpReducer(fsdp_groups, parameters, group, scaler, compress_weights=compress_weights)
    )


def _resolve_group(process_group: dist.ProcessGroup, group: Group | None) -> Group:
    """Checks the user's group, or makes one like ``process_group``, and claims it for a model."""
    if group is None:
        return _claim_group(join.init(process_group=process_group))
    check_group(group)
    if group.size != process_group.size():
        raise ValueError(
            f"the group has {group.size} ranks, and the model's has {process_group.size()}"
        )
    return _claim_group(group)


def _claim_group(group: Group) -> Group:
    """Returns ``group`` for the first model that uses it, and a split of it for each later model.

    Ranks may interleave two models' gradients differently, so each model needs its own queue of
    collectives.
    """
    if claims.claim(group, lambda number: [f"#compress {number}"], group) == 1:
        return group
    split_group = group.split(0)
    assert split_group is not None
    return _claim_group(split_group)
