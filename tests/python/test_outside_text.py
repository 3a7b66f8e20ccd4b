"""Tests text from users' files: any encoding quirk is handled, and names print harmlessly."""

import csv
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import thinwire as tw
from ranks import Job, add_ranks, eventually, free_port, in_threads
from swarms import SECRET, swarm_of
from thinwire._cli import main, make_parser

HOSTILE = "[red]\x1b[2J\x9b2J\u202e$\\frac$"
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "wide blanks": lambda text: text.replace("\n", "\u00a0\u3000\n").encode(),
    "trailing blanks": lambda text: (text.replace("\n", " \t\n") + "\n\n").encode(),
}


pytestmark = pytest.mark.usefixtures("temporary_cwd")


def is_safe_to_print(output):
    return all(letter.isprintable() or letter == "\n" for letter in output)


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_host_list_works_however_it_was_saved(form):
    with swarm_of(2) as peers:
        Path("hosts").write_bytes(SAVED_AS[form]("".join(f"{peer.address}\n" for peer in peers)))
        lines = Path("hosts").read_bytes().decode().split("\n")
        with tw.Swarm("test", SECRET, lines) as third:
            assert third.address.startswith("127.0.0.1:")
            eventually(lambda: len(third.peers()) == 3)


@pytest.mark.parametrize(
    ("given", "message"),
    [({"peers": ["\ufeff\r\n", ""]}, "only blank lines"), ({"listen": "4747"}, "HOST:PORT")],
)
def test_a_blank_peer_list_or_a_bare_port_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        tw.Swarm("test", SECRET, **given)


def test_a_secrets_length_counts_characters():
    with pytest.raises(ValueError, match="too weak"):
        tw.Swarm("test", "абвгдежзиклмнопр")


@pytest.mark.parametrize("save", [*SAVED_AS.values(), lambda text: text.encode("utf-16")])
def test_a_cyrillic_secret_file_works_however_it_was_saved(save, capsys):
    secret = "Съешь же ещё этих мягких французских булок"
    Path("secret").write_bytes(save(f"{secret}\n"))
    with tw.Swarm("test", secret) as peer:
        assert main(["status", "test", peer.address, "--json", "--secret-file", "secret"]) == 0
    assert [listed["id"] for listed in json.loads(capsys.readouterr().out)] == [peer.id]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "secret", [SECRET, "~{}|^" * 4 + "§¤±¶þÿ<>$#@!", "coding: cp1251 " + "é" * 32]
)
def test_a_secret_file_of_arbitrary_characters_is_decoded_by_its_byte_order_mark(secret, encoding):
    Path("secret").write_text(f"\ufeff{secret}", encoding)
    assert make_parser().parse_args(["peer", "run", "--secret-file", "secret"]).secret == secret


def test_a_secret_file_in_a_legacy_encoding_is_refused(capsys):
    Path("secret").write_text("Съешь же ещё этих мягких французских булок", "cp1251")
    with pytest.raises(SystemExit, match="2"):
        make_parser().parse_args(["peer", "run", "--secret-file", "secret"])
    assert "not text in UTF-8 or UTF-16" in capsys.readouterr().err


@pytest.mark.parametrize(
    "secret", [f"{SECRET}\n# mine", f"{SECRET}\x1a", SECRET.encode("utf-16-le").decode()]
)
def test_a_secret_with_extra_lines_or_control_characters_is_refused(secret):
    with pytest.raises(ValueError, match="one line of text"):
        tw.Swarm("test", secret)


def test_a_missing_secret_file_does_not_switch_encryption_off(monkeypatch):
    monkeypatch.setenv("THINWIRE_SECRET", "")
    with pytest.raises(ValueError, match="THINWIRE_SECRET is empty"):
        tw.init()


def test_ranks_accept_environment_variables_from_a_crlf_file():
    with Job(2) as job:
        job.start(0, add_ranks, {"timeout": 20}, THINWIRE_TOKEN="token")
        with_crlf = {
            "MASTER_ADDR": "\ufeff127.0.0.1\r",
            "MASTER_PORT": f"{job.port}\r",
            "RANK": "1\r",
        }
        job.start(1, add_ranks, {"timeout": 20}, THINWIRE_TOKEN="token \r", **with_crlf)
        assert [job.result(rank) for rank in (0, 1)] == [3, 3]


def use_a_store(rank):
    with tw.init() as group, tw.ParameterStore(group) as store:
        store.init("w", np.arange(3.0))
        return store.servers, store.pull("w").tolist()


def serve(rank, address):
    return main(["serve", address, "--workers", "1"])


def test_store_servers_accept_environment_variables_from_a_crlf_file():
    address = f"\ufeff127.0.0.1:{free_port()} \r"
    with Job(1) as job:
        job.start(0, use_a_store, THINWIRE_STORE=address, THINWIRE_SERVERS="1\r", WORLD_SIZE="1\r")
        job.start(1, serve, address)
        servers, values = job.result(0)
        assert (list(servers), values, job.result(1)) == ([1], [0, 1, 2], 0)


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_weight_matrix_from_a_csv_file_works_or_the_error_names_the_byte_order_mark(form):
    Path("weights").write_bytes(SAVED_AS[form]("0.75,0.25\n0.25,0.75\n"))
    matrix = np.genfromtxt("weights", delimiter=",", encoding="utf-8")
    if form == "byte-order mark":  # NumPy reads the first cell as NaN.
        with pytest.raises(ValueError, match=r"row 0, column 0 is nan.*byte-order mark"):
            tw.topology.spectral_gap(matrix)
    else:
        assert tw.topology.spectral_gap(matrix) == pytest.approx(0.5)


def test_a_weight_matrix_of_strings_is_refused():
    with pytest.raises(TypeError, match="not text"):
        tw.topology.spectral_gap(list(csv.reader(io.StringIO("1,0\n0,1\n"))))


def test_the_status_command_escapes_labels(capsys, monkeypatch):
    monkeypatch.setenv("THINWIRE_SECRET", SECRET)
    with tw.Swarm(HOSTILE, label=HOSTILE) as peer:
        peer.report_progress(HOSTILE, tw.swarm.Progress(tw.swarm.Version()))
        assert main(["status", HOSTILE, peer.address, "--once"]) == 0
    output = capsys.readouterr().out
    assert is_safe_to_print(output)
    assert output.count("[red]") == 3


def test_file_and_tensor_names_are_escaped_in_tables_and_plots(capsys):
    path = Path(HOSTILE + os.fsdecode(b"\xe9"))
    tensors = {HOSTILE: np.arange(64, dtype=np.float32), HOSTILE + "b": np.arange(3)}
    path.write_bytes(safetensors.numpy.save(tensors))
    assert main(["codecs", str(path), "--codec", "int8", "--each", "--plot", "plot.png"]) == 0
    output = capsys.readouterr().out
    assert is_safe_to_print(output)
    assert output.count("[red]") == 3


def test_an_unknown_dtype_is_escaped_in_the_error(capsys):
    header = json.dumps({"x": {"dtype": HOSTILE, "shape": [0], "data_offsets": [0, 0]}}).encode()
    Path("tensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(SystemExit, match="2"):
        main(["codecs", "tensors"])
    message = capsys.readouterr().err
    assert is_safe_to_print(message)
    assert "[red]" in message


def test_keys_that_differ_in_control_characters_are_both_shown_in_the_mismatch():
    def body(group):
        with pytest.raises(tw.MismatchError) as caught:
            group.all_reduce(np.ones(3), key=("a\n", "a\x1b")[group.rank])
        return str(caught.value)

    for message in in_threads(2, body):
        assert r"a\x0a" in message
        assert r"a\x1b" in message


def test_any_file_name_is_accepted_unless_it_contains_a_nul():
    def body(group):
        store = tw.ParameterStore(group)
        store.init("w", np.ones(3))
        Path("notes").write_text("mine")
        for action in (store.save, store.load, tw.trace.start):
            with pytest.raises(ValueError, match="NUL"):
                action("notes\0")
        store.save(name := HOSTILE + os.fsdecode(b"\xe9"))
        assert store.load(name) == ["w"]
        tw.trace.span(name).close()

    in_threads(1, body)
    assert Path("notes").read_text() == "mine"


def test_a_trace_is_not_merged_with_that_of_a_longer_prefix(capsys):
    for prefix in ("run", "run1"):
        tw.trace.start(prefix, rank=0)
        tw.trace.span(prefix).close()
        tw.trace.stop()
    assert main(["trace", "run"]) == 0
    assert "1 spans of 1 rank." in capsys.readouterr().out


def test_file_names_are_escaped_in_messages(capsys):
    assert main(["topology", "ring", "-n", "3", "--plot", f"{HOSTILE}.svg"]) == 0
    Path(HOSTILE).write_text("too short")
    with pytest.raises(SystemExit):
        main(["demo", "--text", HOSTILE])
    output = "".join(capsys.readouterr())
    assert is_safe_to_print(output)
    assert output.count("[red]") == 2
