"""A reduce-scatter of 200 tensors of mixed sizes at 1 Gbit/s, against Gloo's fp32."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import harness
import thinwire as tw
from harness import take_turns, verdict


def measure(group: tw.Group) -> None:
    # From 10 values to a million, evenly on a logarithmic scale.
    sizes = torch.logspace(1, 6, 200)[
        torch.randperm(200, generator=torch.Generator().manual_seed(0))
    ]
    draws = torch.Generator().manual_seed(group.rank)
    tensors = [torch.randn(int(size), generator=draws) for size in sizes]

    # Gloo gets one buffer, packed beforehand, and two ways to reduce it.
    padded = [torch.nn.functional.pad(x, (0, -len(x) % group.size)) for x in tensors]
    rows = torch.cat([x.view(group.size, -1) for x in padded], 1)
    dealt, exact = torch.empty_like(rows), torch.empty_like(rows[0])

    def by_all_to_all() -> None:
        dist.all_to_all_single(dealt, rows)
        torch.sum(dealt, 0, out=exact)

    calls: dict[str, Callable[[], object]] = {
        "Gloo reduce_scatter": partial(dist.reduce_scatter_tensor, exact, rows.view(-1)),
        "Gloo all_to_all": by_all_to_all,
        **{
            codec: partial(group.reduce_scatter, tensors, "sum", codec)
            for codec in ("none", "int4")
        },
    }

    def timed(name: str) -> None:
        calls[name]()
        group.barrier()

    samples = take_turns(
        {name: partial(timed, name) for name in calls}, rounds=9, before=group.barrier
    )
    best = min(sample.median for name, sample in samples.items() if name.startswith("Gloo"))
    print(
        f"Reduce-scatter of 200 tensors, {rows.nbytes / 2**20:.0f} MiB in all, {group.size} hosts"
    )
    for name, sample in samples.items():
        line = f"  {name:20}{sample.show()} {sample.megabytes:6.2f} MB sent"
        if not name.startswith("Gloo"):
            pieces = exact.split([len(x) // group.size for x in padded])
            pairs = zip(group.reduce_scatter(tensors, "sum", name), pieces, strict=True)
            error = sum((x - y[: len(x)]).square().sum() for x, y in pairs) / exact.square().sum()
            ratio = best / sample.median
            line += f"  squared error {error:7.1e} {ratio:5.2f} x  "
            line += verdict(ratio, 6 if name == "int4" else None)
        print(line)


def main() -> None:
    if not harness.is_rank():
        for hosts in (2, 4):
            harness.run_ranks(hosts, "1gbit")
        return
    harness.share_the_machine()
    dist.init_process_group("gloo")
    with tw.init() as group:
        measure(group)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
