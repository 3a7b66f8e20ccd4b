"""Runs one long-lived process while its swarm and group peers join, leave, die and freeze.

That process's memory, threads and descriptors must stay flat. THINWIRE_SOAK_SECONDS sets the
duration.
"""

import gc
import itertools
import os
import random
import signal
import statistics
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import thinwire as tw
from ranks import DEADLINE, Job, eventually, job_variables, normal, send_to_test, squared_error
from swarms import SECRET

SECONDS = float(os.environ.get("THINWIRE_SOAK_SECONDS", "0"))
MIN_EPISODES = 6
SIGNALS = signal.SIGKILL, signal.SIGSTOP, signal.SIGINT
COUNT = 50_000


def average_and_check(swarm, seed):
    """Runs one round, checks its mean, and returns the number of members."""
    x = normal(COUNT, seed)
    report = swarm.average(x, codec="int8+ef", key="x", note=bytes([seed]), matchmaking_time=1)
    mean = np.mean([normal(COUNT, member.note[0]) for member in report.members], axis=0)
    assert squared_error(x, mean) < 1e-2
    return len(report.members)


def run_swarm_peer(rank, entry):
    with tw.Swarm("soak", SECRET, entry, kind=("full", "client")[rank % 2]) as swarm:
        assert swarm.download_state().metadata == "state"
        send_to_test()
        while True:
            average_and_check(swarm, rank)


def run_group_rank(rank, secret, on_started=lambda: None):
    """Uses collectives, gossip, a window and a store in a loop, until an operation fails."""
    with tw.init(DEADLINE, secret=secret, heartbeat_timeout=2) as group:
        x, pulled = normal(COUNT, rank), np.empty(COUNT, np.float32)
        gossip = tw.Gossip(group, tw.topology.ring(group.size))
        window = gossip.window("x", x)
        store = tw.ParameterStore(group)
        store.init("w", x)
        group.barrier()
        on_started()
        while True:
            group.all_reduce(x, "mean", "int4+ef", key="x")
            gossip.average(x)
            window.put(x)
            store.push("w", x, "int8")
            store.pull("w", pulled)


def signal_after_random_delay(job, name, signal_number):
    timer = threading.Timer(random.uniform(0, 0.3), os.kill, (job.pid(name), signal_number))
    timer.start()
    return timer


def swarm_episode(swarm, signal_number):
    with Job(3) as job:
        for rank in (1, 2):
            job.start(rank, run_swarm_peer, swarm.address)
            job.receive(rank)
        eventually(lambda: average_and_check(swarm, 0) == 3)
        timer = signal_after_random_delay(job, random.choice((1, 2)), signal_number)
        eventually(lambda: average_and_check(swarm, 0) == 2)
        timer.join()
    swarm.put(f"visit {time.time()}", bytes(1000), lifetime=5)


def group_episode(signal_number):
    secret, timers = random.choice((None, SECRET)), []
    with Job(3) as job:
        os.environ.update(job_variables(0, job.size, job.port))
        for rank in (1, 2):
            job.start(rank, run_group_rank, secret)
        with pytest.raises(tw.Error, match="rank"):
            run_group_rank(
                0, secret, lambda: timers.append(signal_after_random_delay(job, 2, signal_number))
            )
        timers[0].join()


def resource_usage():
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    threads, descriptors = (len(list(Path("/proc/self", it).iterdir())) for it in ("task", "fd"))
    return {"MiB": resident / 2**20, "threads": threads, "descriptors": descriptors}


def run_long_lived_process(_):
    random.seed(0)
    samples, end = [], time.monotonic() + SECONDS
    with tw.Swarm("soak", SECRET) as swarm:
        swarm.offer_state(lambda: ("state", [normal(COUNT, 0)]))
        for signal_number in itertools.cycle(SIGNALS):
            if len(samples) >= MIN_EPISODES and time.monotonic() > end:
                return
            swarm_episode(swarm, signal_number)
            group_episode(signal_number)
            samples.append(resource_usage())
            send_to_test(samples[-1])


@pytest.mark.timeout(SECONDS + 180)
def test_memory_threads_and_descriptors_stay_flat_under_churn():
    with Job(1) as job:
        job.start(0, run_long_lived_process)
        samples = list(iter(lambda: job.receive(0), None))
    third = len(samples) // 3
    # The first third is for pools and the allocator to settle.
    for name, slack in (("MiB", 4), ("threads", 0), ("descriptors", 0)):
        thirds = samples[:third], samples[third:-third], samples[-third:]
        levels = [statistics.median_low(sample[name] for sample in part) for part in thirds]
        print(f"{name} in each third of {len(samples)} episodes:", *(f"{n:.4g}" for n in levels))
        assert levels[2] <= levels[1] + slack
