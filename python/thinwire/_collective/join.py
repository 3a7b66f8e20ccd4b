"""Creates groups: joins a launched job, or builds all ranks inside one process."""

import logging
import operator
import os
import sys
from typing import Any

from thinwire import _core
from thinwire._base.arguments import as_seconds, as_secret, as_seed, check_choice
from thinwire._collective.group import Group

TIMEOUT = 1800.0

_log = logging.getLogger("thinwire")


def init(
    timeout: float | None = None,
    engine: str = "auto",
    secret: str | None = None,
    seed: int = 0,
    *,
    heartbeat_timeout: float | None = None,
    ranks_per_host: int | None = None,
    process_group: Any = None,
) -> Group:
    """Join the job that this process belongs to, and return once every rank has.

    The job is that of ``process_group``, or of ``torch.distributed`` if it is initialised, or else
    the job that ``thinwire run``, torchrun, mpirun or Slurm describes. Outside any job, the group
    has size 1.

    Args:
        timeout: Seconds that joining, or an operation, may go without progress. A silent rank is
            reported on standard error after 10 s, and lost only at this timeout. The default is
            the timeout of ``process_group`` if that is given, and otherwise 1800.
        engine: The transport: ``"shm"`` (shared memory inside a host, TCP between hosts),
            ``"tcp"``, ``"mpi"`` or ``"torch"``. ``"auto"`` picks MPI under an MPI launcher, and
            otherwise ``"shm"``. ``Group.engine`` reports the choice.
        secret: Puts every connection under TLS 1.3. The default is ``THINWIRE_SECRET``. A job on
            public addresses needs one.
        seed: Seeds the codecs' random numbers.
        heartbeat_timeout: If given, a rank that is silent for this many seconds is lost, whatever
            ``timeout`` is. A rank that is merely busy is never silent.
        ranks_per_host: Makes collectives treat each run of this many consecutive ranks as one host,
            whatever hosts they are really on.
        process_group: A ``torch.distributed`` process group whose ranks are to form the group.

    Returns:
        This rank's handle on the group.

    Raises:
        ValueError: An argument or a launcher's variable is invalid, or the job would use a public
            address without a secret.
        TimeoutError: A rank did not join in time.
        PeerLostError: A rank died while the job was forming, or cannot be reached.
        MismatchError: Ranks disagree about the job's size, their ranks or the engine.
        Error: The port is taken, or rank 0 has another job id, token or secret.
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
    timeout = _default_timeout(process_group) if timeout is None else timeout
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
        from thinwire.torch._distributed.rendezvous import join_torch

        group = Group(join_torch(process_group, options))
    else:
        group = Group(_core.join_environment(options))
    _log.info("joined as %r, having asked for the engine %r", group, engine)
    return group


def local_groups(
    size: int, *, timeout: float = TIMEOUT, seed: int = 0, ranks_per_host: int | None = None
) -> list[Group]:
    """Create all ranks of a group inside this process, for tests.

    Start each rank's operation with ``async_op=True``, or give each rank a thread.

    Args:
        size: The number of ranks.
        timeout: Seconds that an operation may go without progress.
        seed: Seeds the codecs' random numbers.
        ranks_per_host: How many consecutive ranks count as one host. By default each rank is a
            host.

    Returns:
        Each rank's handle on the group, in rank order.

    Raises:
        ValueError: An argument is out of range.
    """
    options = _options(timeout, None, seed, "memory", ranks_per_host)
    return [Group(core) for core in _core.local_groups(size, options)]


def _options(
    timeout: float,
    heartbeat_timeout: float | None,
    seed: int,
    engine: str,
    ranks_per_host: int | None,
    secret: str | None = None,
) -> _core.GroupOptions:
    per_host = None if ranks_per_host is None else operator.index(ranks_per_host)
    heartbeat = None if heartbeat_timeout is None else as_seconds(heartbeat_timeout)
    return _core.GroupOptions(
        as_seconds(timeout), heartbeat, as_seed(seed), engine, per_host, secret
    )


def _default_timeout(process_group: Any) -> float:
    if process_group is None:
        return TIMEOUT
    from thinwire.torch._distributed.rendezvous import timeout_of

    return timeout_of(process_group) or TIMEOUT


def _torch_is_initialized() -> bool:
    dist = sys.modules.get("torch.distributed")
    return bool(dist is not None and dist.is_available() and dist.is_initialized())


def _torch_owns_the_port() -> bool:
    """Returns whether PyTorch's store holds the master port, so that ranks must meet through it."""
    if _core.environment("THINWIRE_COORDINATOR"):
        return False
    return _torch_is_initialized() or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
