"""How the decentralised optimizers start, load, and treat buffers and unused parameters."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import thinwire as tw
from ranks import in_threads, normal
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
)

SYNCHRONOUS = [
    GradientAllReduce,
    AdaptWithCombine,
    AdaptThenCombine,
    ExactDiffusion,
    GradientTracking,
]
METHODS = [*SYNCHRONOUS, WindowPut, PullGet, PushSum, PushDIGing]


def values(shape, *seed):
    return torch.from_numpy(normal(shape, seed))


def network(seed):
    """Returns a model with a frozen layer, running statistics and constant buffers."""
    model = nn.Sequential(nn.Linear(4, 40), nn.BatchNorm1d(40), nn.Linear(40, 30), nn.Tanh())
    for number, parameter in enumerate(model.parameters()):
        parameter.data = values(parameter.shape, seed, number) / 4
    model[0].requires_grad_(False)
    model.register_buffer("phases", torch.polar(torch.ones(3), values(3, seed)))
    model.register_buffer("mask", values(5, seed) > 0)
    return model


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)


def wrap(method, inner, model, gossip, **options):
    return method(
        inner, model, gossip, **{} if method in SYNCHRONOUS else {"barrier": True}, **options
    )


def loss_of(model, rank, step):
    return (model(values((16, 4), rank, step) + 3 * rank) - 0.5).square().mean()


def train(model, optimizer, ranks, steps):
    for step in steps:
        optimizer.zero_grad()
        (sum(loss_of(model, rank, step) for rank in ranks) / len(ranks)).backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict())


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("method", METHODS)
def test_replicas_start_from_rank_zero_or_from_the_rank_that_has_loaded(method):
    def body(group):
        def run(seed, loaders=()):
            optimizer = wrap(method, sgd(model := network(seed)), model, gossip)
            if group.rank in loaders:
                model.load_state_dict(network(0).state_dict())
            result = train(model, optimizer, [group.rank], range(2))
            optimizer.close()
            return result

        gossip = tw.Gossip(group)
        expected = run(0)
        assert_equal(run(group.rank), expected)
        assert_equal(run(5 + group.rank, loaders=[1]), expected)
        assert_equal(run(5 + group.rank, loaders=[0, 1]), expected)

    in_threads(2, body)


@pytest.mark.parametrize("method", METHODS)
def test_ranks_that_load_their_own_weights_before_the_wrapping_resume_exactly(method):
    def body(group):
        optimizer = wrap(method, sgd(model := network(0)), model, gossip := tw.Gossip(group))
        weights = train(model, optimizer, [group.rank], range(2))
        state = copy.deepcopy(optimizer.state_dict())
        expected = train(model, optimizer, [group.rank], range(2, 4))

        (resumed := network(9)).load_state_dict(weights)
        second = wrap(method, sgd(resumed), resumed, gossip)
        second.load_state_dict(state)
        assert_equal(train(resumed, second, [group.rank], range(2, 4)), expected)
        second.close()
        optimizer.close()

    in_threads(2, body)


@pytest.mark.parametrize("method", [GradientAllReduce, ExactDiffusion, GradientTracking])
def test_one_ranks_checkpoint_restarts_all_ranks_without_its_per_rank_state(method):
    def first_job(group):
        optimizer = method(sgd(model := network(0)), model, tw.Gossip(group), codec="int8+ef")
        return train(model, optimizer, [group.rank], range(3)), optimizer.state_dict()

    def second_job(group):
        def run(loaders, state, **options):
            optimizer = method(sgd(model := network(5)), model, tw.Gossip(group))
            if group.rank in loaders:
                model.load_state_dict(weights)
                optimizer.load_state_dict(copy.deepcopy(state), **options)
            result = train(model, optimizer, [group.rank], range(3, 6))
            if (group.rank, loaders) == (1, [0]):
                with pytest.raises(ValueError, match="belongs to rank 0 of 2"):
                    optimizer.load_state_dict(copy.deepcopy(state))
            return result

        expected = run([0, 1], {key: saved[key] for key in ("state", "param_groups")})
        assert_equal(run([0, 1], saved, residuals=False), expected)
        assert_equal(run([0], saved), expected)

    weights, saved = in_threads(2, first_job)[0]
    in_threads(2, second_job)


def test_gradient_all_reduce_keeps_replicas_equal_with_rank_zeros_buffers():
    def body(group):
        def assert_replicas_equal(state):
            for x in state.values():
                assert_equal(*group.all_gather(x.real.double()))

        optimizer = GradientAllReduce(sgd(model := network(group.rank)), model, tw.Gossip(group))
        assert_replicas_equal(first := train(model, optimizer, [group.rank], range(3)))
        if group.rank == 1:
            model.load_state_dict(network(7).state_dict())
        assert_replicas_equal(loaded := train(model, optimizer, [group.rank], [3]))
        optimizer.local_steps = 2
        assert_replicas_equal(train(model, optimizer, [group.rank], range(4, 8)))
        return first, loaded

    (first, loaded), reference = in_threads(2, body)[1], network(0)
    for step in range(3):
        loss_of(reference, 0, step)
    torch.testing.assert_close(first["1.running_mean"], reference[1].running_mean)
    assert_equal(loaded["0.weight"], network(7)[0].weight)


@pytest.mark.parametrize("local_steps", [1, 2])
def test_gradient_all_reduce_spreads_one_ranks_checkpoint_in_the_middle_of_a_run(local_steps):
    def body(group):
        inner, gossip = sgd(model := network(9)), tw.Gossip(group)
        optimizer = GradientAllReduce(inner, model, gossip, local_steps=local_steps)
        train(model, optimizer, [group.rank], range(2))
        if group.rank == 1:
            model.load_state_dict(weights)
            inner.load_state_dict(copy.deepcopy(state))
        return train(model, optimizer, [group.rank], range(2, 4)), inner.state_dict()["state"]

    inner = sgd(model := network(0))
    weights = train(model, inner, [0], [0])
    inner.param_groups[0]["lr"] = 0
    state = inner.state_dict()
    first, second = in_threads(2, body)
    assert_equal(first, second)
    assert_equal(first[0]["2.weight"], weights["2.weight"])


@pytest.mark.parametrize("method", METHODS[1:])
def test_running_statistics_are_mixed(method):
    def body(group, **options):
        optimizer = wrap(method, sgd(model := network(0)), model, tw.Gossip(group), **options)
        result = train(model, optimizer, [group.rank], range(30))
        optimizer.close()
        return result["1.running_mean"]

    mixed, own = in_threads(2, body), in_threads(2, partial(body, sync_buffers=False))
    assert (mixed[0] - mixed[1]).norm() < 0.25 * (own[0] - own[1]).norm()
    assert (sum(mixed) - sum(own)).norm() < 0.3 * sum(own).norm()


@pytest.mark.parametrize("method", [WindowPut, PushDIGing])
def test_a_state_without_running_statistics_loads(method):
    def body(group):
        gossip, model = tw.Gossip(group), network(0)
        earlier = wrap(method, sgd(model), model, gossip, sync_buffers=False)
        train(model, earlier, [group.rank], range(2))
        (resumed := network(9)).load_state_dict(model.state_dict())
        optimizer = wrap(method, sgd(resumed), resumed, gossip)
        optimizer.load_state_dict(copy.deepcopy(earlier.state_dict()))
        runs = (model, earlier), (resumed, optimizer)
        assert_equal(*(train(*run, [group.rank], [2])["2.weight"] for run in runs))
        group.barrier()

    in_threads(2, body)


@pytest.mark.parametrize("method", METHODS)
def test_a_parameter_without_a_gradient_is_not_decayed(method):
    def body(group):
        model = network(0)
        model.unused = nn.Parameter(values(5, 1))
        inner = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.5)
        optimizer = wrap(method, inner, model, tw.Gossip(group))
        result = train(model, optimizer, [group.rank], range(3))
        optimizer.close()
        assert model.unused.grad is None
        assert not torch.equal(result["2.weight"], network(0)[2].weight)
        return result["unused"]

    assert_equal(in_threads(2, body), [values(5, 1)] * 2)


@pytest.mark.parametrize(
    ("method", "options"),
    [(AdaptWithCombine, {}), (AdaptThenCombine, {"mix": "global"}), (WindowPut, {})],
)
def test_two_optimizers_with_the_same_names_keep_their_codec_state_apart(method, options):
    def body(group):
        def make(seed, gossip):
            model = network(seed)
            return model, wrap(method, sgd(model), model, gossip, codec="int4+ef", **options)

        first, second = make(0, gossip := tw.Gossip(group)), make(1, gossip)
        for step in range(4):
            if step == 2:
                start = copy.deepcopy((first[0].state_dict(), first[1].state_dict()))
            if step == 3:  # Rolling back the first optimizer must not affect the second.
                first[0].load_state_dict(start[0])
                first[1].load_state_dict(start[1])
            train(*first, [group.rank], [step])
            result = train(*second, [group.rank], [step])
        group.barrier()
        return result

    def alone(group):
        model = network(1)
        optimizer = wrap(method, sgd(model), model, tw.Gossip(group), codec="int4+ef", **options)
        result = train(model, optimizer, [group.rank], range(4))
        group.barrier()
        return result

    assert_equal(in_threads(2, body), in_threads(2, alone))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("method", "kind"),
    [(method, sgd) for method in METHODS]
    + [(GradientAllReduce, lambda model: torch.optim.LBFGS(model.parameters(), max_iter=3))],
)
def test_schedulers_closures_and_hooks(method, kind):
    def run(model, optimizer, ranks, with_closure):
        def closure():
            optimizer.zero_grad()
            (loss := sum(loss_of(model, rank, 0) for rank in ranks) / len(ranks)).backward()
            return loss

        calls, scheduler = [], torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        for _ in range(3):
            loss = optimizer.step(closure) if with_closure else (closure(), optimizer.step())[0]
            scheduler.step()
        assert (len(calls), loss.shape) == (3, ())
        return dict(model.named_parameters())

    def body(group, with_closure):
        optimizer = wrap(method, kind(model := network(0)), model, tw.Gossip(group))
        result = copy.deepcopy(run(model, optimizer, [group.rank], with_closure))
        optimizer.close()
        return result

    if method is GradientAllReduce:
        expected = [run(model := network(0), kind(model), range(2), True)] * 2
    else:
        expected = in_threads(2, partial(body, with_closure=False))
    found = in_threads(2, partial(body, with_closure=True))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
