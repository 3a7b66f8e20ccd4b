"""The decentralised optimizers, which average with their neighbours by gossip."""

import copy
import gc
import io
import json
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import thinwire as tw
from ranks import eventually, in_processes, in_threads, normal
from stores import run_example
from thinwire import topology
from thinwire.torch import decentralized
from thinwire.torch.decentralized import (
    AdaptThenCombine,
    AdaptWithCombine,
    ExactDiffusion,
    GradientAllReduce,
    GradientTracking,
    PullGet,
    PushDIGing,
    PushSum,
    WindowPut,
    _buckets,
)

UNEVEN = topology.unweighted([[1, 1, 1], [0, 1, 1], [1, 0, 1]])
RING = topology.ring(4)
SYNCHRONOUS = [
    GradientAllReduce,
    AdaptWithCombine,
    AdaptThenCombine,
    ExactDiffusion,
    GradientTracking,
]
METHODS = [*SYNCHRONOUS, WindowPut, PullGet, PushSum, PushDIGing]


class Quadratic(nn.Module):
    """A loss whose gradient on rank r is (r + 1) * (x - r)."""

    def __init__(self, rank):
        super().__init__()
        self.rank, self.x = rank, nn.Parameter(torch.zeros(3, dtype=torch.float64))

    def forward(self):
        return (self.rank + 1) / 2 * (self.x - self.rank).square().sum()


def quadratic_gradients(xs):
    return (np.arange(len(xs)) + 1) * (xs - np.arange(len(xs)))


def descend(method, steps, matrix=RING, passes=1, lr=0.05, ranks_per_host=None, **options):
    """Minimises `Quadratic` with ``method``, and returns each rank's final x."""

    def body(group):
        model, gossip = Quadratic(group.rank), tw.Gossip(group, matrix)
        if ranks_per_host:
            gossip.set_host_topology([[0.75, 0.25], [0.25, 0.75]])
        own = {
            key: value(group.rank) if key == "schedule" else value for key, value in options.items()
        }
        optimizer = method(torch.optim.SGD(model.parameters(), lr), model, gossip, **own)
        for _ in range(steps):
            optimizer.zero_grad()
            for _ in range(passes):
                model().backward()
            optimizer.step()
        group.barrier()
        return model.x[0].item()

    return np.array(in_threads(len(matrix), body, ranks_per_host=ranks_per_host))


def network(seed):
    model = nn.Sequential(
        nn.Linear(40, 64), nn.Tanh(), nn.Linear(64, 40), nn.Tanh(), nn.Linear(40, 2)
    )
    for number, parameter in enumerate(model.parameters()):
        parameter.data = torch.from_numpy(normal(parameter.shape, (seed, number))) / 8
    return model


def loss_of(model, rank, step):
    x = torch.from_numpy(normal((16, 40), (rank, step)))
    return (model(x) - x[:, :2] - rank).square().mean()


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        (GradientAllReduce, {}, 2),
        (ExactDiffusion, {}, 2),
        (ExactDiffusion, {"matrix": UNEVEN}, 4 / 3),
        (ExactDiffusion, {"matrix": topology.ring(4, "right")}, 2),
        (ExactDiffusion, {"matrix": topology.unweighted(topology.star(4))}, 2),
        (GradientTracking, {}, 2),
        (AdaptWithCombine, {}, (1.837572, 1.790209, 1.979910, 2.160570)),
        (AdaptThenCombine, {}, (1.972487, 1.900523, 2.020278, 2.041408)),
        (AdaptThenCombine, {"overlap": True}, (1.972487, 1.900523, 2.020278, 2.041408)),
        (PushDIGing, {"matrix": UNEVEN}, 4 / 3),
        *(
            (method, {"barrier": True}, (1.837572, 1.790209, 1.979910, 2.160570))
            for method in (WindowPut, PullGet, PushSum)
        ),
    ],
)
def test_each_method_converges_to_its_known_fixed_point(method, options, expected):
    np.testing.assert_allclose(descend(method, 200, **options), expected, atol=1e-6)


@pytest.mark.parametrize("method", [WindowPut, PullGet, PushSum, AdaptWithCombine])
def test_under_a_coarse_codec_the_mean_model_loses_no_update(method):
    """The gradients are constant, so the mean of the ranks' models moves on a straight line."""

    def body(group):
        model, options = (
            nn.Linear(64, 48, bias=False),
            {} if method in SYNCHRONOUS else {"barrier": True},
        )
        model.weight.data = torch.from_numpy(normal((48, 64), group.rank))
        inner, gossip = torch.optim.SGD(model.parameters(), 0.1), tw.Gossip(group)
        optimizer = method(
            inner, model, gossip, codec="eden1", exact=None, init_sync=False, **options
        )
        for _ in range(20):
            model.weight.grad = torch.from_numpy(normal((48, 64), 10 + group.rank))
            optimizer.step()
        optimizer.close()
        return model.weight.detach().numpy()

    expected = [normal((48, 64), rank) - 2 * normal((48, 64), 10 + rank) for rank in range(3)]
    np.testing.assert_allclose(np.mean(in_threads(3, body), 0), np.mean(expected, 0), atol=1e-4)


@pytest.mark.parametrize("method", [AdaptWithCombine, AdaptThenCombine])
def test_a_global_mix_under_a_coarse_codec_keeps_the_weights_and_resumes(method):
    def body(group):
        def run(steps, state=None):
            inner = torch.optim.SGD(model.parameters(), 1e-4)
            optimizer = method(
                inner,
                model,
                tw.Gossip(group),
                mix="global",
                codec="eden2",
                exact=None,
                init_sync=False,
            )
            if state:
                optimizer.load_state_dict(state)
            for _ in range(steps):
                model.weight.grad = torch.from_numpy(normal((48, 64), 10 + group.rank))
                optimizer.step()
            optimizer.close()
            return optimizer.state_dict()

        model = nn.Linear(64, 48, bias=False)
        model.weight.data = torch.from_numpy(normal((48, 64), group.rank))
        assert run(10, run(10))["thinwire"]["links"]["references"].keys() == {"weight"}
        return model.weight.detach().numpy()

    expected = [normal((48, 64), rank) - 2e-3 * normal((48, 64), 10 + rank) for rank in range(3)]
    np.testing.assert_allclose(in_threads(3, body), [np.mean(expected, 0)] * 3, atol=1e-3)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (AdaptWithCombine, {}),
        (AdaptThenCombine, {"local_steps": 3}),
        (AdaptThenCombine, {"overlap": True}),
    ],
)
def test_a_global_mix_under_a_coarse_codec_keeps_weights_loaded_between_steps(method, options):
    def body(group):
        model = network(0)
        inner = torch.optim.SGD(model.parameters(), 1e-5)
        optimizer = method(inner, model, tw.Gossip(group), mix="global", codec="eden2", **options)
        for step in range(12):
            if step == 7 and group.rank == 1:
                model.load_state_dict(network(1).state_dict())
            if step == 9:
                before = group.stats()["bytes_sent"]
            optimizer.zero_grad()
            loss_of(model, group.rank, step).backward()
            optimizer.step()
        bits = 8 * (group.stats()["bytes_sent"] - before) / flat(model).numel()
        assert bits * optimizer.local_steps / 3 < 16  # Compression has resumed.
        return flat(model)

    expected = (flat(network(0)) + flat(network(1))) / 2
    np.testing.assert_allclose(in_threads(2, body), [expected] * 2, atol=1e-3)


def test_exact_diffusion_reaches_the_optimum_on_a_one_way_ring_of_hosts():
    def body(group):
        model, gossip = Quadratic(group.rank), tw.Gossip(group)
        gossip.set_host_topology(topology.ring(3, "right"))
        inner = torch.optim.SGD(model.parameters(), 0.05)
        optimizer = ExactDiffusion(inner, model, gossip, mix="hierarchical")
        for _ in range(150):
            optimizer.zero_grad()
            model().backward()
            optimizer.step()
        return model.x[0].item()

    expected = np.average(range(6), weights=range(1, 7))
    np.testing.assert_allclose(in_threads(6, body, ranks_per_host=2), expected, atol=1e-5)


def test_gradient_all_reduce_keeps_untouched_rows_of_an_embedding():
    def body(group):
        model = nn.Embedding.from_pretrained(torch.from_numpy(normal((100, 20), 0)), freeze=False)
        inner = torch.optim.Adam(model.parameters())
        optimizer = GradientAllReduce(inner, model, tw.Gossip(group), codec="eden2")
        model(torch.arange(group.rank, 100, 4)).square().sum().backward()
        optimizer.step()
        return (model.weight.detach().numpy() != normal((100, 20), 0)).any(1)

    np.testing.assert_array_equal(in_threads(2, body), [np.arange(100) % 4 < 2] * 2)


def test_gradient_all_reduce_keeps_the_residual_of_a_parameter_that_no_rank_used():
    def body(group):
        model = nn.ParameterList(torch.zeros(48, 64) for _ in "ab")
        inner = torch.optim.SGD(model.parameters(), 1)
        optimizer = GradientAllReduce(inner, model, tw.Gossip(group), codec="int4+ef")
        for step in range(8):  # The residual is sent in the last steps, whose gradients are zeros.
            optimizer.zero_grad()
            used = model[1 if step in (1, 2) else 0]
            (used * torch.from_numpy(normal((48, 64), group.rank)) * (step == 0)).sum().backward()
            optimizer.step()
        return model[0].detach().numpy()

    expected = -(normal((48, 64), 0) + normal((48, 64), 1)) / 2
    np.testing.assert_allclose(in_threads(2, body), [expected] * 2, atol=1e-3)


def test_the_first_steps_match_each_methods_formula():
    np.testing.assert_allclose(
        descend(ExactDiffusion, 2), (0.323611, 0.283333, 0.5625, 0.675556), atol=1e-6
    )
    np.testing.assert_allclose(
        descend(GradientTracking, 2), (0.466667, 0.256667, 0.621667, 0.48), atol=1e-6
    )
    shares = (UNEVEN != 0) / (UNEVEN != 0).sum(1, keepdims=True)
    u, p = np.zeros(3), np.ones(3)
    for _ in range(7):
        u, p = shares.T @ u - 0.05 * quadratic_gradients(u / p), shares.T @ p
    np.testing.assert_allclose(descend(PushSum, 7, UNEVEN, barrier=True), u / p)


@pytest.mark.parametrize("mix", ["global", "none", "hierarchical", "schedule"])
def test_each_mix_option_applies_its_mixing_matrix(mix):
    options = {"mix": mix}
    matrices = [{"global": np.full((4, 4), 0.25), "none": np.eye(4)}.get(mix)] * 2
    if mix == "hierarchical":
        options["ranks_per_host"] = 2
        matrices = [np.kron([[0.75, 0.25], [0.25, 0.75]], np.full((2, 2), 0.5))] * 2
    if mix == "schedule":
        options = {
            "schedule": lambda rank: lambda step: topology.one_peer_exponential(4, rank, step)
        }
        matrices = [(np.eye(4) + np.roll(np.eye(4), distance, 1)) / 2 for distance in (1, 2)]
    x = np.zeros(4)
    for step in range(5):
        x = matrices[step % 2].T @ x - 0.05 * quadratic_gradients(x)
    np.testing.assert_allclose(descend(AdaptWithCombine, 5, **options), x)


@pytest.mark.parametrize(
    "method", [AdaptWithCombine, AdaptThenCombine, GradientAllReduce, WindowPut]
)
def test_local_steps_count_both_backward_passes_and_steps(method):
    def step(x, gain, mixes):
        matrix = RING.T if mixes else np.eye(4)
        if method is GradientAllReduce:
            return (
                np.full(4, (x - gain * quadratic_gradients(x)).mean())
                if mixes
                else x - gain * quadratic_gradients(x)
            )
        return (
            matrix @ (x - gain * quadratic_gradients(x))
            if method is AdaptThenCombine
            else matrix @ x - gain * quadratic_gradients(x)
        )

    options = {"local_steps": 3} | ({"barrier": True} if method is WindowPut else {})
    accumulated, stepped = np.zeros(4), np.zeros(4)
    for number in range(1, 8):
        accumulated, stepped = step(accumulated, 0.15, True), step(stepped, 0.05, number % 3 == 0)
    np.testing.assert_allclose(descend(method, 7, passes=3, **options), accumulated)
    np.testing.assert_allclose(descend(method, 7, **options), stepped)


@pytest.mark.parametrize("method", [AdaptWithCombine, GradientAllReduce])
def test_extra_backward_passes_warn_once_and_are_all_applied(method):
    with pytest.warns(UserWarning, match="without a step") as warned:
        found = descend(method, 4, passes=3)
    assert len(warned) == 4
    np.testing.assert_allclose(found, descend(method, 4, lr=0.15))


def unmixed(*arguments):
    return AdaptWithCombine(*arguments, mix="none")


def fit_regression(rank):
    torch.set_num_threads(1)
    sigma, truth = 1e-5, torch.from_numpy(normal((16, 3), 100))
    x = torch.from_numpy(normal((1152, 16), rank))
    y = x @ truth + sigma * torch.from_numpy(normal((1152, 3), 10 + rank))
    results = {}
    with tw.init() as group:
        for method in (GradientAllReduce, AdaptWithCombine, AdaptThenCombine, WindowPut, unmixed):
            torch.manual_seed(rank)
            model = nn.Linear(16, 3)
            inner = torch.optim.Adam(model.parameters(), 0.01 * group.size)
            decentralized.broadcast_parameters(model, group)
            decentralized.broadcast_optimizer_state(inner, group)
            optimizer, errors = method(inner, model, tw.Gossip(group)), []
            for _ in range(50):
                for batch in torch.randperm(1024).split(128):
                    optimizer.zero_grad()
                    nn.functional.mse_loss(model(x[batch]), y[batch]).backward()
                    optimizer.step()
                with torch.no_grad():
                    squares = (model(x) - y).square() / sigma**2
                errors.append(
                    group.all_reduce(torch.stack([s.mean() for s in squares.split(1024)]), "mean")
                )
            results[method.__name__] = torch.stack(errors[-3:]).max().item()
    return results


def test_regression_converges_to_the_noise_floor():
    for method, error in in_processes(4, fit_regression)[0].items():
        assert 0.9 < error < (2 if method == "unmixed" else 1.5), method


@pytest.mark.parametrize("method", METHODS)
def test_on_one_rank_each_method_equals_the_plain_optimizer(method):
    def run(wrap):
        model = network(0)
        optimizer = wrap(torch.optim.AdamW(model.parameters()), model)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(3):
            optimizer.zero_grad()
            loss_of(model, 0, step).backward()
            optimizer.step()
            scheduler.step()
        return flat(model)

    [wrapped] = in_threads(
        1, lambda g: run(lambda inner, model: method(inner, model, tw.Gossip(g)))
    )
    assert torch.equal(wrapped, run(lambda inner, _: inner))


@pytest.mark.parametrize("method", METHODS)
def test_with_a_codec_a_resumed_run_equals_an_uninterrupted_one(method):
    def run(group, steps, saved=None):
        model, options = network(0), {} if method in SYNCHRONOUS else {"barrier": True}
        inner = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
        optimizer = method(
            inner, model, tw.Gossip(group, topology.ring), codec="int4+ef", **options
        )
        if saved:
            time.sleep(0.05 * group.rank)
            state = torch.load(io.BytesIO(saved[group.rank]), weights_only=True)
            model.load_state_dict(state[0])
            optimizer.load_state_dict(state[1])
        for step in steps:
            optimizer.zero_grad()
            loss_of(model, group.rank, step).backward()
            optimizer.step()
        time.sleep(0.05 * group.rank)
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        return flat(model), file.getvalue()

    whole = in_threads(3, lambda group: run(group, range(6))[0])
    half = in_threads(3, lambda group: run(group, range(3))[1])
    assert all(
        map(torch.equal, in_threads(3, lambda group: run(group, range(3, 6), half)[0]), whole)
    )
    assert not torch.equal(whole[0], flat(network(0)))


@pytest.mark.parametrize("method", METHODS)
def test_training_continues_after_an_overflow_on_one_rank(method):
    def body(group):
        model, scaler = network(0), torch.amp.GradScaler("cpu", 1024)
        optimizer = method(torch.optim.SGD(model.parameters(), 0.05), model, tw.Gossip(group))
        for step in range(12):
            optimizer.zero_grad()
            loss_factor = torch.inf if (group.rank, step) == (1, 1) else 1
            scaler.scale(loss_of(model, 0, 0) * loss_factor).backward()
            scaler.step(optimizer)
            scaler.update()
        group.barrier()
        return (loss_of(model, 0, 0) / loss_of(network(0), 0, 0)).item(), scaler.get_scale()

    (first, kept), (second, halved) = in_threads(2, body)
    assert max(first, second) < 0.8
    assert (kept, halved) == (512 if method is GradientAllReduce else 1024, 512)


@pytest.mark.parametrize("reentrant", [False, True])
def test_buckets_clipping_checkpoints_and_unused_parameters(reentrant, monkeypatch):
    monkeypatch.setattr(_buckets, "_BUCKET_VALUES", 100)

    class IrregularModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = network(0)[:4], network(0)[4:]
            self.sometimes = nn.Parameter(torch.ones(2))
            self.first[0].bias.requires_grad_(False)

        def forward(self, x):
            hidden = self.first(self.first(x))
            return checkpoint(self.last, hidden, use_reentrant=reentrant) * (
                self.sometimes if x[0, 0] > 0 else 1
            )

    def train(model, optimizer, ranks):
        for step in range(4):
            optimizer.zero_grad(set_to_none=False)
            (sum(loss_of(model, rank, step) for rank in ranks) / len(ranks)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return flat(model)

    def body(group):
        model = IrregularModel()
        optimizer = GradientAllReduce(
            torch.optim.SGD(model.parameters(), 0.5), model, tw.Gossip(group)
        )
        return train(model, optimizer, [group.rank])

    results, alone = in_threads(3, body), IrregularModel()
    assert torch.equal(results[0], results[2])
    torch.testing.assert_close(
        results[0], train(alone, torch.optim.SGD(alone.parameters(), 0.5), range(3))
    )


def test_overlap_changes_no_result_with_any_optimizer(monkeypatch):
    monkeypatch.setattr(_buckets, "_BUCKET_VALUES", 100)

    def body(group, overlap):
        model = network(group.rank)
        inner = torch.optim.NAdam(
            [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2:].parameters()}]
        )
        optimizer = AdaptThenCombine(inner, model, tw.Gossip(group), overlap=overlap, local_steps=2)
        for step in range(0, 6, 2):
            optimizer.zero_grad()
            loss_of(model, group.rank, step).backward()
            loss_of(model, group.rank, step + 1).backward()
            if overlap:
                with pytest.raises(RuntimeError, match="still being communicated"):
                    optimizer.zero_grad()
            optimizer.step()
        result = flat(model)
        if overlap:
            loss_of(model, 0, 0).backward()
            loss_of(model, 0, 0).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            with pytest.raises(RuntimeError, match="overlap=False"):
                optimizer.step()
        return result

    early, late = (in_threads(3, lambda group, on=on: body(group, on)) for on in (True, False))
    assert all(map(torch.equal, early, late))


def test_only_a_training_pass_of_the_wrapped_model_starts_communication():
    def body(group):
        first, second = network(group.rank), nn.ModuleDict({"own": nn.Linear(2, 2)})
        first[0].weight.requires_grad_(False)
        inner = torch.optim.SGD([*first.parameters(), *second.parameters()], 0)
        optimizer = AdaptWithCombine(inner, [first, second], tw.Gossip(group), init_sync=False)
        before = group.stats()["operations"]
        with torch.no_grad():
            loss_of(first, 0, 0)
        loss_of(first.eval(), 0, 0)
        loss_of(copy.deepcopy(first).train(), 0, 0)
        group.barrier()
        assert group.stats()["operations"] == before + 1

        second["own"](first.train()(torch.ones(40))).sum().backward()
        eventually(lambda: group.stats()["operations"] == before + 2)  # With no step yet.
        optimizer.step()
        assert (group.stats()["operations"], optimizer.rounds) == (before + 2, 1)
        optimizer.self_weight, optimizer.src = 3, {1 - group.rank: -1}
        optimizer.step()
        return first

    for rank, model in enumerate(in_threads(2, body)):
        assert torch.equal(model[0].weight, network(rank)[0].weight)
        torch.testing.assert_close(model[2].weight, network(0)[2].weight + network(1)[2].weight)


def test_default_options_and_invalid_arguments():
    def body(group):
        gossip, model = tw.Gossip(group), network(0)
        inner = torch.optim.SGD(model.parameters(), 0.1)
        pushing = PushSum(inner, model, gossip, prefix="a/")
        assert (pushing.self_weight, pushing.barrier) == (1 / 3, True)
        assert pushing.dst == dict.fromkeys(gossip.destinations, 1 / 3)
        assert not WindowPut(inner, model, gossip).barrier
        gc.collect()
        assert list(gossip.windows) == sorted(f"a/{name}" for name, _ in model.named_parameters())
        pushing.close()
        assert not gossip.windows

        for message, mistake in {
            "lr must be": lambda: ExactDiffusion.over_batches(model, gossip, -1),
            "did you mean 'global'": lambda: AdaptWithCombine(inner, model, gossip, mix="globe"),
            "none of the models": lambda: AdaptWithCombine(inner, model[0], gossip),
            "two models have": lambda: AdaptWithCombine(inner, [model, network(1)], gossip),
            "local_steps": lambda: PullGet(inner, model, gossip, local_steps=0),
        }.items():
            with pytest.raises(ValueError, match=message):
                mistake()
        with pytest.raises(TypeError, match="did you mean 'local_steps'"):
            PullGet(inner, model, gossip, localsteps=2)
        scaled = ExactDiffusion.over_batches(model, gossip, 0.6, 3)
        return scaled.param_groups[0]["lr"], scaled.local_steps

    assert in_threads(4, body) == [(pytest.approx(0.05), 3)] * 4


def test_push_sum_waits_for_nobody_and_keeps_the_mean():
    def body(group):
        model, gossip = network(group.rank), tw.Gossip(group, UNEVEN)
        descent = torch.optim.SGD(model.parameters(), 0)
        optimizer = PushSum(descent, model, gossip, barrier=False, init_sync=False)
        if group.rank == 2:  # Rank 2 takes no step until the others have taken several.
            group.barrier()
        for step in range(60):
            if group.rank != 2 and step == 5:
                group.barrier()
            optimizer.barrier = step >= 10
            optimizer.step()
            time.sleep(0.001 * group.rank)
        optimizer.close()
        return flat(model)

    for found in in_threads(3, body):
        torch.testing.assert_close(found, sum(flat(network(rank)) for rank in range(3)) / 3)


@pytest.mark.parametrize("pause", [0, 300])
def test_push_sum_learns_beside_a_straggler(pause):
    def body(group):
        model = network(0)
        descent = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = PushSum(descent, model, tw.Gossip(group), barrier=False, init_sync=False)
        for step in range(pause + 100):
            if group.rank != 0 or (step >= pause and step % 5 == 0):
                optimizer.zero_grad()
                loss_of(model, 0, 1000 * group.rank + step).backward()
                optimizer.step()
            if step >= pause:
                group.barrier()
        optimizer.close()
        return (loss_of(model, 0, 9999) / loss_of(network(0), 0, 9999)).item()

    assert max(in_threads(4, body)) < 0.1


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("how", ["after a pass", "to data"])
def test_parameters_that_the_user_overwrites_are_kept(method, how):
    def body(group):
        model = network(group.rank)
        optimizer = method(
            torch.optim.SGD(model.parameters(), 0), model, tw.Gossip(group), init_sync=False
        )
        if how == "after a pass" and method not in (WindowPut, PullGet):
            loss_of(model, 0, 0)
        for parameter in model.parameters():
            parameter.data = torch.full_like(parameter, 7.0 + (how == "to data") * group.rank)
        time.sleep(0.1 * group.rank)
        for _ in range(30):
            optimizer.step()
            optimizer.barrier = True
        optimizer.close()
        return flat(model)

    first, second = in_threads(2, body)
    assert 7 - 1e-4 < first.min() <= first.max() < 8
    if method is not GradientAllReduce:
        torch.testing.assert_close(first, second)


def test_a_backward_pass_in_eval_mode_does_not_communicate():
    def body(group):
        model = network(0)
        descent, gossip = torch.optim.SGD(model.parameters(), 1), tw.Gossip(group)
        wrappers = [
            GradientAllReduce(descent, model, gossip),
            AdaptThenCombine(descent, model, gossip, overlap=True),
        ]
        if group.rank == 0:
            loss_of(model.eval(), 0, 0).backward()
        group.barrier()
        return torch.equal(flat(model), flat(network(0))) and len(wrappers)

    assert in_threads(2, body) == [2, 2]


@pytest.mark.parametrize("method", [GradientAllReduce, GradientTracking, AdaptWithCombine])
def test_sparse_adam(method):
    def body(group):
        model = nn.Embedding.from_pretrained(torch.ones(5, 2), freeze=False, sparse=True)
        with pytest.raises(ValueError, match="L-BFGS"):
            method(
                torch.optim.LBFGS(model.parameters()),
                model,
                gossip := tw.Gossip(group),
                local_steps=2,
            )
        optimizer = method(torch.optim.SparseAdam(model.parameters(), 0.1), model, gossip)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.tensor([group.rank])).sum().backward()
            optimizer.step()
        return (model.weight[:, 0] < 1).tolist()

    assert in_threads(2, body) == [[True, True, False, False, False]] * 2


def test_broadcast_and_average_of_parameters():
    def body(group):
        model = nn.Sequential(network(group.rank), nn.BatchNorm1d(2))
        for step in range(1 + group.rank):
            loss_of(model, group.rank, step)
        own, other = copy.deepcopy(model), network(group.rank)
        decentralized.broadcast_parameters(model, group, src=2)
        decentralized.average_parameters(other.named_parameters(), group)
        return own.state_dict(), model.state_dict(), flat(other)

    results = in_threads(3, body)
    for _, state, mean in results:
        torch.testing.assert_close(state, results[2][0], rtol=0, atol=0)
        torch.testing.assert_close(mean, sum(flat(network(rank)) for rank in range(3)) / 3)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.LBFGS, torch.optim.SGD])
def test_broadcast_of_optimizer_state(kind):
    def body(group):
        model = network(0)
        optimizer = kind(model.parameters(), lr=0.1 + group.rank / 7)
        if group.rank == 1:
            for step in range(2):
                optimizer.step(lambda s=step: (loss := loss_of(model, 0, s)).backward() or loss)
            optimizer.param_groups[0]["mine"] = (np.float32(0.1), {3: None}, "text", 2**70, -np.inf)
        decentralized.broadcast_optimizer_state(optimizer, group, src=1)
        assert group.rank == 1 or torch.equal(flat(model), flat(network(0)))
        state = copy.deepcopy(optimizer.state_dict())
        optimizer.param_groups[0]["mine"] = object()
        with pytest.raises(TypeError, match="holds a object"):
            decentralized.broadcast_optimizer_state(optimizer, group)
        return state

    fresh, root = in_threads(2, body)
    assert repr(fresh["param_groups"]) == repr(root["param_groups"])
    assert repr(fresh["state"]) == repr(root["state"])
    torch.testing.assert_close(fresh["state"], root["state"], rtol=0, atol=0)


def test_the_warm_up_schedule_gives_the_expected_learning_rates():
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)]}, {"params": [torch.zeros(1)]}], 1)
    schedule, rates = decentralized.WarmUp(optimizer, ranks=4, batches=100), []
    for _ in range(8001):
        rates.append(optimizer.param_groups[1]["lr"])
        optimizer.step()
        schedule.step()
    found = [rates[batch] for batch in (0, 249, 499, 2999, 3000, 6000, 8000)]
    assert found == pytest.approx([0.012575, 0.03125, 0.05, 0.05, 0.005, 0.0005, 0.00005])


def test_trace_parameters_records_spans_for_each_parameter(tmp_path):
    def body(group):
        model = network(0)
        optimizer = AdaptWithCombine(
            torch.optim.SGD(model.parameters(), 0.1), model, tw.Gossip(group)
        )
        for on in (False, True, False):
            optimizer.trace_parameters = on
            loss_of(model, 0, 0).backward()
            optimizer.step()

    tw.trace.start(tmp_path / "t")
    try:
        in_threads(1, body)
    finally:
        tw.trace.stop()
    names = [e["name"] for e in json.loads((tmp_path / "t0.json").read_text()) if e["ph"] == "B"]
    assert names.count("forward") == names.count("gradient") == 6


def test_the_example_learns_digits_that_a_rank_never_sees():
    options = ["--methods", "alone", "adapt-with-combine", "push-sum", "--steps", 500]
    output = in_processes(4, run_example, "decentralized.py", *options)[0]
    alone, *others = (
        float(line.split("%")[0].split()[-1]) for line in output.splitlines() if "%" in line
    )
    assert alone < 40
    assert len(others) == 2
    assert min(others) > 85
