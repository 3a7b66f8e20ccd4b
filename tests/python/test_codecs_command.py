"""``thinwire codecs``, and the files that it reads."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

import thinwire as tw
from ranks import normal, squared_error
from thinwire._cli import main

X = normal((50, 200), 0) ** 3


@pytest.fixture
def report(capsys):
    def run(*arguments):
        assert main(["codecs", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit, match="2"):
            main(["codecs", *map(str, arguments)])
        return capsys.readouterr().err

    return run


def test_without_a_file_every_codec_is_measured_on_sample_data(capsys, tmp_path):
    assert main(["codecs", "--plot", str(tmp_path / "plot.png")]) == 0
    rows = {
        line.split()[0]: line.split()
        for line in capsys.readouterr().out.splitlines()
        if line.strip()
    }
    assert rows.keys() >= set(tw.codec_names()) - {"auto"}
    assert rows["int4"][1:5] == ["4.125", "7.76", "x", "0.016"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.save(file, X),
        lambda file: np.save(file, np.asfortranarray(X).astype(">f4")),
        lambda file: np.savez(file, x=X),
        lambda file: np.savez_compressed(file, x=X),
        lambda file: file.write(safetensors.torch.save({"x": torch.from_numpy(X)}, {"by": "test"})),
    ],
)
def test_each_kind_of_file_gives_the_true_figures(report, tmp_path, save):
    with (path := tmp_path / "named anyhow").open("wb") as file:
        save(file)
    [row] = report(path, "--codec", "int4")["codecs"]
    data = tw.encode(X, "int4")
    assert row["bits_per_value"] == 8 * len(data) / X.size
    assert row["relative_squared_error"] == pytest.approx(squared_error(tw.decode(data), X))
    assert min(row["encode_gb_per_s"], row["decode_gb_per_s"]) > 0


def test_a_mixed_checkpoint_is_reported_by_tensor_and_unusable_tensors_are_skipped(
    report, tmp_path
):
    x = torch.from_numpy(X).bfloat16()
    tensors = {"a.weight": x, "b.weight": torch.zeros(()), "steps": torch.tensor(3)}
    tensors |= {"mask": torch.full((2,), -torch.inf), "void": torch.ones(0)}
    safetensors.torch.save_file(tensors, path := tmp_path / "model.safetensors")
    found = report(path, "--each", "--codec", "lossless", "--codec", "int8")
    assert found["values"] == X.size + 1
    assert found["skipped"].keys() == {"steps", "mask", "void"}
    [weight] = [tensor for tensor in found["tensors"] if tensor["dtype"] == "bfloat16"]
    assert weight["codecs"][0]["bits_per_value"] == 8 * len(tw.encode(x, "lossless")) / X.size
    error = squared_error(tw.decode(tw.encode(x, "int8")), x.float())
    assert weight["codecs"][1]["relative_squared_error"] == pytest.approx(error)
    assert [tensor["name"] for tensor in report(path, "--tensor", "b.*")["tensors"]] == ["b.weight"]


def test_unusable_files_and_options_are_refused_with_a_reason(refusal, tmp_path):
    path = tmp_path / "file.npz"
    assert "No such file" in refusal(path)
    path.write_text("1,2,3\n")
    assert "not a .npy" in refusal(path)
    torch.save({"x": torch.ones(2)}, path)
    assert "torch.save" in refusal(path)
    np.savez(path, ids=np.arange(3), things=np.array([{}]))
    assert "'ids' (it is int64), 'things' (it holds Python objects)" in refusal(path)
    np.savez(path, tiny=np.full(3, 1e-200))
    assert "outside the range of float32" in refusal(path)
    assert "no tensor matches 'w'" in refusal(path, "--tensor", "w")
    assert "did you mean 'topk'" in refusal("--codec", "top")


@pytest.mark.parametrize("kind", ["npy", "npz", "safetensors"])
@pytest.mark.parametrize("length", [20, 100, -30])
def test_a_truncated_file_is_reported_as_damaged(refusal, tmp_path, kind, length):
    np.save(tmp_path / "x.npy", X)
    np.savez(tmp_path / "x.npz", X)
    safetensors.torch.save_file({"x": torch.from_numpy(X)}, tmp_path / "x.safetensors")
    path = tmp_path / f"x.{kind}"
    path.write_bytes(path.read_bytes()[:length])
    assert "damaged" in refusal(path)


def test_an_archive_with_missing_bytes_is_reported_as_damaged(refusal, tmp_path):
    np.savez(path := tmp_path / "x.npz", X)
    path.write_bytes(path.read_bytes()[:20] + path.read_bytes()[60:])
    assert "damaged" in refusal(path)
