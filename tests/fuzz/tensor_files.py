"""The fuzz target for .npy, .npz and .safetensors files. It runs under atheris."""

import inspect
import io
import json
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import numpy as np

from thinwire._cli import tensor_files

# Atheris's import hook would not run, because an editable install's hook comes first.
for member in vars(tensor_files).values():
    if inspect.isfunction(member) and member.__module__ == tensor_files.__name__:
        atheris.instrument_func(member)


def seeds():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    for save in (np.save, np.savez, np.savez_compressed):
        save(file := io.BytesIO(), x)
        yield file.getvalue()
    for dtype, shape in (("F32", [2, 3]), ("BF16", [12])):
        header = json.dumps({"x": {"dtype": dtype, "shape": shape, "data_offsets": [0, 24]}})
        yield len(header).to_bytes(8, "little") + header.encode() + x.tobytes()


def run(data):
    scratch.write_bytes(data)
    try:
        for load in tensor_files.index(scratch).values():
            load().reshape(-1)[:100].astype(np.float64)
    except (ValueError, tensor_files.UnsuitableError):
        pass


warnings.simplefilter("ignore")
if (corpus := Path(sys.argv[1])).is_dir():
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
with tempfile.TemporaryDirectory() as folder:
    scratch = Path(folder, "tensors")
    atheris.Setup(sys.argv, run)
    atheris.Fuzz()
