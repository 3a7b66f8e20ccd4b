"""Every engine passes the same suite in real processes, under each launcher."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

import engine_contract
import thinwire as tw
from ranks import DEADLINE, Job, eventually, free_port, in_processes, in_threads, job_variables

needs_mpi = pytest.mark.skipif(
    not (tw.has_mpi() and shutil.which("mpirun")), reason="Thinwire was built without MPI"
)
ENGINES = ["tcp", "shm", "torch", pytest.param("mpi", marks=needs_mpi)]
ROOT = Path(__file__).parents[2]
# Open MPI uses only shared memory and loopback, and allows root and more ranks than cores.
MPIRUN = (
    "mpirun --allow-run-as-root --oversubscribe --mca btl self,vader --mca oob_tcp_if_include lo"
)


@contextlib.contextmanager
def run_processes(commands):
    """Starts a process for each (command, variables) pair, and stops them all on exit."""
    processes = [subprocess.Popen(command, env=os.environ | own) for command, own in commands]
    try:
        yield processes
    finally:
        for process in processes:
            process.terminate() if process.args[0] == "mpirun" else process.kill()
            process.wait(DEADLINE)


def job(engine, size, scenario, folder, launcher=None):
    command = [sys.executable, engine_contract.__file__, engine, scenario, folder]
    if (launcher or engine) == "mpi":
        return run_processes([([*MPIRUN.split(), "-n", str(size), *command], {})])
    port, extra = free_port(), {"GLOO_SOCKET_IFNAME": "lo"}
    return run_processes(
        [(command, job_variables(rank, size, port) | extra) for rank in range(size)]
    )


def reports(engine, size, scenario, folder, launcher=None):
    with job(engine, size, scenario, folder, launcher) as processes:
        assert [process.wait(DEADLINE) for process in processes] == [0] * len(processes)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


@functools.cache
def in_memory(size):
    return in_threads(size, engine_contract.results, ranks_per_host=2)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("size", [2, 4])
def test_every_engine_gives_the_same_bytes(engine, size, tmp_path):
    expected = [{"engine": engine, "outcome": outcome} for outcome in in_memory(size)]
    assert reports(engine, size, "results", tmp_path) == expected


@pytest.mark.parametrize("engine", ENGINES)
def test_a_mismatch_reaches_every_rank(engine, tmp_path):
    with job(engine, 2, "mismatch", tmp_path) as processes:
        for process in processes:
            process.wait(DEADLINE)
    assert [outcome_of(tmp_path, rank) for rank in (0, 1)] == [["MismatchError", None]] * 2


@pytest.mark.parametrize("engine", ENGINES)
def test_a_message_arrives_after_its_sender_has_exited(engine, tmp_path):
    assert all(
        report["outcome"] is True for report in reports(engine, 2, "leaving_early", tmp_path)
    )


def outcome_of(folder, rank):
    path = folder / f"{rank}.json"
    return json.loads(eventually(lambda: path.exists() and path.read_text()))["outcome"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("scenario", ["killed", "frozen"])
def test_a_lost_rank_is_named_and_the_others_can_exit(engine, scenario, tmp_path):
    files_before = set(Path("/dev/shm").glob("*thinwire*"))
    with job(engine, 3, scenario, tmp_path) as processes:
        processes[0].wait(DEADLINE)
        # mpirun ends the job once a rank has gone, perhaps before the others have said why.
        for rank in (0, 2) if engine != "mpi" else ():
            assert outcome_of(tmp_path, rank) == ["PeerLostError", 1]
        if (engine, scenario) == ("mpi", "frozen"):
            written = [path.read_text() for path in tmp_path.glob("*.json")]
            assert any('["PeerLostError", 1]' in text for text in written)
        assert (processes[0].returncode != 0) == (engine == "mpi")
    assert set(Path("/dev/shm").glob("*thinwire*")) == files_before


def measure_engine_traffic(rank, engine):
    """Returns the engine, the bytes sent through PyTorch, and each shared arena's resident KiB."""
    carried = []
    if engine == "torch":
        dist.init_process_group("gloo")
        send = dist.ProcessGroup.send
        dist.ProcessGroup.send = lambda self, xs, *rest: (
            carried.append(xs[0].nbytes) or send(self, xs, *rest)
        )
    with tw.init(engine=engine) as group:
        group.barrier()  # Each rank then knows that the other accepts payloads through the engine.
        group.all_reduce(np.ones(2**20, np.float32))
        mapped = Path("/proc/self/smaps").read_text().split("/memfd:thinwire")[1:]
        resident = [int(area.split("Rss:")[1].split()[0]) for area in mapped]
    return group.engine, sum(carried), resident


def test_payloads_travel_through_the_chosen_engine():
    assert in_processes(2, measure_engine_traffic, "tcp")[0] == ("tcp", 0, [])
    assert in_processes(2, measure_engine_traffic, "torch")[0] == ("torch", 2**22, [])
    engine, _, resident = in_processes(2, measure_engine_traffic, "auto")[0]
    assert engine == "shm"
    assert len(resident) == 2  # Its own arena and its peer's, in KiB.
    assert min(resident) >= 256


def join_with(rank, options):
    with tw.init(**options[rank]) as group:
        group.barrier()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([{"engine": "tcp"}, {"engine": "shm"}], "has the engine"),
        ([{"ranks_per_host": 1}, {}], "with 1 ranks per host"),
    ],
)
def test_ranks_that_join_with_different_options_all_raise_a_mismatch(options, message):
    with Job(2) as processes:
        for rank in (0, 1):
            processes.start(rank, join_with, options)
        for rank in (0, 1):
            with pytest.raises(tw.MismatchError, match=message):
                processes.result(rank)


def test_an_unavailable_engine_says_how_to_get_it():
    with pytest.raises(ValueError, match="init_process_group"):
        tw.init(engine="torch")
    with pytest.raises(ValueError, match="did you mean 'mpi'"):
        tw.init(engine="mip")
    if not tw.has_mpi():
        with pytest.raises(ValueError, match="apt install"):
            tw.init(engine="mpi")


@needs_mpi
@pytest.mark.parametrize(("asked", "picked"), [("auto", "mpi"), ("shm", "shm")])
def test_under_mpirun_the_engine_is_mpi_unless_another_is_chosen(asked, picked, tmp_path):
    found = reports(asked, 2, "leaving_early", tmp_path, launcher="mpi")
    assert found == [{"engine": picked, "outcome": True}] * 2


@needs_mpi
@pytest.mark.parametrize(
    ("program", "status"),
    [("with thinwire.init(): exit(0)", 0), ("time.sleep(1000 / thinwire.init().rank)", 1)],
)
def test_mpirun_learns_how_a_rank_ended(program, status):
    command = [
        *MPIRUN.split(),
        "-n",
        "2",
        sys.executable,
        "-c",
        f"import time, thinwire\n{program}",
    ]
    with run_processes([(command, {})]) as [process]:
        assert process.wait(DEADLINE) == status


@needs_mpi
@pytest.mark.skipif(not (ROOT / "build/examples/cpp/sharded").exists(), reason="it is not built")
def test_the_cpp_example_under_mpirun():
    command = [*MPIRUN.split(), "-n", "3", ROOT / "build/examples/cpp/sharded"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=True)
    assert output.stdout.count("over mpi") == 3


SUM_OF_RANKS = """
import numpy, thinwire
group = thinwire.init()
exit(int(group.all_reduce(numpy.array(group.rank + 1))))
"""


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_NNODES": "1", "SLURM_JOB_ID": str(os.getpid())},
        {"SLURM_STEP_NODELIST": "127.0.0.[1-3,7],login", "MASTER_PORT": None},
        {"SLURM_JOB_NODELIST": "unused[1-3]", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": None},
    ],
)
def test_a_job_forms_from_slurms_variables(variables):
    shared = {name: value or str(free_port()) for name, value in variables.items()}
    shared |= {"SLURM_NTASKS": "3", "SLURM_STEP_ID": "0", "SLURM_JOB_NAME": "test"}
    command = [sys.executable, "-c", SUM_OF_RANKS]
    with run_processes(
        [(command, shared | {"SLURM_PROCID": str(rank)}) for rank in range(3)]
    ) as ranks:
        assert [rank.wait(DEADLINE) for rank in ranks] == [6] * 3


def test_a_slurm_batch_script_is_a_job_of_one_rank(monkeypatch):
    for name, value in {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_NAME": "x"}.items():
        monkeypatch.setenv(name, value)
    with tw.init(timeout=5) as group:
        assert group.size == 1
