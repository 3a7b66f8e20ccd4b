"""One rank of the suite that every engine must pass.

Usage: ``engine_contract.py ENGINE SCENARIO FOLDER``. SCENARIO names a function of this module, and
the rank writes that function's outcome to ``FOLDER/<rank>.json``.
"""

import atexit
import hashlib
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

import thinwire as tw


def values(rank, count=1_000_003):
    return np.random.default_rng(rank).standard_normal(count, np.float32)


def run_collectives(group):
    """Checks the exact collectives, then yields each collective's result under several codecs."""
    rank, size = group.rank, group.size
    x, everyone = values(rank), np.stack([values(peer) for peer in range(size)])
    np.testing.assert_allclose(group.all_reduce(x.copy()), everyone.sum(0), atol=1e-5)
    np.testing.assert_array_equal(group.all_gather(x), everyone)
    np.testing.assert_array_equal(group.broadcast(x.copy(), 1), everyone[1])
    exchanged = group.all_to_all(x[: 1000 * size])
    np.testing.assert_array_equal(exchanged, everyone[:, 1000 * rank :][:, :1000].ravel())

    for codec in ("none", "lossless", "eden2", "int4+ef", "uniform8:block=1048576"):
        works = [group.all_reduce(x.copy(), "mean", codec, key="a", async_op=True) for _ in "ab"]
        yield from (work.wait() for work in works)
        yield from group.reduce_scatter([x, x[:5]], "mean", codec, "b", local_codec="fp16")
        yield group.all_gather(x[: 99_999 * rank], codec, "c", sizes="auto")
        yield group.all_to_all(x[: 50_000 * size], codec, "d")
        sending = group.send(x, (rank + 1) % size, codec, "e", async_op=True)
        yield group.recv(np.empty_like(x), (rank - 1) % size)
        sending.wait()
    with group.split(rank % 2) as half:
        working = group.all_reduce(x.copy(), "max", async_op=True)
        yield half.all_reduce(x.copy(), codec="eden4")
        yield working.wait()


def results(group):
    """Scenario: returns a digest of every collective's result."""
    return [hashlib.sha256(result.data).hexdigest() for result in run_collectives(group)]


def mismatch(group):
    """Scenario: the ranks pass different numbers of tensors to one collective."""
    group.reduce_scatter([values(0)] * (1 + group.rank % 2))


def leaving_early(group):
    """Scenario: rank 0 sends a tensor and exits before rank 1 receives it."""
    if group.rank == 0:
        group.send(values(0, 30_000), 1)
        return True
    time.sleep(0.5)
    return group.rank > 1 or bool((group.recv(values(1, 30_000), 0) == values(0, 30_000)).all())


def make_signal_scenario(number):
    """Returns a scenario in which rank 1 sends itself signal ``number`` during an all-reduce."""

    def scenario(group):
        x = values(0)
        group.all_reduce(x)
        work = group.all_reduce(np.tile(x, 20), async_op=True)
        if group.rank == 1:
            os.kill(os.getpid(), number)
        work.wait()

    return scenario


killed, frozen = make_signal_scenario(signal.SIGKILL), make_signal_scenario(signal.SIGSTOP)


def report(group, scenario):
    try:
        outcome = globals()[scenario](group)
    except tw.Error as error:
        outcome = [type(error).__name__, getattr(error, "rank", None)]
    return {"engine": group.engine, "outcome": outcome}


def fail_if_a_carrier_thread_is_alive():
    """Fails every time, whereas a leftover thread aborts the process only if it wakes at exit."""
    if any(thread.name == "thinwire-carrier" for thread in threading.enumerate()):
        os._exit(3)


def main(engine, scenario, folder):
    if engine == "torch":
        import torch.distributed as dist

        atexit.register(fail_if_a_carrier_thread_is_alive)  # Runs after Thinwire's own.
        dist.init_process_group("gloo")
    heartbeat_timeout = 4 if scenario == "frozen" else None
    group = tw.init(engine=engine, heartbeat_timeout=heartbeat_timeout, ranks_per_host=2)
    Path(folder, f"{group.rank}.json").write_text(json.dumps(report(group, scenario)))


if __name__ == "__main__":
    main(*sys.argv[1:])
