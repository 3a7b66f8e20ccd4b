"""An embedding whose table lives on a store's servers."""

from typing import Any

import torch
from torch import nn

from thinwire._base.arguments import as_codec
from thinwire._codec.policies import Policy, checked
from thinwire._collective.group import Work
from thinwire._store.arguments import StoreKey
from thinwire._store.store import ParameterStore
from thinwire.torch._store.transfers import read_value, write_value


class StoreEmbedding(nn.Module):
    """As ``nn.Embedding``, but each pass fetches only the rows of its batch.

    Making one is a collective. A ``StoreTrainer`` pushes its gradient, or else call ``push``.

    Args:
        store: Where the table lives.
        key: The table's. If the store has it already, its values are used as they are.
        num_embeddings: The number of rows.
        embedding_dim: The length of a row.
        weight: Rank 0's initial values. By default the servers draw normal ones.
        std: The deviation of those.
        dtype: That of a table that the servers draw.
        padding_idx: A row that reads as zeros, and gets no gradient.
        codec: For the rows' gradients.
        pull_codec: For the rows. It takes no feedback.
        persistent: Whether ``state_dict`` fetches the whole table, and the optimizer's its state.
            Turn it off for a table that no worker can hold, and use the store's checkpoints.

    Raises:
        ValueError: A shape, ``padding_idx`` or ``pull_codec`` does not fit.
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
        persistent: bool = True,
    ) -> None:
        super().__init__()
        shape = (num_embeddings, embedding_dim)
        if weight is not None and weight.shape != shape:
            raise ValueError(f"weight has the shape {tuple(weight.shape)}, and not {shape}")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx {padding_idx} is not among {num_embeddings} rows")
        self.store, self.key, self.persistent = store, key, persistent
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.codec, self.pull_codec = checked(codec), checked(pull_codec)
        if not callable(pull_codec) and as_codec(pull_codec).has_feedback:
            raise ValueError("pulled rows take no feedback: choose a pull_codec such as 'int8'")
        if key not in store and weight is None:
            store.init_normal(key, shape, std=std, dtype=dtype)
        elif key not in store:
            store.init(key, weight)
        if store.info(key).shape != shape:
            raise ValueError(f"key {key!r} has the shape {store.info(key).shape}, and not {shape}")
        dtype = getattr(torch, store.info(key).dtype)
        self.weight = nn.Parameter(torch.zeros(1, dtype=dtype))
        """It stands for the table, in an optimizer's groups and on a device. Its gradient is the
        norm of the table's, so that clipping, unscaling and ``zero_grad`` reach the rows."""
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._norm = 0.0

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
        """Push what backward has gathered since the last push, even if that is nothing.

        Args:
            priority: As in ``ParameterStore.push``.

        Returns:
            The push's ``Work``, which raises a ``ValueError`` if the key has no optimizer.
        """
        gathered, self._gradients = self._as_adjusted(), []
        if self.weight.grad is None:
            return self.store._calls.outcome([self.store._push_nothing(self.key, True, priority)])
        none = self.weight.new_empty(0, self.embedding_dim)
        rows = torch.cat([torch.empty(0, dtype=torch.long), *(ids.cpu() for ids, _ in gathered)])
        values = torch.cat([none, *(gradient for _, gradient in gathered)])
        push = self.store._push_rows(
            self.key, rows, values, self.codec, priority, step=None, needs_optimizer=True
        )
        return self.store._calls.outcome([push])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self.persistent:
            return
        table = read_value(self.store, self.key)
        if self.padding_idx is not None:
            table[self.padding_idx] = 0
        destination[prefix + "weight"] = table

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """A ``weight`` of one number comes from a state without the table, which then stays."""
        table, shape = state_dict.get(name := prefix + "weight"), self.store.info(self.key).shape
        if isinstance(table, torch.Tensor) and table.shape != self.weight.shape:
            if table.shape == shape:
                write_value(self.store, self.key, table)
            else:
                errors = arguments[-1]
                errors.append(f"size mismatch for {name}: it is {tuple(table.shape)}, not {shape}")
            state_dict = state_dict | {name: self.weight}
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _drop_gradients(self) -> None:
        self._gradients = []

    def _as_adjusted(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The gathered gradients, after whatever has been done to that of ``weight``."""
        now = 0 if self.weight.grad is None else self.weight.grad.item()
        if now == self._norm and self.weight.grad is not None:
            return self._gradients
        gain = now / self._norm if self._norm else now
        return [(rows, values * gain) for rows, values in self._gradients if now != 0]

    def _gather(self, rows: torch.Tensor, values: torch.Tensor) -> None:
        if self.padding_idx is not None:
            rows, values = rows[rows != self.padding_idx], values[rows != self.padding_idx]
        self._gradients = [*self._as_adjusted(), (rows, values)]
        norms = [torch.linalg.vector_norm(part.float()) for _, part in self._gradients]
        self.weight.grad = torch.linalg.vector_norm(torch.stack(norms)).reshape(1).to(self.weight)
        self._norm = self.weight.grad.item()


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
        context.owner._gather(context.rows, gradients[0].detach())
        return None, None, None, None
