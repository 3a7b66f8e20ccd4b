"""How a process finds its group."""

import os
import sys

from thinwire import _core
from thinwire._arguments import as_seed, check_choice
from thinwire._group import Group

TIMEOUT = 1800.0
HEARTBEAT_TIMEOUT = 10.0


def init(
    timeout: float = TIMEOUT,
    engine: str = "auto",
    secret: str | None = None,
    seed: int = 0,
    *,
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT,
) -> Group:
    """Join the job that this process belongs to, and return once every rank has.

    The job is that of ``torch.distributed`` if it is initialised, and otherwise the one that RANK,
    WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe. Alone, the group's size is 1.

    ``timeout`` is the seconds that joining, or an operation, may go without progress.
    ``heartbeat_timeout`` is the seconds of silence after which a peer counts as frozen; one that is
    merely busy is never silent. ``seed`` picks the codecs' random numbers.
    """
    check_choice("engine", engine, ("auto", "tcp"))
    if secret is not None:
        raise ValueError(
            "a secret promises encryption, which this version cannot give. To keep strangers out "
            "without it, give every rank the same THINWIRE_TOKEN"
        )
    seed = as_seed(seed)
    options = _options(timeout, heartbeat_timeout, seed)
    if _torch_owns_the_port():
        from thinwire.torch._rendezvous import join_world

        return Group(join_world(options), seed)
    rendezvous = _core.Rendezvous.from_environment()
    return Group(_core.join(rendezvous, options, lambda port: None), seed)


def local_groups(size: int, *, timeout: float = TIMEOUT, seed: int = 0) -> list[Group]:
    """All ranks of a group inside this process, for tests.

    Start each rank's operation with ``async_op=True``, or give each rank a thread.
    """
    seed = as_seed(seed)
    cores = _core.local_groups(size, _options(timeout, HEARTBEAT_TIMEOUT, seed))
    return [Group(core, seed) for core in cores]


def _options(timeout: float, heartbeat_timeout: float, seed: int) -> _core.GroupOptions:
    return _core.GroupOptions(float(timeout), float(heartbeat_timeout), seed)


def _torch_owns_the_port() -> bool:
    if os.environ.get("THINWIRE_COORDINATOR"):
        return False
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return True
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
