"""The engine "torch": chunks travel by a process group's own sends and receives."""

import atexit
import collections
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from thinwire import _core, _group

_Line: TypeAlias = "queue.SimpleQueue[tuple[_core.Errand, Callable[[], object]] | None]"

_FIRST_TAG = 0x7457_0000  # Far from those that people choose.
_carriers: collections.Counter[str] = collections.Counter()
_threads: list[threading.Thread] = []


class Carrier:
    """Bodies on the host go by the group's CPU backend, and those on a device by NCCL."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        backends = dist.BackendConfig(dist.get_backend(process_group)).device_backend_map
        nccl = backends.get("cuda") == "nccl" and _core.has_cuda() and torch.cuda.is_available()
        if not nccl and "cpu" not in backends:
            raise ValueError(
                "the engine 'torch' needs NCCL and a build with CUDA, or a backend for the CPU, "
                f"and this group has {dist.get_backend(process_group)}: use the engine 'auto'"
            )
        self._group = process_group
        self._nccl = _Nccl(process_group) if nccl else None
        self.errands = _core.Errands("cpu" in backends, self._nccl.device if self._nccl else -1)

    def serve(self) -> None:
        """Carries out the errands on threads of its own, until their group has closed."""
        _carriers[self._group.group_name] += 1
        _start(partial(self._dispatch, _FIRST_TAG + _carriers[self._group.group_name]))

    def _dispatch(self, tag: int) -> None:
        # Gloo says that a transfer has ended only to a thread that waits for it. So each peer and
        # direction gets one, and a slow peer holds up no other.
        lines: dict[tuple[int, bool], _Line] = {}
        while batch := self.errands.take():
            for errand in batch:
                if (line := (errand.peer, errand.sending)) not in lines:
                    lines[line] = queue.SimpleQueue()
                    _start(partial(self._report, lines[line]))
                try:
                    lines[line].put((errand, self._begin(errand, tag)))
                except RuntimeError as error:
                    self.errands.report(errand, _explain(error))
        for started in lines.values():
            started.put(None)

    def _begin(self, errand: _core.Errand, tag: int) -> Callable[[], object]:
        """Returns what ends the transfer."""
        if self._nccl and errand.on_device:
            return partial(self._nccl.carry, errand)
        transfer = self._group.send if errand.sending else self._group.recv
        return transfer([errand.body(0)], errand.peer, tag).wait

    def _report(self, line: _Line) -> None:
        for errand, end in iter(line.get, None):
            try:
                end()
            except RuntimeError as error:
                self.errands.report(errand, _explain(error))
            else:
                self.errands.report(errand, None)


class _Nccl:
    """NCCL has no tags, and two ranks that both send first on one communicator wait for ever. So
    each direction has a process group of its own."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self.device = torch.cuda.current_device()
        self._ranks, self._rank = dist.get_process_group_ranks(process_group), process_group.rank()
        self._groups: list[Any] = [
            dist.new_group(self._ranks, backend="nccl", use_local_synchronization=True)
            for _ in range(2)
        ]
        self._streams = collections.defaultdict[int, Any](partial(torch.cuda.Stream, self.device))

    def carry(self, errand: _core.Errand) -> None:
        torch.cuda.set_device(self.device)
        group = self._groups[errand.sending == (self._rank < errand.peer)]
        stream = self._streams[threading.get_ident()]
        with torch.cuda.stream(stream):
            transfer = dist.send if errand.sending else dist.recv
            transfer(errand.body(self.device), self._ranks[errand.peer], group)
        stream.synchronize()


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
