"""Tests swarm peers on simulated hosts that are killed, frozen, partitioned or behind NAT."""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import thinwire as tw
from ranks import DEADLINE, THINWIRE, Job, eventually, normal, send_to_test
from swarms import PORT, SECRET, Internet, enter
from thinwire.swarm._offers import Offers
from thinwire.swarm._swarm import _open_swarms
from thinwire.torch import CollaborativeOptimizer, DiLoCo

MEGABIT = 10**6


def join(place, entries, **options):
    enter(place)
    torch.set_num_threads(1)
    return tw.Swarm("test", SECRET, entries, f"0.0.0.0:{PORT}", **options)


def average_forever(rank, place, entries, size):
    """Checks each round against its members' inputs, and then reports the round to the test."""
    with join(place, entries) as swarm:
        given = [normal(300_000, peer) for peer in range(size)]
        eventually(lambda: len(swarm.peers()) == size)
        while True:
            x = given[rank].copy()
            report = swarm.average(
                x, 1 + rank, note=bytes([rank]), part_bytes=2**15, matchmaking_time=DEADLINE
            )
            ranks = [member.note[0] for member in report.members]
            exact = np.average([given[peer] for peer in ranks], 0, np.add(ranks, 1))
            np.testing.assert_allclose(x, exact, atol=1e-5)
            send_to_test((sorted(ranks), (report.id, hashlib.sha256(x).digest())))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_the_survivors_of_each_loss_agree_on_every_round(fault):
    """A round takes about 0.15 s. The sleeps only vary where in a round the fault falls.

    ``SwarmFault`` in tests/cpp checks in simulated time that a loss costs under five seconds.
    """
    with Internet(7, 100 * MEGABIT) as internet, Job(7) as job:
        for rank in range(7):
            job.start(rank, average_forever, internet.place(rank), [internet.entry(0)], 7)
        for victim, moment in enumerate([None, 0.07, 0, 0.03, 0.11, 0.14], start=-1):
            if moment is not None:
                time.sleep(moment)
                os.kill(job.pid(victim), fault)
            alive, histories = list(range(victim + 1, 7)), []
            for rank in alive:
                history = [job.receive(rank)]
                while history[-1][0] != alive:
                    history.append(job.receive(rank))
                histories.append(history)
            assert all(history == histories[0] for history in histories)


def train_forever(rank, place, entries, method="collaborative", options=None):
    """Reports each epoch to the test as (epoch, contributor count, digest of weights, loss)."""
    with join(place, entries) as swarm:
        torch.manual_seed(os.getpid())
        model = nn.Sequential(
            nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 1)
        )
        inner = torch.optim.Adam(model.parameters(), 1e-3)
        if method == "diloco":
            optimizer = DiLoCo(inner, swarm, sync_every=5, codec="int8", **options or {})
        else:
            settings = {"target_batch_size": 256, "batch_size": 32, "codec": "eden4"}
            optimizer = CollaborativeOptimizer(inner, swarm, **settings, **options or {})
        send_to_test(swarm.kind)
        while True:
            x = torch.randn(32, 8)
            optimizer.zero_grad()
            (loss := (model(x)[:, 0] - x[:, 0] * 2 + x[:, 1]).square().mean()).backward()
            last = optimizer.last_round
            if optimizer.step() and optimizer.last_round is not last:
                state = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
                count = len(optimizer.last_round.contributors)
                send_to_test((optimizer.epoch, count, hashlib.sha256(state).digest(), loss.item()))
            time.sleep(0.01)


def wait_for_agreement(job, ranks, after=0):
    """Waits for an epoch past ``after`` with just these ranks, and checks their weights match.

    Returns the first rank's report of that epoch.
    """
    deadline, last = time.monotonic() + DEADLINE, dict.fromkeys(ranks, (-1, 0))
    while True:
        epochs = {epoch_report[0] for epoch_report in last.values()}
        if (
            len(epochs) == 1
            and min(epochs) > after
            and all(epoch_report[1] == len(ranks) for epoch_report in last.values())
        ):
            assert len({epoch_report[2] for epoch_report in last.values()}) == 1
            return last[ranks[0]]
        assert time.monotonic() < deadline, f"they never agree: {last}"
        behind = min(ranks, key=lambda rank: last[rank][0])
        last[behind] = job.receive(behind)


def start_training(job, internet, ranks, *arguments, entry=0):
    for rank in ranks:
        job.start(rank, train_forever, internet.place(rank), [internet.entry(entry)], *arguments)
    for rank in ranks:
        assert job.receive(rank) == "full"


@pytest.mark.parametrize("method", ["collaborative", "diloco"])
def test_newcomers_catch_up_and_outlive_the_founders(method):
    with Internet(4, 100 * MEGABIT) as internet, Job(4) as job:
        start_training(job, internet, [0, 1], method)
        epoch, *_ = wait_for_agreement(job, [0, 1], after=5)
        start_training(job, internet, [2, 3], method, entry=1)
        epoch, *_ = wait_for_agreement(job, [0, 1, 2, 3], after=epoch)
        os.kill(job.pid(0), signal.SIGKILL)
        os.kill(job.pid(1), signal.SIGSTOP)
        epoch, *_ = wait_for_agreement(job, [2, 3], after=epoch + 20)
        os.kill(job.pid(1), signal.SIGCONT)
        assert wait_for_agreement(job, [1, 2, 3], after=max(epoch, 60))[3] < 0.5


def test_a_newcomer_joins_although_its_download_outlasts_epochs_and_timeouts():
    """Downloading the state of 1.1 MB takes 4 s."""
    with Internet(2, 2 * MEGABIT) as internet, Job(2) as job:
        options = {"matchmaking_time": 1, "timeout": 2}
        start_training(job, internet, [0], "collaborative", options)
        wait_for_agreement(job, [0], after=5)
        start_training(job, internet, [1], "collaborative", options)
        wait_for_agreement(job, [0, 1])


@pytest.mark.parametrize("quorum", [None, 3])
def test_a_partition_heals_to_one_state(quorum):
    with Internet(5, 100 * MEGABIT) as internet, Job(5) as job:
        start_training(job, internet, range(5), "collaborative", {"quorum": quorum})
        epoch, *_ = wait_for_agreement(job, [0, 1, 2, 3, 4], after=3)
        internet.cut_off([0, 1])
        epoch, *_ = wait_for_agreement(job, [2, 3, 4], after=epoch + 20)
        if quorum is None:
            epoch = max(epoch, wait_for_agreement(job, [0, 1], after=epoch)[0])
        else:
            assert {count for _, count, *_ in job.receive_pending(0) + job.receive_pending(1)} <= {
                5
            }
        internet.cut_off([])
        wait_for_agreement(job, [0, 1, 2, 3, 4], after=epoch)


def test_clients_behind_nat_train_through_a_public_peer_that_refuses_outsiders(tmp_path):
    (secret_file := tmp_path / "secret").write_bytes(f"\ufeff{SECRET}\r\n".encode())

    def thinwire(command, *arguments):
        words = [*THINWIRE, command, "test", *arguments]
        return internet.command(0 if command == "peer" else 3, words)

    def run(command, **variables):
        return subprocess.run(
            command, capture_output=True, text=True, timeout=DEADLINE, env=os.environ | variables
        )

    with Internet(4, 100 * MEGABIT) as internet, Job(2) as job:
        entry, homes = internet.entry(0), [internet.behind_nat(host) for host in (1, 2)]
        command = thinwire("peer", "--secret-file", secret_file, "--label", "[bold]door")
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as public:
            try:
                assert entry in public.stdout.readline()
                for rank in (0, 1):  # The second gets its state through the relay.
                    job.start(rank, train_forever, homes[rank], [entry])
                    assert job.receive(rank) == "client"
                    epoch, *_ = wait_for_agreement(job, [0, 1][: rank + 1], after=10)

                dial = f"socket.create_connection(({internet.address(0)!r}, {PORT}))"
                junk = f"import os, socket; {dial}.send(os.urandom(9999))"
                assert run(internet.command(3, [sys.executable, "-c", junk])).returncode == 0
                refused = run(thinwire("status", entry), THINWIRE_SECRET=tw.make_secret())
                assert (refused.returncode, "another secret" in refused.stderr) == (1, True)

                listed = json.loads(
                    run(thinwire("status", entry, "--json"), THINWIRE_SECRET=SECRET).stdout
                )
                assert sorted(peer["kind"] for peer in listed) == ["auxiliary", "client", "client"]
                steps = [
                    it["version"]["step"] for peer in listed for it in peer["progress"].values()
                ]
                assert min(steps) >= epoch - 1
                table = run(thinwire("status", entry, "--secret-file", secret_file)).stdout
                assert all(
                    words in table
                    for words in ("3 peers", "[bold]door", entry, "optimizer round", "B/s")
                )
                assert wait_for_agreement(job, [0, 1], after=max(*steps, 60))[3] < 0.5
            finally:
                public.terminate()
        assert public.returncode == 0


def die_after_sending(swarm, count):
    """Kills this process once ``count`` more bytes have left it."""
    limit = swarm.stats()["bytes_sent"] + count
    while swarm.stats()["bytes_sent"] < limit:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


def serve_state(rank, place, entries):
    """Offers 8 MB of state. Rank 0 dies after sending a third of it."""
    with join(place, entries) as swarm:
        swarm.offer_state(lambda: (None, [normal(2_000_000, 0)]), priority=-rank)
        send_to_test()
        if rank == 0:
            die_after_sending(swarm, 2_700_000)
        time.sleep(DEADLINE)


def download_and_check(rank, place, entries):
    with join(place, entries) as swarm:
        download = swarm.download_state()
        np.testing.assert_array_equal(download.tensors[0], normal(2_000_000, 0))
        return len(download.failures), download.bytes_received


def test_a_download_resumes_from_another_peer_when_its_source_is_killed():
    with Internet(3, 20 * MEGABIT) as internet, Job(3) as job:
        for rank in (0, 1):
            job.start(rank, serve_state, internet.place(rank), [internet.entry(0)])
            job.receive(rank)
        job.start(2, download_and_check, internet.place(2), [internet.entry(0)])
        failures, received = job.result(2)
        assert failures == 1
        assert received < 9_000_000  # Starting over would make it 10.7 MB.


def test_the_example_trains_in_several_terminals_that_join_and_leave():
    example = Path(__file__).parents[2] / "examples" / "swarm.py"

    def lines_until(terminal, words):
        return next(line for line in terminal.stdout if words in line)

    with Internet(1, MEGABIT) as internet, contextlib.ExitStack() as stack:

        def open_terminal():
            command = internet.command(0, [sys.executable, example])
            variables = os.environ | {"THINWIRE_SECRET": SECRET}
            terminal = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables)
            )
            stack.callback(terminal.kill)
            (deadline := threading.Timer(2 * DEADLINE, terminal.kill)).start()
            stack.callback(deadline.cancel)
            return terminal

        first, second = open_terminal(), open_terminal()
        lines_until(second, "peers 2")
        first.send_signal(signal.SIGINT)
        assert first.wait(DEADLINE) == 0
        third = open_terminal()
        while int((words := lines_until(third, "peers 2").split())[1].rstrip(":")) < 40:
            pass
        assert lines_until(second, f"epoch {words[1]}").split()[4:] == words[4:]
        assert float(words[3].rstrip(",")) < 3


def test_the_example_learns_with_diloco():
    example = Path(__file__).parents[2] / "examples" / "swarm.py"
    with Internet(1, MEGABIT) as internet:
        command = internet.command(0, [sys.executable, example, "--diloco", "--epochs", "3"])
        variables = os.environ | {"THINWIRE_SECRET": SECRET}
        output = subprocess.check_output(command, text=True, env=variables, timeout=150)
    assert float(output.split("epoch 3: loss ")[1].split(",")[0]) < 3.5  # It starts at 5.5.


def join_over_loopback(rank, place):
    with (
        join(place, [], kind="auxiliary"),
        tw.Swarm("test", SECRET, [f"127.0.0.1:{PORT}"]) as swarm,
    ):
        send_to_test(swarm.kind)
        swarm.offer_state(lambda: ("relayed", []))
        report = swarm.average(x := np.full(100_000, 1.0), group_size=2)
        send_to_test((x[0], report.failures))
        time.sleep(DEADLINE)


def join_from_another_host(rank, place, entry):
    enter(place)
    with tw.Swarm("test", SECRET, [entry], kind="client") as swarm:
        swarm.average(np.full(100_000, 3.0), group_size=2)
        return swarm.download_state().metadata


def test_a_peer_that_joins_over_loopback_does_not_announce_its_loopback_address():
    with Internet(2, 100 * MEGABIT) as internet, Job(2) as job:
        job.start(0, join_over_loopback, internet.place(0))
        assert job.receive(0) == "client"
        job.start(1, join_from_another_host, internet.place(1), internet.entry(0))
        assert (job.receive(0), job.result(1)) == ((2, ()), "relayed")


def train_and_die_serving_state(rank, place, entries, folder):
    """Once the file "armed" exists, the first peer asked for its state dies halfway through it."""
    make = Offers._snapshot

    def snapshot(offers, *request):
        with contextlib.suppress(FileNotFoundError):
            (folder / "armed").rename(folder / str(rank))
            [swarm] = _open_swarms
            threading.Thread(target=die_after_sending, args=(swarm, 500_000)).start()
        return make(offers, *request)

    Offers._snapshot = snapshot
    train_forever(rank, place, entries)


def test_a_newcomer_whose_state_source_dies_has_the_same_bits_after_its_first_epoch(tmp_path):
    """The state to download is 1.1 MB."""
    with Internet(3, 4 * MEGABIT) as internet, Job(3) as job:
        for rank in (0, 1):
            job.start(
                rank,
                train_and_die_serving_state,
                internet.place(rank),
                [internet.entry(0)],
                tmp_path,
            )
        assert [job.receive(rank) for rank in (0, 1)] == ["full"] * 2
        epoch, *_ = wait_for_agreement(job, [0, 1], after=3)
        (tmp_path / "armed").touch()
        start_training(job, internet, [2])
        [victim] = [int(path.name) for path in tmp_path.iterdir()]
        first, _, digest, _ = job.receive(2)
        assert first > epoch
        while (epoch_report := job.receive(1 - victim))[0] < first:
            pass
        assert (epoch_report[0], epoch_report[2]) == (first, digest)
        # Later epochs agree only if Adam's moments are the same too.
        wait_for_agreement(job, [1 - victim, 2], after=first + 2)
