"""One rank of a benchmark. The first one reports, to its command or as lines of JSON."""

import importlib.util
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import thinwire as tw
from thinwire import _core
from thinwire._bench.report import Event
from thinwire._bench.turns import Turns
from thinwire._launch import process_group


def measure(settings: dict[str, Any], tell: Callable[[Event], None], engine: str = "auto") -> None:
    with tw.init(engine=engine) as group:
        has_mpi = _has_mpi(group)
        obstacle = process_group.join(group) if _everywhere(group, "torch") else "it needs PyTorch"
        if obstacle and settings["benchmark"] == "training":
            sys.exit(f"thinwire bench: DDP has no Gloo: {obstacle}")
        if obstacle and group.rank == 0:
            print(f"Gloo is left out: {obstacle}", file=sys.stderr)
        turns = Turns(group, settings["rounds"], tell if group.rank == 0 else lambda _: None)
        if settings["benchmark"] == "training":
            from thinwire._bench import training

            training.measure(turns, settings["codecs"])
        else:
            from thinwire._bench import collectives

            collectives.measure(turns, settings, not obstacle, has_mpi)
        if not obstacle:
            process_group.leave()


def _everywhere(group: tw.Group, module: str) -> bool:
    return bool(group.all_reduce(np.array(importlib.util.find_spec(module) is not None), "min"))


def _has_mpi(group: tw.Group) -> bool:
    sizes = os.environ.get("OMPI_COMM_WORLD_SIZE"), os.environ.get("PMI_SIZE")
    if str(group.size) not in sizes or not _everywhere(group, "mpi4py"):
        return False
    # It may have been built for another MPI than the launcher's, and then each rank is alone.
    return bool(importlib.import_module("mpi4py.MPI").COMM_WORLD.size == group.size)


def _take_share_of_machine() -> None:
    """Real hosts would not run on each other's cores. Threads started from now on keep to ours."""
    cores, threads = sorted(os.sched_getaffinity(0)), int(os.environ["OMP_NUM_THREADS"])
    tw.set_num_threads(threads)
    if threads * _core.launched_size() <= len(cores):
        os.sched_setaffinity(0, cores[threads * _core.launched_rank() :][:threads])


if __name__ == "__main__":
    _take_share_of_machine()
    measure(json.loads(sys.argv[1]), lambda event: print(json.dumps(event), flush=True), "shm")
