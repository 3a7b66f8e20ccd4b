"""The public behaviour of ``encode``, ``decode`` and ``Encoder``."""

import array
import ctypes
import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import reference
import thinwire as tw
from codec_cases import CODECS, residual_of
from ranks import in_processes, normal

repeatable = settings(derandomize=True, deadline=None, max_examples=300, database=None)


@repeatable
@given(
    arrays.arrays(
        arrays.integer_dtypes(endianness="=")
        | arrays.unsigned_integer_dtypes(endianness="=")
        | arrays.boolean_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    ),
    st.sampled_from(CODECS),
)
def test_integers_are_exact_under_any_codec(x, codec):
    np.testing.assert_array_equal(tw.decode(tw.encode(x, codec)), x, strict=True)


@repeatable
@given(
    arrays.basic_indices((9, 14, 50), min_dims=1),
    st.permutations(range(3)),
    st.sampled_from(CODECS),
    st.sampled_from([np.float16, np.float32, np.float64]),
)
def test_strides_change_nothing(index, axes, codec, dtype):
    def view_of(base):
        return base.transpose(np.argsort(axes))[index]

    shape = [(9, 14, 50)[axis] for axis in axes]
    x = view_of(normal(shape, 0, dtype))
    data = tw.encode(x, codec, seed=1)
    assert data == tw.encode(np.ascontiguousarray(x), codec, seed=1)
    target, expected = np.zeros(shape, dtype), np.zeros(shape, dtype)
    tw.decode(data, view_of(target))
    view_of(expected)[...] = tw.decode(data)
    np.testing.assert_array_equal(target, expected)


def test_unaligned_memory():
    x = normal(1000, 0)
    shifted = np.frombuffer(bytearray(b"?" + x.tobytes()), np.float32, offset=1)
    for codec in ("none", "int8"):
        data = tw.encode(shifted, codec)
        assert data == tw.encode(x, codec)
        np.testing.assert_array_equal(tw.decode(memoryview(b"?" + data)[1:]), tw.decode(data))


def test_parameters_and_negated_and_expanded_views_are_encoded():
    x = torch.from_numpy(normal(64, 0))
    expected = tw.encode(-x, "none")
    assert tw.encode(torch.nn.Parameter(-x), "none") == expected
    assert tw.encode(torch.complex(x, x).conj().imag, "none") == expected
    assert tw.decode(tw.encode(x[:1].expand(5), "none")).tolist() == [x[0].item()] * 5


def test_the_buffer_protocol():
    out = array.array("d", [0, 0])
    tw.decode(tw.encode(array.array("d", [1.5, -2]), "fp16"), out)
    assert out.tolist() == [1.5, -2]
    assert tw.decode(tw.encode((ctypes.c_float * 2)(3, 4), "none")).tolist() == [3, 4]


@pytest.mark.parametrize(
    "out", [np.zeros(5000, np.uint8), torch.zeros(5000, dtype=torch.uint8), bytearray(5000)]
)
def test_out_gives_a_view_of_the_part_used(out):
    x = normal(1000, 0)
    used = tw.encode(x, "int8", out)
    assert bytes(np.asarray(used)) == tw.encode(x, "int8")
    out[0] = 0
    assert used[0] == 0


def test_encoding_is_random_unless_a_seed_is_given():
    x = normal(512, 0)
    assert tw.encode(x, "eden2") != tw.encode(x, "eden2")
    assert tw.encode(x, "eden2", seed=5) == tw.encode(x, "eden2", seed=5)
    assert tw.encode(x, "eden2", seed=5) != tw.encode(x, "eden2", seed=6)


@pytest.mark.parametrize("codec", ["none", "lossless", "int4", "eden3", "meanstd16", "uniform8"])
def test_threads_change_nothing(codec):
    x = normal(5_000_003, 0)  # Also large enough for output to bypass the cache.
    before = tw.num_threads()
    try:
        tw.set_num_threads(1)
        data = tw.encode(x, codec, seed=0)
        out = tw.decode(data)
        tw.set_num_threads(5)
        with ThreadPoolExecutor(3) as pool:
            assert set(pool.map(lambda _: tw.encode(x, codec, seed=0), range(3))) == {data}
        np.testing.assert_array_equal(tw.decode(data, np.empty(len(x) + 1, np.float32)[1:]), out)
        np.testing.assert_array_equal(tw.decode(data), out)
    finally:
        tw.set_num_threads(before)


def encode_after_forking(rank):
    tw.set_num_threads(2)
    x = normal(1_000_000, 0)
    data = tw.encode(x, "int8")
    if (child := os.fork()) == 0:
        os._exit(tw.encode(x, "int8") != data)
    return os.waitpid(child, 0)[1]


def test_the_thread_pool_survives_a_fork():
    assert in_processes(1, encode_after_forking) == [0]


def test_flushing_subnormals_changes_nothing():
    x = normal(512, 0) * np.float32(1e-40)
    expected = tw.encode(x, "eden2", seed=0)
    torch.set_flush_denormal(True)
    try:
        assert tw.encode(x, "eden2", seed=0) == expected
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("edn2", "did you mean 'eden2'"),
        ("INT8", "did you mean 'int8'"),
        ("int8:blok=64", "did you mean 'block'"),
        ("int8+fe", "did you mean 'ef'"),
        ("int8:block=100", "power of two"),
        ("int8:block", "block=VALUE"),
        ("int4:rounding=stochastik", "did you mean 'stochastic'"),
        ("topk:fraction=1.5", "at most 1, not '1.5'"),
        ("topk:fraction=1%", "at most 1, not '1%'"),
        ("topk:bits=1", "from 2 to 32"),
        ("threshold2:threshold=0", "a positive number"),
        ("threshold1:threshold=nan", "a finite number"),
        ("int4+ef:beta=-1", "from 0 to 1"),
        ("int4+ef:reset=1.5", "a whole number"),
        ("int4+ef:rest=1", "did you mean 'reset'"),
        ("int8:block=64,block=64", "twice"),
        ("eden2:block=64", "there are none"),
        ("none+ef", "no error to feed back"),
        ("int8+ef", "use an Encoder"),
        ("", "unknown codec"),
        ("é" * 33 + "x", "unknown codec"),
        ("x" + "é" * 40, "unknown codec"),
    ],
)
def test_a_bad_codec_string_is_refused_with_a_reason(text, message):
    with pytest.raises(ValueError, match=message):
        tw.encode(normal(4, 0), text)


def test_codecs_compare_hash_and_pickle_by_value():
    codec = tw.Codec("int8:block=256+ef")
    assert codec == tw.Codec("int8+ef") == pickle.loads(pickle.dumps(codec))
    assert len({codec, tw.Codec("int8+ef"), tw.Codec("int8")}) == 2
    for text in [*CODECS, "threshold2:threshold=1e20+ef:reset=9,beta=.1", "int8+ef:bits=8"]:
        assert tw.Codec(tw.Codec(text).name) == tw.Codec(text)
    assert tw.Codec("threshold1:threshold=1e+9+ef").name == "threshold1:threshold=1e+09"


@pytest.mark.parametrize(
    "x",
    [
        None,
        [1.0],
        "text",
        np.ones(2, np.complex64),
        np.ones(2, ">f4"),
        np.array(["a"]),
        torch.ones(2, device="meta"),
        torch.ones(2).to_sparse(),
        torch.ones(2).to(torch.float8_e5m2),
    ],
)
def test_unsupported_inputs_raise_type_error(x):
    with pytest.raises(TypeError):
        tw.encode(x, "none")


def test_an_unsuitable_out_is_refused():
    x = normal((4, 64), 0)
    data = tw.encode(x, "int8")
    for call, message in [
        (lambda: tw.encode(x, "int8", np.empty(len(data) - 1, np.uint8)), f"needs {len(data)}"),
        (lambda: tw.encode(x, "int8", bytes(1000)), "read-only"),
        (lambda: tw.encode(x, "int8", x.ravel().view(np.uint8)), "share memory"),
        (lambda: tw.decode(data, np.empty((64, 4), np.float32)), r"holds float32\[4, 64\]"),
        (lambda: tw.decode(data, np.empty((4, 64), np.float16)), "out is float16"),
        (lambda: tw.decode(data, torch.empty(1).expand(4, 64)), "repeats"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="uint8"):
        tw.encode(x, "int8", np.empty(1000, np.float32))


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (reference.envelope(0, [2**40], b"eden1"), "cannot be"),
        (reference.envelope(0, [2**40], b"lossless"), "cannot be"),
        (reference.envelope(0, [0], b"int8+ef"), "stored as"),
        (reference.envelope(0, [2**32, 2**32], b"none"), "too large"),
        (reference.envelope(0, [0, 2**62], b"none"), "too large"),
        (reference.envelope(0, [-1], b"none"), "negative"),
        (reference.envelope(0, [0] * 33, b"none"), "dimensions"),
        (reference.envelope(99, [0], b"none"), "dtype"),
        (reference.envelope(7, [0], b"int8"), "no int64 tensor"),
        (reference.envelope(0, [0], b"\xff\n"), "unknown codec"),
        (reference.envelope(0, [0], b"none", version=2), "version 2"),
    ],
)
def test_a_forged_header_with_a_valid_checksum_is_refused_before_allocating(header, message):
    with pytest.raises(tw.DecodeError, match=message):
        tw.decode(header)


def test_a_resumed_encoder_equals_an_uninterrupted_one():
    inputs = normal((6, 700), 0)
    uninterrupted, resumed = tw.Encoder("eden2+ef", seed=9), tw.Encoder("eden2+ef")
    for x in inputs[:3]:
        uninterrupted.encode(x)
    torch.save(uninterrupted.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert [resumed.encode(x) for x in inputs[3:]] == [uninterrupted.encode(x) for x in inputs[3:]]


def test_a_failed_call_or_load_leaves_the_state_alone():
    encoder = tw.Encoder("int4+ef")
    encoder.encode(normal(300, 0))
    state = encoder.state_dict()
    record = state["streams"][""]
    with pytest.raises(ValueError, match="300 values"):
        encoder.encode(normal(301, 0))
    with pytest.raises(ValueError, match="out has"):
        encoder.encode(normal(300, 0), bytearray(3))
    for bad in [
        {},
        state | {"version": 2},
        state | {"seed": -1},
        state | {"streams": {"": record[:-1]}},
        state | {"streams": {"": record[:-4] + np.float32("nan").tobytes()}},
    ]:
        with pytest.raises(tw.DecodeError):
            encoder.load_state_dict(bad)
    assert encoder.state_dict() == state


def test_non_finite_values_never_enter_the_residual():
    encoder = tw.Encoder("int4+ef")
    x = normal(1000, 0)
    encoder.encode(x)
    before = residual_of(encoder)
    x[999] = np.inf
    assert not np.isfinite(tw.decode(encoder.encode(x))[999])
    np.testing.assert_array_equal(residual_of(encoder), before)


def test_a_stream_with_no_residual_yet_takes_any_length():
    encoder = tw.Encoder("int4+ef")
    encoder.encode(np.full(8, np.nan, np.float32))
    x = normal(1_000_000, 0)
    np.testing.assert_array_equal(x - tw.decode(encoder.encode(x)), residual_of(encoder))
