"""An embedding whose table lives on a store's servers."""

from typing import Any

import torch
from torch import nn

from thinwire._base.arguments import as_codec
from thinwire._codec.policies import Policy, as_policy
from thinwire._collective.group import Work
from thinwire._store.arguments import StoreKey
from thinwire._store.store import ParameterStore
from thinwire.torch._store.transfers import read_value, write_value


class StoreEmbedding(nn.Module):
    """Like ``nn.Embedding``, but the table is in a store, and a pass pulls only its batch's rows.

    Creating the module is a collective. A ``StoreTrainer`` pushes its gradient. Without a trainer,
    call ``push``.

    Args:
        store: The store that holds the table.
        key: The table's key. If the store has the key already, its values are used as they are.
        num_embeddings: The number of rows.
        embedding_dim: The length of a row.
        weight: The initial table. Only rank 0's is used. By default the servers draw normally
            distributed values.
        std: The standard deviation of the values that the servers draw.
        dtype: The dtype of a table that the servers draw.
        padding_idx: A row that reads as zeros, and gets no gradient.
        codec: The codec or policy for the rows' gradients, by default the store's.
        pull_codec: The codec or policy for the pulled rows. It must have no error feedback.
        persistent: Whether the module's ``state_dict`` fetches the whole table, and the optimizer's
            ``state_dict`` the table's state. Turn it off for a table that no worker can hold, and
            use the store's checkpoints.

    Attributes:
        weight: A one-element placeholder that stands for the table in an optimizer. Its gradient is
            the norm of the table's gradient.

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
        codec: "Policy | None" = None,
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
        self.codec = None if codec is None else as_policy(codec)
        self.pull_codec = as_policy(pull_codec)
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
        """A one-element placeholder for the table, in an optimizer's groups and on a device. Its
        gradient is the norm of the table's gradient, so that clipping, unscaling and ``zero_grad``
        reach the rows."""
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._recorded_norm = 0.0

    def extra_repr(self) -> str:
        """Describe the module for ``repr``.

        Returns:
            The table's shape and key.
        """
        return f"{self.num_embeddings}, {self.embedding_dim}, key={self.key!r}"

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Pull the distinct rows that ``ids`` names, and look the ids up in them.

        Args:
            ids: The row ids, in any shape.

        Returns:
            The embeddings, of shape ``(*ids.shape, embedding_dim)``.

        Raises:
            ValueError: An id is out of range.
            PeerLostError: A server is lost.
        """
        ids = ids.to(self.weight.device)
        rows, values = self.store.pull_rows(self.key, ids, self.pull_codec, dtype=self.weight.dtype)
        if self.padding_idx is not None:
            values[rows == self.padding_idx] = 0
        pulled = _PulledRows.apply(self.weight, values, rows, self)
        return nn.functional.embedding(torch.searchsorted(rows, ids.long().contiguous()), pulled)

    def push(self, *, priority: int = 0) -> Work:
        """Push the gradient that backward has accumulated since the last push, even if it is empty.

        Args:
            priority: As in ``ParameterStore.push``.

        Returns:
            The push's ``Work``, which raises ``ValueError`` if the key has no optimizer.

        Raises:
            Error: An earlier push of the key has failed.
        """
        accumulated, self._gradients = self._rescaled_gradients(), []
        if self.weight.grad is None:
            return self.store._calls.work_for_pushes(
                [self.store._push_nothing(self.key, True, priority)]
            )
        no_rows = self.weight.new_empty(0, self.embedding_dim)
        rows = torch.cat([torch.empty(0, dtype=torch.long), *(ids.cpu() for ids, _ in accumulated)])
        values = torch.cat([no_rows, *(gradient for _, gradient in accumulated)])
        push = self.store._push_rows(
            self.key, rows, values, self.codec, priority, step=None, needs_optimizer=True
        )
        return self.store._calls.work_for_pushes([push])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self.persistent:
            return
        table = read_value(self.store, self.key)
        if self.padding_idx is not None:
            table[self.padding_idx] = 0
        destination[prefix + "weight"] = table

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """Writes the table to the store. A one-element ``weight`` means that the state has none."""
        table, shape = state_dict.get(name := prefix + "weight"), self.store.info(self.key).shape
        if isinstance(table, torch.Tensor) and table.shape != self.weight.shape:
            if table.shape == shape:
                write_value(self.store, self.key, table)
            else:
                errors = arguments[-1]
                errors.append(f"size mismatch for {name}: it is {tuple(table.shape)}, not {shape}")
            state_dict = state_dict | {name: self.weight}
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _clear_gradients(self) -> None:
        self._gradients = []

    def _rescaled_gradients(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns the rows' gradients, scaled by any factor applied to ``weight.grad``."""
        norm = 0 if self.weight.grad is None else self.weight.grad.item()
        if norm == self._recorded_norm and self.weight.grad is not None:
            return self._gradients
        scale = norm / self._recorded_norm if self._recorded_norm else norm
        return [(rows, values * scale) for rows, values in self._gradients if norm != 0]

    def _accumulate(self, rows: torch.Tensor, values: torch.Tensor) -> None:
        """Adds one backward pass's row gradients, and sets ``weight.grad`` to the total norm."""
        if self.padding_idx is not None:
            rows, values = rows[rows != self.padding_idx], values[rows != self.padding_idx]
        self._gradients = [*self._rescaled_gradients(), (rows, values)]
        norms = [torch.linalg.vector_norm(part.float()) for _, part in self._gradients]
        self.weight.grad = torch.linalg.vector_norm(torch.stack(norms)).reshape(1).to(self.weight)
        self._recorded_norm = self.weight.grad.item()


class _PulledRows(torch.autograd.Function):
    """Passes pulled rows through unchanged, and hands their gradient to the embedding."""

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
        context.owner._accumulate(context.rows, gradients[0].detach())
        return None, None, None, None
