"""Policies, and how each call resolves one to a codec. ``thinwire.policy`` is the public part."""

import difflib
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
"""What a tensor is used for. A policy may choose its codec by this."""
Policy: TypeAlias = "Codec | str | Callable[[TensorInfo], Policy]"
"""A codec, a codec string, or a function that returns either for each tensor."""
Key: TypeAlias = str | int | None
"""The name under which a tensor's codec state is kept between calls."""

_ROLES = get_args(Role)
_MAX_DEPTH = 100


@dataclass(frozen=True)
class TensorInfo:
    """The description of a tensor that a policy receives.

    It describes the whole tensor, even when only a part is encoded.

    Attributes:
        shape: The tensor's shape.
        dtype: The name of the dtype, such as ``"float32"``.
        key: The tensor's name, or its position if it has no name.
        position: The tensor's index in a call's list or among a model's parameters, or the integer
            that was given as its key.
        role: What the tensor holds: ``"activation"``, ``"parameter"``, ``"gradient"``,
            ``"optimizer"`` or ``"unspecified"``.
        device: The device, such as ``"cpu"`` or ``"cuda:0"``.
        layout: The memory layout, as PyTorch names it.
        requires_grad: Whether the tensor is a PyTorch tensor that requires a gradient.
        pinned: Whether the tensor is in pinned host memory.
        part_index: The index of the part, if the tensor is encoded in parts.
        part_size: The most values in one part, if the tensor is encoded in parts.
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    key: str | int = 0
    position: int | None = None
    role: Role = "unspecified"
    device: str = "cpu"
    layout: str = "strided"
    requires_grad: bool = False
    pinned: bool = False
    part_index: int = 0
    part_size: int | None = None

    @property
    def count(self) -> int:
        """The number of values in the tensor."""
        return math.prod(self.shape)

    @classmethod
    def of(
        cls, x: Tensor, key: Key = None, role: Role = "unspecified", position: int | None = None
    ) -> "TensorInfo":
        """Describe a tensor.

        Args:
            x: The tensor.
            key: The tensor's name, or an integer, which also becomes its position. The default is
                ``position``, or 0.
            role: What the tensor holds.
            position: The tensor's index in a list.

        Returns:
            The description.

        Raises:
            TypeError: ``x`` is not a supported tensor.
            ValueError: ``role`` is unknown.
        """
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
"""A function that is told of each tensor and the codec that was used for it."""


def by_size(threshold: int, small: Policy, large: Policy) -> Policy:
    """Build a policy that chooses by a tensor's number of values.

    Args:
        threshold: The fewest values of a large tensor.
        small: The codec or policy for tensors below the threshold.
        large: The codec or policy for the other tensors.

    Returns:
        The policy.

    Raises:
        ValueError: A codec is invalid.
    """
    return _BySize(operator.index(threshold), as_policy(small), as_policy(large))


def by_role(*, otherwise: Policy = "none", **choices: Policy) -> Policy:
    """Build a policy that chooses by a tensor's role.

    Args:
        otherwise: The codec or policy for roles that have no choice.
        **choices: A codec or policy for any of ``activation``, ``parameter``, ``gradient`` and
            ``optimizer``.

    Returns:
        The policy.

    Raises:
        ValueError: A role is unknown, or a codec is invalid.
    """
    for role in choices:
        check_choice("role", role, _ROLES[1:])
    return _ByRole(
        {role: as_policy(choice) for role, choice in choices.items()}, as_policy(otherwise)
    )


def per_tensor(
    choices: Mapping[Any, Policy] | Sequence[Policy], *, otherwise: "Policy | None" = None
) -> Policy:
    """Build a policy that looks each tensor up in a list or a mapping.

    Args:
        choices: Codecs or policies. A list is indexed by the tensor's position. A mapping is
            searched by name, then by position, and then for the first shell pattern that matches
            the name.
        otherwise: The codec or policy for a tensor with no entry. By default, the policy raises
            ``ValueError`` for such a tensor.

    Returns:
        The policy.

    Raises:
        TypeError: ``choices`` is not a list or a mapping, or a key is not a string or an integer.
        ValueError: A codec is invalid.
    """
    if isinstance(choices, str) or not isinstance(choices, Mapping | Sequence):
        raise TypeError(f"expected a list or a map of codecs, not {type(choices).__name__}")
    entries = dict(choices if isinstance(choices, Mapping) else enumerate(choices))
    if not all(isinstance(key, str | int) for key in entries):
        raise TypeError("a tensor goes by a name, a pattern or a position")
    return _PerTensor(
        {key: as_policy(choice) for key, choice in entries.items()},
        None if otherwise is None else as_policy(otherwise),
    )


def observe(policy: Policy, observer: Observer) -> Policy:
    """Wrap a policy, so that a function is told of its choices.

    Args:
        policy: The codec or policy that chooses.
        observer: Called as ``observer(info, codec)`` for each tensor that is about to be encoded.

    Returns:
        A policy that makes the same choices as ``policy``.

    Raises:
        TypeError: ``observer`` is not callable.
        ValueError: The codec is invalid.
    """
    if not callable(observer):
        raise TypeError(f"an observer is a function, not {type(observer).__name__}")
    return _Observed(as_policy(policy), observer)


def choose(policy: Policy, info: TensorInfo) -> Codec:
    """Resolve a policy to a codec, without calling any observer.

    Args:
        policy: A codec or a policy.
        info: The description of the tensor.

    Returns:
        The codec that the tensor would get.

    Raises:
        TypeError: A policy returned something that is neither a codec nor a policy.
        ValueError: The policy has no valid codec for the tensor, or policies nest 100 deep.
    """
    return _resolve(policy, info)[0]


def use(policy: Policy, info: TensorInfo) -> Codec:
    """Resolve a policy for a tensor that is about to be encoded, and call the observers.

    Args:
        policy: A codec or a policy.
        info: The description of the tensor.

    Returns:
        The codec for the tensor.

    Raises:
        TypeError: A policy returned something that is neither a codec nor a policy.
        ValueError: The policy has no valid codec for the tensor, or policies nest 100 deep.
    """
    codec, observers = _resolve(policy, info)
    for observer in observers:
        observer(info, codec if "complex" in info.dtype else codec._for_dtype(info.dtype))
    return codec


def as_policy(policy: Policy) -> Policy:
    """Parses a codec string now, so that an invalid one is reported where it was given."""
    return policy if callable(policy) else as_codec(policy)


def check_patterns(policy: Policy, names: Sequence[str]) -> None:
    """Raises if a name or pattern in a ``per_tensor`` policy matches none of ``names``."""
    nested: list[Policy | None] = []
    match policy:
        case _BySize():
            nested = [policy.small, policy.large]
        case _ByRole() | _PerTensor():
            nested = [*policy.choices.values(), policy.otherwise]
        case _Observed():
            nested = [policy.policy]
    for key in policy.choices if isinstance(policy, _PerTensor) else ():
        if isinstance(key, str) and not any(n == key or fnmatch.fnmatchcase(n, key) for n in names):
            stem = key.strip("*")
            nearest = [n for n in names if stem in n] or difflib.get_close_matches(
                stem, names, 1, 0
            )
            raise ValueError(
                f"the policy's pattern {key!r} matches no parameter. A pattern must match a whole "
                f"name, such as {nearest[0]!r}, and a tied weight has only the first of its names"
            )
    for inner in filter(None, nested):
        check_patterns(inner, names)


def check_key(key: Key) -> None:
    if key is not None and not isinstance(key, str | int):
        raise TypeError(f"a key is a string or a whole number, not {type(key).__name__}")


def codec_for(
    x: Tensor,
    policy: Policy,
    key: Key = None,
    role: Role = "unspecified",
    *,
    position: int | None = None,
    encoding: bool = True,
) -> Codec:
    """Returns the codec for one tensor of a call. Observers are called only if ``encoding``.

    A plain codec takes a fast path, which builds no ``TensorInfo``.
    """
    check_key(key)
    if callable(policy):
        return (use if encoding else choose)(policy, TensorInfo.of(x, key, role, position))
    check_choice("role", role, _ROLES)
    return as_codec(policy)


def _resolve(policy: Policy, info: TensorInfo) -> tuple[Codec, list[Observer]]:
    """Follows nested policies to a codec. Also returns their observers, innermost first."""
    observers: list[Observer] = []
    for _ in range(_MAX_DEPTH):
        if not callable(policy):
            return as_codec(policy), observers
        if isinstance(policy, _Observed):
            observers.insert(0, policy.observer)
        policy = policy(info)
    raise ValueError(f"the policy has come to no codec after {_MAX_DEPTH} others")


# Policies are classes rather than closures, so that they can be printed, compared and pickled.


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
