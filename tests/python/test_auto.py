"""The codec ``auto``, in real jobs. Links are so slow or fast that no timing can tip the choice."""

import copy
import io
import json
import logging
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import thinwire as tw
import thinwire.torch
from ddp_models import Network, fingerprint, gradients, mean_gradients, plain_loss, start
from ranks import in_processes, squared_error
from thinwire._hosts import Hosts, HostsUnavailableError
from thinwire._launch import launch
from thinwire.torch import _auto

MATRICES = {"first.weight", "second.weight", "branch.weight"}
SLOW, FAST = 4 * 10**6, 10**10


def step(model, number, pause=0.0):
    model.zero_grad()
    loss = plain_loss(model, number, dist.get_rank())
    time.sleep(pause)  # Stands for computing.
    loss.backward()


def on_hosts(count, body, *arguments, on_word=None):
    """Each rank's ``body(*arguments)``, behind slow links. ``on_word`` hears what rank 0 prints."""
    try:
        hosts = Hosts(count, SLOW)
    except HostsUnavailableError as error:
        pytest.skip(str(error))
    results = {}

    def hear(rank, line):
        if isinstance(said := json.loads(line), dict):
            results[rank] = said["result"]
        elif rank == 0:
            on_word(hosts, said)

    code = (
        f"import json, os, {__name__} as t\n"
        f"print(json.dumps(dict(result=t.{body.__name__}(*{arguments!r}))), flush=True)\n"
        "t.dist.barrier(); os._exit(0)"
    )
    with hosts:
        variables = {"PYTHONPATH": str(Path(__file__).parent), "TORCH_CPP_LOG_LEVEL": "ERROR"}
        command = [sys.executable, "-c", code]
        assert launch(command, count, hosts=hosts, environment=variables, on_output=hear) == 0
    return [results[rank] for rank in range(count)]


def following_the_link():
    model = start()
    handle, seen = thinwire.torch.compress(model), []

    def until(reached, pause=0.1):
        for _ in range(200):
            step(model, handle.stats()["steps"], pause)
            if handle.stats()["steps"] > 5 and reached(handle.decision):
                seen.append([handle.decision.step, handle.decision.codecs])
                return handle.decision
        raise AssertionError(handle.decision)

    slow = until(lambda decision: True, pause=0)  # So that the wait is most of a step.
    assert 0.5 < 8 * slow.bytes_per_second / SLOW < 1.5
    assert slow.alternatives["none"] > 5 * slow.step_seconds
    assert slow.over_budget == ("eden1",)
    assert "3 as eden2" in str(slow)

    print(FAST, flush=True)
    _auto._PATIENCE_IF_SURPRISED = 1  # A review of so slow a link takes seconds.
    until(lambda decision: decision.step > slow.step)
    _auto._PATIENCE = 1  # On a busy machine it may take a second look to see how fast the link is.
    fast = until(lambda decision: set(decision.codecs.values()) <= {"none", "bf16", "int8"})
    assert 8 * fast.bytes_per_second > 20 * SLOW
    _auto._PATIENCE = 1e9  # From here on, only a surprise can bring a review.
    until(lambda decision: handle.stats()["steps"] >= decision.step + 5)  # It knows the usual wait.
    print(SLOW, flush=True)
    until(lambda decision: 8 * decision.bytes_per_second < 2 * SLOW)
    return seen, hash(tuple(map(float, model.module.first.weight.grad.flatten())))


def test_it_follows_a_link_that_changes_and_all_ranks_agree():
    first, second = on_hosts(2, following_the_link, on_word=Hosts.cap)
    assert first == second
    slow, *_, slow_again = (codecs for _, codecs in first[0])
    assert slow == slow_again == dict.fromkeys(MATRICES, "eden2")


def keeping_to_budgets():
    model = start()
    twin = copy.deepcopy(model.module)
    budgets = {"first.*": "auto:error=0.02", "branch.*": "int4"}
    handle = thinwire.torch.compress(model, tw.policy.per_tensor(budgets, otherwise="auto"))
    for number in range(2):
        step(model, number)
    exact = mean_gradients(twin, lambda m, rank: plain_loss(m, 1, rank))
    errors = {n: squared_error(g, exact[n]) for n, g in gradients(model.module).items()}
    assert 1e-3 < errors["first.weight"] < 0.02 < errors["second.weight"] < 0.15
    assert errors["first.bias"] < 1e-10
    assert handle.codecs["branch.weight"].name == "int4"
    return handle.decision.codecs


def test_three_ranks_keep_to_each_budget_of_a_policy():
    expected = {"first.weight": "eden4", "second.weight": "eden3"}
    assert on_hosts(3, keeping_to_budgets) == [expected] * 3


def sharded():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = fully_shard(Network())
    handle = thinwire.torch.compress(model, weight_codec="eden4")
    for number in range(2):
        step(model, number)
    assert handle.decision.overlap_seconds == 0
    return {name: handle.codecs[name].name for name in MATRICES}


def test_fsdp_on_a_slow_link():
    assert on_hosts(2, sharded) == [dict.fromkeys(MATRICES, "eden2")] * 2


def with_time_to_spare(rank):
    model = start()
    twin = copy.deepcopy(model.module)
    handle, heard = thinwire.torch.compress(model), io.StringIO()
    logging.basicConfig(stream=heard, level=logging.INFO)
    assert handle.decision is None
    generator = torch.get_rng_state()
    for number in range(6):
        step(model, number, pause=1)
    assert torch.get_rng_state().equal(generator)
    assert "3 as none" in heard.getvalue()
    assert "auto" not in handle.group.state_dict()["streams"]
    exact = mean_gradients(twin, lambda m, r: plain_loss(m, 5, r))
    torch.testing.assert_close(gradients(model.module), exact)
    return handle.decision


def test_nothing_is_compressed_where_the_link_costs_nothing():
    first, second = in_processes(2, with_time_to_spare)
    assert first == second
    assert first.codecs == dict.fromkeys(MATRICES, "none")
    assert first.compute_seconds >= 1


PINNED = {"first.weight": "eden2", "second.weight": "int8", "branch.weight": "eden4"}


def training(rank, codec, pin, steps, checkpoint):
    model = start()
    optimizer = torch.optim.AdamW(model.parameters())
    handle = thinwire.torch.compress(model, codec)
    parts = model, optimizer, handle
    if pin:
        assert handle.pin(pin) == pin
    if checkpoint:
        states = torch.load(io.BytesIO(checkpoint), weights_only=True)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    for number in steps:
        step(model, number)
        optimizer.step()
    assert handle.decision is None
    torch.save([part.state_dict() for part in parts], file := io.BytesIO())
    return file.getvalue(), fingerprint(model.state_dict())


def test_a_pinned_run_equals_one_with_those_codecs_and_resumes_bit_for_bit():
    (_, fixed), _ = in_processes(2, training, tw.policy.per_tensor(PINNED), None, range(8), None)
    (saved, _), _ = in_processes(2, training, "auto", PINNED, range(4), None)
    resumed = in_processes(2, training, "auto", None, range(4, 8), saved)
    assert [weights for _, weights in resumed] == [fixed] * 2


def loading_a_pin(rank, codec):
    donor, handle = (thinwire.torch.compress(start(), c) for c in ("auto", codec))
    donor.pin(PINNED)
    with pytest.warns(UserWarning, match=f"pins .* more than {codec}.*choose afresh"):
        handle.load_state_dict(donor.state_dict())
    assert "pinned" not in handle.state_dict()


@pytest.mark.parametrize(("ranks", "codec"), [(3, "auto"), (2, "auto:error=0")])
def test_a_saved_pin_gives_way_to_the_budget(ranks, codec):
    in_processes(ranks, loading_a_pin, codec)


def with_a_budget_that_shrinks():
    model, budgets, used = start(), [0.2, 0.19, 0.18, 0.036, 0.036, 0, 0], []
    handle = thinwire.torch.compress(model, lambda _: f"auto:error={budgets[len(used)]}")
    probes, measure = [], handle._tuner._gauge.measure
    handle._tuner._gauge.measure = lambda **how: probes.append(len(used) + 1) or measure(**how)
    for number in range(len(budgets)):
        step(model, number)
        used.append(handle.codecs["first.weight"].name)
    return used, probes


def test_a_new_budget_holds_at_once_and_needs_no_new_probe():
    used = ["auto:error=0.2", "eden2", "eden2", "auto:error=0.036", "eden3", "auto:error=0", "none"]
    assert on_hosts(2, with_a_budget_that_shrinks) == [[used, [1, 5]]] * 2


def pinning_midway(rank):
    model = start()
    handle = thinwire.torch.compress(model)
    with pytest.raises(ValueError, match="chosen nothing yet"):
        handle.pin()
    with pytest.raises(ValueError, match="has no 'other'"):
        handle.pin({"other": "int8"})
    with pytest.raises(TypeError, match="by parameter name"):
        handle.pin("int8")
    with pytest.raises(ValueError, match="did you mean 'int8'"):
        handle.pin({"first.weight": "int88"})
    assert "pinned" not in handle.state_dict()
    for number in range(3):
        step(model, number)
    decision, pinned = handle.decision, handle.pin()
    assert pinned == decision.codecs == handle.state_dict()["pinned"]
    for number in range(8):
        step(model, number)
    assert handle.decision is decision
    assert {name: handle.codecs[name].name for name in MATRICES} == pinned
    return pinned


def test_pinning_keeps_the_latest_choice():
    first, second = in_processes(2, pinning_midway)
    assert first == second


def running_out_of_data(rank):
    _auto._PATIENCE = 0  # So that reviews also come while rank 0 has no forward pass.
    model = start()
    handle = thinwire.torch.compress(model)
    with model.join():
        for number in range(2 + 60 * rank):
            step(model, number, pause=0.01)
    return handle.decision


def test_a_rank_that_has_run_out_of_data_still_takes_part():
    first, second = in_processes(2, running_out_of_data)
    assert first == second
    assert first.step > 5


class Polls:
    """Stands in for the gauge of a rank that is alone."""

    def start_largest(self, own):
        return lambda: own


def steps_until_due(waits, review_seconds=0.1, usual_wait=None):
    watch = _auto.Watch(Polls(), 0.1, review_seconds, usual_wait)
    return next((n for n, wait in enumerate(waits, 1) if watch.is_due(wait)), None)


def test_reviews_come_rarely_and_sooner_after_a_lasting_surprise():
    assert steps_until_due([0.01] * 300) in (201, 202)
    assert steps_until_due([0.01] * 50 + [0.5] + [0.01] * 50) is None
    assert steps_until_due([0.01] * 50 + [0.5] * 50) == 53
    assert steps_until_due([0.05] * 50 + [0.0] * 50) == 53
    assert steps_until_due([0.01] * 3 + [0.05] * 50, review_seconds=1) is None
    assert steps_until_due([0.0] * 50, usual_wait=0.05) in (11, 12)


def test_elsewhere_it_is_int8_or_exact():
    x = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    assert tw.encode(x, "auto") == tw.encode(x, "auto:error=0.5") == tw.encode(x, "int8")
    assert tw.encode(x, "auto:error=0") == tw.encode(x, "none")
    assert [str(tw.Codec(c)) for c in ("auto:error=0.15", "auto:error=1e-2")] == [
        "auto",
        "auto:error=0.01",
    ]
