"""Training with little traffic, and with peers that keep dying.

The text is the source of Python's standard library, of which a run sees each byte about once.
"""

import argparse
import itertools
import math
import os
import statistics
import sysconfig
import time
from concurrent import futures
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from harness import verdict
from swarm_peers import Peer, is_peer, take_orders
from thinwire._bench.runner import capped, run
from thinwire._launch.hosts import interface_bytes_sent
from thinwire.demo.model import ByteTransformer
from thinwire.torch import CollaborativeOptimizer, DiLoCo

CONTEXT, BATCH, PORT = 64, 8, 4747
DILOCO = {"sync_every": 64, "fragments": 2, "overlap_steps": 1, "codec": "eden4"}


class Task:
    def __init__(self, seed: int, steps: int, rate: float = 3e-3) -> None:
        library = Path(sysconfig.get_path("stdlib"))
        text = b"".join(path.read_bytes() for path in sorted(library.glob("*.py")))
        pages = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, 4096, 4096)
        held_out = torch.arange(len(pages)) % 20 == 0
        self._training = pages[~held_out].flatten().unfold(0, CONTEXT + 1, 1)
        self._validation = pages[held_out].flatten().unfold(0, CONTEXT + 1, 2 * CONTEXT)

        torch.manual_seed(seed)
        self.model = ByteTransformer(CONTEXT, width=96, depth=2)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=rate)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer,
            lambda step: min((step + 1) / 50, (1 + math.cos(math.pi * min(step / steps, 1))) / 2),
        )

    def backward(self, model: torch.nn.Module | None = None) -> None:
        self.optimizer.zero_grad()
        windows = self._training[torch.randint(len(self._training), (BATCH,))]
        (model or self.model)(windows.long()).backward()

    def clip(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)

    @torch.no_grad()
    def loss(self) -> float:
        batches = self._validation.split(64)
        return sum(float(self.model(it.long())) * len(it) for it in batches) / len(self._validation)


def with_ddp(seed: int, steps: int) -> tuple[float, int]:
    """Returns the loss and the bytes sent."""
    task = Task(seed, steps)
    model = DistributedDataParallel(task.model)
    torch.manual_seed(2 * seed + dist.get_rank())
    before = interface_bytes_sent()
    for _ in range(steps):
        task.backward(model)
        task.clip()
        task.optimizer.step()
        task.scheduler.step()
    sent = interface_bytes_sent() - before
    return task.loss(), sent


def with_diloco(swarm: tw.Swarm, seed: int, steps: int, momentum: float) -> tuple[float, int]:
    task = Task(seed, steps)
    torch.manual_seed(2 * seed + dist.get_rank())
    before = interface_bytes_sent()
    options: dict[str, Any] = DILOCO | {"outer_momentum": momentum, "key": f"{seed} {momentum}"}
    with DiLoCo(task.optimizer, swarm, scheduler=task.scheduler, **options) as optimizer:
        dist.barrier()
        for _ in range(steps):
            task.backward()
            task.clip()
            optimizer.step()
        optimizer.outer_step()
    sent = interface_bytes_sent() - before
    return task.loss(), sent


def against_ddp(group: tw.Group, secret: str, steps: int, seeds: int, momentum: float) -> None:
    print(f"DiLoCo in a swarm of 2 against DDP, {steps} steps each: {DILOCO}, momentum {momentum}")
    group.close()  # Its heartbeats would count among the bytes sent.
    gaps, savings = [], []
    with join([f"{os.environ['MASTER_ADDR']}:{PORT}"], secret) as swarm:
        for seed in range(seeds):
            exact, full = with_ddp(seed, steps)
            loss, sent = with_diloco(swarm, seed, steps, momentum)
            gaps.append(100 * (loss / exact - 1))
            savings.append(full / sent)
            print(
                f"  seed {seed}: loss {exact:.4f} and {loss:.4f},",
                f"{full / 1e6:.0f} and {sent / 1e6:.2f} MB sent",
            )
        dist.barrier()
    gap, saving = statistics.mean(gaps), min(savings)
    print(f"  {saving:.0f} x fewer bytes  {verdict(saving, 400)}")
    print(f"  loss {gap:+.2f}% ({min(gaps):+.2f} to {max(gaps):+.2f})  {verdict(gap, at_most=3)}")


def join(entries: list[str], secret: str | None = None) -> tw.Swarm:
    return tw.Swarm("run", secret, entries, listen=f"0.0.0.0:{PORT}")


def be_a_collaborator(entries: list[str], epochs: int) -> float:
    swarm = join(entries)
    task = Task(os.getpid(), epochs, rate=6e-3)
    torch.seed()
    with CollaborativeOptimizer(
        task.optimizer,
        swarm,
        scheduler=task.scheduler,
        target_batch_size=12 * BATCH,
        batch_size=BATCH,
        max_grad_norm=1,
        codec="eden4",
    ) as optimizer:
        while optimizer.epoch < epochs:
            task.backward()
            optimizer.step()
    return task.loss()


def collaborate(epochs: int, period: float | None) -> tuple[float, float, int]:
    """Returns the loss, the seconds and the count of kills, which go round the peers."""
    secret = tw.make_secret()
    with capped("100mbit", 3) as hosts, futures.ThreadPoolExecutor(3) as pool:
        entries = [f"{hosts.address(index)}:{PORT}" for index in range(3)]

        def start(index: int) -> Peer:
            return Peer(hosts, index, secret).order("collaborate", entries, epochs)

        began, peers = time.monotonic(), [start(index) for index in range(3)]
        try:
            losses = [pool.submit(peer.answer) for peer in peers]
            for kills in itertools.count():
                if ended := futures.wait(losses, period, futures.FIRST_COMPLETED).done:
                    break
                peers[index := kills % 3].kill()
                peers[index] = start(index)
                losses[index] = pool.submit(peers[index].answer)
            return ended.pop().result(), time.monotonic() - began, kills
        finally:
            for peer in peers:
                peer.kill()


def with_churn(epochs: int) -> None:
    print(f"The collaborative optimizer among 3 peers at 100 Mbit/s, {epochs} epochs")
    calm, seconds, _ = collaborate(epochs, None)
    print(f"  undisturbed: loss {calm:.4f} after {seconds:.0f} s")
    loss, seconds, kills = collaborate(epochs, 15)
    gap = 100 * (loss / calm - 1)
    print(
        f"  {kills} kills, 15 s apart: loss {loss:.4f} after {seconds:.0f} s, {gap:+.2f}% ",
        verdict(gap, at_most=3),
    )


if __name__ == "__main__":
    if is_peer():
        take_orders({"collaborate": be_a_collaborator})
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--steps", type=int, default=4096)
        parser.add_argument("--seeds", type=int, default=2)
        parser.add_argument("--momentum", type=float, default=0.6, help="the outer one")
        parser.add_argument("--epochs", type=int, default=600)
        arguments = parser.parse_args()
        settings = arguments.steps, arguments.seeds, arguments.momentum
        run(against_ddp, tw.make_secret(), *settings, hosts=capped("10gbit"), backend="gloo")
        with_churn(arguments.epochs)
