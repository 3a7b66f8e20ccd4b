"""Starts PyTorch's process group through our own, as not every launcher tells it where to meet."""

import gc
import os
import socket
from datetime import timedelta

import numpy as np

from thinwire import _core
from thinwire._collective.group import Group

_TRIAL = timedelta(seconds=30)


def join(group: Group, backend: str = "gloo") -> str | None:
    """Why it cannot be used, if any rank finds so."""
    import torch.distributed as dist

    listener, host, port = _meeting_place(group)
    cause = "another rank cannot connect"
    try:
        if listener is None:
            store = dist.TCPStore(host, port, group.size, timeout=_TRIAL)
        else:
            store = dist.TCPStore(
                host, port, group.size, True, wait_for_workers=False, master_listen_fd=listener
            )
        # With a short timeout, which the benchmarks themselves could not keep to.
        prefixed = dist.PrefixStore("trial", store)
        trial = dist.ProcessGroupGloo(prefixed, group.rank, group.size, _TRIAL)
    except RuntimeError as error:
        trial, cause = None, str(error).splitlines()[0]
    # The trial stays open until here, or closing it would fail a rank that is still connecting.
    if not group.all_reduce(np.array(trial is not None), "min"):
        return f"{cause}. Set GLOO_SOCKET_IFNAME to the interface between the hosts"
    dist.init_process_group(backend, store=store, rank=group.rank, world_size=group.size)
    return None


def leave() -> None:
    import torch.distributed as dist

    gc.collect()  # Or a live model keeps Gloo's threads, which can crash at exit.
    dist.destroy_process_group()


def take_gpu(rank: int) -> None:
    """Gives a rank on this machine a GPU for NCCL, which it shares if there are too few."""
    import torch

    torch.cuda.set_device(rank % torch.cuda.device_count())
    # NCCL refuses two ranks of one host on one card, so each rank claims a host of its own.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def _meeting_place(group: Group) -> tuple[int | None, str, int]:
    """With the descriptor on which the first rank listens."""
    place, descriptor = np.zeros(512, np.uint8), None
    if group.rank == 0:
        # Left to itself, PyTorch's store would listen on every interface.
        host = _own_address() if group.host_count > 1 else "127.0.0.1"
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        text = f"{host} {listener.getsockname()[1]} ".encode()
        place[: len(text)], descriptor = list(text), listener.detach()
    host, port, _ = group.broadcast(place).tobytes().decode().split(" ")
    return descriptor, host, int(port)


def _own_address() -> str:
    from thinwire.torch._distributed import addresses

    return addresses.own_address(addresses.route_to(_core.environment("MASTER_ADDR")), [])
