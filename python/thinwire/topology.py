"""Communication graphs and schedules for gossip.

A topology is a square matrix, in which ``W[i][j]`` is the weight of rank i's message to rank j. It
may be an array, a nested list or a networkx graph. In the topologies built here, each row and each
column adds up to 1. A schedule is a pure function that returns one rank's ``Round`` at a step.

A function that takes a topology raises ``TypeError`` if its entries are not real numbers. The
topology is invalid if it is not square, or if a weight is negative or not finite.
"""

import operator
import sys
from typing import Any, Literal, TypeAlias, TypedDict

import numpy as np
from numpy.typing import NDArray

from thinwire import _core
from thinwire._base.arguments import as_int, check_choice, is_torch
from thinwire._core import topology as _native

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
"""A topology as a square matrix of mixing weights."""
Topology: TypeAlias = Any
"""A square matrix in any form, or a networkx graph."""


class Round(TypedDict):
    """One rank's weights and neighbours for a step, to pass as ``gossip.average(x, **round)``.

    Attributes:
        self_weight: The weight of the rank's own values.
        src: Maps each source to the weight that this rank applies to its message.
        dst: Maps each destination to the weight that this rank applies before sending.
    """

    self_weight: float
    src: dict[int, float]
    dst: dict[int, float]


def exponential(size: int, base: int = 2) -> Matrix:
    """Build a graph in which each rank sends to the ranks 1, ``base``, ``base**2``... after it.

    Args:
        size: The number of ranks.
        base: The ratio between successive distances, at least 2.

    Returns:
        The matrix.

    Raises:
        ValueError: An argument is out of range.
    """
    return _native.exponential(as_int(size), as_int(base)).matrix()


def symmetric_exponential(size: int, base: int = 4) -> Matrix:
    """Build a graph like ``exponential``, but in both directions, up to half way round the ring.

    Args:
        size: The number of ranks.
        base: The ratio between successive distances, at least 2.

    Returns:
        The matrix.

    Raises:
        ValueError: An argument is out of range.
    """
    return _native.symmetric_exponential(as_int(size), as_int(base)).matrix()


def ring(size: int, style: Literal["both", "left", "right"] = "both") -> Matrix:
    """Build a ring with equal weights.

    Args:
        size: The number of ranks.
        style: Each rank sends to the previous rank (``"left"``), the next rank (``"right"``), or
            ``"both"``.

    Returns:
        The matrix.

    Raises:
        ValueError: ``size`` is out of range, or ``style`` is unknown.
    """
    check_choice("style", style, list(_native.RingStyle.__members__))
    return _native.ring(as_int(size), _native.RingStyle[style]).matrix()


def mesh(size: int, shape: tuple[int, int] | None = None) -> Matrix:
    """Build a grid that does not wrap round, with Metropolis weights.

    Args:
        size: The number of ranks.
        shape: The numbers of rows and columns. By default the grid is as square as possible.

    Returns:
        The matrix.

    Raises:
        ValueError: ``size`` is out of range, or ``shape`` is not a pair whose product is ``size``.
    """
    grid = None if shape is None else tuple(map(as_int, shape))
    if grid is not None and len(grid) != 2:
        raise ValueError(f"a grid's shape is its rows and columns, not {shape}")
    return _native.mesh(as_int(size), grid).matrix()


def star(size: int, center: int = 0) -> Matrix:
    """Build a graph in which each rank exchanges values only with one central rank.

    Args:
        size: The number of ranks.
        center: The central rank.

    Returns:
        The matrix. Each edge has weight ``1 / size``.

    Raises:
        ValueError: An argument is out of range.
    """
    return _native.star(as_int(size), as_int(center)).matrix()


def fully_connected(size: int) -> Matrix:
    """Build the complete graph, over which one round gives the exact mean.

    Args:
        size: The number of ranks.

    Returns:
        The matrix.

    Raises:
        ValueError: ``size`` is out of range.
    """
    return _native.fully_connected(as_int(size)).matrix()


def base(size: int, degree: int = 1, *, simple: bool = False) -> list[Matrix]:
    """Build the rounds of the Base-(k+1) graph of Takezawa et al. (2023).

    Args:
        size: The number of ranks.
        degree: The most neighbours that a rank has in any round (the paper's k), at least 1.
        simple: Whether to build the paper's simple form, which may take more rounds.

    Returns:
        One matrix for each round, to pass to ``round_of``. After all rounds, every rank has the
        exact mean.

    Raises:
        ValueError: An argument is out of range.
    """
    return [graph.matrix() for graph in _native.base(as_int(size), as_int(degree), bool(simple))]


def sources(topology: Topology, rank: int) -> list[int]:
    """List the other ranks that send to a rank.

    Args:
        topology: A square matrix or a networkx graph.
        rank: The receiver.

    Returns:
        The ranks, in ascending order.

    Raises:
        ValueError: The topology is invalid, or ``rank`` is out of range.
    """
    return list(receive_weights(topology, rank)[1])


def destinations(topology: Topology, rank: int) -> list[int]:
    """List the other ranks to which a rank sends.

    Args:
        topology: A square matrix or a networkx graph.
        rank: The sender.

    Returns:
        The ranks, in ascending order.

    Raises:
        ValueError: The topology is invalid, or ``rank`` is out of range.
    """
    return list(send_weights(topology, rank)[1])


def receive_weights(topology: Topology, rank: int) -> tuple[float, dict[int, float]]:
    """Read a rank's column of the matrix.

    Args:
        topology: A square matrix or a networkx graph.
        rank: The receiver.

    Returns:
        The rank's own weight, and a mapping from each source to its weight.

    Raises:
        ValueError: The topology is invalid, or ``rank`` is out of range.
    """
    return _to_core(topology).receive_weights(as_int(rank))


def send_weights(topology: Topology, rank: int) -> tuple[float, dict[int, float]]:
    """Read a rank's row of the matrix.

    Args:
        topology: A square matrix or a networkx graph.
        rank: The sender.

    Returns:
        The rank's own weight, and a mapping from each destination to its weight.

    Raises:
        ValueError: The topology is invalid, or ``rank`` is out of range.
    """
    return _to_core(topology).send_weights(as_int(rank))


def unweighted(topology: Topology) -> Matrix:
    """Reweight a graph, so that each rank takes the plain mean of itself and its sources.

    Args:
        topology: A square matrix or a networkx graph.

    Returns:
        A matrix with the same edges.

    Raises:
        ValueError: The topology is invalid.
    """
    return _to_core(topology).unweighted().matrix()


def equivalent(a: "Topology | None", b: "Topology | None") -> bool:
    """Compare two topologies.

    Args:
        a: A topology, or None.
        b: Another topology, or None.

    Returns:
        Whether the matrices are equal, entry by entry. False if either is None.

    Raises:
        ValueError: A matrix is not square.
    """
    return a is not None and b is not None and np.array_equal(_as_matrix(a), _as_matrix(b))


def is_regular(topology: Topology) -> bool:
    """Check whether all ranks have the same degree.

    Args:
        topology: A square matrix or a networkx graph.

    Returns:
        Whether the number of sources plus the number of destinations is the same for all ranks.

    Raises:
        ValueError: The topology is invalid.
    """
    return _to_core(topology).is_regular()


def spectral_gap(topology: Topology) -> float:
    """Compute how fast a topology mixes.

    Args:
        topology: A square matrix or a networkx graph.

    Returns:
        ``1 - |W - 11'/n|``, in the spectral norm. If all rows and columns add up to 1, each round
        reduces the ranks' distance from their mean by at least this fraction.

    Raises:
        ValueError: The topology is invalid.
    """
    return _to_core(topology).spectral_gap()


def to_networkx(topology: Topology) -> Any:
    """Convert a topology to a networkx graph.

    Args:
        topology: A square matrix or a networkx graph.

    Returns:
        A ``DiGraph`` whose edges, including self-loops, have a ``weight``.

    Raises:
        ImportError: networkx is not installed.
        ValueError: The topology is invalid.
    """
    try:
        import networkx
    except ImportError as error:
        raise ImportError("this needs networkx: pip install networkx") from error
    return networkx.from_numpy_array(_to_core(topology).matrix(), create_using=networkx.DiGraph)


def from_networkx(graph: Any) -> Matrix:
    """Convert a networkx graph to a matrix.

    Args:
        graph: A graph whose nodes are 0 to n - 1. If no edge has a ``weight``, each rank takes the
            plain mean of itself and its sources.

    Returns:
        The matrix.

    Raises:
        ValueError: The nodes are not 0 to n - 1, or a weight is negative or not finite.
    """
    import networkx

    if set(graph) != set(range(len(graph))):
        raise ValueError("the graph's nodes must be the ranks, from 0 up")
    matrix = networkx.to_numpy_array(graph, nodelist=range(len(graph)))
    has_weights = any("weight" in data for _, _, data in graph.edges(data=True))
    return _to_core(matrix).matrix() if has_weights else unweighted(matrix)


def round_of(topology: Topology, rank: int) -> Round:
    """Express one rank's part in any topology as a ``Round``.

    The round names its own destinations, so it works whatever topology the ``Gossip`` has.

    Args:
        topology: A square matrix or a networkx graph.
        rank: The rank.

    Returns:
        The rank's weights and neighbours.

    Raises:
        ValueError: The topology is invalid, or ``rank`` is out of range.
    """
    return _from_core(_native.round_of(_to_core(topology), as_int(rank)))


def one_peer(topology: Topology, rank: int, step: int) -> Round:
    """Schedule each rank to send to one destination per step, starting with the nearest after it.

    Args:
        topology: The graph whose destinations each rank cycles through.
        rank: The rank.
        step: The training step, from 0.

    Returns:
        The rank's weights and neighbours for the step.

    Raises:
        ValueError: The topology is invalid, or ``rank`` or ``step`` is out of range.
    """
    return _from_core(_native.one_peer(_to_core(topology), as_int(rank), _as_step(step)))


def one_peer_exponential(size: int, rank: int, step: int) -> Round:
    """Schedule ``one_peer`` over ``exponential(size)``.

    With ``2**k`` ranks, any k consecutive steps give the exact mean.

    Args:
        size: The number of ranks.
        rank: The rank.
        step: The training step, from 0.

    Returns:
        The rank's weights and neighbours for the step.

    Raises:
        ValueError: An argument is out of range.
    """
    return _from_core(_native.one_peer_exponential(as_int(size), as_int(rank), _as_step(step)))


def host_exponential(size: int, local_size: int, rank: int, step: int) -> Round:
    """Schedule ``one_peer_exponential`` between hosts, for ``Gossip.hierarchical_average``.

    Args:
        size: The number of ranks.
        local_size: The number of ranks on each host.
        rank: The rank.
        step: The training step, from 0.

    Returns:
        The round of the rank's host. It numbers hosts in place of ranks.

    Raises:
        ValueError: An argument is out of range, or there are not two or more equal hosts.
    """
    return _from_core(
        _native.host_exponential(*map(as_int, (size, local_size, rank)), _as_step(step))
    )


def inner_outer_ring(size: int, local_size: int, rank: int, step: int) -> Round:
    """Schedule one rank of each host to send to the next host, and the rest in a local ring.

    Args:
        size: The number of ranks.
        local_size: The number of ranks on each host, at least 3.
        rank: The rank.
        step: The training step, from 0.

    Returns:
        The rank's weights and neighbours for the step.

    Raises:
        ValueError: An argument is out of range, or there are not two or more equal hosts.
    """
    return _from_core(
        _native.inner_outer_ring(*map(as_int, (size, local_size, rank)), _as_step(step))
    )


def inner_outer_exponential(size: int, local_size: int, rank: int, step: int) -> Round:
    """Schedule like ``inner_outer_ring``, but with distances that cycle through the powers of two.

    Args:
        size: The number of ranks.
        local_size: The number of ranks on each host, at least 3.
        rank: The rank.
        step: The training step, from 0.

    Returns:
        The rank's weights and neighbours for the step.

    Raises:
        ValueError: An argument is out of range, or there are not two or more equal hosts.
    """
    return _from_core(
        _native.inner_outer_exponential(*map(as_int, (size, local_size, rank)), _as_step(step))
    )


def _to_core(topology: Topology) -> _core.Topology:
    return _core.Topology(_as_matrix(topology))


def _as_matrix(topology: Topology) -> Matrix:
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


def _as_step(step: int) -> int:
    if not 0 <= (step := operator.index(step)) < 2**64:
        raise ValueError(f"steps count from 0, and there is no step {step}")
    return step


def _from_core(core_round: _core.Round) -> Round:
    return Round(self_weight=core_round.self_weight, src=core_round.src, dst=core_round.dst or {})
