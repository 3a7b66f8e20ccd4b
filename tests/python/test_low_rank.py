"""The codec ``lowrank`` on one stream."""

import json
import pickle
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import thinwire as tw
from matrices import error, factors_in, harmonic, of_rank, power_step
from ranks import normal
from thinwire._cli import main

S = harmonic()
BEST_OF_RANK_8 = 0.2631
RATIOS = {
    (1024, 1920): [83.48, 55.65, 41.74, 33.39, 27.83, 23.85, 20.87, 18.55, 16.70],
    (1024, 3072): [96.00, 64.00, 48.00, 38.40, 32.00, 27.43, 24.00, 21.33, 19.20],
    (2048, 12288): [219.43, 146.29, 109.71, 87.77, 73.14, 62.69, 54.86, 48.76, 43.89],
}


def round_trip(encoder, x, **options):
    return tw.decode(encoder.encode(x, **options))


@pytest.mark.parametrize("shape", RATIOS)
def test_the_payload_is_two_thin_factors(shape):
    x = np.ones(shape, np.float32)
    for rank, ratio in zip(range(8, 41, 4), RATIOS[shape], strict=True):
        data = tw.encode(x, f"lowrank:rank={rank}")
        p, q = factors_in(data, shape, rank)
        assert x.size / (p.size + q.size) == pytest.approx(ratio, abs=0.01)
        assert len(data) == tw.encoded_size(x, f"lowrank:rank={rank}")
        if (shape, rank) == ((1024, 3072), 16):
            assert p.nbytes + q.nbytes == 262_144


@pytest.mark.parametrize(("rank", "expected"), [(8, 0.994), (16, 0.988), (40, 0.970)])
def test_a_first_call_projects_onto_orthonormal_columns(rank, expected):
    x = normal((1024, 1920), 0)
    data = tw.encode(x, f"lowrank:rank={rank}", seed=714)
    p, q = factors_in(data, x.shape, rank)
    assert error(tw.decode(data), x) == pytest.approx(expected, abs=0.002)
    assert np.abs(p.T.astype(np.float64) @ p - np.eye(rank)).max() < 1e-5
    assert error(q, x.T.astype(np.float64) @ p) < 1e-6
    assert error(tw.decode(data), p.astype(np.float64) @ q.T) < 1e-6


@pytest.mark.parametrize("shape", [(256, 480), (101, 67), (1100, 1000), (7, 3000), (3000, 7)])
@pytest.mark.parametrize("feedback", ["on", "off"])
def test_later_calls_follow_the_algorithm(shape, feedback):
    rank = min(13, min(shape) - 2)
    encoder = tw.Encoder(f"lowrank:rank={rank},feedback={feedback}")
    p, q = factors_in(encoder.encode(first := normal(shape, 0)), shape, rank)
    residual = first - p.astype(np.float64) @ q.T
    for call in range(1, 4):
        a = (x := normal(shape, call)) + residual * (feedback == "on")
        expected, q = power_step(a, q)
        residual = a - expected
        assert error(round_trip(encoder, x), expected) < 1e-5
    if feedback == "on":
        assert error(encoder.residual().reshape(shape), residual) < 1e-5
    else:
        assert encoder.residual().size == 0


@pytest.mark.parametrize(
    ("x", "rank"),
    [
        (lambda: of_rank(8), 8),
        (lambda: of_rank(8), 16),
        (lambda: of_rank(4), 16),
        (lambda: np.ones((1024, 1920), np.float32), 8),
        *((lambda s=s: of_rank(8) * np.float32(s), 8) for s in (1e-30, 1e-10, 1e18, 1e33)),
    ],
)
def test_a_matrix_of_low_rank_is_recovered_at_any_scale(x, rank):
    x, encoder = x(), tw.Encoder(f"lowrank:rank={rank}")
    for _ in range(3):
        assert error(round_trip(encoder, x), x) < 1e-4


def test_warm_start_converges_to_the_best_approximation():
    encoder = tw.Encoder("lowrank:rank=8,feedback=off")
    errors = [error(round_trip(encoder, S), S) for _ in range(10)]
    assert (np.diff(errors) < 1e-6).all()
    assert BEST_OF_RANK_8 - 1e-4 < errors[-1] < 1.01 * BEST_OF_RANK_8


def test_without_warm_start_each_call_draws_a_new_random_factor():
    encoder = tw.Encoder("lowrank:rank=8,feedback=off,warm_start=off")
    errors = [error(round_trip(encoder, S), S) for _ in range(20)]
    assert len(set(errors)) == 20
    assert 0.33 < min(errors) < max(errors) < 0.5
    assert round_trip(encoder, S.T).shape == S.T.shape  # The encoder keeps no shape.


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("factors", ["fp32", "bf16", "int8", "int4"])
def test_outputs_and_residual_add_up_to_the_inputs(dtype, factors):
    encoder, x = tw.Encoder(f"lowrank:rank=8,factors={factors}"), torch.from_numpy(S).to(dtype)
    total = sum(tw.decode(encoder.encode(x), torch.empty_like(x)).double() for _ in range(1000))
    assert error(total.numpy() + encoder.residual().reshape(S.shape), 1000 * x.double()) < 1e-5
    assert error(total / 1000, x.double()) < 0.05


@pytest.mark.parametrize(
    ("factors", "bits", "max_error"),
    [("bf16", 16, 0.005), ("int8", 8.125, 0.02), ("int4", 4.125, 0.25)],
)
def test_quantised_factors(factors, bits, max_error):
    x = of_rank(8) + 1000 * of_rank(1, seed=5)  # One column dwarfs the others.
    data = tw.encode(x, f"lowrank:rank=9,factors={factors}")
    assert 8 * len(reference.split(data)[1]) / (9 * sum(x.shape)) == pytest.approx(bits, rel=1e-3)
    assert max_error / 20 < error(tw.decode(data), x) < max_error


@pytest.mark.parametrize("feedback", ["on", "off"])
def test_the_encoder_recovers_from_an_all_zero_input(feedback):
    encoder = tw.Encoder(f"lowrank:rank=8,feedback={feedback}")
    assert not round_trip(encoder, np.zeros_like(S)).any()
    assert error(round_trip(encoder, S), S) < 0.5


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("factors", ["fp32", "int8"])
@pytest.mark.parametrize("calls_before", [0, 2])
def test_a_non_finite_input_shows_and_leaves_no_trace(bad, factors, calls_before):
    encoder, twin = (tw.Encoder(f"lowrank:rank=8,factors={factors}") for _ in range(2))
    for _ in range(calls_before):
        assert encoder.encode(S) == twin.encode(S)
    poisoned = S.copy()
    poisoned[-1, -1] = bad
    assert np.isnan(round_trip(encoder, poisoned)).all()
    assert encoder.state_dict() == twin.state_dict()
    assert encoder.encode(S) == twin.encode(S)


def test_feedback_cannot_make_half_precision_overflow():
    x, encoder = normal((256, 480), 0, np.float16) * 1000, tw.Encoder("lowrank:rank=4")
    outputs = np.array([round_trip(encoder, x) for _ in range(120)])
    assert np.abs(outputs).max() == 65504
    assert (
        error(
            outputs.sum(0, np.float64) + encoder.residual().reshape(x.shape),
            120.0 * x.astype(float),
        )
        < 1e-5
    )


def test_the_residual_follows_the_loss_scale():
    scaled, plain = tw.Encoder("lowrank"), tw.Encoder("lowrank")
    for scale in (1024, 1024, 512, 2048):
        assert (
            round_trip(scaled, S * scale, loss_scale=scale) == round_trip(plain, S) * scale
        ).all()
    with pytest.raises(ValueError, match="loss scale must be positive"):
        scaled.encode(S, loss_scale=0)


def test_the_input_and_global_generators_are_left_alone():
    x = torch.from_numpy(S.copy())
    before = torch.get_rng_state(), pickle.dumps(np.random.get_state())
    encoder = tw.Encoder("lowrank")
    first = encoder.encode(x)
    kept = bytes(first)
    assert encoder.encode(x) != first == kept
    assert (x.numpy() == S).all()
    assert torch.get_rng_state().equal(before[0])
    assert pickle.dumps(np.random.get_state()) == before[1]


def test_the_seed_picks_the_first_factor():
    assert tw.encode(S, "lowrank", seed=1) == tw.Encoder("lowrank", 1).encode(S)
    assert len({tw.encode(S, "lowrank", seed=seed) for seed in (1, 2, None, None)}) == 4


@pytest.mark.parametrize(
    ("shape", "rank"),
    [
        ((), 1),
        ((0, 5), 1),
        ((5, 0), 1),
        ((5000,), 1),
        ((5000, 1), 1),
        ((24, 24), 12),
        ((99, 80), 10**12),
    ],
)
def test_a_tensor_is_sent_dense_if_its_factors_are_no_smaller(shape, rank):
    x = normal(shape, 0)
    assert tw.Encoder(f"lowrank:rank={rank}").encode(x) == tw.encode(x, "none")


def test_integers_stay_exact():
    x = np.arange(10_000).reshape(100, 100)
    assert tw.encode(x, "lowrank:rank=1") == tw.encode(x, "none")


def test_leading_dimensions_fold_into_rows_unless_columns_is_set():
    def decoded(x, codec="lowrank"):
        return tw.decode(tw.encode(x, codec, seed=0)).reshape(S.shape)

    assert (decoded(S.reshape(8, 32, 480)) == decoded(S)).all()
    assert (decoded(S.ravel(), "lowrank:columns=480") == decoded(S)).all()
    assert (decoded(np.asfortranarray(S)) == decoded(S)).all()
    assert (decoded(np.repeat(S, 2, 1)[:, ::2]) == decoded(S)).all()


def test_output_may_be_strided_or_wider():
    data = tw.encode(S.astype(np.float16), "lowrank")
    assert (tw.decode(data, np.empty(S.shape[::-1], np.float64).T) == tw.decode(data)).all()
    assert (tw.decode(data, np.empty(S.shape, np.float32)) == tw.decode(data)).all()


@pytest.mark.parametrize("options", ["rank=8", "feedback=off", "warm_start=off"])
@pytest.mark.parametrize("other", [S.T, S[:100], S[:2, :2]])
def test_a_changed_shape_is_refused_and_changes_nothing(options, other):
    encoder = tw.Encoder(f"lowrank:{options}")
    encoder.encode(S)
    before = encoder.state_dict()
    for _ in ("as it is", "and once saved and loaded"):
        with pytest.raises(
            ValueError, match=f"256 x 480, and this tensor is one of {len(other)} x"
        ):
            encoder.encode(other)
        assert encoder.state_dict() == before
        encoder.load_state_dict(before)
    encoder.reset()
    assert encoder.encode(other) == tw.Encoder(encoder.codec).encode(other)


@pytest.mark.parametrize(
    ("codec", "message"),
    [
        ("lowrank:rank=0", "rank must be a whole number from 1 up"),
        ("lowrank:rank=-3", "rank must be a whole number from 1 up"),
        ("lowrank:rank=1.5", "rank must be a whole number from 1 up"),
        ("lowrank:rnak=4", "did you mean 'rank'"),
        ("lowrank:factors=in8", "did you mean 'int8'"),
        ("lowrank:columns=7", "122880 values do not make whole rows of columns=7"),
        ("lowrank:feedback=off+ef", "either feedback=off or"),
        ("lowrank+ef:beta=0.5", "leave beta out"),
        ("lowrank+ef:bits=8", "pile up"),
    ],
)
def test_mistakes_are_named(codec, message):
    with pytest.raises(ValueError, match=message):
        tw.Encoder(codec).encode(S)


def test_names_are_canonical():
    assert tw.Codec("lowrank:rank=12,feedback=on+ef").name == "lowrank"
    name = "lowrank:rank=4,columns=8,factors=int8,warm_start=off,warmup=3+ef:reset=9"
    assert tw.Codec(name).name == name
    assert not tw.Codec("lowrank:feedback=off").has_feedback
    assert tw.Codec("lowrank:rank=16").ratio() == 1 / 32


def test_the_warm_up_is_exact():
    encoder = tw.Encoder("lowrank:warmup=2")
    sizes = [len(encoder.encode(S)) for _ in range(3)]
    assert sizes == [tw.encoded_size(S, "none")] * 2 + [tw.encoded_size(S, "lowrank")]
    assert tw.encoded_size(S, encoder.codec) == sizes[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "codec",
    [
        "lowrank",
        "lowrank:feedback=off",
        "lowrank:factors=int4,warm_start=off",
        "lowrank+ef:reset=3",
    ],
)
def test_a_resumed_stream_equals_an_uninterrupted_one(dtype, codec):
    inputs, uninterrupted = normal((6, 70, 90), 0, dtype), tw.Encoder(codec, seed=5)
    for x in inputs:
        resumed = tw.Encoder(codec)
        resumed.load_state_dict(uninterrupted.state_dict())
        assert resumed.encode(x) == uninterrupted.encode(x)
        assert resumed.state_dict() == uninterrupted.state_dict()


def test_a_policy_may_change_the_codec_and_nothing_is_lost():
    sequence = ["lowrank:rank=4", "lowrank:rank=9", "int4+ef", "lowrank:rank=2", "none", "lowrank"]
    codecs = iter(sequence)
    encoder, inputs = tw.Encoder(lambda info: next(codecs)), normal((len(sequence), 70, 90), 0)
    total = sum(round_trip(encoder, x) for x in inputs)
    assert error(total + encoder.residual().reshape(70, 90), inputs.sum(0)) < 1e-6


def test_damaged_state_is_refused():
    encoder = tw.Encoder("lowrank:rank=2")
    encoder.encode(normal((9, 11), 0))
    state = encoder.state_dict()
    record = state["streams"][""]
    factor = 48 + 4 * 99 + 16
    huge = record[: factor - 8] + struct.pack("<Q", 2**62) + record[factor:]
    for bad in (record[:-1], record[:factor], record + b"\0", record[:-4] + b"\xff" * 4, huge):
        with pytest.raises(tw.DecodeError):
            encoder.load_state_dict(state | {"streams": {"": bad}})
    assert encoder.state_dict() == state


def test_damaged_or_forged_data_is_refused():
    data = tw.encode(normal((9, 11), 0), "lowrank:rank=2")
    payload = reference.split(data)[1]
    assert data == reference.envelope(0, (9, 11), b"lowrank:rank=2,columns=11", payload)
    names = [
        b"lowrank:rank=2",
        b"lowrank:rank=3,columns=11",
        b"lowrank:rank=2,columns=10",
        b"lowrank:rank=2305843009213693954,columns=11",
    ]
    forged = [reference.envelope(0, (9, 11), name, payload) for name in names]
    for bad in (*forged, data[:-1], data[:-1] + bytes([data[-1] ^ 1])):
        with pytest.raises(tw.DecodeError):
            tw.decode(bad)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.tuples(st.integers(2, 300), st.integers(2, 600)) | st.just((1030, 1040)),
    st.integers(1, 35),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64]),
    st.sampled_from(["fp32", "int8"]),
)
def test_neither_instruction_set_nor_threads_change_a_bit(shape, rank, dtype, factors):
    inputs, threads, results = (
        torch.from_numpy(normal((2, *shape), 0)).to(dtype),
        tw.num_threads(),
        [],
    )
    try:
        for number, name in enumerate(tw.instruction_sets()):
            tw.set_instruction_set(name)
            tw.set_num_threads(1 + 2 * number)
            encoder = tw.Encoder(f"lowrank:rank={rank},factors={factors}")
            data = [encoder.encode(x) for x in inputs]
            results.append((data, tw.decode(data[1]).tobytes(), encoder.state_dict()))
    finally:
        tw.set_instruction_set(tw.instruction_sets()[0])
        tw.set_num_threads(threads)
    assert all(result == results[0] for result in results)


@pytest.fixture
def bench(capsys):
    threads = tw.num_threads(), torch.get_num_threads()
    yield lambda text: (main(["bench", "lowrank", *text.split()]), capsys.readouterr().out)[1]
    tw.set_num_threads(threads[0])
    torch.set_num_threads(threads[1])


def test_the_benchmark_reports_true_figures(bench):
    [row] = json.loads(bench("--shape 2.5B --matrix-rank 16 --rounds 2 --json"))["results"]
    assert row["ratio"] == pytest.approx(41.74, abs=0.01)
    assert row["tensor_bytes"] == 7_864_320
    assert 0.19 < row["error"] == pytest.approx(row["pytorch_error"], rel=0.1)
    for job in ("compress", "decompress", "pytorch_compress", "pytorch_decompress"):
        assert row[job]["gb_per_s"] * row[job]["ms"] == pytest.approx(7.86432)
    assert "12.00" in bench("--shape 96x96 --matrix-rank 4 --rounds 1")


@pytest.mark.parametrize(
    "mistake", ["--shape 7B", "--shape 8x8 --matrix-rank 4", "--matrix-rank 0", "--threads 9999"]
)
def test_the_benchmark_refuses_mistakes(bench, mistake):
    with pytest.raises(SystemExit, match="2"):
        bench(mistake)
