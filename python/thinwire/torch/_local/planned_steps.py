"""Local steps around the user's own optimizer, with rounds that follow a plan."""

import contextlib
import statistics
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from thinwire._collective.group import Group
from thinwire._collective.link_probe import LinkProbe
from thinwire._core import Codec
from thinwire.torch._local import slices, updates
from thinwire.torch._local.fragments import Fragments
from thinwire.torch._local.lookahead import Lookahead
from thinwire.torch._local.plan import Chooser, Demand, Plan, Traffic
from thinwire.torch._local.replanner import Replanner
from thinwire.torch._local.rounds import LocalSteps
from thinwire.torch._local.step_scale import StepScale
from thinwire.torch._reducer import Parameter
from thinwire.torch._report import Totals
from thinwire.torch._swarm import named_tensors
from thinwire.torch._swarm.averaged_buffers import AveragedBuffers
from thinwire.torch._swarm.fixed_group import FixedGroup
from thinwire.torch._swarm.named_tensors import NamedTensors
from thinwire.torch._swarm.replica import RoundOutcome
from thinwire.torch._swarm.round_optimizer import RoundInFlight
from thinwire.torch._swarm.round_tensors import RoundTensors

_SYNC_SHARE, _MAX_SYNC_PASSES = 0.02, 8
"""``sync`` sends every fragment once, and again while that adds this little to the time."""
_FINAL_FRAGMENTS = 4
_MAX_FAILURES = 3
"""Training ends after so many intervals in a row in which a rank's weights were not finite."""


def passes_for_sync(rounds_since_sync: int, plan: Plan) -> int:
    passes = int(_SYNC_SHARE * rounds_since_sync / plan.fragments)
    return min(max(passes, 1), _MAX_SYNC_PASSES)


class Job(NamedTuple):
    """What ``compress`` has been asked to train."""

    module: nn.Module
    ignored: Sequence[str]
    """The names of the buffers that may differ between ranks."""
    parameters: Sequence[Parameter]
    small: frozenset[str]
    """The names of the parameters that are exact only by default."""
    group: Group
    link_probe: LinkProbe
    agree: Callable[[Sequence[float]], list[float]]
    local_steps: int | None
    step_seconds: float
    """A first estimate."""
    overlap_share: float
    """The part of a step that could hide the exchange of gradients."""


class _Report(NamedTuple):
    """What each rank tells the others in a round."""

    step_seconds: float
    round_seconds: float
    """The time of the round before, or 0 if that did not run beside training."""
    is_finishing: float


class PlannedSteps(LocalSteps):
    """Call ``before_step`` and ``after_step`` around each attempt at an optimizer step."""

    _peers: FixedGroup

    def __init__(self, optimizer: torch.optim.Optimizer, job: Job, totals: Totals) -> None:
        named = {parameter.name: parameter.tensor for parameter in job.parameters}
        super().__init__(optimizer, totals, parameters=named, models=())
        self._job, self._buffers = job, AveragedBuffers(named, [job.module], None, job.ignored)
        self._shared = slices.shared_copies(self._trained)
        self._slices, demands = self._cut_parameters()
        traffic = Traffic(job.group.size, job.group.host_count)
        self._device = named_tensors.views(named)[job.parameters[0].name].device
        self.replanner = Replanner(
            Chooser(demands, self._buffers.varying_values(), traffic),
            *(job.group, job.link_probe, self._device, totals, job.agree),
            *(job.local_steps, job.overlap_share),
        )
        self._fragments = Fragments(self._slices, traffic)
        self.scale = StepScale(optimizer, list(self._trained.values()), job.group.size)
        self.has_unsent_steps = False

        self._turn = 0  # The number of fragments that have been sent.
        self._rounds_since_sync = self._failures = 0
        self._is_finishing = self._shows_shared = self._was_idle = False
        self._step_seconds: deque[float] = deque([job.step_seconds], maxlen=5)
        self._resumed_at: float | None = None
        self._is_timed = False  # Whether the round in flight measures the link.
        self._last_round = 0.0, 0.0  # Its bytes and seconds.
        replica = self._make_replica(self._shared, "none", {})
        self._peers = FixedGroup(job.group, "updates", replica, self._shard, self._join_round)
        self._follow_plan()

    def _cut_parameters(self) -> tuple[list[slices.Slice], list[Demand]]:
        total = sum(x.numel() for x in self._shared.values())
        requested = {p.name: p.gradient.reselect() for p in self._job.parameters}
        parts, demands = [], []
        for whole in slices.whole_slices(self._trained, self._shared):
            codec = requested[whole.name]
            parts += (
                own := [whole] if updates.sparse_fraction(codec) else slices.cut(whole, total)
            )
            matrices = [part.matrix for part in own]
            demands.append(Demand(whole.name, matrices, codec, whole.name in self._job.small))
        return parts, demands

    def start(self, state: Mapping[str, Any] | None) -> None:
        """A collective that begins from the model's weights, or resumes from ``save``."""
        if state is None:
            # The first forward pass has made the ranks' buffers differ, and rounds average those.
            self._peers.join(self._shared)
            return
        # The rates are the script's, which it may have changed since it loaded them.
        groups = {"param_groups": self.optimizer.state_dict()["param_groups"]}
        self._load({**state, "optimizer": {**state["optimizer"], **groups}}, residuals=True)

    def save(self) -> dict[str, Any]:
        self.scale.restore_rates()
        with self._updating():
            return self._save()

    def pin(self, plan: Plan) -> None:
        self.replanner.pin(plan)
        self._follow_plan()

    def before_step(self) -> None:
        self._begin_writing(stepping=True)
        if self._shows_shared:
            self._shows_shared = False
            with self._updating():
                for part in self._slices:
                    part.show_local()
        self.scale.scale_rates(self.scale.factor)

    def after_step(self) -> None:
        self.scale.restore_rates()
        if self._resumed_at is not None:
            self._step_seconds.append(time.perf_counter() - self._resumed_at)
        self.has_unsent_steps = True
        self._steps_since_round += 1
        try:
            with self._updating():
                self._end_step()
        finally:
            self._load_detector.mark()
        self._resumed_at = time.perf_counter()

    def sync(self) -> None:
        """A collective that sends more of every rank's progress, and shows the shared values."""
        self.scale.restore_rates()
        with self._writing_parameters(), self._updating():
            self._finish_round()
            self._is_finishing, self._was_idle = True, False
            try:
                self._final_rounds()
            finally:
                self._is_finishing = False
            for part in self._slices:
                part.show_shared()
        self._shows_shared, self.has_unsent_steps = True, False
        self._rounds_since_sync, self._resumed_at = 0, None

    def may_average_gradients(self) -> bool:
        """A collective, after a step: whether the link has become fast, and all ranks train on."""
        if self.replanner.hides_gradients:
            with self._writing_parameters(), self._updating():
                self._finish_round()
                if self._ready_for_round():
                    self._start_round(overlapped=False)
                    self._finish_round()
        return self.replanner.hides_gradients

    def send_all(self) -> None:
        """A collective like ``sync`` that leaves next to nothing unsent."""
        codecs = {part.parameter_name: Codec("int8") for part in self._slices}
        self.pin(Plan(_FINAL_FRAGMENTS, _FINAL_FRAGMENTS, codecs))
        self._rounds_since_sync = 0
        self.sync()

    def hand_over(self) -> NamedTensors:
        """Shows the shared values, and returns the unsent progress for ``take_over``."""
        with self._writing_parameters(), self._updating():
            self._finish_round()
            unsent = {name: torch.empty_like(x) for name, x in self._shared.items()}
            for part in self._slices:
                part.show_shared()
                part.select(unsent[part.parameter_name]).copy_(part.unsent().view_as(part.shared))
        return unsent

    def take_over(self, unsent: NamedTensors) -> None:
        with self._writing_parameters(), self._updating():
            for part in self._slices:
                if (whole := unsent.get(part.parameter_name)) is not None:
                    part.move_local(part.select(whole).to(self._device))

    def release(self) -> None:
        """Frees the copies of the model, which cycles of references would otherwise keep."""
        self.scale.restore_rates()
        self._leave()
        del self._shared, self._slices, self._fragments, self._peers

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            yield

    def _follow_plan(self) -> None:
        if (plan := self.replanner.plan) is None:
            self._interval, self._overlap = self.replanner.first_interval, 0
            return
        self._interval = self._overlap = plan.stride
        self._fragments.assign(plan)
        # SparseLoCo lengthens the step itself, by dividing by the senders.
        self.scale.is_needed &= not any(map(updates.sparse_fraction, plan.codecs.values()))

    # Rounds

    def _peer_count(self) -> int:
        return self._job.group.size

    def _take_weight(self) -> float:
        return float(self.has_unsent_steps)

    def _rounds_to_finish(self) -> int:
        if (plan := self.replanner.plan) is None or self._was_idle:
            return 1
        return plan.fragments * passes_for_sync(self._rounds_since_sync, plan)

    def _collect_tensors(self, rounds: int, *, overlapped: bool = False) -> RoundTensors:
        # Training may end after a round that does not run beside it.
        lookahead = Lookahead(self.optimizer, self.scale.factor) if overlapped else None
        tensors = updates.UpdateRound(overlapped=overlapped, lookahead=lookahead)
        if (plan := self.replanner.plan) is not None:
            self._fragments.add_updates(tensors, self._turn)
            if (self._turn + 1) % plan.fragments == 0:
                self._buffers.add_to(tensors, keep_changes=True)
        report = _Report(
            statistics.median_low(self._step_seconds),
            self._last_round[1],
            self._is_finishing,
        )
        tensors.gathered["#report"] = torch.tensor(report, dtype=torch.float32, device="cpu")
        if self.scale.is_needed:
            tensors.gathered["#signs"] = self.scale.sample(self._turn)
        return tensors

    def _start_round(self, *, overlapped: bool, final: bool = False) -> None:
        super()._start_round(overlapped=overlapped, final=final)
        self._is_timed = overlapped
        # A rank that has finished training must find the round first, and the probe behind it.
        if overlapped or final:
            self._probe_if_due()

    def _probe_if_due(self) -> None:
        if self.replanner.probe_if_due():
            self._is_timed = False
            self._follow_plan()

    def _wait_for(self, pending: RoundInFlight) -> RoundOutcome:
        outcome = super()._wait_for(pending)
        reports = pending.tensors.gathered["#report"]
        self._was_idle = reports.dim() == 1  # No rank has stepped, so nothing was gathered.
        if outcome.version is not None and not self._was_idle:
            self._read_reports([_Report(*row) for row in reports.tolist()], pending.tensors)
        nbytes = self._fragments.bytes_of(pending.tensors)
        self._last_round = nbytes, outcome.seconds if self._is_timed else 0
        only_timed = self.replanner.plan is None and not self._was_idle
        return outcome._replace(final=False) if only_timed else outcome

    def _read_reports(self, reports: Sequence[_Report], tensors: RoundTensors) -> None:
        is_finishing = [report.is_finishing for report in reports]
        self._rounds_since_sync += not all(is_finishing)
        if any(is_finishing) and not all(is_finishing):  # Gradients need every rank's steps.
            self.replanner.hides_gradients = False
        if not any(is_finishing) and self.scale.is_needed:
            self.scale.record(tensors.gathered["#signs"], self._interval)
        if not any(is_finishing) or self.replanner.plan is None:
            step = max(max(report.step_seconds for report in reports), 1e-4)
            seconds = [report.round_seconds for report in reports]
            self.replanner.record(step, seconds if all(seconds) else [0], self._last_round[0])

    def _finish_round(self) -> RoundOutcome:
        outcome = super()._finish_round()
        if self.replanner.plan is None:
            self._probe_if_due()
        return outcome

    def _ready_for_round(self) -> bool:
        # A rank that has saved its state has finished the round early, and keeps its schedule.
        if self._is_finishing or self._steps_since_round >= self._overlap:
            self._follow_plan()
        return super()._ready_for_round()

    def _apply(self, tensors: RoundTensors, usable: bool) -> None:
        assert isinstance(tensors, updates.UpdateRound)
        if self._was_idle or self.replanner.plan is None:
            return
        self._turn += 1
        if usable and tensors.is_finite():
            tensors.merge()
            self._buffers.apply_change_flags(tensors)
            tensors.write_back()
            self._failures = max(self._failures - 1, 0)
        else:
            self._recover()

    def _recover(self) -> None:
        """Drops a round that was not finite. A rank at fault goes back to the shared values."""
        for part in self._slices:
            part.recover()
        plan = self.replanner.plan
        assert plan is not None
        self._failures += plan.fragments
        if self._failures > _MAX_FAILURES * plan.fragments:
            raise FloatingPointError(
                "a rank's weights keep becoming NaN or infinite, so training has diverged"
            )
        warnings.warn(
            "a rank's weights were not finite, and it has dropped its last steps", stacklevel=1
        )

    # State

    def _check_parameters(self) -> None:
        """A parameter may be frozen at any time, and then has no more progress to send."""

    def _reset_to_model(self) -> None:
        named_tensors.overwrite(self._shared, self._trained)
        self._drop_unsent()

    def _drop_unsent(self) -> None:
        self._shows_shared = False
        for part in self._slices:
            part.load_own_state({})

    def _replicated_state(self) -> dict[str, Any]:
        plan = self.replanner.plan
        return {
            "plan": plan.describe() if plan else None,
            "counts": [self._turn, self._rounds_since_sync, self._steps_since_round],
            "scale": self.scale.state(),
            "slices": [part.shared_state() for part in self._slices],
        }

    def _load_replicated_state(self, state: Mapping[str, Any]) -> None:
        if state["plan"] and not self.replanner.is_pinned:
            self.replanner.adopt(Plan.parse(state["plan"]))
        self._turn, self._rounds_since_sync, self._steps_since_round = state["counts"]
        self.scale.load(state["scale"])
        for part, saved in zip(self._slices, state["slices"], strict=True):
            part.load_shared_state(saved)
        self._follow_plan()

    def _shared_state(self) -> dict[str, Any]:
        return self._shared_model_state(self._shared, None) | self._replicated_state()

    def _load_shared_state(self, state: Mapping[str, Any]) -> None:
        named_tensors.overwrite(self._shared, self._load_shared_model(state, None))
        self._drop_unsent()
        self._load_replicated_state(state)

    def _local_state(self) -> dict[str, Any]:
        return self._replicated_state() | {
            "common": self._shared,
            "shard": self._shard,
            "unsent": [part.own_state() for part in self._slices],
            "flags": [self._shows_shared, self.has_unsent_steps],
        }

    def _load_local_state(self, state: Mapping[str, Any]) -> None:
        named_tensors.overwrite(self._shared, state["common"])
        self._load_replicated_state(state)
        for part, saved in zip(self._slices, state["unsent"], strict=True):
            part.load_own_state(saved)
        self._shows_shared, self.has_unsent_steps = state["flags"]
