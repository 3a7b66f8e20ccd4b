"""Dedicated servers. They and the workers form a second group, in which the workers come first."""

import secrets

import numpy as np

from thinwire import _core
from thinwire._base.arguments import as_int, as_secret
from thinwire._collective.group import Group
from thinwire._collective.join import TIMEOUT


def serve(
    address: str,
    *,
    workers: int,
    servers: int = 1,
    index: int = 0,
    secret: str | None = None,
    timeout: float = TIMEOUT,
    heartbeat_timeout: float | None = None,
) -> None:
    """Run a dedicated server for all of a job's stores, until its workers have left.

    Args:
        address: The ``HOST:PORT`` at which worker 0 waits for the servers. The workers have it in
            ``THINWIRE_STORE``.
        workers: The number of workers.
        servers: The number of dedicated servers. The workers have it in ``THINWIRE_SERVERS``.
        index: This server's number, from 0.
        secret: The job's shared secret, as in ``thinwire.init``.
        timeout: Seconds to wait with no progress, as in ``thinwire.init``.
        heartbeat_timeout: Seconds after which a silent rank counts as lost, as in
            ``thinwire.init``.

    Raises:
        ValueError: ``address`` or the secret is invalid, or a count, a timeout or ``index`` is out
            of range.
        Error: The server cannot join the job, or its group fails.
    """
    if min(workers, servers) < 1 or not 0 <= index < servers:
        raise ValueError(f"there is no server {index} among {servers}, for {workers} workers")
    heartbeat = None if heartbeat_timeout is None else float(heartbeat_timeout)
    options = _core.GroupOptions(float(timeout), heartbeat, secret=as_secret(secret))
    rendezvous = _rendezvous(address, workers + index, workers + servers)
    with Group(_core.join(rendezvous, options, lambda port: None, None)) as group:
        group._wait(_core.serve_stores(group._core, workers))


def with_dedicated_servers(group: Group) -> Group | None:
    """Returns the group of workers and dedicated servers, or None if the environment names none.

    The first call for a group joins the servers, and is a collective.
    """
    count = _core.environment("THINWIRE_SERVERS")
    if count and group._with_servers is None:
        if not count.isdecimal() or int(count) < 1:
            raise ValueError(f"THINWIRE_SERVERS is the number of servers, not {count!r}")
        if _core.environment("WORLD_SIZE") not in ("", str(group.size)):
            raise ValueError("dedicated servers are for the whole job: pass a part of it servers=")
        options = group._core.options
        options.engine = "shm"
        address = _core.environment("THINWIRE_STORE")
        rendezvous = _rendezvous(address, group.rank, group.size + int(count))
        group._with_servers = _join_as_worker(group, rendezvous, options)
    return group._with_servers


def _join_as_worker(
    workers: Group, rendezvous: _core.Rendezvous, options: _core.GroupOptions
) -> Group:
    """Joins the servers' group under a random job id, which keeps out the workers of other jobs.

    Worker 0 broadcasts the id only once it listens, so that the other workers do not connect to a
    port that it failed to bind.
    """
    job = np.frombuffer(bytearray(secrets.token_bytes(16)), np.uint8)
    if workers.rank != 0:
        workers.broadcast(job)
    rendezvous.job = job.tobytes().hex()
    rendezvous.first_rank_without_job = workers.size
    return Group(_core.join(rendezvous, options, lambda port: workers.broadcast(job), None))


def _rendezvous(address: str, rank: int, size: int) -> _core.Rendezvous:
    label = "the store's address, THINWIRE_STORE,"
    host, port = _core.parse_address(address, label)
    if not port:
        raise ValueError(f"{label} is HOST:PORT, not {address!r}")
    rendezvous = _core.Rendezvous()
    rendezvous.rank, rendezvous.size = as_int(rank), as_int(size)
    rendezvous.host, rendezvous.port = host, port
    rendezvous.token = _core.environment("THINWIRE_TOKEN")
    rendezvous.address = _core.environment("THINWIRE_ADDRESS")
    return rendezvous
