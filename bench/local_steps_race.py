"""Races to plain DDP's loss at a link ratio of 400: ``compress``, torchft and Accelerate.

The peers send whole fp32 updates, and wait for them. Each is tried at several intervals, and is
judged after each of its rounds, when its ranks agree. Validation is not timed.
"""

import argparse
import contextlib
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import TypeAlias

import torch
import torch.distributed as dist

import thinwire as tw
from harness import verdict
from local_steps import STEPS, VALIDATION_WINDOWS, plain_run, rate_for, seconds_of
from thinwire._base.units import describe_rate
from thinwire._bench.runner import run
from thinwire._launch.hosts import Hosts
from thinwire.demo._training import Trainer

OURS, LIGHTHOUSE_PORT, STORE_PORT = "Thinwire", 29510, 29520
Interval: TypeAlias = Callable[[], object]
"""Trains for one interval, after which the ranks have the same weights."""


@contextlib.contextmanager
def thinwire_auto(interval: int) -> Iterator[tuple[Trainer, Interval]]:
    trainer = Trainer("auto", local_steps="auto", init_sync=False)

    def train() -> None:
        for _ in range(interval):
            trainer.step()
        trainer.compression.sync()

    yield trainer, train


@contextlib.contextmanager
def accelerate_local_sgd(interval: int) -> Iterator[tuple[Trainer, Interval]]:
    from accelerate import Accelerator
    from accelerate.local_sgd import LocalSGD

    trainer = Trainer(None, init_sync=False)
    local_sgd = LocalSGD(Accelerator(cpu=True), trainer.model, interval)

    def train() -> None:
        for _ in range(interval):
            trainer.step()
            local_sgd.step()

    with trainer.model.no_sync():  # As LocalSGD's own context does, which ends with another round.
        yield trainer, train


@contextlib.contextmanager
def torchft_diloco(interval: int) -> Iterator[tuple[Trainer, Interval]]:
    """The outer momentum is 0.6, as the paper's 0.9 does far worse at this size."""
    import torchft
    from torchft.local_sgd import DiLoCo

    trainer, rank, patience = Trainer(None, init_sync=False), dist.get_rank(), timedelta(hours=1)
    first = os.environ["MASTER_ADDR"]
    own = f"{first.rpartition('.')[0]}.{rank + 1}"
    with contextlib.ExitStack() as stack:
        if rank == 0:
            program = Path(sys.executable).with_name("torchft_lighthouse")
            options = "--bind", f"{own}:{LIGHTHOUSE_PORT}", "--min_replicas", "2"
            patient = "--heartbeat_timeout_ms", "600000"
            lighthouse = subprocess.Popen([program, *options, *patient], stderr=subprocess.DEVNULL)
            stack.enter_context(lighthouse)
            stack.callback(lighthouse.terminate)
        store = dist.TCPStore(own, STORE_PORT, is_master=True, wait_for_workers=False)
        manager = torchft.Manager(
            torchft.ProcessGroupGloo(patience),
            *(lambda _: None, dict),
            min_replica_size=2,
            use_async_quorum=False,
            timeout=patience,
            quorum_timeout=patience,
            rank=0,
            world_size=1,
            store_addr=own,
            store_port=store.port,
            lighthouse_addr=f"http://{first}:{LIGHTHOUSE_PORT}",
            replica_id=str(rank),
            hostname=own,
            init_sync=False,
        )
        stack.callback(manager.shutdown, wait=False)
        module = trainer.model.module
        outer = torch.optim.SGD(module.parameters(), 0.7, momentum=0.6, nesterov=True)
        stack.enter_context(DiLoCo(manager, [module], trainer.optimizer, outer, interval))

        def train() -> None:
            rounds = manager.current_step()
            for _ in range(interval):
                trainer.step(communicate=False)
            assert manager.current_step() == rounds + 1, "torchft has rolled the round back"

        yield trainer, train
        dist.barrier()


CONTENDERS = {OURS: thinwire_auto, "torchft": torchft_diloco, "Accelerate": accelerate_local_sgd}


def time_to_goal(group: tw.Group, name: str, interval: int, goal: float, limit: float) -> float:
    """Returns the seconds to reach ``goal``, or infinity if ``limit`` comes first."""
    group.close()
    seconds, steps, loss = torch.zeros(()), 0, math.inf
    with CONTENDERS[name](interval) as (trainer, train):
        # It stops when another interval would end after the limit.
        while loss > goal and (not steps or seconds * (1 + interval / steps) < limit):
            seconds += seconds_of(train)
            dist.broadcast(seconds, 0)
            steps, loss = steps + interval, trainer.validation_loss(VALIDATION_WINDOWS)
    print(f"  {name}, {interval:4}: {loss / goal - 1:+.1%} after {steps} steps, {seconds:.0f} s")
    return float(seconds) if loss <= goal else math.inf


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS, help="of plain DDP, for the goal")
    parser.add_argument("--intervals", type=int, nargs="+", default=[150, 300, 600, 900])
    parser.add_argument("--ratio", type=int, default=400)
    arguments = parser.parse_args()
    os.environ["RUST_LOG"] = "error"  # torchft would log every round.
    goal, idle, nbytes = run(plain_run, 0, arguments.steps, backend="gloo", cores="pin")
    rate = rate_for(arguments.ratio, idle, nbytes)
    print(f"{describe_rate(rate)}: plain DDP reaches {goal:.4f} in {arguments.steps} steps")

    def race(name: str, interval: int, limit: float) -> float:
        hosts = Hosts(2, rate)
        return run(
            time_to_goal, name, interval, goal, limit, hosts=hosts, backend="gloo", cores="pin"
        )

    ours = race(OURS, max(arguments.steps // 10, 1), 10 * arguments.steps * idle)
    for name in [*CONTENDERS][1:]:
        # The target is met if the peer has not arrived in twice our time.
        best = min(race(name, interval, 2 * ours) for interval in arguments.intervals)
        share = f"{ours / best:.2f}" if best < math.inf else "under 0.5"
        print(f"our time over {name}'s best: {share}  {verdict(ours / best, at_most=0.5)}")
