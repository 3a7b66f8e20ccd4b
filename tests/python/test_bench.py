"""``thinwire bench``. The tests assert only those timings that follow from a link's cap."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest

import thinwire as tw
from commands import run_command
from ranks import THINWIRE, Job, in_processes
from sockets import listening
from swarms import Internet, enter
from thinwire._bench import runner
from thinwire._cli import main
from thinwire._cli.bench import collectives, training
from thinwire._launch import process_group
from thinwire._launch.hosts import Hosts

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
BASELINES = ["Gloo", "MPI"] if shutil.which("mpirun") else ["Gloo"]


def bench(options, before=(), module=THINWIRE):
    command = [*before, *module, "bench", *options.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.usefixtures("namespaces")
def test_every_collective_is_measured_beside_its_baselines_on_a_capped_link(tmp_path):
    done = bench(
        f"--link 50mbit --size 2MiB --codec none int4+ef eden2 --rounds 1 --json "
        f"--plot {tmp_path}/times.png --collective {' '.join(collectives.COLLECTIVES)}"
    )
    sections = json.loads(done.stdout)["sections"]
    assert [section["what"] for section in sections] == list(collectives.COLLECTIVES)
    for section in sections:
        rows = {row["name"]: row for row in section["results"]}
        assert list(rows) == [*BASELINES, "none", "int4+ef", "eden2"]
        assert (section["hosts"], section["bytes"], section["cap"]) == (2, 2 << 20, 50e6)
        for exact in (*BASELINES, "none"):  # All do the same work, and none bypasses the link.
            assert rows[exact]["error"] < 1e-12
            assert rows[exact]["ms"] > 100
        assert 0.05 < rows["eden2"]["error"] < 0.15
        assert 14 < rows["none"]["bytes_sent"] / rows["eden2"]["bytes_sent"] < 15.2
    assert "Measuring all_to_all" in done.stderr
    assert (tmp_path / "times.png").read_bytes().startswith(b"\x89PNG")


def test_the_table_ends_with_a_recommendation():
    text = bench(
        "-n 3 --link none --size 100 --codec int8 --rounds 1 --collective all_reduce"
    ).stdout
    assert "all_reduce of 96 bytes, 3 ranks on one host" in text
    assert all(name in text for name in (*BASELINES, "int8", "ms to code"))
    assert text.splitlines()[-3] == "Recommendation"


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_under_a_launcher_the_first_rank_reports(launcher):
    options = "--size 256KiB --codec fp16 --rounds 1 --collective all_gather --json"
    if launcher == "torchrun":
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        done = bench(options, [*torchrun, "--local-addr=127.0.0.1"], ("-m", "thinwire"))
    elif "MPI" in BASELINES:
        done = bench(options, MPIRUN)
    else:
        pytest.skip("there is no mpirun")
    [section] = json.loads(done.stdout)["sections"]
    peers = BASELINES if launcher == "mpirun" else ["Gloo"]
    assert [row["name"] for row in section["results"]] == [*peers, "fp16"]
    assert (section["ranks"], section["link"]) == (2, None)


def test_gloo_is_left_out_if_it_cannot_connect():
    line = "bench --size 4KiB --codec int8 --rounds 1"
    (output, errors), other_rank = in_processes(2, run_command, line, None, "absent0")
    assert "Gloo is left out" in errors
    assert "Recommendation" in output
    assert other_rank == ("", "")


def addresses_listened_on(rank, place):
    if place:
        enter(place)
        os.environ["GLOO_SOCKET_IFNAME"] = Hosts.INTERFACE
    with tw.init() as group:
        assert process_group.join(group) is None
        found = {address for address, _ in listening(os.getpid())}
        group.barrier()
    return found


@pytest.mark.parametrize("across_hosts", [True, False])
def test_pytorchs_store_listens_only_on_the_address_in_use(across_hosts):
    with Internet(2, None) as net, Job(2) as job:
        addresses = [net.address(rank) if across_hosts else "127.0.0.1" for rank in (0, 1)]
        for rank in (0, 1):
            place = net.place(rank) if across_hosts else None
            job.start(rank, addresses_listened_on, place, MASTER_ADDR=addresses[0])
        assert [job.result(rank) for rank in (0, 1)] == [{address} for address in addresses]


def test_training_shows_what_auto_chose(monkeypatch, capsys):
    line = "bench training --codec int4 auto --rounds 1 --json"
    with Internet(2, 300_000_000) as net, Job(2) as job:
        for rank in (0, 1):
            job.start(rank, run_command, line, net.place(rank), "eth0", MASTER_ADDR=net.address(0))
        [section] = json.loads(job.result(0)[0])["sections"]
    rows = {row["name"]: row for row in section["results"]}
    assert list(rows) == ["no communication", *training.BASELINES, "int4", "auto"]
    assert rows["plain DDP"]["ms"] > 13.3e6 * 8 / 300e6 * 1e3
    assert 0.014 < rows["int4"]["error"] < 0.018
    assert "19 gradients" in rows["auto"]["explanation"]
    assert rows["auto"]["choice"] != "19 as none"

    # When the command creates its own hosts, it pickles the job and prints the figures as a table.
    def run(*job, **_):
        pickle.loads(pickle.dumps(job))
        return [section]

    monkeypatch.setattr(runner, "run", run)
    assert main(["bench", "training", "--link", "none"]) == 0
    table = capsys.readouterr().out
    assert all(text in table for text in (*rows, "x plain DDP", rows["auto"]["explanation"]))


ERRORS = {"Gloo": 1e-15, "none": 0, "int8": 5e-5, "eden2": 0.13, "eden1": 0.57}


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({"Gloo": 100, "none": 99, "int8": 25, "eden2": 7, "eden1": 4}, "codec eden2: 14.3 x"),
        ({"Gloo": 100, "none": 99, "int8": 25, "eden2": 24}, "codec int8: 4.0 x as fast as Gloo"),
        ({"Gloo": 30, "none": 20, "int8": 19}, "codec none: compression does not pay"),
        ({"Gloo": 10, "none": 20, "int8": 19}, "Gloo: compression does not pay"),
        ({"Gloo": 10, "none": 20, "eden1": 2}, "Gloo: the faster codecs err by more than 0.15"),
        ({"none": 20, "int8": 10}, "codec int8: 2.0 x as fast as none"),
        ({"eden1": 1}, "none of these"),
    ],
)
def test_the_least_lossy_of_the_fastest_codecs_is_recommended(times, expected):
    rows = [
        {"name": n, "ms": ms, "error": ERRORS[n], "peer": n == "Gloo"} for n, ms in times.items()
    ]
    assert collectives.recommend({"what": "all_reduce", "results": rows}).startswith(expected)
    assert "eden" not in collectives.recommend({"what": "all_gather", "results": rows})


@pytest.mark.parametrize(("ms", "is_burst"), [(0.5, True), (10.6, False)])
def test_a_time_that_only_the_links_burst_allows_is_not_trusted(ms, is_burst):
    row = {"name": "int4", "ms": ms, "error": 0.016, "peer": False, "bytes_sent": 135_000}
    section = {"what": "all_reduce", "bytes_per_second": 12e6, "results": [row]}
    assert ("a larger --size" in collectives.recommend(section)) == is_burst


@pytest.mark.parametrize(
    ("auto", "int8", "expected"),
    [
        (100, 95, 'compress(model, "auto")'),
        (100, 80, 'compress(model, "int8")'),
        (199, 198, "fp16"),
    ],
)
def test_auto_is_recommended_unless_it_is_clearly_slower(auto, int8, expected):
    rows = [
        {"name": name, "ms": ms, "peer": True}
        for name, ms in zip(training.BASELINES, (300, 280, 200, 199), strict=True)
    ] + [
        {"name": "topk", "ms": 10, "peer": False, "error": 0.9},
        {"name": "int8", "ms": int8, "peer": False, "error": 5e-5},
        {"name": "auto", "ms": auto, "peer": False, "error": 0.1, "choice": "19 as int8"},
    ]
    assert training.recommend({"results": rows}).startswith(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--link fast", "a rate looks like"),
        ("--size 0", "a size looks like"),
        ("--codec eden22", "did you mean 'eden2'"),
        ("--collective gather", "invalid choice"),
        ("-n 1", "at least 2 ranks"),
        ("training --plot nowhere/times.png", "no folder"),
    ],
)
def test_bad_bench_options_are_refused(options, message, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *options.split()])
    assert message in capsys.readouterr().err


def test_the_link_option_is_refused_under_a_launcher(capsys, monkeypatch):
    for name, value in {
        "RANK": "0",
        "WORLD_SIZE": "2",
        "THINWIRE_COORDINATOR": "127.0.0.1:1",
    }.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit):
        main(["bench", "--link", "1gbit"])
    assert "leave out --ranks and --link" in capsys.readouterr().err
