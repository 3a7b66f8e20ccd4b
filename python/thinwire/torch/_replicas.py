"""Keeps the ranks' models equal where gradients do not: at the start, after a load, in buffers."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.optim import Optimizer

from thinwire._collective.group import Group, Work
from thinwire.torch import _compat
from thinwire.torch._broadcast import broadcast_optimizer_state

_BUCKET_BYTES = 1 << 22


class Replicas:
    """An optimizer's parameters and state, and its models' frozen parameters and buffers.

    Parameters that another optimizer trains are left alone. All methods that communicate are
    collectives of ``group``.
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
        together = nn.ModuleList(models)
        own = {tensor for options in optimizer.param_groups for tensor in options["params"]}
        self._parameters = [p for p in together.parameters() if p in own or not p.requires_grad]
        self._buffers = Buffers(together)
        self._last_buffers: dict[int, torch.Tensor] = {}
        """By position, each buffer as it was when all ranks last had the same."""
        self.mark()

    def mark(self) -> None:
        """Call it when no rank has loaded anything that the others lack."""
        self._versions: list[int] | None = list(map(version_of, self._parameters))
        self._param_groups = self._optimizer.param_groups

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """What the optimizer writes within it does not count as ``written``."""
        written = self.written
        yield
        self._versions = None if written else list(map(version_of, self._parameters))

    @property
    def written(self) -> bool:
        """Whether a parameter has been loaded or changed in place since ``mark``."""
        return self._versions != list(map(version_of, self._parameters))

    def gather(self, *flags: bool) -> NDArray[np.bool_]:
        """A row for each flag, with a column for each rank."""
        return np.array(self._group.all_gather(np.array(flags, np.uint8), key="flags").T, bool)

    def broadcast(self, src: int, also: Iterable[torch.Tensor] = ()) -> bool:
        """Sends the tensors of ``src`` that differ. Returns whether this rank's parameters did."""
        if self._group.size == 1:
            return False
        parameters = list(filter(_is_dense, dict.fromkeys([*self._parameters, *also])))
        buffers = self._buffers.tensors()
        tensors = parameters + buffers
        digests = self._group.all_gather(np.array([digest_of([x]) for x in tensors], np.int64))
        differs = digests != digests[src]
        self._send(list(itertools.compress(tensors, differs.any(axis=0))), src)
        if self._sync_buffers:
            self._last_buffers = {i: x.detach().clone() for i, x in enumerate(buffers)}
        return bool(differs[self._group.rank, : len(parameters)].any())

    def align(self) -> bool:
        """Gives all ranks the weights and optimizer state of the first rank that has loaded any.

        The weights are otherwise rank 0's. Returns whether this rank's parameters have changed.
        """
        stepped = any(map(has_stepped, self._optimizer.state.values()))
        written, reloaded, has_state = self.gather(self.written, self._reloaded, stepped)
        changed = self.broadcast(int(written.argmax()))
        self._share_state(reloaded if _only_some(reloaded) else has_state)
        self.mark()
        return changed

    def begin_step(self, flags: Sequence[bool] = ()) -> Work:
        """Starts the one small exchange that a step needs to keep all replicas equal."""
        buffers = self._buffers.tensors() if self._sync_buffers else []
        loads = [self.written, not self.written, self._reloaded, not self._reloaded]
        own = np.array([*loads, *self._changed(buffers), *flags], np.uint8)
        work: Work = self._group.all_reduce(own, "max", async_op=True)
        return work

    def end_step(self, work: Work) -> list[bool]:
        """Spreads what only some ranks have loaded, and rank 0's buffers, as DDP does.

        Returns, for each flag given to ``begin_step``, whether any rank has set it.
        """
        wrote, did_not_write, reloaded, did_not_reload, *flags = map(bool, work.wait())
        buffers = self._buffers.tensors() if self._sync_buffers else []
        if wrote and did_not_write:
            self.broadcast(int(self.gather(self.written).argmax()))
        else:
            changed = {i: x for i, x in enumerate(buffers) if flags[i]}
            self._send(list(changed.values()), 0)
            self._last_buffers |= {i: x.detach().clone() for i, x in changed.items()}
        if reloaded and did_not_reload:
            self._share_state(self.gather(self._reloaded)[0])
        self.mark()
        return flags[len(buffers) :]

    @property
    def _reloaded(self) -> bool:
        """An optimizer's ``load_state_dict`` replaces its list of groups."""
        return self._optimizer.param_groups is not self._param_groups

    def _share_state(self, has_it: NDArray[np.bool_]) -> None:
        if _only_some(has_it):
            broadcast_optimizer_state(self._optimizer, self._group, int(has_it.argmax()))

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
            _compat.uncompiled_name(f"{path}.{name}".removeprefix(".")): (module, name)
            for path, module in model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if _compat.is_persistent(module, name) and _is_dense(buffer)
        }

    def tensors(self) -> list[torch.Tensor]:
        return [getattr(module, name) for module, name in self.owners.values()]


def has_stepped(state: Mapping[str, Any]) -> bool:
    """Whether an optimizer's state for one parameter holds more than its initial values."""
    return bool(state) and float(state.get("step", 1)) > 0


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else _compat.version_counter(tensor)


def pack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The bytes of tensors of any dtypes, on the first one's device."""
    return torch.cat([_bytes_of(x).to(tensors[0].device) for x in tensors])


def unpack(packed: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    """Writes through ``data``, which neither autograd nor ``Replicas.written`` sees."""
    for x, part in zip(tensors, packed.split(list(map(_size_of, tensors))), strict=True):
        if not torch.equal(part := part.to(x.device), _bytes_of(x)):  # It may be read-only.
            x.data.copy_(part.clone().view(x.dtype).view(x.shape))


def digest_of(tensors: Iterable[torch.Tensor]) -> int:
    digest = hashlib.sha256()
    for tensor in filter(_is_dense, tensors):
        digest.update(_bytes_of(tensor).cpu().numpy().data)
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


def _only_some(flags: NDArray[np.bool_]) -> bool:
    return bool(flags.any() and not flags.all())


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)


def _size_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _same(x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.device == y.device and torch.equal(_bytes_of(x), _bytes_of(y))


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
