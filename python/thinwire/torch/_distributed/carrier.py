"""The engine "torch": chunks travel by a process group's own sends and receives."""

import atexit
import collections
import contextlib
import itertools
import queue
import secrets
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from thinwire import _core
from thinwire.torch import _compat
from thinwire.torch._distributed import threads

_Line: TypeAlias = "queue.SimpleQueue[tuple[_core.Transfer, Callable[[], object]] | None]"

_FIRST_TAG = 0x7457_0000  # Far from those that people choose.
_carriers: collections.Counter[str] = collections.Counter()
_serving: "weakref.WeakSet[Carrier]" = weakref.WeakSet()  # Only its threads keep a carrier.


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
        self._group, self._gloo = process_group, backends.get("cpu") == "gloo"
        _carriers[process_group.group_name] += 1
        self._tag = _FIRST_TAG + _carriers[process_group.group_name]
        self._nccl = _Nccl(process_group) if nccl else None
        self.transfers = _core.TransferQueue(
            "cpu" in backends, self._nccl.device if self._nccl else -1
        )

    def serve(self) -> None:
        """Carries out the transfers on threads of its own, until their group has closed."""
        _serving.add(self)
        threads.start("carrier", self._dispatch)

    def break_connections(self) -> None:
        """Gloo cannot cancel a transfer, but it drops all its connections when one times out."""
        for peer in range(self._group.size()) if self._gloo else ():
            if peer != self._group.rank():
                with contextlib.suppress(RuntimeError):
                    never_sent = self._group.recv([torch.empty(1, device="cpu")], peer, _FIRST_TAG)
                    never_sent.wait(timedelta(milliseconds=1))

    def _dispatch(self) -> None:
        # Gloo says that a transfer has ended only to a thread that waits for it. So each peer and
        # direction gets one, and a slow peer holds up no other.
        lines: dict[tuple[int, bool], _Line] = {}
        while batch := self.transfers.take():
            for transfer in batch:
                if (line := (transfer.peer, transfer.sending)) not in lines:
                    lines[line] = queue.SimpleQueue()
                    threads.start("carrier", partial(self._report, lines[line]))
                try:
                    lines[line].put((transfer, self._begin(transfer)))
                except RuntimeError as error:
                    self.transfers.report(transfer, _explain(error))
        for started in lines.values():
            started.put(None)
        if self._nccl:
            self._nccl.close()

    def _begin(self, transfer: _core.Transfer) -> Callable[[], object]:
        """Returns what ends the transfer."""
        if self._nccl and transfer.on_device:
            body = transfer.body(self._nccl.device)
            return partial(self._nccl.carry, transfer.peer, transfer.sending, body)
        start = self._group.send if transfer.sending else self._group.recv
        return start([transfer.body(0)], transfer.peer, self._tag).wait

    def _report(self, line: _Line) -> None:
        for transfer, end in iter(line.get, None):
            try:
                end()
            except RuntimeError as error:
                self.transfers.report(transfer, _explain(error))
            else:
                self.transfers.report(transfer, None)


class _Nccl:
    """A communicator runs its transfers in order, and NCCL has no tags. So that none waits behind
    one for another rank or direction, each ordered pair of ranks has a communicator of its own."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self.device = torch.cuda.current_device()
        self._lines: dict[tuple[int, bool], tuple[Any, torch.cuda.Stream]] = {}
        # The store outlives torchrun's restarts, so only a fresh name avoids stale entries.
        names = [secrets.token_hex(16)]
        dist.broadcast_object_list(names, group=process_group, group_src=0)
        rank, prefix = process_group.rank(), f"thinwire/nccl/{names[0]}"
        # All are connected now, in one order on every rank: that may wait for the whole device.
        for pair in itertools.permutations(range(process_group.size()), 2):
            if rank in pair:
                sending = rank == pair[0]
                store = dist.PrefixStore(f"{prefix}/{pair}", _compat.default_store())
                line = pair[sending], sending
                self._lines[line] = (
                    dist.ProcessGroupNCCL(
                        store, pair.index(rank), 2, dist.ProcessGroupNCCL.Options()
                    ),
                    torch.cuda.Stream(),
                )
                self.carry(*line, torch.zeros(1, dtype=torch.uint8, device=self.device))

    def carry(self, peer: int, sending: bool, body: torch.Tensor) -> None:
        torch.cuda.set_device(self.device)
        backend, stream = self._lines[peer, sending]
        with torch.cuda.stream(stream):
            (backend.send([body], 1, 0) if sending else backend.recv([body], 0, 0)).wait()
        stream.synchronize()

    def close(self) -> None:
        """It also ends the transfers that a lost peer has left waiting."""
        for backend, _ in self._lines.values():
            backend.abort()


def _explain(error: Exception) -> str:
    return f"its process group failed ({str(error).splitlines()[0]})"


@atexit.register  # It runs before that of threads, which then waits for them again.
def _end_transfers() -> None:
    """Some may wait for a rank that is frozen, or has given up."""
    if _serving and not threads.stop_all(seconds=1):
        for carrier in list(_serving):
            carrier.break_connections()
