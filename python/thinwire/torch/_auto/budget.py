"""How much error a training run can bear, judged from its loss.

Under Adam, a codec's noise inflates the second moment, so a relative squared error of E shortens
the steps by about E / 2. Training then falls behind by that fraction of its steps. What that costs
depends on the slope of the loss on a log-log plot: a short fine-tune whose loss is still falling
fast has a slope near 1, and a long run has a slope below 0.1.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from thinwire.torch._tensors import to_list

_LOSS_TOLERANCE = 0.005
"""The fraction of the loss that the codecs may cost."""
_STEEPEST_SLOPE = 1.0
"""The slope that is assumed until the loss shows a gentler one."""
_GENTLEST_SLOPE = 0.01
_PLATEAU_STEPS = 256
"""A loss that has been flat from the start may yet fall steeply, until this many steps."""
_MAX_UNREAD = 64
"""Losses are read in batches, because reading one waits for the GPU."""


def is_review_step(step: int) -> bool:
    """Whether ``step`` is one of 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    return step > 1 and step // (step & -step) in (1, 3)


def error_budget(slope: float) -> float:
    """The mean error that costs the tolerated fraction of a loss with this slope."""
    return 2 * _LOSS_TOLERANCE / slope


class _Moments(NamedTuple):
    """A summary of some losses."""

    number: float = 0
    total: float = 0
    squares: float = 0

    @property
    def mean(self) -> float:
        return self.total / self.number if self.number else 0

    @property
    def relative_variance(self) -> float:
        return max(self.squares / self.number / self.mean**2 - 1, 0)


def _merged(parts: Sequence[_Moments]) -> _Moments:
    return _Moments(*map(sum, zip(*parts, strict=True)))


class LossTrend:
    """This rank's training losses, summarised for each interval between two review steps."""

    def __init__(self) -> None:
        self.slope = _STEEPEST_SLOPE
        """A cautious estimate of -d(log loss) / d(log step)."""
        self._unread: list[torch.Tensor] = []
        self._intervals = [_Moments()]

    def add(self, loss: torch.Tensor) -> None:
        self._unread.append(loss.detach().float().mean())
        if len(self._unread) >= _MAX_UNREAD:
            self._read()

    @property
    def is_empty(self) -> bool:
        return not self._unread and not _merged(self._intervals).number

    def clear(self) -> None:
        """Forgets the losses, but not the intervals, which must be the same on all ranks."""
        self._unread, self._intervals = [], [_Moments()] * len(self._intervals)

    def end_interval(self) -> None:
        self._read()
        self._intervals.append(_Moments())

    def review(self, step: int, sum_over_ranks: Callable[[list[float]], list[float]]) -> None:
        """A collective that updates ``slope``. Call it just after ``end_interval``.

        The slope at most halves, so that one lucky interval does little harm.
        """
        self.slope = max(self._estimate(step, sum_over_ranks), self.slope / 2, _GENTLEST_SLOPE)

    def _estimate(self, step: int, sum_over_ranks: Callable[[list[float]], list[float]]) -> float:
        """Compares the losses of the last half of the steps with those of the quarter before."""
        ended = self._intervals[:-1]
        if len(ended) < 5:
            return _STEEPEST_SLOPE
        sums = sum_over_ranks([*ended[0], *_merged(ended[-4:-2]), *_merged(ended[-2:])])
        first, middle, last = (_Moments(*sums[start : start + 3]) for start in (0, 3, 6))
        if min(middle.mean, last.mean) <= 0:
            return _STEEPEST_SLOPE

        def standard_error(one: _Moments, other: _Moments) -> float:
            return math.sqrt(last.relative_variance * (1 / one.number + 1 / other.number))

        # A loss that is rising is no more settled than one that is falling.
        recent_fall = abs(math.log(middle.mean / last.mean))
        has_flattened = first.mean > 0 and (
            math.log(first.mean / middle.mean) - standard_error(first, middle) > 2 * recent_fall
        )
        if not has_flattened and step < _PLATEAU_STEPS:
            return _STEEPEST_SLOPE
        return min((recent_fall + standard_error(middle, last)) / math.log(2), _STEEPEST_SLOPE)

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        new = [_Moments(1, loss, loss * loss) for loss in to_list(unread) if math.isfinite(loss)]
        self._intervals[-1] = _merged([self._intervals[-1], *new])


def loss_in(output: object) -> torch.Tensor | None:
    """The loss in a model's output: the output itself, its first item, or its entry "loss"."""
    if isinstance(output, dict):
        output = output.get("loss")
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if isinstance(output, torch.Tensor) and output.dim() == 0 and output.requires_grad:
        return None if output.is_complex() else output
    return None
