"""The per-atom kernels: all of a layer after its sum over edges, one tile of atoms at a time.

    V_0 = V + mix(A)
    V_(n+1) = V_n + mix(T_n),   T_n = P_n ⊗ V_n,   P_n = mix(V_n)            once per product
    U, W = mix(V_last), mix(V_last);   q = [V_last[0], ⟨U_l, W_l⟩ / √(2l + 1)]
    z = silu(linear([h, squash(q)]));   h' = h + linear(z);   V' = V_last + linear(z)_l · W
    a', b' = linear(h') + mix(V'), mix(V')                                   up to the gate's degree, if it has one

In a tile, equivariant features are (S, TILE, C), so that the rows of one degree form one matrix. The forward kernel
leaves what the backward kernel needs on a tape, and what only the weights' gradients need on a second one.
"""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from .formulas import Dual, silu, squash, squash_slope
from .harmonics import degrees, gaunt, norms, of_degree
from .language import Array, Lanes, Value, Values, lanes, loop, scratch, spread, width, zeros
from .launch import TILED, Atoms, kernel, reads, sums, writes
from .matrices import linear, linear_gradient, matmul, mix, mix_gradient
from .moments import sides
from .shape import TILE, Shape, tape_layout, weight_tape_layout

U_MIX, W_MIX = 1, 2  # mix 0 takes A, and mixes 3 + 2n and 4 + 2n come before and after product n


class Tile:
    """The atoms from `first` on. Rows past the last atom hold zeros, so they add nothing to a weight's gradient."""

    def __init__(self, first: Value, last: Value) -> None:
        self.first, self.count = first, (last - first).clamp(max=TILE)

    def unpack(self, tape: Array | None, layout: list[tuple[int, ...]]) -> list[Array]:
        """This tile's arrays on a tape, or scratch memory where there is no tape."""
        row = scratch(sum(map(math.prod, layout))) if tape is None else tape[self.first / TILE]
        offsets = accumulate(map(math.prod, layout), initial=0)
        return [row[offset:].reshape(*lengths) for offset, lengths in zip(offsets, layout)]

    def read(self, source: Array | None, into: Array | None = None) -> Any:
        """This tile's rows of an (N, ...) array, with the atom's axis next to last."""
        if source is None:
            return None
        *middle, columns = source.shape[1:]
        into, every = into or scratch(*middle, TILE, columns), [slice(None)] * len(middle)
        for t, c in each(columns, self.count):
            into[*every, t, c] = source[self.first + t, *every, c]
        for t in spread(self.count, TILE):
            for c in lanes(columns):
                into[*every, t, c] = 0
        return into

    def write(self, target: Array | None, source: Array) -> None:
        if target is not None:
            every = [slice(None)] * (len(source.shape) - 2)
            for t, c in each(target.shape[-1], self.count):
                target[self.first + t, *every, c] = source[*every, t, c]

    def prefetch_next(self, t: Value, c: Lanes, channels: int, *arrays: Array | None) -> None:
        """Call it for each atom and register of a long computation, which then hides the next tile's memory waits."""
        turns = TILE * channels // width()
        for array in filter(None, arrays):
            length = math.prod(array.shape[1:]) * (1 if len(array.shape) == 2 else TILE)  # a tape has a row per tile
            share, turn = -(-length // (16 * turns)) * 16, (t * channels + c.first) / width()
            array.prefetch((self.first / TILE + 1) * length + turn * share, share)


def each(columns: int, atoms: Value | int = TILE) -> Iterator[tuple[Value, Lanes]]:
    for t in spread(0, atoms):
        for c in lanes(columns):
            yield t, c


def product(L: int, p: Values, q: Values) -> Values:
    """p ⊗ q. The coefficients are symmetric, so each pair of indices is needed once."""
    G, out = gaunt(L), zeros(len(p))
    for i, j in zip(*np.nonzero(np.triu(G.any(axis=2)))):
        pair = p[i] * q[j] if i == j else p[i] * q[j] + p[j] * q[i]
        for k in np.flatnonzero(G[i, j]):
            out[k] += pair * G[i, j, k]
    return out


def product_gradients(L: int, d_out: Values, p: Values, q: Values, d_q: Values) -> tuple[Values, Values]:
    """The gradient of p ⊗ q with respect to p, and d_q plus that with respect to q. They share Σ_k G_ijk d_out_k."""
    G, d_p = gaunt(L), zeros(len(p))
    for i, j in zip(*np.nonzero(np.triu(G.any(axis=2)))):
        shared = d_out[G[i, j] != 0] @ G[i, j][G[i, j] != 0]
        for a, b in [(i, j)] if i == j else [(i, j), (j, i)]:
            d_p[a] += shared * q[b]
            d_q[a] += shared * p[b]
    return d_p, d_q


def inner(L: int, p: Values, q: Values) -> Values:
    return np.array([p[of_degree(l)] @ q[of_degree(l)] for l in range(L + 1)])


def blocks(x: Array, t: Value, first: int, count: int, C: int) -> Array:
    """Part of row t of a matrix, as (count, C)."""
    return x[t, first:].reshape(count, C)


def gated(L: int, last: Array, g: Array, W: Array, t: Value, c: Lanes) -> Values:
    """V' of one atom."""
    return last[:, t, c] + blocks(g, t, 0, L + 1, W.shape[-1])[:, c][degrees(L)] * W[:, t, c]


def low_degrees(shape: Shape, spare: Array | None) -> Array:
    """Room for a tile's features up to the gate's degree. A GPU has little scratch, so `spare` memory is used first."""
    lengths = (shape.gate_degree + 1) ** 2, TILE, shape.channels
    return scratch(*lengths) if spare is None else spare.reshape(*lengths)


@kernel(
    TILED,
    A=reads("N S C"),
    h=reads("N F"),
    V=reads("N S C", optional=True),
    mixes=reads("mixes L+1 C C"),
    hidden=reads("inputs+1 F"),
    change=reads("F+1 F"),
    gates=reads("F+1 gates", optional=True),
    ends=reads("F+1 2C"),
    aims=reads("2 G+1 C C", optional=True),
    new_h=writes("N F"),
    new_V=writes("N S C"),
    new_ends=writes("N ends"),
    tape=writes("tiles tape"),
    weight_tape=writes("tiles weight_tape"),
)
def forward(
    atoms: Atoms,
    shape: Shape,
    A: Array,
    h: Array,
    V: Array | None,
    mixes: Array,
    hidden: Array,
    change: Array,
    gates: Array | None,
    ends: Array,
    aims: Array | None,
    new_h: Array,
    new_V: Array | None,
    new_ends: Array,
    tape: Array | None,
    weight_tape: Array | None,
) -> None:
    L, C, F = shape.degree, shape.channels, shape.scalars
    for first in loop(*atoms, TILE):
        tile = Tile(first, atoms[1])
        Vs, P, U, W, x, before, g = tile.unpack(tape, tape_layout(shape))
        moments, T, last, z, h1 = tile.unpack(weight_tape, weight_tape_layout(shape))
        states = [*(Vs[n] for n in range(shape.products)), last]

        mix(states[0], tile.read(A, into=moments), mixes[0], plus=tile.read(V, into=states[0]))
        for n in range(shape.products):
            mix(P[n], states[n], mixes[3 + 2 * n])
            for t, c in each(C):
                if n == 0:
                    tile.prefetch_next(t, c, C, A, V, tape, new_V)
                T[n, :, t, c] = product(L, P[n, :, t, c], states[n][:, t, c])
            mix(states[n + 1], T[n], mixes[4 + 2 * n], plus=states[n])
        mix(U, last, mixes[U_MIX])
        mix(W, last, mixes[W_MIX])

        tile.read(h, into=x)
        for t, c in each(C):
            q = [last[0, t, c], *(inner(L, U[:, t, c], W[:, t, c]) * norms(L))]
            blocks(x, t, F, L + 2, C)[:, c] = [squash(value) for value in q]
        linear(before, x, hidden)
        for t, c in each(F):
            z[t, c] = silu(before[t, c])
        linear(h1, z, change)
        for t, c in each(F):
            h1[t, c] += x[t, c]
        tile.write(new_h, h1)
        out = scratch(TILE, 2 * C)
        linear(out, h1, ends)

        if gates is not None and new_V is not None:
            linear(g, z, gates)
            for t, c in each(C, tile.count):
                new_V[first + t, :, c] = gated(L, last, g, W, t, c)
        if not shape.gate_degree:
            tile.write(new_ends, out)
        else:
            assert aims is not None and gates is not None and new_V is not None
            low, side = (low_degrees(shape, None if weight_tape else spare) for spare in (moments, T))
            tile.read(new_V[:, : low.shape[0]], into=low)
            for n in 0, 1:
                mix(side, low, aims[n])
                for t, c in each(C):
                    side[0, t, c] += out[t, c + n * C]
                tile.write(sides(shape, new_ends)[:, n], side)


@kernel(
    TILED,
    tape=reads("tiles tape"),
    weight_tape=reads("tiles weight_tape", optional=True),
    mixes_T=reads("mixes L+1 C C"),
    hidden_T=reads("F inputs"),
    change_T=reads("F F"),
    gates_T=reads("gates F", optional=True),
    ends_T=reads("2C F"),
    aims_T=reads("2 G+1 C C", optional=True),
    d_new_h=reads("N F"),
    d_new_V=reads("N S C", optional=True),
    d_new_ends=reads("N ends"),
    d_A=writes("N S C"),
    d_h=writes("N F"),
    d_V=writes("N S C"),
    d_mixes=sums("mixes L+1 C C"),
    d_hidden=sums("inputs+1 F"),
    d_change=sums("F+1 F"),
    d_gates=sums("F+1 gates"),
    d_ends=sums("F+1 2C"),
    d_aims=sums("2 G+1 C C"),
)
def backward(
    atoms: Atoms,
    shape: Shape,
    tape: Array,
    weight_tape: Array | None,
    mixes_T: Array,
    hidden_T: Array,
    change_T: Array,
    gates_T: Array | None,
    ends_T: Array,
    aims_T: Array | None,
    d_new_h: Array,
    d_new_V: Array | None,
    d_new_ends: Array,
    d_A: Array | None,
    d_h: Array | None,
    d_V: Array | None,
    d_mixes: Array | None,
    d_hidden: Array | None,
    d_change: Array | None,
    d_gates: Array | None,
    d_ends: Array | None,
    d_aims: Array | None,
) -> None:
    """The forward kernel's steps in reverse. `d_x` is the gradient with respect to x, and `w_T` is w transposed."""
    L, C, F, S = shape.degree, shape.channels, shape.scalars, (shape.degree + 1) ** 2
    for first in loop(*atoms, TILE):
        tile = Tile(first, atoms[1])
        Vs, P, U, W, x, before, g = tile.unpack(tape, tape_layout(shape))
        # Only the weights' gradients read these. Without their tape, the first one stands in and is never touched.
        moments, T, last, z, h1 = tile.unpack(weight_tape or tape, weight_tape_layout(shape))
        d_U, d_W, d_z, d_x = scratch(S, TILE, C), scratch(S, TILE, C), scratch(TILE, F), scratch(*x.shape)

        d_out, d_h1, d_gated = scratch(TILE, 2 * C), tile.read(d_new_h), tile.read(d_new_V)
        if not shape.gate_degree:
            tile.read(d_new_ends, into=d_out)
        else:
            assert aims_T is not None and d_gated is not None
            low, d_side = low_degrees(shape, d_U), low_degrees(shape, d_W)
            if d_aims is not None:
                for t, c in each(C):
                    low[:, t, c] = gated(L, last, g, W, t, c)[: low.shape[0]]
            for n in 0, 1:
                tile.read(sides(shape, d_new_ends)[:, n], into=d_side)
                for t, c in each(C):
                    d_out[t, c + n * C] = d_side[0, t, c]
                mix_gradient(d_aims, n, low, d_side)
                mix(d_gated, d_side, aims_T[n], plus=d_gated)
        linear_gradient(d_ends, h1, d_out)
        matmul(d_h1, d_out, ends_T, plus=d_h1)
        linear_gradient(d_change, z, d_h1)
        matmul(d_z, d_h1, change_T)
        if d_gated is not None and gates_T is not None:
            d_g = scratch(*g.shape)
            for t, c in each(C):
                blocks(d_g, t, 0, L + 1, C)[:, c] = inner(L, d_gated[:, t, c], W[:, t, c])
            linear_gradient(d_gates, z, d_g)
            matmul(d_z, d_g, gates_T, plus=d_z)
        for t, c in each(F):
            d_z[t, c] *= silu(Dual(before[t, c])).slope
        linear_gradient(d_hidden, x, d_z)
        matmul(d_x, d_z, hidden_T)
        for t, c in each(F):
            d_h1[t, c] += d_x[t, c]
        tile.write(d_h, d_h1)

        d_state = d_gated or scratch(S, TILE, C)
        for t, c in each(C):
            d_q = blocks(d_x, t, F, L + 2, C)[:, c] * [squash_slope(y) for y in blocks(x, t, F, L + 2, C)[:, c]]
            d_inner = (d_q[1:] * norms(L))[degrees(L)]
            d_U[:, t, c], by_W, by_last = d_inner * W[:, t, c], d_inner * U[:, t, c], zeros(S)
            if d_gated is not None:
                by_last = d_gated[:, t, c]
                by_W += by_last * blocks(g, t, 0, L + 1, C)[:, c][degrees(L)]
            by_last[0] += d_q[0]
            d_W[:, t, c], d_state[:, t, c] = by_W, by_last
        for n, d_mixed in (U_MIX, d_U), (W_MIX, d_W):
            mix_gradient(d_mixes, n, last, d_mixed)
            mix(d_state, d_mixed, mixes_T[n], plus=d_state)

        d_T, d_P = d_U, d_W  # their memory is free again, and still in cache
        for n in reversed(range(shape.products)):
            mix_gradient(d_mixes, 4 + 2 * n, T[n], d_state)
            mix(d_T, d_state, mixes_T[4 + 2 * n])
            for t, c in each(C):
                if n == 0:
                    tile.prefetch_next(t, c, C, tape, d_new_V, d_A, d_V)
                d_P[:, t, c], d_state[:, t, c] = product_gradients(
                    L, d_T[:, t, c], P[n, :, t, c], Vs[n, :, t, c], d_state[:, t, c]
                )
            mix_gradient(d_mixes, 3 + 2 * n, Vs[n], d_P)
            mix(d_state, d_P, mixes_T[3 + 2 * n], plus=d_state)
        tile.write(d_V, d_state)
        mix_gradient(d_mixes, 0, moments, d_state)
        mix(d_T, d_state, mixes_T[0])
        tile.write(d_A, d_T)
