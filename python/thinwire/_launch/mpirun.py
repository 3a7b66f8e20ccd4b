"""Starts ranks under Open MPI, also on simulated hosts, so that benchmarks can include MPI."""

import contextlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from thinwire._launch.hosts import Hosts
from thinwire._launch.processes import threads_per_rank

_PROBE_SECONDS = 30


@contextlib.contextmanager
def command_prefix(ranks: int, hosts: Hosts | None) -> Iterator[list[str] | None]:
    """Yields the prefix that runs a command under mpirun, or None if MPI cannot be used."""
    if shutil.which("mpirun") is None:
        yield None
        return
    with tempfile.TemporaryDirectory() as folder:
        prefix = _build_prefix(ranks, hosts, Path(folder))
        if failure := _probe(prefix):
            print(f"MPI is left out: {failure}", file=sys.stderr)
        yield None if failure else prefix


def _probe(prefix: list[str]) -> str | None:
    """Starts a test job, and returns why MPI cannot be used, or None if it works."""
    if importlib.util.find_spec("mpi4py") is None:
        return "it needs mpi4py"
    test_job = [*prefix, sys.executable, "-c", "from mpi4py import MPI; MPI.COMM_WORLD.Barrier()"]
    try:
        subprocess.run(
            test_job,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=_PROBE_SECONDS,
        )
    except subprocess.SubprocessError:
        return "mpirun is not Open MPI 4's, or cannot start ranks here"
    return None


def _build_prefix(ranks: int, hosts: Hosts | None, folder: Path) -> list[str]:
    interface = hosts.INTERFACE if hosts else "lo"
    variables = [
        # The ranks must take these values from MPI's own variables.
        *("-u", "RANK", "-u", "WORLD_SIZE", "-u", "LOCAL_WORLD_SIZE"),
        f"MASTER_ADDR={hosts.address(0) if hosts else '127.0.0.1'}",
        f"GLOO_SOCKET_IFNAME={interface}",
        f"OMP_NUM_THREADS={os.environ.get('OMP_NUM_THREADS', threads_per_rank(ranks))}",
        f"TMPDIR={folder}",
    ]
    options = {
        "pml": "ob1",
        "btl": "self,tcp" if hosts else "self,vader",
        "btl_tcp_if_include": interface,
        "oob_tcp_if_include": interface,
        "mpi_yield_when_idle": int(ranks > len(os.sched_getaffinity(0))),
    }
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    if hosts:
        command += ["--host", ",".join(map(hosts.address, range(ranks)))]
        options |= {
            "plm_rsh_agent": str(_write_ssh_replacement(hosts, folder)),
            "plm_rsh_no_tree_spawn": 1,
            "orte_leave_session_attached": 1,  # Keeps MPI's daemons in our process group.
        }
    for name, value in options.items():
        command += ["--mca", name, str(value)]
    command = ["env", *variables, *command, "-n", str(ranks)]
    return hosts.command(0, command) if hosts else command


def _write_ssh_replacement(hosts: Hosts, folder: Path) -> Path:
    """Writes a script that mpirun uses instead of ssh to enter a simulated host.

    The hosts share a hostname and a disk, so the script gives each daemon its own TMPDIR.
    """
    lines = ["#!/bin/sh", "host=$1; shift", 'export TMPDIR="$TMPDIR/$host"', 'mkdir -p "$TMPDIR"']
    for index in range(hosts.count):
        shell = shlex.join(hosts.command(index, ["sh", "-c"], from_host=True))
        lines.append(f'[ "$host" = {hosts.address(index)} ] && exec {shell} "$*"')
    script = folder / "enter"
    script.write_text("\n".join(lines) + "\n")
    script.chmod(0o700)
    return script
