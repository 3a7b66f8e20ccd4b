"""Tests reduce-scatter, two-level collectives and other exchanges on the in-process engine."""

import numpy as np
import pytest
import torch

import thinwire as tw
from codec_cases import CODECS, ERRORS, residual_of
from ranks import in_threads, normal, squared_error

LAYOUTS = [(2, 2), (2, 4), (3, 2)]


def on_hosts(layout, body):
    """Runs ``body`` on every rank of a simulated ``(hosts, ranks per host)`` layout."""
    hosts, per_host = layout
    return in_threads(hosts * per_host, body, ranks_per_host=per_host)


def round_trip(x, codec):
    return tw.decode(tw.encode(x, codec))


def slices(x, size):
    """Returns each rank's slice of the flattened ``x``, as reduce-scatter divides it."""
    length = -(-x.size // size)
    return [x.ravel()[rank * length : (rank + 1) * length] for rank in range(size)]


@pytest.mark.parametrize(
    ("make", "codec", "expected"),
    [
        (lambda r: [np.full(6, r)], "none", [[[0.5] * 3], [[0.5] * 3]]),
        (
            lambda r: [r * np.arange(6), r * np.arange(6, 9)],
            "none",
            [[[0, 0.5, 1], [3, 3.5]], [[1.5, 2, 2.5], [4]]],
        ),
        (lambda r: [np.zeros(1)], "none", [[[0]], [[]]]),
        (lambda r: [np.zeros(10)], "int4", [[[0] * 5], [[0] * 5]]),
        (lambda r: [np.zeros((7, 7))], "int4", [[[0] * 25], [[0] * 24]]),
        (
            lambda r: [np.full(2, 60000), np.full((), 2**-24)],
            "none",
            [[[60000], [2**-24]], [[60000], []]],
        ),
        (lambda r: [], "none", [[], []]),
    ],
)
def test_reduce_scatter_gives_known_values(make, codec, expected):
    def body(group):
        inputs = [torch.from_numpy(x).half() for x in make(group.rank)]
        results = group.reduce_scatter(inputs, "mean", codec)
        assert all(result.dtype == torch.float16 and result.dim() == 1 for result in results)
        assert all(
            x.equal(torch.from_numpy(y).half())
            for x, y in zip(inputs, make(group.rank), strict=True)
        )
        return [result.tolist() for result in results]

    assert in_threads(2, body) == expected


@pytest.mark.parametrize("layout", [(1, 1), (5, 1), (1, 4), *LAYOUTS])
@pytest.mark.parametrize("op", ["sum", "min", "max"])
def test_reduce_scatter_takes_any_shapes_and_dtypes_in_one_operation(layout, op):
    size = layout[0] * layout[1]
    shapes = [(), (0, 3), (size - 1,), (5,), (257, 3), (100_003,)]
    dtypes = [np.float32, np.float16, np.float64, np.int8, np.uint16, np.int64]
    cases = [(shape, dtype) for shape in shapes for dtype in dtypes]

    def inputs(rank):  # Small whole numbers, whose sums are exact in any order.
        draw = np.random.default_rng(rank).integers
        return [
            np.asarray(draw(-9 * (dtype != np.uint16), 9, shape), dtype).T for shape, dtype in cases
        ]

    def body(group):
        before = group.stats()["operations"]
        results = group.reduce_scatter(inputs(group.rank), op)
        assert group.stats()["operations"] == before + 1
        return results, [group.all_reduce(x, op) for x in inputs(group.rank)]

    results = on_hosts(layout, body)
    for index, everyone in enumerate(zip(*map(inputs, range(size)), strict=True)):
        exact = np.asarray(getattr(np, op)(everyone, 0), everyone[0].dtype)
        for (scattered, whole), own in zip(results, slices(exact, size), strict=True):
            np.testing.assert_array_equal(scattered[index], own, strict=True)
            np.testing.assert_array_equal(whole[index], exact, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_min_and_max_keep_nan_and_accept_booleans_and_codecs(dtype):
    def body(group):
        x = np.array([1, np.nan, 3], dtype)[[group.rank, group.rank - 1, 0]]
        flags = np.array([group.rank == 1, True])
        lossy = group.all_reduce(np.full(9, -0.1 * (group.rank + 1), dtype), "max", "bf16")
        return group.all_reduce(x, "min"), group.all_reduce(flags, "min").tolist(), lossy[-1]

    for least, flags, most in in_threads(3, body):
        np.testing.assert_array_equal(least, [np.nan, np.nan, 1])
        assert (flags, most) == ([False, True], pytest.approx(-0.1, rel=2**-8))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("codec", ["int4:block=64,grid=full", "int4:mode=asymmetric"])
@pytest.mark.parametrize(("beta", "reset", "bits"), [(0, 0, 32), (0.8, 3, 8)])
def test_error_feedback_at_both_hops_matches_the_formula(layout, codec, beta, reset, bits):
    (hosts, per_host), size = layout, layout[0] * layout[1]
    suffix, beta = f"+ef:beta={beta},reset={reset},bits={bits}", np.float32(beta)
    inputs = normal((5, size, 37, 101), 0)

    def body(group):
        options = {"codec": codec + suffix, "local_codec": "int8" + suffix, "key": "w"}
        return [group.reduce_scatter(x[group.rank], "mean", **options) for x in inputs]

    results, errors = on_hosts(layout, body), {}

    def sent(values, name, sender, owner):
        error = errors.get((sender, owner), np.float32(0))
        seen = round_trip(values + error, name)
        error = beta * error + (1 - beta) * (values + error - seen)
        errors[sender, owner] = round_trip(error, "int8") if bits == 8 else error
        return seen

    for step, everyone in enumerate(inputs):
        for owner in range(size):
            partial_means = []
            for host in range(hosts):
                middle = host * per_host + owner % per_host
                own = {
                    r: slices(everyone[r], size)[owner]
                    for r in range(size)
                    if r // per_host == host
                }
                mean = (
                    sum(x if r == middle else sent(x, "int8", r, owner) for r, x in own.items())
                    / per_host
                )
                partial_means.append(mean if middle == owner else sent(mean, codec, middle, owner))
            np.testing.assert_array_equal(results[owner][step], sum(partial_means) / hosts)
        if reset and (step + 1) % reset == 0:
            errors.clear()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("per_host", [4, 8])
@pytest.mark.parametrize("side", [16, 64])
def test_feedback_conserves_the_signal_at_both_hops(bits, per_host, side):
    size, codec = 2 * per_host, f"int{bits}:block={side},grid=full+ef"
    inputs = normal((3, size, side, side), 0)

    def body(group):
        call = {"codec": codec, "local_codec": codec, "key": "w"}
        total = sum(group.reduce_scatter(x[group.rank], **call) for x in inputs)
        return total, residual_of(group, "w").reshape(size, -1)[:, : len(total)]

    totals, residuals = zip(*on_hosts((2, per_host), body), strict=True)
    np.testing.assert_allclose(
        np.ravel(totals) + np.ravel(sum(residuals)), inputs.sum((0, 1)).ravel(), atol=1e-5
    )
    has_residual = np.array([residual.any(1) for residual in residuals])
    assert (has_residual == ~np.eye(size, dtype=bool)).all()


@pytest.mark.parametrize(("side", "most"), [(64, 0.14), (1024, 0.18)])
def test_the_error_is_as_expected_with_deepspeeds_grid_and_block_sizes(side, most):
    inputs, codec = normal((8, side, side), 0, np.float16), f"int4:block={side},grid=full"
    results = on_hosts(
        (2, 4), lambda g: g.reduce_scatter(inputs[g.rank], "mean", codec, local_codec=codec)
    )
    assert (
        0.7 * most < squared_error(np.ravel(results), inputs.mean(0, float).ravel()) ** 0.5 < most
    )


@pytest.mark.parametrize("codec", CODECS)
def test_every_codec_stays_within_its_error_in_every_two_level_exchange(codec):
    inputs = torch.from_numpy(normal((4, 40, 501), 0)).bfloat16()

    def body(group):
        x, hops = inputs[group.rank], {"codec": codec, "local_codec": codec}
        right, left = (group.rank + 1) % 4, (group.rank - 1) % 4
        sending = group.send(x, right, codec, "e", async_op=True)
        received = group.recv(torch.empty_like(x), left)
        sending.wait()
        return (
            group.all_reduce(x.clone(), "mean", key="a", **hops),
            group.all_gather(x, codec, "b"),
            group.reduce_scatter(x, "mean", key="c", **hops),
            group.all_to_all(x, codec, "d"),
            received,
        )

    reduced, gathered, scattered, exchanged, received = map(
        torch.stack, zip(*on_hosts((2, 2), body), strict=True)
    )
    assert all(x.equal(reduced[0]) for x in reduced)
    assert all(x.equal(gathered[0]) for x in gathered)
    exact = inputs.double()
    limit = (8 if codec.startswith("threshold1") else 4) * ERRORS[codec] + 2e-5
    for got, expected in [
        (reduced[0], exact.mean(0)),
        (gathered[0], exact),
        (scattered, exact.mean(0)),
        (exchanged, exact.view(4, 4, -1).transpose(0, 1)),
        (received, exact.roll(1, 0)),
    ]:
        assert squared_error(got.double().ravel(), expected.ravel()) < limit
        assert (got.double().ravel() * expected.ravel()).sum() > 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_value_crosses_between_two_hosts_twice(layout):
    hosts, size, count = layout[0], layout[0] * layout[1], 3 * 2**19

    def body(group):
        x, totals = normal(count, group.rank), [0]
        for call in (
            group.reduce_scatter,
            group.all_reduce,
            lambda x, codec: group.all_gather(x[: count // size], codec),
        ):
            call(x, codec="int4")
            totals.append(group.stats()["bytes_sent_to_other_hosts"])
        return np.diff(totals)

    once = (hosts - 1) * count * 4.125 / 8
    np.testing.assert_allclose(sum(on_hosts(layout, body)), [once, 2 * once, once], rtol=0.02)


@pytest.mark.parametrize("codec", ["none", "lossless"])
def test_exact_sums_stay_in_fp32_between_hosts(codec):
    inputs = np.float16([[60000, 2048], [60000, 1], [-60000, -2048], [-60000, 1]])
    results = on_hosts((2, 2), lambda g: g.all_reduce(inputs[g.rank].copy(), codec=codec).tolist())
    assert results == [[0, 2]] * 4


def test_each_destination_has_its_own_residual_and_order():
    def body(group):
        if group.rank == 0:
            first = group.send(1000 * normal(2**21, 0), 1, "int4+ef", "x", async_op=True)
            group.send(np.zeros(2**21, np.float32), 2, "int4+ef", "x")
            return first.wait()
        if group.rank == 1:
            group.recv(ones(), 2)
        got = group.recv(ones(2**21), 0)
        if group.rank == 2:
            group.send(ones(), 1)
        return got.any()

    assert in_threads(3, body) == [None, True, False]


def test_hosts_of_unequal_size_report_their_layout_and_reduce_correctly():
    def body(group):
        layout = group.host_rank, group.host_count, group.local_rank, group.local_size
        return layout, group.reduce_scatter(np.arange(5.0) + group.rank, "mean").tolist()

    expected = [((0, 2, 0, 2), [1, 2]), ((0, 2, 1, 2), [3, 4]), ((1, 2, 0, 1), [5])]
    assert in_threads(3, body, ranks_per_host=2) == expected


def test_an_overflow_in_one_slice_leaves_every_residual_alone():
    def body(group):
        call = {"codec": "int4+ef", "local_codec": "int4+ef", "key": "w"}
        pair = [normal(4000, group.rank), normal(4000, group.rank)]
        group.reduce_scatter(pair, **call)
        before = [residual_of(group, key) for key in ("w/0", "w/1")]
        pair[0][0] = np.inf if group.rank == 3 else 0
        result = group.reduce_scatter(pair, **call)[0]
        same = [np.array_equal(residual_of(group, f"w/{i}"), before[i]) for i in (0, 1)]
        return np.isfinite(result).all(), same

    assert on_hosts((2, 2), body) == [(rank > 0, [True, False]) for rank in range(4)]


def test_one_bit_all_reduce_gives_known_values_and_residuals():
    inputs = np.tile(np.float32([[1, -1, 1, -1], [3, 3, -3, -3]]), (2, 1024))

    def body(group):
        result = group.all_reduce(inputs[group.rank].copy(), "mean", "sign+ef", key="m")
        return result, residual_of(group, "m").reshape(4, -1)

    expected = 1.5811 * np.tile([1, 1, -1, -1], 1024)
    for rank, (result, residual) in enumerate(in_threads(4, body)):
        np.testing.assert_allclose(result, expected, 1e-4)
        np.testing.assert_allclose(residual[rank], (inputs.mean(0) - expected)[:1024], 1e-3)
        assert not np.delete(residual, rank, 0).any()


@pytest.mark.parametrize("layout", [(1, 1), (3, 1), (3, 2)])
def test_uneven_all_gather_and_all_to_all(layout):
    size = layout[0] * layout[1]
    rows = np.random.default_rng(0).integers(0, 3, (size, size)) * 700
    pieces = [[normal((rows[i, j], 33), i * size + j) for j in range(size)] for i in range(size)]

    def body(group):
        own = np.concatenate(pieces[group.rank])
        return group.all_to_all(own, sizes=rows[group.rank]), group.all_gather(
            own, "int8", sizes="auto"
        )

    everything = np.concatenate(
        [round_trip(np.concatenate(own), "int8" if size > 1 else "none") for own in pieces]
    )
    for rank, (exchanged, gathered) in enumerate(on_hosts(layout, body)):
        np.testing.assert_array_equal(exchanged, np.concatenate([own[rank] for own in pieces]))
        np.testing.assert_array_equal(gathered, everything)


def test_send_with_feedback_equals_an_encoder():
    inputs = normal((4, 70_001), 0)

    def body(group):
        if group.rank == 0:
            return [group.send(x, 1, "int4+ef", "link") for x in inputs]
        return [group.recv(np.empty_like(x), 0, "link") for x in inputs]

    encoder = tw.Encoder("int4+ef")
    np.testing.assert_array_equal(
        in_threads(2, body)[1], [tw.decode(encoder.encode(x)) for x in inputs]
    )


def test_split_groups_ranks_by_color_and_orders_them_by_key():
    def body(group):
        part = group.split(None if group.rank == 4 else group.rank % 2, key=-group.rank)
        if part is None:
            return None
        with part:
            return part.rank, part.hosts, part.all_gather(np.array(group.rank)).tolist()

    even, odd = [2, 0], [5, 3, 1]
    assert on_hosts((3, 2), body) == [
        (1, (0, 1), even),
        (2, (0, 1, 2), odd),
        (0, (0, 1), even),
        (1, (0, 1, 2), odd),
        None,
        (0, (0, 1, 2), odd),
    ]


def test_a_secondary_partition_keeps_the_second_gather_inside_hosts():
    x = torch.from_numpy(normal((301, 333), 0)).bfloat16()

    def body(group):
        with group.split(group.host_rank) as host_group:
            weight = tw.ShardedWeight(x, group, "int8", secondary=host_group)
            first, operations_before = weight.gather(), group.stats()["operations"]
            assert weight.gather().equal(first)
            assert group.stats()["operations"] == operations_before
            assert host_group.stats()["bytes_sent_to_other_hosts"] == 0
            weight.shard.mul_(2)
            weight.invalidate()
            assert weight.gather().equal(2 * first)
            return first, weight.shard

    gathered, shards = zip(*on_hosts((2, 2), body), strict=True)
    assert torch.cat(shards).equal(2 * x.ravel())
    assert all(whole.equal(gathered[0]) for whole in gathered)
    assert 1e-5 < squared_error(gathered[0].float(), x.float()) < 1e-4


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, odd: g.reduce_scatter([ones(8)] * (2 + odd)), "of [23] tensors"),
        (lambda g, odd: g.reduce_scatter([ones(8), ones(8 + odd)]), "number 2 float32"),
        (
            lambda g, odd: g.reduce_scatter(ones(8), local_codec=["none", "int8"][odd]),
            "local codec",
        ),
        (lambda g, odd: g.all_gather(ones(2), sizes=[2 + odd, 2, 2, 2]), "with sizes"),
        (lambda g, odd: g.all_gather(ones(2, 3 + odd), sizes="auto"), r"\[8, 4\]"),
        (lambda g, odd: g.all_to_all(ones(4 + 4 * odd)), "all_to_all"),
        (lambda g, odd: g.split(0) if odd else g.barrier(), "split"),
    ],
)
def test_a_mismatch_is_raised_on_every_rank(call, message):
    def body(group):
        with pytest.raises(tw.MismatchError, match=message):
            call(group, group.rank == 3)

    on_hosts((2, 2), body)


@pytest.mark.parametrize(("out", "key"), [(ones(5), None), (np.ones(4), None), (ones(4), "b")])
def test_a_send_that_does_not_fit_is_a_mismatch_on_both_sides(out, key):
    def send_or_receive(group):
        group.recv(out, 0, key) if group.rank else group.send(ones(4), 1, key="a")
        group.barrier()

    def body(group):
        with pytest.raises(tw.MismatchError, match=r"rank 0 sent float32\[4\] under key 'a', but"):
            send_or_receive(group)

    in_threads(2, body)


X = ones(8)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g: g.reduce_scatter([X], codec="int4+ef"), "with a key"),
        (lambda g: g.reduce_scatter([X, X], codec="int4+ef", key=["a", "a"]), "same key"),
        (lambda g: g.reduce_scatter([X], key=["a", "b"]), "2 keys"),
        (lambda g: g.reduce_scatter(X, out=ones(3)), "must hold 4 values"),
        (lambda g: g.reduce_scatter(X, out=X[1:5]), "own slice"),
        (lambda g: g.reduce_scatter(X, "max", "int4+ef", "w"), "without feedback"),
        (lambda g: g.reduce_scatter([ones(8), X], out=[X[4:], ones(4)]), "the other tensors"),
        (lambda g: g.reduce_scatter([ones(8)] * 2, out=[X[:4], X[3:7]]), "the other tensors"),
        (lambda g: g.all_gather(X, sizes=[7, 8]), "7 rows"),
        (lambda g: g.all_gather(X, sizes=[8, -1]), "from 0 up"),
        (lambda g: g.all_to_all(ones(3)), "pass sizes"),
        (lambda g: g.all_to_all(ones()), "scalar"),
        (lambda g: g.all_to_all(X, sizes=[1, 2]), "add up to 3"),
        (lambda g: g.all_to_all(X, out=X), "wholly apart"),
        (lambda g: g.send(X, 0), "itself"),
        (lambda g: g.recv(X, 2), "no rank 2"),
    ],
)
def test_invalid_arguments_are_refused_before_any_traffic(mistake, message):
    def body(group):
        if group.rank == 0:
            with pytest.raises(ValueError, match=message):
                mistake(group)
        return group.all_reduce(np.ones(1))

    assert in_threads(2, body) == [2, 2]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(
    ("dtype", "magnitude"),
    [(torch.float32, 1), (torch.float16, 1), (torch.bfloat16, 1e30), (torch.bfloat16, 1e-30)],
)
def test_every_exchange_keeps_the_dtype_at_any_magnitude(codec, dtype, magnitude):
    inputs = (torch.from_numpy(normal((4, 40, 501), 0)) * magnitude).to(dtype)

    def body(group):
        x = inputs[group.rank]
        sending = group.send(x, (group.rank + 1) % 4, codec, "e", async_op=True)
        received = group.recv(torch.empty_like(x), (group.rank - 1) % 4)
        sending.wait()
        return (
            group.all_reduce(x.clone(), "mean", codec, key="a"),
            group.all_gather(x, codec, "b"),
            group.reduce_scatter(x, "mean", codec, "c"),
            group.all_to_all(x, codec, "d"),
            received,
        )

    exact = inputs.double()
    expected = [exact.mean(0).repeat(4, 1), exact.repeat(4, 1, 1), exact.mean(0)]
    expected += [exact.view(4, 4, -1).transpose(0, 1), exact.roll(1, 0)]
    limit = (8 if codec.startswith("threshold1") else 4) * ERRORS[codec] + 2e-5
    is_out_of_range = magnitude != 1 and codec.startswith(("fp16", "threshold"))
    for results, wanted in zip(zip(*on_hosts((2, 2), body), strict=True), expected, strict=True):
        assert {result.dtype for result in results} == {dtype}
        got = torch.stack(results).double().ravel()
        assert got.isfinite().all()
        if not is_out_of_range:
            assert squared_error(got, wanted.ravel()) < limit
            assert (got * wanted.ravel()).sum() > 0


@pytest.mark.parametrize("size", [1, 3, 5, 6, 7])
def test_a_reduce_scatter_of_any_length_on_any_number_of_ranks_stays_compressed(size):
    lengths = [1, max(size - 1, 1), 255, 257, 100_003]

    def body(group):
        inputs = (normal(length, group.rank) + 3 for length in lengths)
        return [group.reduce_scatter(x, codec="int4") for x in inputs], group.stats()["bytes_sent"]

    results, sent = zip(*in_threads(size, body), strict=True)
    for index, length in enumerate(lengths):
        exact = sum(normal(length, rank) + 3 for rank in range(size))
        error = squared_error(np.concatenate([own[index] for own in results]), exact)
        assert error < 0.01
        assert length < 255 or (error > 1e-6) == (size > 1)
    assert max(sent) <= 4 * sum(lengths) * (size - 1) / size / 7
