"""The code that each rank runs for ``thinwire bench collectives``."""

import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import thinwire as tw
from thinwire._base.units import describe_size
from thinwire._bench.context import BenchmarkContext, is_installed_everywhere
from thinwire._collective.link_probe import LinkProbe
from thinwire._core import CostModel, Load

Call = Callable[[], object]

_COLUMNS = 1024
_SMALL_BYTES = 1 << 16
_SMALL_CALLS = 50


class Tensors:
    """A random input of about ``size`` bytes, different on each rank, and the output buffers."""

    def __init__(self, group: tw.Group, size: int) -> None:
        columns = _COLUMNS if size >= 64 * _COLUMNS * group.size else 1
        shard_rows = max(1, size // 4 // columns // group.size)
        rng = np.random.default_rng(group.rank)
        self.source = rng.standard_normal((shard_rows * group.size, columns), np.float32)
        self.x, self.full = self.source.copy(), self.source.copy()
        self.shard = self.source[:shard_rows].copy()

    def reset(self) -> None:
        np.copyto(self.x, self.source)

    def result(self, collective: str) -> Any:
        """Returns the buffer that ``collective`` writes its result to."""
        in_place = collective in ("all_reduce", "broadcast")
        return self.x if in_place else self.shard if collective == "reduce_scatter" else self.full


def make_thinwire_call(group: tw.Group, collective: str, codec: str, t: Tensors) -> Call:
    options: dict[str, Any] = {"codec": codec, "key": f"{collective} {t.x.size} {codec}"}
    stacked = t.full.reshape(group.size, *t.shard.shape)
    calls: dict[str, Call] = {
        "all_reduce": partial(group.all_reduce, t.x, **options),
        "reduce_scatter": partial(group.reduce_scatter, t.x, out=t.shard.reshape(-1), **options),
        "all_gather": partial(group.all_gather, t.x[: len(t.shard)], out=stacked, **options),
        "all_to_all": partial(group.all_to_all, t.x, out=t.full, **options),
        "broadcast": partial(group.broadcast, t.x, **options),
    }
    return calls[collective]


def make_gloo_call(collective: str, t: Tensors) -> Call:
    import torch
    import torch.distributed as dist

    x, full, shard = map(torch.from_numpy, (t.x, t.full, t.shard))
    # Prefer the newer function names if this PyTorch version has them.
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    calls: dict[str, Call] = {
        "all_reduce": partial(dist.all_reduce, x),
        "reduce_scatter": partial(scatter, shard, x),
        "all_gather": partial(gather, full, x[: len(shard)]),
        "all_to_all": partial(dist.all_to_all_single, full, x),
        "broadcast": partial(dist.broadcast, x, 0),
    }
    return calls[collective]


def make_mpi_call(collective: str, t: Tensors) -> Call:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    calls: dict[str, Call] = {
        "all_reduce": partial(world.Allreduce, MPI.IN_PLACE, t.x),
        "reduce_scatter": partial(world.Reduce_scatter_block, t.x, t.shard),
        "all_gather": partial(world.Allgather, t.x[: len(t.shard)], t.full),
        "all_to_all": partial(world.Alltoall, t.x, t.full),
        "broadcast": partial(world.Bcast, t.x),
    }
    return calls[collective]


def make_coding_call(codec: str, t: Tensors) -> Call:
    """Returns a call that does only the codec work of an all-reduce: one encode, two decodes."""
    encoder = tw.Encoder(codec)
    buffer = np.ones(tw.encoded_size(t.x, codec), np.uint8)

    def code() -> None:
        data = encoder.encode(t.x, buffer)
        tw.decode(data, t.full)
        tw.decode(data, t.full)

    return code


def measure(
    context: BenchmarkContext, sizes: list[int], codecs: list[str], collectives: list[str]
) -> None:
    """Compares the codecs with Gloo and MPI, for each tensor size and collective."""
    if context.gloo_error and context.group.rank == 0:
        print(f"Gloo is left out: {context.gloo_error}", file=sys.stderr)
    has_mpi, model = _has_mpi(context.group), LinkProbe(context.group).measure()
    for size in sizes:
        tensors = Tensors(context.group, size)
        for collective in collectives:
            baselines = {} if context.gloo_error else {"Gloo": make_gloo_call(collective, tensors)}
            baselines |= {"MPI": make_mpi_call(collective, tensors)} if has_mpi else {}
            _compare(context, collective, tensors, baselines, codecs, model)


def _has_mpi(group: tw.Group) -> bool:
    sizes = os.environ.get("OMPI_COMM_WORLD_SIZE"), os.environ.get("PMI_SIZE")
    if str(group.size) not in sizes or not is_installed_everywhere(group, "mpi4py"):
        return False
    # If mpi4py was built for a different MPI than the launcher's, each rank has a world of one.
    return bool(importlib.import_module("mpi4py.MPI").COMM_WORLD.size == group.size)


def _compare(
    context: BenchmarkContext,
    collective: str,
    tensors: Tensors,
    baselines: dict[str, Call],
    codecs: list[str],
    model: CostModel,
) -> None:
    """Times one collective on one tensor size, and adds the results to ``context``."""
    group, count = context.group, tensors.x.size
    calls = baselines | {
        codec: make_thinwire_call(group, collective, codec, tensors) for codec in codecs
    }
    coded = codecs if collective == "all_reduce" else []
    coding = {f"coding {codec}": make_coding_call(codec, tensors) for codec in coded}
    checks = _measure_error_and_traffic(group, collective, tensors, calls)

    # Small collectives run back to back. A single call would mostly measure how unevenly the ranks
    # leave the barrier.
    repeats = _SMALL_CALLS if tensors.x.nbytes <= _SMALL_BYTES else 1
    rows = context.time_variants(collective, calls | coding, tensors.reset, repeats)
    for codec in coded:
        load = Load(count, "float32", tw.Codec(codec))
        rows[codec]["coding_ms"] = rows.pop(f"coding {codec}")["ms"]
        if codec in model.coding:
            rows[codec]["forecast_ms"] = model.seconds([load]) * 1e3
    context.add_section(
        f"{collective} of {describe_size(tensors.x.nbytes)}",
        {
            "what": collective,
            "bytes": tensors.x.nbytes,
            "bytes_per_second": model.bytes_per_second,
            "latency_ms": model.latency * 1e3,
            "results": [rows[name] | {"peer": name in baselines} | checks[name] for name in calls],
        },
    )


def _measure_error_and_traffic(
    group: tw.Group, collective: str, tensors: Tensors, calls: dict[str, Call]
) -> dict[str, dict[str, Any]]:
    """Returns each call's error and bytes sent, as the maximum over all ranks."""

    def run_once(call: Call) -> Any:
        tensors.full[:] = tensors.shard[:] = 0
        tensors.reset()
        call()
        return tensors.result(collective)

    exact = run_once(make_thinwire_call(group, collective, "none", tensors)).copy()
    squares, checks = np.square(exact).sum(dtype=float), {}
    for name, call in calls.items():
        before = group.stats()["bytes_sent"]
        error = np.square(run_once(call) - exact).sum(dtype=float) / squares
        sent = group.stats()["bytes_sent"] - before
        error, sent = group.all_reduce(np.array([error, sent]), "max").tolist()
        checks[name] = {"error": error} | ({} if name in ("Gloo", "MPI") else {"bytes_sent": sent})
    return checks
