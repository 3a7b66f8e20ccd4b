"""An independent NumPy implementation of the stored formats, written from docs/formats.md."""

import struct

import numpy as np

LLOYD_MAX = {
    1: [0.7979],
    2: [0.4528, 1.510],
    3: [0.2451, 0.756, 1.344, 2.152],
    4: [0.1284, 0.3881, 0.6568, 0.9424, 1.2562, 1.6180, 2.0690, 2.7326],
}
HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(256)] for i in range(256)])
_WORD = 2**64 - 1


def fnv1a(data):
    state = 0xCBF29CE484222325
    for byte in data:
        state = (state ^ byte) * 0x100000001B3 & _WORD
    return state


def splitmix(seed, counter):
    word = seed + (counter + 1) * 0x9E3779B97F4A7C15 & _WORD
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _WORD
    return word ^ word >> 31


def checksum(payload):
    words = np.frombuffer(payload + bytes(-len(payload) % 4), "<u4").astype(np.uint64)
    weights = (2 * np.arange(len(words), dtype=np.uint64) + 1) * 0x9E3779B1 % 2**32
    return int((words * weights).sum())


def envelope(dtype, shape, codec, payload=b"", version=1):
    """Returns an encoded tensor: a header with valid checksums, followed by ``payload``."""
    numbers = (version, dtype, len(shape), len(codec), 0, len(payload), checksum(payload), *shape)
    body = b"TWT" + struct.pack(f"<BBBHQQQ{len(shape)}q", *numbers) + codec
    body += bytes(-(len(body) + 4) % 8)
    return body + struct.pack("<I", fnv1a(body) & 0xFFFFFFFF) + payload


def split(data):
    """Returns the seed and the payload of an encoded tensor."""
    seed, size = struct.unpack_from("<QQ", data, 8)
    return seed, data[len(data) - size :]


def blocks_of(x, length):
    return np.split(x, range(length, len(x), length))


def int_payload(x, bits, block=256):
    top = np.float32(2 ** (bits - 1) - 1)
    payload = b""
    for values in blocks_of(x, block):
        peak = np.abs(values).max()
        codes = np.rint(values * (top / peak)).astype(np.int8).view(np.uint8)
        if bits == 4:
            codes = np.append(codes, np.zeros(len(codes) % 2, np.uint8))
            codes = codes[0::2] << 4 | codes[1::2] & 15
        payload += (peak / top).tobytes() + codes.tobytes()
    return payload


def eden_signs(seed, block):
    words = np.array([splitmix(seed, 4 * block + i) for i in range(4)], "<u8").view("<u2")
    return np.array([-1 if words[i % 16] >> (i // 16) & 1 else 1 for i in range(256)])


def eden_decode(payload, bits, seed):
    levels = np.rint(np.array(LLOYD_MAX[bits]) / LLOYD_MAX[bits][-1] * 127)
    blocks = np.frombuffer(payload, [("scale", "<f4"), ("words", "<u2", (bits, 16))])
    out = []
    for number, (scale, words) in enumerate(blocks):
        columns = [int.from_bytes(words[:, column].tobytes(), "little") for column in range(16)]
        codes = np.array([columns[i % 16] >> (i // 16 * bits) & (2**bits - 1) for i in range(256)])
        rotated = levels[codes // 2] * (1 - 2 * (codes % 2))
        out.append((eden_signs(seed, number) * (HADAMARD @ rotated)).astype(np.float32) * scale)
    return np.concatenate(out)


def eden_in_floats(x, bits, seed):
    """Runs the EDEN paper's algorithm in float64, with the same random signs as the codec."""
    levels = np.array(LLOYD_MAX[bits])
    out = []
    for number, values in enumerate(x.astype(np.float64).reshape(-1, 256)):
        signs = eden_signs(seed, number)
        y = HADAMARD @ (signs * values) / 16
        nearest = np.abs(np.abs(y / np.sqrt(np.mean(y * y)))[:, None] - levels).argmin(1)
        q = np.sign(y) * levels[nearest]
        out.append(signs * (HADAMARD @ q) / 16 * (y @ y) / (y @ q))
    return np.concatenate(out)


def quantile_indices(x):
    levels = np.linspace(0, 1, 257)
    runs = blocks_of(x.astype(np.float64), -(-len(x) // max(len(x) // 100_000, 1)))
    pool = np.float32([np.quantile(run, levels) for run in runs])
    return np.searchsorted(np.float32(np.quantile(np.float64(pool), levels))[1:-1], x)


def dynamic_codebook():
    sizes = [
        10.0 ** (e - 6) * (0.1 + 0.9 * (j + 0.5) / 2**e) for e in range(7) for j in range(2**e)
    ]
    return np.sort([0, 1, *sizes, *np.negative(sizes)])


class BitReader:
    """Reads fields, lowest bit first."""

    def __init__(self, data):
        self.rest = int.from_bytes(data, "little")
        self.taken = 0

    def take(self, count):
        field, self.rest = self.rest % 2**count, self.rest >> count
        self.taken += count
        return field

    def take_float(self, count=32):
        return np.uint32(self.take(count) << 32 - count).view(np.float32)


def topk_decode(payload, length, fraction, block, bits):
    reader, out = BitReader(payload), np.zeros(length, np.float32)
    for values in blocks_of(out, block):
        k = max(round(fraction * len(values)), 1)
        low = (len(values) // k).bit_length() - 1
        highs = np.flatnonzero([reader.take(1) for _ in range(k + (len(values) - 1 >> low))])
        places = [high - j << low | reader.take(low) for j, high in enumerate(highs)]
        if bits > 8:
            values[places] = [reader.take_float(bits) for _ in places]
        else:
            base, step = reader.take_float(), reader.take_float()
            for place in places:
                sign = 1 - 2 * reader.take(1)
                values[place] = sign * (base + step * np.float32(reader.take(bits - 1)))
        reader.take(-reader.taken % 32)
    assert reader.taken == 8 * len(payload)
    return out


def lossless_decode(payload, length, item_size, exponent_bits):
    """Decodes a ``lossless`` payload, and returns the tensor's raw bytes."""
    blocks = -(-length // 4096)
    ends = np.frombuffer(payload, "<u8", blocks).tolist()
    out = b""
    for number, (start, end) in enumerate(zip([8 * blocks, *ends], ends, strict=False)):
        count, width = min(4096, length - 4096 * number), payload[start]
        if width == 0:
            out += payload[start + 1 : end]
            continue
        plane, middle = -(-count // 32) * 4, 8 - exponent_bits
        sizes = [2**width - 1, width * plane, middle * plane, count, count * (item_size - 2)]
        listed, codes, middles, lows, tails, escapes = np.split(
            np.frombuffer(payload[start + 1 : end], np.uint8), np.cumsum(sizes)
        )
        codes, middles = (
            2 ** np.arange(len(planes) // plane)
            @ np.unpackbits(planes.reshape(-1, plane), 1, count, "little")
            for planes in (codes, middles)
        )
        exponents = np.append(listed, 0)[codes].astype(int)
        exponents[codes == len(listed)] = escapes
        words = lows.astype(int) >> 7 << 15 | (exponents << middle | middles) << 7 | lows & 127
        if item_size == 4:
            words = words << 16 | tails.view("<u2")
        out += words.astype(f"<u{item_size}").tobytes()
    return out
