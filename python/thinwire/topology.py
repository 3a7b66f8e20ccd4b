"""Who talks to whom, in gossip.

A topology is a square matrix, in which ``W[i][j]`` weighs the message from rank i to rank j. Any
array, nested list or networkx graph will do. Those built here have rows and columns that each add
up to 1. A schedule gives one rank's ``Round`` at a step, and is a pure function.
"""

import operator
import sys
from typing import Any, Literal, TypeAlias, TypedDict

import numpy as np
from numpy.typing import NDArray

from thinwire import _core
from thinwire._base.arguments import as_int, check_choice, is_torch
from thinwire._core import topology as _named

__all__ = [
    "Matrix",
    "Round",
    "Topology",
    "base",
    "destinations",
    "equivalent",
    "exponential",
    "from_networkx",
    "fully_connected",
    "host_exponential",
    "inner_outer_exponential",
    "inner_outer_ring",
    "is_regular",
    "mesh",
    "one_peer",
    "one_peer_exponential",
    "receive_weights",
    "ring",
    "round_of",
    "send_weights",
    "sources",
    "spectral_gap",
    "star",
    "symmetric_exponential",
    "to_networkx",
    "unweighted",
]

Matrix: TypeAlias = NDArray[np.float64]
Topology: TypeAlias = Any
"""A square matrix in any form, or a networkx graph."""


class Round(TypedDict):
    """One rank's part in a step: ``gossip.average(x, **round)``."""

    self_weight: float
    src: dict[int, float]
    dst: dict[int, float]


def exponential(size: int, base: int = 2) -> Matrix:
    """Each rank sends to those 1, ``base``, ``base**2``... places after it."""
    return _named.exponential(as_int(size), as_int(base)).matrix()


def symmetric_exponential(size: int, base: int = 4) -> Matrix:
    """The same in both directions, up to half way round."""
    return _named.symmetric_exponential(as_int(size), as_int(base)).matrix()


def ring(size: int, style: Literal["both", "left", "right"] = "both") -> Matrix:
    """Each rank sends to the one before it (``"left"``), the one after it, or both."""
    check_choice("style", style, list(_named.RingStyle.__members__))
    return _named.ring(as_int(size), _named.RingStyle[style]).matrix()


def mesh(size: int, shape: tuple[int, int] | None = None) -> Matrix:
    """A grid of so many rows and columns. By default it is as square as can be."""
    grid = None if shape is None else tuple(map(as_int, shape))
    if grid is not None and len(grid) != 2:
        raise ValueError(f"a grid's shape is its rows and columns, not {shape}")
    return _named.mesh(as_int(size), grid).matrix()


def star(size: int, center: int = 0) -> Matrix:
    return _named.star(as_int(size), as_int(center)).matrix()


def fully_connected(size: int) -> Matrix:
    return _named.fully_connected(as_int(size)).matrix()


def base(size: int, degree: int = 1, *, simple: bool = False) -> list[Matrix]:
    """The Base-(k+1) graph of Takezawa et al. (2023), for ``round_of``.

    After these rounds all ranks have the exact mean, and in none has a rank more than ``degree``
    neighbours. The ``simple`` form may take more rounds.
    """
    return [one.matrix() for one in _named.base(as_int(size), as_int(degree), bool(simple))]


def sources(topology: Topology, rank: int) -> list[int]:
    """The other ranks that send to ``rank``, in ascending order."""
    return list(receive_weights(topology, rank)[1])


def destinations(topology: Topology, rank: int) -> list[int]:
    """The other ranks to which ``rank`` sends, in ascending order."""
    return list(send_weights(topology, rank)[1])


def receive_weights(topology: Topology, rank: int) -> tuple[float, dict[int, float]]:
    """The rank's own weight, and the rest of its column."""
    return _checked(topology).receive_weights(as_int(rank))


def send_weights(topology: Topology, rank: int) -> tuple[float, dict[int, float]]:
    """The rank's own weight, and the rest of its row."""
    return _checked(topology).send_weights(as_int(rank))


def unweighted(topology: Topology) -> Matrix:
    """The same edges, on which each rank takes the plain mean of itself and its sources."""
    return _checked(topology).unweighted().matrix()


def equivalent(a: "Topology | None", b: "Topology | None") -> bool:
    """Whether the matrices are equal, entry by entry. ``None`` equals nothing."""
    return a is not None and b is not None and np.array_equal(_matrix(a), _matrix(b))


def is_regular(topology: Topology) -> bool:
    """Whether the number of sources plus that of destinations is the same at all ranks."""
    return _checked(topology).is_regular()


def spectral_gap(topology: Topology) -> float:
    """``1 - |W - 11'/n|``: the least share of their disagreement that a round takes from ranks."""
    return _checked(topology).spectral_gap()


def to_networkx(topology: Topology) -> Any:
    """A ``DiGraph`` whose edges, loops included, have a ``weight``."""
    try:
        import networkx
    except ImportError as error:
        raise ImportError("this needs networkx: pip install networkx") from error
    return networkx.from_numpy_array(_checked(topology).matrix(), create_using=networkx.DiGraph)


def from_networkx(graph: Any) -> Matrix:
    """The matrix of a graph whose nodes are 0 to n - 1.

    If no edge has a ``weight``, each rank takes the plain mean of itself and its sources.
    """
    import networkx

    if set(graph) != set(range(len(graph))):
        raise ValueError("the graph's nodes must be the ranks, from 0 up")
    matrix = networkx.to_numpy_array(graph, nodelist=range(len(graph)))
    has_weights = any("weight" in data for _, _, data in graph.edges(data=True))
    return _checked(matrix).matrix() if has_weights else unweighted(matrix)


def round_of(topology: Topology, rank: int) -> Round:
    """A rank's part in one round over any matrix, whatever the topology in force."""
    return _round(_named.round_of(_checked(topology), as_int(rank)))


def one_peer(topology: Topology, rank: int, step: int) -> Round:
    """Each rank sends to one of its destinations at a time, the nearest after it first."""
    return _round(_named.one_peer(_checked(topology), as_int(rank), _step(step)))


def one_peer_exponential(size: int, rank: int, step: int) -> Round:
    """That of ``exponential(size)``. With 2**k ranks, any k steps in a row give the exact mean."""
    return _round(_named.one_peer_exponential(as_int(size), as_int(rank), _step(step)))


def host_exponential(size: int, local_size: int, rank: int, step: int) -> Round:
    """The same between hosts of ``local_size`` ranks, for ``hierarchical_average``."""
    return _round(_named.host_exponential(*map(as_int, (size, local_size, rank)), _step(step)))


def inner_outer_ring(size: int, local_size: int, rank: int, step: int) -> Round:
    """One rank of each host sends to the next host, and the rest round their own ring."""
    return _round(_named.inner_outer_ring(*map(as_int, (size, local_size, rank)), _step(step)))


def inner_outer_exponential(size: int, local_size: int, rank: int, step: int) -> Round:
    """The same, over distances that double from step to step."""
    return _round(
        _named.inner_outer_exponential(*map(as_int, (size, local_size, rank)), _step(step))
    )


def _checked(topology: Topology) -> _core.Topology:
    return _core.Topology(_matrix(topology))


def _matrix(topology: Topology) -> Matrix:
    networkx = sys.modules.get("networkx")
    if networkx is not None and isinstance(topology, networkx.Graph):
        return from_networkx(topology)
    matrix = np.asarray(topology.detach().cpu().double() if is_torch(topology) else topology)
    if matrix.dtype.kind not in "biuf":
        found = "text" if matrix.dtype.kind in "SU" and matrix.ndim else type(topology).__name__
        raise TypeError(f"a topology is a matrix of real numbers, not {found}")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"a topology is a square matrix, and this has the shape {matrix.shape}")
    return np.ascontiguousarray(matrix, np.float64)


def _step(step: int) -> int:
    if not 0 <= (step := operator.index(step)) < 2**64:
        raise ValueError(f"steps count from 0, and there is no step {step}")
    return step


def _round(found: _core.Round) -> Round:
    return Round(self_weight=found.self_weight, src=found.src, dst=found.dst or {})
