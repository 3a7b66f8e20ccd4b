"""The tensors of one call, however the caller has listed them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from thinwire._base.arguments import Tensor
from thinwire._codec.policies import Role

Tensors: TypeAlias = "Tensor | Sequence[Tensor] | Mapping[str, Tensor]"
Roles: TypeAlias = Role | Sequence[Role]


class Listed(NamedTuple):
    x: Tensor
    name: str | None
    role: Role


def listed(tensors: Tensors, role: Roles = "unspecified") -> list[Listed]:
    named: list[tuple[Tensor, str | None]]
    if isinstance(tensors, Mapping):
        named = [(x, str(name)) for name, x in tensors.items()]
    else:
        is_one = hasattr(tensors, "__dlpack__") or not hasattr(tensors, "__iter__")
        named = [(x, None) for x in ([tensors] if is_one or _is_buffer(tensors) else tensors)]
    roles = [role] * len(named) if isinstance(role, str) else list(role)
    if len(roles) != len(named):
        raise ValueError(f"there are {len(named)} tensors and {len(roles)} roles")
    if any(x is None for x, _ in named):
        raise TypeError("expected a tensor, not None")
    return [Listed(x, name, each) for (x, name), each in zip(named, roles, strict=True)]


def _is_buffer(x: Tensor) -> bool:
    try:
        memoryview(x).release()
    except TypeError:
        return False
    return True
