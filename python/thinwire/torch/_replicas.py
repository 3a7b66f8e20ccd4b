"""Keeps the ranks' models equal where averaging gradients does not.

This module handles three cases: the start of training, weights that only some ranks have loaded,
and buffers.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.optim import Optimizer

from thinwire._collective.group import Group, Work
from thinwire.torch import _compat, _state_tree
from thinwire.torch._broadcast import broadcast_optimizer_state
from thinwire.torch._buffers import Buffers
from thinwire.torch._loads import LoadDetector, ignore_writes
from thinwire.torch._model_search import held_by_other_optimizers
from thinwire.torch._tensors import bytes_of, digest_of, in_buckets, is_dense

_BUCKET_BYTES = 1 << 22


class Replicas:
    """Synchronizes an optimizer's parameters and state, and its models' other tensors.

    Parameters that another optimizer trains are left alone. Every method that communicates is a
    collective of ``group``. With ``sync_buffers``, ``end_step`` gives all ranks rank 0's buffers.
    """

    def __init__(
        self,
        models: Iterable[nn.Module],
        optimizer: Optimizer,
        group: Group,
        *,
        sync_buffers: bool,
    ) -> None:
        self._optimizer, self._group, self._sync_buffers = optimizer, group, sync_buffers
        all_models = nn.ModuleList(models)
        own = dict.fromkeys(p for options in optimizer.param_groups for p in options["params"])
        unsharded = [p for p in all_models.parameters() if not hasattr(p, "to_local")]
        parameters = dict.fromkeys(p for p in unsharded if p in own or not p.requires_grad) | own
        self._parameters, self._own = list(parameters), set(own)
        # Trainable parameters that are not in this optimizer, and may be in another.
        self._other_parameters = [p for p in unsharded if p not in parameters]
        self._buffers = Buffers(all_models)
        self._load_detector = LoadDetector(parameters.keys)
        # The parameters' version counters after the last known write. None if a write by the user
        # has yet to reach the other ranks.
        self._versions: list[int] | None = None
        self._loaded = self._step_is_counted = self._was_written = False
        self._forget_writes()

    def mark(self) -> None:
        """Records the current state as shared. Call this when no rank has an unshared load."""
        self._load_detector.mark()
        self._forget_writes()

    @contextlib.contextmanager
    def stepping(self) -> Iterator[bool]:
        """Surrounds the optimizer's step, whose writes then do not count as ``is_written``.

        It yields ``is_loaded``.
        """
        written = self.is_written
        if not self._step_is_counted:
            self._load_detector.count_step()
        self._step_is_counted = False
        try:
            yield self._loaded
        finally:
            self._versions = None if written else list(map(tensor_version, self._parameters))
            self._load_detector.mark()

    @property
    def is_loaded(self) -> bool:
        """Whether the parameters' values show that weights have been loaded since ``mark``."""
        self._loaded = self._loaded or self._load_detector.detect()
        return self._loaded

    @property
    def is_written(self) -> bool:
        """Whether a parameter has been loaded, or edited in place however slightly."""
        return self.is_loaded or self._versions != list(map(tensor_version, self._parameters))

    def gather_flags(self, *flags: bool) -> NDArray[np.bool_]:
        """All-gathers ``flags``. The result has a row for each flag and a column for each rank."""
        return np.array(self._group.all_gather(np.array(flags, np.uint8), key="flags").T, bool)

    def broadcast(self, src: int, also: Iterable[torch.Tensor] = ()) -> bool:
        """Gives all ranks the parameters and buffers of ``src``, sending only those that differ.

        ``also`` adds parameters to include even if another optimizer trains them. Returns whether
        any parameter of this rank has changed.
        """
        if self._group.size == 1:
            return False
        always = dict.fromkeys([*self._parameters, *also])
        others = dict.fromkeys(p for p in self._other_parameters if p not in always)
        held = others and others.keys() & held_by_other_optimizers(self._own)
        parameters, buffers = list(filter(is_dense, always | others)), self._buffers.tensors()
        # A digest of 0 on any rank leaves the tensor out on all ranks.
        own_digests = [0 if x in held else digest_of([x]) for x in parameters + buffers]
        digests = self._group.all_gather(np.array(own_digests, np.int64))
        differs = (digests != digests[src]) & digests.all(axis=0)
        own, wanted = differs[self._group.rank], differs.any(axis=0)
        broadcast_packed(list(itertools.compress(parameters, wanted)), self._group, src)
        ignore_writes(itertools.compress(parameters, own))
        # Buffers are sent with their shapes, which a load may have changed on one rank.
        positions = np.flatnonzero(wanted[len(parameters) :]).tolist()
        if sent := {i: buffers[i].resolve_conj() for i in positions}:
            received = _state_tree.broadcast({"buffers": sent}, src, self._group)["buffers"]
            self._buffers.overwrite({i: x for i, x in received.items() if own[len(parameters) + i]})
        self._buffers.mark(range(len(buffers)) if self._sync_buffers else ())
        return bool(own[: len(parameters)].any())

    def synchronize(self) -> bool:
        """Gives all ranks the weights and optimizer state of the first rank that has loaded any.

        If no rank has loaded weights, all get rank 0's. Returns whether this rank's parameters have
        changed.
        """
        stepped = any(map(has_stepped, self._optimizer.state.values()))
        written, reloaded, has_state = self.gather_flags(
            self.is_written, self._optimizer_reloaded, stepped
        )
        changed = self.broadcast(int(written.argmax()))
        self._share_optimizer_state(reloaded if _only_some(reloaded) else has_state)
        self.mark()
        return changed

    def begin_step(self, flags: Sequence[bool] = ()) -> Work:
        """Starts a step's one small all-reduce, which shows whether the replicas have diverged.

        The caller's ``flags`` are reduced along with it. Pass the result to ``end_step``.
        """
        written = self._was_written = self.is_written
        changed = self._buffers.changed() if self._sync_buffers else []
        loads = [written, not written, self._optimizer_reloaded, not self._optimizer_reloaded]
        own = np.array([*loads, *changed, *flags], np.uint8)
        work: Work = self._group.all_reduce(own, "max", async_op=True)
        return work

    def end_step(self, work: Work) -> list[bool]:
        """Broadcasts what only some ranks have loaded, and rank 0's buffers, as DDP does.

        Returns, for each flag given to ``begin_step``, whether any rank has set that flag.
        """
        wrote, did_not_write, reloaded, did_not_reload, *flags = map(bool, work.wait())
        buffers = self._buffers.tensors() if self._sync_buffers else []
        if wrote and did_not_write:
            self.broadcast(int(self.gather_flags(self._was_written).argmax()))
        else:
            changed = {i: x for i, x in enumerate(buffers) if flags[i]}
            broadcast_packed(list(changed.values()), self._group, 0)
            self._buffers.mark(changed)
        if reloaded and did_not_reload:
            self._share_optimizer_state(self.gather_flags(self._optimizer_reloaded)[0])
        self._load_detector.count_step()
        self._step_is_counted = True
        self.mark()
        return flags[len(buffers) :]

    def _forget_writes(self) -> None:
        self._versions = list(map(tensor_version, self._parameters))
        self._param_groups, self._loaded = self._optimizer.param_groups, False

    @property
    def _optimizer_reloaded(self) -> bool:
        """Whether the optimizer's ``load_state_dict``, which replaces its groups, has run."""
        return self._optimizer.param_groups is not self._param_groups

    def _share_optimizer_state(self, has_state: NDArray[np.bool_]) -> None:
        """If only some ranks have the state, broadcasts it from the first of them."""
        if _only_some(has_state):
            broadcast_optimizer_state(self._optimizer, self._group, int(has_state.argmax()))


def broadcast_packed(tensors: Sequence[torch.Tensor], group: Group, src: int) -> None:
    """A collective that overwrites the tensors with those of ``src``, many in one operation."""
    for bucket in in_buckets(tensors, lambda x: x.nbytes, _BUCKET_BYTES):
        unpack(group.broadcast(pack(bucket), src, key="replicas"), bucket)


def has_stepped(state: Mapping[str, Any]) -> bool:
    """Whether an optimizer's state for one parameter holds more than its initial values."""
    return bool(state) and float(state.get("step", 1)) > 0


def tensor_version(tensor: torch.Tensor) -> int:
    """The tensor's count of in-place writes. An inference tensor has no such counter."""
    return 0 if tensor.is_inference() else _compat.version_counter(tensor)


def pack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Concatenates the bytes of tensors of any dtypes, on the first tensor's device."""
    return torch.cat([bytes_of(x).to(tensors[0].device) for x in tensors])


def unpack(packed: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    """The inverse of ``pack``. It writes through ``data``, so version counters do not change."""
    for x, part in zip(tensors, packed.split([x.nbytes for x in tensors]), strict=True):
        part = part.to(x.device)
        # Host memory may be read-only, so an unchanged tensor is not written there.
        if not x.is_cpu or not torch.equal(part, bytes_of(x)):
            x.data.copy_(part.clone().view(x.dtype).view(x.shape))


def _only_some(flags: NDArray[np.bool_]) -> bool:
    return bool(flags.any() and not flags.all())
