"""``compress``, the one call that adds Thinwire to a trainer or a distributed model."""

import operator
from collections.abc import Callable
from typing import Literal, overload

import torch
from torch.amp.grad_scaler import GradScaler

from thinwire._codec.policies import Policy, as_policy
from thinwire._collective.group import Group, check_group
from thinwire.swarm import Swarm
from thinwire.torch import _attach, _compat, _frameworks
from thinwire.torch._elastic.handle import SwarmCompression
from thinwire.torch._handle import Compression
from thinwire.torch._local.step_hooks import innermost
from thinwire.torch._reducer import check_scaler, is_small


@overload
def compress(
    target: object,
    codec: Policy = ...,
    group: Group | None = ...,
    scaler: GradScaler | None = ...,
    *,
    optimizer: torch.optim.Optimizer | None = ...,
    local_steps: int | Literal["auto"] | None = ...,
    exact: Callable[[str, torch.Tensor], bool] | None = ...,
    local_codec: Policy = ...,
    weight_codec: "Policy | None" = ...,
) -> Compression: ...
@overload
def compress(
    target: object,
    codec: Policy = ...,
    *,
    group: Swarm,
    scaler: GradScaler | None = ...,
    optimizer: torch.optim.Optimizer | None = ...,
    local_steps: int | Literal["auto"] | None = ...,
    exact: Callable[[str, torch.Tensor], bool] | None = ...,
) -> SwarmCompression: ...
def compress(
    target: object,
    codec: Policy = "auto",
    group: Group | Swarm | None = None,
    scaler: GradScaler | None = None,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    local_steps: int | Literal["auto"] | None = None,
    exact: Callable[[str, torch.Tensor], bool] | None = is_small,
    local_codec: Policy = "none",
    weight_codec: "Policy | None" = None,
) -> Compression | SwarmCompression:
    """Make a trainer, or a DDP or FSDP2 model, average its gradients through ``codec``.

    Call this function once on every rank: before a trainer's ``train`` or ``fit``, or after
    wrapping or sharding a model. Under DDP, the ranks then compare their weights, and get those of
    rank 0 where they differ. A framework's checkpoints and logs come to include Thinwire's state
    and figures.

    If the optimizer is known and no codec can hide the link, the ranks take local steps, and
    exchange compressed updates in the background. Their weights then differ until the handle's
    ``sync`` is called, which a trainer does by itself.

    With a ``Swarm`` as the ``group``, hosts that come and go train together by local steps. Each
    runs a job of its own, whose model is a plain module, or DDP or FSDP2 over that host's devices.

    Args:
        target: A ``transformers.Trainer``, a Lightning ``Trainer``, a ``DistributedDataParallel``,
            or a module on which ``fully_shard`` was called. A model may come from Accelerate's
            ``prepare`` or Fabric's ``setup``. In a swarm, any module.
        codec: A codec, or a policy, which is called for each gradient in every step. ``"auto"``
            measures the link and the steps, and gives each gradient the least lossy codec that
            keeps the link from slowing training down, within the error that the run can bear.
            ``"auto:error=E"`` fixes the bound on the relative squared error. If hosts have several
            ranks each, this codec is for the hop between hosts.
        group: The group that averages the gradients. By default a new group is made, with the ranks
            and the timeout of the model's process group. Several models may be given the same
            group. Or a ``Swarm``, which needs a trainer or ``optimizer``.
        scaler: The ``GradScaler``, if there is one, so that residuals follow the loss scale. A
            framework's own scaler is found without it.
        optimizer: The model's optimizer, which allows local steps. A trainer's is found without it.
        local_steps: The number of optimizer steps between two exchanges of a parameter, or
            ``"auto"``. With 1, every step's gradients are averaged. The default is ``"auto"`` if
            the optimizer is known, and otherwise 1.
        exact: ``exact(name, parameter)`` selects the parameters to leave uncompressed. The default
            selects those with fewer than two dimensions or fewer than 1024 values. ``None`` selects
            none.
        local_codec: The codec or policy for the hop inside hosts that have several ranks each.
        weight_codec: The codec or policy for FSDP2's all-gather of the weights. By default the
            all-gather is left to PyTorch.

    Returns:
        A handle with the statistics and the codec state. The model stays compressed even if the
        handle is dropped. In a swarm, it is a ``SwarmCompression``.

    Raises:
        TypeError: The target is none of the above, or is not on the CPU or CUDA, or ``group``,
            ``scaler``, ``optimizer`` or ``local_steps`` has the wrong type.
        ValueError: A codec is unknown, a policy's pattern matches no parameter, or the group's
            ranks differ from the model's. A trainer uses neither DDP nor FSDP2. Under DDP,
            ``weight_codec`` is given, or every parameter's all-reduce is delayed. Under FSDP2, the
            model is not sharded on a single mesh or is already compressed, or PyTorch is older
            than 2.9. Local steps are asked for without an optimizer, or the model cannot take them.
        RuntimeError: The trainer is already compressed, or the DDP model already has a
            communication hook.
        MismatchError: The ranks' models have different shapes. For a trainer, this error and the
            others that concern the model are raised when training begins.
    """
    interval = _as_interval(local_steps)
    if _frameworks.is_trainer(target):
        if optimizer is not None:
            raise ValueError("a trainer's optimizer is found without optimizer=: leave it out")
    elif optimizer is not None:
        optimizer = innermost(optimizer)
    elif local_steps not in (None, 1):
        raise ValueError(
            f"local_steps={local_steps!r} needs the model's optimizer: pass optimizer="
        )
    check_scaler(scaler)
    weights = None if weight_codec is None else as_policy(weight_codec)
    policies = as_policy(codec), as_policy(local_codec), weights
    if isinstance(group, Swarm):
        settings = _attach.Settings(*policies, exact, None, scaler, interval)
        return _compress_in_swarm(target, optimizer, settings, group)
    if group is not None:
        check_group(group)
    handle = Compression(_attach.Settings(*policies, exact, group, scaler, interval))
    if not _frameworks.attach(target, handle):
        model = _compat.uncompiled(target)
        if not isinstance(model, torch.nn.Module) or not _attach.is_distributed(model):
            raise TypeError(_frameworks.describe_wrong_target(target))
        handle._attach_to(model, None)
        handle._summarize_when_done()
    if optimizer is not None and handle._attached:
        handle._attached.planner.use(optimizer)
    return handle


def _compress_in_swarm(
    target: object, optimizer: object, settings: _attach.Settings, swarm: Swarm
) -> SwarmCompression:
    if settings.local_steps == 1:
        raise ValueError(
            "in a swarm, compress takes local steps: to average gradients, use "
            "CollaborativeOptimizer"
        )
    if settings.weight_codec is not None or settings.local_codec != as_policy("none"):
        raise ValueError(
            "in a swarm, the traffic inside a host is left to PyTorch: drop local_codec= and "
            "weight_codec="
        )
    handle = SwarmCompression(settings, swarm)
    if _frameworks.is_trainer(target):
        _frameworks.attach_in_swarm(target, handle)
    elif not isinstance(target, torch.nn.Module):
        raise TypeError(f"compress takes a trainer or a module, not {type(target).__name__}")
    elif optimizer is None:
        raise ValueError("in a swarm, compress needs the model's optimizer: pass optimizer=")
    else:
        handle._use(target, optimizer)
    return handle


def _as_interval(local_steps: int | str | None) -> int | None:
    """The number of local steps, or None to leave it to the planner."""
    if local_steps is None or local_steps == "auto":
        return None
    if isinstance(local_steps, str) or operator.index(local_steps) < 1:
        raise ValueError(f'local_steps is "auto" or a number from 1 up, not {local_steps!r}')
    return operator.index(local_steps)
