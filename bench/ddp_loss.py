"""Validation loss of the demo's transformer after 300 AdamW steps, against plain DDP.

Loss does not depend on the link, so this runs on loopback.
"""

import argparse
import statistics
import sys

import torch.distributed as dist

import harness
from harness import verdict
from thinwire.demo import text
from thinwire.demo.training import Trainer

STEPS = 300
MOST_PERCENT = {2: 1.0, 4: 1.5}


def final_loss(codec: str | None, seed: int) -> tuple[float, bool]:
    trainer = Trainer(text.load(), codec, seed)
    for _ in range(STEPS):
        trainer.step()
    return trainer.validation_loss(windows=1024), trainer.replicas_identical()


def measure(codecs: list[str], seeds: int) -> None:
    ranks = dist.get_world_size()
    plain = [final_loss(None, seed)[0] for seed in range(seeds)]
    print(f"Validation loss after {STEPS} steps, {ranks} ranks, for each seed")
    print(f"  {'plain DDP':10}" + "".join(f"{loss:8.4f}" for loss in plain))
    for codec in codecs:
        losses, identical = zip(*(final_loss(codec, seed) for seed in range(seeds)), strict=True)
        gaps = [100 * (ours / theirs - 1) for ours, theirs in zip(losses, plain, strict=True)]
        score = verdict(max(gaps), at_most=MOST_PERCENT.get(ranks)) if codec == "eden2" else ""
        print(
            f"  {codec:10}{''.join(f'{gap:+7.2f}%' for gap in gaps)}  mean "
            f"{statistics.mean(gaps):+.2f}%  replicas {'identical' if all(identical) else 'DIFFER'}"
            f"  {score}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codecs", nargs="+", default=["eden2"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if not harness.is_rank():
        for ranks in arguments.ranks:
            harness.run_ranks(ranks, None, sys.argv[1:])
        return
    dist.init_process_group("gloo")
    measure(arguments.codecs, arguments.seeds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
