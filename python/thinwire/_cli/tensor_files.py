"""Reads the tensors of a .npy, .npz or .safetensors file, one at a time and without unpickling."""

import json
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire import _core
from thinwire._base.arguments import Tensor
from thinwire._cli.text import printable

_SAFETENSORS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_LONGEST_HEADER = 100_000_000  # The limit that safetensors itself sets.
_NUMPY_ERRORS = (
    ValueError,
    EOFError,
    OSError,  # From a seek to where a damaged archive points.
    SyntaxError,
    RuntimeError,  # From zipfile, for an entry that is encrypted or packed in a way it lacks.
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


class UnsuitableError(Exception):
    """The file is sound, but one of its entries is nothing to try a codec on."""


@dataclass
class Floats:
    """NumPy has no bfloat16, so for that dtype ``array`` holds its bits."""

    array: NDArray[Any]
    dtype: str

    def tensor(self) -> Tensor:
        return _core.as_bfloat16(self.array) if self.dtype == "bfloat16" else self.array

    def values(self, start: int, stop: int) -> NDArray[np.float64]:
        run = self.array.reshape(-1)[start:stop]
        if self.dtype == "bfloat16":
            run = (run.astype(np.uint32) << 16).view(np.float32)
        return run.astype(np.float64)


Loader = Callable[[], Floats]


def index(path: Path) -> dict[str, Loader]:
    """Goes by the contents, whatever the name. A damaged file is a ``ValueError``, now or later."""
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"\x93NUMPY"):
        return {path.stem: partial(_from_numpy, lambda: np.load(path, mmap_mode="r"))}
    if start.startswith(b"PK") and not start.endswith(b"\0\0{"):
        return _index_npz(path)
    if start[8:] == b"{":
        return _index_safetensors(path, int.from_bytes(start[:8], "little"))
    raise ValueError("it is not a .npy, .npz or .safetensors file")


def _index_npz(path: Path) -> dict[str, Loader]:
    try:
        archive = np.load(path)
    except _NUMPY_ERRORS as error:
        raise ValueError(f"it is damaged: {error}") from error
    if any(name.endswith("data.pkl") for name in archive.files):
        raise ValueError("it is a pickle from torch.save: save it with safetensors instead")
    return {name: partial(_from_numpy, partial(archive.get, name)) for name in archive.files}


def _from_numpy(read: Callable[[], Any]) -> Floats:
    try:
        array = read()
    except (*_NUMPY_ERRORS, MemoryError) as error:
        if any(words in str(error) for words in ("allow_pickle", "Python objects in dtype")):
            raise UnsuitableError("it holds Python objects") from error
        raise ValueError(f"it is damaged, or packed in an unusual way: {error}") from error
    if not isinstance(array, np.ndarray):
        raise UnsuitableError("it is no array")
    if array.dtype.name not in _SAFETENSORS.values():
        raise UnsuitableError(f"it is {array.dtype.name}")
    return Floats(np.array(array, array.dtype.name, order="C"), array.dtype.name)


def _index_safetensors(path: Path, header_size: int) -> dict[str, Loader]:
    if header_size > min(path.stat().st_size - 8, _LONGEST_HEADER):
        raise ValueError("it is damaged: its header is longer than it can be")
    with path.open("rb") as file:
        file.seek(8)
        try:
            header = json.loads(file.read(header_size))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is damaged: {error}") from error
    header.pop("__metadata__", None)
    return {
        name: partial(_from_safetensors, path, 8 + header_size, entry)
        for name, entry in header.items()
    }


def _from_safetensors(path: Path, start: int, entry: Any) -> Floats:
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [int(begin), int(end)]} if all(
            type(length) is int and length >= 0 for length in shape
        ):
            pass
        case _:
            raise ValueError("it is damaged: an entry lacks its dtype, shape or offsets")
    if code not in _SAFETENSORS:
        raise UnsuitableError(f"it is {printable(code)}")
    dtype = _SAFETENSORS[code]
    stored, count = np.dtype("uint16" if dtype == "bfloat16" else dtype), math.prod(shape)
    if begin < 0 or end - begin != count * stored.itemsize or start + end > path.stat().st_size:
        raise ValueError("it is damaged: a tensor is cut short, or does not fit its shape")
    return Floats(np.fromfile(path, stored, count, offset=start + begin).reshape(shape), dtype)
