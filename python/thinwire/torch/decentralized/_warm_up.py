"""The learning-rate schedule of Goyal et al. (2017)."""

import bisect
from collections.abc import Sequence

import torch
from torch.optim.lr_scheduler import LRScheduler


class WarmUp(LRScheduler):
    """The linear warm-up and step decay of Goyal et al. (2017). Step it after every batch.

    During ``warmup_epochs``, the learning rate of all groups rises from ``base_lr * local_steps``
    to ``ranks`` times that. It then falls to a tenth at each milestone.

    Args:
        optimizer: The optimizer whose learning rate is set.
        ranks: The number of ranks that train together.
        batches: The number of batches in an epoch, on one rank.
        base_lr: The learning rate for one batch on one rank.
        local_steps: The number of batches that are accumulated into one step.
        warmup_epochs: The number of epochs over which the rate rises.
        milestones: The epochs at which the rate is divided by 10.

    Raises:
        ValueError: ``ranks``, ``batches`` or ``local_steps`` is below 1, or ``base_lr`` or
            ``warmup_epochs`` is negative.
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
        """Compute the learning rate at any point of the schedule.

        Args:
            epoch: The epoch, counted from 0.
            batch: The batch within that epoch, counted from 0.

        Returns:
            The learning rate.
        """
        if epoch >= self.warmup_epochs:
            return self._first * self.ranks * 0.1 ** bisect.bisect_right(self.milestones, epoch)
        progress = (epoch + (batch + 1) / self.batches) / self.warmup_epochs
        return self._first * (1 + progress * (self.ranks - 1))

    def get_lr(self) -> list[float | torch.Tensor]:
        """Compute the learning rate at the scheduler's current step.

        Returns:
            The same rate for each parameter group.
        """
        return [self.lr_at(*divmod(self.last_epoch, self.batches))] * len(
            self.optimizer.param_groups
        )
