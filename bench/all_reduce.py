"""All-reduce against Gloo's fp32, between hosts on capped links."""

import statistics
import sys
import timeit
from functools import partial

import torch
import torch.distributed as dist

import harness
import thinwire as tw
from harness import take_turns, verdict
from thinwire._timing import Sample

CODECS = ("none", "fp16", "int8", "int4", "eden2")
# The least speed-up over Gloo on 32 MiB, by hosts and link.
TARGETS: dict[tuple[int, str], dict[str, float]] = {
    (2, "1gbit"): {"none": 0.95, "int8": 3.5, "int4": 6, "eden2": 9},
    (4, "1gbit"): {"none": 0.95, "int8": 3.5, "int4": 6},
    (2, "10gbit"): {"int8": 2},
}


def large(group: tw.Group, link: str) -> None:
    source = torch.randn(2**23, generator=torch.Generator().manual_seed(group.rank))
    exact, x = source.clone(), source.clone()
    dist.all_reduce(exact)

    def reset() -> None:
        x.copy_(source)
        group.barrier()

    def timed(codec: str | None) -> None:
        group.all_reduce(x, codec=codec) if codec else dist.all_reduce(x)
        group.barrier()  # The time is the slowest rank's.

    contenders = {codec or "Gloo": partial(timed, codec) for codec in (None, *CODECS)}
    samples = take_turns(contenders, rounds=15, before=reset)
    print(f"All-reduce of 32 MiB, {group.size} hosts at {link}")
    for name, sample in samples.items():
        line = f"  {name:6}{sample.show()} {sample.megabytes:6.2f} MB sent"
        if name != "Gloo":
            group.all_reduce(source, codec=name, out=x)
            error = (x - exact).square().sum() / exact.square().sum()
            ratio = samples["Gloo"].median / sample.median
            line += f"  squared error {error:7.1e} {ratio:6.2f} x  "
            line += verdict(ratio, TARGETS[group.size, link].get(name))
        print(line)


def small(group: tw.Group, link: str) -> None:
    x = torch.zeros(256)
    calls = {"Gloo": partial(dist.all_reduce, x), "none": partial(group.all_reduce, x)}
    samples = {name: Sample([], []) for name in calls}
    for _ in range(20):
        for name, call in calls.items():
            group.barrier()
            samples[name].seconds += timeit.repeat(call, number=1, repeat=100)
    # With few cores, most of Gloo's calls wait for the scheduler. Its best shows it without that.
    best = statistics.quantiles(samples["Gloo"].seconds, n=20)[0]
    share = samples["none"].median / best
    print(f"All-reduce of 1 KiB, {group.size} hosts at {link}")
    print(f"  Gloo  {samples['Gloo'].show('us')}, its fastest twentieth within {best * 1e6:.0f} us")
    print(
        f"  none  {samples['none'].show('us')}, {share:.2f} of that  {verdict(share, at_most=0.5)}"
    )


def main() -> None:
    if not harness.is_rank():
        for hosts, link in TARGETS:
            harness.run_ranks(hosts, link, [link])
        return
    harness.share_the_machine()
    dist.init_process_group("gloo")
    with tw.init() as group:
        large(group, sys.argv[1])
        small(group, sys.argv[1])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
