"""The codec ``auto``: watches the steps, and has the cost model choose again when things change.

Ranks act only on figures that they have reduced, and only at the end of a step. So all of them
measure at the same moments and come to the same choice, with no leader.
"""

import logging
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from thinwire._collective.group import Group
from thinwire._collective.link_probe import LinkProbe
from thinwire._core import Codec, CostModel, Load
from thinwire.torch._auto.decision import Decision

_FIRST_REVIEWS = (1, 5)
"""The first step is slow, and so is not the last word."""
_PATIENCE = 200
"""Training runs this many times as long as a review before the next, so they cost 0.5%."""
_PATIENCE_IF_SURPRISED = 10
_SURPRISE = 0.2
"""The share of a step by which the wait must differ from the usual one, twice running."""
_POLL_SECONDS = 0.05
_STEPS_REMEMBERED = 3
_EXACT = Codec("none")
_CANDIDATES = {codec.name for codec in CostModel.candidates()}

_log = logging.getLogger("thinwire")


@dataclass
class Sending:
    count: int
    dtype: str
    asked: Codec
    at: float


@dataclass
class Timing:
    compute: float
    leads: dict[str, float]


class Tuner:
    def __init__(self, group: Group, *, overlaps: bool) -> None:
        """With ``overlaps`` it is DDP's all-reduce, and without, FSDP's blocking reduce-scatter."""
        self.decision: Decision | None = None
        self.pinned: dict[str, Codec] | None = None
        self.used: dict[str, Codec] = {}
        """What each gradient had last."""
        self.device = torch.device("cpu")
        """Where the latest gradient was, and so where to measure."""
        self._alone, self._overlaps = group.size == 1, overlaps
        self._gauge = LinkProbe(group, lambda array: torch.from_numpy(array).to(self.device))
        self._model = CostModel(group.size, len(set(group.hosts)), not overlaps)
        self._chosen: dict[str, Codec] = {}
        self._budgets: dict[str, float] = {}
        """What each choice was made for. A policy may change it."""
        self._sent: dict[str, Sending] = {}
        self._undecided = False
        self._steps = 0
        self._resumed: float | None = None
        self._timings: deque[Timing] = deque(maxlen=_STEPS_REMEMBERED)
        self._watch: Watch | None = None

    def resolve(self, name: str, count: int, dtype: str, asked: Codec) -> Codec:
        """The codec for a gradient that is leaving now."""
        self._sent[name] = Sending(count, dtype, asked, time.perf_counter())
        self.used[name] = self._stand_in(name, asked)
        return self.used[name]

    def _stand_in(self, name: str, asked: Codec) -> Codec:
        if (budget := asked.error_budget) is None:
            return asked
        if self.pinned is not None:
            return self.pinned.get(name, asked)
        if self._alone:
            return _EXACT
        self._undecided |= self._budgets.get(name) != budget
        chosen = self._chosen.get(name)
        return chosen if chosen and self.fits(chosen, asked) else asked

    def fits(self, codec: Codec, asked: Codec) -> bool:
        """Whether ``asked`` allows it. Only the candidates have a known error."""
        if asked.error_budget is None or codec.name not in _CANDIDATES:
            return True
        return self._model.error(codec) <= asked.error_budget

    def pin(self, codecs: Mapping[str, Codec] | None) -> dict[str, Codec]:
        if codecs is None and self.pinned is None and self.decision is None and not self._alone:
            raise ValueError(
                "auto has chosen nothing yet: take another step, or pass the codecs to pin"
            )
        if codecs is not None or self.pinned is None:
            self.pinned = dict(self._chosen if codecs is None else codecs)
        return self.pinned

    def end_step(self, computed: float, waited: float) -> None:
        """A collective. Computing ended at the first of the two, and ``waited`` is in seconds."""
        sent, self._sent = self._sent, {}
        self._steps += 1
        if self.pinned is not None or not (self._undecided or self._watch):
            return
        leads = {name: computed - one.at if self._overlaps else 0 for name, one in sent.items()}
        began = self._resumed or min((one.at for one in sent.values()), default=computed)
        self._timings.append(Timing(max(time.perf_counter() - began - waited, 0), leads))
        if self._watch is None or self._watch.is_due(waited) or self._steps in _FIRST_REVIEWS:
            self._review(sent, waited)
        elif self._undecided:
            self._adopt(self._decide(sent))
        self._undecided, self._resumed = False, time.perf_counter() if self._watch else None

    def _review(self, sent: dict[str, Sending], waited: float) -> None:
        started, self._watch = time.perf_counter(), None
        if all(one.asked.error_budget is None for one in sent.values()):
            self._budgets = {}
            return
        values = sum(one.count for one in sent.values())
        self._model = self._gauge.measure(scatters=not self._overlaps, most_values=values)
        changed = self._adopt(decision := self._decide(sent))
        usual_wait = None if changed else -self._gauge.largest([-waited])[0]
        spent = time.perf_counter() - started
        self._watch = Watch(self._gauge, decision.step_seconds, spent, usual_wait)

    def _adopt(self, decision: Decision) -> bool:
        """Whether it changes anything."""
        if changed := self.decision is None or decision.codecs != self.decision.codecs:
            _log.info("%s", decision)
        self.decision = decision
        return changed

    def _decide(self, sent: dict[str, Sending]) -> Decision:
        model = self._model
        own = [statistics.median_low(timing.compute for timing in self._timings)]
        for name in sent:  # Negated, as the rank with the least time to hide in counts.
            own.append(-statistics.median(timing.leads.get(name, 0) for timing in self._timings))
        compute, *lags = self._gauge.largest(own)

        def loads(instead_of_auto: Codec | None = None) -> list[Load]:
            return [
                Load(
                    one.count,
                    one.dtype,
                    one.asked if one.asked.error_budget is None else instead_of_auto or one.asked,
                    -lag,
                )
                for one, lag in zip(sent.values(), lags, strict=True)
            ]

        chosen = model.choose(loads(), compute)
        for (name, one), load in zip(sent.items(), chosen, strict=True):
            if one.asked.error_budget is not None:  # Those not in this step keep what they had.
                self._chosen[name], self._budgets[name] = load.codec, one.asked.error_budget
        budget = max(self._budgets.values())
        candidates = model.candidates()
        return Decision(
            step=self._steps,
            codecs={name: codec.name for name, codec in self._chosen.items()},
            bytes_per_second=model.bytes_per_second,
            latency_seconds=model.latency,
            compute_seconds=compute,
            overlap_seconds=abs(min(lags)),
            step_seconds=compute + model.seconds(chosen),
            alternatives={c.name: compute + model.seconds(loads(c)) for c in candidates},
            over_budget=tuple(c.name for c in candidates if model.error(c) > budget),
        )


class Watch:
    """Says when a decision is stale: after a while, or once training waits much more or less.

    Its polls travel in the background, and each is read when the next is due.
    """

    def __init__(
        self, gauge: LinkProbe, step_seconds: float, review_seconds: float, usual_wait: float | None
    ) -> None:
        """Without a ``usual_wait``, it is the shorter of the first two."""
        self._gauge = gauge
        self._step_seconds, self._review_seconds = step_seconds, review_seconds
        self._stride = max(1, round(_POLL_SECONDS / max(step_seconds, 1e-4)))
        self._steps, self._age = 0, 0.0
        self._poll: Callable[[], list[float]] | None = None
        self._usual = [] if usual_wait is None else [usual_wait] * 2
        self._surprises = 0

    def is_due(self, waited: float) -> bool:
        self._steps += 1
        if self._steps % self._stride != 0:
            return False
        if self._poll is not None:
            negated_wait, review_seconds = self._poll()
            self._note(-negated_wait)
            self._age += self._stride * max(self._step_seconds, -negated_wait)
            patience = _PATIENCE_IF_SURPRISED if self._surprises >= 2 else _PATIENCE
            if self._age > patience * review_seconds:
                return True
        # The shortest wait is the link's doing. Longer ones include waiting for a slow rank.
        self._poll = self._gauge.start_largest([-waited, self._review_seconds])
        return False

    def _note(self, wait: float) -> None:
        if len(self._usual) < 2:
            self._usual.append(wait)
        elif abs(wait - min(self._usual)) > _SURPRISE * self._step_seconds:
            self._surprises += 1
        else:
            self._surprises = 0
