"""Follows the link while local steps run, and chooses a new plan when it changes.

Every round carries each rank's timings of the round before. All ranks therefore come to the same
plan after the same round, with no collective of their own. Only a large change of the rate, or a
long time, leads to a new probe of the link.
"""

import logging
import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence

import torch

from thinwire._collective.group import Group
from thinwire._collective.link_probe import LinkProbe
from thinwire.torch import _report
from thinwire.torch._auto.decision import Decision
from thinwire.torch._auto.link_wait import LinkWait, forecast_link_wait
from thinwire.torch._local.explanation import Headlines, explain
from thinwire.torch._local.plan import Chooser, Conditions, Plan, differ, time_arithmetic

_WINDOW = 8
"""The rate and the step are judged from this many rounds."""
_REPLANNING_CHANGE, _PROBING_CHANGE = 1.15, 2
"""By what factors the link must change."""
_OVERLOAD = 0.95
"""Rounds that take this part of their time are too large."""
_PROBE_SHARE, _PROBE_SHARE_AFTER_CHANGE = 0.005, 0.1
"""The part of the time that probes may take."""
_NOTABLE_CHANGE = 1.5
"""Smaller factors count as noise in a probe's rate."""

_log = logging.getLogger("thinwire")


class Replanner:
    """Holds the current plan, which is None until the first steps have been timed.

    ``agree`` is a collective that gives the ranks that share a model's shards their largest values.
    """

    def __init__(
        self,
        chooser: Chooser,
        group: Group,
        link_probe: LinkProbe,
        device: torch.device,
        totals: _report.Totals,
        agree: Callable[[Sequence[float]], list[float]],
        local_steps: int | None,
        overlap_share: float,
    ) -> None:
        self._chooser, self._group, self._device = chooser, group, device
        self._totals, self._agree, self._local_steps = totals, agree, local_steps
        self._link_probe, self._overlap_share = link_probe, overlap_share
        self.plan: Plan | None = None
        self.decision: Decision | None = None
        self.is_pinned = self.hides_gradients = False
        self._conditions: Conditions | None = None
        self._planned_for = 0.0
        """The bytes that fitted in a step when the plan was chosen."""
        self._probed_rate, self._headlines = 0.0, Headlines()
        self._steps: deque[float] = deque(maxlen=_WINDOW)
        self._rounds: list[tuple[float, float]] = []
        """The bytes and the seconds of recent rounds."""
        self._probe_seconds = self._since_probe = 0.0
        self._is_probe_due, self._share_after_change = False, _PROBE_SHARE_AFTER_CHANGE
        if plan := chooser.fixed_plan(local_steps):
            self.pin(plan)

    @property
    def first_interval(self) -> int:
        """The steps before the first plan. The very first is too slow to go by."""
        return min(self._local_steps or 3, 3)

    def pin(self, plan: Plan) -> None:
        self.is_pinned, self._is_probe_due = True, False
        self.adopt(plan)

    def adopt(self, plan: Plan) -> None:
        """Makes ``plan`` the current one. Parameters that it leaves out get their own codecs."""
        requested = {demand.name: demand.requested for demand in self._chooser.demands}
        codecs = {name: plan.codecs.get(name, codec) for name, codec in requested.items()}
        self.plan = Plan(plan.local_steps, plan.fragments, codecs)
        self._explain(self.plan)

    def record(self, step_seconds: float, round_seconds: Sequence[float], nbytes: float) -> None:
        """Takes the slowest rank's step, and the time that each rank measured for a round.

        A rank that starts a round early also measures its wait for the others, and one that starts
        late finds some data already there. The link's own time lies between the two, and within a
        step of the shorter: a rank may have paused for much longer, to save or to evaluate.
        """
        if self.is_pinned:
            return
        shortest = min(round_seconds)
        seconds = min((shortest + max(round_seconds)) / 2, shortest + step_seconds)
        step_seconds, per_byte, shortest = self._agree(
            [step_seconds, seconds / max(nbytes, 1), shortest]
        )
        self._steps.append(step_seconds)
        if self._conditions is None or self.plan is None:
            self._is_probe_due = True
            return
        allowed = self.plan.stride * step_seconds
        self._since_probe += max(allowed, shortest)
        self._is_probe_due |= self._since_probe * _PROBE_SHARE > self._probe_seconds
        if per_byte > 0:
            [nbytes] = self._agree([nbytes])
            is_stalled = shortest > 2 * allowed
            self._rounds = [*([] if is_stalled else self._rounds), (nbytes, nbytes * per_byte)]
            if is_stalled or len(self._rounds) == _WINDOW:
                self._follow_rounds(self._conditions, allowed)

    def _follow_rounds(self, conditions: Conditions, allowed: float) -> None:
        """``allowed`` is the time that a round has."""
        rounds, self._rounds, link = self._rounds, [], conditions.link
        sending = sum(max(seconds - link.latency, seconds / 4) for _, seconds in rounds)
        rate, step = sum(nbytes for nbytes, _ in rounds) / sending, statistics.median(self._steps)
        # A round that ends in time may have waited for a rank, so the link may well be faster.
        if statistics.mean(seconds for _, seconds in rounds) < _OVERLOAD * allowed:
            rate = max(rate, link.bytes_per_second)
        has_changed = differ(rate, self._probed_rate, _PROBING_CHANGE)
        if has_changed and self._since_probe * self._share_after_change > self._probe_seconds:
            self._is_probe_due = True
            self._share_after_change /= 4  # Unless the probe finds that the link has changed.
        # A link's burst speeds up short rounds, so only a probe can show a higher rate.
        rate = min(rate, self._probed_rate)
        if differ(rate * step, self._planned_for, _REPLANNING_CHANGE):
            link.bytes_per_second = rate
            self._choose(conditions._replace(step_seconds=step))

    def probe_if_due(self) -> bool:
        """A collective that measures the link and chooses again. Returns whether it did."""
        if not self._is_probe_due:
            return False
        # The first plan goes by the probe that has led to local steps, if there was one.
        if self._conditions or (link := self._link_probe.latest) is None:
            link = self._link_probe.measure(max_values=self._chooser.value_count)
        seconds = self._link_probe.seconds
        own_speeds = self._conditions[2:] if self._conditions else time_arithmetic(self._device)
        own = [1 / link.bytes_per_second, link.latency, link.work_per_byte, seconds, *own_speeds]
        per_byte, link.latency, link.work_per_byte, self._probe_seconds, *speeds = self._agree(
            self._link_probe.max_over_ranks(own)
        )
        if differ(self._probed_rate, 1 / per_byte, _NOTABLE_CHANGE):
            self._share_after_change = _PROBE_SHARE_AFTER_CHANGE
        link.bytes_per_second = self._probed_rate = 1 / per_byte
        self._is_probe_due, self._rounds = False, []
        self._since_probe = 0
        conditions = Conditions(link, statistics.median_low(self._steps), *speeds)
        [needs_local_steps] = self._agree([not self._gradient_wait(conditions).is_hidden])
        self.hides_gradients = self._local_steps is None and not needs_local_steps
        self._choose(conditions)
        return True

    def _choose(self, conditions: Conditions) -> None:
        self._conditions = conditions
        self._planned_for = conditions.link.bytes_per_second * conditions.step_seconds
        self._totals.bytes_per_second = conditions.link.bytes_per_second
        plan = self._chooser.choose(conditions, self._local_steps)
        # The shards of one model may differ in size, and must keep one schedule.
        if (interval := int(self._agree([plan.local_steps])[0])) != plan.local_steps:
            plan = self._chooser.choose(conditions, interval)
        self.adopt(plan)

    def _gradient_wait(self, conditions: Conditions) -> LinkWait:
        sizes = [
            (sum(map(math.prod, d.matrices)), "float32", d.requested) for d in self._chooser.demands
        ]
        link, step = conditions.link, conditions.step_seconds
        return forecast_link_wait(self._group, link, sizes, step, self._overlap_share)

    def _explain(self, plan: Plan) -> None:
        conditions = self._conditions
        wait = self._gradient_wait(conditions).seconds if conditions else 0
        self.decision = explain(plan, self._chooser, conditions, self._totals.steps, wait)
        _log.info("%s", self.decision)
        if conditions and self._totals.reports and not (self.hides_gradients or self.is_pinned):
            self._headlines.show(self.decision)
