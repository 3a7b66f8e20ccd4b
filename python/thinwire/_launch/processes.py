"""Starts the ranks of a job on this machine, and ensures that none outlives the job."""

import contextlib
import functools
import os
import queue
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, TypeAlias

from thinwire._launch.hosts import Hosts

Sink: TypeAlias = Callable[[int, bytes], None]
"""Takes a rank and one line of its output."""

_FAILURE_GRACE_SECONDS = 1.0
"""Seconds that the other ranks get to detect a failure themselves and report it."""
_KILL_GRACE_SECONDS = 3.0
"""Seconds between the termination signal and SIGKILL."""
_MAX_LINE_BYTES = 1 << 16
_MAX_PIPE_BYTES = 1 << 20


def launch(
    command: Sequence[str],
    ranks: int,
    *,
    hosts: Hosts | None = None,
    environment: Mapping[str, str] | None = None,
    on_output: Sink | None = None,
    servers: int = 0,
    keep_going: bool = False,
) -> int:
    """Runs ``command`` once for each rank, and returns the first failure's exit status, or 0.

    ``servers`` parameter servers are started too, on the last hosts. With ``keep_going``, only a
    server's failure stops the job.
    """
    events: queue.SimpleQueue[tuple[int | None, int]] = queue.SimpleQueue()
    per_host = ranks // (hosts.count - servers) if hosts else ranks
    with (
        _reserved_port() as port,
        _reserved_port() as store_port,
        _Job(events) as job,
        _queue_signals(events),
    ):
        shared = _job_environment(ranks, per_host, port, hosts) | dict(environment or {})
        store = f"{shared['MASTER_ADDR']}:{store_port}"
        if servers:
            shared |= {"THINWIRE_SERVERS": str(servers), "THINWIRE_STORE": store}
        for rank in range(ranks + servers):
            host, local_rank = divmod(rank, per_host)
            program = command
            if rank >= ranks:
                host, local_rank = ranks // per_host + rank - ranks, 0
                program = [sys.executable, "-m", "thinwire", "serve", store, f"--workers={ranks}"]
                program += [f"--servers={servers}", f"--index={rank - ranks}"]
            per_rank = {"RANK": str(rank), "LOCAL_RANK": str(local_rank)}
            job.start(
                hosts.command(host, program) if hosts else program, shared | per_rank, on_output
            )
        return _supervise(job, events, ranks, keep_going)


def threads_per_rank(ranks: int) -> int:
    """Returns each rank's share of this machine's cores."""
    return max(1, len(os.sched_getaffinity(0)) // ranks)


def _supervise(
    job: "_Job", events: "queue.SimpleQueue[tuple[int | None, int]]", ranks: int, keep_going: bool
) -> int:
    """Waits for the ranks to exit, stops the job on a failure or signal, and returns its status.

    An event is ``(rank, exit status)``, or ``(None, signal number)`` if the launcher was signalled.
    """
    running, exit_status = set(range(ranks)), 0
    while running:
        source, status = events.get()
        if source is None:
            job.stop(signal.Signals(status))
            return 128 + status
        running.discard(source)
        if status == 0:
            continue
        exit_status = exit_status or (status if status > 0 else 128 - status)
        if keep_going and source < ranks:
            job.log(f"rank {source} {_describe_exit(status)}")
            continue
        job.log(f"rank {source} {_describe_exit(status)}; stopping the job")
        job.wait(_FAILURE_GRACE_SECONDS)
        job.stop(signal.SIGTERM)
        return exit_status
    job.wait(_FAILURE_GRACE_SECONDS)  # Servers exit by themselves if a worker ever used them.
    return exit_status


class _Job:
    """The ranks' processes, in a separate process group that also contains their children."""

    def __init__(self, events: "queue.SimpleQueue[tuple[int | None, int]]") -> None:
        self._events = events
        self._waiters: list[threading.Thread] = []
        self._writers: list[threading.Thread] = []
        self._finished = threading.Event()
        self._stdout, self._stderr = _SharedStream(sys.stdout), _SharedStream(sys.stderr)
        # The group leader kills the group when its stdin closes, which happens even if the launcher
        # is killed.
        self._leader = subprocess.Popen(
            ["sh", "-c", "trap '' HUP INT TERM; read _; kill -KILL 0"],
            stdin=subprocess.PIPE,
            preexec_fn=os.setpgrp,
        )

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], on_output: Sink | None
    ) -> None:
        rank = len(self._waiters)
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=functools.partial(os.setpgid, 0, self._leader.pid),
        )
        assert process.stdout is not None
        assert process.stderr is not None
        self._waiters.append(_start_thread(lambda: self._events.put((rank, process.wait()))))
        for pipe, sink in (
            (process.stdout, on_output or self._stdout.write_line),
            (process.stderr, self._stderr.write_line),
        ):
            copy = functools.partial(_copy_lines, pipe, self._finished, rank, sink)
            self._writers.append(_start_thread(copy))

    def log(self, message: str) -> None:
        """Writes to stderr from a new thread, because the reader of that stream may be slow."""
        self._writers.append(_start_thread(lambda: self._stderr.write(f"thinwire: {message}\n")))

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for waiter in self._waiters:
            waiter.join(max(0, deadline - time.monotonic()))

    def stop(self, request: signal.Signals) -> None:
        # A stopped process cannot handle the signal until it is continued.
        for number in (request, signal.SIGCONT):
            os.killpg(self._leader.pid, number)
        self.wait(_KILL_GRACE_SECONDS)

    def __enter__(self) -> "_Job":
        return self

    def __exit__(self, *_: object) -> None:
        os.killpg(self._leader.pid, signal.SIGKILL)
        self._leader.communicate()
        self.wait(_KILL_GRACE_SECONDS)
        self._finished.set()
        for writer in self._writers:
            writer.join()


_INHERITED_VARIABLES = ("THINWIRE_SECRET", "THINWIRE_TRACE")


def _job_environment(ranks: int, per_host: int, port: int, hosts: Hosts | None) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        # Drop the variables that describe an enclosing job.
        if not name.startswith(("TORCHELASTIC_", "THINWIRE_")) or name in _INHERITED_VARIABLES
    }
    defaults = {
        "OMP_NUM_THREADS": str(threads_per_rank(ranks)),
        "PYTHONUNBUFFERED": "1",
    }
    if hosts:  # They cannot reach the hub, whose client would retry each file for half a minute.
        defaults["HF_HUB_OFFLINE"] = "1"
    job = {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(per_host),
        "MASTER_ADDR": hosts.address(0) if hosts else "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": hosts.INTERFACE if hosts else "lo",
        "THINWIRE_TOKEN": secrets.token_hex(32),
    }
    return defaults | inherited | job


@contextlib.contextmanager
def _reserved_port() -> Iterator[int]:
    """Reserves a port by binding without listening.

    Rank 0 can still bind the port, but the system does not assign it to anyone else.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextlib.contextmanager
def _queue_signals(events: "queue.SimpleQueue[tuple[int | None, int]]") -> Iterator[None]:
    """Puts termination signals on ``events`` instead of acting on them."""
    previous = {
        number: signal.signal(number, lambda number, _: events.put((None, number)))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN  # nohup
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _copy_lines(pipe: IO[bytes], finished: threading.Event, rank: int, sink: Sink) -> None:
    partial = b""
    for data in _read_chunks(pipe, finished):
        # A carriage return also ends a line, so that progress bars update.
        *lines, partial = (partial + data).splitlines(keepends=True)
        if partial.endswith((b"\n", b"\r")):
            lines, partial = [*lines, partial], b""
        elif len(partial) >= _MAX_LINE_BYTES:
            lines, partial = [*lines, partial + b"\n"], b""
        for line in lines:
            if line != b"\r":  # A progress bar begins with one, which would show as an empty line.
                sink(rank, line)
    if partial:
        sink(rank, partial + b"\n")


def _read_chunks(pipe: IO[bytes], finished: threading.Event) -> Iterator[bytes]:
    """Yields data until the pipe closes, or until one read after the job has finished.

    A process that left the job's process group could keep the pipe open indefinitely.
    """
    with pipe, selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        last = False
        while not last:
            last = finished.is_set()
            if selector.select(0 if last else 0.5):
                if not (data := os.read(pipe.fileno(), _MAX_PIPE_BYTES)):
                    return
                yield data


class _SharedStream:
    """An output stream that several threads can write to."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._lock = threading.Lock()

    def write(self, text: str) -> None:
        # Ignore a closed reader and keep draining: a rank whose pipe fills up would hang.
        with self._lock, contextlib.suppress(BrokenPipeError):
            self._stream.write(text)
            self._stream.flush()

    def write_line(self, rank: int, line: bytes) -> None:
        encoding = getattr(self._stream, "encoding", "utf-8")
        self.write(f"[{rank}] {line.decode(encoding, 'backslashreplace')}")


def _describe_exit(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread
