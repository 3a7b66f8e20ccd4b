"""Joining where PyTorch already listens on MASTER_PORT.

Rank 0 takes any free port and publishes it in PyTorch's store. Anyone can read that store, so the
job's token never goes through it.
"""

import hashlib
import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar
from urllib.parse import urlsplit

import torch.distributed as dist

from thinwire import _core
from thinwire._errors import PeerLostError, TimeoutError
from thinwire.torch import _carrier

_T = TypeVar("_T")
_ANSWER_LIMIT = 30.0


def join_torch(process_group: dist.ProcessGroup | None, options: _core.GroupOptions) -> _core.Group:
    """A group with the same ranks in the same order, or by default with all of the job's."""
    if not dist.is_initialized():
        store, rank, size = _ask(lambda: next(dist.rendezvous("env://")), options.timeout)
        return join_store(store, rank, range(size), options)
    process_group = dist.group.WORLD if process_group is None else process_group
    if not isinstance(process_group, dist.ProcessGroup):
        raise TypeError("process_group must be one that this rank belongs to")
    members = dist.get_process_group_ranks(process_group)
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank(process_group)
    if options.engine != "torch":
        return join_store(store, rank, members, options)
    carrier = _carrier.Carrier(process_group)
    group = join_store(store, rank, members, options, carrier.errands)
    carrier.serve()
    return group


def join_store(
    store: dist.Store,
    rank: int,
    members: Sequence[int],
    options: _core.GroupOptions,
    errands: _core.Errands | None = None,
) -> _core.Group:
    board = _Board(store, rank, members, options.timeout)
    rendezvous = _core.Rendezvous()
    rendezvous.rank, rendezvous.size = rank, len(members)
    rendezvous.token = _core.environment("THINWIRE_TOKEN")
    rendezvous.address = _core.environment("THINWIRE_ADDRESS")
    if rank != 0:
        board.post(f"host/{rank}", _core.host_id())
        rendezvous.host, port = board.fetch("coordinator", 0).split()
        rendezvous.port = int(port)
    elif {board.fetch(f"host/{peer}", peer) for peer in range(1, len(members))} - {_core.host_id()}:
        chosen = urlsplit(f"//{rendezvous.address}")
        rendezvous.host = chosen.hostname or _own_address(store)
        rendezvous.port = chosen.port or 0

    def publish(port: int) -> None:
        board.post("coordinator", f"{rendezvous.host} {port}")

    return _core.join(rendezvous, options, publish, errands)


class _Board:
    """One group's corner of the store, which outlives earlier groups and torchrun's restarts."""

    def __init__(
        self, store: dist.Store, rank: int, members: Sequence[int], timeout: float
    ) -> None:
        self._store, self._rank, self._timeout = store, rank, timeout
        self._deadline = time.monotonic() + timeout
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        who = hashlib.sha256(repr(list(members)).encode()).hexdigest()[:16]
        number = self._ask(lambda: store.add(f"thinwire/{attempt}/{who}/groups/{rank}", 1))
        self._prefix = f"thinwire/{attempt}/{who}/{number}/"

    def post(self, key: str, value: str) -> None:
        self._ask(lambda: self._store.set(self._prefix + key, value))

    def fetch(self, key: str, author: int) -> str:
        pause = 0.001
        while not self._ask(lambda: self._store.check([self._prefix + key])):
            if time.monotonic() > self._deadline:
                raise TimeoutError(
                    f"rank {self._rank} waited {self._timeout:g} s for rank {author} to join"
                )
            time.sleep(pause := min(2 * pause, 0.1))
        return self._ask(lambda: self._store.get(self._prefix + key)).decode()

    def _ask(self, call: Callable[[], _T]) -> _T:
        return _ask(call, min(self._timeout, _ANSWER_LIMIT))


def _ask(call: Callable[[], _T], seconds: float) -> _T:
    """On a thread of its own: a call to a frozen store heeds neither deadlines nor Ctrl-C."""
    answer: futures.Future[_T] = futures.Future()

    def work() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        return answer.result(seconds)
    except futures.TimeoutError:
        cause = f"it has not answered for {seconds:g} s"
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
    raise PeerLostError(f"lost PyTorch's store, which rank 0 or its launcher keeps: {cause}", 0)


def _own_address(store: dist.Store) -> str:
    """This host's address on the route to the store, which every rank is known to reach."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return socket.gethostname()
    routes = socket.getaddrinfo(store.host, store.port, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(routes, key=lambda route: route[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # Picks a route and sends nothing.
        address: str = probe.getsockname()[0]
    if not ipaddress.ip_address(address).is_loopback:
        return address
    # The store is here. The others know this host by the name that they were given for it.
    return store.host if store.host not in ("localhost", address) else socket.gethostname()
