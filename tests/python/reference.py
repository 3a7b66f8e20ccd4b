"""The stored formats, written again in NumPy from docs/formats.md alone."""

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


def header(dtype, shape, codec, seed=0, version=1):
    fields = struct.pack(
        f"<BBBHQ{len(shape)}q", version, dtype, len(shape), len(codec), seed, *shape
    )
    body = b"TWT" + fields + codec
    body += bytes(-(len(body) + 4) % 8)
    return body + struct.pack("<I", fnv1a(body) & 0xFFFFFFFF)


def split(data):
    """The seed and the payload."""
    axes, name_size, seed = struct.unpack_from("<BHQ", data, 5)
    return seed, data[-(-(16 + 8 * axes + name_size + 4) // 8) * 8 :]


def int_payload(x, bits, block=256):
    top = np.float32(2 ** (bits - 1) - 1)
    payload = b""
    for values in np.split(x, range(block, len(x), block)):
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
    """The paper's algorithm in float64, with the same signs."""
    levels = np.array(LLOYD_MAX[bits])
    out = []
    for number, values in enumerate(x.astype(np.float64).reshape(-1, 256)):
        signs = eden_signs(seed, number)
        y = HADAMARD @ (signs * values) / 16
        nearest = np.abs(np.abs(y / np.sqrt(np.mean(y * y)))[:, None] - levels).argmin(1)
        q = np.sign(y) * levels[nearest]
        out.append(signs * (HADAMARD @ q) / 16 * (y @ y) / (y @ q))
    return np.concatenate(out)
