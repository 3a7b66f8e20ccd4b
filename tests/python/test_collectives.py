"""Results and refusals of the collectives, on the in-process engine."""

import gc
import weakref

import numpy as np
import pytest
import torch

import thinwire as tw
from codec_cases import CODECS, ERRORS
from ranks import in_threads, normal, squared_error


def assert_identical(results):
    as_bytes = {tw.encode(result, "none") for result in results}
    assert len(as_bytes) == 1


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(), (3, 0), (5, 9001)])
def test_an_exact_mean_adds_in_rank_order_in_at_least_fp32(size, dtype, shape):
    inputs = [torch.from_numpy(normal(shape, rank, np.float64)).to(dtype) for rank in range(size)]
    wide = np.float64 if dtype == torch.float64 else np.float32
    expected = np.asarray(sum(x.double().numpy().astype(wide) for x in inputs) / wide(size))
    for result in in_threads(size, lambda group: group.all_reduce(inputs[group.rank], "mean")):
        assert result.equal(torch.from_numpy(expected).to(dtype))


def test_fp16_values_whose_sum_overflows_have_a_mean():
    results = in_threads(3, lambda group: group.all_reduce(np.full(2, 65504, np.float16), "mean"))
    assert results[0].tolist() == [65504, 65504]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64])
def test_integers_are_exact_under_a_lossy_codec(size, dtype):
    limits = np.iinfo(dtype)
    inputs = np.random.default_rng(0).integers(limits.min, limits.max, (size, 40_000), dtype)
    expected = inputs.sum(0, dtype)
    for result in in_threads(size, lambda g: g.all_reduce(inputs[g.rank], codec="eden1")):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("size", [2, 3, 6])
def test_an_int8_all_reduce_equals_the_documented_sequence_of_encodings(size):
    def round_trip(x):
        return tw.decode(tw.encode(x, "int8"))

    inputs = normal((size, 256 * size * 5), 0)
    if size == 2:
        expected = round_trip(inputs[0]) + round_trip(inputs[1])
    else:
        shares = inputs.reshape(size, size, -1)
        expected = np.concatenate(
            [
                round_trip(
                    sum(x if r == owner else round_trip(x) for r, x in enumerate(shares[:, owner]))
                )
                for owner in range(size)
            ]
        )
    for result in in_threads(size, lambda g: g.all_reduce(inputs[g.rank], codec="int8")):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("size", [3, 5, 6, 7])
def test_any_length_on_any_number_of_ranks_stays_compressed(size):
    lengths = [1, size - 1, 255, 257, 100_003]

    def body(group):
        results = [group.all_reduce(normal(n, group.rank) + 3, codec="int4") for n in lengths]
        return results, group.stats()

    results, stats = zip(*in_threads(size, body), strict=True)
    for index, length in enumerate(lengths):
        assert_identical(result[index] for result in results)
        exact = sum(normal(length, rank) + 3 for rank in range(size))
        assert squared_error(results[0][index], exact) < 0.01
    fp32_bytes = 4 * sum(lengths) * 2 * (size - 1) / size
    for direction in ("bytes_sent", "bytes_received"):
        assert all(7 < fp32_bytes / own[direction] < 8 for own in stats)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_every_codec_and_dtype_in_every_collective(codec, dtype):
    inputs = torch.from_numpy(normal((3, 40, 50), 0)).to(dtype).transpose(1, 2)
    original = inputs.clone()

    def body(group):
        x = inputs[group.rank]
        return (
            group.all_reduce(x, codec=codec, key="a", out=torch.empty_like(x)),
            group.broadcast(x, 1, codec, "b", out=torch.empty(50, 40, dtype=dtype)),
            group.all_gather(x, codec, "c"),
        )

    exact = inputs.double()
    limit = min(3 * ERRORS[codec], 1.4 if codec == "eden1" else 0.99) + torch.finfo(dtype).eps ** 2
    by_collective = zip(*in_threads(3, body), strict=True)
    for results, expected in zip(by_collective, (exact.sum(0), exact[1], exact), strict=True):
        assert_identical(results)
        assert results[0].dtype == dtype
        assert squared_error(results[0].double(), expected) < limit
    assert inputs.equal(original)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_lossless_gives_the_bits_of_none_in_fewer_bytes(size, dtype):
    def run(codec):
        def body(group):
            x = torch.from_numpy(normal(300_001, group.rank)).to(dtype)
            return group.all_reduce(x, "mean", codec), group.stats()["bytes_sent"]

        return in_threads(size, body)

    for (exact, plain), (packed, sent) in zip(run("none"), run("lossless"), strict=True):
        assert packed.equal(exact)
        assert sent / plain < tw.Codec("lossless").ratio(str(dtype)[6:]) + 0.03


@pytest.mark.parametrize("size", [2, 4])
def test_the_reply_codec_encodes_the_reduced_result(size):
    def body(group):
        x = group.all_reduce(normal(2**18, group.rank), codec="int8", reply_codec="none")
        return x, group.stats()["bytes_sent"]

    result, sent = in_threads(size, body)[0]
    assert sent == pytest.approx(2**18 * (size - 1) / size * (260 / 256 + 4), rel=0.01)
    assert squared_error(result, sum(normal(2**18, rank) for rank in range(size))) < 5e-5


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("codec", [*tw.codec_names(), "int4+ef"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_on_one_rank_shows_on_all(size, codec, bad):
    def body(group):
        x = normal(9000, group.rank)
        if group.rank == 1:
            x[[0, 4500, -1]] = bad
        return group.all_reduce(x, "mean", codec, key="x")

    results = in_threads(size, body)
    assert_identical(results)
    assert not np.isfinite(results[0][[0, 4500, -1]]).any()


def residual_of(group):
    return np.frombuffer(group.state_dict()["streams"]["x"], np.float32, offset=48)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    ("codec", "reply"), [("int4+ef", None), ("int4+ef", "none"), ("none", "eden2+ef")]
)
def test_feedback_conserves_the_sum(size, codec, reply):
    inputs = normal((size, 200, 1000), 0)

    def body(group):
        outputs = [group.all_reduce(x.copy(), "sum", codec, reply, "x") for x in inputs[group.rank]]
        return np.sum(outputs, 0, np.float64), residual_of(group)

    totals, residuals = zip(*in_threads(size, body), strict=True)
    lost = inputs.sum((0, 1), np.float64) - totals[0]
    np.testing.assert_allclose(lost, sum(residuals), atol=1e-4)
    assert np.abs(lost).max() > 0.1


@pytest.mark.parametrize("size", [2, 3])
def test_an_overflow_on_one_rank_leaves_every_residual_alone(size):
    def body(group):
        group.all_reduce(normal(2000, group.rank), codec="int4+ef", key="x")
        before = residual_of(group)
        x = normal(2000, 7)
        x[0] = np.inf if group.rank == 1 else 1
        group.all_reduce(x, codec="int4+ef", key="x")
        np.testing.assert_array_equal(residual_of(group), before)

    in_threads(size, body)


def test_a_resumed_group_equals_an_uninterrupted_one():
    def steps(group, numbers):
        return [
            group.all_reduce(normal(900, 10 * step + group.rank), codec=codec, key=key).tobytes()
            for step in numbers
            for codec, key in [("eden2+ef", "w"), ("eden1", "v"), ("eden1", None)]
        ]

    def first(group):
        steps(group, range(3))
        return group.state_dict(), steps(group, range(3, 6))

    states, expected = zip(*in_threads(3, first, seed=4), strict=True)

    def second(group):
        with pytest.raises(ValueError, match="belongs to rank"):
            group.load_state_dict(states[group.rank - 1])
        group.load_state_dict(states[group.rank])
        return steps(group, range(3, 6))

    assert in_threads(3, second) == list(expected)

    def resized(group):
        group.load_state_dict(states[0], residuals=False)
        return len(group.state_dict()["streams"]["w"]), steps(group, [3])

    (size, ours), (_, theirs) = in_threads(2, resized)
    assert (size, ours) == (48, theirs)


def test_edens_random_signs_differ_for_each_call_key_and_seed():
    def body(group):
        keys = ["a", "a", "b", None, None]
        return [group.all_reduce(normal(256, 0), codec="eden1", key=key).tobytes() for key in keys]

    first, again, other = (in_threads(2, body, seed=seed)[0] for seed in (0, 0, 1))
    assert first == again
    assert len({*first, *other}) == 10


def test_all_gather_into_the_tensor_that_holds_the_input():
    def body(group):
        out = np.zeros(6, bool)
        out[2 * group.rank + group.rank % 2] = True
        return group.all_gather(out[2 * group.rank : 2 * group.rank + 2], out=out).tolist()

    assert in_threads(3, body) == [[True, False, False, True, True, False]] * 3


def test_all_reduce_works_in_place_on_parameters_and_on_strided_and_negated_views():
    def body(group):
        base = torch.arange(6.0) * (group.rank + 1)
        parameter, negated = torch.nn.Parameter(base.clone()), torch.complex(base, base).conj().imag
        group.all_reduce(parameter)
        group.all_reduce(negated, async_op=True).wait()
        group.all_reduce(base[::2])
        return parameter.tolist(), negated.tolist(), base.tolist()

    parameter, negated, base = in_threads(2, body)[0]
    assert parameter == [-value for value in negated] == [0, 3, 6, 9, 12, 15]
    assert base == [0, 1, 6, 3, 12, 5]


def test_an_operation_keeps_its_tensor_alive_and_then_releases_it():
    first, second = tw.local_groups(2)
    x = np.ones(100_000, np.float32)
    alive = weakref.ref(x)
    first.all_reduce(x, async_op=True)
    del x
    gc.collect()
    assert alive() is not None
    work = second.all_reduce(np.full(100_000, 2, np.float32), async_op=True)
    assert (work.wait() == 3).all()
    assert work.done()
    first.close()
    assert alive() is None


X = np.ones(8, np.float32)


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda g: g.all_reduce(X, "maen"), ValueError, "did you mean 'mean'"),
        (lambda g: g.all_reduce(X, "avg"), ValueError, "did you mean 'mean'"),
        (lambda g: g.all_reduce(X, "int8"), ValueError, "unknown op 'int8' .known"),
        (lambda g: g.all_reduce(X, codec="eden9"), ValueError, "unknown codec"),
        (lambda g: g.all_reduce(X, codec=8), TypeError, "a codec is a string"),
        (lambda g: g.all_reduce(X, codec="int8+ef"), ValueError, "key"),
        (lambda g: g.all_reduce(X, reply_codec="int8+ef"), ValueError, "key"),
        (lambda g: g.all_reduce(X, key=1.5), TypeError, "a key is a string"),
        (lambda g: g.all_reduce(None), TypeError, "None"),
        (lambda g: g.all_reduce([1.0]), TypeError, "list"),
        (lambda g: g.all_reduce(np.arange(3), "mean"), ValueError, "no exact mean"),
        (lambda g: g.all_reduce(np.ones(3, bool)), ValueError, "booleans"),
        (lambda g: g.all_reduce(np.broadcast_to(X, (2, 8))), ValueError, "read-only"),
        (lambda g: g.all_reduce(torch.ones(1).expand(3)), ValueError, "repeats"),
        (lambda g: g.all_reduce(X, out=X[:4]), ValueError, r"out is float32\[4\]"),
        (lambda g: g.all_reduce(X[:4], out=X[2:6]), ValueError, "wholly apart"),
        (lambda g: g.broadcast(X, 2), ValueError, "no rank 2"),
        (lambda g: g.broadcast(X, 0.5), TypeError, "integer"),
        (lambda g: g.all_gather(X, out=X.copy()), ValueError, "hold 16 values"),
    ],
)
def test_a_mistake_is_refused_before_any_traffic(mistake, kind, message):
    def body(group):
        if group.rank == 0:
            with pytest.raises(kind, match=message):
                mistake(group)
        return group.all_reduce(np.array(group.rank + 1.0))

    assert in_threads(2, body) == [3, 3]


def test_a_closed_group_keeps_its_stats_and_refuses_work():
    [group] = tw.local_groups(1)
    group.barrier()
    group.close()
    group.close()
    assert group.stats()["operations"] == 1
    with pytest.raises(ValueError, match="closed"):
        group.barrier()


@pytest.mark.parametrize("codec", ["threshold2", "topk+ef"])
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("silent", [[1], [0, 1, 2]])
def test_sparse_codecs_handle_ranks_whose_input_is_all_zeros(codec, size, silent):
    inputs = np.zeros((size, 9000), np.float32)
    inputs[[rank not in silent for rank in range(size)], ::1500] = 0.5
    for result in in_threads(
        size, lambda g: g.all_reduce(inputs[g.rank].copy(), "sum", codec, "none", "x")
    ):
        np.testing.assert_allclose(result, inputs.sum(0), rtol=0.01)


@pytest.mark.parametrize("codec", tw.codec_names())
@pytest.mark.parametrize("shape", [(0,), (3, 0), ()])
def test_empty_and_scalar_bfloat16_under_every_codec(codec, shape):
    def body(group):
        x = torch.ones(shape, dtype=torch.bfloat16)
        return (
            group.all_reduce(x.clone(), codec=codec, key="a"),
            group.broadcast(x.clone(), 1, codec, "b"),
            group.all_gather(x, codec, "c")[0],
        )

    for results in zip(*in_threads(3, body), strict=True):
        assert_identical(results)
        assert (results[0].shape, results[0].dtype) == (shape, torch.bfloat16)
