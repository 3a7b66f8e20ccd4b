"""Measures how a two-hop int4 reduce-scatter scales to ten times the size and to 16 ranks.

All ranks share this machine's cores, so the time per value per rank should stay constant. Memory
should depend on the flow-control windows between ranks, not on the tensor size.
"""

from functools import partial

import numpy as np

import thinwire as tw
from harness import peak_mebibytes
from thinwire._bench.runner import capped_hosts, run
from thinwire._bench.timing import time_interleaved


def measure(group: tw.Group, mebibytes: int) -> None:
    tensors = np.split(np.random.default_rng(group.rank).random(mebibytes << 18, np.float32), 16)
    outs = [np.ones(len(x) // group.size, np.float32) for x in tensors]
    before = peak_mebibytes()
    call = partial(group.reduce_scatter, tensors, "mean", "int4", out=outs)
    [sample] = time_interleaved({"": call}, rounds=9, finish=group.barrier).values()
    extra = group.all_reduce(np.array(peak_mebibytes() - before), "max")
    # The mean of n uniform values has the variance 1 / (12 n).
    variance_ratio = np.square(np.concatenate(outs) - 0.5).mean() * 12 * group.size
    each = sample.median / (group.size * (mebibytes << 18)) * 1e9
    print(
        f"  {group.host_count} x {group.local_size} ranks, {mebibytes:3} MiB{sample.format()}  "
        f"{each:.2f} ns a value and rank, {extra:4.1f} MiB more at most, "
        f"variance {variance_ratio:.2f} of the exact mean's"
    )


if __name__ == "__main__":
    print("Reduce-scatter of 16 tensors on uncapped hosts")
    for ranks, hosts, mebibytes in [(4, 2, 16), (4, 2, 160), (16, 4, 16), (16, 4, 160)]:
        run(measure, mebibytes, hosts=capped_hosts("100gbit", hosts), ranks=ranks)
