"""Tests real links that are down or slow, and real processes that are stopped.

tests/cpp/silence_test.cpp checks the deadlines in simulated time.
"""

import os
import signal
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

import thinwire as tw
from ranks import Job, eventually, in_processes, normal, send_to_test
from swarms import Internet, enter


def all_reduce_when_released(rank, folder, places=None):
    """Joins the group, then runs an all-reduce once the test has created the file "go"."""
    if places:
        enter(places[rank])
        # With this setting the kernel alone would give up after 1.4 s instead of 15 minutes.
        Path("/proc/sys/net/ipv4/tcp_retries2").write_text("2")
    os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    with tw.init() as group:
        send_to_test()
        eventually((folder / "go").exists)
        return group.all_reduce(normal(300_000, rank))


def check_outage_is_reported_and_survived(job, folder, begin, end):
    """Calls ``begin`` to start an outage, and ``end`` once rank 0 has logged the silence."""
    for rank in range(2):
        job.receive(rank)
    begin()
    (folder / "go").touch()
    eventually(lambda: "rank 1 silent for 10 s" in (folder / "0.log").read_text())
    end()
    for rank in range(2):
        np.testing.assert_array_equal(job.result(rank), normal(300_000, 0) + normal(300_000, 1))


def test_a_frozen_rank_is_reported_and_may_come_back(tmp_path):
    def signal_rank_one(number):
        os.kill(job.pid(1), number)

    with Job(2) as job:
        for rank in range(2):
            job.start(rank, all_reduce_when_released, tmp_path)
        check_outage_is_reported_and_survived(
            job,
            tmp_path,
            lambda: signal_rank_one(signal.SIGSTOP),
            lambda: signal_rank_one(signal.SIGCONT),
        )


def test_an_outage_is_reported_and_survived(tmp_path):
    with Internet(2, None) as network, Job(2) as job:
        places = [network.place(host) for host in range(2)]
        for rank in range(2):
            job.start(
                rank, all_reduce_when_released, tmp_path, places, MASTER_ADDR=network.address(0)
            )
        check_outage_is_reported_and_survived(
            job, tmp_path, lambda: network.cut_off([1]), lambda: network.cut_off([])
        )


def broadcast_and_return(rank, place):
    enter(place)
    open_groups.append(group := tw.init())  # Keep the group open, as DDP does.
    group.barrier()
    return group.broadcast(normal(150_000, rank))[-1]


open_groups = []


def test_a_child_of_multiprocessing_delivers_its_last_bytes_over_a_slow_link():
    with Internet(2, 2 * 10**6) as network, Job(2) as job:
        for rank in range(2):
            job.start(
                rank, broadcast_and_return, network.place(rank), MASTER_ADDR=network.address(0)
            )
        assert job.result(1) == normal(150_000, 0)[-1]


def read_timeouts(rank, backend):
    def timeout_with(**options):
        with tw.init(**options) as group:
            return group._core.options.timeout

    dist.init_process_group(backend, timeout=timedelta(hours=2))
    other = dist.new_group(timeout=timedelta(minutes=5))
    found = [timeout_with(process_group=dist.group.WORLD), timeout_with(process_group=other)]
    found += [timeout_with(process_group=other, timeout=400), timeout_with()]
    dist.barrier()
    return found


@pytest.mark.parametrize("backend", ["gloo", "thinwire"])
def test_the_timeout_comes_from_the_process_group(backend):
    assert in_processes(2, read_timeouts, backend) == [[7200, 300, 400, 1800]] * 2
