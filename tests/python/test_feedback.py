"""The options of error feedback (``+ef``), and the codecs that always use it."""

import numpy as np
import pytest

import reference
import thinwire as tw
from codec_cases import residual_of
from ranks import in_threads, normal, squared_error


def round_trip(x, codec):
    return tw.decode(tw.encode(x, codec))


@pytest.mark.parametrize("beta", [0, 0.8, 1])
@pytest.mark.parametrize("reset", [0, 1, 4])
@pytest.mark.parametrize("bits", [32, 16, 8])
def test_feedback_follows_its_formula(beta, reset, bits):
    encoder = tw.Encoder(f"int4:block=64+ef:beta={beta},reset={reset},bits={bits}")
    error, beta = np.zeros(5001, np.float32), np.float32(beta)
    for step, x in enumerate(normal((10, 5001), 0), 1):
        sent = round_trip(x + error, "int4:block=64")
        np.testing.assert_array_equal(tw.decode(encoder.encode(x)), sent)
        error = beta * error + (1 - beta) * (x + error - sent)
        if bits != 32:
            error = round_trip(error, "int8" if bits == 8 else "bf16")
        if reset and step % reset == 0:
            error[:] = 0


@pytest.mark.parametrize(
    ("suffix", "expected"), [("", 0.111), ("+ef:beta=0.8,bits=8", 0.0054), ("+ef:bits=8", 0.0014)]
)
def test_a_steady_gradient_averages_out(suffix, expected):
    x, encoder = normal((256, 256), 0), tw.Encoder(f"int4:grid=full{suffix}")
    mean = np.mean([tw.decode(encoder.encode(x)) for _ in range(100)], 0)
    assert squared_error(mean, x) ** 0.5 == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("bits", [16, 8])
def test_a_narrow_residual_takes_fewer_bytes_and_resumes(bits):
    codec, inputs = f"meanstd16+ef:beta=0.5,reset=5,bits={bits}", normal((8, 1000, 7), 0)
    uninterrupted, resumed = tw.Encoder(codec), tw.Encoder(codec)
    for x in inputs[:3]:
        uninterrupted.encode(x)
    assert len(uninterrupted.state_dict()["streams"][""]) < 1.03 * 7000 * bits / 8
    resumed.load_state_dict(uninterrupted.state_dict())
    assert [resumed.encode(x) for x in inputs[3:]] == [uninterrupted.encode(x) for x in inputs[3:]]


@pytest.mark.parametrize("codec", ["int4+ef", "int4+ef:bits=16", "sign+ef", "lowrank:rank=2"])
@pytest.mark.parametrize("calls_before", [0, 2])
def test_a_residual_that_is_set_is_saved_and_sent(codec, calls_before):
    x, residual = normal((2, 40, 50), 0)
    encoder, restored, plain = tw.Encoder(codec), tw.Encoder(codec), tw.Encoder(codec)
    for _ in range(calls_before):
        encoder.encode(x), plain.encode(x)
    encoder.set_residual(np.asfortranarray(residual, np.float64))
    np.testing.assert_array_equal(encoder.residual(), residual.ravel())
    restored.load_state_dict(encoder.state_dict())
    plain.set_residual(np.empty(0))
    expected = tw.decode(plain.encode(x + residual))
    for owner in (encoder, restored):
        np.testing.assert_allclose(tw.decode(owner.encode(x)), expected, atol=1e-5)


def test_a_bad_residual_changes_nothing():
    encoder = tw.Encoder("int4+ef")
    encoder.encode(normal(10, 0))
    before = encoder.state_dict()
    for bad in (normal(11, 0), np.full(10, np.nan), np.full(10, 1e300), np.arange(10)):
        with pytest.raises(ValueError, match="residual"):
            encoder.set_residual(bad)
    assert encoder.state_dict() == before


@pytest.mark.parametrize("size", [2, 3])
def test_a_group_sends_the_residuals_that_are_set(size):
    def body(group):
        group.set_residual("w", normal(5000, group.rank))
        total = group.all_reduce(np.zeros(5000, np.float32), codec="int8+ef", key="w")
        return total, group.residual("w")

    totals, residuals = zip(*in_threads(size, body), strict=True)
    expected = sum(normal(5000, rank) for rank in range(size))
    assert squared_error(totals[0], expected) < 1e-3
    np.testing.assert_allclose(totals[0] + sum(residuals), expected, atol=1e-5)


def test_an_overflow_does_not_count_towards_the_reset():
    encoder, x = tw.Encoder("int4+ef:reset=2"), normal(100, 0)
    encoder.encode(x)
    encoder.encode(x * np.inf)
    assert residual_of(encoder).any()
    encoder.encode(x)
    assert not residual_of(encoder).any()


@pytest.mark.parametrize("reply", [None, "none", "uniform8", "lossless"])
def test_the_options_work_in_a_group(reply):
    def mean_of_many(codec):
        def body(group):
            x = normal(150_000, group.rank)
            call = {"codec": codec, "reply_codec": reply, "key": "w"}
            return np.mean([group.all_reduce(x.copy(), **call) for _ in range(30)], 0)

        return in_threads(3, body)[0]

    exact = sum(normal(150_000, rank) for rank in range(3))
    plain = squared_error(mean_of_many("int4:block=32"), exact)
    assert squared_error(mean_of_many("int4:block=32+ef:beta=0.8,bits=8"), exact) < plain / 10


def test_the_codec_and_reply_codec_must_have_the_same_feedback_options():
    with tw.init() as group, pytest.raises(ValueError, match="share one residual"):
        group.all_reduce(normal(4, 0), codec="int4+ef", reply_codec="int8+ef:bits=8", key="w")


@pytest.mark.parametrize(
    ("unsound", "sound"),
    [
        ("lossless+ef", "lossless"),
        ("none+ef", "int4+ef"),
        ("topk:bits=2+ef:beta=0.5,bits=8", "topk:bits=2+ef:beta=0.5"),
        ("threshold2+ef:bits=8", "threshold2"),
        ("threshold1+ef:reset=1", "threshold1"),
        ("topk+ef:beta=1", "topk+ef"),
        ("sign+ef:bits=8", "sign+ef"),
        ("topk+ef:bits=16", "topk+ef"),
    ],
)
def test_an_unsound_feedback_option_is_refused_with_a_sound_suggestion(unsound, sound):
    with pytest.raises(ValueError, match="use") as refusal:
        tw.Codec(unsound)
    assert f"'{tw.Codec(sound)}'" in str(refusal.value)


EIGHT = np.array([0.7, -0.7, 0.2, 0.5, -0.5, 0, 1.6, -0.49], np.float32)


@pytest.mark.parametrize(
    ("codec", "codes", "residual"),
    [
        ("threshold2", "e38c0000", [0.2, -0.2, 0.2, 0, 0, 0, 1.1, -0.49]),
        ("threshold2+ef", "e38c0000", [0.2, -0.2, 0.2, 0, 0, 0, 1.1, -0.49]),
        ("threshold1", "82000000", [-0.3, 0.3, 1.2, 1.5, 0.5, 1, 0.6, 0.51]),
        ("threshold1:threshold=0", "b2000000", [-0.3, 0.3, -0.8, -0.5, 0.5, 1, 0.6, 0.51]),
    ],
)
def test_threshold_codecs_match_a_worked_example(codec, codes, residual):
    encoder = tw.Encoder(codec)
    data = encoder.encode(EIGHT)
    assert data == tw.encode(EIGHT, codec)
    assert reference.split(data)[1][4:].hex() == codes
    np.testing.assert_allclose(residual_of(encoder), residual, atol=1e-6)


@pytest.mark.parametrize("first", [0.4, 0.2])
def test_a_sum_that_rounds_to_the_threshold_is_sent(first):
    encoder = tw.Encoder("threshold2")
    pushes = [np.full(100, value, np.float32) for value in (first, 0.5 - first)]
    assert [set(tw.decode(encoder.encode(x))) for x in pushes] == [{0}, {0.5}]
    assert not residual_of(encoder).any()


def test_the_threshold_is_encoded_exactly():
    assert round_trip(np.ones(1, np.float32), "threshold2:threshold=1e-7") == np.float32(1e-7)


@pytest.mark.parametrize("codec", ["threshold1", "threshold2"])
def test_thresholds_follow_the_loss_scale(codec):
    def run(scale):
        def body(group):
            x = normal(5000, group.rank) * np.float32(scale)
            part = (x, tw.Codec(codec), "w", None)
            group._core.wait(
                group._core.all_reduce([part], tw._core.ReduceOp.mean, loss_scale=scale)
            )
            return x / scale

        return in_threads(3, body)

    np.testing.assert_array_equal(run(65536), run(1))


def test_a_threshold_codec_needs_a_key_in_a_group():
    with tw.init() as group, pytest.raises(ValueError, match="with a key"):
        group.all_reduce(normal(4, 0), codec="threshold2")


def test_the_two_stages_of_one_bit_averaging_match_a_worked_example():
    workers = [tw.Encoder("sign+ef"), tw.Encoder("sign+ef")]
    inputs = np.tile(np.float32([[1, -1, 1, -1], [3, 3, -3, -3]]), 4)
    mean = sum(tw.decode(worker.encode(x)) for worker, x in zip(workers, inputs, strict=True)) / 2
    assert not any(residual_of(worker).any() for worker in workers)
    assert mean.tolist() == [2, 1, -1, -2] * 4
    np.testing.assert_allclose(round_trip(mean, "sign"), np.tile([1, 1, -1, -1], 4) * 1.5811, 1e-4)


def test_an_in_place_broadcast_keeps_the_residual_of_its_first_call():
    def body(group):
        sent = group.broadcast(normal(5000, group.rank), 0, "int4+ef", "x")
        return sent, group.state_dict()["streams"]["x"]

    sent, record = in_threads(2, body)[0]
    np.testing.assert_array_equal(
        np.frombuffer(record, np.float32, offset=48), normal(5000, 0) - sent
    )
