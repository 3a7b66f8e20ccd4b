"""What every registered codec promises, with each of its options."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import thinwire as tw
from codec_cases import CODECS, ERRORS, LOSSY, residual_of
from ranks import in_threads, normal, squared_error

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
repeatable = settings(derandomize=True, deadline=None, max_examples=40, database=None)
lengths = st.builds(
    lambda edge, offset: max(edge + offset, 0),
    st.sampled_from([0, 32, 256, 4096, 65536]),
    st.integers(-40, 40),
)


def test_every_registered_codec_is_covered():
    assert {codec.split(":")[0] for codec in CODECS} == set(tw.codec_names()) - {"lowrank"}


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_error_on_normal_values_is_as_expected(codec, dtype):
    x = torch.from_numpy(normal((70, 70, 211), 0)).to(dtype)
    out = tw.decode(tw.encode(x, codec, seed=0), torch.empty_like(x))
    rounding = torch.finfo(dtype).eps ** 2 if ERRORS[codec] else 0
    assert squared_error(out.double(), x.double()) <= 1.1 * ERRORS[codec] + rounding
    if dtype == torch.float32:
        assert squared_error(out, x) >= 0.85 * ERRORS[codec]


@pytest.mark.parametrize("codec", CODECS)
@repeatable
@given(
    st.sampled_from([(), (3, 0)]) | st.tuples(lengths) | st.tuples(lengths, st.integers(1, 3)),
    st.sampled_from(FLOATS),
    st.sampled_from([1, 1e-3, 1e3, 1e-30, 1e30]),
    st.sampled_from([np.positive, np.round, np.exp, lambda x: x * (x > 2)]),
    st.integers(0, 2**32),
)
def test_every_instruction_set_gives_the_same_bytes_as_scalar_code(
    codec, shape, dtype, size, transform, seed
):
    x = torch.as_tensor(transform(normal(shape, seed, np.float64)) * size).to(dtype)
    results = set()
    try:
        for name in tw.instruction_sets():
            tw.set_instruction_set(name)
            data = tw.encode(x, codec, seed=seed)
            out = tw.decode(data, torch.empty_like(x))
            results.add((data, tw.encode(out, "none")))
    finally:
        tw.set_instruction_set(tw.instruction_sets()[0])
    assert len(results) == 1
    bound = tw.encoded_size(x, codec)
    assert len(data) <= bound if codec == "lossless" else len(data) == bound
    assert out.isfinite().all() == x.isfinite().all()
    widened = torch.float32 if dtype == torch.bfloat16 else dtype
    torch.testing.assert_close(
        torch.from_numpy(tw.decode(data)), out.to(widened), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("codec", [c for c in CODECS if not c.startswith(("fp16", "threshold"))])
@pytest.mark.parametrize("magnitude", [1e30, 1e-30])
def test_the_relative_error_does_not_depend_on_magnitude(codec, magnitude):
    def error(x):
        return squared_error(tw.decode(tw.encode(x, codec, seed=0)), x)

    x = normal(40_960, 0)
    assert error(x * np.float32(magnitude)) == pytest.approx(error(x), rel=0.05)


@pytest.mark.parametrize("codec", CODECS)
def test_truncated_or_corrupted_data_is_refused_and_writes_nothing(codec):
    data = tw.encode(normal((2, 21), 0), codec)
    damaged = [data[:length] for length in range(len(data))] + [data + b"\0"]
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        damaged.append(flipped)
    out = np.zeros((2, 21), np.float32)
    for bad in damaged:
        with pytest.raises(tw.DecodeError):
            tw.decode(bad, out)
    assert not out.any()


@pytest.mark.parametrize("codec", [codec for codec in CODECS if codec != "auto"])
@repeatable
@given(lengths, st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), max_size=20))
def test_a_forged_payload_is_decoded_or_refused(codec, length, changes):
    payload = bytearray(reference.split(tw.encode(normal(length, 0), codec, seed=0))[1])
    for place, byte in changes if payload else []:
        payload[place % len(payload)] = byte
    data = reference.envelope(0, [length], tw.Codec(codec).name.encode(), bytes(payload))
    try:
        assert tw.decode(data).shape == (length,)
    except tw.DecodeError:
        assert codec == "lossless"  # No other payload has a structure that can be wrong.


@pytest.mark.parametrize("codec", LOSSY)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_feedback_conserves_the_signal(codec, dtype):
    encoder = tw.Encoder(f"{codec}+ef")
    inputs = normal((1000, 301), 0, dtype) / 4
    outputs = np.array([tw.decode(encoder.encode(x)) for x in inputs])
    lost = inputs.sum(0, np.float64) - outputs.sum(0, np.float64)
    np.testing.assert_allclose(lost, residual_of(encoder), atol=1e-4)
    # The residual stays bounded. The inputs themselves add up to about 8.
    assert np.sqrt(np.square(lost).mean()) < (2 if codec.startswith("topk") else 1)


@pytest.mark.parametrize("codec", LOSSY)
def test_with_feedback_every_instruction_set_gives_the_same_bytes_and_state(codec):
    inputs = np.round(normal((5, 20_001), 0) * 4) / 4
    inputs[2, 5000] = np.nan
    results = []
    try:
        for name in tw.instruction_sets():
            tw.set_instruction_set(name)
            encoder = tw.Encoder(f"{codec}+ef")
            results.append(([encoder.encode(x) for x in inputs], encoder.state_dict()))
    finally:
        tw.set_instruction_set(tw.instruction_sets()[0])
    assert all(result == results[-1] for result in results)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("size", [2, 3])
def test_a_non_finite_value_reaches_every_rank_and_no_residual(codec, size):
    codec += "+ef" * (codec in LOSSY)

    def body(group):
        group.all_reduce(normal(9001, group.rank), codec=codec, key="w")
        before = residual_of(group, "w")
        x = normal(9001, group.rank)
        x[5000] = np.inf if group.rank == 1 else 0
        group.all_reduce(x, codec=codec, key="w")
        np.testing.assert_array_equal(residual_of(group, "w"), before)
        return x

    for result in in_threads(size, body):
        assert not np.isfinite(result[5000])
