"""Tells the user which plan of local steps is in use, and why."""

from thinwire._core import Codec
from thinwire.torch import _report
from thinwire.torch._auto.decision import Decision
from thinwire.torch._local.plan import Chooser, Conditions, Plan, differ

_NOTABLE_CHANGE = 1.5


def explain(
    plan: Plan, chooser: Chooser, conditions: Conditions | None, steps: int, gradient_wait: float
) -> Decision:
    """``gradient_wait`` is how long a step would wait for compressed gradients."""
    exact = dict.fromkeys(plan.codecs, Codec("none"))
    whole, sent = chooser.traffic.of_demands(chooser.demands, exact), chooser.bytes_of(plan)
    step = rate = latency = sending = 0.0
    if conditions:
        link, step = conditions.link, conditions.step_seconds
        rate, latency = link.bytes_per_second, link.latency
        sending = (sent / rate + plan.fragments * latency) / plan.local_steps
    return Decision(
        step=steps,
        codecs={name: codec.name for name, codec in plan.codecs.items()},
        bytes_per_second=rate,
        latency_seconds=latency,
        compute_seconds=step,
        overlap_seconds=plan.stride * step,
        step_seconds=max(step, sending),
        alternatives={"gradients": step + gradient_wait} if conditions else {},
        over_budget=(),
        error_budget=0,
        loss_slope=0,
        saving=whole * plan.local_steps / sent,
        uncompressed_seconds=step + latency + whole / rate if conditions else 0,
        local_steps=plan.local_steps,
        fragments=plan.fragments,
    )


class Headlines:
    """Prints the first decision, and later ones that send notably more or less."""

    def __init__(self) -> None:
        self._saving = 0.0

    def show(self, decision: Decision) -> None:
        if not self._saving or differ(decision.saving, self._saving, _NOTABLE_CHANGE):
            self._saving = decision.saving
            _report.log.info("%s", decision._headline())
