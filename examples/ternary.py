"""A codec in Python. Try `thinwire codecs --import examples/ternary.py --codec ternary`."""

import numpy as np
from numpy.typing import NDArray

import thinwire as tw


class Ternary(tw.CustomCodec):
    """Sends each value as -1, 0 or 1 in two bits, with one scale for the block."""

    def encoded_size(self, count: int) -> int:
        return 4 + (2 * count + 7) // 8

    def encode(self, values: NDArray[np.float32], seed: int) -> bytes:
        kept = np.abs(values) > 0.7 * np.abs(values).mean()
        scale = np.float32(np.abs(values[kept]).mean())
        return scale.tobytes() + np.packbits([kept, values < 0]).tobytes()

    def decode(self, data: bytes, count: int, seed: int) -> NDArray[np.float32]:
        scale = np.frombuffer(data[:4], np.float32)
        bits = np.unpackbits(np.frombuffer(data[4:], np.uint8), count=2 * count)
        kept, negative = bits.reshape(2, count)
        return np.where(negative, -scale, scale) * kept.astype(np.float32)


tw.register_codec("ternary", Ternary())
