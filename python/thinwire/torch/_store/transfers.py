"""Reads and writes a key's whole value or optimizer state on a store's servers.

These functions are not collectives. If several workers make the same write, it is applied once.
"""

from collections.abc import Iterable
from typing import Any

import torch

from thinwire._base.arguments import export
from thinwire._store.arguments import StoreKey, as_key
from thinwire._store.store import ParameterStore


def read_value(store: ParameterStore, key: StoreKey) -> torch.Tensor:
    info = store.info(key)
    value = torch.empty(info.shape, dtype=getattr(torch, info.dtype), device="cpu")
    store._core.read_value(as_key(key), export(value))
    return value


def write_value(store: ParameterStore, key: StoreKey, x: torch.Tensor) -> None:
    store._core.write_value(as_key(key), _on_host(x))


def patch_value(store: ParameterStore, key: StoreKey, x: torch.Tensor) -> None:
    """Writes the elements that are not NaN."""
    store._core.patch_value(as_key(key), _on_host(x))


def read_optimizer_state(
    store: ParameterStore, key: StoreKey, name: str, outs: Iterable[torch.Tensor]
) -> int:
    """Fills ``outs``, which are contiguous and on the CPU, and returns the count of steps."""
    return store._core.read_optimizer_state(as_key(key), name, list(map(export, outs)))


def write_optimizer_state(
    store: ParameterStore, key: StoreKey, name: str, steps: int, arrays: Iterable[torch.Tensor]
) -> None:
    store._core.write_optimizer_state(as_key(key), name, steps, list(map(_on_host, arrays)))


def _on_host(x: torch.Tensor) -> Any:
    return export(x.detach().cpu().contiguous())
