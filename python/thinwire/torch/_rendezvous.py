"""Joining where PyTorch already listens on MASTER_PORT.

Rank 0 takes any free port and publishes it in PyTorch's store. Anyone can read that store, so the
job's token never goes through it.
"""

import hashlib
import ipaddress
import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

import torch.distributed as dist

from thinwire import _core
from thinwire._errors import TimeoutError


def join_world(options: _core.GroupOptions) -> _core.Group:
    if dist.is_initialized():
        return join_process_group(dist.group.WORLD, options)
    store, rank, size = next(dist.rendezvous("env://"))
    return _join(store, rank, range(size), options)


def join_process_group(
    process_group: dist.ProcessGroup | None, options: _core.GroupOptions
) -> _core.Group:
    """A group with the same ranks, in the same order."""
    members = [
        dist.get_global_rank(process_group, rank) if process_group else rank
        for rank in range(dist.get_world_size(process_group))
    ]
    store = dist.distributed_c10d._get_default_store()
    return _join(store, dist.get_rank(process_group), members, options)


def _join(
    store: dist.Store, rank: int, members: Sequence[int], options: _core.GroupOptions
) -> _core.Group:
    # The store outlives both earlier groups and, under torchrun, earlier attempts.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"thinwire/{attempt}/{hashlib.sha256(repr(list(members)).encode()).hexdigest()[:16]}"
    prefix += f"/{store.add(f'{prefix}/groups/{rank}', 1)}"
    deadline = time.monotonic() + options.timeout

    def fetch(key: str, author: int) -> str:
        pause = 0.001
        while not store.check([f"{prefix}/{key}"]):  # The store's own wait ignores Ctrl-C.
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"rank {rank} waited {options.timeout:g} s for rank {author} to join"
                )
            time.sleep(pause := min(2 * pause, 0.1))
        return store.get(f"{prefix}/{key}").decode()

    rendezvous = _core.Rendezvous()
    rendezvous.rank, rendezvous.size = rank, len(members)
    rendezvous.token = os.environ.get("THINWIRE_TOKEN", "")
    rendezvous.address = os.environ.get("THINWIRE_ADDRESS", "")
    if rank != 0:
        store.set(f"{prefix}/host/{rank}", _host_id())
        rendezvous.host, port = fetch("coordinator", 0).split()
        rendezvous.port = int(port)
    elif {fetch(f"host/{peer}", peer) for peer in range(1, len(members))} - {_host_id()}:
        chosen = urlsplit(f"//{rendezvous.address}")
        rendezvous.host = chosen.hostname or _own_address(store)
        rendezvous.port = chosen.port or 0

    def publish(port: int) -> None:
        store.set(f"{prefix}/coordinator", f"{rendezvous.host} {port}")

    return _core.join(rendezvous, options, publish)


def _host_id() -> str:
    """Equal for the processes that share a loopback interface. Host names say nothing of that."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/net').stat().st_ino}"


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
