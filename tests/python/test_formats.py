"""Each codec's bytes against an independent account of them."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import reference
import thinwire as tw
from ranks import normal, squared_error


@pytest.fixture(autouse=True, params=tw.instruction_sets())
def instruction_set(request):
    tw.set_instruction_set(request.param)
    yield
    tw.set_instruction_set(tw.instruction_sets()[0])


def payload(x, codec):
    return reference.split(tw.encode(x, codec))[1]


def around_every_16_bit_value(spacing_bits):
    """Every representable value, each tie between two of them, and their nearest neighbours."""
    ties = np.arange(0, 2**32, 2 ** (spacing_bits - 1), dtype=np.int64)
    x = (ties[:, None] + [-1, 0, 1]).astype(np.uint32).ravel().view(np.float32)
    return x[~np.isnan(x)]


def test_fp16_is_numpys_cast_with_finite_values_clamped():
    x = around_every_16_bit_value(13)
    clamped = np.where(np.isinf(x), x, np.clip(x, -65504, 65504))
    assert payload(x, "fp16") == clamped.astype(np.float16).tobytes()


def test_bf16_is_pytorchs_cast():
    x = around_every_16_bit_value(16)
    assert payload(x, "bf16") == torch.from_numpy(x).bfloat16().view(torch.int16).numpy().tobytes()


@pytest.mark.parametrize(("codec", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_every_16_bit_code_decodes(codec, dtype):
    words = np.arange(2**16, dtype=np.uint16)
    data = reference.header(0, [2**16], codec.encode()) + words.tobytes()
    expected = torch.from_numpy(words.view(np.int16)).view(dtype).float().numpy()
    np.testing.assert_array_equal(tw.decode(data), expected)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("block", [32, 256, 4096])
def test_integer_codes(bits, block):
    x = normal(10_001, bits)
    codec = f"int{bits}:block={block}"
    assert payload(x, codec) == reference.int_payload(x, bits, block)
    steps = [
        np.abs(x[i : i + block]).max() / (2 ** (bits - 1) - 1) for i in range(0, len(x), block)
    ]
    error = np.abs(tw.decode(tw.encode(x, codec)) - x)
    assert (error <= np.repeat(steps, block)[: len(x)] * 0.5001).all()


def test_int4_by_hand():
    x = np.array([7, -7, 3.5, -2.5, 0.4], np.float32)
    assert payload(x, "int4") == struct.pack("<f", 1) + bytes([0x79, 0x4E, 0x00])


@pytest.mark.parametrize("bits", [1, 2, 3, 4])
def test_eden_decodes_as_documented(bits):
    data = tw.encode(normal(1000, bits), f"eden{bits}")
    seed, blocks = reference.split(data)
    np.testing.assert_array_equal(tw.decode(data), reference.eden_decode(blocks, bits, seed)[:1000])


@pytest.mark.parametrize("bits", [1, 2, 3, 4])
def test_eden_in_fixed_point_is_as_good_as_in_floats(bits):
    x = normal(256 * 64, bits) ** 3
    data = tw.encode(x, f"eden{bits}", seed=1)
    ours, ideal = tw.decode(data), reference.eden_in_floats(x, bits, reference.split(data)[0])
    assert squared_error(ours, x) == pytest.approx(squared_error(ideal, x), rel=0.01)
    assert squared_error(ours, ideal) < 0.1 * squared_error(ideal, x)
    assert ours @ x / (x @ x) == pytest.approx(1, abs=1e-3)


def test_header_is_as_documented():
    x = np.arange(6, dtype=np.int16).reshape(2, 3)
    assert tw.encode(x, "none") == reference.header(5, [2, 3], b"none") + x.tobytes()


GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())
GOLDEN_INPUT = (np.arange(300, dtype=np.float32) * 37 % 101 - 50).reshape(3, 100) / 8


@pytest.mark.parametrize("codec", [name for name in tw.codec_names() if name != "auto"])
def test_stored_tensors_have_not_changed(codec):
    assert tw.encode(GOLDEN_INPUT, codec, seed=1).hex() == GOLDEN["tensors"][codec]


def test_stored_state_still_loads():
    encoder = tw.Encoder("eden2+ef")
    record = bytes.fromhex(GOLDEN["state"])
    encoder.load_state_dict({"version": 1, "seed": 3, "streams": {"": record}})
    assert encoder.encode(GOLDEN_INPUT).hex() == GOLDEN["after_state"]
