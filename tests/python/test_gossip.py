"""Averaging and gathering among neighbours."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import thinwire as tw
from ranks import DEADLINE, Job, in_processes, in_threads, normal, send_to_test, squared_error
from stores import init_with_heartbeat_for
from thinwire import topology

UNEVEN = [[1, 1, 1], [0, 1, 1], [1, 0, 1]]
"""In-degrees and out-degrees differ."""


def mixed(matrix, inputs):
    """Returns each rank's expected result after one round with this mixing matrix."""
    return np.tensordot(np.transpose(matrix), np.array(inputs, np.float64), 1)


def errors_of(size, body, **options):
    """Runs ``body`` on every rank, and returns the error that each rank must raise."""

    def run(group):
        with group, pytest.raises(tw.Error) as caught:
            body(group)
        return caught.value

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, tw.local_groups(size, **{"timeout": DEADLINE} | options)))


@pytest.mark.parametrize(
    ("matrix", "weighted", "expected"),
    [
        (None, False, (5 / 3, 4 / 3, 1, 2)),
        (topology.ring(4, "left"), False, (0.5, 1.5, 2.5, 1.5)),
        (topology.ring(4, "right"), False, (1.5, 0.5, 1.5, 2.5)),
        (topology.star, True, (1.5, 0.75, 1.5, 2.25)),
        (topology.star, False, (1.5, 0.5, 1, 1.5)),
    ],
)
def test_known_averages(matrix, weighted, expected):
    def body(group):
        return tw.Gossip(group, matrix, weighted=weighted).average(np.full(23, float(group.rank)))

    np.testing.assert_allclose(in_threads(4, body), np.outer(expected, np.ones(23)), rtol=1e-15)


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("codec", ["none", "lossless"])
def test_any_matrix_and_any_tensor(size, codec):
    draws = np.random.default_rng(size)
    matrix = draws.random((size, size)) * (draws.random((size, size)) < 0.7)
    tolerances = {
        torch.float64: 1e-14,
        torch.float32: 1e-6,
        torch.float16: 1e-3,
        torch.bfloat16: 1e-2,
    }

    def tensors(rank):
        whole = torch.from_numpy(normal((300, 401), rank, np.float64))
        typed = [whole.to(dtype, copy=True) for dtype in tolerances]
        return [*typed, whole.float().T[::2], whole[0, 0].clone(), torch.empty(0, 3)]

    def body(group):
        gossip, xs = tw.Gossip(group, matrix), tensors(group.rank)
        outs = gossip.average(xs, codec=codec, out=[torch.empty_like(x) for x in xs])
        assert all(map(torch.equal, xs, tensors(group.rank)))
        works = [gossip.average(x, codec=codec, async_op=True) for x in xs]
        assert all(work.wait() is x for work, x in zip(works, xs, strict=True))
        assert all(map(torch.equal, xs, outs))
        return xs

    inputs = [tensors(rank) for rank in range(size)]
    for position, results in enumerate(zip(*in_threads(size, body), strict=True)):
        expected = mixed(matrix, [own[position].double().numpy() for own in inputs])
        tolerance = tolerances[results[0].dtype]
        np.testing.assert_allclose(torch.stack(results).double(), expected, tolerance, tolerance)


def test_explicit_weights_work_with_static_and_dynamic_neighbours():
    def body(group):
        gossip, rank, x = tw.Gossip(group), group.rank, normal(50, group.rank, np.float64)
        static = gossip.average(x, self_weight=0.3, src={(rank - 2) % 4: -2}, out=x * 0)
        # Rank 0 only sends, rank 1 only receives, and rank 3 does neither.
        src = [{}, {0: 0.5, 2: 3}, {0: 0.25}, {}][rank]
        dst = [{1: 7, 2: 2}, [], [1], {}][rank]
        return static, gossip.average(x, self_weight=2, src=src, dst=dst)

    xs = [normal(50, rank, np.float64) for rank in range(4)]
    static, dynamic = zip(*in_threads(4, body), strict=True)
    np.testing.assert_allclose(static, [0.3 * xs[r] - 2 * xs[r - 2] for r in range(4)])
    matrix = 2 * np.eye(4)
    matrix[0, 1], matrix[2, 1], matrix[0, 2] = 3.5, 3, 0.5
    np.testing.assert_allclose(dynamic, mixed(matrix, xs))


def test_schedules_reach_the_exact_mean():
    def body(group):
        gossip, x = tw.Gossip(group), normal(9, group.rank, np.float64)
        if group.size == 8:
            rounds = [topology.one_peer_exponential(8, group.rank, step) for step in (4, 5, 6)]
        else:
            rounds = [topology.round_of(matrix, group.rank) for matrix in topology.base(7, 2)]
        for work in [gossip.average(x, **one, check=False, async_op=True) for one in rounds]:
            work.wait()
        return x

    for size in (7, 8):
        mean = np.mean([normal(9, rank, np.float64) for rank in range(size)], 0)
        np.testing.assert_allclose(in_threads(size, body), [mean] * size)


def test_setting_and_reading_the_topology():
    def body(group):
        gossip, x = tw.Gossip(group), np.array([float(group.rank)])
        default = gossip.topology
        assert (gossip.sources, gossip.destinations) == tuple(
            sorted((group.rank + sign * distance) % 4 for distance in (1, 2)) for sign in (-1, 1)
        )
        gossip.set_topology(topology.star(4))
        window = gossip.window("w", x)
        with pytest.raises(ValueError, match="while a window lives: free 'w'"):
            gossip.set_topology(topology.ring(4))
        gossip.set_topology(topology.star(4), weighted=False)
        assert np.array_equal(gossip.topology, topology.star(4))
        assert not gossip.weighted
        window.put()
        group.barrier()
        seen = gossip.average(x, out=x * 0).item(), window.update().item()
        gossip.free()
        gossip.set_topology()
        assert np.array_equal(gossip.topology, default)
        return seen

    assert in_threads(4, body) == [(value, value) for value in (1.5, 0.5, 1, 1.5)]


@pytest.mark.parametrize(
    "matrix",
    [
        *(
            getattr(topology, name)(6)
            for name in ("exponential", "ring", "star", "mesh", "fully_connected")
        ),
        UNEVEN,
    ],
)
def test_sources_and_destinations_are_inferred_from_each_other(matrix):
    edges = np.array(matrix) != 0

    def body(group):
        gossip = tw.Gossip(group)
        sources, destinations = (
            topology.sources(matrix, group.rank),
            topology.destinations(matrix, group.rank),
        )
        assert gossip.infer_sources(reversed(destinations)) == sources
        found, forwards = gossip.infer_destinations(sources, with_matrix=True)
        assert found == destinations
        assert gossip.infer_sources([]) == []
        return forwards, gossip.infer_sources(destinations, with_matrix=True)[1]

    for pair in in_threads(len(matrix), body):
        np.testing.assert_allclose(pair, [edges / edges.sum(0)] * 2)
    if matrix is UNEVEN:
        np.testing.assert_allclose(6 * pair[0], [[3, 3, 2], [0, 3, 2], [3, 0, 2]])


def test_hierarchical_average_mixes_the_means_of_hosts():
    def body(group):
        gossip, x = tw.Gossip(group), np.full(5, float(group.rank))
        assert (group.local_size, group.local_rank, group.host_count) == (2, group.rank % 2, 4)
        assert gossip.host_topology is None
        with pytest.raises(ValueError, match="no host topology"):
            gossip.hierarchical_average(x)
        gossip.set_host_topology(topology.exponential(4))
        static = gossip.hierarchical_average(x, out=x * 0)
        step = topology.host_exponential(8, 2, group.rank, 1)
        return static[0], gossip.hierarchical_average(x, **step, async_op=True).wait()[0]

    static, dynamic = zip(*in_threads(8, body, ranks_per_host=2), strict=True)
    np.testing.assert_allclose(static, np.repeat([23 / 6, 19 / 6, 2.5, 4.5], 2))
    np.testing.assert_allclose(dynamic, np.repeat([2.5, 4.5, 2.5, 4.5], 2))


@pytest.mark.parametrize("local_size", [1, 2])
def test_hierarchical_under_a_lossy_codec(local_size):
    def body(group):
        gossip, x = tw.Gossip(group), normal(3000, group.rank)
        gossip.set_host_topology(topology.ring)
        for _ in range(60):
            gossip.hierarchical_average(x, codec="eden2", key="x")
        return x

    mean = np.mean([normal(3000, rank) for rank in range(6)], 0)
    np.testing.assert_allclose(
        in_threads(6, body, ranks_per_host=local_size), [mean] * 6, atol=1e-4
    )


def test_hierarchical_needs_equal_hosts_and_equal_weights():
    def uneven(group):
        with pytest.raises(ValueError, match="same number of ranks"):
            tw.Gossip(group).hierarchical_average(np.ones(3), self_weight=1, src={}, dst={})

    in_threads(3, uneven, ranks_per_host=2)

    def differing(group):
        tw.Gossip(group).hierarchical_average(np.ones(3), self_weight=group.rank, src={}, dst={})

    for error in errors_of(2, differing, ranks_per_host=2):
        assert isinstance(error, tw.MismatchError)


def test_pair_average_involves_only_its_two_ranks():
    def body(group):
        gossip, x = tw.Gossip(group), np.full(3, float(group.rank))
        if group.rank < 2:
            gossip.pair_average(x, 1 - group.rank, self_weight=0.25, partner_weight=0.75)
        first = x[0]
        if group.rank in (0, 3):
            gossip.pair_average(x, 3 - group.rank, codec="int8", key="x")
        gossip.average(np.ones(1))
        return first, x[0]

    np.testing.assert_allclose(
        in_threads(4, body), [(0.75, 1.875), (0.25, 0.25), (2, 2), (3, 1.875)], 1e-6
    )


@pytest.mark.parametrize("codec", ["none", "int8", "int4+ef", "lowrank:rank=2"])
def test_all_gather(codec):
    def rows(rank):
        return np.outer(normal(rank * 300, rank), normal(200, rank))

    def body(group):
        gossip, x = tw.Gossip(group), rows(group.rank)
        src, dst = [[3, 1], [], [1], []][group.rank], [[], [0, 2], [], [0]][group.rank]
        ranks = gossip.all_gather(torch.tensor([group.rank]), sizes=[1, 1], async_op=True)
        gathered = gossip.all_gather(x, codec=codec, key="x")
        return ranks.wait(), gathered, gossip.all_gather(x, src=src, dst=dst), src

    for rank, (ranks, gathered, chosen, src) in enumerate(in_threads(4, body)):
        sources = topology.sources(topology.exponential(4), rank)
        assert ranks.tolist() == sources
        limit = {"none": 0, "int8": 1e-4, "int4+ef": 0.03}.get(codec, 1e-9)
        assert squared_error(gathered, np.concatenate([rows(j) for j in sources])) <= limit
        assert np.array_equal(chosen, np.concatenate([rows(j) for j in [0, *src]]))


def test_all_gather_from_many_sources():
    def body(group):
        x = np.full((1, 100_000), group.rank, np.int32)
        return tw.Gossip(group, topology.fully_connected).all_gather(x)[:, -1].tolist()

    assert in_threads(20, body) == [[j for j in range(20) if j != rank] for rank in range(20)]


LOSSY = [name for name in tw.codec_names() if name not in ("none", "lossless")]


@pytest.mark.parametrize("codec", [*LOSSY, "int4+ef", "lowrank:rank=4,factors=int8,warmup=3"])
def test_every_lossy_codec_preserves_the_mean_and_converges_to_it(codec):
    inputs = [normal((48, 64), rank) for rank in range(5)]
    rounds = {
        "topk": 2500,
        "lowrank": 600,
        "sign": 1200,
        "threshold1": 300,
        "threshold2": 300,
        "eden1": 200,
    }.get(codec.split(":")[0], 70)

    def body(group):
        gossip, x = tw.Gossip(group, topology.ring), inputs[group.rank].copy()
        for _ in range(rounds):
            gossip.average(x, codec=codec, key="x")
        return x

    results, mean = in_threads(5, body), np.mean(inputs, 0)
    np.testing.assert_allclose(np.mean(results, 0), mean, atol=2e-5)
    # A threshold codec has no step smaller than its threshold.
    assert squared_error(results, [mean] * 5) < (0.5 if "threshold" in codec else 1e-5)


@pytest.mark.parametrize("codec", ["sign", "topk:fraction=0.03"])
def test_the_default_rate_is_stable_on_a_one_way_ring(codec):
    def body(group):
        gossip, x = tw.Gossip(group, topology.ring(8, "right")), normal(4096, group.rank)
        for _ in range(900):
            gossip.average(x, codec=codec, key="x")
        return x

    mean = np.mean([normal(4096, rank) for rank in range(8)], 0)
    assert squared_error(in_threads(8, body), [mean] * 8) < 0.01


def test_a_lossy_round_follows_choco_gossip():
    matrix, rate = topology.exponential(5), 0.6
    xs = np.array([normal(1000, rank) for rank in range(5)])

    def body(group):
        gossip, x = tw.Gossip(group, matrix), xs[group.rank].copy()
        for _ in range(3):
            gossip.average(x, codec="sign:block=256", key="x", rate=rate)
        return x

    results, copies = in_threads(5, body), np.zeros_like(xs)
    for _ in range(3):
        copies += [tw.decode(tw.encode(difference, "sign:block=256")) for difference in xs - copies]
        xs = (xs + rate * (mixed(matrix, copies) - copies)).astype(np.float32)
    np.testing.assert_allclose(results, xs, atol=1e-5)


def test_each_edge_and_tensor_has_its_own_codec():
    def body(group):
        gossip = tw.Gossip(group, topology.ring)
        xs = [normal(200_000, group.rank), normal(7, group.rank)]
        for _ in range(25):
            gossip.average(
                xs, edge_codecs={(0, 1): tw.policy.by_size(100, "none", "int4")}, key="x"
            )
        return xs, group.stats()["bytes_sent_to"]

    results, sent = zip(*in_threads(4, body), strict=True)
    assert sent[0][1] < sent[0][3] / 7
    assert sent[1][0] > 25 * 800_000
    for position, count in enumerate((200_000, 7)):
        mean = np.mean([normal(count, rank) for rank in range(4)], 0)
        np.testing.assert_allclose([xs[position] for xs in results], [mean] * 4, atol=1e-5)


@pytest.mark.parametrize("dynamic", [False, True])
def test_per_edge_state_preserves_the_mean_under_unequal_weights(dynamic):
    def body(group):
        gossip, x = tw.Gossip(group, topology.mesh), normal(2000, group.rank)
        own = topology.round_of(topology.mesh(6), group.rank)
        for _ in range(10):
            gossip.average(
                x, codec="eden1", key="x", **own if dynamic else {"edge_codecs": {(0, 1): "int4"}}
            )
        return x

    np.testing.assert_allclose(
        sum(in_threads(6, body)), sum(normal(2000, r) for r in range(6)), atol=1e-5
    )


@pytest.mark.parametrize("codec", ["int8", "eden1"])
def test_lossy_gossip_converges_with_changing_neighbours(codec):
    def body(group):
        gossip, x = tw.Gossip(group), normal(2000, group.rank)
        for step in range(300 if codec == "eden1" else 24):
            if step % 12 == 11 and codec == "int8":
                gossip.set_topology([topology.ring, topology.star][step // 12 % 2])
                gossip.average(x, codec=codec, key="x")
            gossip.average(
                x, **topology.one_peer_exponential(6, group.rank, step), codec=codec, key="x"
            )
        return x

    mean = np.mean([normal(2000, rank) for rank in range(6)], 0)
    np.testing.assert_allclose(in_threads(6, body), [mean] * 6, atol=1e-3)


@pytest.mark.parametrize("codec", ["none", "int8", "lowrank:rank=2"])
def test_a_nan_reaches_the_result_but_not_the_codec_state(codec):
    def body(group):
        gossip, x = tw.Gossip(group, topology.ring(3, "right")), normal((20, 30), group.rank)
        corrupted = x.copy()
        corrupted[3, 4] = np.nan if group.rank == 0 else 1
        seen = np.isnan(gossip.average(corrupted, codec=codec, key="x")[3, 4])
        return seen, np.isfinite(gossip.average(x, codec=codec, key="x")).all()

    assert in_threads(3, body) == [(True, True), (True, True), (False, True)]


@pytest.mark.parametrize("codec", ["eden2", "lowrank:rank=2"])
def test_a_resumed_run_equals_an_uninterrupted_one(codec):
    def run(group, x, rounds, state=None):
        gossip = tw.Gossip(group)
        if state:
            gossip.load_state_dict(state)
        for _ in range(rounds):
            gossip.average(x, codec=codec, key="x")
        return x, gossip.state_dict()

    whole = in_threads(3, lambda group: run(group, normal((30, 40), group.rank), 6)[0])
    half = in_threads(3, lambda group: run(group, normal((30, 40), group.rank), 3))

    def resume(group, loads=range(3)):
        x, state = half[group.rank]
        return run(group, x.copy(), 3, state if group.rank in loads else None)[0]

    assert np.array_equal(in_threads(3, resume), whole)
    for error in errors_of(3, lambda group: resume(group, loads=[0])):
        assert "after 3 such calls" in str(error)


def test_gossip_mistakes_are_refused_before_any_traffic():
    def body(group):
        gossip, x = tw.Gossip(group, topology.ring(4, "right")), np.ones(4)
        if group.rank == 0:
            mistakes = {
                "together": lambda: gossip.average(x, self_weight=1),
                "together,": lambda: gossip.average(x, dst=[1]),
                "not among this rank's sources": lambda: gossip.average(
                    x, self_weight=1, src={1: 1}
                ),
                "finite": lambda: gossip.average(x, self_weight=1, src={3: np.inf}),
                "listed twice": lambda: gossip.average(x, self_weight=1, src={}, dst=[1, 1]),
                "own neighbour": lambda: gossip.average(x, self_weight=1, src={0: 1}, dst=[]),
                "no rank 4": lambda: gossip.average(x, self_weight=1, src={}, dst=[4]),
                "no rank 9": lambda: gossip.average(x, edge_codecs={(9, 0): "int8"}, key="x"),
                "floating-point": lambda: gossip.average(np.arange(4)),
                "with a key": lambda: gossip.average(x, codec="int8"),
                "same key": lambda: gossip.average([x, x.copy()], codec="int8", key=["a", "a"]),
                "rate": lambda: gossip.average(x, rate=0),
                "out is": lambda: gossip.average(x, out=np.ones(5)),
                "or neither": lambda: gossip.pair_average(x, 1, self_weight=1),
                "its own": lambda: gossip.pair_average(x, 0),
                "both the sources": lambda: gossip.all_gather(x, src=[1]),
                "one size for each": lambda: gossip.all_gather(x, sizes=[4, 4]),
                "scalar": lambda: gossip.all_gather(np.array(1.0)),
                "must have size 4": lambda: gossip.set_topology(topology.ring(3)),
                "cannot be its own": lambda: gossip.infer_sources([0]),
                "is listed": lambda: gossip.infer_destinations([2, 2]),
            }
            for message, mistake in mistakes.items():
                with pytest.raises(ValueError, match=message):
                    mistake()
            with pytest.raises(TypeError):
                gossip.infer_sources([1.5])
        return gossip.average(x * group.rank)[0]

    assert in_threads(4, body) == [1.5, 0.5, 1.5, 2.5]


def test_inconsistent_neighbour_lists_raise_a_mismatch_on_every_rank():
    def body(group):
        dst = [1] if group.rank == 0 else []
        tw.Gossip(group).average(np.ones(3), self_weight=1, src={}, dst=dst)

    for error in errors_of(4, body):
        assert isinstance(error, tw.MismatchError)
        assert "rank 0 lists rank 1 as a destination" in str(error)


@pytest.mark.parametrize(
    ("body", "sides"),
    [
        (lambda g: tw.Gossip(g, [[1, g.rank], [1, 1]]), ["set_topology"]),
        (lambda g: tw.Gossip(g).average(np.ones(2 + g.rank)), ["float64[2]", "float64[3]"]),
        (
            lambda g: tw.Gossip(g).average(np.ones(2), codec=["none", "fp16"][g.rank], key=0),
            ["none", "fp16"],
        ),
        (lambda g: tw.Gossip(g).all_gather(np.ones((1, 2 + g.rank))), ["float64[2]", "float64[3]"]),
        (lambda g: tw.Gossip(g).window("w", np.ones(2 + g.rank)), ["float64[2]", "float64[3]"]),
    ],
)
def test_a_mismatch_error_names_both_sides(body, sides):
    for error in errors_of(2, body):
        assert isinstance(error, tw.MismatchError)
        assert all(side in str(error) for side in sides)


def average_in_a_process(rank, engine):
    with tw.init(engine=engine) as group:
        gossip, x = tw.Gossip(group), normal(1_000_000, rank)
        exact = gossip.average(x, out=np.empty_like(x))
        return exact, gossip.average(x, codec="int8", key="x")


@pytest.mark.parametrize("engine", ["tcp", "shm"])
def test_averaging_works_between_processes(engine):
    exact, lossy = zip(*in_processes(4, average_in_a_process, engine), strict=True)
    expected = mixed(topology.exponential(4), [normal(1_000_000, rank) for rank in range(4)])
    np.testing.assert_allclose(exact, expected, atol=1e-6)
    assert 0 < squared_error(lossy, expected) < 2e-4


def average_forever(rank, signum):
    gossip, x = tw.Gossip(init_with_heartbeat_for(signum), topology.ring), normal(100_000, rank)
    send_to_test()
    while True:
        gossip.average(x)


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_neighbour_is_named_by_all(signum):
    with Job(4) as job:
        for rank in range(4):
            job.start(rank, average_forever, signum)
        for rank in range(4):
            job.receive(rank)
        os.kill(job.pid(2), signum)
        for rank in (0, 1, 3):
            with pytest.raises(tw.PeerLostError) as caught:
                job.result(rank)
            assert caught.value.rank == 2
