"""Views, copies and digests of PyTorch tensors."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_real(x: torch.Tensor) -> torch.Tensor:
    """A view of complex values as pairs of real ones. It fails on a lazily conjugated tensor."""
    return torch.view_as_real(x) if x.is_complex() else x


def plain(x: torch.Tensor) -> torch.Tensor:
    """A view of this process's values: a DTensor's shard, and complex numbers as real pairs."""
    x = x.detach()
    return as_real(x.to_local() if hasattr(x, "to_local") else x)


def widened(x: torch.Tensor) -> torch.Tensor:
    """A plain copy in at least fp32."""
    x = plain(x.to_dense() if x.is_sparse else x.resolve_conj())
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)


def refuse_dtensors(parameters: Iterable[torch.Tensor], taker: str) -> None:
    if any(hasattr(parameter, "to_local") for parameter in parameters):
        raise TypeError(f"{taker} takes no DTensors: use DiLoCo for a model under FSDP2")


def is_dense(x: torch.Tensor) -> bool:
    """Whether the values lie in ordinary memory, so that they can be compared and sent."""
    wraps_others = hasattr(x, "__tensor_flatten__") and not hasattr(x, "to_local")
    special = wraps_others or x.is_quantized or torch.nn.parameter.is_lazy(x)
    return not special and x.layout == torch.strided and (x.is_cpu or x.is_cuda)


def bytes_of(x: torch.Tensor) -> torch.Tensor:
    flat = x.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def digest_of(tensors: Iterable[torch.Tensor], prefix: bytes = b"") -> int:
    """A signed 64-bit hash of the tensors' bytes."""
    digest = hashlib.sha256(prefix)
    for x in filter(is_dense, tensors):
        digest.update(bytes_of(x).cpu().numpy().data)
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


def checksums(tensors: Iterable[torch.Tensor]) -> list[int]:
    """The sum of each tensor's bits, which is exact and the same on every device."""
    bits = (x.view(_INTEGERS[x.element_size()]) for x in map(plain, tensors))
    return to_list([x.sum(dtype=torch.int64) for x in bits])


def to_list(scalars: Sequence[torch.Tensor]) -> list[Any]:
    """Reads scalar tensors with a single wait for the device."""
    if not scalars:
        return []
    device = next((x.device for x in scalars if not x.is_cpu), "cpu")
    return torch.stack([x.to(device, non_blocking=True) for x in scalars]).tolist()
