"""Measures the memory that an all-reduce needs beyond its tensor, when one rank arrives late."""

import time

import numpy as np

import thinwire as tw
from harness import peak_mebibytes
from thinwire._bench.runner import run


def measure(group: tw.Group, mebibytes: int, codec: str) -> None:
    x = np.full(mebibytes << 18, group.rank + 1, np.float32)
    group.barrier()
    before = peak_mebibytes()
    if group.rank == 0:
        time.sleep(0.5)  # The other ranks run as far ahead as flow control allows.
    group.all_reduce(x, codec=codec)
    extra = group.all_gather(np.array(peak_mebibytes() - before)).max()
    print(f"  {group.size} ranks, {codec:6}{mebibytes:5} MiB: {extra:5.1f} MiB more at most")


if __name__ == "__main__":
    print("Peak memory of an all-reduce, on loopback")
    for ranks in (2, 4):
        for codec in ("none", "eden2"):
            for mebibytes in (32, 256, 2048):
                run(measure, mebibytes, codec, ranks=ranks, cores="default")
