"""The graph builders, against brute force and the known shells of lattices."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from egnn_calc.errors import InputError
from egnn_calc.nn import complete_edges, cutoff_edges, join_edges, nearest_edges

quick = settings(max_examples=40, derandomize=True, deadline=None)
# Small integers give exact distances, many ties and coincident points.
clouds = st.integers(1, 4).flatmap(lambda d: st.lists(st.tuples(*[st.integers(-2, 2)] * d), min_size=1, max_size=12))


def pairs(edge_index):
    return [tuple(edge) for edge in edge_index.T.tolist()]


def squared(a, b):
    return sum((p - q) ** 2 for p, q in zip(a, b))


@pytest.mark.parametrize("n", [0, 1, 2, 5])
def test_a_complete_graph_has_each_ordered_pair_once(n):
    assert pairs(complete_edges(n)) == [(j, i) for i, j in itertools.permutations(range(n), 2)]


@quick
@given(clouds, st.integers(1, 4))
def test_cutoff_edges_match_brute_force(x, cutoff):
    expected = [(j, i) for i, j in itertools.permutations(range(len(x)), 2) if squared(x[i], x[j]) <= cutoff**2]
    assert pairs(cutoff_edges(torch.tensor(x), cutoff)) == expected


@quick
@given(clouds, st.integers(1, 14), st.sampled_from([0.0, 1e-4]))
def test_a_point_is_a_nearest_neighbour_if_fewer_than_k_are_strictly_nearer(x, k, tolerance):
    expected = [
        (j, i)
        for i, j in itertools.permutations(range(len(x)), 2)
        if sum(squared(x[i], x[m]) < squared(x[i], x[j]) for m in range(len(x)) if m != i) < k
    ]
    assert pairs(nearest_edges(torch.tensor(x), k, tolerance)) == expected


@pytest.mark.parametrize(("k", "shells"), [(1, 6), (6, 6), (7, 18), (19, 26)])
def test_turning_and_renumbering_a_float32_lattice_changes_no_edge(k, shells):
    x = 2.7 * torch.cartesian_prod(*[torch.arange(5.0)] * 3)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    turn = torch.tensor(Rotation.from_rotvec([0.3, 1.1, -0.7]).as_matrix(), dtype=torch.float32)
    edges = nearest_edges(x, k)
    assert (edges[1] == len(x) // 2).sum() == shells
    assert set(pairs(order[nearest_edges(x[order] @ turn + 20, k)])) == set(pairs(edges))


def test_joined_graphs_are_the_graph_of_clouds_far_apart():
    generator = torch.Generator().manual_seed(0)
    xs = [torch.randn(n, 3, generator=generator) + 100 * n for n in (4, 0, 1, 6)]
    joined = join_edges([cutoff_edges(x, 2.0) for x in xs], [len(x) for x in xs])
    assert torch.equal(joined, cutoff_edges(torch.cat(xs), 2.0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: complete_edges(-1), "-1 nodes"),
        (lambda: cutoff_edges(torch.zeros(3, 2), float("nan")), "positive distance"),
        (lambda: cutoff_edges(torch.zeros(3), 1.0), r"shape \(N, D\)"),
        (lambda: cutoff_edges([[0.0]], 1.0), "of type list"),
        (lambda: nearest_edges(torch.zeros(3, 2), 0), "k ≥ 1"),
        (lambda: nearest_edges(torch.full((3, 2), torch.inf), 1), "finite"),
        (lambda: join_edges([complete_edges(3)], [2]), "names node 2"),
        (lambda: join_edges([complete_edges(3)], [3, 3]), "1 graphs and 2 sizes"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
