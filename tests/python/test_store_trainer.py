"""Tests training through a store, against one process that sees all the data."""

import copy

import pytest
import torch
from torch import nn

from ranks import normal
from stores import with_store
from thinwire.torch import StoreEmbedding, StoreTrainer

TABLE = torch.from_numpy(normal((3000, 32), 0))
TABLE[0] = 0


def network(embedding, seed=0):
    model = nn.Sequential(embedding, nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1))
    for number, parameter in enumerate(model[1:].parameters()):
        parameter.data = torch.from_numpy(normal(parameter.shape, (seed, number))) / 8
    return model


def local_embedding(sparse=False):
    return nn.Embedding.from_pretrained(TABLE.clone(), freeze=False, padding_idx=0, sparse=sparse)


def loss_of(model, rank, step):
    ids = (
        torch.randint(300, (2, 8, 4), generator=torch.Generator().manual_seed(100 * step + rank))
        ** 2
        // 30
    )
    return sum((model(half)[..., 0] - half % 2).square().sum() for half in ids)


def train(model, kind, make_step, ranks, steps=range(5)):
    optimizer = kind(
        [{"params": model[0].parameters(), "lr": 0.3}, {"params": model[1:].parameters()}], lr=0.01
    )
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    take_step = make_step(optimizer)
    for step in steps:
        loss_of(model, 9, 9).backward()  # zero_grad() must discard this gradient.
        optimizer.zero_grad()
        sum(loss_of(model, rank, step) for rank in ranks).backward()
        take_step(64 + step)
        scheduler.step()
    with torch.no_grad():
        return model(torch.arange(3000))


def reference(kind, ranks):
    def make_step(optimizer):
        def take_step(batch):
            for parameter in model.parameters():
                parameter.grad /= batch
            optimizer.step()

        return take_step

    model = network(local_embedding())
    return train(model, kind, make_step, range(ranks))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "table", "update_on_store", "on_store"),
    [
        (torch.optim.SGD, "remote", None, True),
        (torch.optim.Adagrad, "remote", None, True),
        (torch.optim.SGD, "sparse", None, True),
        (torch.optim.AdamW, "dense", None, True),
        (torch.optim.AdamW, "dense", False, False),
        (torch.optim.RMSprop, "dense", None, False),
    ],
)
def test_training_through_a_store_equals_one_process(kind, table, update_on_store, on_store):
    def body(store):
        def make_step(optimizer):
            trainer = StoreTrainer(model, optimizer, store, update_on_store=update_on_store)
            assert trainer.update_on_store == on_store
            return trainer.step

        embedding = local_embedding(sparse=table == "sparse")
        if table == "remote":
            embedding = StoreEmbedding(store, "table", 3000, 32, weight=TABLE, padding_idx=0)
        model = network(embedding, seed=store.rank)
        return train(model, kind, make_step, [store.rank])

    results = with_store(3, body, shard_above=0)
    assert torch.equal(results[0], results[1])
    torch.testing.assert_close(results[0], reference(kind, 3), atol=2e-3, rtol=0)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_training_converges_with_push_and_pull_codecs(mode, tmp_path):
    def body(store):
        model = network(
            StoreEmbedding(store, 0, 3000, 32, std=0.1, codec="int4+ef", pull_codec="int8")
        )
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        trainer = StoreTrainer(model, optimizer, store, codec="eden2", pull_codec="eden2")
        for step in range(160):
            if step == 150:
                store.barrier()
                saved = store.pull("1.weight")
                trainer.save(tmp_path / "store")
                store.barrier()
            optimizer.zero_grad()
            loss_of(model, store.rank, step).backward()
            assert trainer.step(64)
        trainer.load(tmp_path / "store")
        assert torch.equal(model[1].weight, torch.from_numpy(saved))
        return loss_of(model, 7, 7).item() / 64

    assert max(with_store(2, body, mode)) < 0.01


def test_a_new_job_resumes_from_a_periodic_checkpoint(tmp_path):
    def body(store, first):
        if first:
            store.load(tmp_path / "store")
        model = network(StoreEmbedding(store, "table", 3000, 32), seed=first)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        trainer = StoreTrainer(model, optimizer, store)
        store.save_every(tmp_path / "store", None if first else 4)
        for step in range(first, 6):
            model[1].weight.requires_grad_(step > 0)
            optimizer.zero_grad()
            loss_of(model, store.rank, step).backward()
            trainer.step(64)
        return model(torch.arange(3000)).detach()

    unbroken = with_store(2, lambda store: body(store, 0))
    assert torch.equal(with_store(2, lambda store: body(store, 4), servers=[1])[0], unbroken[0])


def test_periodic_checkpoints_are_refused_if_they_would_hold_no_parameters(tmp_path):
    def body(store):
        model = network(local_embedding())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        trainer = StoreTrainer(model, optimizer, store, update_on_store=False)
        store.save_every(tmp_path / "store", 1)
        loss_of(model, 0, 0).backward()
        with pytest.raises(RuntimeError, match="save_every has nothing to save"):
            trainer.step()

    with_store(1, body)


def test_a_trainer_and_a_table_use_the_codec_of_their_store():
    def body(store, of_store="none", **own):
        model = network(StoreEmbedding(store, "table", 3000, 32, **own))
        trainer = StoreTrainer(model, torch.optim.SGD(model.parameters(), 0.01), store, **own)
        store.set_codec(of_store)
        loss_of(model, store.rank, 0).backward()
        trainer.step()
        return model(torch.arange(3000)).detach()

    shared = with_store(2, lambda store: body(store, "int4"))[0]
    assert torch.equal(shared, with_store(2, lambda store: body(store, "sign", codec="int4"))[0])
    assert not torch.equal(shared, with_store(2, body)[0])


def test_a_table_is_clipped_unscaled_and_cleared_as_a_local_one():
    def run(model, make_step):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler("cpu")
        take_step, ids = make_step(optimizer), torch.tensor([5, 9, 5])
        model(ids + 1).sum().backward()
        optimizer.zero_grad(set_to_none=False)
        scaler.scale(model(ids).sum()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        take_step()
        return copy.deepcopy(model)(torch.arange(20))

    def body(store):
        model = network(StoreEmbedding(store, "table", 3000, 32, weight=TABLE))
        return run(model, lambda optimizer: StoreTrainer(model, optimizer, store).step)

    torch.testing.assert_close(
        with_store(1, body)[0], run(network(local_embedding()), lambda own: own.step)
    )


def test_in_async_mode_each_worker_has_its_own_batch_size():
    def body(store):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        trainer = StoreTrainer(model, torch.optim.SGD(model.parameters(), 1), store)
        for _ in range(2):
            model.weight.grad = torch.ones(1, 1)
            trainer.step([4, 1][store.rank])
            store.barrier()
        return store.pull("weight").item()

    assert with_store(2, body, "async") == [-2.5] * 2


def test_updates_on_the_workers_allow_clipping_and_skip_an_overflow():
    def body(store):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        trainer = StoreTrainer(
            model, torch.optim.SGD(model.parameters(), 1), store, update_on_store=False
        )
        model.weight.grad = torch.full((1, 1), 5.0)
        trainer.reduce_gradients()
        assert nn.utils.clip_grad_norm_(model.parameters(), 1) == 10
        trainer.update(2)
        model.weight.grad = torch.full((1, 1), torch.inf) if store.rank else None
        assert not trainer.step()
        assert model.weight.grad.isnan()
        return model.weight.item()

    with pytest.warns(RuntimeWarning, match="not finite"):
        assert with_store(2, body) == [pytest.approx(-0.5)] * 2


def test_without_a_trainer_a_table_needs_an_optimizer_and_keeps_its_values():
    def body(store):
        table, ids = StoreEmbedding(store, "table", 3000, 32, weight=TABLE), torch.tensor([5, 9])
        table(ids).sum().backward()
        table.push()
        with pytest.raises(ValueError, match="needs an optimizer"):
            store.wait()
        store.set_optimizer("sgd", lr=0.5)
        table(ids).sum().backward()
        table.push()
        return table.state_dict()["weight"]

    expected = TABLE.clone()
    expected[[5, 9]] -= 1
    torch.testing.assert_close(with_store(2, body, shard_above=0), [expected] * 2)


def test_invalid_uses_are_refused_and_leave_the_weights_alone():
    def body(store):
        model = nn.Linear(2, 2)
        sgd, rmsprop = (
            torch.optim.SGD(model.parameters(), 1),
            torch.optim.RMSprop(model.parameters()),
        )
        with pytest.raises(ValueError, match="as the store is in async mode"):
            StoreTrainer(model, sgd, store, update_on_store=False)
        with pytest.raises(ValueError, match="cannot run RMSprop"):
            StoreTrainer(model, rmsprop, store, update_on_store=True)
        with pytest.raises(ValueError, match="does not belong"):
            StoreTrainer(nn.Linear(2, 2), sgd, store)
        trainer, before = StoreTrainer(model, sgd, store), model.weight.clone()
        for mistake in (trainer.reduce_gradients, trainer.update):
            with pytest.raises(RuntimeError, match="the store"):
                mistake()
        with pytest.raises(ValueError, match="batch_size"):
            trainer.step(0)
        other = nn.Linear(2, 2)
        copy.deepcopy(model).load_state_dict(other.state_dict())
        with pytest.raises(ValueError, match="its own prefix"):
            StoreTrainer(other, torch.optim.SGD(other.parameters(), 1), store)
        with pytest.raises(ValueError, match="no row 5"):
            StoreEmbedding(store, "table", 5, 2)(torch.tensor([5]))
        assert trainer.step()
        return torch.equal(model.weight, before)

    assert with_store(1, body, "async") == [True]
