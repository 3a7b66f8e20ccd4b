"""The parameters that a trainer updates, their keys, and where their update runs."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import optim

from thinwire._store.arguments import StoreKey
from thinwire._store.store import ParameterStore
from thinwire.torch._store.embedding import StoreEmbedding
from thinwire.torch._store.server_optimizer import SERVER_OPTIMIZERS

_MAX_SINGLE_PROCESS_NUMEL = 1 << 24
"""A single process updates a larger parameter locally, which saves two copies of the parameter."""


@dataclass(eq=False)
class TrainedParameter:
    """A parameter of the optimizer, with its key. ``table`` is set for a ``StoreEmbedding``."""

    key: StoreKey
    tensor: torch.Tensor
    table: StoreEmbedding | None


def trained_parameters(
    optimizer: optim.Optimizer, model: torch.nn.Module, store: ParameterStore, prefix: str
) -> dict[torch.Tensor, TrainedParameter]:
    """Returns the optimizer's parameters in the model's order, each with its key."""
    tables = {m.weight: m for m in model.modules() if isinstance(m, StoreEmbedding)}
    optimized = {tensor for group in optimizer.param_groups for tensor in group["params"]}
    trained: dict[torch.Tensor, TrainedParameter] = {
        tensor: TrainedParameter(
            table.key if (table := tables.get(tensor)) else prefix + name, tensor, table
        )
        for name, tensor in model.named_parameters()
        if tensor in optimized
    }
    if len(trained) != len(optimized):
        raise ValueError("the optimizer has a parameter that does not belong to the model")
    if any(table.store is not store for table in tables.values()):
        raise ValueError("an embedding of the model lives in another store")
    if any(weight.requires_grad and weight not in optimized for weight in tables):
        raise ValueError("an embedding of the model is not in the optimizer: add it, or freeze it")
    return trained


def updates_on_store(
    model: torch.nn.Module,
    optimizer: optim.Optimizer,
    store: ParameterStore,
    trained: Mapping[torch.Tensor, TrainedParameter],
    requested: bool | None,
) -> bool:
    """Decides whether the servers run the optimizer. docs/store.md lists the cases."""
    single_process = store.size == 1 and store.servers == (0,)
    sparse = any(
        getattr(m, "sparse", False) is True and m.weight in trained for m in model.modules()
    )
    reasons = {
        "an embedding's table lives there": any(t.table for t in trained.values()),
        "the store is in async mode": store.mode == "async",
        "a gradient is sparse": sparse and not single_process,
    }
    required_reason = next((reason for reason, holds in reasons.items() if holds), None)
    if required_reason and requested is False:
        raise ValueError(f"the update must run on the store, as {required_reason}")
    if type(optimizer) not in SERVER_OPTIMIZERS:
        if required_reason or requested:
            raise ValueError(
                f"servers cannot run {type(optimizer).__name__}"
                f"{f', and must, as {required_reason}' if required_reason else ''}: "
                "take SGD, Adam, AdamW or Adagrad"
            )
        return False
    large = any(tensor.numel() > _MAX_SINGLE_PROCESS_NUMEL for tensor in trained)
    return (
        bool(required_reason or not (single_process and (sparse or large)))
        if requested is None
        else bool(requested)
    )
