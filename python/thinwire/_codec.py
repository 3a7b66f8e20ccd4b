"""Tensors to bytes and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from thinwire import _core, _state
from thinwire._arguments import Output, Tensor, as_codec, as_seed, export
from thinwire._core import Codec


def encode(x: Tensor, codec: Codec | str, out: Tensor = None, seed: int | None = None) -> Any:
    """Encode ``x`` as self-describing bytes.

    Given a uint8 ``out`` of at least ``encoded_size(x, codec)`` bytes, writes there and returns a
    view of the part used. A randomised codec draws a fresh seed unless it is given one.
    """
    seed = None if seed is None else as_seed(seed)
    return _used(_core.encode(export(x), as_codec(codec), export(out), seed), out)


def encoded_size(x: Tensor, codec: Codec | str) -> int:
    """Exactly how many bytes ``encode`` makes of a tensor with the shape and dtype of ``x``."""
    return _core.encoded_size(export(x), as_codec(codec))


def decode(data: Tensor, out: Tensor = None) -> Any:
    """Decode what ``encode`` made, or raise ``DecodeError``.

    Fills and returns ``out``, which has the original shape, and the original dtype or a wider
    float. Without one, returns a NumPy array, in which bfloat16 is widened to float32, exactly.
    """
    if out is None:
        dtype, shape = _core.inspect(data)
        out = np.empty(shape, "float32" if dtype == "bfloat16" else dtype)
    output = Output(out)
    _core.decode(data, output.export())
    return output.finish()


class Encoder:
    """Encodes the successive values of one tensor.

    Its random numbers are repeatable, and with ``+ef`` it adds what each call lost to the next.
    """

    def __init__(self, codec: Codec | str, seed: int = 0) -> None:
        self.codec = as_codec(codec)
        self._encoder = _core.Encoder(self.codec, as_seed(seed))

    def encode(self, x: Tensor, out: Tensor = None) -> Any:
        """As ``thinwire.encode``."""
        return _used(self._encoder.encode(export(x), export(out)), out)

    def state_dict(self) -> dict[str, Any]:
        """The seed, the count of calls and the residual."""
        return _state.pack(*self._encoder.save())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        seed, records = _state.unpack(state)
        if records.keys() - {""}:
            raise ValueError("this is the state of a group or a model, not of an Encoder")
        self._encoder.load(seed, records)


def _used(result: bytes | int, out: Tensor) -> Any:
    if isinstance(result, bytes):
        return result
    # Slicing a tensor gives a view, but slicing a bytearray would give a copy.
    return (out if hasattr(out, "__dlpack__") else memoryview(out))[:result]
