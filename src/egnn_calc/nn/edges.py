"""Graphs on points in open space of any dimension.

A graph is an `edge_index` (2, E) of int64: row 0 holds each edge's sender j and row 1 its receiver i, as in PyTorch
Geometric. The builders make no self-loops, and sort the edges by receiver and then by sender.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from egnn_calc.errors import InputError
from egnn_calc.nn.checks import check_edges, check_shape


def complete_edges(nodes: int) -> Tensor:
    """An edge from every node to every other: (2, nodes · (nodes − 1))."""
    if nodes < 0:
        raise InputError(f"A graph cannot have {nodes} nodes. Pass 0 or more.")
    return (~torch.eye(nodes, dtype=torch.bool)).nonzero().T.flip(0)


def cutoff_edges(x: Tensor, cutoff: float) -> Tensor:
    """Edges both ways between all points of x (N, D) that are at most `cutoff` apart."""
    if not cutoff > 0:
        raise InputError(f"The cutoff is {cutoff}. Pass a positive distance.")
    return _within(_tree(x), cutoff).to(x.device)


def nearest_edges(x: Tensor, k: int, tolerance: float = 1e-4) -> Tensor:
    """Edges into each point of x (N, D) from its k nearest others, and from all that tie with the k-th.

    Breaking a tie would make the graph depend on the numbering of the points. Distances tie if they agree to the
    relative `tolerance`, whose default covers the rounding of a rotated float32 lattice.
    """
    if k < 1 or not tolerance >= 0:
        raise InputError(f"k is {k} and tolerance is {tolerance}. Pass k ≥ 1 and tolerance ≥ 0.")
    tree = _tree(x)
    # A point is its own nearest neighbour, hence k + 1. With too few points the distance is infinite: all are kept.
    kth, _ = tree.query(tree.data, [k + 1])
    # The tree compares squares, so even an exact tie needs room for the rounding of the square root.
    return _within(tree, kth[:, 0] * (1 + max(tolerance, 1e-14))).to(x.device)


def join_edges(graphs: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """One graph for a batch, whose nodes are those of `graphs` in order; `sizes` counts the nodes of each."""
    if len(graphs) != len(sizes) or not len(graphs):
        raise InputError(f"There are {len(graphs)} graphs and {len(sizes)} sizes. Pass one or more of each, in pairs.")
    for graph, size in zip(graphs, sizes):
        check_edges(graph, size)
    return torch.cat([graph + int(start) for graph, start in zip(graphs, np.cumsum([0, *sizes]))], dim=1)


def _tree(x: Tensor) -> KDTree:
    check_shape("x", x, "N", "D")
    if not x.isfinite().all():
        raise InputError("x holds NaN or infinity. Pass finite coordinates.")
    return KDTree(x.detach().cpu().double().numpy())


def _within(tree: KDTree, radius: float | np.ndarray) -> Tensor:
    """Edges into each point from the others within its radius."""
    balls = tree.query_ball_point(tree.data, radius, return_sorted=True)
    senders = np.fromiter((j for ball in balls for j in ball), dtype=np.int64)
    receivers = np.repeat(np.arange(tree.n), [len(ball) for ball in balls])
    return torch.from_numpy(np.stack([senders, receivers])[:, senders != receivers])
