"""A model's persistent buffers, such as BatchNorm's statistics."""

from collections.abc import Iterable, Mapping

import torch
from torch import nn

from thinwire.torch import _compat
from thinwire.torch._tensors import bytes_of, is_dense, local_view, to_list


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
        self._marked: dict[int, torch.Tensor] = {}

    def tensors(self) -> list[torch.Tensor]:
        return [getattr(module, name) for module, name in self.owners.values()]

    def mark(self, positions: Iterable[int]) -> None:
        """Records the values of the buffers at ``positions``, for ``changed`` to compare with."""
        tensors = self.tensors()
        self._marked |= {i: _local_bytes(tensors[i]).clone() for i in positions}

    def changed(self) -> list[bool]:
        """For each buffer, whether it differs from its marked value or was never marked.

        Values are compared because BatchNorm's kernels do not update a tensor's version counter.
        The comparison synchronizes with the device once.
        """
        tensors, differs = self.tensors(), {}
        for i, old in self._marked.items():
            if (now := _local_bytes(tensors[i])).shape == old.shape and now.device == old.device:
                differs[i] = (now != old).any()
        flags = dict(zip(differs, to_list(list(differs.values())), strict=True))
        return [flags.get(i, True) for i in range(len(tensors))]

    def overwrite(self, values: Mapping[int, torch.Tensor]) -> None:
        """Writes ``values`` by position, through ``data`` so that autograd does not notice."""
        owners = list(self.owners.values())
        for i, value in values.items():
            own = getattr(*owners[i])
            # Some buffers, such as those of quantization observers, get their shape in training.
            if local_view(own).shape != local_view(value).shape:
                setattr(*owners[i], own := own.new_empty(value.shape))
            local_view(own.data).copy_(local_view(value))


def _local_bytes(x: torch.Tensor) -> torch.Tensor:
    return bytes_of(local_view(x.resolve_conj()))
