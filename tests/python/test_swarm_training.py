"""Tests the PyTorch frontend of a swarm, against plain PyTorch on one model."""

import collections
import copy
import time

import pytest
import torch
from torch import nn

import thinwire as tw
from ranks import eventually, in_threads
from swarm_models import (  # noqa: F401
    await_round,
    backward,
    batch,
    flat,
    frozen_heap,
    long_peer_timeouts,
    network,
    one_thread,
    own_state,
    progress_of,
    reloaded,
)
from swarms import SECRET, map_in_threads, swarm_of
from thinwire.policy import by_role, by_size, observe
from thinwire.torch import CollaborativeOptimizer, DiLoCo, TrainingAverager
from thinwire.torch._local import diloco as diloco_module

pytestmark = pytest.mark.usefixtures("one_thread", "long_peer_timeouts", "frozen_heap")


def test_policies_encode_as_many_parts_with_each_codec_as_in_hivemind():
    """The expected counts come from hivemind's own test of policies in training."""
    seen = collections.defaultdict(list)

    def counted(codec, name):
        return observe(codec, lambda info, _: seen[name].append(info.part_size))

    half, exact = counted("fp16", "fp16"), counted("none", "none")
    gradient = by_size(1000, half, counted("uniform8", "uniform8"))
    policy = by_role(parameter=half, gradient=gradient, otherwise=exact)
    state_policy = by_size(500, counted("none", "small"), counted("fp16", "large"))
    with swarm_of(2) as peers:
        averagers = []
        for peer in peers:
            shapes = [(), 1, 100, 1000, 5000, 10000]
            optimizer = torch.optim.Adam([nn.Parameter(torch.randn(shape)) for shape in shapes])
            options = {"codec": policy, "state_codec": state_policy, "part_bytes": 5000}
            averagers.append(
                TrainingAverager(
                    optimizer, peer, gradients=True, statistics=["exp_avg"], group_size=2, **options
                )
            )
        map_in_threads(TrainingAverager.step, averagers)
        assert seen == {"uniform8": [5000] * 4, "fp16": [2500] * 13, "none": [1250] * 16}
        seen.clear()
        assert averagers[1].download_state()
        assert seen == {"large": [None] * 9, "small": [None] * 15}


def test_the_averager_averages_weights_gradients_statistics_and_extra_tensors():
    models = [network(seed) for seed in range(2)]
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    extras = [[torch.randn(3), torch.tensor(seed)] for seed in range(2)]

    def tensors(i):
        weight = models[i][0].weight
        return [
            weight.detach(),
            weight.grad,
            optimizers[i].state[weight]["exp_avg_sq"],
            extras[i][0],
        ]

    for i in range(2):
        backward(models[i], batch(i))
        optimizers[i].step()
    exact = [(a + 3 * b) / 4 for a, b in zip(tensors(0), tensors(1), strict=True)]
    with swarm_of(2) as peers:
        options = {"gradients": True, "statistics": ["exp_avg_sq"]}
        averagers = [
            TrainingAverager(optimizers[i], peers[i], extra_tensors=extras[i], **options)
            for i in range(2)
        ]
        map_in_threads(TrainingAverager.step, averagers, [1, 3])
        for i in range(2):
            torch.testing.assert_close(tensors(i), exact)
            assert extras[i][1] == i

        for averager, model, change in zip(averagers, models, (2, 4), strict=True):
            model[0].weight.data += change
            averager.start()
            model[0].weight.data += 10 * change
        map_in_threads(TrainingAverager.finish, averagers)
        torch.testing.assert_close(models[1][0].weight.data, exact[0] + 3 + 40)


@pytest.mark.parametrize(
    ("make", "statistic"),
    [
        (lambda p: torch.optim.AdamW(p, weight_decay=0.5), "exp_avg"),
        (lambda p: torch.optim.Adam(p, weight_decay=0.5), "exp_avg_sq"),
        (lambda p: torch.optim.NAdam(p), "exp_avg"),
        (lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.5), "momentum_buffer"),
    ],
)
def test_creating_optimizer_statistics_early_does_not_change_training(make, statistic):
    models = [network(), network()]
    optimizers = [make(model.parameters()) for model in models]
    with swarm_of(1) as [peer]:
        TrainingAverager(optimizers[0], peer, statistics=[statistic])
        with pytest.raises(ValueError, match=statistic):
            TrainingAverager(optimizers[0], peer, statistics=["nonsense"])
    for model, optimizer in zip(models, optimizers, strict=True):
        for step in range(3):
            backward(model, batch(step))
            optimizer.step()
    assert flat(models[0]).equal(flat(models[1]))


def adam(model):
    optimizer = torch.optim.AdamW(model.named_parameters(), 0.02)
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)


def make_collaborative(peer, model, **options):
    optimizer, scheduler = adam(model)
    return CollaborativeOptimizer(
        optimizer, peer, scheduler=scheduler, **{"target_batch_size": 40} | options
    )


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.1}, {"average_state_every": 2}])
def test_collaboration_equals_one_large_batch(options):
    def train(index, optimizer, model):
        epochs = [[]]
        while optimizer.epoch < 6:
            size = 3 + 4 * index + len(epochs[-1]) % 3
            epochs[-1].append(data := batch(1000 * index + sum(map(len, epochs)), size))
            backward(model, data)
            if optimizer.step(batch_size=size):
                epochs.append([])
        return epochs

    with swarm_of({}, {}, {"kind": "client"}) as peers:
        models = [network() for _ in peers]
        optimizers = [
            make_collaborative(peer, model, **options)
            for peer, model in zip(peers, models, strict=True)
        ]
        histories = map_in_threads(train, range(3), optimizers, models)
    optimizer, scheduler = adam(reference := network())
    for epoch in range(6):
        batches = [data for history in histories for data in history[epoch]]
        backward(reference, [torch.cat(column) for column in zip(*batches, strict=True)])
        nn.utils.clip_grad_norm_(reference.parameters(), options.get("max_grad_norm", 1e9))
        optimizer.step()
        scheduler.step()
    assert all(flat(model).equal(flat(models[0])) for model in models)
    torch.testing.assert_close(flat(models[0]), flat(reference), atol=2e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options",
    [
        {"codec": "eden2"},
        {"codec": "lowrank:rank=1"},
        {"delayed": True},
        {
            "local_updates": True,
            "codec": "int8",
            "statistics": ["exp_avg"],
            "average_state_every": 3,
        },
        {"local_updates": True, "delayed": True},
    ],
)
def test_every_mode_learns_and_a_newcomer_catches_up(options, dtype):
    def train(index, optimizer, model, epochs):
        for step in range(10**6):
            if optimizer.epoch >= epochs:
                return
            backward(model, batch(10**6 * index + step))
            optimizer.step()

    def join(peer, seed):
        model = network(seed).to(dtype)
        inner = torch.optim.Adam(model.parameters(), 0.02)
        return CollaborativeOptimizer(
            inner, peer, target_batch_size=32, batch_size=8, **options
        ), model

    with swarm_of(3) as peers:
        optimizers, models = map(list, zip(*map(join, peers[:2], range(2)), strict=True))
        before = backward(models[0], batch(0, 500))
        map_in_threads(train, range(2), optimizers, models, [30] * 2)
        await_round(peers[2], 30)
        newcomer, model = join(peers[2], 2)
        assert newcomer.epoch == 30
        map_in_threads(train, range(3), [*optimizers, newcomer], [*models, model], [60] * 3)
        assert len(newcomer.last_round.contributors) == 3
    assert backward(model, batch(0, 500)) < 0.15 * before
    if options.get("local_updates") and options.get("delayed"):  # Each has trained further.
        assert all(
            map(
                torch.equal,
                own_state(newcomer)["held"].values(),
                own_state(optimizers[0])["held"].values(),
            )
        )
    else:
        assert all(flat(model).equal(flat(other)) for other in models)


def test_gradients_survive_a_failed_round_and_non_finite_ones_are_dropped(caplog):
    with swarm_of(2) as peers:
        models = [network(), network()]

        def join(i):
            inner = torch.optim.SGD(models[i].parameters(), 0.5)
            return CollaborativeOptimizer(
                inner, peers[i], target_batch_size=8, batch_size=8, quorum=2, timeout=0.5
            )

        def step(i, optimizer):
            backward(models[i], batch(i + 1))
            while not optimizer.step():  # Matchmaking timed out before the other peer came.
                backward(models[i], nan_batch)
            return optimizer.epoch

        first, nan_batch = join(0), (batch(5)[0], torch.full((8, 2), torch.nan))
        backward(models[0], batch(0))
        assert not first.step()
        assert "found no group" in caplog.text
        backward(models[0], nan_batch)
        assert (first.step(), first.samples) == (False, 8)
        assert map_in_threads(step, range(2), [first, join(1)]) == [1, 1]
    backward(
        reference := network(),
        [torch.cat(column) for column in zip(*map(batch, range(3)), strict=True)],
    )
    torch.optim.SGD(reference.parameters(), 0.5).step()
    torch.testing.assert_close(flat(models[0]), flat(reference))


def test_another_model_is_refused_before_anything_is_overwritten():
    with swarm_of(2) as peers:
        optimizer = make_collaborative(peers[0], model := network(), target_batch_size=1)
        backward(model, batch(0))
        assert optimizer.step(batch_size=8)
        await_round(peers[1], 1)
        other = network(1)
        other[2] = nn.Linear(16, 3)
        before = flat(other)
        with pytest.raises(tw.MismatchError, match=r"'2.weight' is \[3, 16\] here, and \[2, 16\]"):
            make_collaborative(peers[1], other)
        assert flat(other).equal(before)
        assert [bool(it.progress) for it in peers[1].peers() if it.id == peers[1].id] == [False]


def test_collaboration_resumes_from_a_checkpoint():
    def run(model, steps, state=None):
        with (
            tw.Swarm("test", SECRET) as peer,
            make_collaborative(peer, model, batch_size=16) as optimizer,
        ):
            if state:
                optimizer.load_state_dict(state)
            for step in steps:
                backward(model, batch(step))
                optimizer.step()
            return reloaded(optimizer.state_dict()), optimizer.epoch

    assert run(unbroken := network(), range(20))[1] == 6
    state, _ = run(model := network(), range(7))
    assert run(model, range(7, 20), state)[1] == 6
    assert flat(model).equal(flat(unbroken))


def reference_diloco(peers, steps, sync_every, fragments, overlap):
    """Computes DiLoCo from the papers' formulas. ``fragments`` holds lists of parameter indices."""
    models = [network() for _ in range(peers)]
    inner = [torch.optim.AdamW(model.parameters(), 0.01) for model in models]
    own = [[p.data for p in model.parameters()] for model in models]
    common = [x.clone() for x in own[0]]
    velocity = [torch.zeros_like(x) for x in common]
    interval, sent = sync_every // len(fragments), {}

    def apply_outer_step(step):
        for i, snapshots in sent.pop(step - overlap, {}).items():
            gradient = common[i] - sum(snapshots) / peers
            velocity[i] = 0.9 * velocity[i] + gradient
            common[i] -= 0.7 * (gradient + 0.9 * velocity[i])
            for each, snapshot in zip(own, snapshots, strict=True):
                each[i].copy_(common[i] + each[i] - snapshot)

    for step in range(1, steps + 1):
        for peer in range(peers):
            backward(models[peer], batch(1000 * peer + step))
            inner[peer].step()
        apply_outer_step(step)
        if step % interval == 0:
            fragment = fragments[(step // interval - 1) % len(fragments)]
            sent[step] = {i: [each[i].clone() for each in own] for i in fragment}
            apply_outer_step(step)
    return [flat(model) for model in models]


def diloco(peers, model, **options):
    return DiLoCo(torch.optim.AdamW(model.parameters(), 0.01), peers, **{"sync_every": 6} | options)


def inner_steps(index, optimizer, model, steps):
    for step in steps:
        backward(model, batch(1000 * index + step))
        optimizer.step()
    return flat(model)


@pytest.mark.parametrize("in_swarm", [False, True])
@pytest.mark.parametrize(
    ("fragments", "overlap"), [([[0, 1, 2, 3]], 0), ([[0], [1, 2, 3]], 2), ([[0], [1], [2, 3]], 2)]
)
def test_diloco_follows_its_formulas(in_swarm, fragments, overlap):
    options = {"fragments": len(fragments), "overlap_steps": overlap, "outer_momentum": 0.9}

    def train(index, optimizer, model):
        result = inner_steps(index, optimizer, model, range(1, 26))
        optimizer.outer_step()
        return result, flat(model)

    def in_group(group):
        model = network(seed=group.rank)
        return train(group.rank, diloco(group, model, **options), model)

    if in_swarm:
        with swarm_of(3) as peers:
            models = [network() for _ in peers]
            optimizers = [
                diloco(peer, model, **options) for peer, model in zip(peers, models, strict=True)
            ]
            results = map_in_threads(train, range(3), optimizers, models)
    else:
        results = in_threads(3, in_group)
    exact = reference_diloco(3, 25, 6, fragments, overlap)
    torch.testing.assert_close([result[0] for result in results], exact, atol=1e-4, rtol=0)
    assert all(result[1].equal(results[0][1]) for result in results)


@pytest.mark.parametrize("codec", ["eden2", "int4+ef", "lowrank:rank=1"])
def test_diloco_resumes_bit_for_bit_in_a_group(codec):
    def first(group):
        optimizer = diloco(group, model := network(), codec=codec, fragments=2)
        inner_steps(group.rank, optimizer, model, range(10))
        saved = reloaded((optimizer.state_dict(), model.state_dict()))
        return saved, inner_steps(group.rank, optimizer, model, range(10, 30))

    def second(group):
        optimizer = diloco(group, model := network(5), codec=codec, fragments=2)
        model.load_state_dict(unbroken[group.rank][0][1])
        optimizer.load_state_dict(unbroken[group.rank][0][0])
        return inner_steps(group.rank, optimizer, model, range(10, 30))

    unbroken = in_threads(2, first)
    assert all(map(torch.equal, in_threads(2, second), [result for _, result in unbroken]))


def test_diloco_admits_a_newcomer_and_cuts_a_slow_peers_inner_steps_short(monkeypatch):
    monkeypatch.setattr(diloco_module, "_STRAGGLER_GRACE_SECONDS", 0.1)
    with swarm_of(2) as peers:
        first = diloco(peers[0], model := network(), codec="topk+ef")
        inner_steps(0, first, model, range(12))
        await_round(peers[1], 2)
        slow = diloco(peers[1], other := network(1), codec="topk+ef", sync_every=10**6)
        assert (slow.epoch, slow.steps, flat(other).equal(flat(model))) == (2, 12, True)

        def step_slowly():
            backward(other, batch(0))
            while not slow.step():
                time.sleep(0.05)

        map_in_threads(
            lambda body: body(), [step_slowly, lambda: inner_steps(0, first, model, range(6))]
        )
        assert len(slow.last_round.contributors) == 2
        assert flat(other).equal(flat(model))


def test_invalid_options_and_calls_are_refused():
    with swarm_of(1) as [peer]:
        for options in (
            {"fragments": 4},
            {"fragments": 6},
            {"overlap_steps": 7},
            {"sync_every": 0},
        ):
            with pytest.raises(ValueError, match=next(iter(options))):
                diloco(peer, network(), **options)
        with pytest.raises(TypeError, match="quorun"):
            diloco(peer, network(), quorun=2)
        with pytest.raises(ValueError, match="target_batch_size"):
            make_collaborative(peer, network(), target_batch_size=0)
        optimizer = make_collaborative(peer, network())
        with pytest.raises(ValueError, match="batch_size"):
            optimizer.step()
        with pytest.raises(tw.DecodeError, match="not come from CollaborativeOptimizer"):
            optimizer.load_state_dict({"weights": {}})
        optimizer.optimizer.add_param_group({"params": [("new", nn.Parameter(torch.ones(1)))]})
        with pytest.raises(ValueError, match="cannot be added"):
            optimizer.step(batch_size=1)


@pytest.mark.parametrize(
    "make", [lambda *a, **k: make_collaborative(*a, batch_size=40, **k), diloco]
)
def test_extra_tensors_stay_exact_and_keep_their_infinities(make):
    def train(index, optimizer, model):
        while optimizer.epoch < 1:
            backward(model, batch(index))
            optimizer.step()

    with swarm_of(2) as peers:
        models = [network(), network()]
        extras = [torch.tensor([-torch.inf, 1e-6, 9.0] * 100) for _ in peers]
        optimizers = [
            make(peer, model, extra_tensors=[extra], codec="eden2", reply_codec="eden2")
            for peer, model, extra in zip(peers, models, extras, strict=True)
        ]
        extras[1][2] = 5
        map_in_threads(train, range(2), optimizers, models)
    assert not flat(models[0]).equal(flat(network()))
    torch.testing.assert_close(
        extras[0][:3], torch.tensor([-torch.inf, 1e-6, 7]), atol=0, rtol=1e-6
    )


def test_a_background_round_leaves_no_variance_negative():
    with swarm_of(2) as peers:
        variances = [torch.tensor([100.0]), torch.tensor([1.0])]
        averagers = [
            TrainingAverager(adam(network())[0], peer, extra_tensors=[variance])
            for peer, variance in zip(peers, variances, strict=True)
        ]
        for averager in averagers:
            averager.start()
        variances[0].fill_(2)
        map_in_threads(TrainingAverager.finish, averagers)
    assert variances[0] == 50.5


def test_a_lossy_download_spares_the_statistics_and_state_averaging_repairs_it(caplog):
    def train(optimizer, model, epochs):
        while optimizer.epoch < epochs:
            backward(model, batch(optimizer.epoch))
            optimizer.step(batch_size=40)

    options = {"state_codec": "eden4", "average_state_every": 3}
    with swarm_of(2) as peers:
        with pytest.raises(ValueError, match="average_state_every"):
            make_collaborative(peers[0], network(), state_codec="fp16")
        first = make_collaborative(peers[0], model := network(), **options)
        train(first, model, 4)
        await_round(peers[1], 4)
        second = make_collaborative(peers[1], other := network(1), **options)
        assert not flat(other).equal(flat(model))
        map_in_threads(train, [first, second], [model, other], [7, 7])
    assert "hold different parameters" in caplog.text
    assert flat(other).equal(flat(model))


def test_peers_that_start_with_different_settings_agree_on_one_set():
    with swarm_of(2) as peers:
        models = [network(), network()]
        inner = [
            torch.optim.SGD(model.parameters(), lr)
            for model, lr in zip(models, (0.1, 0.2), strict=True)
        ]
        optimizers = [
            DiLoCo(*each, sync_every=1, outer_lr=lr)
            for *each, lr in zip(inner, peers, (0.5, 1), strict=True)
        ]
        map_in_threads(DiLoCo.outer_step, optimizers)
    assert len({it.outer_optimizer.param_groups[0]["lr"] for it in optimizers}) == 1


def test_a_newcomer_with_another_codec_does_not_stop_a_lone_trainer():
    def step(optimizer, model):
        backward(model, batch(0))
        try:
            return optimizer.step(batch_size=40)
        except tw.MismatchError:
            return "refused"

    with swarm_of(2) as peers:
        first = make_collaborative(peers[0], model := network())
        assert step(first, model)
        await_round(peers[1], 1)
        odd = make_collaborative(peers[1], other := network(), codec="int8")
        assert map_in_threads(step, [first, odd], [model, other]) == [True, "refused"]


def test_outer_step_waits_for_a_peer_that_is_still_training(monkeypatch):
    monkeypatch.setattr(diloco_module, "_STRAGGLER_GRACE_SECONDS", 0)

    def train(index, optimizer, model):
        if index == 1:
            eventually(lambda: any(it.finishing for it in progress_of(peers[1])))
        inner_steps(index, optimizer, model, range(8))
        optimizer.outer_step()
        return optimizer.epoch

    with swarm_of(2) as peers:
        models = [network(), network()]
        optimizers = [diloco(*each, sync_every=100) for each in zip(peers, models, strict=True)]
        assert map_in_threads(train, range(2), optimizers, models) == [1, 1]
    assert flat(models[0]).equal(flat(models[1]))


def test_diloco_counts_the_steps_that_a_scaler_skips():
    def train(group, scaled):
        model = network()
        optimizer = DiLoCo(torch.optim.SGD(model.parameters(), 0.1), group, sync_every=3)
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        for step in range(6):
            x, y = batch(10 * group.rank + step)
            factor = (torch.inf if scaled else 0) if (group.rank, step) == (1, 1) else 1
            optimizer.zero_grad()
            scaler.scale(nn.functional.mse_loss(model(x), y) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return flat(model)

    plain, scaled = (in_threads(2, lambda group, on=on: train(group, on)) for on in (False, True))
    torch.testing.assert_close(scaled, plain)


@pytest.mark.parametrize("size", [3, 5])
def test_diloco_resumes_on_another_group_size_from_one_ranks_checkpoint(size):
    def first(group):
        optimizer = diloco(group, model := network(), codec="int4+ef")
        inner_steps(group.rank, optimizer, model, range(12))
        return reloaded((optimizer.state_dict(), model.state_dict()))

    def second(group):
        optimizer = diloco(group, model := network(5), codec="int4+ef")
        model.load_state_dict(weights)
        optimizer.load_state_dict(copy.deepcopy(state), residuals=False)
        return inner_steps(group.rank, optimizer, model, range(12, 18)), optimizer.epoch

    state, weights = in_threads(4, first)[2]
    results = in_threads(size, second)
    assert all(result.equal(results[0][0]) and epoch == 3 for result, epoch in results)
