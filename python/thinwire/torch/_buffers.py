"""A model's persistent buffers, such as BatchNorm's statistics."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from thinwire.torch import _compat
from thinwire.torch._tensors import bytes_of, is_dense, local_view, to_list

_MAX_COPIED_BYTES = 1 << 20
_SUMMED_COLUMNS = 1024


class Snapshots:
    """Finds which tensors of a list have changed.

    Values are compared because BatchNorm's kernels do not update a tensor's version counter.
    """

    def __init__(self) -> None:
        self._marked: dict[int, torch.Tensor] = {}

    def mark(self, tensors: Sequence[torch.Tensor], positions: Iterable[int]) -> None:
        """Records the values of the tensors at ``positions``, for ``changed`` to compare with."""
        self._marked |= {i: _fingerprint(tensors[i]).clone() for i in positions}

    def changed(self, tensors: Sequence[torch.Tensor]) -> list[bool]:
        """For each tensor, whether it differs from its marked value or was never marked.

        The comparison synchronizes with the device once.
        """
        differs = {}
        for i in self._marked.keys() & range(len(tensors)):
            now, old = _fingerprint(tensors[i]), self._marked[i]
            if now.shape == old.shape and now.device == old.device:
                differs[i] = (now != old).any()
        flags = dict(zip(differs, to_list(list(differs.values())), strict=True))
        return [flags.get(i, True) for i in range(len(tensors))]


class Buffers:
    """The dense buffers that are in a model's ``state_dict``.

    They are looked up on each use, since a module may replace a buffer. With ``distinct``, a tensor
    that several modules share is listed once.
    """

    def __init__(self, model: nn.Module, *, distinct: bool = False) -> None:
        # For each key in the state dict: the module, and the buffer's name in that module.
        self.owners: dict[str, tuple[nn.Module, str]] = {}
        seen: set[torch.Tensor] = set()
        for path, module in model.named_modules():
            for name, x in module.named_buffers(recurse=False):
                if _compat.is_persistent(module, name) and is_dense(x) and x not in seen:
                    key = _compat.uncompiled_name(f"{path}.{name}".removeprefix("."))
                    self.owners[key] = module, name
                    seen.update([x] if distinct else [])
        self._snapshots = Snapshots()

    def tensors(self) -> list[torch.Tensor]:
        return [getattr(module, name) for module, name in self.owners.values()]

    def mark(self, positions: Iterable[int]) -> None:
        """Records the values of the buffers at ``positions``, for ``changed`` to compare with."""
        self._snapshots.mark(self.tensors(), positions)

    def changed(self) -> list[bool]:
        """For each buffer, whether it differs from its marked value or was never marked."""
        return self._snapshots.changed(self.tensors())

    def overwrite(self, values: Mapping[int, torch.Tensor]) -> None:
        """Writes ``values`` by position, through ``data`` so that autograd does not notice."""
        owners = list(self.owners.values())
        for i, value in values.items():
            own = getattr(*owners[i])
            # Some buffers, such as those of quantization observers, get their shape in training.
            if local_view(own).shape != local_view(value).shape:
                setattr(*owners[i], own := own.new_empty(value.shape))
            local_view(own.data).copy_(local_view(value))


def _fingerprint(x: torch.Tensor) -> torch.Tensor:
    """The bytes of a small tensor. For a large one, the sums of its words by row and by column.

    A quantized model may hold its weights in buffers, of which there is no room for a copy.
    """
    data = bytes_of(local_view(x.resolve_conj()))
    if len(data) <= _MAX_COPIED_BYTES or data.storage_offset() % 8:
        return data
    whole = len(data) - len(data) % (8 * _SUMMED_COLUMNS)
    words = data[:whole].view(torch.int64).view(-1, _SUMMED_COLUMNS)
    # Some changes cancel in the sums, such as that of every sign. The version counter shows most.
    version = words.new_full((1,), 0 if x.is_inference() else _compat.version_counter(x))
    return torch.cat([bytes_of(torch.cat([version, words.sum(0), words.sum(1)])), data[whole:]])
