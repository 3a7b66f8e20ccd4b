"""How ``auto`` judges the error that a run and each of its gradients can bear."""

import math

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import thinwire as tw
import thinwire.torch
from ddp_models import Network, batch, start
from frameworks import printed_lines
from ranks import in_processes
from test_auto import MATRICES, SLOW, SimulatedLink
from thinwire.torch._auto import budget
from thinwire.torch._auto.sensitivity import Sensitivities


def slopes_of(curve, steps, noise=0.01):
    """Returns the slope that is estimated at each review of one rank's noisy losses."""
    trend, random, slopes = budget.LossTrend(), np.random.default_rng(0), {}
    for step in range(1, steps + 1):
        trend.add(torch.tensor(curve(step) * (1 + noise * random.standard_normal())))
        if trend.end_step():
            trend.review(list)
            slopes[step] = trend.slope
    return slopes


@pytest.mark.parametrize("exponent", [0.05, 0.2, 0.4])
def test_the_slope_of_a_power_law_is_its_exponent(exponent):
    slopes = slopes_of(lambda step: 7 * step**-exponent, 512)
    assert slopes[512] == pytest.approx(exponent, rel=0.1)
    assert slopes[128] == pytest.approx(exponent, rel=0.2)


@pytest.mark.parametrize(
    "curve",
    [
        lambda step: 1.4 - step / 250,
        lambda step: 0.3 + 1 / (1 + math.exp((step - 120) / 20)),
        lambda step: 1 + step / 100,
        lambda step: -1 / step,
        lambda step: math.nan,
    ],
    ids=["linear", "plateau", "rising", "negative", "nan"],
)
def test_a_loss_that_has_not_settled_gets_little_more_error(curve):
    assert min(slopes_of(curve, 192).values()) >= 0.25


def test_a_loss_that_stays_flat_is_trusted_in_the_end():
    slopes = slopes_of(lambda step: 2.0, 256, noise=0.001)
    assert slopes[192] >= 0.25
    assert slopes[256] < 0.02


def test_one_overflow_does_not_hide_the_trend():
    assert slopes_of(lambda step: math.inf if step == 100 else step**-0.1, 128)[128] < 0.15


@pytest.mark.parametrize("column", [100, 447, 700])
def test_an_outlier_is_seen_in_any_column(column):
    sensitivities, gradient = Sensitivities(), torch.ones(768, 768)
    gradient[:, column] = 100
    sensitivities.record("weight", gradient)
    assert sensitivities.measure(["weight"])[0] > 4


def test_sensitivity_follows_the_shortening_of_adams_steps():
    generator, scales = torch.Generator().manual_seed(0), torch.ones(256)
    scales[::64] = 30  # Outlier columns, as pretrained transformers have.
    sensitivities, shortenings = Sensitivities(), []
    for name, scale in {"even": 1, "outliers": scales}.items():
        gradients = torch.randn(64, 16, 256, generator=generator) * scale
        coded = torch.from_numpy(tw.decode(tw.encode(gradients, "eden3", seed=0)))
        exact, noisy = gradients.square().sum(0), coded.square().sum(0)
        shortenings.append(float(1 - (exact / noisy.sqrt()).sum() / exact.sqrt().sum()))
        for gradient in gradients:
            sensitivities.record(name, gradient)
    sensitivities.record("zero", torch.zeros(4, 256))
    sensitivities.record("short", torch.ones(10, 10).T)
    even, outliers, *others = sensitivities.measure(["even", "outliers", "zero", "short", "unseen"])
    assert even == pytest.approx(1, abs=0.05)
    assert outliers == pytest.approx(shortenings[1] / shortenings[0], rel=0.15)
    assert outliers > 5
    assert others == [1, 1, 1]


class WithLoss(Network):
    """Returns a loss that follows a curve, or with none a vector that is no loss."""

    def __init__(self, curve):
        super().__init__()
        self.curve, self.step = curve, 0

    def forward(self, x):
        self.step += 1
        loss = super().forward(x)
        return loss[None] if self.curve is None else loss - loss.detach() + self.curve(self.step)


def budget_after_64_steps(rank, curve, observed=None):
    model = start(lambda: WithLoss(curve))
    handle = thinwire.torch.compress(model)
    link = SimulatedLink(handle, SLOW)
    with printed_lines() as lines:
        for step in range(1, 65):
            link.now += 0.1
            model.zero_grad()
            loss = model(batch(step, rank))
            if observed:
                handle.observe_loss(torch.tensor(observed(step)))
            loss.backward()
    return handle.decision, lines


def train_on_several_curves(rank):
    def settling(step):
        return 3 + 1 / step

    cases = [(settling,), (lambda step: 1.4 - step / 80,), (None,), (None, settling)]
    return [budget_after_64_steps(rank, *case) for case in cases]


def test_auto_compresses_more_only_once_the_loss_has_settled():
    first, second = in_processes(2, train_on_several_curves)
    assert [decision for decision, _ in first] == [decision for decision, _ in second]
    assert not any(lines for _, lines in second)
    (settled, lines), (falling, _), (unknown, advice), (observed, no_advice) = first
    assert settled.codecs == observed.codecs == dict.fromkeys(MATRICES, "eden2")
    assert falling.error_budget == unknown.error_budget == 0.02
    assert {*falling.codecs.values(), *unknown.codecs.values()} <= {"int8", "eden4"}
    assert 2 <= len(lines) <= 6
    assert lines[-1].startswith("thinwire: link 4 Mbit/s; gradients 3 as eden2, 13.1 times smaller")
    assert "observe_loss" in advice[0]
    assert "observe_loss" not in "".join(lines + no_advice)


def resume_a_settled_run(rank, folder):
    def train(steps, load=None):
        handle = thinwire.torch.compress(model := start(lambda: WithLoss(lambda t: 3 + 1 / t)))
        link = SimulatedLink(handle, SLOW)
        if load:
            load(handle)
            model.module.step = 64
        for _ in range(steps):
            link.now += 0.1
            model(batch(0, rank)).backward()
        return handle

    settled = train(64)
    dcp.save({"thinwire": settled}, checkpoint_id=folder)
    loads = (
        lambda handle: handle.load_state_dict(settled.state_dict()),
        lambda handle: dcp.load({"thinwire": handle}, checkpoint_id=folder),
    )
    return [it.decision.error_budget for it in (settled, *(train(1, load) for load in loads))]


def test_a_resumed_run_keeps_its_error_budget(tmp_path):
    assert in_processes(2, resume_a_settled_run, tmp_path) == [pytest.approx([0.15] * 3)] * 2


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict(
            {name: nn.Linear(256, 256) for name in ("a", "even", "odd", "z")}
        )

    def forward(self, x):
        scales = torch.ones(256).index_fill(0, torch.tensor([3]), 300)
        inputs = {name: x * scales if name == "odd" else x for name in self.layers}
        return sum((layer(inputs[name]) * x.flip(0)).sum() for name, layer in self.layers.items())


def train_with_outliers(rank):
    handle = thinwire.torch.compress(model := start(TwoInputs))
    link = SimulatedLink(handle, SLOW)
    for step in range(12):
        link.now += 0.1
        model(batch(step, rank, (64, 256))).backward()
        model.zero_grad()
    return handle.decision.codecs


def test_a_gradient_with_outliers_gets_a_milder_codec():
    codecs = in_processes(2, train_with_outliers)[0]
    assert codecs.pop("layers.odd.weight") == "int8"
    assert set(codecs.values()) == {"eden4"}
