"""``thinwire topology``: prints a gossip graph's weights and spectral gap, or draws it."""

import argparse
import functools
import math
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import numpy as np

from thinwire import topology
from thinwire._base.arguments import check_choice
from thinwire._cli.options import add_plot_option, argument_type, positive_int
from thinwire._cli.text import print_plot_path
from thinwire.topology import Matrix, Round

HELP = "print a gossip topology's weights and spectral gap, or draw it"
DESCRIPTION = "Prints a topology, or each round of a schedule, and its spectral gap."

_MAX_MATRIX_COLUMNS = 12
_MAX_PLOTTED_ROUNDS = 12

Arguments = argparse.Namespace


def _schedule_matrices(
    steps: int, size: int, schedule: Callable[[int, int], Round]
) -> list[Matrix]:
    """Returns the mixing matrix of each of the first ``steps`` rounds of ``schedule``."""
    rounds = [np.zeros((size, size)) for _ in range(max(steps, 1))]
    for step, matrix in enumerate(rounds):
        for rank in range(size):
            part = schedule(rank, step)
            for source, weight in (part["src"] | {rank: part["self_weight"]}).items():
                matrix[source, rank] = weight
    return rounds


def _ceil_log2(size: int) -> int:
    """Returns ceil(log2(size)), but at least 1."""
    return max((size - 1).bit_length(), 1)


def _inner_outer(a: Arguments, exponential: bool) -> list[Matrix]:
    """Returns the mixing matrices of one full cycle of an inner-outer schedule."""
    make = topology.inner_outer_exponential if exponential else topology.inner_outer_ring
    cycles = (_ceil_log2(a.size // a.local_size), _ceil_log2(a.local_size - 1)) * exponential
    schedule = functools.partial(make, a.size, a.local_size)
    return _schedule_matrices(math.lcm(a.local_size, *cycles), a.size, schedule)


_GRAPHS: dict[str, Callable[[Arguments], list[Matrix]]] = {
    "exponential": lambda a: [topology.exponential(a.size, a.base or 2)],
    "symmetric-exponential": lambda a: [topology.symmetric_exponential(a.size, a.base or 4)],
    "ring": lambda a: [topology.ring(a.size, a.style)],
    "mesh": lambda a: [topology.mesh(a.size, a.rows and (a.rows, a.size // a.rows))],
    "star": lambda a: [topology.star(a.size, a.center)],
    "fully-connected": lambda a: [topology.fully_connected(a.size)],
    "base": lambda a: topology.base(a.size, a.degree),
    "one-peer-exponential": lambda a: _schedule_matrices(
        _ceil_log2(a.size), a.size, functools.partial(topology.one_peer_exponential, a.size)
    ),
    "inner-outer-ring": lambda a: _inner_outer(a, exponential=False),
    "inner-outer-exponential": lambda a: _inner_outer(a, exponential=True),
}

_GRAPH_OPTIONS = {  # For each option: its flag, and the name prefixes of the graphs that accept it.
    "base": ("--base", ("exponential", "symmetric")),
    "style": ("--style", "ring"),
    "rows": ("--rows", "mesh"),
    "center": ("--center", "star"),
    "degree": ("--degree", "base"),
    "local_size": ("--ranks-per-host", "inner-outer"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", type=argument_type(_parse_name), metavar="NAME", help=", ".join(_GRAPHS))
    add("-n", "--ranks", type=positive_int, required=True, dest="size", metavar="N")
    add("--base", type=positive_int, help="of an exponential graph (default: 2, or if symmetric 4)")
    add("--style", choices=("both", "left", "right"), default="both", help="of a ring")
    add("--rows", type=positive_int, help="of a mesh (default: as square as can be)")
    add("--center", type=int, default=0, help="of a star (default: 0)")
    add("--degree", type=positive_int, default=1, help="k of the Base-(k+1) graph (default: 1)")
    text = "for inner-outer (default: 4)"
    add("--ranks-per-host", type=positive_int, default=4, dest="local_size", metavar="N", help=text)
    add_plot_option(parser, "the graph", "topology.png")


def _parse_name(text: str) -> str:
    check_choice("topology", name := text.replace("_", "-"), list(_GRAPHS))
    return name


def main(arguments: Arguments) -> int:
    for option, (flag, prefixes) in _GRAPH_OPTIONS.items():
        is_given = getattr(arguments, option) != arguments.parser.get_default(option)
        if is_given and not arguments.name.startswith(prefixes):
            raise ValueError(f"{arguments.name} takes no {flag}")
    topology.star(arguments.size)  # Checks the size.
    rounds = _GRAPHS[arguments.name](arguments)
    for number, matrix in enumerate(rounds, 1):
        if len(rounds) > 1:
            print(f"Round {number}")
        _print_matrix(matrix)
    gap = topology.spectral_gap(functools.reduce(np.matmul, rounds))
    degree = max(int(np.count_nonzero(m - np.diag(m.diagonal()), axis=1).max()) for m in rounds)
    print(f"A rank sends to at most {degree} other{'s' * (degree != 1)}.")
    print(f"Spectral gap{f' of all {len(rounds)} rounds' * (len(rounds) > 1)}: {gap:.4g}")
    if arguments.plot:
        _plot(rounds[:_MAX_PLOTTED_ROUNDS], f"{arguments.name}, gap {gap:.3g}", arguments.plot)
        print_plot_path(arguments.plot)
    return 0


def _format_weight(weight: float) -> str:
    fraction = Fraction(weight).limit_denominator(4096)
    return str(fraction) if math.isclose(fraction, weight) else f"{weight:.4g}"


def _print_matrix(matrix: Matrix) -> None:
    if len(matrix) > _MAX_MATRIX_COLUMNS:
        for rank, row in enumerate(matrix):
            print(
                f"{rank:4} to",
                ", ".join(f"{j}: {_format_weight(row[j])}" for j in np.flatnonzero(row)),
            )
    else:
        print("from\\to" + "".join(f"{rank:>6}" for rank in range(len(matrix))))
        for rank, row in enumerate(matrix):
            print(f"{rank:7}" + "".join(f"{_format_weight(w) if w else '.':>6}" for w in row))
    print()


def _plot(rounds: list[Matrix], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    size, columns = len(rounds[0]), min(len(rounds), 4)
    rows = math.ceil(len(rounds) / columns)
    figure = Figure(figsize=(4.5 * columns, 4.5 * rows + 0.3), layout="constrained")
    figure.suptitle(title)
    angles = 2 * np.pi * np.arange(size) / size
    positions = np.stack([np.sin(angles), np.cos(angles)], axis=1)
    radius = min(11, 300 / size)
    arrow = {"color": "tab:blue", "shrinkA": radius, "shrinkB": radius, "alpha": 0.7}
    for number, matrix in enumerate(rounds, 1):
        axes = figure.add_subplot(rows, columns, number, aspect="equal")
        axes.set(xlim=(-1.15, 1.15), ylim=(-1.15, 1.15))
        axes.set_title(f"round {number}" * (len(rounds) > 1))
        axes.set_axis_off()
        for sender, receiver in np.argwhere(matrix - np.diag(matrix.diagonal())):
            style = arrow | {"arrowstyle": "-|>", "linewidth": 0.5 + 3 * matrix[sender, receiver]}
            axes.annotate("", positions[receiver], positions[sender], arrowprops=style)
        axes.plot(*positions.T, "o", markersize=2 * radius, mfc="white", mec="black", zorder=4)
        for rank, (x, y) in enumerate(positions):
            axes.text(x, y, str(rank), ha="center", va="center", fontsize=radius, zorder=5)
    figure.savefig(path, dpi=120)
