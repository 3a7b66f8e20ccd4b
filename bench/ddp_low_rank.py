"""``lowrank`` beside PyTorch's PowerSGD hook: the time of a DDP step, and the loss.

Both have error feedback, warm start, and the two exact steps that the hook needs.
"""

import argparse
import statistics
from functools import partial

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from harness import verdict
from thinwire._bench.runner import capped_hosts, run
from thinwire._bench.timing import time_interleaved
from thinwire._launch.hosts import interface_bytes_sent
from thinwire.demo._training import Trainer

RANKS = (4, 32)
STEPS = 300
ONE_BUCKET = 100
"""A bucket size in MB that holds the whole model.

With two buckets, the hook's all-reduces get out of order on Gloo and abort the process.
"""


def add_power_sgd_hook(model: DistributedDataParallel, rank: int, seed: int) -> None:
    state = powerSGD_hook.PowerSGDState(
        None, rank, start_powerSGD_iter=2, random_seed=seed, batch_tensors_with_same_shape=True
    )
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


def make_power_sgd_trainer(rank: int, seed: int = 0) -> Trainer:
    trainer = Trainer(None, seed, bucket_cap_mb=ONE_BUCKET)
    add_power_sgd_hook(trainer.model, rank, seed)
    return trainer


def make_lowrank_trainer(rank: int, seed: int = 0, factors: str = "fp32") -> Trainer:
    return Trainer(f"lowrank:rank={rank},warmup=2,factors={factors}", seed)


def measure_time(_: tw.Group, link: str, rounds: int) -> None:
    variants = {"no communication": partial(Trainer(None).step, communicate=False)}
    for rank in RANKS:
        variants[f"PyTorch's hook, rank {rank}"] = partial(make_power_sgd_trainer(rank).step)
        variants[f"lowrank, rank {rank}"] = partial(make_lowrank_trainer(rank).step)
        variants[f"lowrank, rank {rank}, int8"] = partial(
            make_lowrank_trainer(rank, factors="int8").step
        )
    samples = time_interleaved(
        variants, rounds, before=dist.barrier, warm_up=4, bytes_sent=interface_bytes_sent
    )
    print(f"DDP step, 2 hosts at {link}")
    for name, sample in samples.items():
        score = ""
        if "lowrank" in name and (hook := samples.get(name.replace("lowrank", "PyTorch's hook"))):
            share = sample.median / hook.median
            score = f"{share:.2f} x the hook's time  {verdict(share, at_most=1)}"
        print(f"  {name:26}{sample.format()} {sample.megabytes:6.2f} MB sent  {score}")


def measure_loss(_: tw.Group, seeds: int) -> None:
    print(f"Validation loss by seed: {STEPS} steps of AdamW, 2 ranks")
    for rank in RANKS:
        means = []
        for name, make in (
            ("PyTorch's hook", make_power_sgd_trainer),
            ("lowrank", make_lowrank_trainer),
        ):
            losses = [make(rank, seed).loss_after(STEPS, 1024) for seed in range(seeds)]
            means.append(statistics.mean(losses))
            figures = "".join(f"{loss:8.4f}" for loss in losses)
            print(f"  {f'{name}, rank {rank}':26}{figures}  mean {means[-1]:.4f}")
        gap = 100 * (means[1] / means[0] - 1)
        print(f"  {gap:+.2f}% against the hook  {verdict(gap, at_most=0)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="for the loss. With 0, time only")
    parser.add_argument("--rounds", type=int, default=30, help="for the time. With 0, loss only")
    arguments = parser.parse_args()
    for link in ("1gbit", "100mbit") if arguments.rounds else ():
        run(measure_time, link, arguments.rounds, hosts=capped_hosts(link), backend="gloo")
    if arguments.seeds:
        run(measure_loss, arguments.seeds, backend="gloo")
