"""An exact all-reduce of 32 MiB inside one host, on each engine, beside Gloo and Open MPI."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import harness
import thinwire as tw
from harness import take_turns, verdict

MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader"
TARGETS = {"Gloo": 2, "Open MPI": 0.8}


def measure(meeting_place: str) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    torch.set_num_threads(1)
    tw.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{meeting_place}", rank=world.rank, world_size=world.size
    )
    groups = {engine: tw.init(engine=engine) for engine in ("shm", "tcp", "mpi", "torch")}
    source = torch.randn(2**23, generator=torch.Generator().manual_seed(world.rank))
    x = source.clone()
    calls: dict[str, Callable[[], object]] = {
        "Gloo": partial(dist.all_reduce, x),
        "Open MPI": partial(world.Allreduce, MPI.IN_PLACE, x.numpy()),
        **{engine: partial(group.all_reduce, x) for engine, group in groups.items()},
    }

    def reset() -> None:
        x.copy_(source)
        groups["tcp"].barrier()

    def timed(name: str) -> None:
        calls[name]()
        groups["tcp"].barrier()  # The time is the slowest rank's.

    samples = take_turns({name: partial(timed, name) for name in calls}, rounds=30, before=reset)
    if world.rank == 0:
        print(f"Exact all-reduce of 32 MiB, {world.size} ranks on one host")
        for name, sample in samples.items():
            line = f"  {name:9}{sample.show()}"
            for peer, least in TARGETS.items() if name in groups else ():
                ratio = samples[peer].median / sample.median
                line += (
                    f"  {ratio:5.2f} x {peer} {verdict(ratio, least if name == 'shm' else None)}"
                )
            print(line)
    dist.destroy_process_group()


def main() -> None:
    if harness.is_rank():
        return measure(sys.argv[1])
    for ranks in (2, 4):
        with tempfile.TemporaryDirectory() as folder:
            command = [
                *MPIRUN.split(),
                "-n",
                str(ranks),
                sys.executable,
                __file__,
                f"{folder}/store",
            ]
            variables = {"BENCH_RANK": "1", "GLOO_SOCKET_IFNAME": "lo"}
            subprocess.run(command, env=os.environ | variables, check=True)
    return None


if __name__ == "__main__":
    main()
