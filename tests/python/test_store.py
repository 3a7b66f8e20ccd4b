"""Tests the parameter store's operations against PyTorch's optimizers and NumPy."""

import threading

import numpy as np
import pytest
import torch

import thinwire as tw
from ranks import DEADLINE, eventually, in_threads, normal, squared_error
from stores import with_store

SHAPE = (700, 300)
"""The store divides a tensor of this shape into four pieces."""

OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.2, "amsgrad": True}),
    ("AdamW", {"lr": 0.1}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.3, "lr_decay": 0.5, "initial_accumulator_value": 2, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_optimizers_match_those_of_pytorch(name, settings, dtype):
    def body(store):
        store.init("w", normal(SHAPE, store.rank, dtype))
        store.set_optimizer(name, rescale=0.5, clip=1.5, **settings)
        for step in range(6):
            store.push("w", normal(SHAPE, (step, store.rank), dtype))
            if step == 2:
                store.update_optimizer(lr=0.05)
            if step == 3 and store.rank == 1:
                store.set_optimizer(name, rescale=0.5, clip=1.5, **settings | {"lr": 0.02})
        return store.pull("w")

    weight = torch.from_numpy(normal(SHAPE, 0, dtype))
    optimizer = getattr(torch.optim, name)([weight], **settings)
    for step in range(6):
        total = sum(normal(SHAPE, (step, rank), dtype) for rank in range(3))
        weight.grad = torch.from_numpy(total / 2).clamp(-1.5, 1.5)
        optimizer.step()
        if step in (2, 3):
            optimizer.param_groups[0]["lr"] = {2: 0.05, 3: 0.02}[step]
    results = with_store(3, body, shard_above=0)
    assert np.array_equal(results[0], results[2])
    np.testing.assert_allclose(results[0], weight, atol=1e-5 if dtype == "float32" else 1e-13)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("lazy", [True, False])
def test_row_pushes_match_a_dense_reference(mode, lazy):
    def gradient(step, rank):
        ids = np.random.default_rng((step, rank)).integers(700, size=(0 if step == 2 else 90, 2))
        return ids, normal((*ids.shape, 300), (step, rank))

    def body(store):
        store.init(5, normal(SHAPE, 0))
        store.set_optimizer("sgd", lr=0.1, momentum=0.5, weight_decay=0.1, lazy=lazy)
        for step in range(4):
            for pusher in range(2):
                if pusher == store.rank:
                    store.push_rows(5, *gradient(step, pusher))
                if mode == "async":
                    store.barrier()
        ids, rows = store.pull_rows(5, torch.tensor([[699, 3], [3, 250]]))
        assert ids.tolist() == [3, 250, 699]
        value = store.pull(5)
        assert np.array_equal(rows, value[ids])
        return value

    weight, momentum = normal(SHAPE, 0), np.zeros(SHAPE)
    for step in range(4):
        for ranks in [(0, 1)] if mode == "sync" else [(0,), (1,)]:
            dense, touched = (
                np.zeros(SHAPE),
                np.full(700, not lazy and (mode, step) != ("async", 2)),
            )
            for ids, values in (gradient(step, rank) for rank in ranks):
                np.add.at(dense, ids, values)
                touched[ids] = True
            momentum[touched] = (0.5 * momentum + dense + 0.1 * weight)[touched]
            weight[touched] -= 0.1 * momentum[touched]
    np.testing.assert_allclose(with_store(2, body, mode, shard_above=0), [weight] * 2, atol=1e-5)


def test_without_an_optimizer_the_sum_replaces_the_value():
    def body(store):
        store.init([3, "3"], [np.ones(SHAPE, np.float32), np.array(2**60)])
        assert store.keys() == ["3", 3]
        x, y = normal(SHAPE, store.rank), np.array(2**60 + store.rank)
        store.pushpull([3, "3"], [x, y])
        sparse = (
            torch.eye(*SHAPE)[[5]]
            .expand(SHAPE)
            .mul(torch.arange(700).eq(600)[:, None])
            .to_sparse(1)
        )
        mixed = store.pushpull(3, sparse if store.rank else np.ones(SHAPE, np.float32), out=x * 0)
        store.push_rows(3, [1], np.ones((1, 300), np.float32))
        return x, y, mixed, store.pull(3)

    for x, y, mixed, rows in with_store(3, body, shard_above=0):
        assert np.array_equal(x, sum(normal(SHAPE, rank) for rank in range(3)))
        assert y == 3 * 2**60 + 3
        assert (mixed[600, 5], mixed.sum()) == (3, 700 * 300 + 2)
        assert (rows[1, 0], rows.sum()) == (3, 900)


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0), (70_000,), (2, 70_000), (5, 4, 3)])
@pytest.mark.parametrize("codec", ["none", "lossless", "fp16"])
def test_push_and_pull_accept_any_shape_and_lists_of_tensors(shape, codec):
    def body(store):
        value = torch.arange(np.prod(shape, dtype=int)).reshape(shape).float() % 100
        assert store.broadcast("w", value + store.rank).equal(value)
        store.set_optimizer("add")
        strided = torch.stack([value, value], -1)
        store.push(["w", "w"], [[strided[..., 0], value.half()], value.double()], codec)
        outs = [strided[..., 1], value.half(), value.double().numpy()]
        assert store.pull("w", outs, codec, async_op=True).wait() is outs
        assert all(np.array_equal(out, 7 * value) for out in outs)
        assert strided[..., 0].equal(value)

    with_store(2, body, shard_above=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_keys_accumulate_in_a_wider_master_copy(dtype):
    def body(store):
        store.init("w", torch.ones(4, 2, dtype=dtype))
        store.set_optimizer("sgd", lr=2**-14)
        for _ in range(128):
            store.push("w", torch.ones(4, 2, dtype=dtype))
            store.push_rows("w", [1, 1], torch.ones(2, 2, dtype=dtype), "int8")
        return store.pull_rows("w", torch.arange(2))[1]

    [rows] = with_store(1, body)
    assert torch.equal(rows, torch.tensor([[1 - 1 / 128] * 2, [1 - 3 / 128] * 2], dtype=dtype))


@pytest.mark.parametrize("codec", [*tw.codec_names(), "int4+ef", "sign+ef"])
def test_sharding_changes_no_bit_under_any_codec(codec):
    row_codec = "int4" if tw.Codec(codec).has_feedback else codec

    def body(store):
        store.init_normal("w", SHAPE, std=0.5)
        store.set_optimizer("adam", lr=0.1)
        for step in range(3):
            store.push("w", normal(SHAPE, (step, store.rank)), codec)
            store.push_rows(
                "w",
                np.arange(store.rank, 700, 3),
                normal((234 - (store.rank > 0), 300), step),
                codec,
            )
            seen = store.pull("w", codec=codec)
        return np.concatenate(
            [seen, store.pull("w"), store.pull_rows("w", range(0, 700, 5), row_codec)[1]]
        )

    one, two, three = (with_store(3, body, shard_above=0, servers=s) for s in ([1], [0, 2], None))
    assert np.isfinite(one[0]).all()
    assert all(np.array_equal(one[0], other) for other in (one[1], two[2], three[0]))


def test_init_normal_draws_normal_values_on_the_servers():
    def body(store):
        store.init_normal("w", (1001, 333), std=2, dtype=torch.float16)
        store.init_normal("zeros", (5,), std=0, dtype=np.int32)
        assert store.pull("zeros").tolist() == [0] * 5
        return store.pull("w").astype(float)

    [x] = with_store(1, body)
    assert (x.mean(), x.std(), (abs(x) > 4).mean()) == pytest.approx((0, 2, 0.0455), abs=0.01)
    assert abs(np.corrcoef(x[:196].ravel(), x[196:392].ravel())[0, 1]) < 0.02


@pytest.mark.parametrize("rows", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_feedback_makes_up_for_what_pushes_lose(rows, dtype):
    ids = np.arange(0, 700, 7 if rows else 1)

    def body(store):
        store.init("w", np.zeros(SHAPE, dtype))
        store.set_optimizer("add")
        for step in range(20):
            values = normal((len(ids), 300), store.rank, dtype) * (step < 2)
            store.push_rows("w", ids, values, "threshold2") if rows else store.push(
                "w", values, "threshold2"
            )
        return store.pull("w")[ids]

    error = with_store(2, body)[0] - 2 * sum(
        normal((len(ids), 300), rank, dtype) for rank in range(2)
    )
    assert 0.9 < abs(error).max() <= 1.01


@pytest.mark.parametrize("codec", ["int8", "eden2", "sign", "topk:fraction=0.2"])
def test_repeated_lossy_pulls_converge_to_the_exact_value(codec):
    def body(store):
        store.init("w", normal(SHAPE, 0))
        store.set_optimizer("add", rescale=0.01)
        store.pull("w", codec=codec)
        before = store.stats()["bytes_received"]
        store.push("w", normal(SHAPE, 1 + store.rank))
        works = [
            store.pull("w", codec=codec, priority=priority, async_op=True) for priority in range(30)
        ]
        seen = [work.wait() for work in works]
        received = store.stats()["bytes_received"] - before
        exact = store.pull("w")
        return squared_error(seen[0], exact), squared_error(seen[-1], exact), received

    first, last, received = with_store(2, body, servers=[0])[1]
    assert 0 < first < 1e-4
    assert last < first / 30
    assert received < 30 * 4 * np.prod(SHAPE) / 3.8


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("rows", [False, True])
def test_a_non_finite_update_is_skipped_whole_and_reported(mode, rows):
    def body(store, inject_inf):
        def push(x):
            return (
                store.push_rows("w", range(700), x, "sign+ef")
                if rows
                else store.push("w", x, "sign+ef")
            )

        store.init("w", np.zeros(SHAPE, np.float32))
        store.set_optimizer("adam")
        for step in range(3):
            x = normal(SHAPE, (step, store.rank))
            if step == 1 and inject_inf:
                x[-1, -1] = np.inf if store.rank == 0 else 1
                if store.rank == 0 or mode == "sync":
                    assert not push(x).wait()
            elif step != 1 and (store.rank == 0 or mode == "sync"):
                assert push(x).wait()
        store.barrier()
        return store.pull("w"), store.stats()["skipped"]

    with pytest.warns(RuntimeWarning, match="key 'w' was not finite"):
        with_inf = with_store(2, lambda store: body(store, True), mode, shard_above=0)
    assert [skipped for _, skipped in with_inf] == [1, mode == "sync"]
    assert np.array_equal(
        with_inf[1][0], with_store(2, lambda store: body(store, False), mode)[0][0]
    )


def test_a_skipped_round_leaves_no_residual_even_if_nobody_waits():
    pushed = threading.Event()

    def body(store):
        store.init("w", np.zeros(1, np.float32))
        store.set_optimizer("add")
        assert store.rank == 0 or pushed.wait(DEADLINE)
        for value in (np.nan, 0) if store.rank else (0.3, 0.3):
            store.push("w", np.float32([value]), "threshold2")
            pushed.set()
        return store.pull("w")[0]

    with pytest.warns(RuntimeWarning):
        assert with_store(2, body) == [0, 0]


def test_pushes_are_tagged_with_their_round_and_a_repeat_counts_once():
    pushed = threading.Event()

    def body(store):
        store.init(["a", "b"], [np.zeros(2), np.zeros(2)])
        assert store.rank == 0 or pushed.wait(DEADLINE)
        works = []
        for step in range(3):
            for key in "ab" if store.rank else "ba":
                for _ in range(1 + store.rank):
                    store.push(
                        key, np.full(2, 10.0**step * (store.rank + 1)), step=step, priority=step
                    )
            works.append(store.pull("a", async_op=True))
        pushed.set()
        return [work.wait()[0] for work in works], store.info("b").pushes

    assert with_store(2, body) == [([3, 30, 300], 3)] * 2


@pytest.mark.parametrize("staleness", [None, 0, 2])
def test_staleness_bounds_how_far_a_worker_runs_ahead(staleness):
    done, allowed = [], 6 if staleness is None else staleness

    def body(store):
        store.init("w", np.zeros(2))
        store.set_optimizer("add")
        if store.rank == 1:
            eventually(lambda: store.pull("w")[0] == min(allowed + 1, 6) and len(done) >= allowed)
            assert len(done) == allowed
        for step in range(6):
            seen = store.pushpull("w", np.eye(2)[store.rank])
            assert seen[store.rank] == step + 1
            assert staleness is None or seen[1 - store.rank] >= step + 1 - staleness
            done.append(step)
        store.barrier()
        return store.pull("w").tolist()

    assert with_store(2, body, "async", staleness=staleness) == [[6, 6]] * 2


def test_each_key_may_have_its_own_optimizer():
    def body(store):
        store.set_optimizer("sgd", lr=1, momentum=0.5)
        store.init([0, 1, 2], [np.ones(1)] * 3)
        store.set_optimizer("add", keys=1)
        store.set_optimizer(None, keys=[2])
        store.update_optimizer(rescale=10)
        store.push(range(3), [np.full(1, 2.0)] * 3)
        first = np.ravel(store.pull([0, 1, 2])).tolist()
        store.set_optimizer("adagrad", lr=3)  # Another optimizer starts with fresh state.
        return first, store.pushpull(0, np.full(1, 2.0))[0]

    assert with_store(1, body) == [([-19, 21, 2], pytest.approx(-22))]


def test_several_stores_and_a_window_share_a_group():
    def body(group):
        first = tw.ParameterStore(group, "async", shard_above=0)
        window = tw.Gossip(group).window("w", np.full(2, 1.0 + group.rank))
        second = tw.ParameterStore(group, shard_above=0)
        for gain, store in enumerate((first, second), 1):
            store.init("w", np.zeros(SHAPE, np.float32))
            store.set_optimizer("add", rescale=gain)
        for store in (first, second):
            store.push("w", normal(SHAPE, group.rank))
        window.put()
        first.barrier()
        group.barrier()
        return first.pull("w"), second.pull("w"), window.update()[0]

    total = normal(SHAPE, 0) + normal(SHAPE, 1)
    for first, second, mean in in_threads(2, body):
        np.testing.assert_allclose([first, second], [total, 2 * total], atol=1e-6)
        assert mean == 1.5


def test_invalid_calls_raise_typed_errors_and_leave_the_store_usable():
    def body(store):
        x = np.ones((4, 2), np.float32)
        store.init(["w", "scalar"], [x, np.array(1.0)])
        mistakes = [
            (ValueError, "needs an optimizer", lambda: store.push("w", x, "sign+ef")),
            (ValueError, "already has key 'w'", lambda: store.init("w", x)),
            (ValueError, "already has key 'w'", lambda: store.init(["new", "w"], [x, x])),
            (ValueError, "no key 'new'", lambda: store.push("new", x)),
            (ValueError, "no key 7", lambda: store.pull(7)),
            (ValueError, r"float32\[4, 2\], not float32\[8\]", lambda: store.push("w", x.ravel())),
            (ValueError, "not int64", lambda: store.pull("w", x.astype(int))),
            (ValueError, "list of 2", lambda: store.push(["w", "w"], x)),
            (ValueError, "read-only", lambda: store.pull("w", np.broadcast_to(x, x.shape))),
            (ValueError, "no row 4", lambda: store.push_rows("w", [0, 4], x[:2])),
            (ValueError, "no row -1", lambda: store.pull_rows("w", [-1])),
            (ValueError, "no row 0.5", lambda: store.pull_rows("w", [0.5])),
            (ValueError, r"takes float32\[1, 2\]", lambda: store.push_rows("w", [0], x)),
            (ValueError, "has no rows", lambda: store.pull_rows("scalar", [0])),
            (ValueError, "no feedback", lambda: store.pull_rows("w", [0], "threshold2")),
            (ValueError, "did you mean 'int8'", lambda: store.push("w", x, "int9")),
            (ValueError, "threshold", lambda: store.push("w", x, "threshold2:threshold=0")),
            (ValueError, "columns", lambda: store.push("w", x, "lowrank:columns=3")),
            (ValueError, "did you mean 'adam'", lambda: store.set_optimizer("adma")),
            (ValueError, "did you mean 'lr'", lambda: store.set_optimizer("sgd", rl=1)),
            (ValueError, "lr must be from 0 up", lambda: store.set_optimizer("sgd", lr=-1)),
            (ValueError, "nesterov", lambda: store.set_optimizer("sgd", nesterov=True)),
            (ValueError, "unknown setting of none", lambda: store.update_optimizer(lr=1)),
            (ValueError, "booleans", lambda: store.init("flags", x > 0)),
            (TypeError, "a key is", lambda: store.pull(1.5)),
            (TypeError, "COO", lambda: store.push("w", torch.ones(4, 2).to_sparse(2))),
            (
                TypeError,
                "dense tensor or a list",
                lambda: store.pull_rows("w", torch.ones(1).to_sparse()),
            ),
            (TypeError, "by its name", lambda: store.set_optimizer(torch.optim.SGD)),
        ]
        for kind, message, mistake in mistakes if store.rank == 1 else ():
            with pytest.raises(kind, match=message):
                mistake()
        with pytest.raises(tw.MismatchError, match=r"float64\[1\], but rank 1 .* float64\[2\]"):
            store.init("later", np.ones(1 + store.rank))
        store.init("later", np.ones(3))
        store.set_optimizer("add")
        store.push("w", x, "sign+ef")
        store.barrier()
        return store.pull("w").tolist()

    assert with_store(2, body, "async") == [[[3, 3]] * 4] * 2


def test_options_are_checked_and_a_closed_store_says_so():
    def body(group):
        for options in ({"mode": "both"}, {"staleness": 1}, {"servers": [2]}, {"servers": []}):
            with pytest.raises(ValueError, match=r"mode|server"):
                tw.ParameterStore(group, **options)
        with pytest.raises(tw.MismatchError, match="in async mode"):
            tw.ParameterStore(group, ["sync", "async"][group.rank])
        store = tw.ParameterStore(group)
        store.close()
        store.close()
        with pytest.raises(ValueError, match="the store is closed"):
            store.init(0, np.ones(1))
        return group.all_reduce(np.ones(1))[0]

    assert in_threads(2, body) == [2, 2]


@pytest.mark.parametrize(("codec", "ratio"), [("int8", 3.94), ("int4+ef", 7.76), ("eden2", 15)])
def test_a_round_trip_is_compressed_both_ways(codec, ratio):
    def body(store):
        store.init("w", normal(SHAPE, 0))
        store.set_optimizer("add")
        store.pull("w", codec=codec)  # Later pulls send deltas from this value.
        before = store.stats()
        for step in range(5):
            store.push("w", normal(SHAPE, (step, store.rank)), codec)
            store.pull("w", codec=codec)
        return [store.stats()[way] - before[way] for way in ("bytes_sent", "bytes_received")]

    exact, (sent, received) = 5 * 4 * np.prod(SHAPE), with_store(2, body, servers=[0])[1]
    ratios = [exact / sent, exact / received, 2 * exact / (sent + received)]
    assert ratios == pytest.approx([ratio] * 3, rel=0.07)


@pytest.mark.parametrize("outs", ["own", "swapped", "shifted"])
def test_a_large_pushpull_may_write_over_any_of_its_gradients(outs):
    count = 6 << 20

    def body(store):
        memory = normal(3 * count, store.rank)
        a, b = memory[:count], memory[2 * count :]
        store.init(["a", "b"], [a, b])
        out = {"own": [a, b], "swapped": [b, a], "shifted": [memory[count // 2 :][:count], b]}
        return store.pushpull(["a", "b"], [a, b], out=out[outs])

    total = normal(3 * count, 0) + normal(3 * count, 1)
    for a, b in with_store(2, body):
        np.testing.assert_array_equal(a, total[:count])
        np.testing.assert_array_equal(b, total[2 * count :])


def test_a_large_pushpull_that_is_refused_leaves_its_gradient():
    def body(store):
        store.init("w", normal(6 << 20, 0))
        gradient = normal(6 << 20, 1)
        with pytest.raises(ValueError, match="needs an optimizer"):
            store.pushpull("w", gradient)
        np.testing.assert_array_equal(gradient, normal(6 << 20, 1))

    with_store(1, body, "async")


def test_a_codec_that_is_set_once_serves_the_pushes_that_name_none():
    def body(store, once):
        named = [] if once else ["threshold2:threshold=1"]
        if once:
            store.set_codec("threshold2:threshold=1")
        store.init("w", np.zeros(SHAPE, np.float32))
        store.set_optimizer("add")
        gradient = normal(SHAPE, store.rank)
        store.push("w", gradient, *named)
        store.push_rows("w", [3], gradient[:1], *named)
        coded = store.pushpull("w", gradient.copy(), *named)
        np.testing.assert_array_equal(coded, coded.round())
        return store.pushpull("w", gradient, "none") - coded, coded

    (exact, once), _ = with_store(2, lambda store: body(store, True))
    np.testing.assert_array_equal(once, with_store(2, lambda store: body(store, False))[0][1])
    np.testing.assert_allclose(exact, normal(SHAPE, 0) + normal(SHAPE, 1), atol=1e-5)


@pytest.mark.parametrize("ids", [[600, 3, 3], torch.tensor([[600], [3]]), np.array([3, 600]), []])
def test_rows_are_pulled_into_a_sparse_tensor(ids):
    table = torch.from_numpy(normal(SHAPE, 0)).bfloat16()
    expected, rows = torch.zeros_like(table), [3, 600] if len(ids) else []
    expected[rows] = table[rows]

    def body(store):
        store.init("w", table)
        for pulled in (
            store.pull_sparse("w", ids),
            store.pull_sparse("w", ids, async_op=True).wait(),
        ):
            assert pulled.indices().tolist() == [rows]
            assert torch.equal(pulled.to_dense(), expected)
        with pytest.raises(ValueError, match="row"):
            store.pull_sparse("w", [700])

    with_store(2, body, shard_above=1000)
