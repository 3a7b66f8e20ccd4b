"""What the adapters for the frameworks share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

from thinwire.torch import _attach, _compat, _model_sync, _report
from thinwire.torch._handle import Compression

_BYTES_PER_PROBED_VALUE = 4000
"""Keeps a closing probe of the link to 0.5% of the gradients' size, or 200 kB if that is more."""


def wrap_method(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes ``owner.name(...)`` call ``wrapper(original, ...)``, on this instance only."""
    setattr(owner, name, partial(wrapper, getattr(owner, name)))


def metrics(handle: Compression, key: str = "thinwire") -> dict[str, float]:
    """The figures for a framework's logger, or none if nothing is compressed."""
    figures = handle._totals.metrics() if handle._attached else {}
    return {f"{key}/{name}": value for name, value in figures.items()}


def observe_loss(
    handle: Compression, backward: Callable[..., Any], loss: Any, *arguments: Any, **options: Any
) -> Any:
    """Wraps a framework's ``backward(loss)``."""
    if isinstance(loss, torch.Tensor) and loss.numel() == 1:
        handle.observe_loss(loss)
    return backward(loss, *arguments, **options)


def sync_first(
    handle: Compression, method: Callable[..., Any], *arguments: Any, **options: Any
) -> Any:
    """Wraps a framework's method that all ranks call, and that reads the weights."""
    handle._sync_if_stepped()
    return method(*arguments, **options)


def begin_training(
    handle: Compression, model: nn.Module, scaler: GradScaler | None, ranks: int
) -> bool:
    """Compresses a framework's model, unless that has been done. Returns whether it is compressed.

    The same script may run as a single process, where frameworks leave the model unwrapped.
    """
    inner = _compat.uncompiled(model)
    assert isinstance(inner, nn.Module)
    if handle._attached and handle._attached.model() is inner:
        return True
    if isinstance(inner, DistributedDataParallel):
        # Without DDP's first broadcast, nothing has yet shown whether a rank died while loading.
        dist.all_reduce(arrived := torch.ones(1, device=inner.device), group=inner.process_group)
        arrived.item()
    if _attach.is_distributed(inner):
        handle._attach_to(inner, scaler)
        return True
    if ranks > 1:
        raise ValueError(
            f"compress needs DDP or FSDP2, and on {ranks} ranks the framework has left the "
            f"{type(inner).__name__} with neither"
        )
    _report.log.info("this job has one process, so there is nothing to compress.")
    return False


def count_skipped_broadcast(handle: Compression, model: object) -> None:
    """Counts the broadcast with which plain DDP would have started."""
    if isinstance(ddp := _compat.uncompiled(model), DistributedDataParallel):
        tensors = _model_sync.replicated_tensors(ddp.module, ddp.parameters_to_ignore).values()
        if handle.group.rank == 0:
            handle._totals.start_bytes_without_thinwire += sum(x.nbytes for x in tensors)


def end_training(handle: Compression) -> None:
    """A collective that prints the summary. Its time needs the link's rate, which auto measures."""
    handle._sync_if_stepped()
    if handle._is_local:  # A callback may have put in its own rank's average of the weights.
        handle._active.planner.broadcast_differing()
    totals = handle._totals
    if handle._attached and totals.steps and handle.group.size > 1:
        if totals.bytes_per_second is None:
            handle._attached.tuner.measure_link(totals.gradient_bytes // _BYTES_PER_PROBED_VALUE)
        totals.summarize()
