"""The edge kernels: each atom sums its neighbours' directions, weighted by distance and by an invariant gate.

    g_ij = silu(Σ_s (a_i[s] + b_j[s]) · Y_s(r_ij / d_ij) + R_gate(d_ij))          s up to the gate's degree
    A_i[s] = Σ_j g_ij · R_l(d_ij) · Y_s(r_ij / d_ij)

An atom's edges are taken in groups. What depends on geometry alone is computed first, with the edges across the lanes.
Then the channels lie across the lanes, and the edges come one at a time. Lengths are in units of the cutoff.
"""

import math
from collections.abc import Iterator

import numpy as np

from .formulas import Dual, silu, spline_weights
from .harmonics import degrees, gradients, harmonics, of_degree
from .language import (
    FLOAT,
    INDEX,
    INT,
    Array,
    Lanes,
    Value,
    Values,
    Variable,
    constant,
    lanes,
    loop,
    scratch,
    sync,
    totals,
    tracing,
    where,
    width,
    zeros,
)
from .launch import SPANS, Atoms, indices, kernel, reads, sums, writes
from .shape import Shape

INPUTS = {
    "vectors": reads("3 E"),
    "ends": reads("M ends"),  # a, then b
    "table": reads("K L+2 C"),  # R_l for each degree, then R_gate
    "spans": SPANS,
    "senders": indices("E", into="M"),
}


class Group:
    """The geometry of as many edges as the target holds at once."""

    def __init__(self, shape: Shape, vectors: Array, first: Value, count: Value) -> None:
        self.first, self.count, most = first, count, tracing.get().edges
        self.unit, self.inverse = scratch(3, most), scratch(most)
        self.Y = scratch((shape.degree + 1) ** 2, most)
        self.knot, self.weights, self.slopes = scratch(most, element=INT), scratch(4, most), scratch(4, most)
        sync()
        for some in lanes(count):
            r, all_lanes = vectors[:, some + first], Lanes(some.first)
            d = (r @ r).sqrt()
            inverse = 1 / d
            position = (d * shape.intervals).clamp(0, shape.intervals)
            knot = position.clamp(max=shape.intervals - 1).to(INT)
            weights = spline_weights(Dual(position - knot.to(FLOAT), shape.intervals))
            self.unit[:, all_lanes], self.inverse[all_lanes], self.knot[all_lanes] = r * inverse, inverse, knot
            self.Y[:, all_lanes] = harmonics(shape.degree, *(r * inverse))
            self.weights[:, all_lanes] = [w.value for w in weights]
            self.slopes[:, all_lanes] = [w.slope for w in weights]
        sync()

    def rows(self, table: Array, e: Value) -> Array:
        """The four rows of a spline table that edge e depends on."""
        return table.rows(self.knot[e], 4)


def groups(shape: Shape, vectors: Array, span: Array) -> Iterator[Group]:
    start, stop, most = span[0], span[1], tracing.get().edges
    for first in loop(start, stop, most):
        yield Group(shape, vectors, first, (stop - first).clamp(max=most))


def sides(shape: Shape, ends: Array) -> Array:
    """`ends` as (M, 2, (G + 1)², C): each atom's a and b."""
    return ends.reshape(ends.shape[0], 2, (shape.gate_degree + 1) ** 2, shape.channels)


def _along(coefficients: Values, Y: Values) -> Value:
    """The function on the sphere that has these coefficients, in an edge's direction. Y_0 is one."""
    return sum(coefficients[1:] * Y[1 : len(coefficients)], coefficients[0])


@kernel(**INPUTS, A=writes("N S C"))
def forward(
    atoms: Atoms, shape: Shape, vectors: Array, ends: Array, table: Array, spans: Array, senders: Array, A: Array
) -> None:
    L, C, ends = shape.degree, shape.channels, sides(shape, ends)
    for i in loop(*atoms):
        A.prefetch((i + 1) * A.strides[0], A.strides[0])
        for c in lanes(C):
            A[i, :, c] = 0
        for group in groups(shape, vectors, spans[i]):
            for c in lanes(C):
                a, total = ends[i, 0, :, c], Variable(A[i, :, c])
                for e in loop(group.count):
                    R, Y = group.weights[:, e].load() @ group.rows(table, e)[:, :, c], group.Y[:, e].load()
                    g = silu(_along(a + ends[senders[group.first + e], 1, :, c], Y) + R[-1])
                    total += (R[:-1] * g)[degrees(L)] * Y
                A[i, :, c] = total.value


@kernel(**INPUTS, d_A=reads("N S C"), d_vectors=writes("3 E"), d_ends=sums("M ends"), d_table=sums("K L+2 C"))
def backward(
    atoms: Atoms,
    shape: Shape,
    vectors: Array,
    ends: Array,
    table: Array,
    spans: Array,
    senders: Array,
    d_A: Array,
    d_vectors: Array | None,
    d_ends: Array | None,
    d_table: Array | None,
) -> None:
    """`d_x` is the gradient with respect to x. P_l = Σ_m d_A[lm] Y_lm is the gradient with respect to g · R_l."""
    L, C, ends, d_ends = shape.degree, shape.channels, sides(shape, ends), d_ends and sides(shape, d_ends)
    # Per edge: ∇ of the angular factors, and the slope along d, still in lanes.
    pulls = scratch(tracing.get().edges, 4, width())
    for i in loop(*atoms):
        d_A.prefetch((i + 1) * d_A.strides[0], d_A.strides[0])
        for group in groups(shape, vectors, spans[i]):
            for c in lanes(C):
                a, G, d_a = ends[i, 0, :, c], d_A[i, :, c], Variable(zeros(ends.shape[2]))
                H = _slope_coefficients(G)
                for e in loop(group.count):
                    j, Y = senders[group.first + e], group.Y[:, e].load()
                    weights, rows = group.weights[:, e].load(), group.rows(table, e)[:, :, c]
                    R, both = weights @ rows, a + ends[j, 1, :, c]
                    g = silu(Dual(_along(both, Y) + R[-1]))
                    if d_vectors is None:
                        P = np.array([G[of_degree(l)] @ Y[of_degree(l)] for l in range(L + 1)])
                    else:  # P_l is homogeneous of degree l, so it is u · ∇P_l / l
                        slopes = _slopes(H, Y)
                        P = np.array([G[0], *(slopes @ group.unit[:, e].load())])
                    d_R = np.array([*(P * g.value), (P @ R[:-1]) * g.slope])
                    if d_ends is not None:
                        d_both = np.array([d_R[-1], *(Y[1 : len(a)] * d_R[-1])])
                        d_a += d_both
                        d_ends[j, 1, :, c] += d_both
                    if d_table is not None:
                        group.rows(d_table, e)[:, :, c] += weights[:, None] * d_R
                    if d_vectors is not None:
                        across = (R[1:-1] * np.arange(1, L + 1)) @ slopes * g.value
                        for l, slope in enumerate(_slopes(_slope_coefficients(both), Y), 1):
                            across += slope * (l * d_R[-1])
                        _accumulate(pulls[e], c, C, [*across, group.slopes[:, e].load() @ (rows @ d_R)])
                if d_ends is not None:
                    d_ends[i, 0, :, c] += d_a.value
            if d_vectors is not None:
                _finish_vectors(group, pulls, d_vectors)
        if d_vectors is not None:
            for some in lanes(spans[i, 2] - spans[i, 1]):
                d_vectors[:, some + spans[i, 1]] = 0


def _slope_coefficients(G: Values) -> list[Values]:
    """For each l ≥ 1, H (3, 2l - 1) with ∇P_l / l = H @ Y_(l-1). Once for each atom, it saves a third of an edge."""
    L, H = math.isqrt(len(G)) - 1, []
    for l in range(1, L + 1):
        D = gradients(L)[:, of_degree(l), of_degree(l - 1)].transpose(0, 2, 1) / l
        terms = [[[x * g for x, g in zip(row, G[of_degree(l)]) if x] for row in rows] for rows in D]
        H.append(np.array([[sum(t, zeros()) for t in row] for row in terms]))
    return H


def _slopes(H: list[Values], Y: Values) -> Values:
    """∇P_l / l (L, 3)."""
    return np.array([h @ Y[of_degree(l)] if l else h[:, 0] for l, h in enumerate(H)])


def _accumulate(pull: Array, c: Lanes, channels: int, values: list[Value]) -> None:
    """Store for the first register of channels, and add for the later ones."""
    if channels > width():
        values = [where(constant(0, INDEX) < c.first, old + new, new) for old, new in zip(pull[:, Lanes(0)], values)]
    pull[:, Lanes(0)] = values


def _finish_vectors(group: Group, pulls: Array, d_vectors: Array) -> None:
    """Sum over the channels. Only the part of the angular gradient that lies across the edge turns it."""
    for some in lanes(group.count):
        *across, along = (totals(pulls.rows(some.first, width())[:, n, Lanes(0)]) for n in range(4))
        unit, turn = group.unit[:, Lanes(some.first)], np.array(across) * group.inverse[Lanes(some.first)]
        d_vectors[:, some + group.first] = turn + unit * (along - turn @ unit)
