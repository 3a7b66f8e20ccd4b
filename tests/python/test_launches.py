"""Wherever plain DDP forms its process group, ``compress`` forms its group too."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import thinwire.torch
from ranks import DEADLINE, Job, add_ranks, eventually, free_port, in_processes, job_variables
from swarms import Internet, enter


def check_a_step(process_group=None):
    """Checks one DDP step. A rank's gradient equals its input, which is the rank plus one."""
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1), process_group=process_group)
    handle = thinwire.torch.compress(model, "none")
    model(torch.full((1, 8), dist.get_rank() + 1.0)).sum().backward()
    ranks = dist.get_process_group_ranks(process_group or dist.group.WORLD)
    expected = torch.full((1, 8), sum(ranks) / len(ranks) + 1)
    torch.testing.assert_close(model.module.weight.grad, expected)
    assert handle.group.stats()["operations"] > 0


def clear_launcher_variables():
    for name in job_variables(0, 0, 0):
        del os.environ[name]


def check_with_subgroups(backend, **how):
    dist.init_process_group(backend, world_size=3, **how)
    check_a_step()
    for ranks in ([1, 2], [0, 2], [1]):
        subgroup = dist.new_group(ranks)
        if dist.get_rank() in ranks:
            check_a_step(subgroup)
    dist.barrier()
    dist.destroy_process_group()


def check_each_init_method(rank, folder, port):
    clear_launcher_variables()
    check_with_subgroups("gloo", init_method=f"file://{folder}/first", rank=rank)
    check_with_subgroups("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank)
    store = dist.FileStore(f"{folder}/kept", 3)
    for _ in range(2):  # The second group finds the first group's entries still in the store.
        check_with_subgroups("thinwire", store=store, rank=rank)


def test_init_methods_subgroups_and_process_groups_made_again(tmp_path):
    in_processes(3, check_each_init_method, tmp_path, free_port())


def check_on_a_host(rank, place, method):
    enter(place)
    clear_launcher_variables()
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    check_with_subgroups("gloo", init_method=method, rank=rank)
    del os.environ["GLOO_SOCKET_IFNAME"]
    again = method + "0"  # Another file, or another port.
    check_with_subgroups("thinwire", init_method=again, rank=rank)


@pytest.mark.parametrize("method", ["file", "tcp"])
def test_each_init_method_works_on_separate_hosts(tmp_path, method):
    with Internet(3, None) as network, Job(3) as job:
        for rank in range(3):
            store_host = network.address(0) if rank else "127.0.0.1"
            url = f"file://{tmp_path}/store" if method == "file" else f"tcp://{store_host}:2950"
            job.start(rank, check_on_a_host, network.place(rank), url)
        for rank in range(3):
            job.result(rank)


def check_on_one_host(rank, place):
    enter(place)
    dist.init_process_group("gloo")
    check_a_step()
    dist.barrier()


def test_a_group_inside_one_host_forms_although_its_ranks_have_an_outside_address():
    with Internet(1, None) as network, Job(3) as job:
        for rank in range(3):
            job.start(
                rank, check_on_one_host, network.place(0), THINWIRE_ADDRESS=network.address(0)
            )
        for rank in range(3):
            job.result(rank)


IN_A_CONTAINER = """
import torch.distributed as dist, thinwire
dist.init_process_group("gloo")
thinwire.init().close()
dist.barrier()
"""


def join_outside_the_container(rank):
    exec(IN_A_CONTAINER)


def test_ranks_of_one_host_join_without_a_shared_tmp():
    own_tmp = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    own_tmp += ['mount -t tmpfs tmpfs /tmp && exec "$@"', "sh"]
    if subprocess.run([*own_tmp, sys.executable, "-c", ""], capture_output=True).returncode != 0:
        pytest.skip("cannot make a mount namespace")
    with Job(2) as job:
        job.start(0, join_outside_the_container)
        variables = job_variables(1, 2, job.port) | {"GLOO_SOCKET_IFNAME": "lo"}
        command = [*own_tmp, sys.executable, "-c", IN_A_CONTAINER]
        subprocess.run(command, env=os.environ | variables, check=True, timeout=DEADLINE)
        job.result(0)


def test_a_restarted_job_forms_despite_unequal_restart_counts_and_stale_store_entries():
    """Each torchrun agent counts only its own failures, and workers may die at any moment."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def start(job, rank, count):
        agent = {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": str(count)}
        job.start(rank, add_ranks, MASTER_PORT=str(store.port), **agent)

    for attempt, present in enumerate([(0, 1), (2,), (0, 1, 2), (2, 1, 0)]):
        with Job(3) as job:
            entries = store.num_keys() + len(present)
            for rank in present:
                start(job, rank, attempt * rank)
            if len(present) == 3:
                assert [job.result(rank) for rank in range(3)] == [6] * 3
            else:  # They are killed once each has left an entry.
                eventually(lambda entries=entries: store.num_keys() >= entries)
