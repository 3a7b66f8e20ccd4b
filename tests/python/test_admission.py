"""Who may join a job on several hosts, and where its ranks listen.

The hosts are network namespaces with no route out, whatever addresses they are given.
"""

import os
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import thinwire as tw
from ranks import DEADLINE, Job, add_ranks, eventually, send_to_test
from sockets import listening
from swarms import Internet, enter
from thinwire.torch._distributed.addresses import Route, own_address

PUBLIC = "203.0.113"
SPARE = "192.168.5"
OTHER_PRIVATE = {"100.101.7.": 10, "172.31.0.": 12, "169.254.3.": 16, "fd7a::": 64, "fe80::": 64}


class Hosts(Internet):
    """Hosts that each have a second private address and a public one, besides the usual one."""

    def __init__(self, count):
        super().__init__(count, None)
        for host in range(count):
            more = [f"address add {net}.{host + 1}/24 dev eth0" for net in (SPARE, PUBLIC)]
            self._configure(self.place(host), "ip", more)


@pytest.fixture(scope="module")
def hosts():
    with Hosts(3) as made:
        yield made


def on_host(rank, place, body, unset):
    enter(place)
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    for name in unset:
        del os.environ[name]
    return body(rank)


def start_on_host(job, hosts, name, host, body=add_ranks, unset=(), **variables):
    variables = {"MASTER_ADDR": hosts.address(0)} | variables
    job.start(name, on_host, hosts.place(host), body, unset, **variables)


def addresses_of(job, rank):
    return {address for address, _ in listening(job.pid(rank))}


def slurm(job, step):
    return lambda rank: {
        "SLURM_PROCID": str(rank),
        "SLURM_NTASKS": "2",
        "SLURM_JOB_ID": job,
        "SLURM_STEP_ID": step,
    }


def open_mpi(job):
    return lambda rank: {
        "OMPI_COMM_WORLD_RANK": str(rank),
        "OMPI_COMM_WORLD_SIZE": "2",
        "PMIX_NAMESPACE": job,
    }


def torchrun(job):
    return lambda rank: {"TORCHELASTIC_RUN_ID": job}


def add_over_tcp(rank):
    return add_ranks(rank, {"engine": "tcp"})


@pytest.mark.parametrize(
    ("ours", "theirs", "unset"),
    [
        (torchrun("7"), torchrun("8"), ()),
        (torchrun("7"), lambda rank: {}, ()),
        (slurm("7", "0"), slurm("8", "0"), ()),
        (slurm("7", "0"), slurm("7", "1"), ("WORLD_SIZE", "RANK")),
        (open_mpi("7"), open_mpi("8"), ()),
    ],
)
def test_a_worker_of_another_job_is_rejected(hosts, ours, theirs, unset):
    with Job(2) as job:
        start_on_host(job, hosts, 0, 0, add_over_tcp, unset, **ours(0))
        start_on_host(job, hosts, "other", 2, add_over_tcp, unset, RANK="1", **theirs(1))
        with pytest.raises(tw.Error, match="belongs to another job"):
            job.result("other")
        start_on_host(job, hosts, 1, 1, add_over_tcp, unset, **ours(1))
        assert [job.result(0), job.result(1)] == [3, 3]


def test_a_token_identifies_a_job_with_manually_set_ranks(hosts):
    with Job(2) as job:
        start_on_host(job, hosts, 0, 0, THINWIRE_TOKEN="ours")
        start_on_host(job, hosts, "other", 2, RANK="1")
        with pytest.raises(tw.Error, match="belongs to another job"):
            job.result("other")
        start_on_host(job, hosts, 1, 1, THINWIRE_TOKEN="ours")
        assert [job.result(0), job.result(1)] == [3, 3]


def notify_then_add(rank):
    send_to_test()
    return add_ranks(rank)


def test_two_processes_that_claim_one_rank_are_both_rejected(hosts):
    with Job(2) as job:
        for name, host in (("left over", 2), (1, 1)):
            start_on_host(job, hosts, name, host, notify_then_add, RANK="1")
            job.receive(name)
        start_on_host(job, hosts, 0, 0)
        for name in (0, 1, "left over"):
            with pytest.raises(tw.MismatchError, match=r"claim to be rank 1.*THINWIRE_TOKEN"):
                job.result(name)


BATCH_SCRIPT = {
    "SLURM_PROCID": "0",
    "SLURM_NTASKS": "2",
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NAME": "x",
}


@pytest.mark.parametrize(
    "variables",
    [
        [slurm(job, "0")(0) | {"SLURM_NTASKS": "1"} for job in "78"],
        [BATCH_SCRIPT, BATCH_SCRIPT],
        [BATCH_SCRIPT, {}],
    ],
)
def test_manually_set_ranks_join_across_slurm_jobs_and_steps(hosts, variables):
    with Job(2) as job:
        for rank in range(2):
            start_on_host(job, hosts, rank, rank, **variables[rank])
        assert [job.result(0), job.result(1)] == [3, 3]


def add_through_the_store(rank):
    dist.init_process_group("gloo")
    try:
        return add_ranks(rank)
    except (ValueError, tw.Error) as error:
        return error
    finally:
        dist.barrier()


def reveal_rendezvous(rank):
    """Joins the job, except that rank 1 reports rank 0's address and the token, then waits."""

    def show(rendezvous, *_):
        send_to_test((rendezvous.host, rendezvous.port, rendezvous.token))
        time.sleep(DEADLINE)

    if rank == 1:
        tw._core.join = show
    return add_through_the_store(rank)


def test_a_job_gets_a_token_through_pytorchs_store(hosts):
    with Job(2) as job:
        for rank in range(2):
            start_on_host(job, hosts, rank, rank, reveal_rendezvous)
        host, port, token = job.receive(1)
        assert (hosts.address(0), port) in listening(job.pid(0))
        direct = {"RANK": "1", "THINWIRE_COORDINATOR": f"{host}:{port}"}
        start_on_host(job, hosts, "uninvited", 2, **direct)
        with pytest.raises(tw.Error, match="another token"):
            job.result("uninvited")
        start_on_host(job, hosts, "invited", 2, THINWIRE_TOKEN=token, **direct)
        assert job.result("invited") == 3


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {}, [{"10.77.0.1"}, {"10.77.0.2"}]),
        ({}, {"THINWIRE_ADDRESS": f"{SPARE}.2"}, [{"10.77.0.1"}, {f"{SPARE}.2"}]),
        # Rank 0 cannot know to which of its addresses the other ranks will connect.
        ({"MASTER_ADDR": "0.0.0.0"}, {}, [{"127.0.0.1", "10.77.0.1", f"{SPARE}.1"}, {"10.77.0.2"}]),
    ],
)
def test_ranks_listen_only_on_the_address_in_use(hosts, first, second, expected):
    with Job(3) as job:
        start_on_host(job, hosts, 0, 0, **first)
        start_on_host(job, hosts, 1, 1, **second)
        for rank in (1, 0):  # Rank 1 listens once it has reached rank 0.
            eventually(lambda rank=rank: addresses_of(job, rank) == expected[rank])
        start_on_host(job, hosts, 2, 2)
        assert [job.result(rank) for rank in range(3)] == [6] * 3


def test_a_rank_that_reaches_rank_zero_by_loopback_is_reached_from_other_hosts(hosts):
    with Job(3) as job:
        for rank in (0, 1):
            start_on_host(job, hosts, rank, 0, MASTER_ADDR="0.0.0.0")
        start_on_host(job, hosts, 2, 1)
        assert [job.result(rank) for rank in range(3)] == [6] * 3


@pytest.mark.parametrize(
    ("rank", "variables"),
    [
        (0, {"MASTER_ADDR": f"{PUBLIC}.1"}),
        (1, {"MASTER_ADDR": f"{PUBLIC}.1"}),
        (0, {"MASTER_ADDR": f"{PUBLIC}.1", "THINWIRE_TOKEN": "a token does not encrypt"}),
        (1, {"THINWIRE_ADDRESS": f"{PUBLIC}.2"}),
    ],
)
def test_a_public_address_is_refused_without_a_secret(hosts, rank, variables):
    with Job(2) as job:
        if rank == 1:
            start_on_host(job, hosts, 0, 0)
        start_on_host(job, hosts, rank, rank, **variables)
        with pytest.raises(ValueError, match=rf"{PUBLIC}\.. is a public.*`thinwire secret`"):
            job.result(rank)


@pytest.mark.parametrize(("prefix", "bits"), OTHER_PRIVATE.items())
def test_a_private_network_needs_no_secret(prefix, bits):
    if ":" in prefix and not Path("/proc/net/if_inet6").exists():
        pytest.skip("this host has no IPv6")
    first = prefix + ("1%eth0" if prefix == "fe80::" else "1")
    with Internet(3, None) as network, Job(3) as job:
        for rank in range(3):
            command = f"address add {prefix}{rank + 1}/{bits} dev eth0" + " nodad" * (":" in prefix)
            network._configure(network.place(rank), "ip", [command])
            start_on_host(job, network, rank, rank, MASTER_ADDR=first)
        assert [job.result(rank) for rank in range(3)] == [6] * 3


@pytest.mark.parametrize(
    ("interface", "own_route", "expected"),
    [
        ("private", Route("11.0.0.1", "11.0.0.9"), "192.168.5.1"),
        ("private", Route("10.0.0.1", "10.0.0.9"), "192.168.5.1"),
        ("public", Route("10.0.0.1", "10.0.0.9"), "10.0.0.1"),
        ("public", Route("127.0.0.1", "127.0.1.1"), "10.0.0.9"),
        ("public", Route("11.0.0.1", "11.0.0.9"), "11.0.0.1"),  # 10.0.0.9 is another host.
    ],
)
def test_rank_zero_prefers_a_private_address_that_pytorch_uses(
    monkeypatch, interface, own_route, expected
):
    interfaces = [("public", "11.0.0.1"), ("private", "192.168.5.1"), ("unused", "172.16.0.1")]
    monkeypatch.setattr(tw._core, "running_interfaces", lambda: interfaces)
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", interface)
    assert own_address(own_route, [Route("10.0.0.2", "10.0.0.9")]) == expected


def test_a_refused_address_is_reported_to_every_rank_through_the_store(hosts):
    with Job(2) as job:
        for rank in range(2):
            own = f"{PUBLIC}.{rank + 1}"
            start_on_host(job, hosts, rank, rank, add_through_the_store, THINWIRE_ADDRESS=own)
        for rank in range(2):
            assert "`thinwire secret`" in str(job.result(rank))


def test_a_public_address_is_accepted_with_a_secret(hosts):
    variables = {"MASTER_ADDR": f"{PUBLIC}.1", "THINWIRE_SECRET": tw.make_secret()}
    with Job(3) as job:
        for rank in range(3):
            start_on_host(job, hosts, rank, rank, **variables)
        assert [job.result(rank) for rank in range(3)] == [6] * 3
