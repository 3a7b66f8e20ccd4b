"""Tests store workers and servers that die, leave or lag, mostly as real processes."""

import contextlib
import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import thinwire as tw
from ranks import Job, eventually, free_port, in_processes, send_to_test, thinwire
from stores import heartbeat_timeout_for, init_with_heartbeat_for, run_example, with_store
from thinwire._collective.group import close_all


def run_server(rank, workers, servers, how):
    tw.serve(
        os.environ["THINWIRE_STORE"],
        workers=workers,
        servers=servers,
        index=rank - workers,
        heartbeat_timeout=heartbeat_timeout_for(how),
    )


def start_workers_and_servers(job, servers, body, *arguments, how=None):
    variables = {"THINWIRE_STORE": f"127.0.0.1:{free_port()}", "THINWIRE_SERVERS": str(servers)}
    for rank in range(job.size):
        job.start(rank, body, *arguments, **variables)
    for rank in range(job.size, job.size + servers):
        job.start(rank, run_server, job.size, servers, how, **variables)


def train_while_rank_zero_leaves(rank, mode, how):
    """Rank 0 leaves at step 2: by the signal ``how``, or by returning if that is None."""
    with init_with_heartbeat_for(how) as group:
        store = tw.ParameterStore(
            group, mode, staleness=1 if mode == "async" else None, shard_above=0
        )
        store.init("w", np.zeros(200_000))
        store.set_optimizer("add")
        for step in range(5):
            if (rank, step) == (0, 2):
                return os.kill(os.getpid(), how) if how else None
            store.pushpull("w", np.ones(200_000))
        store.barrier()
        return store.pull("w")[[0, -1]].tolist()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP, None])
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_lost_worker_is_an_error_in_sync_mode_and_tolerated_in_async_mode(mode, how):
    with Job(3) as job:
        start_workers_and_servers(job, 2, train_while_rank_zero_leaves, mode, how, how=how)
        for rank in (1, 2):
            if mode == "async":
                assert job.result(rank) == [12, 12]
                continue
            with pytest.raises(tw.PeerLostError, match="rank 0") as caught:
                job.result(rank)
            assert caught.value.rank == 0
        assert job.result(3) is job.result(4) is None


def test_a_worker_that_leaves_early_keeps_serving_its_shard():
    assert in_processes(3, train_while_rank_zero_leaves, "async", None) == [
        None,
        [12, 12],
        [12, 12],
    ]


def test_a_timeout_names_the_slow_worker_and_a_retry_counts_once():
    def set_up(group):
        with contextlib.suppress(tw.Error):  # On a busy machine this can time out too.
            store = tw.ParameterStore(group, servers=[0])
            store.init("w", np.zeros(3))
            return store

    def attempt():
        groups.extend(tw.local_groups(2, timeout=0.5))
        stores = list(pool.map(set_up, groups[-2:]))
        return all(stores) and stores

    groups = []
    with ThreadPoolExecutor(2) as pool:
        fast, slow = eventually(attempt)
        fast.push("w", np.full(3, 1.0), step=0)
        with pytest.raises(tw.TimeoutError, match="for rank 1 to push key 'w'"):
            fast.pull("w")
        fast.push("w", np.full(3, 1.0), step=0)
        slow.push("w", np.full(3, 2.0), step=0).wait()
        assert [fast.pull("w").tolist(), slow.pull("w").tolist()] == [[3, 3, 3]] * 2
        list(pool.map(tw.Group.close, groups))


def exit_rank_one_early(rank):
    def main():
        group = tw.init()
        stores = [tw.ParameterStore(group, mode, shard_above=0) for mode in ("async", "sync")]
        for store in stores:
            store.init("w", np.ones(200_000))
        if rank == 0:
            with pytest.raises(tw.PeerLostError, match="rank 1"):  # Raised once rank 1 is exiting.
                stores[1].pushpull("w", np.ones(200_000))
            assert stores[0].pull("w").all()
            with pytest.raises(tw.PeerLostError, match="rank 1"):
                group.barrier()

    main()
    gc.collect()
    close_all()  # This is what runs at exit.


def test_an_exiting_rank_still_serves_but_keeps_nobody_waiting():
    in_processes(2, exit_rank_one_early)


def push_until_killed(rank):
    gradient = np.arange(2_000_000, dtype=np.float32) % 7 + 1
    with tw.init() as group, tw.ParameterStore(group, "async") as store:
        store.init("w", 0 * gradient)
        store.set_optimizer("add")
        if rank == 1:
            store.push("w", gradient).wait()
            send_to_test()
            while True:
                store.push("w", gradient)
        store.barrier()
        return np.unique(store.pull("w") / gradient).tolist()


def test_a_killed_workers_async_pushes_count_wholly_or_not_at_all():
    with Job(2) as job:
        start_workers_and_servers(job, 2, push_until_killed)
        job.receive(1)
        os.kill(job.pid(1), signal.SIGKILL)
        [pushes] = job.result(0)
        assert pushes >= 1


def save_repeatedly(rank, path):
    store = tw.ParameterStore(tw.init())
    store.init("w", np.zeros(8_000_000, np.float32))
    store.set_optimizer("add")
    for step in range(1000):
        store.save(path)
        if step == 0:
            send_to_test()
        store.push("w", np.ones(8_000_000, np.float32))


@pytest.mark.parametrize("victim", [0, 2])
def test_a_death_during_a_save_leaves_the_last_checkpoint_whole(victim, tmp_path):
    def partial_files():
        return [path for path in tmp_path.iterdir() if path.suffix == ".partial"]

    with Job(1) as job:
        start_workers_and_servers(job, 2, save_repeatedly, tmp_path / "store")
        job.receive(0)
        eventually(partial_files)
        os.kill(job.pid(victim), signal.SIGKILL)
        if victim != 0:
            with pytest.raises(tw.PeerLostError, match="lost rank 2"):
                job.result(0)
            assert not partial_files()
    [values] = with_store(1, lambda store: (store.load(tmp_path / "store"), store.pull("w"))[1])
    assert values.min() == values.max()


SCRIPT = """
import os, sys, numpy as np, thinwire as tw

group = tw.init()
if "unused" not in sys.argv:
    store = tw.ParameterStore(group, "async")
    store.init("w", np.zeros(1))
    store.set_optimizer("add")
    store.push("w", np.ones(1)).wait()
    if group.rank == 1 and "dying" in sys.argv:
        os._exit(3)
    store.barrier()
    print(group.size, store.servers, store.pull("w"))
"""


@pytest.mark.parametrize(
    ("options", "word", "status", "lines"),
    [([], "", 0, 2), ([], "unused", 0, 0), (["--keep-going"], "dying", 3, 1)],
)
def test_the_launcher_starts_and_ends_servers(options, word, status, lines, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    done = thinwire("run", "-n", 2, "--servers", 2, *options, tmp_path / "job.py", word)
    assert (done.returncode, done.stdout.count("2 (2, 3) [2.]")) == (status, lines), done.stderr


def test_the_example_learns():
    with Job(2) as job:
        start_workers_and_servers(
            job, 2, run_example, "embedding.py", "--codec", "int8", "--steps", 200
        )
        output, _ = job.result(0), job.result(1)
    losses = [float(line.split("loss")[1].split()[0]) for line in output.splitlines()]
    assert losses[-1] < 0.45 < 0.6 < losses[0]
