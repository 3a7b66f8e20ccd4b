"""Codecs beside the same ones in other libraries: 64 MiB of fp32, one thread.

A library that is not installed is left out.
"""

import os
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch

import peer_codecs as peers
import thinwire as tw
from harness import verdict
from peer_codecs import Contender
from thinwire._bench.timing import take_turns

Field = Callable[[torch.Tensor], Iterable[Contender | None]]
FIELDS: dict[str, Field] = {
    "fp16": lambda x: [peers.hivemind(x, "FLOAT16"), peers.eager_cast(x, torch.float16)],
    "bf16": lambda x: [peers.eager_cast(x, torch.bfloat16)],
    "meanstd16": lambda x: [peers.hivemind(x, "MEANSTD_16BIT"), peers.eager_meanstd(x)],
    "uniform8": lambda x: [peers.hivemind(x, "UNIFORM_8BIT")],
    "quantile8": lambda x: [peers.hivemind(x, "QUANTILE_8BIT")],
    "blockwise8": lambda x: [peers.hivemind(x, "BLOCKWISE_8BIT"), peers.bitsandbytes(x)],
    "int8": lambda x: [peers.eager_int8(x)],
    "int8:mode=asymmetric": lambda x: [peers.pi_quant(x, 8, "nearest")],
    "int4:mode=asymmetric": lambda x: [peers.pi_quant(x, 4, "nearest")],
    "int8:mode=asymmetric,rounding=stochastic": lambda x: [peers.pi_quant(x, 8, "stochastic")],
    "int4:mode=asymmetric,rounding=stochastic": lambda x: [peers.pi_quant(x, 4, "stochastic")],
    "topk": lambda x: [peers.eager_topk(x, x.numel()), peers.eager_topk(x, 4096)],
}


def judge(peer: str, side: str, times_faster: float, share_of_memcpy: float) -> str:
    if peer == "hivemind" or (peer.startswith("torch.topk") and side == "encode"):
        return verdict(times_faster, at_least=10)
    if times_faster < 1.2 and share_of_memcpy >= 1:
        return "at memcpy's rate: met"
    return verdict(times_faster, at_least=1.2)


def compare(x: torch.Tensor, codec: str) -> None:
    field = [peers.thinwire(x, codec), *filter(None, FIELDS[codec](x))]
    source = x.numpy()
    jobs: dict[str, Callable[[], object]] = {"memcpy": partial(np.copyto, source.copy(), source)}
    errors = {}
    for contender in field:
        data = contender.encode()
        errors[contender.name] = (contender.decode(data) - x).double().square().mean().item()
        jobs[f"{contender.name} encode"] = contender.encode
        jobs[f"{contender.name} decode"] = partial(contender.decode, data)
    samples = take_turns(jobs, rounds=15, warm_up=1)

    memcpy = samples["memcpy"]
    print(f"{codec}\n  {'memcpy':27}{memcpy.show()}")
    for name in errors:
        for side in ("encode", "decode"):
            ours, theirs = samples[f"thinwire {side}"], samples[f"{name} {side}"]
            ratio, share = theirs.median / ours.median, memcpy.median / ours.median
            score = f"ours is {ratio:4.1f} x faster, {judge(name, side, ratio, share)}"
            score = f"{share:.2f} x memcpy" if ours is theirs else score
            print(f"  {name:20}{side:7}{theirs.show()}  {score}")
        ratio = errors["thinwire"] / errors[name]
        score = (
            "" if name == "thinwire" else f"ours is {ratio:.3f} x, {verdict(ratio, at_most=1.05)}"
        )
        print(f"  {name:20}{'error':7}{errors[name]:17.4g}  {score}")


def main() -> None:
    warnings.simplefilter("ignore")
    os.environ["QUANTIZATION_THREADS"] = "1"  # hivemind's own pool.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    tw.set_num_threads(1)
    x = torch.randn(4096, 4096, generator=torch.Generator().manual_seed(0))
    print(f"64 MiB of fp32, one thread, {tw.instruction_set()}, PyTorch {torch.__version__}")
    for codec in sys.argv[1:] or FIELDS:
        compare(x, codec)


if __name__ == "__main__":
    main()
