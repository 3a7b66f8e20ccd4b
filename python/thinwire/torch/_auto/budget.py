"""How much error a training run can bear, judged from its loss.

Under Adam, a codec's noise inflates the second moment, so a relative squared error of E shortens
the steps by about E / 2. Training then falls behind by that fraction of its steps. What that costs
depends on the slope of the loss on a log-log plot: a short fine-tune whose loss is still falling
fast has a slope of 0.5 or more, and a long run has one below 0.1.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from thinwire.torch._tensors import local_view, to_list

_LOSS_TOLERANCE = 0.005
"""The fraction of the loss that the codecs may cost."""
_STEEPEST_SLOPE = 0.5
"""The slope that is assumed until the loss shows a gentler one. Its budget admits ``eden4``."""
_GENTLEST_SLOPE = 0.01
_FIRST_REVIEW = 12
"""Before this step there are too few losses to show a trend."""
_PLATEAU_STEPS = 256
"""A loss that has been flat from the start may yet fall steeply, until this many steps."""
_MAX_UNREAD = 64
"""Losses are read in batches, because reading one waits for the GPU."""


def _ends_interval(step: int) -> bool:
    """Whether ``step`` is one of 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    return step > 1 and any((step // odd).bit_count() == 1 for odd in (1, 3) if step % odd == 0)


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
    """This rank's training losses, summarised by intervals, of which two double the steps."""

    def __init__(self) -> None:
        self.slope = _STEEPEST_SLOPE
        """A cautious estimate of -d(log loss) / d(log step)."""
        self._steps = 0
        self.clear()

    def clear(self) -> None:
        """Forgets the losses."""
        self._unread: list[torch.Tensor] = []
        self._first = self._current = _Moments()
        self._recent = deque([_Moments()] * 4, maxlen=4)
        """The intervals that hold the last three quarters of the steps."""

    def state(self) -> tuple[int, float]:
        return self._steps, self.slope

    def load(self, steps: int, slope: float) -> None:
        self._steps, self.slope = steps, min(max(slope, _GENTLEST_SLOPE), _STEEPEST_SLOPE)
        self.clear()

    @property
    def is_empty(self) -> bool:
        return not self._unread and not _merged([*self._recent, self._current]).number

    def add(self, loss: torch.Tensor) -> None:
        self._unread.append(local_view(loss).float().mean())
        if len(self._unread) >= _MAX_UNREAD:
            self._read()

    def is_near_review(self, steps: int) -> bool:
        """Whether an interval ends within this many steps."""
        return any(_ends_interval(self._steps + 1 + ahead) for ahead in range(steps))

    def end_step(self) -> bool:
        """Counts a step, and returns whether a review is due."""
        self._steps += 1
        if not _ends_interval(self._steps):
            return False
        self._read()
        if self._steps == 2:
            self._first = self._current
        self._recent.append(self._current)
        self._current = _Moments()
        return self._steps >= _FIRST_REVIEW

    def review(self, sum_over_ranks: Callable[[list[float]], list[float]]) -> None:
        """A collective that compares the last half of the steps with the quarter before."""
        a, b, c, d = self._recent
        sums = sum_over_ranks([*self._first, *_merged([a, b]), *_merged([c, d])])
        first, middle, last = (_Moments(*sums[start : start + 3]) for start in (0, 3, 6))
        if middle.number and last.number:  # A resumed run lacks its earlier losses.
            # Early on the slope at most halves, so that one lucky interval does little harm.
            least = self.slope / 2 if self._steps < _PLATEAU_STEPS else 0
            self.slope = max(self._estimate(first, middle, last), least, _GENTLEST_SLOPE)

    def _estimate(self, first: _Moments, middle: _Moments, last: _Moments) -> float:
        if min(middle.mean, last.mean) <= 0:
            return _STEEPEST_SLOPE

        def standard_error(one: _Moments, other: _Moments) -> float:
            return math.sqrt(last.relative_variance * (1 / one.number + 1 / other.number))

        # A loss that is rising is no more settled than one that is falling.
        recent_fall = abs(math.log(middle.mean / last.mean))
        slope = min((recent_fall + standard_error(middle, last)) / math.log(2), _STEEPEST_SLOPE)
        if self._steps >= _PLATEAU_STEPS:
            return slope
        if first.mean <= 0:  # Without the first losses, only a steeper slope is believed.
            return max(slope, self.slope)
        earlier_fall = math.log(first.mean / middle.mean) - standard_error(first, middle)
        return slope if earlier_fall > 2 * recent_fall else _STEEPEST_SLOPE

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        new = [_Moments(1, loss, loss * loss) for loss in to_list(unread) if math.isfinite(loss)]
        self._current = _merged([self._current, *new])


def loss_in(output: object) -> torch.Tensor | None:
    """The loss in a model's output: the output itself if it is a scalar, or its entry "loss"."""
    if isinstance(output, dict):
        output = output.get("loss")
    if isinstance(output, torch.Tensor) and output.dim() == 0 and output.requires_grad:
        return None if output.is_complex() else output
    return None
