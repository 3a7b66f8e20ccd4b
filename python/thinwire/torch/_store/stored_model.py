"""Keeps a worker's model and the store's copy of it in agreement across saves and loads."""

import contextlib
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import nn

from thinwire._collective.group import open_stores
from thinwire._store.arguments import StoreKey
from thinwire._store.store import ParameterStore
from thinwire.torch._buffers import Buffers
from thinwire.torch._hooks import Hook
from thinwire.torch._replicas import pack, tensor_version, unpack
from thinwire.torch._store.embedding import StoreEmbedding
from thinwire.torch._store.transfers import patch_value, write_value
from thinwire.torch._tensors import digest_of


class StoredModel:
    """The store's copy of a model: a key for each dense parameter, and one for all buffers' bytes.

    Creating the object is a collective. Keys that the store already has give the model their
    values.

    A step pulls only trained parameters, and in async mode no collective can spread a load. So a
    further key holds digests of what was last loaded. When that key changes, the other workers pull
    the frozen parameters and the buffers.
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
        self._model, self._store, self._keys = model, store, keys
        self._buffers, self._buffer_key = Buffers(model), None
        self._pulled: dict[torch.Tensor, torch.Tensor] = {}
        """Copies of the trained parameters, since a write through ``data`` changes no version."""
        resumed: list[StoreKey] = []
        if with_buffers and self._buffers.owners:
            name, (module, _) = next(iter(self._buffers.owners.items()))
            self._buffer_key = f"{prefix}{name}#buffers"
            if self._buffer_key not in store:
                store.init(self._buffer_key, pack(self._buffers.tensors()))
            elif self._buffer_key not in store._trainers.owners:
                resumed.append(self._buffer_key)
            store._trainers.claim({self._buffer_key: module})

        tables = {m.weight for m in model.modules() if isinstance(m, StoreEmbedding)}
        frozen = {n: p for n, p in model.named_parameters() if not (p.requires_grad or p in tables)}
        self._frozen = list(frozen.values())
        # `_last_load` has two digests: of the frozen parameters and buffers that the store holds,
        # and of the frozen parameters that it does not hold.
        self._load_key, self._last_load = None, torch.zeros(2, dtype=torch.int64, device="cpu")
        self._load_unannounced, self._steps = False, 0
        if store.mode == "async" and store.size > 1 and (frozen or self._buffer_key):
            self._load_key = f"{self._buffer_key or prefix + next(iter(frozen))}#load"
            if self._load_key not in store:
                store.init(self._load_key, self._last_load)
            resumed.append(self._load_key)
        self.pull([*keys.values(), *resumed])
        # The method is called through the base class, because TorchScript's modules hide it.
        for module in model.modules():
            nn.Module.register_load_state_dict_post_hook(module, Hook(self._on_load, weak=True))

    def mark_synced(self) -> None:
        """Records that the model now has the store's values."""
        self._versions = {tensor: tensor_version(tensor) for tensor in self._keys}
        self._pulled.clear()
        self._pulled |= {x: x.detach().clone() for x in self._keys if x.requires_grad}

    def changed(self) -> list[torch.Tensor]:
        """Returns the parameters that the user has written since ``mark_synced``."""
        return list(filter(self._has_changed, self._keys))

    def write_changes(self, changed: Collection[torch.Tensor]) -> None:
        """Writes the elements that the user changed. The others keep the servers' newer values."""
        for tensor in changed:
            if tensor not in self._pulled:
                self._write(tensor)
                continue
            current = tensor.detach()
            patch = current.masked_fill(current == self._pulled[tensor].to(current), torch.nan)
            patch_value(self._store, self._keys[tensor], patch)
            self._pulled[tensor] = current.clone()
        self._announce_load()

    def write_buffers(self) -> None:
        if self._buffer_key is not None:
            write_value(self._store, self._buffer_key, self._packed_buffers())

    def pull(self, keys: Collection[StoreKey]) -> None:
        """Overwrites the tensors that are stored under these keys."""
        wanted = set(keys)
        chosen = {tensor: key for tensor, key in self._keys.items() if key in wanted}
        self._store.pull(list(chosen.values()), list(chosen))
        if self._buffer_key in wanted and self._buffer_key is not None:
            packed = self._store.pull(self._buffer_key, self._packed_buffers())
            unpack(packed, self._buffers.tensors())
        if self._load_key in wanted and self._load_key is not None:
            self._store.pull(self._load_key, self._last_load)
        self.mark_synced()

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Wraps a step's pulls. In async mode it also fetches what another rank has loaded."""
        self._steps += 1
        latest = torch.empty_like(self._last_load)
        work = self._load_key and self._store.pull(self._load_key, latest, async_op=True)
        try:
            yield
        finally:
            self.mark_synced()
        if not work or torch.equal(work.wait(), self._last_load):
            return
        if latest[1] != self._digest_unstored_parameters():
            raise RuntimeError(
                "another rank has loaded frozen parameters that the store does not hold: load them "
                "on every rank, or before making the trainer, or give them to the optimizer"
            )
        frozen = [key for tensor, key in self._keys.items() if not tensor.requires_grad]
        self.pull([*frozen, self._buffer_key] if self._buffer_key else frozen)
        self._last_load = latest

    def _has_changed(self, tensor: torch.Tensor) -> bool:
        if tensor in self._pulled:
            return not torch.equal(tensor, self._pulled[tensor].to(tensor))
        return tensor_version(tensor) != self._versions[tensor]

    def _write(self, tensor: torch.Tensor) -> None:
        write_value(self._store, self._keys[tensor], tensor)
        self._versions[tensor] = tensor_version(tensor)
        self._load_unannounced |= not tensor.requires_grad
        if tensor in self._pulled:
            self._pulled[tensor] = tensor.detach().clone()

    def _on_load(self, module: nn.Module, _: object) -> None:
        """Writes loaded parameters whole, so that the servers can detect identical loads."""
        if self._store not in open_stores:
            return
        for tensor in filter(self._keys.__contains__, module.parameters(recurse=False)):
            holds_value = self._keys[tensor] not in self._store._trainers.gradient_keys
            if holds_value and tensor_version(tensor) != self._versions[tensor]:
                self._write(tensor)
        self._load_unannounced = True
        if module is self._model:  # The load of a submodule is announced in the next step.
            self._announce_load()

    def _announce_load(self) -> None:
        """Writes the buffers and the digests that make the other async workers pull a load."""
        if self._load_unannounced and self._load_key is not None:
            self.write_buffers()
            not_pulled = [tensor for tensor in self._keys if not tensor.requires_grad]
            not_pulled += self._buffers.tensors() if self._buffer_key else []
            # With the step mixed in, loading the same values again also changes the digest.
            self._last_load[0] = digest_of(not_pulled) ^ self._steps
            self._last_load[1] = self._digest_unstored_parameters()
            write_value(self._store, self._load_key, self._last_load)
        self._load_unannounced = False

    def _digest_unstored_parameters(self) -> int:
        """Returns a digest of the frozen parameters that the store does not hold."""
        stored = set(self._store._trainers.owners.values()) | set(self._keys)
        return digest_of(tensor for tensor in self._frozen if tensor not in stored)

    def _packed_buffers(self) -> torch.Tensor:
        packed = pack(self._buffers.tensors())
        if self._buffer_key and self._store.info(self._buffer_key).shape != packed.shape:
            raise ValueError(
                "the model's buffers differ in size from the store's: make the trainer once they "
                "have their final sizes, or pass sync_buffers=False"
            )
        return packed


def init_keys(
    store: ParameterStore, keys: Mapping[torch.Tensor, StoreKey], *, for_values: bool
) -> None:
    """Creates the missing keys, for values or else for sums of gradients. A collective."""
    store._trainers.claim({key: tensor for tensor, key in keys.items()})
    known, gradient_keys = set(store.keys()), store._trainers.gradient_keys
    new = {tensor: key for tensor, key in keys.items() if key not in known}
    store.init(list(new.values()), list(new))
    if not for_values:
        gradient_keys.update(keys.values())
    elif stale := {tensor: key for tensor, key in keys.items() if key in gradient_keys}:
        store.barrier()
        for tensor, key in stale.items() if store.rank == 0 else ():
            write_value(store, key, tensor)
        store.barrier()
        gradient_keys.difference_update(stale.values())
