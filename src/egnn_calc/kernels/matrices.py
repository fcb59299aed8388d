"""Matrix products on a tile of atoms. Every linear map of the model, and every weight's gradient, is `matmul`."""

import numpy as np

from .language import Array, Lanes, Value, Variable, loop, spread, tracing, width, zeros
from .shape import TILE


def matmul(out: Array, x: Array, w: Array, plus: Array | None = None) -> None:
    """out = x @ w + plus, where `plus` is a matrix or one row. Rows come in multiples of TILE."""
    rows, depth = tracing.get().registers // 4, tracing.get().together if x.strides[1] == 1 else 1
    across = 1 if out.shape[1] % (2 * width()) else 2  # with `rows`, this fills half of the registers
    for first in loop(0, out.shape[1], across * width()):
        columns = [Lanes(first + n * width()) for n in range(across)]
        for r in spread(0, out.shape[0], rows):
            start = zeros(rows, across)
            if plus is not None:
                for n, c in enumerate(columns):
                    start[:, n] = plus[c] if len(plus.shape) == 1 else plus.rows(r, rows)[:, c]
            block = Variable(start)
            for k in loop(0, x.shape[1], depth):
                factors = np.array([x[r + n].rows(k, depth).load_together() for n in range(rows)])
                for n in range(depth):
                    block += factors[:, n, None] * [w[k + n, c] for c in columns]
            for c, column in zip(columns, block.value.T):
                out.rows(r, rows)[:, c] = column


def linear(out: Array, x: Array, weight: Array) -> None:
    """The weight's last row is the bias."""
    matmul(out, x, weight, plus=weight[x.shape[1]])


def linear_gradient(d_weight: Array | None, x: Array, d_out: Array) -> None:
    if d_weight is not None:
        inputs = x.shape[1]
        matmul(d_weight[:inputs], x.T, d_out, plus=d_weight)
        for first in spread(0, d_out.shape[1], width()):
            d_weight[inputs, Lanes(first)] += d_out[:, Lanes(first)].sum()


def _degree(x: Array, l: Value) -> Array:
    """The rows of an (S, TILE, C) array that have degree l, as one matrix."""
    S, _, C = x.shape
    return x.reshape(S * TILE, C).rows(l * l * TILE, (2 * l + 1) * TILE)


def mix(out: Array, x: Array, weight: Array, plus: Array | None = None) -> None:
    """One C × C matrix for each degree."""
    for l in loop(weight.shape[0]):
        matmul(_degree(out, l), _degree(x, l), weight[l], plus and _degree(plus, l))


def mix_gradient(d_mixes: Array | None, n: int, x: Array, d_out: Array) -> None:
    """Add to the gradient of mix number n."""
    if d_mixes is not None:
        for l in loop(d_mixes.shape[1]):
            matmul(d_mixes[n, l], _degree(x, l).T, _degree(d_out, l), plus=d_mixes[n, l])
