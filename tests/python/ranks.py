"""Ways to run one function as every rank of a job."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import socket
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import thinwire as tw

DEADLINE = 120
THINWIRE = [sys.executable, "-m", "thinwire"]

# Forking from a server that has imported PyTorch saves each rank several seconds.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    [
        "hypothesis",
        "pytest",
        "thinwire._cli",
        "thinwire.torch",
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.pipelining",
    ]
)
# A rank imports this module first, so its garbage collector skips all that the server imported.
gc.freeze()


def normal(shape, seed, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def squared_error(got, exact):
    """Returns the squared error of ``got``, relative to the squared norm of ``exact``."""
    got, exact = np.asarray(got, np.float64), np.asarray(exact, np.float64)
    return np.square(got - exact).sum() / np.square(exact).sum()


# A port stays free until a rank opens it: these ports are below the kernel's ephemeral range, and
# each pytest-xdist worker has its own block of them.
_PORTS_PER_WORKER = 200
_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_ports_taken = itertools.count(os.getpid())


def free_port():
    for taken in itertools.islice(_ports_taken, _PORTS_PER_WORKER):
        port = 10_000 + _worker * _PORTS_PER_WORKER + taken % _PORTS_PER_WORKER
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("all of this worker's ports are in use")


def job_variables(rank, size, port, host="127.0.0.1"):
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
    }


def add_ranks(rank, options=None):
    """Joins the job, and returns the sum of ``rank + 1`` over all ranks."""
    with tw.init(**options or {}) as group:
        assert group.rank == rank
        return int(group.all_reduce(np.array(rank + 1)))


def in_threads(size, body, **options):
    """Runs ``body(group)`` on each rank of an in-process group, and returns the results."""

    def run(group):
        with group:
            return body(group)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, tw.local_groups(size, timeout=DEADLINE, **options)))


def in_processes(size, body, *arguments):
    """Runs ``body(rank, *arguments)`` in one process per rank, and returns the results.

    Each process gets the environment variables of a job, but has not joined a group yet.
    """
    with Job(size) as job:
        for rank in range(size):
            job.start(rank, body, *arguments)
        return [job.result(rank) for rank in range(size)]


def thinwire(*arguments, timeout=DEADLINE, **variables):
    """Runs the ``thinwire`` command in a subprocess, with extra environment ``variables``."""
    command = [*THINWIRE, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, env=os.environ | variables
    )


class Job:
    """The processes of one job, which a test starts one by one. Leaving the block kills them."""

    def __init__(self, size):
        self.size = size
        self.port = free_port()
        self._started = {}

    def start(self, name, body, *arguments, **variables):
        """Runs ``body(rank, *arguments)`` in a new process with extra environment ``variables``.

        ``name`` identifies the process. It is also the rank, unless ``variables`` sets RANK.
        """
        variables = job_variables(name, self.size, self.port) | variables
        ours, theirs = _processes.Pipe()
        process = _processes.Process(target=_run_rank, args=(theirs, variables, body, arguments))
        process.start()
        theirs.close()
        self._started[name] = process, ours

    def pid(self, name):
        return self._started[name][0].pid

    def receive(self, name):
        """Returns the next value that the rank passed to ``send_to_test``, or else its result.

        If the rank raised an exception, this method raises it again.
        """
        pipe = self._started[name][1]
        assert pipe.poll(DEADLINE), f"rank {name} hangs"
        value, failure = pipe.recv()
        if failure:
            value.add_note(failure) if hasattr(value, "add_note") else print(failure)
            raise value
        return value

    result = receive

    def receive_pending(self, name):
        """Returns all the values that the rank has sent so far, without waiting."""
        return [self.receive(name) for _ in iter(self._started[name][1].poll, False)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, _ in self._started.values():
            process.kill()
        for process, pipe in self._started.values():
            process.join()
            pipe.close()


_to_parent = None


def send_to_test(value=None):
    """Sends ``value`` from a rank to the test process, which reads it with ``Job.receive``."""
    _to_parent.send((value, None))


def _run_rank(pipe, variables, body, arguments):
    global _to_parent
    _to_parent = pipe
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    try:
        send_to_test(body(int(variables["RANK"]), *arguments))
    except BaseException as error:
        sendable = error if isinstance(error, Exception) else RuntimeError(repr(error))
        pipe.send((sendable, traceback.format_exc()))


def eventually(condition):
    """Polls ``condition`` until it returns a true value, and returns that value."""
    deadline = time.monotonic() + DEADLINE / 4
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value
