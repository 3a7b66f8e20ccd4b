"""The engine "torch": chunks travel by a process group's own sends and receives."""

import atexit
import collections
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from thinwire import _core, _group

_Started: TypeAlias = "queue.SimpleQueue[tuple[_core.Errand, Any] | None]"

_FIRST_TAG = 0x7457_0000  # Far from those that people choose.
_carriers: collections.Counter[str] = collections.Counter()
_threads: list[threading.Thread] = []


def check_backend(process_group: dist.ProcessGroup) -> None:
    backend = dist.get_backend(process_group)
    if "cpu" not in dist.BackendConfig(backend).device_backend_map:
        raise ValueError(
            f"tensors are on the CPU, which {backend} cannot carry: initialise torch.distributed "
            "with a backend for it too, as in 'cpu:gloo,cuda:nccl', or use the engine 'auto'"
        )


def serve(errands: _core.Errands, process_group: dist.ProcessGroup) -> None:
    """Carries out the errands on threads of its own, until their group has closed."""
    _carriers[process_group.group_name] += 1
    tag = _FIRST_TAG + _carriers[process_group.group_name]
    _start(lambda: _dispatch(errands, process_group, tag))


def _dispatch(errands: _core.Errands, process_group: dist.ProcessGroup, tag: int) -> None:
    # Gloo says that a transfer has ended only to a thread that waits for it. So each peer and
    # direction gets one, and a slow peer holds up no other.
    lines: dict[tuple[int, bool], _Started] = {}
    while batch := errands.take():
        for errand in batch:
            if (line := (errand.peer, errand.sending)) not in lines:
                started = lines[line] = queue.SimpleQueue()
                _start(lambda started=started: _report(errands, started))  # type: ignore[misc]
            transfer = process_group.send if errand.sending else process_group.recv
            try:
                lines[line].put(
                    (errand, transfer([torch.from_numpy(errand.body())], errand.peer, tag))
                )
            except RuntimeError as error:
                errands.report(errand, _explain(error))
    for started in lines.values():
        started.put(None)


def _report(errands: _core.Errands, started: _Started) -> None:
    for errand, work in iter(started.get, None):
        try:
            work.wait()
        except RuntimeError as error:
            errands.report(errand, _explain(error))
        else:
            errands.report(errand, None)


def _explain(error: Exception) -> str:
    return f"its process group failed ({str(error).splitlines()[0]})"


def _start(target: Callable[[], None]) -> None:
    thread = threading.Thread(target=target, name="thinwire-carrier", daemon=True)
    _threads[:] = [*filter(threading.Thread.is_alive, _threads), thread]
    thread.start()


@atexit.register
def _stop_all() -> None:
    """A thread that comes back from C++ while the interpreter is going would crash it."""
    if _threads:
        _group.close_all()
    deadline = time.monotonic() + 1  # One that waits for a frozen peer never comes back.
    for thread in _threads:
        thread.join(max(0, deadline - time.monotonic()))
