"""A DDP training step of the demo's transformer, between two hosts on capped links."""

import sys
from collections.abc import Callable
from functools import partial

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import harness
from harness import take_turns, verdict
from thinwire.demo import text
from thinwire.demo.training import Trainer

ROUNDS = {"1gbit": 60, "100mbit": 20}


def measure(link: str) -> None:
    corpus = text.load()
    hooked = Trainer(corpus, None)
    hooked.model.register_comm_hook(None, fp16_compress_hook)
    contenders: dict[str, Callable[[], object]] = {
        "no communication": partial(Trainer(corpus, None).step, communicate=False),
        "plain DDP": Trainer(corpus, None).step,
        "PyTorch's fp16 hook": hooked.step,
        "int8": Trainer(corpus, "int8").step,
        "eden2": Trainer(corpus, "eden2").step,
    }
    samples = take_turns(contenders, ROUNDS[link], before=dist.barrier, warm_up=3)
    print(f"DDP step, 2 hosts at {link}")
    for name, sample in samples.items():
        overhead = sample.median / samples["no communication"].median
        speed_up = samples["plain DDP"].median / sample.median
        score = verdict(overhead, at_most=1.25) if link == "1gbit" else verdict(speed_up, 6)
        print(
            f"  {name:20}{sample.show()} {sample.megabytes:6.2f} MB sent {overhead:6.2f} x no "
            f"communication {speed_up:6.2f} x faster than plain  {score if name == 'eden2' else ''}"
        )


def main() -> None:
    if not harness.is_rank():
        for link in ROUNDS:
            harness.run_ranks(2, link, [link])
        return
    harness.share_the_machine()
    dist.init_process_group("gloo")
    measure(sys.argv[1])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
