"""Turns a call's tensor, list of tensors or mapping of tensors into one flat list."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from thinwire._base.arguments import Tensor
from thinwire._codec.policies import Role

Tensors: TypeAlias = "Tensor | Sequence[Tensor] | Mapping[str, Tensor]"
Roles: TypeAlias = Role | Sequence[Role]


class NamedTensor(NamedTuple):
    """A tensor with the name and the role that a policy sees."""

    x: Tensor
    name: str | None
    role: Role


def flatten_tensors(tensors: Tensors, role: Roles = "unspecified") -> list[NamedTensor]:
    named: list[tuple[Tensor, str | None]]
    if isinstance(tensors, Mapping):
        named = [(x, str(name)) for name, x in tensors.items()]
    else:
        is_single = hasattr(tensors, "__dlpack__") or not hasattr(tensors, "__iter__")
        named = [(x, None) for x in ([tensors] if is_single or _is_buffer(tensors) else tensors)]
    roles = [role] * len(named) if isinstance(role, str) else list(role)
    if len(roles) != len(named):
        raise ValueError(f"there are {len(named)} tensors and {len(roles)} roles")
    if any(x is None for x, _ in named):
        raise TypeError("expected a tensor, not None")
    return [
        NamedTensor(x, name, tensor_role)
        for (x, name), tensor_role in zip(named, roles, strict=True)
    ]


def _is_buffer(x: Tensor) -> bool:
    try:
        memoryview(x).release()
    except TypeError:
        return False
    return True
