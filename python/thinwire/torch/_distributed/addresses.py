"""Finds the address at which other hosts can reach rank 0, in a job that PyTorch has formed."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch.distributed as dist

from thinwire import _core


class Route(NamedTuple):
    """The addresses at the two ends of a connection."""

    source: str
    destination: str


def route_to_store(store: dist.Store) -> Route | None:
    """The route to PyTorch's store, or None for a store that is not on the network."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return route_to(store.host, store.port) if isinstance(store, dist.TCPStore) else None


def route_to(host: str, port: int = 1) -> Route | None:
    """The route to ``host``, or None if the host is unknown or unreachable."""
    for address in _resolve(host):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, port))  # Picks a route and sends nothing.
            return Route(probe.getsockname()[0], address)
    return None


def own_address(own_route: Route | None, other_routes: Iterable[Route]) -> str:
    """Chooses this host's address, given the routes to the store from here and from other hosts."""
    interfaces = sorted(_core.running_interfaces(), key=lambda entry: ":" in entry[1])
    preferred = []
    for configured in _configured_interfaces():
        preferred += [address for name, address in interfaces if name == configured]
        preferred += [address for name, address in interfaces if name.startswith(configured)]
    if own_route is not None and _is_loopback(own_route.source):  # The store is on this host.
        preferred += [route.destination for route in other_routes]
    elif own_route is not None:
        preferred.append(own_route.source)

    def candidates() -> Iterator[str]:
        # Private addresses come first, because listening on a public address needs a secret.
        yield from sorted(preferred, key=lambda address: ipaddress.ip_address(address).is_global)
        # Fall back to Gloo's default address, and then to NCCL's.
        yield from _resolve(socket.gethostname())
        yield from (a for name, a in interfaces if not name.startswith(("docker", "virbr")))

    for address in candidates():
        if not _is_loopback(address):
            return address
    raise ValueError("rank 0 finds no address that other hosts can reach: set THINWIRE_ADDRESS")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _configured_interfaces() -> Iterator[str]:
    """The interface names or prefixes in ``GLOO_SOCKET_IFNAME`` or ``NCCL_SOCKET_IFNAME``."""
    backend = dist.get_backend() if dist.is_initialized() else None
    for library in [backend] if backend in ("gloo", "nccl") else ["gloo", "nccl"]:
        names = _core.environment(f"{library.upper()}_SOCKET_IFNAME")
        if not names.startswith("^"):  # For NCCL, a leading "^" lists the interfaces to avoid.
            yield from filter(None, names.removeprefix("=").split(","))


def _resolve(host: str) -> list[str]:
    """The host's addresses, with IPv4 first. The list is empty if the host is unknown."""
    try:
        entries = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)
    except OSError:
        return []
    return sorted((str(entry[4][0]) for entry in entries), key=lambda address: ":" in address)
