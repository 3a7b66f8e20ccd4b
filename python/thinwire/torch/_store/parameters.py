"""The parameters that a trainer updates, their keys, and where their update runs."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import optim

from thinwire._store.arguments import StoreKey
from thinwire._store.store import ParameterStore
from thinwire.torch._store.embedding import StoreEmbedding
from thinwire.torch._store.server_optimizer import HOSTED

_LARGEST_BESIDE_ITSELF = 1 << 24
"""A lone process keeps a larger parameter's update to itself, which saves two copies of it."""


@dataclass(eq=False)
class Trained:
    key: StoreKey
    tensor: torch.Tensor
    table: StoreEmbedding | None


def trained_by(
    optimizer: optim.Optimizer, model: torch.nn.Module, store: ParameterStore, prefix: str
) -> dict[torch.Tensor, Trained]:
    tables = {m.weight: m for m in model.modules() if isinstance(m, StoreEmbedding)}
    wanted = {tensor for group in optimizer.param_groups for tensor in group["params"]}
    trained: dict[torch.Tensor, Trained] = {
        tensor: Trained(
            table.key if (table := tables.get(tensor)) else prefix + name, tensor, table
        )
        for name, tensor in model.named_parameters()
        if tensor in wanted
    }
    if len(trained) != len(wanted):
        raise ValueError("the optimizer has a parameter that does not belong to the model")
    if any(table.store is not store for table in tables.values()):
        raise ValueError("an embedding of the model lives in another store")
    if any(weight.requires_grad and weight not in wanted for weight in tables):
        raise ValueError("an embedding of the model is not in the optimizer: add it, or freeze it")
    return trained


def updates_on_store(
    model: torch.nn.Module,
    optimizer: optim.Optimizer,
    store: ParameterStore,
    trained: Mapping[torch.Tensor, Trained],
    wish: bool | None,
) -> bool:
    """Whether the servers run the optimizer. docs/store-training.md has the table of cases."""
    alone = store.size == 1 and store.servers == (0,)
    sparse = any(
        getattr(m, "sparse", False) is True and m.weight in trained for m in model.modules()
    )
    needs = {
        "an embedding's table lives there": any(t.table for t in trained.values()),
        "the store is in async mode": store.mode == "async",
        "a gradient is sparse": sparse and not alone,
    }
    need = next((reason for reason, holds in needs.items() if holds), None)
    if need and wish is False:
        raise ValueError(f"the update must run on the store, as {need}")
    if type(optimizer) not in HOSTED:
        if need or wish:
            raise ValueError(
                f"servers cannot run {type(optimizer).__name__}"
                f"{f', and must, as {need}' if need else ''}: take SGD, Adam, AdamW or Adagrad"
            )
        return False
    large = any(tensor.numel() > _LARGEST_BESIDE_ITSELF for tensor in trained)
    return bool(need or not (alone and (sparse or large))) if wish is None else bool(wish)
