"""Compares gossip with Gloo on 8 hosts at 100 Mbit/s, and times push-sum with a straggler."""

import itertools
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import thinwire as tw
from harness import verdict
from thinwire._bench.runner import capped_hosts, run
from thinwire._bench.timing import Sample, time_interleaved
from thinwire._launch.hosts import interface_bytes_sent
from thinwire.torch import decentralized

HOSTS, VALUES = 8, 2**21
COMPUTE, SLOWDOWN, SECONDS = 0.1, 5, 4


def average_with_gloo(gossip: tw.Gossip, x: torch.Tensor, buffers: list[torch.Tensor]) -> None:
    # Post the receives first, because Gloo's sends wait for them.
    works = [dist.irecv(buffer, peer) for buffer, peer in zip(buffers, gossip.sources, strict=True)]
    works += [dist.isend(x, peer) for peer in gossip.destinations]
    for work in filter(None, works):
        work.wait()
    for buffer in buffers:
        x += buffer
    x /= len(buffers) + 1


def measure_averaging(gossip: tw.Gossip) -> None:
    group = gossip.group
    source = torch.randn(VALUES, generator=torch.Generator().manual_seed(group.rank))
    x, buffers = source.clone(), [torch.empty_like(source) for _ in gossip.sources]
    steps = {codec: itertools.count() for codec in ("none", "int8")}

    def one_peer(codec: str) -> None:
        weights = tw.topology.one_peer_exponential(group.size, group.rank, next(steps[codec]))
        gossip.average(x, **weights, check=False, codec=codec, key="x")

    def reset() -> None:
        x.copy_(source)
        group.barrier()

    calls: dict[str, Callable[[], object]] = {
        "Gloo's all-reduce": partial(dist.all_reduce, x),
        "one peer, exact": partial(one_peer, "none"),
        "one peer, int8": partial(one_peer, "int8"),
        "3 neighbours, Gloo": partial(average_with_gloo, gossip, x, buffers),
        "3 neighbours, exact": partial(gossip.average, x),
    }
    samples = time_interleaved(
        calls, 9, before=reset, finish=group.barrier, warm_up=3, bytes_sent=interface_bytes_sent
    )
    targets = {
        "one peer, exact": ("Gloo's all-reduce", 1.5),
        "one peer, int8": ("Gloo's all-reduce", 5),
        "3 neighbours, exact": ("3 neighbours, Gloo", 1),
    }
    print(f"Averaging {VALUES * 4 >> 20} MiB, {group.size} hosts at 100 Mbit/s")
    for name, sample in samples.items():
        line = f"  {name:21}{sample.format()} {sample.megabytes:6.2f} MB sent"
        if name in targets:
            ratio = samples[targets[name][0]].median / sample.median
            line += f" {ratio:6.2f} x  {verdict(ratio, targets[name][1])}"
        print(line)

    exact = gossip.average(source, out=torch.empty_like(x))
    average_with_gloo(gossip, x.copy_(source), buffers)
    lossy = gossip.average(source.clone(), codec="int8", key="first")
    errors = [(found - x).square().sum() / x.square().sum() for found in (exact, lossy)]
    print("  Squared error against Gloo: {:.1e} exact, {:.1e} with int8".format(*errors))


def measure_straggler(gossip: tw.Gossip) -> None:
    """Measures how much one slow rank delays the others under push-sum.

    A sleep stands in for GPU work, because 8 ranks computing on a few cores would slow each other.
    """
    group, model = gossip.group, torch.nn.Linear(512, 512)
    sgd = torch.optim.SGD(model.parameters(), 0.01)
    optimizer = decentralized.PushSum(sgd, model, gossip, codec="int8", barrier=False)

    def seconds_per_step(barrier: bool, slowdown: int) -> float:
        """Returns the mean step time of all ranks except rank 0, the straggler."""
        optimizer.barrier = barrier
        group.barrier()
        started, steps = time.perf_counter(), 0
        while steps < 4 if barrier else time.perf_counter() - started < SECONDS:
            optimizer.zero_grad()
            loss = model(torch.randn(8, 512)).square().mean()
            time.sleep(COMPUTE * (slowdown if group.rank == 0 else 1))
            loss.backward()
            optimizer.step()
            steps += 1
        own = torch.tensor((time.perf_counter() - started) / steps)
        return float(group.all_gather(own)[1:].mean())

    print(f"Push-sum of 1 MiB as int8, {COMPUTE} s of work a step, one rank {SLOWDOWN} x slower")
    for barrier in (False, True):
        even, uneven = Sample(), Sample()
        for _ in range(3):
            even.seconds.append(seconds_per_step(barrier, 1))
            uneven.seconds.append(seconds_per_step(barrier, SLOWDOWN))
        kept = even.median / uneven.median
        print(
            f"  {'with' if barrier else 'without':7} a barrier{even.format()}, and beside it"
            f"{uneven.format()}: {kept:.2f} of their rate  "
            f"{verdict(kept, None if barrier else 0.8)}"
        )
    optimizer.close()


def measure(group: tw.Group) -> None:
    measure_averaging(tw.Gossip(group))
    measure_straggler(tw.Gossip(group))


if __name__ == "__main__":
    run(measure, hosts=capped_hosts("100mbit", HOSTS), backend="gloo")
