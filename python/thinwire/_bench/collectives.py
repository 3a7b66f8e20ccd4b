"""A rank's side of ``thinwire bench collectives``."""

import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import thinwire as tw
from thinwire._base.units import describe_size
from thinwire._bench.turns import Turns, is_installed_everywhere
from thinwire._collective.link_probe import LinkProbe
from thinwire._core import CostModel, Load

Call = Callable[[], object]

_COLUMNS = 1024
_SMALL_BYTES = 1 << 16
_SMALL_CALLS = 50


class Tensors:
    """A matrix of about ``size`` bytes, different on each rank, and room for each result."""

    def __init__(self, group: tw.Group, size: int) -> None:
        columns = _COLUMNS if size >= 64 * _COLUMNS * group.size else 1
        share = max(1, size // 4 // columns // group.size)
        draws = np.random.default_rng(group.rank)
        self.source = draws.standard_normal((share * group.size, columns), np.float32)
        self.x, self.whole = self.source.copy(), self.source.copy()
        self.part = self.source[:share].copy()

    def reset(self) -> None:
        np.copyto(self.x, self.source)

    def result(self, collective: str) -> Any:
        in_place = collective in ("all_reduce", "broadcast")
        return self.x if in_place else self.part if collective == "reduce_scatter" else self.whole


def thinwire_call(group: tw.Group, collective: str, codec: str, t: Tensors) -> Call:
    options: dict[str, Any] = {"codec": codec, "key": f"{collective} {t.x.size} {codec}"}
    stacked = t.whole.reshape(group.size, *t.part.shape)
    calls: dict[str, Call] = {
        "all_reduce": partial(group.all_reduce, t.x, **options),
        "reduce_scatter": partial(group.reduce_scatter, t.x, out=t.part.reshape(-1), **options),
        "all_gather": partial(group.all_gather, t.x[: len(t.part)], out=stacked, **options),
        "all_to_all": partial(group.all_to_all, t.x, out=t.whole, **options),
        "broadcast": partial(group.broadcast, t.x, **options),
    }
    return calls[collective]


def gloo_call(collective: str, t: Tensors) -> Call:
    import torch
    import torch.distributed as dist

    x, whole, part = map(torch.from_numpy, (t.x, t.whole, t.part))
    # The newer names, where this PyTorch has them.
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    calls: dict[str, Call] = {
        "all_reduce": partial(dist.all_reduce, x),
        "reduce_scatter": partial(scatter, part, x),
        "all_gather": partial(gather, whole, x[: len(part)]),
        "all_to_all": partial(dist.all_to_all_single, whole, x),
        "broadcast": partial(dist.broadcast, x, 0),
    }
    return calls[collective]


def mpi_call(collective: str, t: Tensors) -> Call:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    calls: dict[str, Call] = {
        "all_reduce": partial(world.Allreduce, MPI.IN_PLACE, t.x),
        "reduce_scatter": partial(world.Reduce_scatter_block, t.x, t.part),
        "all_gather": partial(world.Allgather, t.x[: len(t.part)], t.whole),
        "all_to_all": partial(world.Alltoall, t.x, t.whole),
        "broadcast": partial(world.Bcast, t.x),
    }
    return calls[collective]


def coding_call(codec: str, t: Tensors) -> Call:
    """An all-reduce's arithmetic with no wire: each rank encodes once and decodes twice."""
    encoder = tw.Encoder(codec)
    room = np.ones(tw.encoded_size(t.x, codec), np.uint8)

    def code() -> None:
        data = encoder.encode(t.x, room)
        tw.decode(data, t.whole)
        tw.decode(data, t.whole)

    return code


def measure(turns: Turns, sizes: list[int], codecs: list[str], collectives: list[str]) -> None:
    if turns.gloo_obstacle and turns.group.rank == 0:
        print(f"Gloo is left out: {turns.gloo_obstacle}", file=sys.stderr)
    has_mpi, model = _has_mpi(turns.group), LinkProbe(turns.group).measure()
    for size in sizes:
        tensors = Tensors(turns.group, size)
        for collective in collectives:
            peers = {} if turns.gloo_obstacle else {"Gloo": gloo_call(collective, tensors)}
            peers |= {"MPI": mpi_call(collective, tensors)} if has_mpi else {}
            _compare(turns, collective, tensors, peers, codecs, model)


def _has_mpi(group: tw.Group) -> bool:
    sizes = os.environ.get("OMPI_COMM_WORLD_SIZE"), os.environ.get("PMI_SIZE")
    if str(group.size) not in sizes or not is_installed_everywhere(group, "mpi4py"):
        return False
    # It may have been built for another MPI than the launcher's, and then each rank is alone.
    return bool(importlib.import_module("mpi4py.MPI").COMM_WORLD.size == group.size)


def _compare(
    turns: Turns,
    collective: str,
    tensors: Tensors,
    peers: dict[str, Call],
    codecs: list[str],
    model: CostModel,
) -> None:
    group, count = turns.group, tensors.x.size
    calls = peers | {codec: thinwire_call(group, collective, codec, tensors) for codec in codecs}
    coded = codecs if collective == "all_reduce" else []
    coding = {f"coding {codec}": coding_call(codec, tensors) for codec in coded}
    checks = _check_each(group, collective, tensors, calls)

    # Small ones go in a row, or the time would be that of leaving a barrier.
    repeats = _SMALL_CALLS if tensors.x.nbytes <= _SMALL_BYTES else 1
    rows = turns.take(collective, calls | coding, tensors.reset, repeats)
    for codec in coded:
        load = Load(count, "float32", tw.Codec(codec))
        rows[codec]["coding_ms"] = rows.pop(f"coding {codec}")["ms"]
        if codec in model.coding:
            rows[codec]["forecast_ms"] = model.seconds([load]) * 1e3
    turns.report(
        f"{collective} of {describe_size(tensors.x.nbytes)}",
        {
            "what": collective,
            "bytes": tensors.x.nbytes,
            "bytes_per_second": model.bytes_per_second,
            "latency_ms": model.latency * 1e3,
            "results": [rows[name] | {"peer": name in peers} | checks[name] for name in calls],
        },
    )


def _check_each(
    group: tw.Group, collective: str, tensors: Tensors, calls: dict[str, Call]
) -> dict[str, dict[str, Any]]:
    """The error and the traffic of one call, at the rank where each is largest."""

    def outcome(call: Call) -> Any:
        tensors.whole[:] = tensors.part[:] = 0
        tensors.reset()
        call()
        return tensors.result(collective)

    exact = outcome(thinwire_call(group, collective, "none", tensors)).copy()
    squares, checks = np.square(exact).sum(dtype=float), {}
    for name, call in calls.items():
        before = group.stats()["bytes_sent"]
        error = np.square(outcome(call) - exact).sum(dtype=float) / squares
        sent = group.stats()["bytes_sent"] - before
        error, sent = group.all_reduce(np.array([error, sent]), "max").tolist()
        checks[name] = {"error": error} | ({} if name in ("Gloo", "MPI") else {"bytes_sent": sent})
    return checks
