"""Encodes tensors as bytes, and decodes them."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire import _core
from thinwire._base import state_dicts
from thinwire._base.arguments import Output, Tensor, as_seed, export, is_torch, new_array
from thinwire._codec.policies import Key, Policy, Role, as_policy, codec_for


def encode(
    x: Tensor,
    codec: Policy,
    out: Tensor = None,
    seed: int | None = None,
    *,
    key: Key = None,
    role: Role = "unspecified",
) -> Any:
    """Encode a tensor as self-describing bytes.

    Args:
        x: The tensor.
        codec: The codec, or a policy that picks one.
        out: A uint8 buffer of at least ``encoded_size(x, codec)`` bytes to write to. For a CUDA
            tensor, the buffer may be on the same device.
        seed: The seed of a randomised codec. By default a fresh seed is drawn.
        key: The tensor's name or position, for policies.
        role: What the tensor holds, for policies that choose by role.

    Returns:
        The encoded ``bytes``, or a view of the part of ``out`` that was written.

    Raises:
        TypeError: ``x`` is not a dense tensor of real numbers on the CPU or CUDA.
        ValueError: The codec is invalid or has ``+ef``, which needs an ``Encoder``, or ``out`` is
            too small or overlaps ``x``.
    """
    seed = None if seed is None else as_seed(seed)
    chosen = codec_for(x, codec, key, role)
    return written_bytes(_core.encode(export(x), chosen, export(out), seed), out)


def encoded_size(x: Tensor, codec: Policy, *, key: Key = None, role: Role = "unspecified") -> int:
    """Compute the size of the result of ``encode``.

    Args:
        x: The tensor. Its values are not read.
        codec: The codec, or a policy that picks one.
        key: The tensor's name or position, for policies.
        role: What the tensor holds, for policies that choose by role.

    Returns:
        The exact number of bytes. For ``lossless``, whose size depends on the values, and for
        ``lowrank`` with a warm-up, the result is an upper bound.

    Raises:
        ValueError: The codec is invalid, or does not suit the tensor's shape.
    """
    return _core.encoded_size(export(x), codec_for(x, codec, key, role, encoding=False))


def decode(data: Tensor, out: Tensor = None) -> Any:
    """Decode a tensor.

    Args:
        data: A result of ``encode`` or ``Encoder.encode``.
        out: A tensor to fill. It has the original shape, and the original dtype or a wider
            floating-point dtype.

    Returns:
        ``out``, or else a new NumPy array, in which bfloat16 is widened exactly to float32.

    Raises:
        DecodeError: ``data`` is damaged. Nothing is written to ``out``.
        ValueError: ``out`` has the wrong shape or dtype, or overlaps ``data``.
    """
    if is_torch(data) and (out is None or (is_torch(out) and out.is_cpu)):
        data = data.cpu()
    return decode_into(new_array(*_core.inspect(data)) if out is None else out, data, _core.decode)


class Encoder:
    """Encodes the successive values of one tensor, with repeatable random numbers.

    With ``+ef`` (error feedback), each call's compression error is added to the next call's input.

    Args:
        codec: The codec, or a policy that picks one.
        seed: Determines the random numbers of every call.
        key: The tensor's name or position, for policies.
        role: What the tensor holds, for policies that choose by role.

    Attributes:
        codec: The codec or the policy.

    Raises:
        ValueError: The codec is invalid.
    """

    def __init__(
        self, codec: Policy, seed: int = 0, *, key: Key = None, role: Role = "unspecified"
    ) -> None:
        self.codec = as_policy(codec)
        self._label = key, role
        self._streams = _core.Streams(as_seed(seed), 0, 1)
        self._lock = threading.Lock()

    def encode(self, x: Tensor, out: Tensor = None, *, loss_scale: float = 1.0) -> Any:
        """Encode the tensor's next value.

        Args:
            x: The value.
            out: A buffer to write to, as in ``thinwire.encode``.
            loss_scale: The factor by which the values are scaled. Residuals are rescaled when the
                factor changes.

        Returns:
            The encoded ``bytes``, or a view of the part of ``out`` that was written.

        Raises:
            ValueError: ``out`` is too small or overlaps ``x``, ``loss_scale`` is not positive and
                finite, or the encoder's state is for a tensor of another size.
        """
        codec = codec_for(x, self.codec, *self._label)
        with self._lock:
            used = _core.encode_next(
                export(x), codec, export(out), self._streams, float(loss_scale)
            )
        return written_bytes(used, out)

    def residual(self) -> NDArray[np.float32]:
        """Return the error that feedback has not yet sent.

        Returns:
            A flat copy of the residual. An empty array means all zeros.
        """
        return np.frombuffer(self._streams.residual(""), np.float32)

    def set_residual(self, values: Tensor) -> None:
        """Replace the residual, which the next call with error feedback adds to its input.

        Args:
            values: One value for each of the tensor's, in any shape, and under the loss scale of
                the last call. They are copied. An empty array means all zeros.

        Raises:
            ValueError: A value is not finite or not floating-point, or the encoder's residual has
                another length.
        """
        with self._lock:
            self._streams.set_residual("", export(values))

    def state_dict(self) -> dict[str, Any]:
        """Save the encoder's state.

        Returns:
            The seed, the count of calls, the residual and the last factor of ``lowrank``.
        """
        return state_dicts.pack("Encoder", *self._streams.mark().save())

    def reset(self) -> None:
        """Forget all calls, after which the encoder accepts a tensor of any shape again."""
        with self._lock:
            self._streams = _core.Streams(self._streams.seed, 0, 1)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the encoder's state. After an error, the state is unchanged.

        Args:
            state: A result of ``state_dict``.

        Raises:
            TypeError: ``state`` is not a mapping.
            DecodeError: ``state`` is damaged, or does not come from an ``Encoder``.
        """
        seed, records = state_dicts.unpack(state, "Encoder")
        with self._lock:
            self._streams.load(seed, records, True)


def written_bytes(result: bytes | int, out: Tensor) -> Any:
    """Returns the extension's ``result`` if it is bytes, or else that many bytes of ``out``."""
    if isinstance(result, bytes):
        return result
    # Slicing a tensor gives a view, but slicing a bytearray would give a copy.
    return (out if hasattr(out, "__dlpack__") else memoryview(out))[:result]


def decode_into(out: Tensor, data: Tensor, decoder: Callable[[Tensor, Tensor], None]) -> Tensor:
    output = Output(out)
    decoder(export(data), output.export())
    return output.finish()
