"""Policies, and what every call does with one. ``thinwire.policy`` has the public part."""

import fnmatch
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from thinwire import _core
from thinwire._base.arguments import Tensor, as_codec, check_choice, export, is_complex, is_torch
from thinwire._core import Codec

Role: TypeAlias = Literal["unspecified", "activation", "parameter", "gradient", "optimizer"]
Policy: TypeAlias = "Codec | str | Callable[[TensorInfo], Policy]"
Key: TypeAlias = str | int | None

_ROLES = get_args(Role)
_DEEPEST = 100


@dataclass(frozen=True)
class TensorInfo:
    """What a policy knows of a tensor. It describes the whole, even when a part is encoded."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    key: str | int = 0
    """The tensor's name, or if it has none, its position."""
    position: int | None = None
    """Its place in a call's list or among a model's parameters, or the number given as its key."""
    role: Role = "unspecified"
    device: str = "cpu"
    layout: str = "strided"
    requires_grad: bool = False
    pinned: bool = False
    part_index: int = 0
    part_size: int | None = None
    """The cap on a part's values, if the tensor is encoded in parts."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @classmethod
    def of(
        cls, x: Tensor, key: Key = None, role: Role = "unspecified", position: int | None = None
    ) -> "TensorInfo":
        check_choice("role", role, _ROLES)
        if not isinstance(key, str):
            key = position = (position or 0) if key is None else key
        flags: dict[str, Any] = {}
        if is_torch(x):
            flags = {"requires_grad": x.requires_grad, "pinned": x.is_cpu and x.is_pinned()}
            flags["device"] = str(x.device)
        elif not is_complex(x) and (device := _core.device_of(x)) >= 0:
            flags["device"] = f"cuda:{device}"
        if is_complex(x):
            dtype, shape = str(x.dtype).removeprefix("torch."), list(x.shape)
        else:
            dtype, shape = _core.describe(export(x))
        return cls(tuple(shape), dtype, key, position, role, **flags)


Observer: TypeAlias = Callable[[TensorInfo, Codec], object]


def by_size(threshold: int, small: Policy, large: Policy) -> Policy:
    """``large`` for tensors of at least ``threshold`` values, and ``small`` for the others."""
    return _BySize(operator.index(threshold), checked(small), checked(large))


def by_role(*, otherwise: Policy = "none", **choices: Policy) -> Policy:
    """A choice for any of ``activation``, ``parameter``, ``gradient`` and ``optimizer``."""
    for role in choices:
        check_choice("role", role, _ROLES[1:])
    return _ByRole({role: checked(choice) for role, choice in choices.items()}, checked(otherwise))


def per_tensor(
    choices: Mapping[Any, Policy] | Sequence[Policy], *, otherwise: "Policy | None" = None
) -> Policy:
    """Looks a tensor up in a list by its position, or in a map.

    A map is tried by name, by position, and then for the first shell pattern that matches the name.
    A tensor that has no entry is a ``ValueError``, unless there is an ``otherwise``.
    """
    if isinstance(choices, str) or not isinstance(choices, Mapping | Sequence):
        raise TypeError(f"expected a list or a map of codecs, not {type(choices).__name__}")
    entries = dict(choices if isinstance(choices, Mapping) else enumerate(choices))
    if not all(isinstance(key, str | int) for key in entries):
        raise TypeError("a tensor goes by a name, a pattern or a position")
    return _PerTensor(
        {key: checked(choice) for key, choice in entries.items()},
        None if otherwise is None else checked(otherwise),
    )


def observe(policy: Policy, observer: Observer) -> Policy:
    """Behaves as ``policy``, and calls ``observer(info, codec)`` for each tensor to be encoded."""
    if not callable(observer):
        raise TypeError(f"an observer is a function, not {type(observer).__name__}")
    return _Observed(checked(policy), observer)


def choose(policy: Policy, info: TensorInfo) -> Codec:
    """The codec that a tensor would get. No observer hears of it."""
    return _resolve(policy, info)[0]


def use(policy: Policy, info: TensorInfo) -> Codec:
    """The same, for a tensor that is about to be encoded."""
    codec, observers = _resolve(policy, info)
    for observer in observers:
        observer(info, codec if "complex" in info.dtype else codec._for_dtype(info.dtype))
    return codec


def checked(policy: Policy) -> Policy:
    """With a string parsed, so that a mistake shows where it is made."""
    return policy if callable(policy) else as_codec(policy)


def codec_for(
    x: Tensor,
    policy: Policy,
    key: Key = None,
    role: Role = "unspecified",
    *,
    position: int | None = None,
    encoding: bool = True,
) -> Codec:
    """What every call does with its arguments. A plain codec takes the short way."""
    if key is not None and not isinstance(key, str | int):
        raise TypeError(f"a key is a string or a whole number, not {type(key).__name__}")
    if callable(policy):
        return (use if encoding else choose)(policy, TensorInfo.of(x, key, role, position))
    check_choice("role", role, _ROLES)
    return as_codec(policy)


def _resolve(policy: Policy, info: TensorInfo) -> tuple[Codec, list[Observer]]:
    observers: list[Observer] = []
    for _ in range(_DEEPEST):
        if not callable(policy):
            return as_codec(policy), observers
        if isinstance(policy, _Observed):
            observers.insert(0, policy.observer)
        policy = policy(info)
    raise ValueError(f"the policy has come to no codec after {_DEEPEST} others")


# Classes and not closures, so that policies can be printed, compared and pickled.


@dataclass(frozen=True)
class _BySize:
    threshold: int
    small: Policy
    large: Policy

    def __call__(self, info: TensorInfo) -> Policy:
        return self.large if info.count >= self.threshold else self.small


@dataclass(frozen=True)
class _ByRole:
    choices: dict[str, Policy]
    otherwise: Policy

    def __call__(self, info: TensorInfo) -> Policy:
        return self.choices.get(info.role, self.otherwise)


@dataclass(frozen=True)
class _PerTensor:
    choices: dict[str | int, Policy]
    otherwise: "Policy | None"

    def __call__(self, info: TensorInfo) -> Policy:
        for key in (info.key, info.position):
            if key is not None and key in self.choices:
                return self.choices[key]
        name = info.key if isinstance(info.key, str) else ""
        for pattern, choice in self.choices.items():
            if isinstance(pattern, str) and fnmatch.fnmatchcase(name, pattern):
                return choice
        if self.otherwise is None:
            raise ValueError(
                f"the policy has no codec for tensor {info.key!r}: add it, or pass otherwise="
            )
        return self.otherwise


@dataclass(frozen=True)
class _Observed:
    policy: Policy
    observer: Observer

    def __call__(self, info: TensorInfo) -> Policy:
        return self.policy
