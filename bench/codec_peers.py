"""Compares codecs with their equivalents in other libraries, on 64 MiB of fp32 and one thread.

Libraries that are not installed are skipped.
"""

import os
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch

import baseline_codecs
import thinwire as tw
from baseline_codecs import Implementation
from harness import verdict
from thinwire._bench.timing import time_interleaved

BaselineFactory = Callable[[torch.Tensor], Iterable[Implementation | None]]
BASELINES: dict[str, BaselineFactory] = {
    "fp16": lambda x: [
        baseline_codecs.hivemind(x, "FLOAT16"),
        baseline_codecs.eager_cast(x, torch.float16),
    ],
    "bf16": lambda x: [baseline_codecs.eager_cast(x, torch.bfloat16)],
    "meanstd16": lambda x: [
        baseline_codecs.hivemind(x, "MEANSTD_16BIT"),
        baseline_codecs.eager_meanstd(x),
    ],
    "uniform8": lambda x: [baseline_codecs.hivemind(x, "UNIFORM_8BIT")],
    "quantile8": lambda x: [baseline_codecs.hivemind(x, "QUANTILE_8BIT")],
    "blockwise8": lambda x: [
        baseline_codecs.hivemind(x, "BLOCKWISE_8BIT"),
        baseline_codecs.bitsandbytes(x),
    ],
    "int8": lambda x: [baseline_codecs.eager_int8(x)],
    "int8:mode=asymmetric": lambda x: [baseline_codecs.pi_quant(x, 8, "nearest")],
    "int4:mode=asymmetric": lambda x: [baseline_codecs.pi_quant(x, 4, "nearest")],
    "int8:mode=asymmetric,rounding=stochastic": lambda x: [
        baseline_codecs.pi_quant(x, 8, "stochastic")
    ],
    "int4:mode=asymmetric,rounding=stochastic": lambda x: [
        baseline_codecs.pi_quant(x, 4, "stochastic")
    ],
    "topk": lambda x: [
        baseline_codecs.eager_topk(x, x.numel()),
        baseline_codecs.eager_topk(x, 4096),
    ],
}


def check_target(baseline: str, operation: str, times_faster: float, share_of_memcpy: float) -> str:
    if baseline == "hivemind" or (baseline.startswith("torch.topk") and operation == "encode"):
        return verdict(times_faster, at_least=10)
    if times_faster < 1.2 and share_of_memcpy >= 1:
        return "at memcpy's rate: met"
    return verdict(times_faster, at_least=1.2)


def compare(x: torch.Tensor, codec: str) -> None:
    implementations = [baseline_codecs.thinwire(x, codec), *filter(None, BASELINES[codec](x))]
    source = x.numpy()
    jobs: dict[str, Callable[[], object]] = {"memcpy": partial(np.copyto, source.copy(), source)}
    errors = {}
    for implementation in implementations:
        data = implementation.encode()
        errors[implementation.name] = (
            (implementation.decode(data) - x).double().square().mean().item()
        )
        jobs[f"{implementation.name} encode"] = implementation.encode
        jobs[f"{implementation.name} decode"] = partial(implementation.decode, data)
    samples = time_interleaved(jobs, rounds=15, warm_up=1)

    memcpy = samples["memcpy"]
    print(f"{codec}\n  {'memcpy':27}{memcpy.format()}")
    for name in errors:
        for operation in ("encode", "decode"):
            ours, theirs = samples[f"thinwire {operation}"], samples[f"{name} {operation}"]
            ratio, share = theirs.median / ours.median, memcpy.median / ours.median
            score = f"ours is {ratio:4.1f} x faster, {check_target(name, operation, ratio, share)}"
            score = f"{share:.2f} x memcpy" if ours is theirs else score
            print(f"  {name:20}{operation:7}{theirs.format()}  {score}")
        ratio = errors["thinwire"] / errors[name]
        score = (
            "" if name == "thinwire" else f"ours is {ratio:.3f} x, {verdict(ratio, at_most=1.05)}"
        )
        print(f"  {name:20}{'error':7}{errors[name]:17.4g}  {score}")


def main() -> None:
    warnings.simplefilter("ignore")
    os.environ["QUANTIZATION_THREADS"] = "1"  # Limits hivemind's own thread pool.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    tw.set_num_threads(1)
    x = torch.randn(4096, 4096, generator=torch.Generator().manual_seed(0))
    print(f"64 MiB of fp32, one thread, {tw.instruction_set()}, PyTorch {torch.__version__}")
    for codec in sys.argv[1:] or BASELINES:
        compare(x, codec)


if __name__ == "__main__":
    main()
