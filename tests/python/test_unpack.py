"""``unpack``, whose arrays must rebuild what ``decode`` gives."""

import numpy as np
import pytest

import reference
import thinwire as tw
from ranks import normal

COUNTS = [0, 1, 255, 4096, 9001]


def unpacked(count, codec):
    data = tw.encode(normal(count, count) + 0.3, codec, seed=1)
    return tw.unpack(data), tw.decode(data), data


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize(
    ("codec", "block"),
    [
        ("int8", 256),
        ("int4:block=8", 8),
        ("int8:mode=asymmetric,grid=full", 256),
        ("int4:mode=asymmetric", 256),
        ("meanstd16:block=64", 64),
        ("sign", 1024),
        ("threshold1", 4096),
        ("threshold2", 4096),
    ],
)
def test_codes_and_scales_give_the_values(codec, block, count):
    fields, decoded, _ = unpacked(count, codec)
    blocks = np.arange(count) // block
    assert len(fields["scales"]) == -(-count // block)
    offsets = fields.get("offsets", np.zeros(count, np.float32))
    rebuilt = fields["codes"] * fields["scales"][blocks] + offsets[blocks]
    np.testing.assert_array_equal(rebuilt, decoded, strict=True)


@pytest.mark.parametrize("count", COUNTS)
def test_codebooks_give_the_values(count):
    blocks = np.arange(count) // 4096
    for codec in ("uniform8:block=4096", "quantile8:block=4096"):
        fields, decoded, _ = unpacked(count, codec)
        np.testing.assert_array_equal(fields["codebooks"][blocks, fields["codes"]], decoded)
    fields, decoded, _ = unpacked(count, "blockwise8")
    entries = reference.dynamic_codebook()[fields["codes"]]
    np.testing.assert_allclose(entries * fields["scales"][blocks], decoded, rtol=1e-6)


@pytest.mark.parametrize("bits", [1, 2, 3, 4])
def test_the_codes_of_eden_rotate_to_the_values(bits):
    fields, decoded, data = unpacked(700, f"eden{bits}")
    levels = np.rint(np.array(reference.LLOYD_MAX[bits]) / reference.LLOYD_MAX[bits][-1] * 127)
    codes = fields["codes"].reshape(3, 256).astype(int)
    signs = [reference.eden_signs(reference.split(data)[0], block) for block in range(3)]
    rotated = (levels[codes // 2] * (1 - 2 * (codes % 2))) @ reference.HADAMARD
    rebuilt = fields["scales"][:, None] * signs * rotated
    np.testing.assert_allclose(rebuilt.ravel()[:700], decoded, rtol=1e-5)


def test_topk_gives_the_largest_values_and_their_positions():
    x = normal((40, 100), 0)
    fields = tw.unpack(tw.encode(x, "topk"))
    np.testing.assert_array_equal(fields["indices"], np.sort(np.argsort(np.abs(x), None)[-40:]))
    np.testing.assert_array_equal(fields["values"], x.flat[fields["indices"]])


@pytest.mark.parametrize("factors", ["fp32", "bf16", "int8", "int4"])
def test_the_factors_multiply_to_the_matrix(factors):
    fields, decoded, _ = unpacked((130, 77), f"lowrank:rank=5,factors={factors}")
    assert (fields["p"].shape, fields["q"].shape) == ((130, 5), (77, 5))
    np.testing.assert_allclose(fields["p"] @ fields["q"].T, decoded, atol=1e-5)


@pytest.mark.parametrize("codec", [name for name in tw.codec_names() if name != "lowrank"])
def test_any_tensor_is_unpacked_and_damage_is_noticed(codec):
    for x in (normal((), 0), normal((3, 0), 0), normal((5, 7), 0, np.float16)):
        assert tw.unpack(tw.encode(x, codec))
    assert tw.unpack(tw.encode(np.arange(3), codec))["values"].tolist() == [0, 1, 2]
    data = tw.encode(normal(100, 0), codec)
    for damaged in (data[:-1], data[:-1] + bytes([data[-1] ^ 1])):
        with pytest.raises(tw.DecodeError):
            tw.unpack(damaged)
