"""Keeps a worker's model and the store's copy of it in agreement across saves and loads."""

from collections.abc import Collection, Mapping

import torch
from torch import nn

from thinwire._store import ParameterStore
from thinwire._store_arguments import StoreKey
from thinwire.torch._replicas import Buffers, pack, unpack, version_of


class StoredModel:
    """The dense parameters that the servers update, and one more key for the bytes of all buffers.

    Making one is a collective. Keys that the store already has give the model their values.
    """

    def __init__(
        self,
        model: nn.Module,
        store: ParameterStore,
        keys: Mapping[torch.Tensor, StoreKey],
        prefix: str,
        *,
        with_buffers: bool,
    ) -> None:
        self._store, self._keys = store, keys
        self._buffers, self._buffer_key = Buffers(model), None
        resumed: list[StoreKey] = []
        if with_buffers and self._buffers.owners:
            name, (module, _) = next(iter(self._buffers.owners.items()))
            self._buffer_key = f"{prefix}{name}#buffers"
            if self._buffer_key not in store:
                store.init(self._buffer_key, pack(self._buffers.tensors()))
            elif self._buffer_key not in store._owners:
                resumed.append(self._buffer_key)
            _claim(store, {self._buffer_key: module})
        self.pull([*keys.values(), *resumed])

    def mark(self) -> None:
        """Call it when the model has the store's values."""
        self._versions = {tensor: version_of(tensor) for tensor in self._keys}

    def write_changes(self) -> None:
        """Sends the parameters that the user has written since ``mark``."""
        for tensor, key in self._keys.items():
            if version_of(tensor) != self._versions[tensor]:
                self._store._write_value(key, tensor.detach().cpu().contiguous())
                self._versions[tensor] = version_of(tensor)

    def write_buffers(self) -> None:
        if self._buffer_key is not None:
            self._store._write_value(self._buffer_key, pack(self._buffers.tensors()).cpu())

    def pull(self, keys: Collection[StoreKey]) -> None:
        """Overwrites the tensors that are stored under these keys."""
        wanted = set(keys)
        chosen = {tensor: key for tensor, key in self._keys.items() if key in wanted}
        self._store.pull(list(chosen.values()), list(chosen))
        if self._buffer_key in wanted and self._buffer_key is not None:
            buffers = self._buffers.tensors()
            unpack(self._store.pull(self._buffer_key, pack(buffers)), buffers)
        self.mark()


def init_keys(
    store: ParameterStore, keys: Mapping[torch.Tensor, StoreKey], *, for_values: bool
) -> None:
    """A collective that makes the missing keys, for values or only for sums of gradients."""
    _claim(store, {key: tensor for tensor, key in keys.items()})
    known = set(store.keys())
    new = {tensor: key for tensor, key in keys.items() if key not in known}
    store.init(list(new.values()), list(new))
    if not for_values:
        store._holding_gradients.update(keys.values())
    elif stale := {tensor: key for tensor, key in keys.items() if key in store._holding_gradients}:
        store.barrier()
        for tensor, key in stale.items() if store.rank == 0 else ():
            store._write_value(key, tensor.detach().cpu().contiguous())
        store.barrier()
        store._holding_gradients.difference_update(stale.values())


def _claim(store: ParameterStore, owners: Mapping[StoreKey, object]) -> None:
    """Refuses keys that another model is using, whose values would replace this one's."""
    for key, owner in owners.items():
        if store._owners.get(key, owner) is not owner:
            raise ValueError(
                f"another model has the store's key {key!r}: give each trainer its own prefix="
            )
    store._owners.update(owners)
