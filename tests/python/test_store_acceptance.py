"""Runs the checks of MXNet's distributed test, on dedicated and on embedded servers."""

import os

import numpy as np
import pytest
import torch
from torch import nn

import thinwire as tw
from ranks import Job, free_port, in_threads
from stores import with_store
from thinwire.torch import StoreEmbedding, StoreTrainer

SMALL, BIG, ODD = (2, 3), (1200, 1200), (1211, 1211)
ROUNDS = range(1, 8)


def check_dense(store, dtype):
    keys = {
        f"{name} {dtype}": shape
        for name, shape in zip("abcd", (SMALL, SMALL, SMALL, BIG), strict=True)
    }
    store.init(list(keys), [np.ones(shape, dtype) for shape in keys.values()])
    store.set_optimizer("add", rescale=2)
    for i in ROUNDS:
        for key, shape in keys.items():
            store.push(key, np.full(shape, store.rank + 1, dtype))
            assert (
                store.pull(key, np.zeros(shape, dtype)) == 1 + store.size * (store.size + 1) * i
            ).all()


def check_sparse(store, dtype):
    rank, ranks, rng = store.rank, range(store.size), np.random.default_rng(store.rank)
    small, big, idle = (f"{name} {dtype}" for name in ("small", "big", "idle"))
    store.init([small, big, idle], [np.ones(shape, dtype) for shape in (SMALL, BIG, BIG)])
    shared = np.flatnonzero(np.random.default_rng(99).random(1200) < 0.3)
    gains = np.zeros(1200)
    for other in ranks:
        gains[shared[:: 2 * (other + 1)]] += 2 * (other + 1)
    own = shared[:: 2 * (rank + 1)]
    for i in ROUNDS:
        store.push_rows(small, [rank % 2], np.full((1, 3), rank + 1, dtype))
        ids, values = store.pull_rows(small, wanted := rng.integers(2, size=(1, 2)).astype(dtype))
        assert (ids.tolist(), values.dtype) == (sorted(set(wanted[0])), dtype)
        for row, found in zip(ids, values, strict=True):
            assert (found == 1 + 2 * i * sum(r + 1 for r in ranks if r % 2 == row)).all()

        store.push_rows(big, own, np.full((len(own), 1200), rank + 1, dtype))
        ids, values = store.pull_rows(
            big, wanted := rng.integers(1200, size=(600, 2)).astype(dtype)
        )
        assert np.array_equal(ids, np.unique(wanted))
        assert (values == 1 + i * gains[ids, None]).all()

        store.push_rows(idle, [], np.zeros((0, 1200), dtype))
        values = store.pull_rows(idle, range(1200), dtype="float32")[1]
        assert (values.shape, values.dtype, (values == 1).all()) == (BIG, "float32", True)
        assert store.pull_rows(idle, [])[1].shape == (0, 1200)


def check_compressed(store, shape):
    workers, key = store.size, f"zeros {shape}"

    def push_then_pull(value, key=key):
        store.push(key, np.full(shape, value, np.float32), "threshold2")
        return store.pull(key, np.ones(shape, np.float32))

    store.init(
        [key, f"ones {shape}", f"fresh {shape}"],
        [np.full(shape, value, np.float32) for value in (0, 1, 0)],
    )
    assert (store.pull(key) == 0).all()
    assert (store.pull(f"ones {shape}") == 1).all()
    assert (push_then_pull(0) == 0).all()
    for value, expected in ((0.4, 0), (0.5 - 0.4, 1), (0.2, 1), (0.5 - 0.2, 2), (0.5, 3)):
        assert (push_then_pull(value) == expected * workers).all()
        if value in (0.5 - 0.2, 0.5):
            records = store.state_dict()["streams"]
            residuals = [
                record[48:] for name, record in records.items() if name.startswith(f"'{key}' piece")
            ]
            assert sum(map(len, residuals)) == 4 * np.prod(shape)
            assert not any(np.frombuffer(residual, np.float32).any() for residual in residuals)

    residual, expected, rng = (
        np.zeros(shape, np.float32),
        np.zeros(shape),
        np.random.default_rng(1),
    )
    for _ in ROUNDS:
        residual += (gradient := rng.random(shape, np.float32))
        residual -= (sent := np.float32(0.5) * (residual >= 0.5))
        expected += 2 * workers * sent
        assert np.array_equal(push_then_pull(gradient, f"fresh {shape}"), expected)


def check_many_keys(group):
    with tw.ParameterStore(group) as store:
        for shape in (SMALL, BIG):
            for j in range(100):
                dtype = np.float32 if j < 50 else np.float16
                store.init(
                    f"{j} {shape}", [np.broadcast_to(dtype(j if store.rank == 0 else -1), shape)]
                )
                assert (store.pull(f"{j} {shape}") == j).all()


def check_trainers(store):
    total = store.size * (store.size + 1) / 2

    def make_trainer(prefix, model, lr=1.0, **options):
        return StoreTrainer(
            model, torch.optim.SGD(model.parameters(), lr), store, prefix=prefix, **options
        )

    for requested in (None, True, False):
        model = nn.Linear(1, 10, bias=False)
        nn.init.constant_(model.weight, 1 + store.rank)
        trainer = make_trainer(f"{requested}", model, update_on_store=requested)
        assert trainer.update_on_store == (requested is not False)
        model.weight.grad = torch.full((10, 1), store.rank + 1.0)
        trainer.step(1)
        assert (model.weight == 1 - total).all()

    table = StoreEmbedding(store, "table", 2, 10, weight=torch.ones(2, 10))
    alone = store.size == 1 and store.servers == (0,)
    for model in [table] if alone else [table, nn.Embedding(10, 1, sparse=True)]:
        with pytest.raises(ValueError, match="must run on the store"):
            make_trainer("refused", model, update_on_store=False)
    assert make_trainer("sparse", nn.Embedding(10, 1, sparse=True)).update_on_store != alone
    trainer = make_trainer("", table)
    assert trainer.update_on_store
    rows = table(torch.arange(2))
    assert rows.eq(1).all()
    (rows.sum() * (store.rank + 1)).backward()
    trainer.step(1)
    assert (table(torch.arange(2)) == 1 - total).all()
    store.barrier()
    table.load_state_dict({"weight": torch.full((2, 10), 5.0)})
    assert (table(torch.arange(2)) == 5).all()

    store.init(999, torch.ones(2, 2).to_sparse(1))
    with pytest.raises(ValueError, match="no key '999'"):
        store.pull("999", torch.zeros(2, 2))
    with pytest.raises(TypeError, match="use pull_sparse or pull_rows"):
        store.pull(999, torch.zeros(2, 2).to_sparse(1))
    assert (store.pull(999) == 1).all()


def run_all_checks(store):
    """Runs the checks, and returns the servers that hold a large key and a small key."""
    for dtype in ("float16", "float32"):
        check_dense(store, dtype)
        check_sparse(store, dtype)
    for shape in (SMALL, BIG, ODD):
        check_compressed(store, shape)
    check_trainers(store)
    return store.info("zeros (1211, 1211)").servers, store.info("zeros (2, 3)").servers


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_all_checks_pass_on_embedded_servers(size):
    for spread, whole in with_store(size, run_all_checks):
        assert (sorted(spread), len(whole)) == (list(range(size)), 1)


def test_many_keys_on_embedded_servers():
    in_threads(4, check_many_keys)


def worker(rank):
    with tw.init() as group:
        with tw.ParameterStore(group) as store:
            result = run_all_checks(store)
        check_many_keys(group)
        return result


def server(rank, workers):
    tw.serve(os.environ["THINWIRE_STORE"], workers=workers, servers=workers, index=rank - workers)


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_all_checks_pass_on_dedicated_servers(size):
    variables = {
        "THINWIRE_STORE": f"127.0.0.1:{free_port()}",
        "THINWIRE_SERVERS": str(size),
        "OMP_NUM_THREADS": "1",
    }
    with Job(size) as job:
        for rank in range(size):
            job.start(rank, worker, **variables)
            job.start(size + rank, server, size, **variables)
        for rank in range(size):
            assert sorted(job.result(rank)[0]) == list(range(size, 2 * size))
        assert [job.result(size + index) for index in range(size)] == [None] * size
