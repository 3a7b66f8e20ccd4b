"""An embedding whose table lives on a store's servers."""

from typing import Any

import torch
from torch import nn

from thinwire._group import Work
from thinwire._store import ParameterStore
from thinwire._store_arguments import StoreKey
from thinwire.policy import Policy, checked


class StoreEmbedding(nn.Module):
    """As ``nn.Embedding``, but each pass fetches only the rows of its batch.

    Making one is a collective. The table is that of ``key`` if the store has it, and otherwise rank
    0's ``weight``, or normal values that the servers draw. A ``StoreTrainer`` pushes its gradient,
    or else call ``push``. The store's checkpoints hold the table, and ``state_dict`` does not.
    """

    def __init__(
        self,
        store: ParameterStore,
        key: StoreKey,
        num_embeddings: int,
        embedding_dim: int,
        *,
        weight: torch.Tensor | None = None,
        std: float = 1.0,
        dtype: torch.dtype = torch.float32,
        padding_idx: int | None = None,
        codec: Policy = "none",
        pull_codec: Policy = "none",
    ) -> None:
        super().__init__()
        shape = (num_embeddings, embedding_dim)
        if weight is not None and weight.shape != shape:
            raise ValueError(f"weight has the shape {tuple(weight.shape)}, and not {shape}")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx {padding_idx} is not among {num_embeddings} rows")
        self.store, self.key = store, key
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.codec, self.pull_codec = checked(codec), checked(pull_codec)
        if key not in store and weight is None:
            store.init_normal(key, shape, std=std, dtype=dtype)
        elif key not in store:
            store.init(key, weight)
        if store.info(key).shape != shape:
            raise ValueError(f"key {key!r} has the shape {store.info(key).shape}, and not {shape}")
        dtype = getattr(torch, store.info(key).dtype)
        self.weight = nn.Parameter(torch.empty(0, embedding_dim, dtype=dtype))
        """It has no rows, but gives the output's dtype and device, and a place in an optimizer."""
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, key={self.key!r}"

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        ids = ids.to(self.weight.device)
        rows, values = self.store.pull_rows(self.key, ids, self.pull_codec, dtype=self.weight.dtype)
        if self.padding_idx is not None:
            values[rows == self.padding_idx] = 0
        fetched = _Fetched.apply(self.weight, values, rows, self)
        return nn.functional.embedding(torch.searchsorted(rows, ids.long().contiguous()), fetched)

    def push(self, *, priority: int = 0) -> Work:
        """Push what backward has gathered since the last push or ``zero_grad``, even if nothing."""
        gathered, self._gradients = [] if self.weight.grad is None else self._gradients, []
        rows = torch.cat([torch.empty(0, dtype=torch.long), *(ids.cpu() for ids, _ in gathered)])
        values = torch.cat([self.weight.detach(), *(gradient for _, gradient in gathered)])
        if self.padding_idx is not None:
            rows, values = rows[kept := rows != self.padding_idx], values[kept.to(values.device)]
        return self.store.push_rows(self.key, rows, values, self.codec, priority=priority)


class _Fetched(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        weight: torch.Tensor,
        values: torch.Tensor,
        rows: torch.Tensor,
        owner: StoreEmbedding,
    ) -> torch.Tensor:
        context.rows, context.owner = rows, owner
        return values.view_as(values)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        owner: StoreEmbedding = context.owner
        if owner.weight.grad is None:  # zero_grad() has dropped the earlier ones.
            owner._gradients.clear()
            owner.weight.grad = torch.zeros_like(owner.weight)
        owner._gradients.append((context.rows, gradients[0].detach()))
        return None, None, None, None
