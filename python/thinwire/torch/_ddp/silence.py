"""Stops a DDP model from communicating, while its ranks take local steps.

``no_sync`` would not do: trainers enter and leave it themselves, and a static graph ignores it.
"""

import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from thinwire import _core
from thinwire.torch import _compat
from thinwire.torch._hooks import Hook

_silent: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


def is_silent(ddp: DistributedDataParallel) -> bool:
    return ddp in _silent


def set_silent(ddp: DistributedDataParallel, silent: bool) -> None:
    """Takes effect when the next forward pass ends, or the one that is running."""
    if not silent:
        _silent.discard(ddp)
        return
    _silent.add(ddp)
    ddp.require_forward_param_sync = False
    _compat.wrap_post_forward(ddp, unless_silent)


def unless_silent(ddp: DistributedDataParallel, output: Any, prepare: Callable[[], Any]) -> Any:
    """Lets DDP ``prepare`` its reducer for the backward pass, unless it is silent."""
    if not is_silent(ddp):
        return prepare()
    if _compat.is_in_join(ddp):
        raise RuntimeError(
            "local steps cannot run inside DDP's join(), and have no need of it: remove it, and "
            "end each rank's loop with sync(), or with DiLoCo's outer_step()"
        )
    return output


class WrapperSilencer:
    """Silences the DDP wrappers that span an optimizer's peers, even those that are made later.

    A wrapper among the devices of one site is left to average their gradients.
    """

    def __init__(self) -> None:
        self._silenced: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._hooks: list[RemovableHandle] = []
        self._ranks: int | None = None

    def watch(self, models: Iterable[nn.Module], ranks: int | None) -> None:
        """``ranks`` is the number of peers in a fixed group, and None in a swarm."""
        self._ranks = ranks
        for model in models:
            wrappers = [it for it in model.modules() if isinstance(it, DistributedDataParallel)]
            for ddp in wrappers:
                self._consider(ddp)
            if not wrappers:  # A trainer wraps the model when training begins.
                self._hooks.append(model.register_forward_pre_hook(Hook(self._search, weak=True)))

    def _search(self, model: nn.Module, _: object) -> None:
        for ddp in _compat.running_wrappers(model) if self._hooks else ():
            self._consider(ddp)
            self.end_search()

    def end_search(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _consider(self, ddp: DistributedDataParallel) -> None:
        size = ddp.process_group.size()
        if self._ranks is None:
            host = zlib.crc32(_core.host_id().encode())
            extremes = torch.tensor([host, -host], device=ddp.device)
            dist.all_reduce(extremes, dist.ReduceOp.MAX, ddp.process_group)
            spans_peers = bool(extremes.sum())
        else:
            spans_peers = 1 < self._ranks <= size
        if spans_peers:
            set_silent(ddp, True)
            self._silenced.add(ddp)

    def close(self) -> None:
        self.end_search()
        for ddp in self._silenced:
            set_silent(ddp, False)
