"""hivemind's tensor message, against stored bytes and against hivemind itself if installed."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import thinwire as tw
from thinwire.hivemind import dumps, join_chunks, join_stream, loads, split_chunks

COMPRESSION_TYPES = {
    "none": 0,
    "meanstd16": 1,
    "fp16": 2,
    "quantile8": 3,
    "uniform8": 4,
    "blockwise8": 5,
}
F32 = "22 07" + b"float32".hex()
# Written by hivemind 1.1.12: for each codec and dtype, a message and the values it decodes to.
STORED = json.loads(Path(__file__).with_name("golden_hivemind.json").read_text())


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def mse(got, exact):
    return (torch.as_tensor(got).double() - exact.double()).square().mean().item()


def buffer_of(message):
    """Reads a message's buffer without our parser. A non-empty buffer is the first field."""
    if message[0] != 0x0A:
        return b""
    end = next(i for i in range(1, 11) if message[i] < 0x80) + 1
    size = sum((byte & 0x7F) << 7 * i for i, byte in enumerate(message[1:end]))
    return message[end : end + size]


def message(buffer, length, number, dtype=b"float32"):
    size = bytes([len(buffer) & 0x7F | 0x80, len(buffer) >> 7])
    fields = bytes([0x12, 1, length, 0x22, len(dtype), *dtype, 0x28, number])
    return b"\x0a" + size + buffer + fields


@pytest.mark.parametrize(
    ("x", "codec", "text"),
    [
        (torch.tensor([1.0, 2]), "none", f"0a 08 0000803f 00000040 12 01 02 {F32}"),
        (torch.tensor(1.0), "fp16", f"0a 02 003c {F32} 28 02"),
        (
            torch.tensor([1.0, -2], requires_grad=True),
            "fp16",
            f"0a04 003c00c0 120102 1801 {F32} 2802",
        ),
        (
            torch.tensor([[1.0, 3]]),
            "meanstd16",
            f"0a0c 00bc003c 00000040 0000803f 12020102 {F32} 2801",
        ),
        (torch.ones(1).bfloat16(), "none", "0a 04 0000803f 12 01 01 22 08" + b"bfloat16".hex()),
        (torch.ones(0, 300), "none", f"12 03 00 ac02 {F32}"),
    ],
)
def test_known_messages(x, codec, text):
    assert dumps(x, codec) == bytes.fromhex(text)
    back = loads(bytes.fromhex(text), as_torch=True)
    assert (back.dtype, back.requires_grad) == (x.dtype, x.requires_grad)
    assert back.equal(x)


@pytest.mark.parametrize("name", STORED)
def test_stored_hivemind_messages_decode_to_hiveminds_values(name):
    data, values = map(bytes.fromhex, STORED[name])
    assert loads(data, as_torch=True).view(torch.uint8).numpy().tobytes() == values


@pytest.mark.parametrize(
    ("codec", "size", "max_error"),
    [
        ("none", 4_194_304, 1e-30),
        ("meanstd16", 2_228_224, 5e-8),
        ("fp16", 2_097_152, 5e-8),
        ("quantile8", 1_049_608, 8e-4),
        ("uniform8", 1_049_608, 2.6e-4),
        ("blockwise8", 1_050_640, 1.7e-4),
    ],
)
def test_size_and_error(codec, size, max_error):
    x = normal(128, 128, 64)
    data = dumps(x, codec)
    assert len(buffer_of(data)) == size
    assert len(data) == tw.hivemind.encoded_size(x, codec)
    assert mse(loads(data), x) < max_error
    own = tw.encode(x, codec)
    assert len(own) < size + 100
    np.testing.assert_array_equal(tw.decode(own), loads(data))


@pytest.mark.parametrize(
    ("codec", "indices"),
    [("uniform8", [94, 104, 115, 126, 201]), ("quantile8", [0, 63, 127, 191, 255])],
)
def test_codebook_codecs_match_a_worked_example(codec, indices):
    data = dumps(torch.tensor([0.0, 1, 2, 3, 10]), codec)
    assert list(buffer_of(data)[-5:]) == indices
    assert loads(data).tolist() == [0, 1, 2, 3, 10]


def test_the_blockwise_codebook_and_a_block_of_zeros():
    buffer = buffer_of(dumps(torch.zeros(3), "blockwise8"))
    assert struct.unpack_from("<qqf", buffer) == (1, 256, 0)
    codebook = np.frombuffer(buffer, np.float32, 256, 20)
    np.testing.assert_allclose(codebook[[0, 127, 128, 255]], [-0.99297, 0, 5.5e-7, 1], rtol=1e-5)
    assert list(buffer[-3:]) == [127] * 3


@pytest.mark.parametrize("codec", COMPRESSION_TYPES)
@pytest.mark.parametrize("shape", [(), (1,), (5, 5), (0,), (0, 0), (3, 0), (0, 3)])
@pytest.mark.parametrize("value", [0.0, -2.5])
def test_constant_scalar_and_empty_tensors_are_exact(codec, shape, value):
    x = torch.full(shape, value)
    # The blockwise codebook has no -1.
    tolerance = 0.008 if codec == "blockwise8" else 0
    torch.testing.assert_close(loads(dumps(x, codec), as_torch=True), x, rtol=tolerance, atol=0)


@pytest.mark.parametrize("codec", COMPRESSION_TYPES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_dtype_and_requires_grad_survive(codec, dtype):
    x = normal(300, 20).to(dtype).T.requires_grad_()
    if dtype == torch.bfloat16 and "16" in codec:
        with pytest.raises(ValueError, match="takes no bfloat16"):
            dumps(x, codec)
        return
    before = x.detach().clone()
    data = dumps(x, codec)
    back = loads(data, as_torch=True)
    assert (back.dtype, back.requires_grad) == (dtype, True)
    assert mse(back.detach(), before) < 2e-3
    assert x.equal(before)
    assert torch.from_numpy(loads(data)).double().equal(back.double())


@pytest.mark.parametrize("shape", [(4096, 16), (0, 0)])
def test_both_layouts_of_bfloat16(shape):
    x = normal(*shape).bfloat16()
    for raw, size in [(False, 4), (True, 2)]:
        data = dumps(x, "none", raw_bfloat16=raw)
        assert len(buffer_of(data)) == size * x.numel()
        assert loads(data, as_torch=True).equal(x)
    back = loads(dumps(x, "blockwise8"), as_torch=True)
    torch.testing.assert_close(back, x, rtol=0.1, atol=0.01)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int32, np.complex64, np.complex128])
def test_none_takes_any_dtype(dtype):
    x = (
        (np.arange(6) * (1 + 2j if np.dtype(dtype).kind == "c" else 1))
        .astype(dtype)
        .reshape(2, 3)
        .T
    )
    for tensor in (x, torch.from_numpy(x)):
        np.testing.assert_array_equal(loads(dumps(tensor)), x, strict=True)
        assert loads(dumps(tensor), as_torch=True).equal(torch.from_numpy(x))
    with pytest.raises(ValueError, match="takes no"):
        dumps(x, "uniform8")


@pytest.mark.parametrize(
    ("codec", "affected"),
    [
        ("fp16", 1),
        ("meanstd16", 1000),
        ("blockwise8", 4096),
        ("uniform8", 9000),
        ("quantile8", 9000),
    ],
)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_how_far_a_non_finite_value_spreads(codec, affected, bad):
    x = normal(9, 1000)
    x[0, 0] = bad
    assert np.isfinite(loads(dumps(x, codec))).ravel().tolist() == [
        i >= affected for i in range(9000)
    ]


def test_uniform_keeps_the_mean_and_averages_an_outlier_away():
    x = normal(100_000)
    x[0] = 50
    back = loads(dumps(x + 7, "uniform8"))
    assert back.mean(dtype=np.float64) == pytest.approx(x.double().mean().item() + 7, abs=1e-6)
    assert 3 < back[0] - 7 < 4


@pytest.mark.parametrize("codec", ["int8", "lossless", "fp16+ef", "uniform8:block=4096"])
def test_other_codecs_are_refused(codec):
    with pytest.raises(ValueError, match=r"it has none, meanstd16"):
        dumps(normal(4), codec)


def test_a_reader_takes_what_protobuf_allows():
    unknown = "38 05 41 0000000000000000 4a 01 00 55 00000000"
    data = bytes.fromhex(f"{F32} 10 01 10 02 {unknown} 0a 08 0000803f 00000040")
    assert loads(data).tolist() == [[1, 2]]


def test_the_codebook_that_was_sent_is_the_one_used():
    buffer = struct.pack("<qqf2f", 1, 2, 10, -1, 0.5) + bytes([1, 0, 1])
    assert loads(message(buffer, 3, 5)).tolist() == [5, -10, 5]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (message(bytes(4), 1, 6), "number 6"),
        (message(bytes(4), 1, 0, b"float33"), "float33"),
        (message(bytes(2), 1, 2, b"int64"), "no int64"),
        (message(bytes(5), 1, 0), "4 bytes, not 5"),
        (message(bytes(3), 1, 0, b"bfloat16"), "not 3"),
        (message(struct.pack("<qf", 1, 2) + b"\1", 1, 4), "beyond its codebook"),
        (message(struct.pack("<q", -1), 0, 4), "more than 256"),
        (message(struct.pack("<qq", 2**61, 0), 1, 5), "1 blocks"),
        (bytes.fromhex("10ffffffff0f" * 3 + F32), "too large"),
        (bytes.fromhex("1000" * 33 + F32), "dimensions"),
        (bytes.fromhex("0a ffffffffffffffff7f"), "cut short"),
        (b"", "no dtype"),
        (b"\x0b", "not a protobuf"),
    ],
)
def test_bad_messages_are_refused_with_a_reason(data, reason):
    with pytest.raises(tw.DecodeError, match=reason):
        loads(data)


@pytest.mark.parametrize("codec", COMPRESSION_TYPES)
def test_any_truncated_message_is_refused(codec):
    data = dumps(normal(3, 7), codec)
    for length in range(len(data)):
        with pytest.raises(tw.DecodeError):
            loads(data[:length])


def test_known_chunks():
    chunks = [f"0a 05 0000803f00 12 01 02 {F32} 30 02", "0a 03 000040"]
    assert split_chunks(dumps(torch.tensor([1.0, 2])), chunk_bytes=5) == list(
        map(bytes.fromhex, chunks)
    )


@pytest.mark.parametrize(
    ("make", "codec", "chunk_bytes", "count"),
    [
        (lambda: normal(512, 12288), "none", 1024, 24_576),
        (lambda: normal(512, 12288), "none", 65_536, 384),
        (lambda: normal(512, 12288), "none", 65_537, 384),
        (lambda: normal(512, 12288), "none", 10**9, 1),
        (lambda: normal(512, 12288), "fp16", 30_720, 410),
        (lambda: torch.randint(100, (512, 1, 1)), "none", 30_720, 1),
        (lambda: torch.tensor(1.0), "none", 30_720, 1),
        (lambda: torch.tensor(1.0), "fp16", 30_720, 1),
        (lambda: torch.ones(0), "none", 1, 1),
    ],
)
def test_chunks_round_trip_in_hiveminds_format_and_ours(make, codec, chunk_bytes, count):
    x = make()
    for form, write, read in [(tw.hivemind, dumps, loads), (tw, tw.encode, tw.decode)]:
        chunks = form.split_chunks(data := write(x, codec), chunk_bytes=chunk_bytes)
        assert len(chunks) == count
        assert form.join_chunks(iter(chunks)) == data
        np.testing.assert_allclose(read(data), x, rtol=0, atol=1e-2 if codec == "fp16" else 0)


@pytest.mark.parametrize(("form", "write"), [(tw.hivemind, dumps), (tw, tw.encode)])
def test_streams_round_trip_and_bad_chunks_are_refused_in_both_formats(form, write):
    tensors = [write(x, "fp16") for x in (normal(100), normal(0), normal(7))]
    stream = [chunk for data in tensors for chunk in form.split_chunks(data, chunk_bytes=10)]
    assert list(form.join_stream(stream)) == tensors

    one = stream[:20]
    for bad in ([], one[1:], one[:-1], one[:5] + one[6:], [*one, one[-1]], stream):
        with pytest.raises(tw.DecodeError):
            form.join_chunks(bad)
    with pytest.raises(tw.DecodeError):
        list(form.join_stream(stream[:5] + stream[6:]))
    for size in (0, -1):
        with pytest.raises(ValueError, match="at least 1"):
            form.split_chunks(tensors[0], chunk_bytes=size)


@pytest.fixture(scope="module")
def hivemind():
    return pytest.importorskip("hivemind", reason="needs hivemind, which `./run peers` installs")


@pytest.mark.parametrize("codec", COMPRESSION_TYPES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_hivemind_and_thinwire_read_each_others_messages(hivemind, codec, dtype):
    x = (normal(7, 31, 1001) + 1).to(dtype).requires_grad_()
    if dtype == torch.bfloat16 and "16" in codec:
        with pytest.raises(ValueError, match="does not support"):
            hivemind.compression.serialize_torch_tensor(x, COMPRESSION_TYPES[codec])
        return
    theirs = hivemind.compression.serialize_torch_tensor(
        x, COMPRESSION_TYPES[codec]
    ).SerializeToString()
    errors = []
    for data in (theirs, dumps(x, codec)):
        parsed = hivemind.proto.runtime_pb2.Tensor.FromString(data)
        there, here = (
            hivemind.compression.deserialize_torch_tensor(parsed),
            loads(data, as_torch=True),
        )
        assert parsed.SerializeToString() == data
        assert len(data) == len(theirs)
        assert (
            (here.dtype, here.requires_grad) == (there.dtype, there.requires_grad) == (dtype, True)
        )
        assert here.equal(there)
        errors.append(mse(there.detach(), x.detach()))
    assert errors[1] <= 1.02 * errors[0]


def test_chunks_equal_hiveminds_chunks(hivemind):
    from hivemind.utils.streaming import combine_from_streaming, split_for_streaming

    parse, data = hivemind.proto.runtime_pb2.Tensor.FromString, dumps(normal(99, 9), "uniform8")
    theirs = [chunk.SerializeToString() for chunk in split_for_streaming(parse(data), 333)]
    assert split_chunks(data, chunk_bytes=333) == theirs
    assert list(join_stream(theirs * 2)) == [data, data]
    combined = combine_from_streaming(map(parse, theirs)).SerializeToString()
    np.testing.assert_array_equal(loads(combined), loads(join_chunks(theirs)))
