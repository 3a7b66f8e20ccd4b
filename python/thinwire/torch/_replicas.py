"""Keeps the ranks' models equal where gradients do not: at the start, after a load, in buffers."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.optim import Optimizer

from thinwire._group import Group, Work
from thinwire.torch.decentralized._broadcast import broadcast_optimizer_state

_BUCKET_BYTES = 1 << 22


class Agreement(NamedTuple):
    flags: list[bool]
    """For each flag given to ``begin_step``, whether any rank has set it."""
    outdated: bool
    """Whether other ranks have loaded weights that this rank did not have."""


class Replicas:
    """The ``trained`` parameters of the models, their frozen ones, and their persistent buffers.

    Parameters that another optimizer trains are left alone. All methods that communicate are
    collectives of ``group``.
    """

    def __init__(
        self,
        models: Iterable[nn.Module],
        trained: Iterable[torch.Tensor],
        group: Group,
        *,
        sync_buffers: bool,
    ) -> None:
        self._group, self._sync_buffers = group, sync_buffers
        together, own = nn.ModuleList(models), set(trained)
        self._parameters = [p for p in together.parameters() if p in own or not p.requires_grad]
        self._buffers = Buffers(together)
        self._last_buffers: dict[int, torch.Tensor] = {}
        """By position, each buffer as it was when all ranks last had the same."""
        self.mark()

    def mark(self) -> None:
        """Call it after a step, so that ``written`` counts only the user's own writes."""
        self._versions = list(map(version_of, self._parameters))

    @property
    def written(self) -> bool:
        """Whether a parameter has been loaded or changed in place since ``mark``."""
        return self._versions != list(map(version_of, self._parameters))

    def gather(self, *flags: bool) -> NDArray[np.bool_]:
        """A row for each flag, with a column for each rank."""
        return np.array(self._group.all_gather(np.array(flags, np.uint8), key="flags").T, bool)

    def broadcast(self, src: int, also: Iterable[torch.Tensor] = ()) -> None:
        """Gives all ranks the tensors of ``src``. Only those that differ are sent."""
        if self._group.size == 1:
            return
        parameters, buffers = dict.fromkeys([*self._parameters, *also]), self._buffers.tensors()
        tensors = [*filter(_is_dense, parameters), *buffers]
        digests = self._group.all_gather(np.array(list(map(_digest, tensors)), np.int64))
        differs = (digests != digests[src]).any(axis=0)
        self._send([x for x, wanted in zip(tensors, differs, strict=True) if wanted], src)
        if self._sync_buffers:
            self._last_buffers = {i: x.detach().clone() for i, x in enumerate(buffers)}

    def share_state(self, optimizer: Optimizer) -> None:
        """If only some ranks have loaded the optimizer's state, gives it to all."""
        [loaded] = self.gather(any(map(has_stepped, optimizer.state.values())))
        if loaded.any() and not loaded.all():
            broadcast_optimizer_state(optimizer, self._group, int(loaded.argmax()))

    def begin_step(self, flags: Sequence[bool] = ()) -> Work:
        """Starts the one small exchange that a step needs to keep all replicas equal."""
        buffers = self._buffers.tensors() if self._sync_buffers else []
        own = [self.written, not self.written, *self._changed(buffers), *flags]
        work: Work = self._group.all_reduce(np.array(own, np.uint8), "max", async_op=True)
        return work

    def end_step(self, work: Work) -> Agreement:
        """Spreads weights that only some ranks have loaded, and rank 0's buffers, as DDP does."""
        some_wrote, some_did_not, *flags = map(bool, work.wait())
        buffers = self._buffers.tensors() if self._sync_buffers else []
        changed, outdated = {i: x for i, x in enumerate(buffers) if flags[i]}, False
        if some_wrote and some_did_not:
            [written] = self.gather(self.written)
            self.broadcast(int(written.argmax()))
            outdated = not written[self._group.rank]
        else:
            self._send(list(changed.values()), 0)
            self._last_buffers |= {i: x.detach().clone() for i, x in changed.items()}
        self.mark()
        return Agreement(flags[len(buffers) :], outdated)

    def _changed(self, buffers: list[torch.Tensor]) -> list[bool]:
        """By value, as BatchNorm's kernels do not count their writes in a tensor's version."""
        last = self._last_buffers
        return [i not in last or not _same(x, last[i]) for i, x in enumerate(buffers)]

    def _send(self, tensors: list[torch.Tensor], src: int) -> None:
        for bucket in _buckets(tensors):
            unpack(self._group.broadcast(pack(bucket), src, key="replicas"), bucket)


class Buffers:
    """A model's persistent buffers. They are looked up anew, as a module may replace one."""

    def __init__(self, model: nn.Module) -> None:
        self.owners = {
            f"{path}.{name}".removeprefix(".").replace("_orig_mod.", ""): (module, name)
            for path, module in model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set and _is_dense(buffer)
        }

    def tensors(self) -> list[torch.Tensor]:
        return [getattr(module, name) for module, name in self.owners.values()]


def has_stepped(state: Mapping[str, Any]) -> bool:
    """Whether an optimizer's state for one parameter holds more than its initial values."""
    return bool(state) and float(state.get("step", 1)) > 0


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def pack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The bytes of tensors of any dtypes, on the first one's device."""
    return torch.cat([_bytes_of(x).to(tensors[0].device) for x in tensors])


def unpack(packed: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    """Writes through ``data``, which neither autograd nor ``Replicas.written`` sees."""
    for x, part in zip(tensors, packed.split(list(map(_size_of, tensors))), strict=True):
        if not torch.equal(part := part.to(x.device), _bytes_of(x)):  # It may be read-only.
            x.data.copy_(part.clone().view(x.dtype).view(x.shape))


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)


def _size_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _same(x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.device == y.device and torch.equal(_bytes_of(x), _bytes_of(y))


def _digest(tensor: torch.Tensor) -> int:
    digest = hashlib.sha256(_bytes_of(tensor).cpu().numpy().data).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def _buckets(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for tensor in tensors:
        bucket.append(tensor)
        if (size := size + _size_of(tensor)) >= _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
