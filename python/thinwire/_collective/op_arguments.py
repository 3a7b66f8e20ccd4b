"""Converts the arguments of a group's operations to the forms that the extension takes."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from thinwire import _core
from thinwire._base.arguments import Output, Tensor, check_choice, export, is_torch
from thinwire._codec.policies import Key, Policy, Role, codec_for
from thinwire._core import Codec

Part: TypeAlias = tuple[Tensor, Codec, str, Tensor]
"""One tensor of an operation: the input, its codec, its key, and the output or None."""


def as_op(op: str) -> _core.ReduceOp:
    check_choice("op", op, list(_core.ReduceOp.__members__))
    return _core.ReduceOp[op]


def input_part(x: Tensor, codec: Policy, key: Key, role: Role) -> Part:
    """Builds the ``Part`` for a tensor that is only read."""
    chosen, name = _codec_and_key(x, codec, key, role, None)
    return export(x), chosen, name, None


def output_part(
    x: Tensor, codec: Policy, key: Key, role: Role, out: Tensor, position: int | None = None
) -> tuple[Part, Output]:
    """Builds a ``Part`` and its ``Output``, which is ``out``, or ``x`` if ``out`` is None."""
    chosen, name = _codec_and_key(x, codec, key, role, position)
    output = Output(x if out is None else out)
    if out is None:
        return (output.export(), chosen, name, None), output
    return (export(x), chosen, name, output.export()), output


def _codec_and_key(
    x: Tensor, codec: Policy, key: Key, role: Role, position: int | None
) -> tuple[Codec, str]:
    if x is None:
        raise TypeError("expected a tensor, not None")
    return codec_for(x, codec, key, role, position=position), "" if key is None else str(key)


class Call:
    """The tensor or the list of tensors of one call, converted to the extension's parts.

    For a tensor that has no ``out``, ``allocate`` makes one. By default the tensor is overwritten.
    """

    def __init__(
        self,
        x: Sequence[Tensor] | Tensor,
        codec: Policy,
        key: Key | Sequence[Key],
        role: Role,
        out: Sequence[Tensor] | Tensor,
        allocate: Callable[[Tensor], Tensor] = lambda _: None,
    ) -> None:
        self._single = not isinstance(x, list | tuple)
        if not self._single and not isinstance(out, list | tuple | None):
            raise TypeError("for a list of tensors, out is a list too")
        xs, outs = ([x], [out]) if self._single else (x, out or [None] * len(x))
        if len(outs) != len(xs):
            raise ValueError(f"there are {len(xs)} tensors and {len(outs)} in out")
        keys: Sequence[Any] = [key] if self._single else _keys_for(key, len(xs))
        positions = [None] if self._single else range(len(xs))
        self._role = role
        self._tensors = list(zip(xs, keys, positions, strict=True))
        pairs = [
            output_part(x, codec, name, role, allocate(x) if target is None else target, position)
            for (x, name, position), target in zip(self._tensors, outs, strict=True)
        ]
        self.parts = [part for part, _ in pairs]
        self._outputs = [output for _, output in pairs]

    def codecs(self, policy: Policy) -> list[Codec]:
        """Resolves a further policy to one codec for each tensor."""
        return [
            codec_for(x, policy, key, self._role, position=position)
            for x, key, position in self._tensors
        ]

    def finish(self) -> Any:
        outputs = [output.finish() for output in self._outputs]
        return outputs[0] if self._single else outputs


def _keys_for(key: Key | Sequence[Key], count: int) -> list[Key]:
    """Returns one key for each tensor of a list. A single key becomes their common prefix."""
    if key is None or isinstance(key, str | int):
        return [None if key is None else f"{key}/{position}" for position in range(count)]
    if len(key) != count:
        raise ValueError(f"there are {count} tensors and {len(key)} keys")
    return list(key)


def shape_of(x: Tensor) -> tuple[int, ...]:
    return tuple(x.shape if is_torch(x) else _core.describe(x)[1])


def count_of(x: Tensor) -> int:
    return math.prod(shape_of(x))


def rows_of(x: Tensor) -> int:
    if not (shape := shape_of(x)):
        raise ValueError("a scalar has no first dimension to divide along")
    return shape[0]


def as_sizes(sizes: Sequence[int], count: int) -> list[int]:
    numbers = [operator.index(size) for size in sizes]
    if len(numbers) != count or min(numbers) < 0:
        raise ValueError(f"sizes must be {count} numbers from 0 up, one for each rank: {numbers}")
    return numbers


def new_like(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Allocates a PyTorch tensor if ``x`` is one, and otherwise a NumPy array."""
    return x.new_empty(shape) if is_torch(x) else np.empty(shape, _core.describe(x)[0])
