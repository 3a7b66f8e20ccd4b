"""Makes the ranks' optimizers equal again after local steps.

Replicas that average their gradients stay equal only if they all take the same step from the mean.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from thinwire._collective.group import Group
from thinwire.torch import _model_sync, _state_tree
from thinwire.torch._reducer import Parameter
from thinwire.torch._swarm import versioning
from thinwire.torch._tensors import is_finite, local_view


def _numbers_in(entries: dict[str, Any]) -> dict[str, float]:
    return {key: x for key, x in entries.items() if isinstance(x, int | float)}


@dataclass
class OptimizerState:
    """All that decides a step besides its gradients. Every public method is a collective."""

    optimizer: Optimizer
    parameters: Sequence[Parameter]
    scalers: Sequence[GradScaler]
    scheduler: Any
    """The scheduler, if it is known."""
    group: Group

    def differs(self) -> bool:
        return self._differs(versioning.digest(self._numbers(), self._tensors().values()))

    def can_be_shared(self) -> bool:
        """False if a rank lacks some state, or a scheduler that is not known has fallen behind."""
        rates = [str(group.get("lr")) for group in self.optimizer.param_groups]
        layout = [list(self._tensors()), rates if self.scheduler is None else None]
        return not self._differs(versioning.digest(layout))

    def has_overflowed(self) -> bool:
        """Whether some rank's scaler is about to lower its scale."""
        gradients = (p.tensor.grad for p in self.parameters if self.scalers)
        dense = (local_view(x) for x in gradients if x is not None and not x.is_sparse)
        return bool(self.group.all_reduce(np.array(not all(map(is_finite, dense))), "max"))

    def share(self) -> None:
        """Gives all ranks the state of rank 0."""
        _model_sync.broadcast_differing(self._tensors(), self.group, what="optimizer state")
        numbers = _state_tree.broadcast(self._numbers(), 0, self.group)
        for entries, shared in zip(self._dictionaries(), numbers["optimizer"], strict=True):
            entries.update(shared)
        for scaler, state in zip(self.scalers, numbers["scalers"], strict=False):
            if state:
                scaler.load_state_dict(state)
        if numbers["epoch"] is not None:
            self.scheduler.last_epoch = numbers["epoch"]

    def _differs(self, digest: int) -> bool:
        return len(set(self.group.all_gather(np.array(digest), key="#digests").tolist())) > 1

    def _dictionaries(self) -> list[dict[str, Any]]:
        states = (self.optimizer.state.get(p.tensor, {}) for p in self.parameters)
        return [*self.optimizer.param_groups, *states]

    def _numbers(self) -> dict[str, Any]:
        return {
            "optimizer": list(map(_numbers_in, self._dictionaries())),
            "scalers": [scaler.state_dict() for scaler in self.scalers],
            "epoch": getattr(self.scheduler, "last_epoch", None),
        }

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {
            f"{position}.{key}": local_view(x)
            for position, entries in enumerate(self._dictionaries())
            for key, x in entries.items()
            if isinstance(x, torch.Tensor)
        }
