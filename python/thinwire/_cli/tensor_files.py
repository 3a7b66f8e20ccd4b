"""Reads the tensors of a .npy, .npz or .safetensors file, one at a time and without unpickling."""

import tokenize
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire._cli.text import printable

_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_NUMPY_ERRORS = (
    ValueError,
    EOFError,
    OSError,  # Raised by a seek to an invalid offset in a damaged archive.
    SyntaxError,
    RuntimeError,  # Raised by zipfile for encryption or an unsupported compression.
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


class UnsuitableError(Exception):
    """The file is valid, but this entry is not a tensor that a codec can be measured on."""


Loader = Callable[[], NDArray[Any]]


def index(path: Path) -> dict[str, Loader]:
    """Returns a loader for each tensor, by name. The format is detected from the contents.

    A damaged file raises ``ValueError``, either here or in a loader.
    """
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"\x93NUMPY"):
        return {path.stem: partial(_from_numpy, lambda: np.load(path, mmap_mode="r"))}
    if start.startswith(b"PK") and not start.endswith(b"\0\0{"):
        return _index_npz(path)
    if start[8:] == b"{":
        return _index_safetensors(path)
    raise ValueError("it is not a .npy, .npz or .safetensors file")


def _index_npz(path: Path) -> dict[str, Loader]:
    try:
        archive = np.load(path)
    except _NUMPY_ERRORS as error:
        raise ValueError(f"it is damaged: {error}") from error
    if any(name.endswith("data.pkl") for name in archive.files):
        raise ValueError("it is a pickle from torch.save: save it with safetensors instead")
    return {name: partial(_from_numpy, partial(archive.get, name)) for name in archive.files}


def _from_numpy(read: Callable[[], Any]) -> NDArray[Any]:
    try:
        array = read()
    except (*_NUMPY_ERRORS, MemoryError) as error:
        if any(words in str(error) for words in ("allow_pickle", "Python objects in dtype")):
            raise UnsuitableError("it holds Python objects") from error
        raise ValueError(f"it is damaged, or packed in an unusual way: {error}") from error
    if not isinstance(array, np.ndarray):
        raise UnsuitableError("it is no array")
    if array.dtype.name not in _FLOATS.values():
        raise UnsuitableError(f"it is {array.dtype.name}")
    return np.array(array, array.dtype.name, order="C")


def _index_safetensors(path: Path) -> dict[str, Loader]:
    import ml_dtypes  # noqa: F401  (Registers bfloat16 with NumPy.)
    from safetensors import SafetensorError, safe_open

    def load(name: str) -> NDArray[Any]:
        if (dtype := file.get_slice(name).get_dtype()) not in _FLOATS:
            raise UnsuitableError(f"it is {dtype}")
        return _from_numpy(partial(file.get_tensor, name))

    try:
        file = safe_open(path, "numpy")
    except SafetensorError as error:
        raise ValueError(f"it is damaged: {printable(error)}") from error
    return {name: partial(load, name) for name in file.offset_keys()}
