"""Times a reduce-scatter of 200 tensors of mixed sizes at 1 Gbit/s, against Gloo's fp32."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import thinwire as tw
from harness import verdict
from thinwire._bench.runner import capped_hosts, run
from thinwire._bench.timing import time_interleaved
from thinwire._launch.hosts import interface_bytes_sent


def measure(group: tw.Group) -> None:
    # The sizes range from 10 values to a million, evenly spaced on a logarithmic scale.
    order = torch.randperm(200, generator=torch.Generator().manual_seed(0))
    sizes = torch.logspace(1, 6, 200)[order]
    rng = torch.Generator().manual_seed(group.rank)
    tensors = [torch.randn(int(size), generator=rng) for size in sizes]

    # Gloo gets a single prepacked buffer, and is timed with two ways of reducing it.
    padded = [torch.nn.functional.pad(x, (0, -len(x) % group.size)) for x in tensors]
    rows = torch.cat([x.view(group.size, -1) for x in padded], 1)
    received, exact = torch.empty_like(rows), torch.empty_like(rows[0])

    def by_all_to_all() -> None:
        dist.all_to_all_single(received, rows)
        torch.sum(received, 0, out=exact)

    calls: dict[str, Callable[[], object]] = {
        "Gloo reduce_scatter": partial(dist.reduce_scatter_tensor, exact, rows.view(-1)),
        "Gloo all_to_all": by_all_to_all,
    }
    calls |= {
        name: partial(group.reduce_scatter, tensors, "sum", name) for name in ("none", "int4")
    }

    samples = time_interleaved(
        calls, 9, before=group.barrier, finish=group.barrier, bytes_sent=interface_bytes_sent
    )
    best = min(sample.median for name, sample in samples.items() if name.startswith("Gloo"))
    print(
        f"Reduce-scatter of 200 tensors, {rows.nbytes / 2**20:.0f} MiB in all, {group.size} hosts"
    )
    for name, sample in samples.items():
        line = f"  {name:20}{sample.format()} {sample.megabytes:6.2f} MB sent"
        if not name.startswith("Gloo"):
            pieces = exact.split([len(x) // group.size for x in padded])
            pairs = zip(group.reduce_scatter(tensors, "sum", name), pieces, strict=True)
            error = sum((x - y[: len(x)]).square().sum() for x, y in pairs) / exact.square().sum()
            ratio = best / sample.median
            line += f"  squared error {error:7.1e} {ratio:5.2f} x  "
            line += verdict(ratio, 6 if name == "int4" else None)
        print(line)


if __name__ == "__main__":
    for hosts in (2, 4):
        run(measure, hosts=capped_hosts("1gbit", hosts), backend="gloo")
