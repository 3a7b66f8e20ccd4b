"""Converts users' arguments to the forms that the C++ extension takes."""

import datetime
import difflib
import functools
import inspect
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from thinwire._core import Codec, find_secret, use_allocator

Tensor: TypeAlias = Any
"""Any object that supports DLPack or the buffer protocol."""

parse_codec = functools.lru_cache(maxsize=256)(Codec)
_SYNONYMS = {"avg": "mean", "average": "mean", "gloo": "torch", "nccl": "torch"}


def as_codec(codec: object) -> Codec:
    if isinstance(codec, str):
        return parse_codec(codec)
    if isinstance(codec, Codec):
        return codec
    raise TypeError(
        f"a codec is a string such as 'int8', a Codec or a policy, not {type(codec).__name__}"
    )


def as_seed(seed: int) -> int:
    return operator.index(seed) % 2**64


def as_secret(secret: str | None) -> str | None:
    """Returns the secret, by default that of the environment.

    The type is checked here, because the extension's own TypeError would quote the secret.
    """
    if secret is not None and not isinstance(secret, str):
        raise TypeError(f"a secret is a string, not {type(secret).__name__}")
    return find_secret(secret)


def as_int(number: int) -> int:
    """Checks that a rank or a size fits in 32 bits. The extension checks its exact range."""
    if not -(2**31) <= (number := operator.index(number)) < 2**31:
        raise ValueError(f"{number} is out of range")
    return number


def as_seconds(time: float) -> float:
    if isinstance(time, datetime.timedelta):  # torch.distributed's users may pass one.
        raise TypeError("a time is a number of seconds: use the timedelta's total_seconds()")
    return float(time)


def check_choice(kind: str, word: str, known: Sequence[str]) -> None:
    """Raises ValueError, with a suggestion, unless ``word`` is one of ``known``."""
    if word not in known:
        raise ValueError(_describe_unknown(kind, word, known))


def check_options(given: Iterable[str], known: Sequence[str], owner_class: type) -> None:
    """Raises TypeError for a name that is neither in ``known`` nor a keyword of ``owner_class``.

    A class that forwards ``**options`` calls this, so that a misspelling is reported at once.
    """
    parameters = inspect.signature(owner_class).parameters.values()
    known = [*(option.name for option in parameters if option.kind is option.KEYWORD_ONLY), *known]
    if unknown := [name for name in given if name not in known]:
        raise TypeError(_describe_unknown("option", unknown[0], list(dict.fromkeys(known))))


def _describe_unknown(kind: str, word: str, known: Sequence[str]) -> str:
    wanted = _SYNONYMS.get(str(word).lower(), str(word).lower())
    nearest = difflib.get_close_matches(wanted, known, n=1)
    nearest += [name for name in known if wanted and name.startswith(wanted)]
    hint = f": did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {kind} {word!r}{hint} (known: {', '.join(known)})"


def is_torch(x: Tensor) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def is_on_gpu(x: Tensor) -> bool:
    return is_torch(x) and bool(x.is_cuda)


def is_complex(x: Tensor) -> bool:
    return x.is_complex() if is_torch(x) else isinstance(x, np.ndarray) and x.dtype.kind == "c"


def new_array(dtype: str, shape: Sequence[int]) -> Tensor:
    """Allocates an uninitialised NumPy array. NumPy has no bfloat16, so float32 replaces it."""
    return np.empty(shape, "float32" if dtype == "bfloat16" else dtype)


def export(x: Tensor) -> Tensor:
    """Returns ``x`` in a form that the extension takes. The result is valid for one call only."""
    if not is_torch(x):
        return x
    if not (x.is_cpu or x.is_cuda):
        raise TypeError(f"only tensors on the CPU or CUDA are supported, and this is on {x.device}")
    torch = sys.modules["torch"]
    if x.layout != torch.strided or x.is_nested or x.is_quantized or x.is_complex():
        raise TypeError(f"expected a dense tensor of real numbers, not {x.dtype} in {x.layout}")
    # to_dlpack is ten times faster than __dlpack__, and accepts a tensor that requires grad.
    capsule = torch.utils.dlpack.to_dlpack(x.resolve_neg() if x.is_neg() else x)
    if x.is_cpu:
        return capsule
    _use_allocator_of(torch.Tensor)
    return capsule, torch.cuda.current_stream(x.device).cuda_stream


@functools.cache
def _use_allocator_of(tensor_type: type) -> None:
    """Takes residuals from the framework's allocator, if DLPack gives access to it."""
    if (exchange_api := getattr(tensor_type, "__dlpack_c_exchange_api__", None)) is not None:
        use_allocator(exchange_api)


class Output:
    """A tensor that the extension will write.

    A lazily negated view's memory does not hold its values. For such a view the extension writes to
    a copy, which ``finish`` copies back.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._resolved = tensor.resolve_neg() if is_torch(tensor) and tensor.is_neg() else None

    def export(self) -> Tensor:
        return export(self._tensor if self._resolved is None else self._resolved)

    def finish(self) -> Tensor:
        if self._resolved is not None:
            self._tensor.detach().copy_(self._resolved.detach())
            self._resolved = None
        return self._tensor
