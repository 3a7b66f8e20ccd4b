"""Initialises ``torch.distributed`` from a Thinwire group.

Not every launcher gives PyTorch a rendezvous address, so rank 0 broadcasts one.
"""

import gc
import os
import socket
from datetime import timedelta

import numpy as np

from thinwire import _core
from thinwire._collective.group import Group

_PROBE_TIMEOUT = timedelta(seconds=30)


def join(group: Group, backend: str = "gloo") -> str | None:
    """Initialises the default process group and returns None.

    If any rank cannot connect, every rank instead returns a message that says why.
    """
    import torch.distributed as dist

    listener, host, port = _share_store_address(group)
    cause = "another rank cannot connect"
    try:
        if listener is None:
            store = dist.TCPStore(host, port, group.size, timeout=_PROBE_TIMEOUT)
        else:
            store = dist.TCPStore(
                host, port, group.size, True, wait_for_workers=False, master_listen_fd=listener
            )
        # A throwaway group tests the connections, with a timeout too short for real benchmarks.
        prefixed = dist.PrefixStore("trial", store)
        probe = dist.ProcessGroupGloo(prefixed, group.rank, group.size, _PROBE_TIMEOUT)
    except RuntimeError as error:
        probe, cause = None, str(error).splitlines()[0]
    # The probe group must stay open until here: closing it would fail a rank still connecting.
    if not group.all_reduce(np.array(probe is not None), "min"):
        return f"{cause}. Set GLOO_SOCKET_IFNAME to the interface between the hosts"
    dist.init_process_group(backend, store=store, rank=group.rank, world_size=group.size)
    return None


def leave() -> None:
    import torch.distributed as dist

    # A model that is still alive keeps Gloo's threads running, and they can crash at exit.
    gc.collect()
    dist.destroy_process_group()


def assign_gpu(rank: int) -> None:
    """Assigns a local rank a GPU for NCCL. Ranks share GPUs if there are too few."""
    import torch

    torch.cuda.set_device(rank % torch.cuda.device_count())
    # NCCL rejects two ranks of one host on the same GPU, so each rank claims a different host.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def _share_store_address(group: Group) -> tuple[int | None, str, int]:
    """Returns the listening socket's descriptor (None except on rank 0), its host and its port."""
    buffer, descriptor = np.zeros(512, np.uint8), None
    if group.rank == 0:
        # By default, PyTorch's store would listen on every interface.
        host = _local_address() if group.host_count > 1 else "127.0.0.1"
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        text = f"{host} {listener.getsockname()[1]} ".encode()
        buffer[: len(text)], descriptor = list(text), listener.detach()
    host, port, _ = group.broadcast(buffer).tobytes().decode().split(" ")
    return descriptor, host, int(port)


def _local_address() -> str:
    from thinwire.torch._distributed import addresses

    return addresses.own_address(addresses.route_to(_core.environment("MASTER_ADDR")), [])
