"""Tests two jobs that were given the same address for their dedicated store servers."""

import numpy as np
import pytest

import thinwire as tw
from ranks import Job, add_ranks, eventually, free_port
from sockets import listening
from swarms import Internet, enter


def run_worker(rank, value):
    with tw.init() as group, tw.ParameterStore(group) as store:
        store.init("x", np.zeros(1))
        return store.pushpull("x", np.full(1, value)).item()


def serve(rank, address):
    tw.serve(address, workers=2)


def test_a_worker_does_not_join_the_servers_of_another_job():
    address = f"127.0.0.1:{(port := free_port())}"
    variables = {"THINWIRE_STORE": address, "THINWIRE_SERVERS": "1"}
    with Job(2) as ours, Job(2) as theirs:
        for rank in range(2):
            ours.start(rank, run_worker, rank + 1.0, **variables)
        eventually(lambda: ("127.0.0.1", port) in listening(ours.pid(0)))
        for rank in range(2):
            theirs.start(rank, run_worker, 100.0, **variables)
        with pytest.raises(tw.Error, match="cannot listen"):
            theirs.result(0)
        with pytest.raises(tw.PeerLostError, match="rank 0"):
            theirs.result(1)
        ours.start(2, serve, address)
        assert [ours.result(rank) for rank in range(2)] == [3, 3]


def on_host(rank, place, body, *arguments):
    enter(place)
    return body(rank, *arguments)


def test_a_worker_of_another_job_on_another_host_is_refused():
    with Internet(2, None) as hosts, Job(2) as ours, Job(2) as theirs:
        address = f"{hosts.address(0)}:{(port := free_port())}"
        variables = {"THINWIRE_STORE": address, "THINWIRE_SERVERS": "1"}
        for rank in range(2):
            ours.start(rank, on_host, hosts.place(0), run_worker, rank + 1.0, **variables)
        eventually(lambda: (hosts.address(0), port) in listening(ours.pid(0)))
        for rank in range(2):
            theirs.start(rank, on_host, hosts.place(1), run_worker, 100.0, **variables)
        with pytest.raises(tw.Error, match="belongs to another job"):
            theirs.result(1)
        ours.start(2, on_host, hosts.place(1), serve, address)
        assert [ours.result(rank) for rank in range(2)] == [3, 3]


def test_a_rank_without_the_job_id_is_not_taken_for_a_worker():
    variables = {"THINWIRE_STORE": f"127.0.0.1:{(port := free_port())}", "THINWIRE_SERVERS": "1"}
    with Job(2) as ours, Job(3) as theirs:
        for rank in range(2):
            ours.start(rank, run_worker, rank + 1.0, **variables)
        theirs.start(1, add_ranks, MASTER_PORT=str(port))
        with pytest.raises(tw.Error, match="belongs to another job"):
            theirs.result(1)
        ours.start(2, serve, variables["THINWIRE_STORE"])
        assert [ours.result(rank) for rank in range(2)] == [3, 3]
