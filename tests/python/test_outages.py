"""Real links that are down or slow, and real processes that are stopped.

tests/cpp/silence_test.cpp has the deadlines, in simulated time.
"""

import os
import signal
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

import thinwire as tw
from ranks import Job, eventually, in_processes, normal, tell
from swarms import Internet, enter


def reduce_after_the_report(rank, folder, places=None):
    if places:
        enter(places[rank])
        # Left to itself, the kernel would now give up after 1.4 s, and not after 15 minutes.
        Path("/proc/sys/net/ipv4/tcp_retries2").write_text("2")
    os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    with tw.init() as group:
        tell()
        eventually((folder / "go").exists)
        return group.all_reduce(normal(300_000, rank))


def check_that_it_is_reported_and_survived(job, folder, begin, end):
    for rank in range(2):
        job.receive(rank)
    begin()
    (folder / "go").touch()
    eventually(lambda: "rank 1 silent for 10 s" in (folder / "0.log").read_text())
    end()
    for rank in range(2):
        np.testing.assert_array_equal(job.result(rank), normal(300_000, 0) + normal(300_000, 1))


def test_a_frozen_rank_is_reported_and_may_come_back(tmp_path):
    def signal_it(number):
        os.kill(job.pid(1), number)

    with Job(2) as job:
        for rank in range(2):
            job.start(rank, reduce_after_the_report, tmp_path)
        check_that_it_is_reported_and_survived(
            job, tmp_path, lambda: signal_it(signal.SIGSTOP), lambda: signal_it(signal.SIGCONT)
        )


def test_an_outage_is_reported_and_survived(tmp_path):
    with Internet(2, None) as network, Job(2) as job:
        places = [network.place(host) for host in range(2)]
        for rank in range(2):
            job.start(
                rank, reduce_after_the_report, tmp_path, places, MASTER_ADDR=network.address(0)
            )
        check_that_it_is_reported_and_survived(
            job, tmp_path, lambda: network.cut_off([1]), lambda: network.cut_off([])
        )


def broadcast_and_return(rank, place):
    enter(place)
    kept.append(group := tw.init())  # As DDP keeps one, so that nothing closes it.
    group.barrier()
    return group.broadcast(normal(150_000, rank))[-1]


kept = []


def test_a_child_of_multiprocessing_delivers_its_last_bytes_over_a_slow_link():
    with Internet(2, 2 * 10**6) as network, Job(2) as job:
        for rank in range(2):
            job.start(
                rank, broadcast_and_return, network.place(rank), MASTER_ADDR=network.address(0)
            )
        assert job.result(1) == normal(150_000, 0)[-1]


def timeouts(rank, backend):
    def of(**options):
        with tw.init(**options) as group:
            return group._core.options.timeout

    dist.init_process_group(backend, timeout=timedelta(hours=2))
    other = dist.new_group(timeout=timedelta(minutes=5))
    found = [of(process_group=dist.group.WORLD), of(process_group=other)]
    found += [of(process_group=other, timeout=400), of()]
    dist.barrier()
    return found


@pytest.mark.parametrize("backend", ["gloo", "thinwire"])
def test_the_timeout_comes_from_the_process_group(backend):
    assert in_processes(2, timeouts, backend) == [[7200, 300, 400, 1800]] * 2
