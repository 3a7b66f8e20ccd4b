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
from swarm_peers import Peer, is_peer, serve_commands
from thinwire._bench.runner import capped_hosts, run
from thinwire._launch.hosts import interface_bytes_sent
from thinwire.demo.model import ByteTransformer
from thinwire.torch import CollaborativeOptimizer, DiLoCo

CONTEXT, BATCH, PORT = 64, 8, 4747
DILOCO = {"sync_every": 64, "fragments": 2, "overlap_steps": 1, "codec": "eden4"}


def load_library_text() -> tuple[torch.Tensor, torch.Tensor]:
    """Returns training windows, and validation windows from every twentieth page."""
    library = Path(sysconfig.get_path("stdlib"))
    text = b"".join(path.read_bytes() for path in sorted(library.glob("*.py")))
    pages = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, 4096, 4096)
    held_out = torch.arange(len(pages)) % 20 == 0
    return (
        pages[~held_out].flatten().unfold(0, CONTEXT + 1, 1),
        pages[held_out].flatten().unfold(0, CONTEXT + 1, 2 * CONTEXT),
    )


class Task:
    """The model, data, optimizer and learning-rate schedule of one training run."""

    def __init__(self, seed: int, steps: int, rate: float = 3e-3) -> None:
        self._training, self._validation = load_library_text()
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


def train_ddp(seed: int, steps: int) -> tuple[float, int]:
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


def train_diloco(swarm: tw.Swarm, seed: int, steps: int, momentum: float) -> tuple[float, int]:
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


def compare_with_ddp(group: tw.Group, secret: str, steps: int, seeds: int, momentum: float) -> None:
    print(f"DiLoCo in a swarm of 2 against DDP, {steps} steps each: {DILOCO}, momentum {momentum}")
    group.close()  # The group's heartbeats would count as bytes sent.
    gaps, savings = [], []
    with join([f"{os.environ['MASTER_ADDR']}:{PORT}"], secret) as swarm:
        for seed in range(seeds):
            exact, full = train_ddp(seed, steps)
            loss, sent = train_diloco(swarm, seed, steps, momentum)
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


def join(initial_peers: list[str], secret: str | None = None) -> tw.Swarm:
    return tw.Swarm("run", secret, initial_peers, listen=f"0.0.0.0:{PORT}")


def run_collaborator(initial_peers: list[str], epochs: int) -> float:
    swarm = join(initial_peers)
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
    """Trains on 3 peers, killing and restarting one every ``period`` seconds, in rotation.

    Returns the loss, the elapsed seconds and the number of kills.
    """
    secret = tw.make_secret()
    with capped_hosts("100mbit", 3) as hosts, futures.ThreadPoolExecutor(3) as pool:
        initial_peers = [f"{hosts.address(index)}:{PORT}" for index in range(3)]

        def start(index: int) -> Peer:
            return Peer(hosts, index, secret).send_command("collaborate", initial_peers, epochs)

        began, peers = time.monotonic(), [start(index) for index in range(3)]
        try:
            losses = [pool.submit(peer.read_reply) for peer in peers]
            for kills in itertools.count():
                if ended := futures.wait(losses, period, futures.FIRST_COMPLETED).done:
                    break
                peers[index := kills % 3].kill()
                peers[index] = start(index)
                losses[index] = pool.submit(peers[index].read_reply)
            return ended.pop().result(), time.monotonic() - began, kills
        finally:
            for peer in peers:
                peer.kill()


def measure_churn(epochs: int) -> None:
    print(f"The collaborative optimizer among 3 peers at 100 Mbit/s, {epochs} epochs")
    baseline_loss, seconds, _ = collaborate(epochs, None)
    print(f"  undisturbed: loss {baseline_loss:.4f} after {seconds:.0f} s")
    loss, seconds, kills = collaborate(epochs, 15)
    gap = 100 * (loss / baseline_loss - 1)
    print(
        f"  {kills} kills, 15 s apart: loss {loss:.4f} after {seconds:.0f} s, {gap:+.2f}% ",
        verdict(gap, at_most=3),
    )


if __name__ == "__main__":
    if is_peer():
        serve_commands({"collaborate": run_collaborator})
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--steps", type=int, default=4096)
        parser.add_argument("--seeds", type=int, default=2)
        parser.add_argument("--momentum", type=float, default=0.6, help="the outer one")
        parser.add_argument("--epochs", type=int, default=600)
        arguments = parser.parse_args()
        settings = arguments.steps, arguments.seeds, arguments.momentum
        run(
            compare_with_ddp,
            tw.make_secret(),
            *settings,
            hosts=capped_hosts("10gbit"),
            backend="gloo",
        )
        measure_churn(arguments.epochs)
