"""Tests one-sided windows: put, get, accumulate, push-sum and locks.

``window.p`` is the push-sum weight. A slot holds what one source rank has sent.
"""

import ctypes
import gc
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch

import thinwire as tw
from ranks import (
    DEADLINE,
    Job,
    eventually,
    in_processes,
    in_threads,
    normal,
    send_to_test,
    squared_error,
)
from stores import init_with_heartbeat_for
from thinwire import topology

UNEVEN = topology.unweighted([[1, 1, 1], [0, 1, 1], [1, 0, 1]])
LOSSY = [name for name in tw.codec_names() if name not in ("none", "lossless")]


@pytest.fixture(
    params=[(dtype, (23,) * ndim) for dtype in ("float32", "float64") for ndim in (1, 2, 3)]
)
def check(request):
    """Returns a function that runs ``body(window, group)`` on every rank and checks the results.

    Each rank's window starts filled with that rank's number.
    """
    dtype, shape = request.param

    def run(body, expected, matrix=None, ramp=0, **options):
        slope = ramp * np.arange(np.prod(shape)).reshape(shape)

        def rank(group):
            gossip = tw.Gossip(group, matrix)
            window = gossip.window("w", (group.rank + slope).astype(dtype), **options)
            result = body(window, group).copy()
            window.free()
            assert not gossip.windows
            return result

        for result, value in zip(in_threads(len(expected), rank), expected, strict=True):
            assert (result.shape, result.dtype) == (shape, dtype)
            np.testing.assert_allclose(result, value + slope, rtol=0, atol=1e-5)

    return run


def test_slots_begin_as_the_ranks_own_tensor(check):
    def exactly(window, group):
        assert (window.update() == group.rank).all()
        return window.update(1 / 3, dict.fromkeys(window.versions, 1 / 3))

    check(exactly, range(4))
    check(lambda window, _: window.update(), [0])
    check(lambda window, _: window.collect(), (0, 3, 6, 9))
    check(lambda window, _: (window.collect(), window.collect())[1], (0, 3, 6, 9))
    check(lambda window, _: window.collect(), range(4), zero_init=True)


def test_put_fills_the_neighbours_slots_and_update_averages_them(check):
    def body(window, group):
        assert list(window.versions.values()) == [0] * (group.size.bit_length() - 1)
        group.barrier()
        window.put(window.tensor)
        group.barrier()
        assert set(window.versions.values()) == {1}
        assert window.update() is window.tensor
        assert set(window.versions.values()) == {0}
        return window.tensor

    check(body, (5 / 3, 4 / 3, 1, 2), ramp=1e-3)
    check(body, (4.25, 3.25, 2.25, 3.25, 2.25, 3.25, 4.25, 5.25))


def test_get_fills_the_slots_and_a_cloning_update_leaves_the_tensor_alone(check):
    def body(window, group):
        window.get()
        assert list(window.versions.values()) == [1, 1]
        result = window.update(clone=True)
        assert list(window.versions.values()) == [0, 0]
        assert (window.tensor == group.rank).all()
        return result

    check(body, (5 / 3, 4 / 3, 1, 2))


def test_weighted_put_and_accumulate(check):
    def put(window, group):
        window.put(dst={(group.rank + 1) % 4: 1.23})
        group.barrier()
        return window.update()

    def accumulate(window, group):
        window.accumulate(dst={(group.rank + 1) % 4: 1.23}, async_op=True).wait()
        group.barrier()
        return window.update(0.5, {(group.rank - 1) % 4: 0.5})

    check(put, (1.23, 0.666667, 1.743333, 2.82))
    check(accumulate, (1.845, 1, 2.615, 4.23))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_each_source_has_its_own_slot_and_weight(dtype):
    def values(rank):
        return torch.from_numpy(normal((40, 30), rank)).to(dtype).T

    def body(group):
        near, far = (group.rank - 1) % 4, (group.rank - 2) % 4
        window, t = tw.Gossip(group).window("w", values(group.rank)), values(group.rank + 10)
        window.put(t, 0.5, {(group.rank + 1) % 4: 3})
        assert torch.equal(t, values(group.rank + 10) / 2)
        window.get({far: -2})
        group.barrier()
        first = window.update(0.1, {near: 0.7}, reset=True).clone()
        assert window.versions == {near: 0, far: 1}
        return first, window.update(0, {near: 5, far: 0.25})

    for rank, (first, second) in enumerate(in_threads(4, body)):
        expected = 0.1 * values(rank).double() + 2.1 * values((rank - 1) % 4 + 10).double()
        torch.testing.assert_close(first, expected.to(dtype))
        torch.testing.assert_close(second, -0.5 * values((rank - 2) % 4))


def test_window_names_are_unique_and_reusable_after_freeing():
    def body(group):
        gossip = tw.Gossip(group)
        for number in (3, 1, 2, 6, 5, 4):
            gossip.window(f"w{number}", np.zeros(number - 1))
        window = gossip.windows["w2"]
        assert list(gossip.windows) == [f"w{number}" for number in range(1, 7)]
        with pytest.raises(ValueError, match="already a window 'w2'"):
            gossip.window("w2", np.zeros(1))
        gossip.windows["w1"].put()
        window.put(async_op=True)  # Freeing the window waits for this put.
        gossip.free("w2")
        for call in (window.put, window.free, lambda: gossip.free("w2")):
            with pytest.raises(ValueError, match="'w2'"):
                call()
        gossip.window("w2", np.zeros(9)).put()
        gossip.free()
        gossip.set_topology([[0, 0.2], [0.2, 0]])
        return gossip.windows

    assert in_threads(2, body) == [{}, {}]


def test_a_window_serves_after_its_handle_has_gone():
    def body(group):
        window = tw.Gossip(group).window("w", np.full(5, 7.0 + group.rank))
        if group.rank == 1:
            del window
            gc.collect()
        group.barrier()
        if group.rank == 0:
            window.get()
            assert window.update()[0] == 7.5
        group.barrier()

    in_threads(2, body)


def test_invalid_calls_are_refused_before_any_traffic():
    def body(group):
        gossip, x = tw.Gossip(group, topology.ring(3, "right")), np.ones(4)
        window, frozen = gossip.window("w", x, True), np.broadcast_to(1.0, 4)
        mistakes = {
            "not among this rank's destinations": lambda: window.put(dst=[2]),
            "not among this rank's sources": lambda: window.get([1]),
            "rank's sources": lambda: window.update(1, {1: 1}),
            "rank 2 is not among": lambda: window.put(codec={2: "int8"}),
            "together": lambda: window.update(1),
            "finite": lambda: window.accumulate(x, np.nan),
            r"float64\[4\], and this tensor is float32\[4\]": lambda: window.put(
                x.astype("float32")
            ),
            r"float64\[5\]": lambda: window.update(out=np.ones(5)),
            "read-only": lambda: window.put(frozen, 0.5),
            "push_sum": lambda: window.p,
            "no rank 3": window.mutex([3]).__enter__,
            "timeout": window.mutex(timeout=-1).__enter__,
            "floating-point": lambda: gossip.window("integers", np.arange(3)),
            "name": lambda: gossip.window("", x),
        }
        for message, mistake in mistakes.items() if group.rank == 0 else ():
            with pytest.raises(ValueError, match=message):
                mistake()
        gossip.window("next", x.copy())
        return window.versions, x.tolist()

    assert in_threads(3, body) == [({(rank - 1) % 3: 0}, [1] * 4) for rank in range(3)]


@pytest.mark.parametrize("sender", range(4))
def test_the_push_sum_weight_travels_with_the_data(sender):
    def body(group):
        window = tw.Gossip(group, topology.ring).window(
            "w", np.full(23, 1.0 * group.rank), push_sum=True
        )
        if group.rank == sender:
            window.accumulate(window.tensor, 0.5, dict.fromkeys(window.versions, 0.5))
        group.barrier()
        return window.collect()[-1], window.p

    for rank, found in enumerate(in_threads(4, body)):
        is_neighbour = (rank - sender) % 2 == 1
        expected = (3 * rank + 0.5 * sender, 1.5) if is_neighbour else (3 * rank, 1)
        assert found == ((2.5 * rank, 0.5) if rank == sender else expected)


def test_get_fetches_the_push_sum_weight_and_a_cloning_update_leaves_it_alone():
    def body(group):
        window = tw.Gossip(group).window("w", np.ones(3), True, True)
        window.get({1 - group.rank: 3})
        window.update(1, {1 - group.rank: 1}, clone=True)
        group.barrier()
        return window.p, window.collect()[0], window.p

    assert in_threads(2, body) == [(1, 4, 4)] * 2


def test_the_push_sum_weight_follows_the_data_in_any_order():
    def body(group):
        gossip, rng = tw.Gossip(group), np.random.default_rng(group.rank)
        window = gossip.window("w", np.ones(23), zero_init=True, push_sum=True)
        for _ in range(10):
            own, *others = rng.dirichlet(np.ones(3))
            dst = dict(zip(gossip.destinations, others, strict=True))
            window.put(None, own, dst, require_mutex=True)
            window.update(require_mutex=True)
            window.accumulate(None, own, dst, require_mutex=True)
            window.collect()
        group.barrier()
        return window.collect(), window.p

    for x, p in in_threads(4, body):
        assert p != 1
        np.testing.assert_allclose(x, p, 1e-12)


def push_sum(group, matrix, x, rounds, between=None, codec="none"):
    gossip = tw.Gossip(group, matrix)
    window = gossip.window("w", x, zero_init=True, push_sum=True, codec=codec)
    share = 1 / (len(gossip.destinations) + 1)
    for _ in range(rounds):
        window.accumulate(x, share, dict.fromkeys(gossip.destinations, share))
        (between or group.barrier)()
        window.collect()
        (between or group.barrier)()
    group.barrier()
    window.collect()
    return x, window.p


def test_push_sum_finds_the_mean_where_averaging_does_not():
    def body(group):
        gossip, plain = tw.Gossip(group, UNEVEN), np.full(1, 1.0 * group.rank)
        x, p = push_sum(group, UNEVEN, plain.copy(), 60)
        for _ in range(60):
            gossip.average(plain)
        return x[0] / p, p, plain[0]

    np.testing.assert_allclose(in_threads(3, body), [(1, p, 8 / 9) for p in (1, 2 / 3, 4 / 3)])


@pytest.mark.parametrize("codec", ["none", "int8", "eden1", "topk:fraction=0.1"])
def test_push_sum_conserves_mass_under_delays(codec):
    def body(group):
        rng = np.random.default_rng(group.rank)
        x = normal(999, group.rank, np.float64)
        return push_sum(group, UNEVEN, x, 30, lambda: time.sleep(rng.random() / 500), codec)

    xs, ps = zip(*in_threads(3, body), strict=True)
    assert sum(ps) == pytest.approx(3, abs=1e-12)
    np.testing.assert_allclose(
        sum(xs), sum(normal(999, rank, np.float64) for rank in range(3)), atol=1e-9
    )


@pytest.mark.parametrize("codec", LOSSY)
def test_push_sum_converges_under_every_codec(codec):
    inputs = [normal((48, 64), rank) for rank in range(3)]
    rounds = {
        "topk": 1200,
        "lowrank": 400,
        "sign": 900,
        "threshold1": 200,
        "threshold2": 200,
        "quantile8": 200,
        "eden1": 150,
    }.get(codec, 60)
    results = in_threads(
        3, lambda g: push_sum(g, UNEVEN, inputs[g.rank].copy(), rounds, None, codec)
    )
    np.testing.assert_allclose(sum(x for x, _ in results), sum(inputs), atol=5e-4)
    error = squared_error([x / p for x, p in results], [np.mean(inputs, 0)] * 3)
    assert error < (0.5 if "threshold" in codec else 1e-5)


def initial_values(rank):
    """Returns values that differ widely from rank to rank."""
    return 3 * rank + (1 + rank) * normal((64, 96), rank)


def limit_of(matrix):
    """Returns what repeated exact averaging by this matrix makes of ``initial_values``."""
    starts = np.array([initial_values(rank) for rank in range(len(matrix))], np.float64)
    return np.tensordot(np.linalg.matrix_power(np.transpose(matrix), 4096), starts, 1)


def average_by_window(group, matrix, rounds, send, update=lambda window, _: window.update()):
    window = tw.Gossip(group, matrix).window("w", initial_values(group.rank))
    for step in range(rounds):
        send(window, step)
        group.barrier()
        update(window, step)
        group.barrier()
    return window.tensor


@pytest.mark.parametrize(
    ("codec", "rounds"),
    [("int4", 30), ("eden1", 150), ("sign", 900), ("topk:fraction=0.1", 150), ("lowrank", 500)],
)
@pytest.mark.parametrize("call", ["put", "get"])
def test_lossy_puts_and_gets_reach_the_mean(call, codec, rounds):
    def body(group):
        x = average_by_window(group, None, rounds, lambda w, _: getattr(w, call)(codec=codec))
        return x, group.stats()["bytes_sent"]

    xs, sent = zip(*in_threads(4, body), strict=True)
    assert max(sent) < 0.4 * rounds * 2 * xs[0].nbytes
    np.testing.assert_allclose(xs, limit_of(topology.exponential(4)), atol=5e-3)


@pytest.mark.parametrize("codec", LOSSY)
@pytest.mark.parametrize("call", ["put", "get"])
def test_each_lossy_round_keeps_the_mean(call, codec):
    def body(group):
        return average_by_window(
            group, topology.star, 5, lambda w, _: getattr(w, call)(codec=codec)
        )

    np.testing.assert_allclose(
        np.mean(in_threads(3, body), 0), limit_of(topology.star(3))[0], atol=1e-5
    )


@pytest.mark.parametrize(
    "how", ["uneven", "no self weight", "one peer", "clone", "peek", "collect", "codec by edge"]
)
def test_lossy_puts_end_where_exact_ones_do(how):
    matrix = {
        "uneven": UNEVEN,
        "no self weight": (1 - np.eye(3)) / 2,
        "codec by edge": [[0.5, 0.1, 0.4], [0.1, 0.6, 0.3], [0.4, 0.3, 0.3]],
    }.get(how, topology.exponential(4))

    def body(group):
        def send(window, step):
            peers = topology.one_peer_exponential(4, group.rank, step)["dst"]
            if how == "collect":
                if step == 0:
                    window.update(reset=True, clone=True)
                    group.barrier()
                window.put(None, 0.5, dict.fromkeys(peers, 0.5), codec="eden1")
            elif how == "codec by edge":
                window.put(codec={1 - group.rank: "eden1"} if group.rank < 2 else None)
            else:
                window.put(dst=peers if how in ("one peer", "clone") else None, codec="eden1")

        def update(window, step):
            src = topology.one_peer_exponential(4, group.rank, step)["src"]
            if how == "peek":
                window.update(clone=True)
            if how == "clone":
                window.tensor[:] = window.update(0.5, src, clone=True)
            elif how == "one peer":
                window.update(0.5, src)
            else:
                window.collect() if how == "collect" else window.update()

        return average_by_window(group, matrix, 200, send, update)

    np.testing.assert_allclose(in_threads(len(matrix), body), limit_of(matrix), atol=1e-3)


def test_a_state_saved_between_a_lossy_put_and_its_update_resumes():
    def body(group):
        gossip = tw.Gossip(group)
        first, second = (gossip.window(name, initial_values(group.rank)) for name in "ab")
        for _ in range(3):
            first.update()
            group.barrier()
            first.put(None, 0.9, codec="eden1")
            group.barrier()
        second.tensor[:] = first.tensor
        second.load_state_dict(first.state_dict())
        assert np.array_equal(second.update(), first.update())

    in_threads(3, body)


def test_a_lossy_accumulate_makes_up_for_what_it_lost():
    def body(group):
        window = tw.Gossip(group).window("w", np.zeros(500), zero_init=True)
        for step in range(60):
            window.accumulate(
                normal(500, step, np.float64) * (step < 20), codec={1 - group.rank: "int4"}
            )
        group.barrier()
        return window.collect()

    total = sum(normal(500, step, np.float64) for step in range(20))
    np.testing.assert_allclose(in_threads(2, body), [total] * 2, atol=1e-9)


def test_an_exact_accumulate_delivers_the_residual_of_a_lossy_one():
    def body(group):
        window = tw.Gossip(group).window("w", np.zeros(500), zero_init=True)
        window.accumulate(normal(500, 0, np.float64), codec="sign")
        window.accumulate(np.ones(500))
        group.barrier()
        return window.collect()

    np.testing.assert_allclose(in_threads(2, body), [normal(500, 0, np.float64) + 1] * 2)


@pytest.mark.parametrize(
    ("dtype", "codec", "tolerance"),
    [("float32", "none", 1e-4), ("float32", "int8", 1e-4), ("float16", "none", 1e-2)],
)
def test_push_sum_keeps_its_ratio_while_no_mass_comes_back(dtype, codec, tolerance):
    def body(group):
        x = normal(300, group.rank, dtype)
        window = tw.Gossip(group).window("w", x, zero_init=True, push_sum=True, codec=codec)
        for _ in range(1200 * group.rank):  # Enough halvings to underflow even fp64.
            window.accumulate(x, 0.5, {0: 0.5})
        alone = x / window.p
        for _ in range(40):
            group.barrier()
            window.collect()
            group.barrier()
            window.accumulate(x, 0.5, {1 - group.rank: 0.5})
        group.barrier()
        return alone, window.collect() / window.p

    (_, first), (alone, second) = in_threads(2, body)
    np.testing.assert_allclose(alone, normal(300, 1), atol=tolerance if codec == "none" else 0.05)
    mean = (normal(300, 0) + normal(300, 1)) / 2
    np.testing.assert_allclose([first, second], [mean] * 2, atol=tolerance)


@pytest.mark.parametrize("call", ["put", "get"])
def test_ranks_that_agree_stay_where_they_are_under_a_lossy_codec(call):
    def body(group):
        window = tw.Gossip(group).window("w", normal((64, 96), 0), codec="int4")
        for _ in range(3):
            getattr(window, call)()
            group.barrier()
            window.update()
            group.barrier()
        return window.tensor

    np.testing.assert_allclose(in_threads(2, body), [normal((64, 96), 0)] * 2, atol=1e-6)


@pytest.mark.parametrize("call", ["put", "accumulate"])
@pytest.mark.parametrize("push_sum", [False, True])
def test_a_nan_is_delivered_and_does_not_affect_later_sends(call, push_sum):
    def body(group):
        window = tw.Gossip(group).window("w", np.zeros(9), True, push_sum, codec="int8")
        seen = []
        for value in (1, np.nan, 1):
            getattr(window, call)(np.full(9, float(value)))
            group.barrier()
            seen.append(window.update(0, {1 - group.rank: 1}, reset=True, clone=True)[0])
            group.barrier()
        return seen

    np.testing.assert_allclose(in_threads(2, body), [[1, np.nan, 1]] * 2, 1e-6)


def test_a_resumed_run_equals_an_unbroken_one():
    def run(group, x, rounds, state=None):
        window = tw.Gossip(group, UNEVEN).window("w", x, True, True, codec="eden2")
        if state:
            window.load_state_dict(state)
        for _ in range(rounds):
            group.barrier()
            window.collect()
            group.barrier()
            window.accumulate(x, 0.5, {(group.rank + 1) % 3: 0.5})
        group.barrier()
        return x, window.state_dict()

    whole = in_threads(3, lambda group: run(group, normal(300, group.rank), 6))
    half = in_threads(3, lambda group: run(group, normal(300, group.rank), 3))
    resumed = in_threads(3, lambda group: run(group, half[group.rank][0], 3, half[group.rank][1]))
    for (x, state), (expected, expected_state) in zip(resumed, whole, strict=True):
        assert np.array_equal(x, expected)
        assert state == expected_state

    def load_mismatched_state(group):
        with pytest.raises(ValueError, match="other sources"):
            run(group, normal(300, 0), 0, half[(group.rank + 1) % 3][1])
        with pytest.raises(tw.DecodeError, match="do not fit"):
            run(group, normal(301, 0), 0, half[group.rank][1])

    in_threads(3, load_mismatched_state)


def test_locks_block_exactly_the_named_ranks():
    events, passed, asked = [], threading.Event(), threading.Event()

    def body(group):
        window = tw.Gossip(group, topology.fully_connected).window(
            "w", np.full(23, 1.0 * group.rank)
        )
        if group.rank == 0:
            with window.mutex([1, 3], for_self=True):
                group.barrier()
                assert passed.wait(DEADLINE)
                assert asked.wait(DEADLINE)
                group.recv(np.empty(1), 3)
                assert window.versions == {1: 0, 2: 0, 3: 0}
                events.append("released")
        else:
            group.barrier()
        if group.rank == 1:
            with pytest.raises(tw.TimeoutError, match="which rank 0 holds"):
                window.mutex([0], timeout=0).__enter__()
            asked.set()
        if group.rank in (1, 2):
            with window.mutex([0]):
                events.append(group.rank)
            passed.set()
        if group.rank == 3:
            put = window.put(dst=[0], require_mutex=True, async_op=True)
            group.send(np.ones(1), 0)  # This arrives after the put, on the same link.
            put.wait()
            events.append(3)
        group.barrier()

    in_threads(4, body)
    assert events[:2] == [2, "released"]
    assert sorted(events[2:]) == [1, 3]


def test_a_contended_lock_loses_no_increment():
    counters = np.zeros((3, 3), int)  # One for each lock.

    def body(group):
        window = tw.Gossip(group, topology.fully_connected).window("w", np.zeros(23))
        others = [rank for rank in range(3) if rank != group.rank]
        for iteration in range(60):
            place = (group.rank, others) if iteration % 2 else (others, group.rank)
            with window.mutex(for_self=iteration % 2 == 1):
                seen = counters[place]
                time.sleep(0.0005)
                counters[place] = seen + 1
        group.barrier()

    in_threads(3, body)
    assert np.array_equal(counters, 60 - 60 * np.eye(3))


def test_a_lock_times_out_and_is_released_on_errors():
    def body(group):
        window = tw.Gossip(group, topology.fully_connected).window("w", np.zeros(3))
        if group.rank == 2:
            with pytest.raises(KeyError), window.mutex([0], for_self=True):  # noqa: PT012
                with pytest.raises(ValueError, match="already holds"):
                    window.collect()
                group.barrier()
                group.barrier()
                raise KeyError
        else:
            group.barrier()
            if group.rank == 0:
                with pytest.raises(tw.TimeoutError, match="on rank 2, which rank 2 holds"):
                    window.mutex(timeout=0.2).__enter__()
            group.barrier()
        # For rank 0, this includes the lock that it released when it timed out.
        with window.mutex(timeout=DEADLINE):
            pass
        window.free()

    in_threads(3, body)


def check_writes_are_atomic(rank, engine):
    with tw.init(engine=engine) as group:
        window = tw.Gossip(group).window("w", np.zeros(1_000_000, np.float32), zero_init=True)
        for step in range(1, 25):
            window.put(np.full(1_000_000, step, np.float32), async_op=True)
            window.get(async_op=True)
            x = window.update(0.5, {1 - rank: 1})
            assert x.min() == x.max()
        window.free()
        return x[0]


@pytest.mark.parametrize("engine", ["tcp", "shm"])
def test_no_rank_sees_a_partial_write(engine):
    assert min(in_processes(2, check_writes_are_atomic, engine)) >= 0


def access_a_blocked_target(rank, folder):
    with tw.init() as group:
        window = tw.Gossip(group).window("w", np.full(300_000, 1.0 + rank))
        if rank == 1:
            # This call holds the GIL until rank 0 opens the pipe.
            ctypes.PyDLL(None).open(os.fsencode(folder / "pipe"), os.O_RDONLY)
        else:
            time.sleep(0.3)
            with window.mutex():
                window.get()
            window.accumulate(require_mutex=True)
            (folder / "pipe").write_text("")
        return window.update(0, {1 - rank: 1})[-1]


def test_a_window_serves_while_its_process_holds_the_gil(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert in_processes(2, access_a_blocked_target, tmp_path) == [2, 3]


def survive_a_lost_lock_holder(rank, how):
    group = init_with_heartbeat_for(how)
    x = np.full(5, 6.0)
    window = tw.Gossip(group, topology.fully_connected).window("w", x, True, True)
    if rank == 2:
        with window.mutex([0]):
            group.barrier()
            send_to_test()
            time.sleep(DEADLINE)
    group.barrier()
    lost = []
    shares = {1 - rank: 1 / 3, 2: 1 / 3}
    waits = [window.mutex(for_self=True).__enter__] if rank == 0 else []
    if rank == 1:
        eventually(lambda: window.versions[0])
    for call in (*waits, lambda: window.accumulate(x, 1 / 3, shares), window.get, window.update):
        with pytest.raises(tw.PeerLostError) as caught:
            call()
        lost.append(caught.value.rank)
    with window.mutex(for_self=True, timeout=DEADLINE):
        kept = x[0], window.p
    group.send(x, 1 - rank, async_op=True)
    group.recv(x.copy(), 1 - rank)
    return set(lost), kept


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_lock_holder_frees_its_lock_and_takes_no_mass(how):
    with Job(3) as job:
        for rank in range(3):
            job.start(rank, survive_a_lost_lock_holder, how)
        job.receive(2)
        os.kill(job.pid(2), how)
        for rank in (0, 1):
            assert job.result(rank) == ({2}, pytest.approx((4, 2 / 3)))
