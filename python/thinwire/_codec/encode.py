"""Tensors to bytes and back."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire import _core
from thinwire._base import state_dicts
from thinwire._base.arguments import Output, Tensor, as_seed, export, is_torch, new_array
from thinwire._codec.policies import Key, Policy, Role, checked, codec_for


def encode(
    x: Tensor,
    codec: Policy,
    out: Tensor = None,
    seed: int | None = None,
    *,
    key: Key = None,
    role: Role = "unspecified",
) -> Any:
    """Encode ``x`` as self-describing bytes.

    Given a uint8 ``out`` of at least ``encoded_size(x, codec)`` bytes, writes there and returns a
    view of the part used. For a CUDA tensor, ``out`` may be on its device.

    A randomised codec draws a fresh seed unless it is given one. ``key`` and
    ``role`` are for a policy to go by.
    """
    seed = None if seed is None else as_seed(seed)
    chosen = codec_for(x, codec, key, role)
    return part_used(_core.encode(export(x), chosen, export(out), seed), out)


def encoded_size(x: Tensor, codec: Policy, *, key: Key = None, role: Role = "unspecified") -> int:
    """Exactly how many bytes ``encode`` makes of a tensor with the shape and dtype of ``x``.

    For ``lossless``, whose size depends on the values, and for ``lowrank`` with a warm-up, it
    is the most that there can be.
    """
    return _core.encoded_size(export(x), codec_for(x, codec, key, role, encoding=False))


def decode(data: Tensor, out: Tensor = None) -> Any:
    """Decode what ``encode`` made, or raise ``DecodeError`` and write nothing.

    Fills and returns ``out``, which has the original shape, and the original dtype or a wider
    float. Without one, returns a NumPy array, in which bfloat16 is widened to float32, exactly.
    """
    if is_torch(data) and (out is None or (is_torch(out) and out.is_cpu)):
        data = data.cpu()
    return decode_into(new_array(*_core.inspect(data)) if out is None else out, data, _core.decode)


class Encoder:
    """Encodes the successive values of one tensor.

    Its random numbers are repeatable, and with ``+ef`` it adds what each call lost to the next.
    """

    def __init__(
        self, codec: Policy, seed: int = 0, *, key: Key = None, role: Role = "unspecified"
    ) -> None:
        self.codec = checked(codec)
        self._label = key, role
        self._streams = _core.Streams(as_seed(seed), 0, 1)
        self._lock = threading.Lock()

    def encode(self, x: Tensor, out: Tensor = None, *, loss_scale: float = 1.0) -> Any:
        """As ``thinwire.encode``. The residual follows ``loss_scale``, the factor in the values."""
        codec = codec_for(x, self.codec, *self._label)
        with self._lock:
            used = _core.encode_next(
                export(x), codec, export(out), self._streams, float(loss_scale)
            )
        return part_used(used, out)

    def residual(self) -> NDArray[np.float32]:
        """A flat copy of what feedback has yet to send. Empty stands for zeros."""
        return np.frombuffer(self._streams.residual(""), np.float32)

    def state_dict(self) -> dict[str, Any]:
        """The seed, the count of calls, the residual and the last factor of ``lowrank``."""
        return state_dicts.pack("Encoder", *self._streams.mark().save())

    def reset(self) -> None:
        """Forget all calls, and so take a tensor of any shape again."""
        with self._lock:
            self._streams = _core.Streams(self._streams.seed, 0, 1)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        seed, records = state_dicts.unpack(state, "Encoder")
        with self._lock:
            self._streams.load(seed, records, True)


def part_used(result: bytes | int, out: Tensor) -> Any:
    if isinstance(result, bytes):
        return result
    # Slicing a tensor gives a view, but slicing a bytearray would give a copy.
    return (out if hasattr(out, "__dlpack__") else memoryview(out))[:result]


def decode_into(out: Tensor, data: Tensor, decoder: Callable[[Tensor, Tensor], None]) -> Tensor:
    output = Output(out)
    decoder(export(data), output.export())
    return output.finish()
