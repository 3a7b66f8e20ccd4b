"""Validation loss of the demo's transformer after 300 steps, against plain DDP.

Loss does not depend on the link, so this runs on loopback.
"""

import argparse
import statistics

import thinwire as tw
from harness import verdict
from thinwire._bench.runner import run
from thinwire.demo._training import Trainer

STEPS = 300
MAX_LOSS_GAP_PERCENT = {("eden2", 2): 1.0, ("eden2", 4): 1.5, ("eden3", 4): 1.0}
"""The allowed loss increase over plain DDP in percent, by codec and rank count.

The first and last entries are the lossiest codecs that ``auto`` may choose.
"""
ALL_CODECS = """
    fp16 bf16 meanstd16 int8 uniform8 quantile8 blockwise8
    int4 int4:rounding=stochastic int4+ef int4+ef:beta=0.8,reset=1024,bits=8
    eden4 eden3 eden2 eden1 sign sign+ef threshold2 threshold2:threshold=0.001 threshold1
    topk topk+ef topk:fraction=0.1,bits=2+ef
"""


def final_loss(codec: str | None, seed: int, sgd: bool) -> tuple[float, bool]:
    trainer = Trainer(codec, seed, sgd=sgd)
    return trainer.loss_after(STEPS, windows=1024), trainer.replicas_identical()


def measure(group: tw.Group, codecs: list[str], seeds: int, sgd: bool) -> None:
    ranks = group.size
    codecs = codecs or [codec for codec, size in MAX_LOSS_GAP_PERCENT if size == ranks]
    plain = [final_loss(None, seed, sgd)[0] for seed in range(seeds)]
    print(f"Validation loss by seed: {STEPS} steps of {'SGD' if sgd else 'AdamW'}, {ranks} ranks")
    print(f"  {'plain DDP':36}" + "".join(f"{loss:8.4f}" for loss in plain))
    for codec in codecs:
        losses, identical = zip(
            *(final_loss(codec, seed, sgd) for seed in range(seeds)), strict=True
        )
        gaps = [100 * (ours / theirs - 1) for ours, theirs in zip(losses, plain, strict=True)]
        max_gap = None if sgd else MAX_LOSS_GAP_PERCENT.get((codec, ranks))
        score = verdict(max(gaps), at_most=max_gap)
        print(
            f"  {codec:36}{''.join(f'{gap:+7.2f}%' for gap in gaps)}  mean "
            f"{statistics.mean(gaps):+.2f}%  replicas {'identical' if all(identical) else 'DIFFER'}"
            f"  {score}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codecs", nargs="+", help="codec strings, or all")
    parser.add_argument("--sgd", action="store_true", help="instead of AdamW")
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    codecs = ALL_CODECS.split() if arguments.codecs == ["all"] else arguments.codecs
    for ranks in arguments.ranks:
        run(measure, codecs, arguments.seeds, arguments.sgd, ranks=ranks, backend="gloo")
