"""How much memory an all-reduce takes beyond its tensor, with one rank arriving late."""

import resource
import sys
import time

import numpy as np

import harness
import thinwire as tw


def peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(mebibytes: int, codec: str) -> None:
    with tw.init() as group:
        x = np.full(mebibytes << 18, group.rank + 1, np.float32)
        group.barrier()
        before = peak_mebibytes()
        if group.rank == 0:
            time.sleep(0.5)  # The others run as far ahead as they are allowed to.
        group.all_reduce(x, codec=codec)
        extra = group.all_gather(np.array(peak_mebibytes() - before)).max()
        print(f"  {group.size} ranks, {codec:6}{mebibytes:5} MiB: {extra:5.1f} MiB more at most")


def main() -> None:
    if harness.is_rank():
        measure(int(sys.argv[1]), sys.argv[2])
        return
    print("Peak memory of an all-reduce, on loopback")
    for ranks in (2, 4):
        for codec in ("none", "eden2"):
            for mebibytes in (32, 256, 2048):
                harness.run_ranks(ranks, None, [mebibytes, codec])


if __name__ == "__main__":
    main()
