"""Tests that ``StoreTrainer`` and its checkpoints behave as PyTorch's optimizers do."""

import copy
import io
import threading
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from ranks import DEADLINE, normal
from stores import with_store
from thinwire.torch import StoreEmbedding, StoreTrainer

ROWS, WIDTH = 2100, 32
"""The store divides a table of this shape into two pieces."""

ADAM = partial(torch.optim.Adam, lr=0.01)
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=1e-3, momentum=0.9, dampening=0.5),
    "adamw": partial(torch.optim.AdamW, lr=0.01, amsgrad=True),
    "adagrad": partial(torch.optim.Adagrad, lr=0.1, lr_decay=0.1, initial_accumulator_value=2),
}


def values(shape, *seed):
    return torch.from_numpy(normal(shape, seed))


def randomised(model, seed):
    for number, parameter in enumerate(model.parameters()):
        parameter.data = values(parameter.shape, seed, number) / 4
    return model


def embedding_model(store, seed, **options):
    """Returns a model whose table is on ``store``, or local if ``store`` is None."""
    table = nn.Embedding.from_pretrained(values((ROWS, WIDTH), seed), freeze=False)
    if store:
        table = StoreEmbedding(store, "table", ROWS, WIDTH, weight=table.weight, **options)
    return nn.Sequential(table, randomised(nn.Linear(WIDTH, 1), seed))


def dense_model(seed):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 1))
    model[0].requires_grad_(False)
    return randomised(model, seed)


def loss_of(model, rank, step):
    if isinstance(model[0], nn.Linear | nn.BatchNorm1d):
        return (model(values((8, 4), rank, step) + rank) - 1).square().mean()
    # Every row has a gradient, so the servers' lazy update is PyTorch's dense one.
    return (model(torch.arange(ROWS)) - values((ROWS, 1), rank, step)).square().sum() / 50


def train(model, optimizer, ranks, steps):
    for step in steps:
        optimizer.zero_grad()
        sum(loss_of(model, rank, step) for rank in ranks).backward()
        optimizer.step()


def checkpoint(model, optimizer):
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same(found, expected):
    torch.testing.assert_close(found[0], expected[0], atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(found[1]["state"], expected[1]["state"], atol=1e-4, rtol=1e-3)


def plain_run(make_model, kind, steps):
    """Returns the checkpoint of one process that trains on both ranks' batches, with no store."""
    optimizer = kind((model := make_model()).parameters())
    train(model, optimizer, range(2), range(steps))
    return checkpoint(model, optimizer)


@pytest.mark.parametrize("kind", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_trainers_checkpoint_equals_pytorchs_and_resumes_without_a_store(kind):
    def body(store):
        optimizer = kind((model := embedding_model(store, store.rank)).parameters())
        train(model, StoreTrainer(model, optimizer, store), [store.rank], range(2))
        return checkpoint(model, optimizer) if store.rank == 1 else None

    saved = with_store(2, body, shard_above=0)[1]
    assert_same(saved, plain_run(partial(embedding_model, None, 0), kind, 2))
    optimizer = kind((model := embedding_model(None, 5)).parameters())
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(model, optimizer, range(2), [2])
    assert_same(checkpoint(model, optimizer), plain_run(partial(embedding_model, None, 0), kind, 3))


@pytest.mark.parametrize("kind", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("when", ["before", "after"])
def test_pytorchs_checkpoint_resumes_on_a_store(kind, when):
    def body(store):
        optimizer = kind((model := embedding_model(store, 5 + store.rank)).parameters())
        trainer = when == "after" and StoreTrainer(model, optimizer, store)
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        trainer = trainer or StoreTrainer(model, optimizer, store)
        train(model, trainer, [store.rank], range(2, 4))
        return checkpoint(model, trainer)

    saved, expected = (
        plain_run(partial(embedding_model, None, 0), kind, steps) for steps in (2, 4)
    )
    assert_same(with_store(2, body, shard_above=0)[0], expected)


@pytest.mark.parametrize("on_store", [True, False])
def test_one_rank_may_load_for_all_after_the_wrapping(on_store):
    def body(store):
        optimizer = ADAM((model := dense_model(5 + store.rank)).parameters())
        trainer = StoreTrainer(model, optimizer, store, update_on_store=on_store)
        if store.rank == 1:
            model.load_state_dict(saved[0])
            trainer.load_state_dict(copy.deepcopy(saved[1]))
        train(model, trainer, [store.rank], range(2, 4))
        return checkpoint(model, trainer)

    saved = plain_run(partial(dense_model, 0), ADAM, 2)
    optimizer = ADAM((model := dense_model(0)).parameters())
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(copy.deepcopy(saved[1]))
    train(model, optimizer, [1], [2])  # Rank 0's gradient belongs to other weights.
    train(model, optimizer, range(2), [3])
    for found in with_store(2, body):
        assert_same(found, checkpoint(model, optimizer))


def test_a_slow_workers_load_undoes_no_step():
    trained = threading.Event()

    def body(store):
        optimizer = ADAM((model := embedding_model(store, 5)).parameters())
        trainer = StoreTrainer(model, optimizer, store)
        assert store.rank == 0 or trained.wait(DEADLINE)
        model.load_state_dict(saved[0])
        trainer.load_state_dict(saved[1])
        if store.rank == 0:
            train(model, trainer, range(2), range(2, 4))
            trained.set()
        store.barrier()
        trainer.zero_grad()
        trainer.step()  # A step without gradients only pulls.
        return checkpoint(model, trainer)

    saved, expected = (
        plain_run(partial(embedding_model, None, 0), ADAM, steps) for steps in (2, 4)
    )
    assert_same(with_store(2, body, "async", shard_above=0)[1], expected)


def test_reloading_the_first_checkpoint_repeats_the_run_under_a_coarse_pull_codec():
    def body(store):
        model = randomised(nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 1)), 0)
        trainer = StoreTrainer(model, ADAM(model.parameters()), store, pull_codec="sign")
        nn.init.constant_(model[0].bias, 0.5)
        start, runs = checkpoint(model, trainer), []
        for steps in (1, 5, 1):
            train(model, trainer, [0], range(steps))
            runs.append(checkpoint(model, trainer))
            model.load_state_dict(start[0])
            trainer.load_state_dict(start[1])
        assert (runs[0][0]["0.bias"] - 0.5).abs().max() < 0.011
        assert_same(runs[2], runs[0])

    with_store(1, body)


def test_states_without_the_table_leave_it_alone_and_bad_ones_are_refused():
    def body(store):
        model = embedding_model(store, 0)
        trainer = StoreTrainer(model, ADAM(model.parameters()), store)
        train(model, trainer, [0], range(2))
        weights, state = before = checkpoint(model, trainer)
        # Earlier versions saved a placeholder for the table, and no optimizer state.
        model.load_state_dict(weights | {"0.weight": torch.zeros(1)})
        trainer.load_state_dict({"state": {}, "param_groups": state["param_groups"]})
        with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
            model.load_state_dict(weights | {"0.weight": torch.zeros(3, WIDTH)})
        wrong = {0: state["state"][0] | {"step": torch.tensor(9.0)}, 1: state["state"][2]}
        with pytest.raises(ValueError, match="no 'exp_avg' of shape"):
            trainer.load_state_dict(state | {"state": wrong})
        assert_same(checkpoint(model, trainer), before)

        model[0].persistent = False
        weights, state = checkpoint(model, trainer := StoreTrainer(model, trainer.optimizer, store))
        assert (weights["0.weight"].numel(), list(state["state"])) == (1, [1, 2])
        trainer.load_state_dict(state)
        model[0].persistent = True
        assert_same(checkpoint(model, StoreTrainer(model, trainer.optimizer, store)), before)

    with_store(1, body)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_resuming_through_torch_distributed_checkpoint(tmp_path):
    def body(store, seed, steps):
        model = embedding_model(store, seed)
        trainer = StoreTrainer(model, ADAM(model.parameters()), store)
        if steps.start:
            weights, state = get_state_dict(model, trainer)
            dcp.load({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
            set_state_dict(model, trainer, model_state_dict=weights, optim_state_dict=state)
        train(model, trainer, range(2), steps)
        if not steps.start:
            weights, state = get_state_dict(model, trainer)
            dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
        return checkpoint(model, trainer)

    with_store(1, partial(body, seed=0, steps=range(2)))
    [found] = with_store(1, partial(body, seed=5, steps=range(2, 4)))
    assert_same(found, plain_run(partial(embedding_model, None, 0), ADAM, 4))


def test_optimizer_state_moves_between_the_store_and_the_workers_with_each_new_trainer():
    def body(store):
        optimizer = ADAM((model := dense_model(0)).parameters())
        for step, on_store in enumerate((True, False, True)):
            trainer = StoreTrainer(model, optimizer, store, update_on_store=on_store)
            train(model, trainer, [store.rank], [step])
        return checkpoint(model, optimizer)

    assert_same(with_store(2, body)[0], plain_run(partial(dense_model, 0), ADAM, 3))


def test_buffers_come_from_rank_zero_and_are_in_the_stores_checkpoint(tmp_path):
    def batch_norm_model(seed):
        model = randomised(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)), seed)
        model.register_buffer("mask", values(7, seed) > 0)
        return model

    def first_job(store):
        model = batch_norm_model(store.rank)
        train(model, StoreTrainer(model, ADAM(model.parameters()), store), [store.rank], range(3))
        if store.rank == 1:
            store.save(tmp_path / "store")
        return dict(model.named_buffers())

    def second_job(store, early):
        if early:
            store.load(tmp_path / "store")
        trainer = StoreTrainer(model := batch_norm_model(9), ADAM(model.parameters()), store)
        if not early:
            trainer.load(tmp_path / "store")
        return dict(model.named_buffers())

    reference = batch_norm_model(0)
    for step in range(3):
        loss_of(reference, 0, step)
    found = with_store(2, first_job)
    found += [with_store(1, partial(second_job, early=early))[0] for early in (True, False)]
    torch.testing.assert_close(found, [dict(reference.named_buffers())] * 4)


def test_a_schedule_resumes_from_the_stores_checkpoint(tmp_path):
    def run(store, ranks, steps):
        model = dense_model(steps.start)
        optimizer = ADAM([{"params": model[:3].parameters()}, {"params": model[3].parameters()}])
        optimizer = StoreTrainer(model, optimizer, store) if store else optimizer
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=8)
        if steps.start:
            optimizer.load(tmp_path / "store")
            scheduler.load_state_dict(torch.load(tmp_path / "scheduler"))
        for step in steps:
            train(model, optimizer, ranks, [step])
            scheduler.step()
        if store and store.rank == 1 and not steps.start:
            optimizer.save(tmp_path / "store")
            torch.save(scheduler.state_dict(), tmp_path / "scheduler")
        return checkpoint(model, optimizer)

    for steps in (range(2), range(2, 4)):
        found = with_store(2, lambda store, steps=steps: run(store, [store.rank], steps))
    assert_same(found[0], run(None, range(2), range(4)))


def test_a_checkpoint_without_settings_keeps_the_optimizers_settings(tmp_path):
    def save(store):
        names, parameters = zip(*dense_model(1).named_parameters(), strict=True)
        store.init(names, parameters)
        store.set_optimizer("adam", lr=5)
        store.save(tmp_path / "store")

    def resume(store):
        trainer = StoreTrainer(model := dense_model(0), ADAM(model.parameters()), store)
        train(model, trainer, [store.rank], [0])
        trainer.load(tmp_path / "store")
        train(model, trainer, [store.rank], range(2))
        return model.state_dict()

    with_store(1, save)
    train(reference := dense_model(1), ADAM(reference.parameters()), range(2), range(2))
    torch.testing.assert_close(with_store(2, resume), [reference.state_dict()] * 2)


@pytest.mark.parametrize(("mode", "on_store"), [("sync", True), ("sync", False), ("async", True)])
def test_a_parameter_without_a_gradient_is_left_alone(mode, on_store):
    def run(ranks, wrap):
        model = nn.ParameterList([values(shape, 3) for shape in ((), (5,), (40, 40), (5,))])
        optimizer = wrap(model, torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.5))
        for step in range(4):
            optimizer.zero_grad()
            # Only rank 1 has gradients, and in steps 1 and 2 only for the last parameter.
            for rank in ranks:
                for parameter in list(model)[3 * (step in (1, 2)) :] if rank == 1 else ():
                    (parameter * values(parameter.shape, step)).sum().backward()
            optimizer.step()
        return model

    def body(store):
        model = run([store.rank], partial(StoreTrainer, store=store, update_on_store=on_store))
        return model.state_dict()

    expected = run(range(2), lambda _, optimizer: optimizer).state_dict()
    torch.testing.assert_close(with_store(2, body, mode)[1], expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "kind", [ADAM, torch.optim.RMSprop, partial(torch.optim.LBFGS, max_iter=3)]
)
def test_schedulers_closures_and_hooks_work_as_with_a_plain_optimizer(kind):
    def run(model, optimizer, ranks, divisor):
        def closure():
            optimizer.zero_grad()
            (loss := sum(loss_of(model, rank, 0) for rank in ranks) / divisor).backward()
            return loss

        calls, scheduler = [], torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        for step in range(3):
            loss = optimizer.step(closure) if step else optimizer.step(closure=closure)
            scheduler.step()
        assert (len(calls), loss.shape) == (3, ())
        return model.state_dict()

    def body(store):
        model = dense_model(store.rank)
        return run(
            model,
            StoreTrainer(model, kind(model.parameters()), store, batch_size=2),
            [store.rank],
            1,
        )

    expected = run(model := dense_model(0), kind(model.parameters()), range(2), 2)
    torch.testing.assert_close(with_store(2, body), [expected] * 2, atol=1e-4, rtol=1e-3)


def test_one_overflowing_gradient_skips_the_whole_step_on_all_ranks():
    def body(store):
        model, scaler = dense_model(0), torch.amp.GradScaler("cpu", 1024)
        trainer = StoreTrainer(model, ADAM(model.parameters()), store)
        for step in (0, 9, 1):
            trainer.zero_grad()
            scaler.scale(loss_of(model, store.rank, step)).backward()
            if (step, store.rank) == (9, 1):
                model[3].bias.grad.fill_(torch.inf)
            assert scaler.step(trainer) == (step != 9)
            scaler.update()
        return checkpoint(model, trainer)

    with pytest.warns(RuntimeWarning, match="not finite"):
        assert_same(with_store(2, body)[0], plain_run(partial(dense_model, 0), ADAM, 2))
