"""Switches a compressed model between averaging gradients and taking local steps."""

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from thinwire._core import Codec
from thinwire._errors import DecodeError
from thinwire.torch import _model_sync, _report
from thinwire.torch._auto.decision import Decision
from thinwire.torch._auto.link_wait import forecast_link_wait
from thinwire.torch._auto.rows import embedding_weights
from thinwire.torch._local.optimizer_state import OptimizerState
from thinwire.torch._local.plan import Plan, fragments_for
from thinwire.torch._local.planned_steps import Job, PlannedSteps
from thinwire.torch._local.step_hooks import StepHooks, innermost
from thinwire.torch._model_search import held_by_other_optimizers, live_instances
from thinwire.torch._reducer import GradientReducer, Parameter
from thinwire.torch._tensors import dtype_name, local_view

_planners: "weakref.WeakKeyDictionary[Optimizer, weakref.ref[Planner]]"
_planners = weakref.WeakKeyDictionary()


class Planner:
    """Decides for or against local steps, and runs them around the user's optimizer.

    ``local_steps`` is None to leave the choice to the planner. ``small`` names the parameters that
    are exact only by default. All ranks switch after the same step.
    """

    def __init__(
        self,
        reducer: GradientReducer,
        module: nn.Module,
        ignored: Sequence[str],
        small: frozenset[str],
        local_steps: int | None,
    ) -> None:
        assert reducer.tuner is not None
        self._reducer, self._tuner, self._group = reducer, reducer.tuner, reducer.group
        self._module, self._ignored, self._small = weakref.ref(module), ignored, small
        self._local_steps = local_steps
        self.is_local = False
        self.scheduler: Any = None
        """A scheduler that falls behind on a rank whose scaler skips a step."""
        self._optimizer: Optimizer | None = None
        self._hooks: StepHooks | None = None
        self._scalers = [reducer.scaler] if reducer.scaler else []
        self._averaged: set[str] = set()
        """The names of the parameters that the rounds send."""
        self._steps: PlannedSteps | None = None
        """Made just before the first local step, when the script has loaded all that it will."""
        self._saved: Mapping[str, Any] | None = None
        self._pinned: Plan | None = None
        self._is_free = False
        """Whether the planner may switch by itself."""
        self._step_seconds = 1.0
        """An estimate, for a plan that is needed before local steps have been timed."""
        self._set_obstacle(reducer.obstacle_to_local_steps() or "pass optimizer= to compress")
        reducer.on_first_step = self._on_first_step

    @property
    def has_optimizer(self) -> bool:
        """Whether there is an optimizer with which local steps are allowed."""
        return self._hooks is not None

    @property
    def decision(self) -> Decision | None:
        return self._steps.replanner.decision if self._steps else None

    @property
    def has_unsent_steps(self) -> bool:
        return self._steps is not None and self._steps.has_unsent_steps

    @property
    def pinned(self) -> Plan | None:
        return self._pinned

    def use(self, optimizer: object, obstacle: str | None = None) -> None:
        """Allows local steps with ``optimizer``, unless the caller or the model has an obstacle."""
        if self._group.size == 1:
            return
        self._reducer.on_first_step = self._on_first_step
        if obstacle is None:
            if (optimizer := innermost(optimizer)) is self._optimizer:
                return
            obstacle = self._reducer.obstacle_to_local_steps() or self._find_obstacle(optimizer)
        was_local = self.is_local
        self.close()
        self._set_obstacle(obstacle or "")
        if obstacle:
            if self._local_steps not in (None, 1) or self._pinned:
                raise ValueError(f"to take local steps, {obstacle}")
            return
        assert isinstance(optimizer, Optimizer)
        if earlier := _planners.get(optimizer, lambda: None)():
            earlier.close()
        _planners[optimizer], self._optimizer = weakref.ref(self), optimizer
        if self._local_steps == 1:
            return
        self._hooks = StepHooks(optimizer, self._before_step, self._after_step)
        for scaler in self._scalers:
            self._hooks.watch(scaler)
        has_link = self._group.host_count > 1 or self._group.engine == "tcp"
        self._is_free = self._local_steps is None and self._pinned is None and has_link
        self._tuner.watches_link = self._is_free
        self._set_local(bool(self._local_steps or self._pinned or was_local))
        self.load(self._saved)

    def _set_obstacle(self, obstacle: str) -> None:
        self._obstacle = obstacle
        advises = obstacle and self._local_steps is None
        self._tuner.advice_if_slow = f" To hide this link with local steps, {obstacle}." * bool(
            advises
        )

    def _find_obstacle(self, optimizer: Optimizer) -> str | None:
        if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
            return "use an optimizer that is not sharded among the ranks"
        held = {p for group in optimizer.param_groups for p in group["params"]}
        trained = {
            p.tensor for p in self._reducer.replicated_parameters() if p.tensor.requires_grad
        }
        if trained.isdisjoint(held):
            return "use an optimizer that holds the model's own parameters"
        if (rest := trained - held) and not rest.isdisjoint(held_by_other_optimizers(held)):
            return "train the model with a single optimizer"
        return None

    def close(self) -> None:
        """Lets go of the optimizer. A model that has taken local steps must be synchronized."""
        if self._hooks is not None:
            self._hooks.remove()
        self._release_steps()
        self._hooks = self._optimizer = None
        self._is_free = self._tuner.watches_link = False
        self._set_local(False)

    def _release_steps(self) -> None:
        if self._steps is not None:
            self._steps.release()
        self._steps = None

    def _set_local(self, is_local: bool) -> None:
        if is_local != self.is_local:
            self.is_local = is_local
            self._reducer.set_silent(is_local)
        self._find_scalers()

    def _find_scalers(self) -> None:
        """The script may have left its scaler out, as only codecs with feedback ask for it."""
        if self.is_local and self._hooks and not self._scalers:
            self._scalers = [it for it in live_instances(GradScaler) if it.is_enabled()]
            for scaler in self._scalers:
                self._hooks.watch(scaler)

    # Steps

    def _on_first_step(self, seconds: float) -> None:
        """Goes straight to local steps if even the first gradients would take long to send."""
        if self._pinned and self._obstacle:
            raise ValueError(f"the pinned plan has local steps, so {self._obstacle}")
        self._tuner.device = self._reducer.parameters[0].tensor.device
        self._step_seconds = seconds if math.isfinite(seconds) else self._step_seconds
        if self.is_local:
            self._find_scalers()
            return
        self._saved = None
        if self._optimizer is None or self._reducer.obstacle_to_local_steps():
            return
        # After earlier local steps, each rank's optimizer has a state of its own.
        state = self._optimizer_state()
        differs = state.differs()
        if self._may_switch():
            [is_local] = self._reducer.agree([self._is_far_too_slow(seconds) or differs])
            self._set_local(bool(is_local))
        elif differs:
            state.share()

    def _is_far_too_slow(self, seconds: float) -> bool:
        """A collective that compares the link with a step that takes about ``seconds``."""
        module, probe = self._module(), self._tuner.link_probe
        assert module is not None
        tables = set(embedding_weights(module))  # They may be sent by rows.
        gradients = [
            (local_view(p.tensor).numel(), dtype_name(p.tensor.real.dtype), p.gradient.codec)
            for p in self._reducer.parameters
            if p.tensor.requires_grad and p.tensor not in tables
        ]
        link = probe.measure(max_values=sum(count for count, _, _ in gradients))
        [seconds] = probe.max_over_ranks([seconds])
        step = min(seconds, 1e6), self._tuner.overlap_share
        return forecast_link_wait(self._group, link, gradients, *step).is_certainly_long

    def _may_switch(self) -> bool:
        is_pinned = self._tuner.pinned is not None
        return self._is_free and not is_pinned and not self._reducer.obstacle_to_local_steps()

    def _before_step(self) -> None:
        if not self.is_local:
            return
        if self._steps and len(self._parameters()) > len(self._averaged):  # Added, or thawed.
            unsent = self._steps.hand_over()
            self._release_steps()
            self._start().take_over(unsent)
        self._start().before_step()

    def _after_step(self) -> None:
        if not self.is_local:
            if self._may_switch():
                wait, is_settled = self._tuner.link_wait, self._tuner.is_settled
                is_slow = wait and (wait.is_long if is_settled else wait.is_certainly_long)
                self._set_local(bool(self._reducer.agree([bool(is_slow)])[0]))
                self._step_seconds = wait.compute_seconds if wait else self._step_seconds
        elif self._steps is not None:
            self._steps.after_step()
            if self._steps.may_average_gradients():
                self._try_gradients(self._steps)

    def _parameters(self) -> list[Parameter]:
        """The optimizer's parameters that are trained, or have been since local steps began."""
        assert self._optimizer is not None
        held = {p for group in self._optimizer.param_groups for p in group["params"]}
        return [
            p
            for p in self._reducer.replicated_parameters()
            if p.tensor in held and (p.tensor.requires_grad or p.name in self._averaged)
        ]

    def _optimizer_state(self) -> OptimizerState:
        assert self._optimizer is not None
        parameters = self._reducer.replicated_parameters()
        return OptimizerState(
            self._optimizer, parameters, self._scalers, self.scheduler, self._group
        )

    def _start(self) -> PlannedSteps:
        if self._steps is None:
            module = self._module()
            assert self._optimizer is not None
            assert module is not None
            self._averaged |= set(self._saved["common"] if self._saved else ())
            job = Job(
                module=module,
                ignored=self._ignored,
                parameters=self._parameters(),
                small=self._small,
                group=self._group,
                link_probe=self._tuner.link_probe,
                agree=self._reducer.agree,
                local_steps=self._local_steps,
                step_seconds=self._step_seconds,
                overlap_share=self._tuner.overlap_share,
            )
            steps = PlannedSteps(self._optimizer, job, self._reducer.totals)
            if self._pinned:
                steps.pin(self._pinned)
            steps.start(self._saved)
            self._steps, self._saved, self._averaged = steps, None, {p.name for p in job.parameters}
        return self._steps

    def sync(self) -> None:
        """A collective that gives all ranks the same weights and buffers."""
        self._reducer.reshard()
        if self.is_local:
            with torch.inference_mode(False):
                self._start().sync()
        self.broadcast_differing()

    def broadcast_differing(self) -> None:
        """A collective that sends rank 0's weights and buffers where the ranks' differ."""
        if (module := self._module()) is not None:
            tensors = _model_sync.replicated_tensors(module, self._ignored)
            _model_sync.broadcast_differing(tensors, self._group)

    def _try_gradients(self, steps: PlannedSteps) -> None:
        if self._reducer.agree([self._optimizer_state().has_overflowed()])[0]:
            return  # One rank's scale is about to change, so try again after the next step.
        steps.replanner.hides_gradients = False
        if self._is_free and self._return_to_gradients(steps) and self._reducer.totals.reports:
            _report.log.info("the link is now fast enough to average every step's gradients.")

    def _return_to_gradients(self, steps: PlannedSteps) -> bool:
        """A collective that makes the replicas and their optimizers equal, if that can be done."""
        state = self._optimizer_state()
        if self._reducer.agree([not state.can_be_shared()])[0]:
            return False
        self._reducer.reshard()
        steps.send_all()
        self.broadcast_differing()
        steps.scale.rescale_moments()
        state.share()
        self._release_steps()
        self._set_local(False)
        self._tuner.restart()
        return True

    # Pins and checkpoints

    def current_plan(self) -> Plan | None:
        return self._pinned or (self._steps.replanner.plan if self._steps else None)

    def plan_for(self, codecs: Mapping[str, Codec]) -> Plan | None:
        """The plan with these codecs, if the user has asked for a number of local steps."""
        steps = self._local_steps or 1
        return Plan(steps, fragments_for(steps), codecs) if steps > 1 else None

    def allows(self, plan: Plan) -> bool:
        return self._local_steps in (None, plan.local_steps)

    def pin(self, plan: Plan | None) -> None:
        """Keeps to ``plan``, or with None to gradients. It is a collective between steps."""
        if plan is None:
            if self._steps and not self._return_to_gradients(self._steps):
                raise ValueError("the ranks' optimizers differ too much to average gradients")
            if self.is_local:  # No local step has been taken since the state was loaded.
                self._set_local(False)
                self._reducer.on_first_step = self._on_first_step
            self._pinned = None
            return
        if not self.allows(plan):
            raise ValueError(
                f"the plan has {plan.local_steps} local steps, and compress was given "
                f"{self._local_steps}"
            )
        self._pinned, self._is_free = plan, False
        if self._steps:
            self._steps.pin(plan)
        self._set_local(self.has_optimizer)

    def state(self) -> dict[str, Any] | None:
        """This rank's own state, or None while gradients are averaged."""
        if self._steps is None:
            return None if self._saved is None else dict(self._saved)
        scaler = self._reducer.scaler
        return self._steps.save() | {
            "place": [self._group.rank, self._group.size],
            "scaler": scaler.state_dict() if scaler else None,
            "schedule": self.scheduler.state_dict() if scaler and self.scheduler else None,
        }

    def check_state(self, state: Mapping[str, Any]) -> None:
        match state:
            case {"place": [int(rank), int(size)], "common": Mapping() as shared}:
                self._reducer.check_names(shared, "the state is")
            case _:
                raise DecodeError('the state is damaged: its entry "local" has another form')
        if (rank, size) != (self._group.rank, self._group.size):
            raise ValueError(
                f"the state has the local steps of rank {rank} of {size}, and this is rank "
                f"{self._group.rank} of {self._group.size}: load each rank's own state, or pass "
                "residuals=False"
            )

    def load(self, state: Mapping[str, Any] | None) -> None:
        """Resumes from ``state`` at the next step. With None, local steps begin afresh."""
        if self._steps is not None:
            self._steps.close()
        self._release_steps()
        self._saved = state
        if self._saved is None or not self.has_optimizer:
            return
        assert self._optimizer is not None
        self._set_local(True)
        if self._saved["scaler"] and self._reducer.scaler:
            self._reducer.scaler.load_state_dict(dict(self._saved["scaler"]))
        if self._saved["schedule"] and self.scheduler:
            self.scheduler.load_state_dict(self._saved["schedule"])
            rates = self.scheduler.get_last_lr()
            for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
