"""Tests graphs and schedules against literal matrices and NumPy."""

import functools
import math

import networkx
import numpy as np
import pytest
import torch

from thinwire import topology
from thinwire._cli import main

BUILDERS = {
    "exponential": (topology.exponential, (0.6667, 0.5, 0.4)),
    "symmetric": (topology.symmetric_exponential, (0.6667, 0.5, 0.4)),
    "ring": (topology.ring, (0.6667, 0.1953, 0.0507)),
    "left": (lambda n: topology.ring(n, "left"), (0.2929, 0.0761, 0.0192)),
    "right": (lambda n: topology.ring(n, "right"), (0.2929, 0.0761, 0.0192)),
    "mesh": (topology.mesh, (0.6667, 0.1464, 0.1314)),
    "star": (topology.star, (0.25, 0.125, 0.0625)),
    "full": (topology.fully_connected, (1, 1, 1)),
}


def reference_gap(matrix):
    return 1 - np.linalg.norm(matrix - 1 / len(matrix), 2)


def matrix_of(schedule, size, step):
    """Returns one step's mixing matrix, and checks that sources and destinations correspond."""
    rounds = [schedule(rank, step) for rank in range(size)]
    matrix = np.diag([own["self_weight"] for own in rounds])
    for rank, own in enumerate(rounds):
        assert list(own["src"]) == [j for j in range(size) if rank in rounds[j]["dst"]]
        for source, weight in own["src"].items():
            matrix[source, rank] = weight * rounds[source]["dst"][rank]
    return matrix


@pytest.mark.parametrize("name", BUILDERS)
def test_builders_are_doubly_stochastic_with_the_known_gaps(name):
    build, gaps = BUILDERS[name]
    assert build(1).tolist() == [[1]]
    for size, gap in zip((4, 8, 16), gaps, strict=True):
        assert topology.spectral_gap(build(size)) == pytest.approx(gap, abs=5e-5)
    for size in (*range(1, 27), 200):
        matrix = build(size)
        np.testing.assert_allclose([matrix.sum(0), matrix.sum(1)], 1)
        assert topology.spectral_gap(matrix) == pytest.approx(reference_gap(matrix), abs=1e-7)


def test_the_spectral_gap_of_a_random_matrix_matches_numpy():
    for size in (2, 3, 17, 150):
        matrix = np.random.default_rng(size).random((size, size))
        assert topology.spectral_gap(matrix) == pytest.approx(reference_gap(matrix))


def test_builders_give_the_known_matrices():
    assert (3 * topology.exponential(4)).tolist() == [
        [1, 1, 1, 0],
        [0, 1, 1, 1],
        [1, 0, 1, 1],
        [1, 1, 0, 1],
    ]
    twelfths = ["530400", "333030", "035004", "400530", "030333", "004035"]
    np.testing.assert_allclose(12 * topology.mesh(6), [list(map(int, row)) for row in twelfths])
    assert (3 * topology.star(3, 1)).round(9).tolist() == [[2, 1, 0], [1, 1, 1], [0, 1, 2]]
    for style in ("both", "left", "right"):
        assert topology.ring(2, style).tolist() == [[0.5, 0.5]] * 2
    assert topology.equivalent(topology.mesh(24), topology.mesh(24, (4, 6)))
    assert topology.destinations(topology.mesh(7), 3) == [2, 4]


def test_sources_and_destinations_are_the_known_neighbours():
    assert topology.sources(topology.exponential(4), 0) == [2, 3]
    assert topology.destinations(topology.exponential(4), 0) == [1, 2]
    assert topology.sources(topology.exponential(8), 0) == [4, 6, 7]
    assert topology.destinations(topology.exponential(8), 0) == [1, 2, 4]
    assert topology.destinations(topology.exponential(244, 3), 0) == [1, 3, 9, 27, 81, 243]
    assert topology.destinations(topology.exponential(1001, 10), 0) == [1, 10, 100, 1000]
    assert topology.destinations(topology.symmetric_exponential(12), 0) == [1, 4, 8, 11]
    assert topology.destinations(topology.ring(5, "left"), 2) == [1]
    for size in range(1, 12):
        for rank in range(size):
            neighbours = sorted({(rank - 1) % size, (rank + 1) % size} - {rank})
            ring = topology.ring(size)
            assert topology.sources(ring, rank) == topology.destinations(ring, rank) == neighbours


def test_weights_equivalence_and_regularity():
    matrix = [[0.5, 0.2, 0], [0.1, 0.3, 0.6], [0.4, 0, 0.7]]
    assert topology.receive_weights(matrix, 0) == (0.5, {1: 0.1, 2: 0.4})
    assert topology.send_weights(torch.tensor(matrix, dtype=torch.float64), 0) == (0.5, {1: 0.2})
    assert topology.unweighted(matrix)[:, 1].tolist() == [0.5, 0.5, 0]
    assert topology.equivalent(matrix, np.array(matrix))
    assert not topology.equivalent(topology.ring(4, "left"), topology.ring(4, "right"))
    assert not topology.equivalent(topology.ring(4), topology.ring(5))
    assert not topology.equivalent(None, None)
    assert topology.is_regular(topology.exponential(6))
    assert not topology.is_regular(topology.star(4))


def test_graphs_convert_to_and_from_networkx():
    matrix = topology.exponential(5)
    graph = topology.to_networkx(matrix)
    assert graph[0][1]["weight"] == 0.25
    assert not graph.has_edge(0, 3)
    assert np.array_equal(topology.from_networkx(graph), matrix)
    assert topology.equivalent(networkx.cycle_graph(5), topology.ring(5))
    with pytest.raises(ValueError, match="nodes must be the ranks"):
        topology.from_networkx(networkx.path_graph("abc"))


@pytest.mark.parametrize(
    "call",
    [
        lambda: topology.ring(0),
        lambda: topology.ring(2**40),
        lambda: topology.ring(4, 3),
        lambda: topology.exponential(4, 1),
        lambda: topology.mesh(6, (4, 2)),
        lambda: topology.mesh(6, (-2, -3)),
        lambda: topology.star(4, 4),
        lambda: topology.base(4, 0),
        lambda: topology.sources(topology.ring(4), -1),
        lambda: topology.spectral_gap([[1, 0]]),
        lambda: topology.spectral_gap([[math.nan]]),
        lambda: topology.spectral_gap([[-1]]),
        lambda: topology.one_peer_exponential(4, 0, -1),
        lambda: topology.host_exponential(4, 4, 0, 0),
        lambda: topology.inner_outer_ring(8, 2, 0, 0),
        lambda: topology.inner_outer_exponential(10, 4, 0, 0),
    ],
)
def test_invalid_arguments_are_refused(call):
    with pytest.raises(ValueError, match=r"\w+ \w+"):
        call()


def test_one_peer_exponential_mixes_by_the_known_amount_in_one_period():
    for size, left in ((1, 0), (2, 0), (8, 0), (32, 0), (6, 0.2165), (12, 0.2091)):
        period = max(math.ceil(math.log2(size)), 1)
        schedule = functools.partial(topology.one_peer_exponential, size)
        rounds = [matrix_of(schedule, size, step) for step in range(period)]
        assert 1 - reference_gap(functools.reduce(np.matmul, rounds)) == pytest.approx(
            left, abs=5e-5
        )
        for step in (0, 1, 5, 2**63 + 1):
            assert schedule(size - 1, step) == topology.one_peer(
                topology.exponential(size), size - 1, step
            )
    assert topology.one_peer_exponential(8, 7, 4)["dst"] == {1: 1}
    assert topology.host_exponential(12, 3, 4, 1) == {
        "self_weight": 0.5,
        "src": {3: 0.5},
        "dst": {3: 1},
    }


def test_one_peer_on_irregular_graphs():
    schedule = functools.partial(topology.one_peer, topology.star(4, 2))
    assert [schedule(2, step)["dst"] for step in range(4)] == [{3: 1}, {0: 1}, {1: 1}, {3: 1}]
    np.testing.assert_allclose(matrix_of(schedule, 4, 0)[:, 2], 0.25)
    assert topology.one_peer([[1, 1], [0, 1]], 1, 0)["dst"] == {}


def test_inner_outer_schedules_give_the_known_permutations():
    def destinations(make, size, local_size, step):
        matrix_of(functools.partial(make, size, local_size), size, step)
        return [next(iter(make(size, local_size, rank, step)["dst"])) for rank in range(size)]

    ring, exponential = topology.inner_outer_ring, topology.inner_outer_exponential
    assert (
        destinations(ring, 8, 4, 0)
        == destinations(exponential, 8, 4, 0)
        == [4, 2, 3, 1, 0, 6, 7, 5]
    )
    assert destinations(ring, 8, 4, 1) == [2, 5, 3, 0, 6, 1, 7, 4]
    assert destinations(exponential, 8, 4, 1) == [3, 5, 0, 2, 7, 1, 4, 6]
    for make in (ring, exponential):
        for step in range(12):
            assert sorted(destinations(make, 30, 6, step)) == list(range(30))


@pytest.mark.parametrize("degree", [1, 2, 3, 4])
def test_base_graphs_reach_the_exact_mean(degree):
    for size in range(1, 65):
        simple, full = (topology.base(size, degree, simple=form) for form in (True, False))
        assert len(full) <= len(simple) <= 2 * math.log(size, degree + 1) + 2
        for rounds in (simple, full):
            np.testing.assert_allclose(functools.reduce(np.matmul, rounds), 1 / size)
            for matrix in rounds:
                assert np.array_equal(matrix, matrix.T)
                assert (matrix - np.diag(matrix.diagonal()) > 0).sum(1).max() <= degree


def test_base_graphs_have_the_known_number_of_rounds():
    lengths = [len(topology.base(size, simple=True)) for size in (3, 5, 6, 7, 8, 25)]
    assert lengths == [3, 5, 5, 5, 3, 9]
    assert len(topology.base(6)) == 4
    matrix = topology.base(5)[2]
    assert np.array_equal(matrix_of(lambda rank, _: topology.round_of(matrix, rank), 5, 0), matrix)


def test_the_topology_command_prints_plots_and_explains_errors(capsys, tmp_path):
    assert main(["topology", "mesh", "-n", "6"]) == 0
    text = capsys.readouterr().out
    assert text.splitlines()[1].split() == ["0", "5/12", "1/4", ".", "1/3", ".", "."]
    assert f"Spectral gap: {reference_gap(topology.mesh(6)):.4g}" in text

    assert main(["topology", "base", "-n", "14", "--plot", str(tmp_path / "graph.png")]) == 0
    assert "Spectral gap of all 6 rounds: 1\n" in capsys.readouterr().out
    assert (tmp_path / "graph.png").read_bytes().startswith(b"\x89PNG")
    for name in ("one-peer-exponential", "inner-outer-ring", "inner_outer_exponential"):
        assert main(["topology", name, "-n", "8"]) == 0
        assert "at most 1 other." in capsys.readouterr().out

    for arguments, hint in (
        (["rign"], "did you mean 'ring'"),
        (["mesh", "--rows", "4"], "grid"),
        (["ring", "--rows", "2"], "ring takes no --rows"),
    ):
        with pytest.raises(SystemExit):
            main(["topology", *arguments, "-n", "6"])
        assert hint in capsys.readouterr().err
