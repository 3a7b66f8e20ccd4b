"""Fits the plan to the swarm's links and its fastest host, from the notes of the rounds."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from thinwire._core import Codec, CostModel
from thinwire.torch._auto.decision import Decision
from thinwire.torch._elastic.records import Note
from thinwire.torch._local import updates
from thinwire.torch._local.explanation import explain
from thinwire.torch._local.plan import Chooser, Conditions, Demand, Plan, Traffic, differ

_NOMINAL_HOSTS = 4
"""Bytes are counted as if for so many hosts. Rates are too, so the real number does not matter."""
_LINK_SHARE = 0.6
"""Of what a fixed group would send. The rest of the link lets a newcomer gain on the rounds."""
_REPLANNING_CHANGE, _WINDOW = 1.3, 9
_FIRST_PROBE_VALUES, _MAX_PROBE_VALUES, _PROBE_GROWTH = 1 << 12, 1 << 22, 4
_MIN_PROBE_SECONDS = 0.05
_DENSE_FRAGMENTS = 4


@dataclass
class _Measurements:
    probes: int | None = 0
    """The rounds since a probe of the link began, or None if none is under way."""
    probe_values: int = _FIRST_PROBE_VALUES
    last_bytes: float = 0
    """Those of the last round, whose time comes with the next."""
    latency: float = 0
    rates: list[float] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)
    planned_for: list[float] = field(default_factory=list)
    """The rate, the latency, the step, and the times of a pass and a product."""


class Pace:
    """A part of the ``Run``. There is no plan until the first probe has ended."""

    def __init__(self, demands: Sequence[Demand], local_steps: int | None) -> None:
        self.traffic = Traffic(_NOMINAL_HOSTS, _NOMINAL_HOSTS)
        self._chooser, self._local_steps = Chooser(demands, 0, self.traffic), local_steps
        self._measured = _Measurements()
        self.plan: Plan | None = None

    @property
    def is_probing(self) -> bool:
        return self._measured.probes is not None

    @property
    def probe_values(self) -> int:
        """The size of the next probe. Empty ones measure the latency, and report on the others."""
        count = self._measured.probes or 0
        return self._measured.probe_values if count >= 2 and count % 2 == 0 else 1

    @property
    def bytes_per_second(self) -> float:
        return statistics.median(self._measured.rates or [0])

    @property
    def step_seconds(self) -> float:
        """The fastest host's, or a guess until one has stepped."""
        return statistics.median(self._measured.steps or [0.25])

    def dense_plan(self) -> Plan:
        """A plan whose rounds leave next to nothing unsent."""

        def dense(codec: Codec) -> Codec:
            is_partial = codec.error_budget is not None or updates.rank_of(codec)
            return Codec("int8") if is_partial else codec

        codecs = {demand.name: dense(demand.requested) for demand in self._chooser.demands}
        return Plan(_DENSE_FRAGMENTS, _DENSE_FRAGMENTS, codecs)

    def is_worth_dense_rounds(self, solo_steps: int) -> bool:
        """A host trains on while they run, so they must send more steps than they take."""
        seconds = self._chooser.bytes_of(self.dense_plan()) / self.bytes_per_second
        return 2 * solo_steps * self.step_seconds > seconds

    def begin_probe(self) -> None:
        self._measured.probes = 0

    def record(self, notes: Sequence[Note], nbytes: float) -> None:
        """Takes in a round of ``nbytes``, whose notes have the time of the round before."""
        measured = self._measured
        timed_bytes, measured.last_bytes = measured.last_bytes, nbytes
        seconds = statistics.median([n.round_seconds for n in notes if n.round_seconds] or [0])
        if steps := [note.step_seconds for note in notes if note.step_seconds]:
            is_first, measured.steps = not measured.steps, [*measured.steps, min(steps)][-_WINDOW:]
            if is_first:
                measured.planned_for = []
        if measured.probes is not None:
            self._record_probe(seconds, timed_bytes)
        elif seconds and timed_bytes:
            measured.rates = [*measured.rates, self._rate(seconds, timed_bytes)][-_WINDOW:]
        if not self.is_probing:
            self._replan_if_changed(notes)

    def _rate(self, seconds: float, nbytes: float) -> float:
        return nbytes / max(seconds - self._measured.latency, seconds / 4)

    def _record_probe(self, seconds: float, nbytes: float) -> None:
        measured = self._measured
        assert measured.probes is not None
        count, measured.probes = measured.probes, measured.probes + 1
        if count < 2:  # The first probe has had to open connections.
            measured.latency = 0
        elif seconds and count % 2 == 0:
            measured.latency = min(seconds, measured.latency or seconds)
        elif seconds:
            is_long = seconds > measured.latency + max(_MIN_PROBE_SECONDS, measured.latency)
            most = min(_MAX_PROBE_VALUES, self._chooser.value_count / _PROBE_GROWTH)
            if is_long or measured.probe_values >= most:
                # Counted twice, so that one round's time cannot change the plan.
                measured.probes, measured.rates = None, [self._rate(seconds, nbytes)] * 2
            else:
                measured.probe_values *= _PROBE_GROWTH

    def _replan_if_changed(self, notes: Sequence[Note]) -> None:
        measured, rate, step = self._measured, self.bytes_per_second, self.step_seconds
        if measured.planned_for:
            old_rate, old_latency, old_step, *_ = measured.planned_for
            same_budget = not differ(rate * step, old_rate * old_step, _REPLANNING_CHANGE)
            if same_budget and old_latency == measured.latency:
                return
        # Every host does all the merging, so the slowest processor counts.
        passes, products = zip(*((n.pass_seconds, n.product_seconds) for n in notes), strict=True)
        measured.planned_for = [rate, measured.latency, step, max(passes), max(products)]
        self.plan = self._chooser.choose(self._conditions(_LINK_SHARE), self._local_steps)

    def _conditions(self, link_share: float = 1) -> Conditions:
        link = CostModel(_NOMINAL_HOSTS, _NOMINAL_HOSTS)
        rate, link.latency, *seconds = self._measured.planned_for
        link.bytes_per_second = link_share * rate
        return Conditions(link, *seconds)

    def decision(self, steps: int) -> Decision | None:
        if self.plan is None or not self._measured.planned_for:
            return None
        link, *_ = conditions = self._conditions()
        strongest = dict.fromkeys(self.plan.codecs, Codec("eden3"))
        wait = self.traffic.of_demands(self._chooser.demands, strongest) / link.bytes_per_second
        return explain(self.plan, self._chooser, conditions, steps, wait + link.latency)

    def state(self) -> dict[str, Any]:
        return {"plan": self.plan and self.plan.describe(), **dataclasses.asdict(self._measured)}

    def load(self, state: Mapping[str, Any]) -> None:
        self.plan = Plan.parse(state["plan"]) if state["plan"] else None
        self._measured = _Measurements(**{key: state[key] for key in state.keys() - {"plan"}})
