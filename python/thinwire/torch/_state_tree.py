"""Serializes nested state as JSON plus tensors, so that nothing from a peer is unpickled."""

import collections
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from thinwire._codec.policies import Role
from thinwire._collective.group import Group
from thinwire._errors import DecodeError
from thinwire.torch._tensors import local_view

_ROLES: dict[str, Role] = {"parameters": "parameter", "optimizer": "optimizer"}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}
_MAPS: dict[str, Any] = {"dict": dict, "counter": collections.Counter}


def flatten(state: Mapping[str, Any]) -> tuple[Any, dict[str, torch.Tensor], list[Role]]:
    """Splits ``state`` into the three parts that ``Swarm.offer_state`` takes.

    They are the structure as JSON (with an index in place of each tensor), the tensors by their
    paths, and the tensors' roles. A path's first key gives the role.
    """
    tensors: dict[str, torch.Tensor] = {}
    roles: list[Role] = []

    def describe(node: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(node, torch.Tensor):
            tensors["/".join(map(str, path))] = local_view(node)
            roles.append(_ROLES.get(path[0], "unspecified"))
            return {"tensor": [len(roles) - 1, str(node.dtype).removeprefix("torch.")]}
        if isinstance(node, Mapping):
            pairs = [[describe(k, path), describe(v, (*path, k))] for k, v in list(node.items())]
            return {"counter" if isinstance(node, collections.Counter) else "dict": pairs}
        if isinstance(node, list | tuple):
            items = [describe(value, (*path, position)) for position, value in enumerate(node)]
            return {"list" if isinstance(node, list) else "tuple": items}
        if isinstance(node, np.number | np.bool_):
            return {"numpy": [node.dtype.name, node.item()]}
        if node is None or isinstance(node, str | int | float):
            return node
        where = "/".join(map(str, path))
        raise TypeError(f"the state holds a {type(node).__name__} at {where}, which cannot be sent")

    return describe(state, ()), tensors, roles


def unflatten(structure: Any, tensors: Mapping[str, Any]) -> Any:
    """The inverse of ``flatten``. The tensors may have become NumPy arrays."""

    def build(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        [(kind, content)] = node.items()
        if kind == "tensor":
            x, dtype = torch.as_tensor(arrays[content[0]]), _dtype_of(content[1])
            return (torch.view_as_complex(x) if dtype.is_complex else x).to(dtype)
        if kind == "numpy":
            return np.dtype(content[0]).type(content[1])
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(build, content))
        return _MAPS[kind]({build(key): build(value) for key, value in content})

    try:
        arrays = list(tensors.values())
        return build(structure)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DecodeError(f"the state on offer is not that of an optimizer ({error!r})") from None


def broadcast(
    state: Mapping[str, Any],
    source: int,
    group: Group,
    device_of: Callable[[str], torch.device] | None = None,
) -> Any:
    """A collective that returns the ``state`` of rank ``source``, whatever this rank's is.

    Tensors arrive on the CPU. Those that ``source`` has on a device go to ``device_of(path)``.
    """
    header: dict[str, Any] = {}
    tensors: dict[str, torch.Tensor] = {}
    if group.rank == source:
        try:
            header["outline"], tensors, _ = flatten(state)
        except TypeError as error:  # Every rank raises the error, so that no rank is left waiting.
            header["error"] = str(error)
        header["tensors"] = {
            path: (x.shape, str(x.dtype).removeprefix("torch."), x.is_cpu)
            for path, x in tensors.items()
        }
    text = np.frombuffer(json.dumps(header).encode(), np.uint8)
    text = np.resize(text, int(group.broadcast(np.array(text.size), source)))
    header = json.loads(group.broadcast(text, source).tobytes())
    if "error" in header:
        raise TypeError(header["error"])
    works = []
    for path, (shape, dtype, _) in header["tensors"].items():
        if group.rank != source:
            tensors[path] = torch.empty(shape, dtype=_dtype_of(dtype), device="cpu")
        works.append(group.broadcast(tensors[path].cpu(), source, async_op=True))
    for work, (path, (_, _, on_cpu)) in zip(works, header["tensors"].items(), strict=True):
        work.wait()
        if device_of and not on_cpu and group.rank != source:
            tensors[path] = tensors[path].to(device_of(path))
    return unflatten(header["outline"], tensors)


def _dtype_of(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise DecodeError(f"the state holds a tensor of the unknown dtype {name!r}")
    return dtype
