"""Tests that a script's writes to a model that has a ``StoreTrainer`` reach every rank."""

import copy
import threading
from functools import partial

import pytest
import torch
from torch import nn

from ranks import DEADLINE, normal
from stores import with_store
from thinwire.torch import StoreTrainer

ADAM = partial(torch.optim.Adam, lr=0.05)
assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-3)


def values(shape, *seed):
    return torch.from_numpy(normal(shape, seed))


def network(seed):
    """Returns a model with a frozen first layer and a constant buffer."""
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
    for number, parameter in enumerate(model.parameters()):
        parameter.data = values(parameter.shape, seed, number)
    model[0].requires_grad_(False)
    model.register_buffer("offset", values(4, seed))
    return model


def train(model, optimizer, ranks, steps, after_step=lambda model: None):
    for step in steps:
        optimizer.zero_grad()
        for rank in ranks:
            (model(values((8, 4), rank, step) + model.offset) - 1).square().mean().backward()
        optimizer.step()
        after_step(model)
    return copy.deepcopy(model.state_dict())


@pytest.mark.parametrize(("mode", "workers"), [("sync", 2), ("async", 1)])
def test_writes_between_steps_reach_the_servers(mode, workers):
    def constrain(model):
        model[2].weight.data.clamp_(-0.5, 0.5)  # Writing to .data does not bump _version.
        with torch.no_grad():
            model[2].bias.mul_(0.5)

    def body(store):
        trainer = StoreTrainer(model := network(0), ADAM(model.parameters()), store)
        train(model, trainer, [store.rank], range(3), constrain)
        trainer = StoreTrainer(model, trainer.optimizer, store)
        return train(model, trainer, [store.rank], [3])

    optimizer = ADAM((model := network(0)).parameters())
    train(model, optimizer, range(workers), range(3), constrain)
    expected = train(model, optimizer, range(workers), [3])
    assert_close(with_store(workers, body, mode), [expected] * workers)


def test_a_save_after_a_write_does_not_reach_a_slow_ranks_pull(tmp_path):
    saved = threading.Event()

    def halve(model):
        model[2].bias.data.mul_(0.5)

    def body(store):
        def late_pull(*arguments, **options):
            if arguments[0] == "2.bias":  # The last key, whose push has completed rank 0's step.
                saved.wait(0.5)  # This times out unless the save wrongly overtakes the pull.
            return pull(*arguments, **options)

        trainer = StoreTrainer(model := network(0), ADAM(model.parameters()), store)
        if store.rank == 1:
            pull, store.pull = store.pull, late_pull
        weights = train(model, trainer, [store.rank], [0], halve)
        if store.rank == 0:
            trainer.save(tmp_path / "store")
            saved.set()
        trainer.load(tmp_path / "store")
        return weights, model.state_dict()

    expected = train(model := network(0), ADAM(model.parameters()), range(2), [0], halve)
    assert_close(with_store(2, body), [(expected, expected)] * 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_an_async_write_to_one_element_keeps_other_workers_updates_to_the_rest(dtype, tmp_path):
    def body(store):
        model = nn.ParameterList([torch.zeros(3, dtype=dtype)])
        trainer = StoreTrainer(model, torch.optim.SGD(model.parameters(), 1), store)
        trainer.step()
        store.barrier()
        if store.rank == 0:
            model[0].grad = torch.tensor([1, 2, 3], dtype=dtype)
            trainer.step()
        store.barrier()
        if store.rank == 1:
            model[0].data[1] = 7
            trainer.save(tmp_path / "store")
        store.barrier()
        trainer.load(tmp_path / "store")
        return model[0].tolist()

    assert with_store(2, body, "async") == [[-1, 7, -3]] * 2


def test_an_async_write_counts_even_if_another_worker_wrote_the_same_value():
    thread_barrier = threading.Barrier(2, timeout=DEADLINE)  # store.barrier() would start an epoch.

    def body(store):
        model = nn.ParameterList([torch.zeros(1)])
        trainer = StoreTrainer(model, torch.optim.SGD(model.parameters(), 1), store)
        for active_rank in range(2):
            if active_rank == store.rank:
                model[0].grad = torch.tensor([-5.0])
                trainer.step()
                model[0].data.clamp_(max=1)
                trainer.zero_grad()
                trainer.step()
            thread_barrier.wait()
        return model[0].item()

    assert with_store(2, body, "async") == [1, 1]


@pytest.mark.parametrize("on_store", [True, False])
@pytest.mark.parametrize("how", ["load_state_dict", "data"])
def test_ranks_that_initialise_after_the_wrapping_start_from_rank_zero(on_store, how):
    def body(store):
        optimizer = ADAM((model := network(9)).parameters())
        trainer = StoreTrainer(model, optimizer, store, update_on_store=on_store)
        own = network(store.rank).state_dict()
        if how == "load_state_dict":
            model.load_state_dict(own)
        else:
            for name, tensor in model.state_dict().items():
                tensor.data.copy_(own[name])
        return train(model, trainer, [store.rank], range(2))

    optimizer = ADAM((model := network(0)).parameters())
    train(model, optimizer, [0], [0])  # Rank 1's gradient belongs to other weights.
    assert_close(with_store(2, body), [train(model, optimizer, range(2), [1])] * 2)


@pytest.mark.parametrize("on_store", [True, False])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_one_rank_loads_weights_state_and_settings_for_all(on_store, steps_before):
    def body(store):
        optimizer = ADAM((model := network(9)).parameters())
        trainer = StoreTrainer(model, optimizer, store, update_on_store=on_store)
        train(model, trainer, [store.rank], range(steps_before))
        if store.rank == 1:
            model.load_state_dict(weights)
            optimizer.load_state_dict(copy.deepcopy(state))
        train(model, trainer, [], [0])  # This step has no gradients; it shares what was loaded.
        return train(model, trainer, [store.rank], range(2, 4))

    optimizer = ADAM((model := network(0)).parameters(), lr=0.2)
    weights = train(model, optimizer, range(2), range(2))
    state = copy.deepcopy(optimizer.state_dict())
    assert_close(with_store(2, body), [train(model, optimizer, range(2), range(2, 4))] * 2)


def test_an_async_load_reaches_the_others_frozen_parameters_and_buffers():
    def body(store):
        trainer = StoreTrainer(model := network(9), ADAM(model.parameters()), store)
        if store.rank == 0:
            model.load_state_dict(network(0).state_dict())
        store.barrier()
        return train(model, trainer, [], [0])

    assert_close(with_store(2, body, "async"), [network(0).state_dict()] * 2)


def test_an_async_worker_may_load_again_what_another_has_loaded():
    thread_barrier = threading.Barrier(2, timeout=DEADLINE)  # store.barrier() would start an epoch.

    def body(store):
        trainer = StoreTrainer(model := network(9), ADAM(model.parameters()), store)
        for active_rank in range(2):
            train(model, trainer, [store.rank], range(2), lambda model: model.offset.add_(1))
            thread_barrier.wait()
            if active_rank == store.rank:
                model.load_state_dict(network(0).state_dict())
            thread_barrier.wait()
        return train(model, trainer, [], [0])

    assert_close(with_store(2, body, "async"), [network(0).state_dict()] * 2)


def test_an_async_load_of_parameters_that_the_store_lacks_must_be_made_by_all():
    loaded = threading.Event()

    def body(store):
        trainer = StoreTrainer(model := network(9), ADAM(model[2].parameters()), store)
        if store.rank == 1:
            assert loaded.wait(DEADLINE)
            with pytest.raises(RuntimeError, match="load them on every rank"):
                trainer.step()
        model.load_state_dict(network(0).state_dict())
        loaded.set()
        return train(model, trainer, [], range(2))

    assert_close(with_store(2, body, "async"), [network(0).state_dict()] * 2)


def test_a_model_loads_as_usual_once_its_store_is_closed():
    def body(store):
        return (model := network(9)), StoreTrainer(model, ADAM(model.parameters()), store)

    [(model, _trainer)] = with_store(1, body)
    model.load_state_dict(network(0).state_dict())
    assert_close(model.state_dict(), network(0).state_dict())


def test_a_resized_buffer_is_refused_and_the_error_names_the_fix(tmp_path):
    def body(store):
        trainer = StoreTrainer(model := network(0), ADAM(model.parameters()), store)
        model.offset = torch.zeros(9)
        with pytest.raises(ValueError, match="sync_buffers=False"):
            trainer.save(tmp_path / "store")

    with_store(1, body)


@pytest.mark.filterwarnings("ignore:an update of key")
@pytest.mark.parametrize(
    ("on_store", "dtype", "large"),
    [(True, torch.float32, 3e38), (True, torch.float64, 1e39), (False, torch.float16, 4e4)],
)
def test_finite_gradients_whose_sum_overflows_skip_the_whole_step(on_store, dtype, large):
    def body(store):
        model = nn.ParameterList([torch.ones(2, dtype=dtype) for _ in range(2)])
        optimizer = torch.optim.SGD(model.parameters(), 1)
        trainer = StoreTrainer(model, optimizer, store, update_on_store=on_store)
        model[0].grad, model[1].grad = (torch.full((2,), x, dtype=dtype) for x in (1, large))
        return trainer.step(), torch.cat(list(model)).tolist()

    assert with_store(2, body) == [(False, [1] * 4)] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_large_gradients_whose_sum_is_finite_are_applied(dtype):
    def body(store):
        model = nn.ParameterList([torch.zeros(2, dtype=dtype)])
        trainer = StoreTrainer(model, torch.optim.SGD(model.parameters(), 2.0**-100), store)
        model[0].grad = torch.full((2,), 2.0 ** (100 + store.rank), dtype=dtype)
        return trainer.step(), model[0].tolist()

    assert with_store(2, body) == [(True, [-3, -3])] * 2


@pytest.mark.filterwarnings("ignore:an update of key")
def test_an_overflow_that_clipping_has_hidden_skips_the_step():
    def body(store):
        model, scaler = nn.ParameterList([torch.ones(2)]), torch.amp.GradScaler("cpu")
        trainer = StoreTrainer(model, torch.optim.SGD(model.parameters(), 1), store)
        scaler.scale(model[0].sum() * (torch.inf if store.rank else 1)).backward()
        scaler.unscale_(trainer)
        nn.utils.clip_grad_value_(model.parameters(), 1)
        return scaler.step(trainer), model[0].tolist()

    assert with_store(2, body) == [(False, [1, 1])] * 2
