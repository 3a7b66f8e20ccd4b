"""How a process finds its group."""

import logging
import operator
import os
import sys
from typing import Any

from thinwire import _core
from thinwire._arguments import as_seconds, as_secret, as_seed, check_choice
from thinwire._group import Group

TIMEOUT = 1800.0
HEARTBEAT_TIMEOUT = 10.0

_log = logging.getLogger("thinwire")


def init(
    timeout: float = TIMEOUT,
    engine: str = "auto",
    secret: str | None = None,
    seed: int = 0,
    *,
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT,
    ranks_per_host: int | None = None,
    process_group: Any = None,
) -> Group:
    """Join the job that this process belongs to, and return once every rank has.

    The job is that of ``process_group``, or of ``torch.distributed`` if it is initialised, or else
    the one that ``thinwire run``, torchrun, mpirun or Slurm describes. Alone, the size is 1.

    ``engine`` is what carries the data: ``"shm"`` (shared memory inside a host, TCP between hosts),
    ``"tcp"``, ``"mpi"`` or ``"torch"``. ``"auto"`` takes MPI under its launcher and otherwise
    ``"shm"``, and ``Group.engine`` says which. ``ranks_per_host`` overrides the hosts that
    collectives plan for.

    ``timeout`` is the seconds that joining, or an operation, may go without progress.
    ``heartbeat_timeout`` is the seconds of silence after which a peer counts as frozen; one that is
    merely busy is never silent. ``seed`` picks the codecs' random numbers.

    A ``secret``, by default ``THINWIRE_SECRET``, puts every connection under TLS 1.3.
    """
    check_choice("engine", engine, ("auto", "shm", "tcp", "mpi", "torch"))
    secret = as_secret(secret)
    if secret is not None and engine in ("mpi", "torch"):
        raise ValueError(
            f"the engine {engine!r} would carry the data unencrypted: with a secret, use 'auto'"
        )
    if engine == "mpi" and process_group is not None:
        raise ValueError("the engine 'mpi' takes its ranks from MPI: split() the group instead")
    chosen = engine
    if engine == "auto":
        chosen = _core.default_engine() if process_group is None and secret is None else "shm"
    seed = as_seed(seed)
    options = _options(timeout, heartbeat_timeout, seed, chosen, ranks_per_host, secret)
    if chosen == "torch" and not _torch_is_initialized():
        raise ValueError(
            "the engine 'torch' runs over an existing process group: install PyTorch, and call "
            "torch.distributed.init_process_group('gloo') first"
        )
    if (
        chosen == "torch"
        or process_group is not None
        or (chosen != "mpi" and _torch_owns_the_port())
    ):
        from thinwire.torch._rendezvous import join_torch

        group = Group(join_torch(process_group, options))
    else:
        group = Group(_core.join_environment(options))
    _log.info("joined as %r, having asked for the engine %r", group, engine)
    return group


def local_groups(
    size: int, *, timeout: float = TIMEOUT, seed: int = 0, ranks_per_host: int | None = None
) -> list[Group]:
    """All ranks of a group inside this process, for tests. Each counts as a host by default.

    Start each rank's operation with ``async_op=True``, or give each rank a thread.
    """
    seed = as_seed(seed)
    options = _options(timeout, HEARTBEAT_TIMEOUT, seed, "memory", ranks_per_host)
    return [Group(core) for core in _core.local_groups(size, options)]


def _options(
    timeout: float,
    heartbeat_timeout: float,
    seed: int,
    engine: str,
    ranks_per_host: int | None,
    secret: str | None = None,
) -> _core.GroupOptions:
    per_host = None if ranks_per_host is None else operator.index(ranks_per_host)
    return _core.GroupOptions(
        as_seconds(timeout), as_seconds(heartbeat_timeout), seed, engine, per_host, secret
    )


def _torch_is_initialized() -> bool:
    dist = sys.modules.get("torch.distributed")
    return bool(dist is not None and dist.is_available() and dist.is_initialized())


def _torch_owns_the_port() -> bool:
    if _core.environment("THINWIRE_COORDINATOR"):
        return False
    return _torch_is_initialized() or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
