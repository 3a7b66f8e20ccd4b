"""Runs a function on every rank of a job on this machine. All benchmarks start their ranks here."""

import contextlib
import importlib
import json
import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import thinwire as tw
from thinwire import _core
from thinwire._base.units import parse_rate
from thinwire._launch import mpirun, process_group
from thinwire._launch.hosts import Hosts
from thinwire._launch.processes import launch

Event: TypeAlias = dict[str, Any]
_T = TypeVar("_T")

imports: list[str] = []
"""The modules that every rank imports first, because they register codecs."""


def capped_hosts(link: str, count: int = 2) -> Hosts:
    """Returns ``count`` simulated hosts, each with a link capped at a rate such as "100mbit"."""
    return Hosts(count, parse_rate(link))


def run(
    function: Callable[..., _T],
    *arguments: object,
    hosts: Hosts | None = None,
    ranks: int | None = None,
    servers: int = 0,
    engine: str = "shm",
    backend: str | None = None,
    cores: Literal["share", "pin", "default"] = "share",
    mpi: bool = False,
    on_event: Callable[[Event], None] | None = None,
) -> _T:
    """Calls ``function(group, *arguments)`` on each rank, in a process of its own.

    Args:
        function: A function at the top level of a module or of the running script. The ranks import
            it by name.
        arguments: Values that can be pickled.
        hosts: Where the ranks run, or None for loopback. They are closed afterwards.
        ranks: The number of ranks. The default is one on each host, or 2 on loopback.
        servers: How many of the hosts are dedicated parameter servers.
        engine: The engine of ``group``.
        backend: If given, ``torch.distributed`` is initialised with this backend.
        cores: How ranks divide the CPU, since each simulated host sees the whole machine. "share"
            limits each rank to its share of the threads, "pin" also binds it to its own cores, and
            "default" does neither.
        mpi: Whether to start the ranks under mpirun, if that works here.
        on_event: Receives what rank 0 passes to `emit`. Other output then goes to standard error.
            Without it, what rank 0 prints goes to standard output.

    Returns:
        Rank 0's result.

    Raises:
        SystemExit: A rank failed. The exit status is that rank's.
    """

    def on_output(rank: int, line: bytes) -> None:
        text = line.decode(errors="replace")
        if on_event and text.startswith('{"event"'):
            on_event(json.loads(text)["event"])
        elif on_event:
            print(f"[{rank}] {text}", end="", file=sys.stderr)
        elif rank == 0:
            print(text, end="", flush=True)

    ranks = ranks or (hosts.count - servers if hosts else 2)
    module = Path(sys.argv[0]).stem if function.__module__ == "__main__" else function.__module__
    modules = [*imports, module]
    job = (sys.path, modules, function.__name__, pickle.dumps(arguments), engine, backend, cores)
    with (
        hosts or contextlib.nullcontext(),
        tempfile.TemporaryDirectory() as folder,
        mpirun.command_prefix(ranks, hosts) if mpi else contextlib.nullcontext() as mpi_prefix,
    ):
        Path(folder, "job").write_bytes(pickle.dumps(job))
        if status := launch(
            [*(mpi_prefix or []), sys.executable, "-m", __name__, folder],
            1 if mpi_prefix else ranks,
            hosts=None if mpi_prefix else hosts,
            servers=servers,
            # PyTorch would warn that the simulated hosts have no names.
            environment={"TORCH_CPP_LOG_LEVEL": "ERROR"},
            on_output=on_output,
        ):
            sys.exit(status)
        result: _T = pickle.loads(Path(folder, "result").read_bytes())
    return result


def emit(event: Event) -> None:
    """On rank 0, passes ``event`` to the caller of `run` as JSON. Elsewhere it does nothing."""
    print(json.dumps({"event": event}), flush=True)


def record(name: str, value: object) -> None:
    """On rank 0, adds a figure to the file that ``./run gpu`` collects them from."""
    if (path := os.environ.get("THINWIRE_TEST_FIGURES")) and _core.launched_rank() == 0:
        with Path(path).open("a") as figures:
            print(json.dumps({name: value}), file=figures)


def _run_rank(folder: Path) -> None:
    """Runs the job that `run` pickled into ``folder``. Rank 0 writes its result there."""
    job = pickle.loads((folder / "job").read_bytes())
    sys.path[:], modules, name, arguments, engine, backend, cores = job
    rank, threads = _core.launched_rank(), int(os.environ["OMP_NUM_THREADS"])
    allowed = sorted(os.sched_getaffinity(0))
    if cores != "default":
        tw.set_num_threads(threads)
    if cores == "pin" and threads * _core.launched_size() <= len(allowed):
        os.sched_setaffinity(0, allowed[threads * rank :][:threads])  # Later threads inherit it.
    logging.getLogger("thinwire.progress").setLevel(logging.WARNING)  # Benchmarks print their own.
    function = getattr([importlib.import_module(module) for module in modules][-1], name)
    if backend == "nccl":
        process_group.assign_gpu(rank)
    with tw.init(engine=engine) as group, contextlib.redirect_stdout(None if rank else sys.stdout):
        if backend and (failure := process_group.join(group, backend)):
            sys.exit(f"PyTorch's ranks cannot connect: {failure}")
        result = function(group, *pickle.loads(arguments))  # They may need that sys.path.
        if backend:
            process_group.leave()
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]))
