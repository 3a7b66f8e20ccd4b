"""The learning-rate schedule of Goyal et al. (2017)."""

import bisect
from collections.abc import Sequence

import torch
from torch.optim.lr_scheduler import LRScheduler


class WarmUp(LRScheduler):
    """Step it after every batch, of which an epoch has ``batches``.

    The rate of all groups rises in ``warmup_epochs`` from ``base_lr * local_steps`` to ``ranks``
    times that, and falls to a tenth at each of the epochs in ``milestones``.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        ranks: int,
        batches: int,
        base_lr: float = 0.0125,
        local_steps: int = 1,
        warmup_epochs: int = 5,
        milestones: Sequence[int] = (30, 60, 80),
    ) -> None:
        if min(ranks, batches, local_steps) < 1 or not base_lr >= 0 or warmup_epochs < 0:
            raise ValueError(
                "ranks, batches and local_steps are from 1 up, base_lr and warmup_epochs from 0 up"
            )
        self.ranks, self.batches = ranks, batches
        self._first = base_lr * local_steps
        self.warmup_epochs, self.milestones = warmup_epochs, sorted(milestones)
        super().__init__(optimizer)

    def lr_at(self, epoch: int, batch: int = 0) -> float:
        if epoch >= self.warmup_epochs:
            return self._first * self.ranks * 0.1 ** bisect.bisect_right(self.milestones, epoch)
        progress = (epoch + (batch + 1) / self.batches) / self.warmup_epochs
        return self._first * (1 + progress * (self.ranks - 1))

    def get_lr(self) -> list[float | torch.Tensor]:
        return [self.lr_at(*divmod(self.last_epoch, self.batches))] * len(
            self.optimizer.param_groups
        )
