"""``lowrank`` beside PyTorch's PowerSGD hook: the time of a DDP step, and the loss.

Both have error feedback, warm start, and the two exact steps that the hook needs.
"""

import argparse
import statistics
import sys
from functools import partial

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import harness
from harness import take_turns, verdict
from thinwire.demo import text
from thinwire.demo._training import Trainer

RANKS = (4, 32)
STEPS = 300
ONE_BUCKET = 100
"""In MB. With two buckets, the hook's reductions get out of order on Gloo and end the process."""


def add_power_sgd_hook(model: DistributedDataParallel, rank: int, seed: int) -> None:
    state = powerSGD_hook.PowerSGDState(
        None, rank, start_powerSGD_iter=2, random_seed=seed, batch_tensors_with_same_shape=True
    )
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


def hooked(rank: int, seed: int = 0) -> Trainer:
    trainer = Trainer(text.load(), None, seed, bucket_cap_mb=ONE_BUCKET)
    add_power_sgd_hook(trainer.model, rank, seed)
    return trainer


def ours(rank: int, seed: int = 0, factors: str = "fp32") -> Trainer:
    return Trainer(text.load(), f"lowrank:rank={rank},warmup=2,factors={factors}", seed)


def measure_time(link: str, rounds: int) -> None:
    contenders = {"no communication": partial(Trainer(text.load(), None).step, communicate=False)}
    for rank in RANKS:
        contenders[f"PyTorch's hook, rank {rank}"] = partial(hooked(rank).step)
        contenders[f"lowrank, rank {rank}"] = partial(ours(rank).step)
        contenders[f"lowrank, rank {rank}, int8"] = partial(ours(rank, factors="int8").step)
    samples = take_turns(contenders, rounds, before=dist.barrier, warm_up=4)
    print(f"DDP step, 2 hosts at {link}")
    for name, sample in samples.items():
        score = ""
        if (
            hook := samples.get(name.replace("lowrank", "PyTorch's hook"))
            if "lowrank" in name
            else None
        ):
            share = sample.median / hook.median
            score = f"{share:.2f} x the hook's time  {verdict(share, at_most=1)}"
        print(f"  {name:26}{sample.show()} {sample.megabytes:6.2f} MB sent  {score}")


def final_loss(trainer: Trainer) -> float:
    for _ in range(STEPS):
        trainer.step()
    return trainer.validation_loss(windows=1024)


def measure_loss(seeds: int) -> None:
    print(f"Validation loss by seed: {STEPS} steps of AdamW, 2 ranks")
    for rank in RANKS:
        means = []
        for name, make in (("PyTorch's hook", hooked), ("lowrank", ours)):
            losses = [final_loss(make(rank, seed)) for seed in range(seeds)]
            means.append(statistics.mean(losses))
            figures = "".join(f"{loss:8.4f}" for loss in losses)
            print(f"  {f'{name}, rank {rank}':26}{figures}  mean {means[-1]:.4f}")
        gap = 100 * (means[1] / means[0] - 1)
        print(f"  {gap:+.2f}% against the hook  {verdict(gap, at_most=0)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="for the loss. With 0, time only")
    parser.add_argument("--rounds", type=int, default=30, help="for the time. With 0, loss only")
    parser.add_argument("--link", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not harness.is_rank():
        for link in ("1gbit", "100mbit") if arguments.rounds else ():
            harness.run_ranks(2, link, [*sys.argv[1:], "--link", link])
        if arguments.seeds:
            harness.run_ranks(2, None, sys.argv[1:])
        return
    harness.share_the_machine()
    dist.init_process_group("gloo")
    measure_time(arguments.link, arguments.rounds) if arguments.link else measure_loss(
        arguments.seeds
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
