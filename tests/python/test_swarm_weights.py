"""Tests that a swarm's optimizers never lose loaded weights, checkpoints or buffers.

The founder is the peer that started the swarm. A newcomer is a peer that joined it later.
"""

import copy
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import thinwire as tw
from ranks import DEADLINE, eventually, in_threads
from swarm_models import (  # noqa: F401
    await_round,
    backward,
    batch,
    flat,
    frozen_heap,
    load_distributed,
    long_peer_timeouts,
    network,
    one_thread,
    own_state,
    peers_of,
    progress_of,
    reloaded,
    save_distributed,
)
from swarms import SECRET, map_in_threads, swarm_of
from thinwire.swarm._offers import Offers
from thinwire.torch import CollaborativeOptimizer, DiLoCo, TrainingAverager
from thinwire.torch._swarm import provenance, replicated_state

pytestmark = pytest.mark.usefixtures("one_thread", "long_peer_timeouts", "frozen_heap")

SWARM_METHODS = ["diloco", "gradients", "local_updates"]
METHODS_AND_KINDS = [("diloco", "group"), *((method, "swarm") for method in SWARM_METHODS)]


def wrap(method, model, peer, lr=0.05, **options):
    """Wraps SGD in the given method. A single peer then has a round every second step."""
    inner = torch.optim.SGD(model.parameters(), lr, momentum=0.5)
    if method == "diloco":
        return DiLoCo(inner, peer, **{"sync_every": 2} | options)
    options = {"target_batch_size": 16, "batch_size": 8} | options
    return CollaborativeOptimizer(inner, peer, local_updates=method == "local_updates", **options)


def take_steps(optimizer, model, steps):
    for step in steps:
        backward(model, batch(step))
        optimizer.step()


def train_until(optimizer, model, epoch, seed=0):
    for step in range(1000 * seed, 10**9):
        if optimizer.epoch >= epoch:
            return
        take_steps(optimizer, model, [step])


def train_all(optimizers, models, epoch):
    map_in_threads(train_until, optimizers, models, [epoch] * len(models), range(len(models)))


def wrap_all(method, models, peers, **options):
    return map_in_threads(lambda *each: wrap(method, *each, **options), models, peers)


def has_same_state(a, b):
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


@pytest.mark.parametrize(("method", "kind"), METHODS_AND_KINDS)
@pytest.mark.parametrize("loaders", [[1], [0, 1]])
def test_weights_loaded_after_wrapping_reach_all_peers(method, kind, loaders):
    """The load comes once before training and once in the middle of it. The learning rate is 0."""
    with peers_of(kind, 2) as peers:
        models = [network(seed) for seed in range(2)]
        optimizers = wrap_all(method, models, peers, lr=0)
        for seed, epoch in [(7, 3), (8, 6)]:
            for i in loaders:
                for own, new in zip(
                    models[i].parameters(), network(seed).parameters(), strict=True
                ):
                    own.data.copy_(new)  # Only the values reveal a write to .data.
            train_all(optimizers, models, epoch)
            assert all(has_same_state(model, network(seed)) for model in models)


@pytest.mark.parametrize(("method", "kind"), METHODS_AND_KINDS)
def test_loading_after_wrapping_trains_as_loading_before(method, kind):
    def run(late):
        with peers_of(kind, 1) as [peer]:
            optimizer = wrap(method, model := network(0 if late else 7), peer)
            model.load_state_dict(network(7).state_dict())
            take_steps(optimizer, model, range(6))
            return model

    assert has_same_state(run(late=True), run(late=False))


@pytest.mark.parametrize("kind", ["group", "swarm"])
def test_neither_a_running_round_nor_the_outer_momentum_moves_loaded_weights(kind):
    with peers_of(kind, 1) as [peer]:
        optimizer = wrap("diloco", model := network(), peer, overlap_steps=2)
        take_steps(optimizer, model, range(4))
        model.load_state_dict(network(7).state_dict())
        optimizer.param_groups[0]["lr"] = 0
        take_steps(optimizer, model, range(6))
    assert has_same_state(model, network(7))


@pytest.mark.parametrize(
    "edit", [lambda x: x.clamp_(-0.38, 0.38), lambda x: x.div_(x.norm(dim=1, keepdim=True))]
)
def test_an_edit_after_each_step_is_part_of_training(edit):
    """If the edit were mistaken for a load, one rank's steps would replace the mean."""

    def body(group):
        optimizer = wrap(
            "diloco", model := network(), group, sync_every=4, outer_lr=1, outer_momentum=0
        )

        def step():
            backward(model, batch(100 * group.rank + optimizer.steps))
            optimizer.step()
            result = flat(model)
            edit(model[0].weight.data)
            return result

        while optimizer.epoch < 1:
            step()
        for _ in range(3):
            step()
        before, optimizer.param_groups[0]["lr"] = flat(model), 0
        return before, step()

    (a, mean), (b, _) = in_threads(2, body)
    assert not a.allclose(b)
    torch.testing.assert_close(mean, (a + b) / 2)


def test_an_edit_every_few_steps_is_part_of_training(caplog):
    """Lookahead moves halfway back every third step. Only its first edit looks like a load."""

    def body(group):
        optimizer = wrap("diloco", model := network(), group, sync_every=4)
        slow = [p.detach().clone() for p in model.parameters()]
        for step in range(1, 25):
            take_steps(optimizer, model, [100 * group.rank + step])
            if step % 3 == 0:
                for old, new in zip(slow, model.parameters(), strict=True):
                    new.data.copy_(old.lerp_(new.data, 0.5))

    in_threads(2, body)
    assert caplog.text.count("another peer's state prevails") == 1


@pytest.mark.parametrize("method", SWARM_METHODS)
def test_a_newcomer_takes_the_founders_weights_before_any_round(method):
    """The test also swaps the seeds, so that it cannot pass by a lucky order of hashes."""
    for first, second in [(0, 1), (1, 0)]:
        with swarm_of(2) as peers:
            founder = wrap(method, model := network(first), peers[0], lr=0)
            newcomer = wrap(method, other := network(second), peers[1], lr=0)
            assert has_same_state(other, network(first))
            train_all([founder, newcomer], [model, other], 1)
            assert has_same_state(model, network(first))


@pytest.mark.parametrize("method", SWARM_METHODS)
def test_a_founder_that_wraps_last_keeps_its_weights(method, caplog):
    with swarm_of(2) as peers:
        newcomer = wrap(method, other := network(1), peers[1], lr=0)
        founder = wrap(method, model := network(7), peers[0], lr=0)
        train_all([founder, newcomer], [model, other], 1)
    assert all(has_same_state(it, network(7)) for it in (model, other))
    assert "another peer's state prevails" in caplog.text


@pytest.mark.parametrize("method", SWARM_METHODS)
@pytest.mark.parametrize("loads_late", [False, True])
def test_a_founder_keeps_its_weights_though_a_newcomer_has_had_rounds(method, loads_late):
    with swarm_of(2) as peers:
        if loads_late:
            founder = wrap(method, model := network(2), peers[0], lr=0)
        newcomer = wrap(method, other := network(1), peers[1], lr=0, matchmaking_time=0.1)
        train_until(newcomer, other, 3)
        await_round(peers[0], 3)
        if loads_late:
            model.load_state_dict(network(7).state_dict())
        else:
            founder = wrap(method, model := network(7), peers[0], lr=0)
        train_until(newcomer, other, 4 * loads_late)
        newcomer._peers._options["matchmaking_time"] = DEADLINE
        take_steps(founder, model, [0])
        eventually(lambda: progress_of(peers[1])[0].version > progress_of(peers[0])[0].version)
        train_all([founder, newcomer], [model, other], 6)
    assert all(has_same_state(it, network(7)) for it in (model, other))


def test_a_founder_is_refused_where_it_would_drop_a_long_run(monkeypatch):
    monkeypatch.setattr(provenance, "_MAX_DROPPABLE_AGE_SECONDS", 0)
    with swarm_of(2) as peers:
        train_until(wrap("diloco", other := network(1), peers[1]), other, 2)
        await_round(peers[0], 2)
        with pytest.raises(tw.MismatchError, match="make the Swarm with peers="):
            wrap("diloco", model := network(7), peers[0])
    assert has_same_state(model, network(7))


def test_a_restarted_founder_adopts_the_running_state():
    with swarm_of(2) as peers:
        train_until(wrap("diloco", other := network(1), peers[1]), other, 2)
        with tw.Swarm("test", SECRET, peers[1].address) as restarted:
            restarted._is_founder = True  # As if the others had dialled its old address.
            await_round(restarted, 2)
            assert wrap("diloco", model := network(7), restarted).epoch == 2
    assert has_same_state(model, other)


def test_a_founder_that_wraps_a_new_model_adopts_the_state_of_the_run_it_began():
    """The other peer had the founder's weights from the start, and so has downloaded nothing."""
    with swarm_of(2) as peers:
        models = [network(7), network(7)]
        optimizers = [wrap("diloco", *each) for each in zip(models, peers, strict=True)]
        train_all(optimizers, models, 2)
        optimizers[0].close()
        await_round(peers[0], 2)
        assert wrap("diloco", model := network(1), peers[0]).epoch == 2
    assert has_same_state(model, models[1])


def test_weights_loaded_by_a_peer_that_missed_several_rounds_win():
    with swarm_of(2) as peers:
        models = [network(), network()]
        fast, slow = optimizers = wrap_all("diloco", models, peers, lr=0)
        train_all(optimizers, models, 1)
        fast._peers._options["matchmaking_time"] = 0.1
        train_until(fast, models[0], 3)
        await_round(peers[1], 3)
        models[1].load_state_dict(network(7).state_dict())
        slow.finish()
        eventually(lambda: progress_of(peers[0])[0].version > progress_of(peers[1])[0].version)
        take_steps(fast, models[0], range(2))
    assert all(has_same_state(model, network(7)) for model in models)


def test_an_averager_that_came_first_keeps_its_weights():
    for first, second in [(0, 1), (1, 0)]:
        with swarm_of(2) as peers:
            models = [network(first), network(second)]
            averagers = [
                TrainingAverager(torch.optim.SGD(model.parameters()), peer)
                for model, peer in zip(models, peers, strict=True)
            ]
            assert [averager.download_state() for averager in averagers] == [False, True]
            assert all(has_same_state(model, network(first)) for model in models)


def test_a_founders_averager_keeps_its_weights_though_it_came_last():
    with swarm_of(2) as peers:
        newcomer = TrainingAverager(torch.optim.SGD((other := network(1)).parameters()), peers[1])
        founder = TrainingAverager(torch.optim.SGD(network(7).parameters()), peers[0])
        assert [founder.download_state(), newcomer.download_state()] == [False, True]
    assert has_same_state(other, network(7))


def test_an_averagers_background_round_leaves_loaded_weights_alone():
    models = [network(seed) for seed in range(2)]
    with swarm_of(2) as peers:
        averagers = [
            TrainingAverager(torch.optim.SGD(model.parameters()), peer)
            for model, peer in zip(models, peers, strict=True)
        ]
        map_in_threads(TrainingAverager.start, averagers)
        models[0].load_state_dict(network(7).state_dict())
        map_in_threads(TrainingAverager.finish, averagers)
        assert has_same_state(models[0], network(7))
        torch.testing.assert_close(flat(models[1]), (flat(network(0)) + flat(network(1))) / 2)

        mean = (flat(models[0]) + flat(models[1])) / 2
        map_in_threads(TrainingAverager.start, averagers)
        map_in_threads(TrainingAverager.finish, averagers)
    torch.testing.assert_close(flat(models[0]), mean)


def test_weights_loaded_after_wrapping_can_be_downloaded_before_the_first_step():
    with swarm_of(2) as peers:
        wrap("diloco", model := network(0), peers[0])
        model.load_state_dict(network(7).state_dict())
        wrap("diloco", other := network(1), peers[1])
    assert has_same_state(other, network(7))


def test_a_newcomers_pretrained_weights_do_not_reset_a_run(caplog):
    with swarm_of(2) as peers:
        founder = wrap("diloco", model := network(), peers[0])
        train_until(founder, model, 3)
        await_round(peers[1], 3)
        newcomer = wrap("diloco", other := network(1), peers[1])
        other.load_state_dict(network(7).state_dict())
        take_steps(newcomer, other, [0])
        assert (newcomer.epoch, has_same_state(other, model)) == (3, True)
    assert "another peer's state prevails" in caplog.text


def checkpoint_of(method, steps):
    """Returns optimizer state and weights after ``steps``, and the model three steps later."""
    with swarm_of(1) as [peer]:
        optimizer = wrap(method, model := model_with_buffers(), peer)
        take_steps(optimizer, model, range(steps))
        saved = reloaded((optimizer.state_dict(), model.state_dict()))
        take_steps(optimizer, model, range(steps, steps + 3))
    return *saved, model


def resume(order, state, weights, make):
    """Wraps a model, loads its weights and loads the optimizer's state, in the given order."""
    model = model_with_buffers(5)
    for action in order.split():
        if action == "wrap":
            optimizer = make(model)
        elif action == "model":
            model.load_state_dict(weights)
        else:
            optimizer.load_state_dict(copy.deepcopy(state))
    return optimizer, model


ORDERS = ["model wrap state", "wrap model state", "wrap state model"]


@pytest.mark.parametrize("method", SWARM_METHODS)
@pytest.mark.parametrize("order", ORDERS)
def test_resuming_beside_a_fresh_peer_equals_an_unbroken_run(method, order):
    state, weights, unbroken = checkpoint_of(method, 9)
    with swarm_of(2) as peers:
        fresh = wrap(method, other := model_with_buffers(1), peers[0])
        train_until(fresh, other, 1)
        await_round(peers[1], 1)
        optimizer, model = resume(order, state, weights, lambda it: wrap(method, it, peers[1]))
        optimizer.finish()
        await_round(peers[0], 4)
        take_steps(fresh, other, [0])
        assert fresh.epoch == 4
        fresh.close()
        eventually(lambda: not progress_of(peers[1]))
        take_steps(optimizer, model, range(9, 12))
    assert has_same_state(model, unbroken)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("method", "kind"), METHODS_AND_KINDS)
@pytest.mark.parametrize("as_objects", [False, True])
def test_resuming_through_torch_distributed_checkpoint(method, kind, as_objects, tmp_path):
    def run(model, resumed):
        with peers_of(kind, 1) as [peer]:
            optimizer = wrap(method, model, peer)
            take_steps(optimizer, model, range(0 if resumed else 5))
            if as_objects:
                move = dcp.load if resumed else dcp.save
                move({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path)
            else:
                (load_distributed if resumed else save_distributed)(model, optimizer, tmp_path)
            take_steps(optimizer, model, range(5, 10))
        return model

    assert has_same_state(run(network(), resumed=False), run(network(1), resumed=True))


@pytest.mark.parametrize("method", SWARM_METHODS)
def test_asking_for_the_state_of_a_new_optimizer_takes_no_step(method):
    def run(asks):
        with swarm_of(1) as [peer]:
            optimizer = wrap(method, model := network(), peer)
            for _ in range(asks):
                get_optimizer_state_dict(model, optimizer)
            take_steps(optimizer, model, range(4))
        return model

    assert has_same_state(run(asks=1), run(asks=0))


def test_a_full_state_dict_loads_only_without_the_full_state_dict_option():
    full = StateDictOptions(full_state_dict=True)
    with peers_of("group", 1) as [group]:
        model, other = network(), network(1)
        first, second = wrap("diloco", model, group), wrap("diloco", other, group)
        take_steps(first, model, range(3))
        state = reloaded(get_optimizer_state_dict(model, first, options=full))
        with pytest.raises(tw.DecodeError, match="leave that option out"):
            set_optimizer_state_dict(other, second, state, options=full)
        set_optimizer_state_dict(other, second, state)
    torch.testing.assert_close([*second.state.values()], [*first.state.values()])


def test_a_plain_optimizers_checkpoint_on_one_peer_resumes_for_all():
    plain = torch.optim.SGD((reference := network()).parameters(), 0.05, momentum=0.5)
    take_steps(plain, reference, range(3))
    with swarm_of(2) as peers:
        models = [copy.deepcopy(reference) for _ in peers]
        optimizers = wrap_all("gradients", models, peers, lr=1, target_batch_size=1)
        optimizers[1].load_state_dict(reloaded(plain.state_dict()))
        eventually(lambda: progress_of(peers[0])[0].version > progress_of(peers[1])[0].version)
        take_steps(optimizers[0], models[0], [0])  # Peer 0 downloads and drops this batch.
        map_in_threads(take_steps, optimizers, models, [[3]] * 2)
    take_steps(plain, reference, [3])
    torch.testing.assert_close([*map(flat, models)], [flat(reference)] * 2)


def test_loading_a_plain_optimizers_state_applies_a_running_round():
    def run(action):
        with peers_of("group", 1) as [group]:
            optimizer = wrap("diloco", model := network(), group, overlap_steps=2)
            take_steps(optimizer, model, range(3))
            action(optimizer)
        return model

    loaded = run(lambda it: it.load_state_dict(it.optimizer.state_dict()))
    assert has_same_state(loaded, run(DiLoCo.finish))


def test_weights_swapped_in_for_saving_disturb_neither_the_run_nor_the_checkpoint():
    def run(swaps):
        with peers_of("group", 1) as [group]:
            optimizer = wrap("diloco", model := network(), group)
            take_steps(optimizer, model, range(3))
            weights = copy.deepcopy(model.state_dict())
            model.load_state_dict(network(7).state_dict() if swaps else weights)
            state = reloaded(optimizer.state_dict())
            model.load_state_dict(weights)
            take_steps(optimizer, model, range(3, 6))

            resumed = wrap("diloco", other := network(7), group)
            resumed.load_state_dict(state)
            resumed.param_groups[0]["lr"] = 0
            resumed.outer_optimizer.state.clear()
            take_steps(resumed, other, range(3))
        assert has_same_state(other, network(7))
        return model

    assert has_same_state(run(swaps=True), run(swaps=False))


def test_an_averager_keeps_residuals_that_were_loaded_before_it_was_made():
    def make(peer):
        return TrainingAverager(torch.optim.SGD(network().parameters()), peer, codec="sign+ef")

    with swarm_of(2) as peers, swarm_of(1) as [resumed]:
        map_in_threads(TrainingAverager.step, [*map(make, peers)])
        resumed.load_state_dict(saved := peers[0].state_dict(key="averager"), key="averager")
        make(resumed)
        assert resumed.state_dict(key="averager")["streams"].keys() == saved["streams"].keys()
        assert saved["streams"]


def test_a_checkpoint_older_than_the_running_state_changes_nothing():
    state, weights, _ = checkpoint_of("gradients", 4)
    with swarm_of(2) as peers:
        first = wrap("gradients", model := model_with_buffers(), peers[0])
        train_until(first, model, 5)
        await_round(peers[1], 5)
        late, other = resume(ORDERS[0], state, weights, lambda it: wrap("gradients", it, peers[1]))
    assert (late.epoch, has_same_state(other, model)) == (5, True)


@pytest.mark.parametrize("order", ORDERS)
def test_a_checkpoint_replaces_a_short_run_from_other_weights_with_more_epochs(order, caplog):
    state, weights, _ = checkpoint_of("diloco", 4)
    with swarm_of(2) as peers:
        fresh = wrap("diloco", other := model_with_buffers(1), peers[0])
        train_until(fresh, other, 5)
        await_round(peers[1], 5)
        optimizer, model = resume(order, state, weights, lambda it: wrap("diloco", it, peers[1]))
        optimizer.param_groups[0]["lr"] = 0
        take_steps(optimizer, model, [0])
        eventually(lambda: progress_of(peers[0])[0].version > fresh._peers.version)
        take_steps(fresh, other, [0])
    assert (optimizer.epoch, fresh.epoch) == (2, 2)
    assert "this peer drops its training" in caplog.text
    assert all(it[0].weight.equal(weights["0.weight"]) for it in (model, other))


def test_weights_that_differ_from_the_loaded_optimizer_state_are_kept():
    state, _, _ = checkpoint_of("diloco", 1)
    with swarm_of(1) as [peer]:
        weights = model_with_buffers(7).state_dict()
        optimizer, model = resume(ORDERS[0], state, weights, lambda it: wrap("diloco", it, peer))
        optimizer.param_groups[0]["lr"] = 0
        take_steps(optimizer, model, range(4))
    assert flat(model).equal(flat(model_with_buffers(7)))


def test_a_group_resumes_between_rounds_in_any_order_and_from_one_ranks_files():
    def first(group):
        optimizer = wrap("diloco", model := model_with_buffers(), group, sync_every=4)
        take_steps(optimizer, model, range(100 * group.rank, 100 * group.rank + 6))
        saved = reloaded((optimizer.state_dict(), model.state_dict()))
        take_steps(optimizer, model, range(group.rank, group.rank + 6))
        return *saved, model

    def second(group, orders):
        state, weights, _ = unbroken[group.rank]
        optimizer, model = resume(
            orders[group.rank], state, weights, lambda it: wrap("diloco", it, group, sync_every=4)
        )
        take_steps(optimizer, model, range(group.rank, group.rank + 6))
        return model

    unbroken = in_threads(2, first)
    for order in ORDERS:
        models = in_threads(2, lambda group, order=order: second(group, [order] * 2))
        assert all(map(has_same_state, models, [model for *_, model in unbroken]))
    for lacking in ("wrap", "wrap state"):
        models = in_threads(2, lambda group, it=lacking: second(group, ["wrap model state", it]))
        assert flat(models[0]).equal(flat(models[1]))
        assert (flat(models[0]) - flat(unbroken[0][2])).norm() < 0.1 * flat(models[0]).norm()


class ChangingBuffers(nn.Module):
    """A layer that assigns new tensors to its buffers. One is large, and one changes shape."""

    def __init__(self):
        super().__init__()
        self.register_buffer("large", torch.zeros(10_000))
        self.register_buffer("grown", torch.zeros(0))
        self.register_buffer("mask", torch.full((200, 200), 0.1))
        self.register_buffer("constants", torch.linspace(0.1, 0.9, 99))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, x):
        self.large, self.grown = self.large + x.detach().abs().mean(), x.detach()[0].clone()
        self.cache = x.detach().flatten()[: 1 + int(x[0, 0] > 0)]
        return x

    def _load_from_state_dict(self, state, prefix, *rest):
        self.grown = torch.empty_like(state[f"{prefix}grown"])
        super()._load_from_state_dict(state, prefix, *rest)


def model_with_buffers(seed=0):
    model = network(seed)
    return model.insert(1, nn.BatchNorm1d(16, affine=False)).insert(2, ChangingBuffers())


@pytest.mark.parametrize("method", SWARM_METHODS)
def test_buffers_are_downloaded_and_averaged_and_constants_stay(method):
    with swarm_of(2) as peers:
        first = wrap(method, model := model_with_buffers(), peers[0])
        train_until(first, model, 2)
        await_round(peers[1], 2)
        second = wrap(method, other := model_with_buffers(1), peers[1])
        assert has_same_state(other, model)
        train_all([first, second], [model, other], 5)
    other[1].num_batches_tracked.copy_(model[1].num_batches_tracked)  # Counted per peer.
    assert has_same_state(other, model)
    assert model[2].constants.equal(ChangingBuffers().constants)
    assert second.last_round.bytes_sent < model[2].mask.nbytes / 2


def test_constants_that_are_loaded_after_wrapping_stay_out_of_rounds():
    with swarm_of(1) as [peer]:
        optimizer = wrap("diloco", model := model_with_buffers(), peer)
        weights = model_with_buffers(7).state_dict()
        model.load_state_dict(weights | {"2.mask": 2 * weights["2.mask"]})
        take_steps(optimizer, model, range(2))
        assert len(own_state(optimizer)["varying"]) == 3 + 2  # BatchNorm's, `large` and `grown`.


def test_running_statistics_become_the_mean_of_the_peers():
    models = [model_with_buffers() for _ in range(4)]
    with peers_of("group", 2) as ranks, swarm_of(2) as peers:
        dilocos = wrap_all("diloco", models[:2], ranks, lr=0, sync_every=1)
        averagers = [
            TrainingAverager(torch.optim.SGD(model.parameters()), peer)
            for model, peer in zip(models[2:], peers, strict=True)
        ]
        for i, model in enumerate(models):
            backward(model, batch(i % 2))
        exact = (models[0][1].running_var + models[1][1].running_var) / 2
        map_in_threads(lambda it: it.step(), dilocos + averagers)
    torch.testing.assert_close([model[1].running_var for model in models], [exact] * 4)


@pytest.mark.parametrize(("method", "kind"), METHODS_AND_KINDS[:3])
def test_two_optimizers_share_their_peers_and_a_checkpoint_touches_only_one(method, kind):
    """The models have the same shapes, so only their keys keep them apart."""
    options = {"codec": "sign+ef"} if kind == "group" else {"lr": 0}

    def run(peers, seeds):
        models = [[network(seed) for _ in peers] for seed in seeds]
        optimizers = [wrap_all(method, each, peers, **options) for each in models]
        early = [copy.deepcopy(it.state_dict()) for it in optimizers[0]]
        for epoch in range(1, 4):
            for each in zip(optimizers, models, strict=True):
                train_all(*each, epoch)
        if kind == "group" and len(seeds) > 1:
            map_in_threads(DiLoCo.load_state_dict, optimizers[0], early)
        train_all(optimizers[-1], models[-1], 5)
        return models[-1][0]

    with peers_of(kind, 2) as shared, peers_of(kind, 2) as own:
        assert has_same_state(run(shared, [0, 1]), run(own, [1]))


def test_a_new_optimizer_over_the_same_parameters_takes_the_old_ones_key():
    with swarm_of(2) as peers:
        old = wrap("diloco", model := network(), peers[0])
        new = wrap("diloco", model, peers[0])
        old.close()
        train_until(new, model, 2)
        await_round(peers[1], 2)
        assert wrap("diloco", network(1), peers[1]).epoch == 2


@pytest.mark.parametrize(("method", "kind"), [("diloco", "group"), ("local_updates", "swarm")])
def test_rounding_to_bfloat16_is_not_sent_as_progress(method, kind):
    options = {"outer_momentum": 0} if method == "diloco" else {}
    with peers_of(kind, 1) as [peer]:
        optimizer = wrap(method, model := network().bfloat16(), peer, **options)
        common = own_state(optimizer)["common" if method == "diloco" else "held"]
        for x in common.values():
            x *= 1 + 2**-12  # Between two values of bfloat16.
        before, optimizer.param_groups[0]["lr"] = copy.deepcopy(common), 0
        take_steps(optimizer, model, range(8))
    assert optimizer.epoch == 4
    torch.testing.assert_close(common, before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("diloco", {"fragments": 2, "codec": "eden4"}),
        ("gradients", {"codec": "lowrank:rank=1", "average_state_every": 2}),
        ("local_updates", {"codec": "int8"}),
    ],
)
def test_training_continues_during_a_download_and_the_newcomer_replays_the_rounds(
    method, options, monkeypatch
):
    """Each snapshot is delayed until the founder has had three more epochs.

    A founder that paused for the download would therefore hang.
    """
    make, snapshots, stop = Offers._snapshot, [], threading.Event()

    def delayed_snapshot(offers, *request):
        snapshots.append(snapshot := make(offers, *request))
        epoch = founder.epoch
        eventually(lambda: founder.epoch >= epoch + 3)
        return snapshot

    def keep_training():
        while not (stop.is_set() or (founder.last_round and founder.last_round.contributors[1:])):
            take_steps(founder, model, [0])

    def join():
        try:
            eventually(lambda: any(it.version.step > 2 for it in progress_of(peers[1])))
            newcomer = wrap(method, other, peers[1], **options)
            while newcomer.last_round is None:
                take_steps(newcomer, other, [0])
            return newcomer
        finally:
            stop.set()

    monkeypatch.setattr(Offers, "_snapshot", delayed_snapshot)
    monkeypatch.setattr(replicated_state, "_SHORT_DOWNLOAD", 0)
    options = options | {"matchmaking_time": DEADLINE}
    with swarm_of(2) as peers:
        model, other = model_with_buffers(), model_with_buffers(1)
        founder = wrap(method, model, peers[0], **options)
        _, newcomer = map_in_threads(lambda body: body(), [keep_training, join])
        train_all([founder, newcomer], [model, other], founder.epoch + 2)
        if method == "diloco":
            map_in_threads(DiLoCo.outer_step, [founder, newcomer])
    assert len(snapshots) >= 2
    assert len(founder.last_round.members) == 2
    assert flat(other).equal(flat(model))
