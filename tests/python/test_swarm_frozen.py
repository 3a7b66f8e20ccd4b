"""Tests that peers agree on parameters that no round averages, and send only those that differ."""

import copy

import pytest
import torch
from torch import nn

import thinwire as tw
from ranks import in_threads
from swarm_models import (  # noqa: F401
    await_round,
    backward,
    batch,
    flat,
    frozen_heap,
    long_peer_timeouts,
    network,
    one_thread,
    peers_of,
    reloaded,
)
from swarms import map_in_threads, swarm_of
from thinwire.torch import CollaborativeOptimizer, DiLoCo, OneBitAdam, TrainingAverager

pytestmark = pytest.mark.usefixtures("one_thread", "long_peer_timeouts", "frozen_heap")

METHODS_AND_KINDS = [("diloco", "group"), ("diloco", "swarm"), ("gradients", "swarm")]


def fine_tuning_model(seed, frozen=True):
    """Returns a model for training its last layer. Its large base is the same for every seed."""
    model = network(seed)
    model[0].requires_grad_(not frozen)
    model.base = nn.Identity()
    model.base.weight = nn.Parameter(torch.arange(250_000.0), requires_grad=False)
    return model


def wrap(method, parameters, peer):
    inner = torch.optim.SGD(parameters, 0.05)
    if method == "diloco":
        return DiLoCo(inner, peer, sync_every=2)
    if method == "averager":
        return TrainingAverager(inner, peer)
    return CollaborativeOptimizer(inner, peer, target_batch_size=16, batch_size=8)


def wrap_all(method, parameters, peers):
    """Wraps concurrently in a group, and one peer after the other in a swarm."""
    run = map_in_threads if isinstance(peers[0], tw.Group) else map
    return [*run(lambda *each: wrap(method, *each), parameters, peers)]


def train_all(optimizers, models, epoch):
    def train(rank, optimizer, model):
        while optimizer.epoch < epoch:
            backward(model, batch(rank))
            optimizer.step()

    map_in_threads(train, range(len(models)), optimizers, models)


@pytest.mark.parametrize(
    ("method", "kind", "layer"),
    [
        *(
            (*it, layer)
            for it in METHODS_AND_KINDS
            for layer in ("left out", "frozen in the optimizer")
        ),
        *((*it, "frozen") for it in [*METHODS_AND_KINDS, ("averager", "swarm")]),
    ],
)
def test_a_layer_that_differs_is_sent_and_an_equal_base_is_not(method, kind, layer):
    models = [fine_tuning_model(seed, frozen=layer != "left out") for seed in range(3)]
    with peers_of(kind, 3) as peers:
        parts = [(it if "optimizer" in layer else it[2]).parameters() for it in models]
        optimizers = wrap_all(method, parts, peers)
        if method == "averager":
            map_in_threads(TrainingAverager.download_state, optimizers)
        assert all(flat(model).equal(flat(fine_tuning_model(0))) for model in models)
        assert sum(peer.stats()["bytes_sent"] for peer in peers) < models[0].base.weight.nbytes


@pytest.mark.parametrize(("method", "kind"), METHODS_AND_KINDS)
def test_a_frozen_layer_that_one_peer_loads_reaches_all(method, kind):
    """The peer loads once before training and once in the middle of it."""
    with peers_of(kind, 2) as peers:
        models = [fine_tuning_model(0), fine_tuning_model(0)]
        optimizers = wrap_all(method, [it[2].parameters() for it in models], peers)
        for seed, epoch in [(7, 3), (8, 6)]:
            models[1][0].load_state_dict(network(seed)[0].state_dict())
            train_all(optimizers, models, epoch)
            assert all(flat(model[0]).equal(flat(network(seed)[0])) for model in models)


def test_a_rank_that_resumes_without_the_checkpoints_frozen_layer_gets_it():
    def body(group):
        first = wrap("diloco", (model := fine_tuning_model(0))[2].parameters(), group)
        train_all([first], [model], 2)
        second = wrap("diloco", (resumed := fine_tuning_model(5))[2].parameters(), group)
        resumed[2].load_state_dict(model[2].state_dict())
        if group.rank == 1:
            resumed[0].load_state_dict(model[0].state_dict())
        second.load_state_dict(reloaded(first.state_dict()))
        train_all([second], [resumed], 3)
        return flat(resumed[0]).equal(flat(fine_tuning_model(0)[0]))

    assert all(in_threads(2, body))


def test_a_layer_that_another_optimizer_trains_is_left_alone():
    with swarm_of(2) as peers:
        models = [fine_tuning_model(seed, frozen=False) for seed in range(2)]
        personal = [torch.optim.SGD(model[0].parameters(), 0.1) for model in models]
        first = wrap("diloco", models[0][2].parameters(), peers[0])
        train_all([first], models[:1], 2)
        await_round(peers[1], 2)
        wrap("diloco", models[1][2].parameters(), peers[1])
    assert flat(models[1][2]).equal(flat(models[0][2]))
    assert personal[1].param_groups[0]["params"][0].equal(network(1)[0].weight)


def test_two_optimizers_do_not_mistake_each_others_download_for_a_user_load():
    def body(group):
        model = fine_tuning_model(0)
        both = [wrap("diloco", [p], group) for p in model[2].parameters()]
        if group.rank == 1:
            model.load_state_dict(fine_tuning_model(7).state_dict())
        for optimizer in both:
            optimizer.step()
        return flat(model).equal(flat(fine_tuning_model(7)))

    assert all(in_threads(2, body))


def test_updating_a_frozen_ema_teacher_is_not_mistaken_for_a_load(caplog):
    def body(group):
        model = network()
        model[1].teacher = copy.deepcopy(model[0]).requires_grad_(False)
        optimizer = wrap("diloco", model.parameters(), group)
        for step in range(12):
            backward(model, batch(100 * group.rank + step))
            optimizer.step()
            model[1].teacher.weight.data.lerp_(model[0].weight.data, 0.05)
        return optimizer.epoch

    assert in_threads(2, body) == [6, 6]
    assert "prevails" not in caplog.text


def test_an_averagers_lossy_codecs_spare_the_frozen_parameters_in_its_optimizer():
    models = [fine_tuning_model(seed) for seed in range(2)]
    with swarm_of(2) as peers:
        averagers = [
            TrainingAverager(
                torch.optim.SGD(model.parameters()), peer, codec="eden2", state_codec="eden2"
            )
            for model, peer in zip(models, peers, strict=True)
        ]
        assert averagers[1].download_state()
        map_in_threads(TrainingAverager.step, averagers)
        assert sum(peer.stats()["bytes_sent"] for peer in peers) < models[0].base.weight.numel()
    assert flat(models[0]).equal(flat(models[1]))
    assert flat(models[0][0]).equal(flat(fine_tuning_model(0)[0]))
    assert models[0].base.weight.equal(fine_tuning_model(0).base.weight)


def test_one_bit_adam_copies_the_frozen_layer_from_rank_zero():
    def body(group):
        OneBitAdam(
            (model := fine_tuning_model(group.rank))[2].parameters(), warmup_steps=1, group=group
        )
        return flat(model).equal(flat(fine_tuning_model(0))), group.stats()["bytes_sent"] < 10_000

    assert in_threads(2, body) == [(True, True)] * 2
