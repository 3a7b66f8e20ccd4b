"""Codecs that are written in Python."""

import abc
import operator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thinwire import _core
from thinwire._base.arguments import parse_codec


class CustomCodec(abc.ABC):
    """The base class of a codec that is written in Python. Pass an instance to ``register_codec``.

    Thinwire cuts each tensor into flat blocks, of 65,536 values unless the codec string has a
    ``block`` option, and calls the codec for one block at a time. A block can be shorter. Blocks
    that are all zeros, or that hold a NaN or an infinity, never reach the codec.

    The methods run on Thinwire's threads, several at a time and in any order. So they must keep no
    state, and must not call a group, a store or a swarm. An exception is raised again by the call
    that used the codec.
    """

    @abc.abstractmethod
    def encoded_size(self, count: int) -> int:
        """Compute the size of an encoded block, which must not depend on the values.

        Args:
            count: The number of values in the block, from 1 to 65,536.

        Returns:
            The exact number of bytes that ``encode`` returns for so many values.
        """

    @abc.abstractmethod
    def encode(self, values: NDArray[np.float32], seed: int) -> bytes | ArrayLike:
        """Encode one block.

        Args:
            values: A copy of the block's values.
            seed: A 64-bit seed for any random numbers. It differs for each block, call and rank.

        Returns:
            The encoded block as bytes, or as an array whose memory holds those bytes.
        """

    @abc.abstractmethod
    def decode(self, data: bytes, count: int, seed: int) -> ArrayLike:
        """Decode one block. Every rank must get the same result from the same arguments.

        Args:
            data: The bytes that ``encode`` returned.
            count: The number of values in the block.
            seed: The seed that ``encode`` was given.

        Returns:
            An array of ``count`` values.
        """


def register_codec(name: str, codec: CustomCodec) -> None:
    """Make ``name`` usable wherever a codec string is, also as ``NAME:block=N`` and ``NAME+ef``.

    Only the name is sent, so every rank, server and peer must register the codec before it meets
    the name. Registering a name again replaces its codec for the strings that are parsed later.

    Args:
        name: Up to 32 lowercase letters, digits and underscores, of which the first is a letter.
        codec: The codec.

    Raises:
        TypeError: ``codec`` is not an instance of ``CustomCodec``, or its ``encoded_size`` does not
            return an integer.
        ValueError: The name is malformed or is that of a built-in codec, or an encoded size is
            negative or above 4096 bytes plus 8 for each value.
    """
    if not isinstance(name, str):
        raise TypeError(f"a codec's name is a string, not {type(name).__name__}")
    if not isinstance(codec, CustomCodec):
        raise TypeError(f"expected an instance of a subclass of CustomCodec, not {codec!r}")
    _core.register_codec(name, _Adapter(codec))
    parse_codec.cache_clear()


class _Adapter:
    """Converts between a codec's arrays and the extension's bytes, and checks the results."""

    def __init__(self, codec: CustomCodec) -> None:
        self._codec, self._name = codec, type(codec).__name__

    def encoded_size(self, count: int) -> int:
        if not 0 <= (size := operator.index(self._codec.encoded_size(count))) < 2**63:
            raise ValueError(f"{self._name}.encoded_size({count}) is {size}, which is no size")
        return size

    def encode(self, values: bytearray, count: int, seed: int) -> bytes:
        result = self._codec.encode(np.frombuffer(values, np.float32), seed)
        data = result if isinstance(result, bytes) else self._array(result, "encode").tobytes()
        if len(data) != (size := self.encoded_size(count)):
            raise ValueError(
                f"{self._name}.encode returned {len(data)} bytes for {count} values, but "
                f"encoded_size({count}) is {size}"
            )
        return data

    def decode(self, data: bytearray, count: int, seed: int) -> bytes:
        values = self._array(self._codec.decode(bytes(data), count, seed), "decode")
        if values.size != count:
            raise ValueError(f"{self._name}.decode returned {values.size} values, not {count}")
        return values.astype(np.float32, copy=False).tobytes()

    def _array(self, result: ArrayLike, method: str) -> NDArray[np.generic]:
        if (array := np.asarray(result)).dtype.kind in "OSUc":
            raise TypeError(
                f"{self._name}.{method} returned {type(result).__name__}, not an array of real "
                "numbers"
            )
        return array
