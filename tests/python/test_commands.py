"""``thinwire run``, ``thinwire demo`` and the examples, as a user starts them."""

import contextlib
import io
import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import thinwire as tw
from ranks import DEADLINE, eventually, free_port, in_processes, job_variables, thinwire
from thinwire._cli import main

ROOT = Path(__file__).parents[2]
# `thinwire run`, with the timeouts for ending a job cut to a tenth.
RUN_WITH_SHORT_TIMEOUTS = [
    sys.executable,
    "-c",
    "from thinwire._cli import main; from thinwire._launch import processes as p; "
    "p._FAILURE_GRACE_SECONDS /= 10; p._KILL_GRACE_SECONDS /= 10; raise SystemExit(main())",
    "run",
]


pytestmark = pytest.mark.usefixtures("temporary_cwd")


def write_script(source):
    Path("job.py").write_text(textwrap.dedent(source))
    return "job.py"


def test_output_is_prefixed_line_by_line_and_arguments_pass_through():
    job = write_script("""
        import os, sys
        print(os.environ["RANK"], os.environ["WORLD_SIZE"], *sys.argv[1:])
        sys.stderr.buffer.write(b"caf\\xe9, unfinished")
    """)
    done = thinwire("run", "-n", 2, job, "-n", "--help")
    assert done.returncode == 0
    assert sorted(done.stdout.splitlines()) == ["[0] 0 2 -n --help", "[1] 1 2 -n --help"]
    assert sorted(done.stderr.splitlines()) == [rf"[{rank}] caf\xe9, unfinished" for rank in (0, 1)]


def test_a_progress_bar_leaves_no_empty_lines():
    job = write_script(r"print('start\n\r 50%\r100%')")
    assert thinwire("run", "-n", 1, job).stdout.splitlines() == [
        "[0] start",
        "[0]  50%",
        "[0] 100%",
    ]


def test_a_slow_reader_loses_nothing():
    job = write_script("for number in range(1500): print(f'{number:60}')")
    with subprocess.Popen(
        [*RUN_WITH_SHORT_TIMEOUTS, "-n", "1", job], stdout=subprocess.PIPE
    ) as launcher:
        time.sleep(1.5)
        assert len(launcher.communicate(timeout=DEADLINE)[0].splitlines()) == 1500


def is_alive(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False


@pytest.fixture
def signal_ignoring_job():
    """Starts two ranks that ignore SIGTERM and SIGINT, each with a child process.

    Yields the launcher and the ids of those four processes.
    """
    job = write_script("""
        import os, signal, subprocess, sys, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
        print(os.getpid(), subprocess.Popen(["sleep", "100"]).pid)
        time.sleep(100)
    """)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*RUN_WITH_SHORT_TIMEOUTS, "-n", "2", job], **pipes) as launcher:
        try:
            lines = sorted(launcher.stdout.readline() for _ in range(2))
            yield launcher, [int(pid) for line in lines for pid in line.split()[1:]]
        finally:
            launcher.kill()


@pytest.mark.parametrize(
    ("signum", "status", "report"),
    [(signal.SIGUSR1, 7, "exited with status 7"), (signal.SIGKILL, 137, "was ended by signal 9")],
)
def test_one_failure_stops_every_rank_even_a_frozen_one(
    signal_ignoring_job, signum, status, report
):
    launcher, pids = signal_ignoring_job
    os.kill(pids[0], signal.SIGSTOP)
    os.kill(pids[2], signum)
    assert launcher.wait(DEADLINE) == status
    assert f"rank 1 {report}" in launcher.stderr.read()
    eventually(lambda: not any(map(is_alive, pids)))


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_orphans_however_the_launcher_ends(signal_ignoring_job, signum):
    launcher, pids = signal_ignoring_job
    assert all(map(is_alive, pids))
    launcher.send_signal(signum)
    assert launcher.wait(DEADLINE) in (128 + signum, -signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, pids)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run -n 2 absent.py", "no script or program 'absent.py'"),
        ("run -n 0 x.py", "from 1 up"),
        ("run -n 2 --link fast x.py", "a rate looks like"),
        ("demo --codec edn2", "did you mean 'eden2'"),
        ("demo --text absent.txt", "No such file"),
        ("demo --text /dev/null", "at least 2000"),
        ("demo --plot absent/plot.png", "no folder"),
        ("demo -n 1", "at least 2 ranks"),
    ],
)
def test_bad_run_and_demo_arguments_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("namespaces")
def test_a_mismatch_is_reported_even_behind_seconds_of_queued_data():
    job = write_script("""
        import numpy as np, thinwire as tw
        with tw.init() as group:
            group.broadcast(np.ones(50_000, np.float32), async_op=True)
            try:
                group.all_reduce(np.ones(group.rank + 1))
            except tw.MismatchError:
                print("told")
    """)
    done = thinwire("run", "-n", 2, "--link", "1mbit", job)
    assert done.stdout.count("told") == 2, done.stderr


def test_the_numpy_example():
    done = thinwire("run", "-n", 3, ROOT / "examples/average.py")
    assert done.stdout.count("mean 1.00") == 3, done.stderr


def test_the_ddp_example_learns():
    done = thinwire("run", "-n", 2, ROOT / "examples/ddp.py")
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[-1] < losses[0] / 20


def run_example(rank, name):
    """Runs an example in a forked rank, which has PyTorch loaded. Returns the printed losses."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return [float(loss) for loss in re.findall(r"loss (\S+),", output.getvalue())]


def test_the_fsdp_example_learns():
    done = thinwire("run", "-n", 2, ROOT / "examples/fsdp.py")
    assert done.returncode == 0, done.stderr  # Only a whole process shows a crash at exit.
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", done.stdout)]
    assert losses[-1] < losses[0] / 2


def test_the_pipeline_example_learns_on_two_stages_of_two_replicas():
    losses = in_processes(4, run_example, "pipeline.py")[1]
    assert losses[0] > 5 > 3.2 > losses[-1]


@pytest.mark.skipif(not (ROOT / "build/CMakeCache.txt").exists(), reason="needs ./run's build")
def test_the_cpp_example_against_the_installed_library(tmp_path):
    shutil.copytree(ROOT / "examples/cpp", "source")
    for command in (
        ["--install", ROOT / "build", "--prefix", "prefix", "--component", "Unspecified"],
        ["-S", "source", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix"],
        ["--build", "build"],
    ):
        subprocess.run(["cmake", *command], check=True, timeout=DEADLINE)
    done = thinwire("run", "-n", 3, "build/all_reduce")
    assert done.stdout.count("the mean over 3 ranks is 2\n") == 3, done.stderr


def demo_rows(done):
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"(\d+) ms +([\d.]+) MB +[\d.]+ s +([\d.]+)", done.stdout)
    return [[float(figure) for figure in row] for row in rows]


@pytest.mark.usefixtures("namespaces")
def test_the_demo_over_a_capped_link():
    done = thinwire("demo", "--steps", 3, "--plot")
    (step, sent, loss), (_, our_sent, our_loss) = demo_rows(done)
    assert step > 0.9 * sent * 8 / 100 * 1000  # No faster than the cap allows.
    assert sent == pytest.approx(13.3, rel=0.05)
    assert our_sent < sent / 13
    assert our_loss == pytest.approx(loss, rel=0.05)
    assert Path("thinwire-demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("namespaces")
def test_the_demos_race_for_a_time():
    done = thinwire("demo", "--seconds", 1, "--link", "50mbit")
    plain, coded, averaged, ours = (sent for _, sent, _ in demo_rows(done))
    assert plain == pytest.approx(13.3, rel=0.05)
    assert averaged == pytest.approx(plain / 100, abs=0.02)
    assert max(coded, ours) < plain / 3
    assert demo_rows(done)[-1][-1] < 3  # A model that knows nothing has 5.5.


@pytest.mark.usefixtures("namespaces")
def test_emulated_hosts_do_not_look_for_the_model_hub(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    Path("show.py").write_text("import os; print(os.environ.get('HF_HUB_OFFLINE'))")
    assert thinwire("run", "-n", 1, "--link", "1gbit", "show.py").stdout.split()[-1] == "1"
    assert thinwire("run", "-n", 1, "show.py").stdout.split()[-1] == "None"


def test_the_demo_on_own_text_where_namespaces_are_forbidden(tmp_path):
    unshare = tmp_path / "unshare"
    unshare.write_text("#!/bin/sh\necho 'Operation not permitted' >&2\nexit 1\n")
    unshare.chmod(0o755)
    Path("own.txt").write_text("Съешь ещё булок.\r\n" * 100, encoding="utf-16")
    path = f"{tmp_path}:{os.environ['PATH']}"
    done = thinwire("demo", "--steps", 8, "--text", "own.txt", "--codec", "int8", PATH=path)
    assert "cannot be capped here" in done.stdout
    assert "Operation not permitted" in done.stdout
    assert all(loss < 2.5 for _, _, loss in demo_rows(done))
    (_, plain, _), (_, ours, _) = demo_rows(done)
    assert plain == pytest.approx(13.3, rel=0.05)  # Other tests' traffic is on loopback too.
    assert ours == pytest.approx(plain / 4, rel=0.1)


def test_the_help_imports_no_large_library():
    modules = thinwire("--help", PYTHONPROFILEIMPORTTIME="1").stderr.split()
    assert "numpy" in modules
    assert not {"torch", "matplotlib", "rich", "safetensors", "ml_dtypes"} & set(modules)


def test_secrets_are_random_and_a_weak_one_is_refused():
    first, second = (thinwire("secret").stdout for _ in range(2))
    assert re.fullmatch(r"[0-9a-f]{64}\n", first)
    assert first != second
    done = thinwire("peer", "a-run", "--listen", "127.0.0.1:0", THINWIRE_SECRET="password")
    assert (done.returncode, "too weak" in done.stderr) == (2, True)


def test_ranks_get_the_secret():
    job = write_script("import os; print(os.environ['THINWIRE_SECRET'])")
    assert thinwire("run", "-n", 1, job, THINWIRE_SECRET="the same").stdout == "[0] the same\n"


def test_info_describes_the_build_outside_a_job():
    facts = dict(re.split(" {2,}", line) for line in thinwire("info").stdout.splitlines())
    assert (facts["version"], facts["instruction set"]) == (tw.__version__, tw.instruction_set())
    assert ("mpi" in facts["engines"]) == tw.has_mpi()
    assert facts["cuda"].startswith("built") == tw.has_cuda()


@pytest.mark.usefixtures("namespaces")
def test_info_reports_every_rank_of_a_job():
    done = thinwire("run", "-n", 3, "--link", "1gbit", "-m", "thinwire", "info")
    assert done.stdout.count(tw.instruction_set()) == 3, done.stderr
    assert "All 3 ranks reach each other" in done.stdout
    done = thinwire("run", "-n", 2, "-m", "thinwire", "info", "--json")
    ranks = json.loads(done.stdout.replace("[0] ", ""))
    assert [rank["version"] for rank in ranks] == [tw.__version__] * 2


def test_info_names_a_rank_that_is_missing():
    done = thinwire("info", "--timeout", 0.5, **job_variables(0, 2, free_port()))
    assert (done.returncode, "for rank 1 to join" in done.stderr) == (1, True)
