"""How ``auto`` chooses local steps: its rule, and runs between hosts whose link changes."""

import itertools
import time
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
import thinwire.torch
from ddp_models import batch, start
from frameworks import assert_same_on_all_ranks, digest, printed_lines
from ranks import DEADLINE, in_processes
from thinwire._bench import runner
from thinwire._core import CostModel
from thinwire._launch.hosts import Hosts, interface_bytes_sent
from thinwire.demo.model import ByteTransformer
from thinwire.torch._auto.link_wait import forecast_link_wait
from thinwire.torch._local.plan import Chooser, Conditions, Demand, Traffic
from thinwire.torch._local.replanner import Replanner
from thinwire.torch._report import Totals

STEP = 0.1


def demo_at(ratio, ranks=2, latency=1e-4, codec="auto"):
    named = dict(ByteTransformer(64).named_parameters())
    demands = [
        Demand(name, [tuple(p.shape)], tw.Codec(codec), False)
        if p.dim() == 2
        else Demand(name, [(1, len(p))], tw.Codec("none"), True)
        for name, p in named.items()
    ]
    link = CostModel(ranks, ranks)
    whole = sum(p.nbytes for p in named.values()) * 2 * (ranks - 1) / ranks
    link.bytes_per_second, link.latency = whole / (ratio * STEP), latency
    return Chooser(demands, 0, Traffic(ranks, ranks)), Conditions(link, STEP, 4e-10, 3e-11)


def plan_for(ratio, ranks=2, latency=1e-4, codec="auto", local_steps=None):
    """Returns the plan for the demo's model, and the share of the time that its rounds take."""
    chooser, conditions = demo_at(ratio, ranks, latency, codec)
    plan = chooser.choose(conditions, local_steps)
    seconds = chooser.bytes_of(plan) / conditions.link.bytes_per_second + plan.fragments * latency
    return plan, seconds / (plan.local_steps * STEP)


def kinds(plan):
    return {codec.name.partition(":")[0] for name, codec in plan.codecs.items() if "qkv.w" in name}


@pytest.mark.parametrize(
    ("ratio", "ranks", "latency"), list(itertools.product((20, 400, 40_000), (2, 8), (1e-4, 0.3)))
)
def test_every_plan_hides_its_link(ratio, ranks, latency):
    plan, share = plan_for(ratio, ranks, latency)
    assert share <= 0.85
    assert plan.stride * STEP >= 3 * latency


def test_slower_links_get_lower_ranks_and_then_longer_intervals():
    plans = [plan_for(ratio)[0] for ratio in (20, 400, 4000, 40_000)]
    assert [kinds(plan) for plan in plans[1:]] == [{"lowrank"}] * 3
    assert "lowrank" not in kinds(plans[0])
    assert plans[1].local_steps <= 9 < plans[2].local_steps < plans[3].local_steps
    assert plan_for(400)[1] > 0.6  # It uses the link that it has.


def test_a_plan_keeps_to_what_the_user_has_fixed():
    exact, share = plan_for(400, codec="auto:error=0")
    assert ({codec.name for codec in exact.codecs.values()}, share <= 0.85) == ({"none"}, True)
    fixed, share = plan_for(400, codec="int8")
    assert (kinds(fixed), 0.5 <= share <= 0.85) == ({"int8"}, True)
    assert plan_for(400, local_steps=10)[0].local_steps == 10
    assert kinds(plan_for(400, local_steps=100)[0]) == {"eden4"}


def test_neither_a_ranks_pause_nor_a_burst_is_taken_for_a_change_of_the_link():
    chooser, conditions = demo_at(400)
    [group] = tw.local_groups(1)
    with group:
        replanner = Replanner(chooser, group, None, torch.device("cpu"), Totals(), list, None, 0.5)
        replanner._probed_rate = rate = conditions.link.bytes_per_second
        replanner._choose(conditions)
        plan = replanner.plan
        nbytes = chooser.bytes_of(plan) / plan.fragments
        for pause in (120, 0, 0, 0, 0, 0, 0, 0):
            replanner.record(STEP, [nbytes / rate, nbytes / rate + pause], nbytes)
        assert replanner.plan == plan
        for _ in range(8):
            replanner.record(STEP, [nbytes / rate / 1.8] * 2, nbytes)
        assert replanner.plan == plan
        replanner.record(STEP, [10 * nbytes / rate] * 2, nbytes)
        assert replanner.decision.bytes_per_second == pytest.approx(rate / 10, rel=0.01)


def overlap_share_with_accumulation(rank):
    model = start(lambda: nn.Linear(64, 64))
    handle = thinwire.torch.compress(model)
    for step in range(5):
        time.sleep(0.4)  # Stands for the batches before the last.
        model(batch(step, rank, (4, 64))).sum().backward()
    return handle._active.tuner.overlap_share


def test_the_way_back_to_gradients_counts_only_the_overlap_that_was_measured():
    assert max(in_processes(2, overlap_share_with_accumulation)) < 0.5
    link, gradients = demo_at(6)[1].link, [(10**5, "float32", tw.Codec("auto"))] * 33
    group = types.SimpleNamespace(size=2, host_count=2)
    assert forecast_link_wait(group, link, gradients, STEP, 0.55).is_hidden
    assert forecast_link_wait(group, link, gradients, STEP, 0.05).is_long


def follow_the_link(group):
    """The first gradients alone would take 80 s of the slow link."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(1024, 2048), nn.Tanh(), nn.Linear(2048, 1024))
    model = DistributedDataParallel(module, init_sync=False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    thinwire.torch._report.log.setLevel("INFO")
    handle, steps = thinwire.torch.compress(model, optimizer=optimizer), itertools.count()

    def train_until(condition, pause=0.0):
        deadline = time.monotonic() + DEADLINE
        while not condition(handle.decision):
            assert time.monotonic() < deadline, handle.decision
            optimizer.zero_grad()
            x = batch(next(steps), group.rank, (4, 1024))
            (model(x) - x).square().mean().backward()
            time.sleep(pause)
            optimizer.step()

    with printed_lines() as lines:
        train_until(lambda decision: decision and handle.stats()["steps"] >= 6)
    assert handle.decision.local_steps > 1
    assert interface_bytes_sent() < 500_000
    assert group.rank or "local steps; updates" in lines[0]

    runner.emit({"rate": 10**10})
    train_until(lambda decision: decision and decision.local_steps == 1, pause=0.15)
    assert_same_on_all_ranks(digest(model))

    runner.emit({"rate": 8 * 10**6})
    train_until(lambda decision: decision and decision.local_steps > 1)
    handle.sync()
    assert_same_on_all_ranks(digest(model))
    dist.barrier()


@pytest.mark.usefixtures("namespaces")
def test_auto_takes_local_steps_only_while_the_link_is_slow():
    hosts = Hosts(2, 400_000)
    runner.run(follow_the_link, hosts=hosts, backend="gloo", on_event=lambda it: hosts.cap(**it))
