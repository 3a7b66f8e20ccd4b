"""Nested state as JSON and a list of tensors, so that nothing from a peer is unpickled."""

import collections
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from thinwire._codec.policies import Role
from thinwire._collective.group import Group
from thinwire._errors import DecodeError
from thinwire.torch._tensors import plain

_ROLES: dict[str, Role] = {"parameters": "parameter", "optimizer": "optimizer"}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}
_MAPS: dict[str, Any] = {"dict": dict, "counter": collections.Counter}


def flatten(state: Mapping[str, Any]) -> tuple[Any, dict[str, torch.Tensor], list[Role]]:
    """As ``offer_state`` takes it. A tensor's name is its path, which also gives its role."""
    tensors: dict[str, torch.Tensor] = {}
    roles: list[Role] = []

    def outline(node: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(node, torch.Tensor):
            tensors["/".join(map(str, path))] = plain(node)
            roles.append(_ROLES.get(path[0], "unspecified"))
            return {"tensor": [len(roles) - 1, str(node.dtype).removeprefix("torch.")]}
        if isinstance(node, Mapping):
            pairs = [[key, outline(value, (*path, key))] for key, value in list(node.items())]
            return {"counter" if isinstance(node, collections.Counter) else "dict": pairs}
        if isinstance(node, list | tuple):
            items = [outline(value, (*path, place)) for place, value in enumerate(node)]
            return {"list" if isinstance(node, list) else "tuple": items}
        if isinstance(node, np.generic):
            return node.item()
        if node is None or isinstance(node, str | int | float):
            return node
        raise TypeError(f"cannot share {'/'.join(map(str, path))}, a {type(node).__name__}")

    return outline(state, ()), tensors, roles


def unflatten(outline: Any, tensors: Mapping[str, Any]) -> Any:
    """The inverse of ``flatten``. The tensors may have become NumPy arrays."""

    def build(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        [(kind, content)] = node.items()
        if kind == "tensor":
            position, name = content
            if not isinstance(dtype := getattr(torch, name), torch.dtype):
                raise TypeError(f"{name!r} is no dtype")
            x = torch.as_tensor(arrays[position])
            return (torch.view_as_complex(x) if dtype.is_complex else x).to(dtype)
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(build, content))
        return _MAPS[kind]({key: build(value) for key, value in content})

    try:
        arrays = list(tensors.values())
        return build(outline)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DecodeError(f"the state on offer is not that of an optimizer ({error!r})") from None


def broadcast(state: Mapping[str, Any], source: int, group: Group) -> Any:
    """The ``state`` of rank ``source``, whose structure may differ from this rank's."""
    outline, tensors, _ = flatten(state)
    forms = {name: (x.shape, str(x.dtype).removeprefix("torch.")) for name, x in tensors.items()}
    text = np.frombuffer(json.dumps([outline, forms]).encode(), np.uint8)
    text = np.resize(text, int(group.broadcast(np.array(text.size), source)))
    outline, forms = json.loads(group.broadcast(text, source).tobytes())
    if group.rank != source:
        tensors = {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            for name, (shape, dtype) in forms.items()
        }
    received = {name: group.broadcast(x.cpu(), source) for name, x in tensors.items()}
    return unflatten(outline, received)
