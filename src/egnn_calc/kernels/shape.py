"""The sizes that a model's kernels are compiled for."""

import math
from functools import cache
from typing import NamedTuple

TILE = 8  # atoms that share each load of a weight


class Shape(NamedTuple):
    degree: int  # L, the highest degree of the harmonics
    channels: int  # C, a multiple of 16
    scalars: int  # F, a multiple of 16
    layers: int = 2
    products: int = 1  # uses of ⊗ in a layer
    intervals: int = 64  # of the radial splines
    gate_degree: int = 0  # G ≤ L, the highest degree with which an edge's gate depends on its direction

    def check(self) -> None:
        bounded = all(type(n) is int and least <= n <= most for n, least, most in zip(self, SMALLEST, LARGEST))
        if not bounded or self.channels % 16 or self.scalars % 16 or self.gate_degree > self.degree:
            raise ValueError(f"there are no kernels for {self}")


SMALLEST = Shape(degree=1, channels=16, scalars=16, layers=1, products=1, intervals=1, gate_degree=0)
# This bounds a thread's stack.
LARGEST = Shape(degree=5, channels=128, scalars=512, layers=8, products=3, intervals=1024, gate_degree=5)


def tape_layout(shape: Shape) -> list[tuple[int, ...]]:
    """The shapes of a tile's V_n, P_n, U and W, and of its scalar network's input, hidden layer and gates."""
    L, C, F = shape.degree, shape.channels, shape.scalars
    block = ((L + 1) ** 2, TILE, C)
    each = (shape.products, *block)
    return [each, each, block, block, (TILE, F + (L + 2) * C), (TILE, F), (TILE, (L + 1) * C)]


def weight_tape_layout(shape: Shape) -> list[tuple[int, ...]]:
    """The shapes of a tile's A, T_n, last V, z and new h."""
    each, _, block, _, _, scalars, _ = tape_layout(shape)
    return [block, each, block, scalars, scalars]


@cache
def axes(shape: Shape) -> dict[str, int]:
    """The length of each named axis that the shape fixes."""
    L, C, F = shape.degree, shape.channels, shape.scalars
    S, inputs = (L + 1) ** 2, F + (L + 2) * C
    return {
        "S": S,
        "C": C,
        "2C": 2 * C,
        "ends": 2 * (shape.gate_degree + 1) ** 2 * C,
        "G+1": shape.gate_degree + 1,
        "F": F,
        "F+1": F + 1,
        "F+2C": F + 2 * C,
        "F+2C+1": F + 2 * C + 1,
        "K": shape.intervals + 3,
        "L+1": L + 1,
        "L+2": L + 2,
        "mixes": 3 + 2 * shape.products,
        "gates": (L + 1) * C,
        "inputs": inputs,
        "inputs+1": inputs + 1,
        "tape": sum(map(math.prod, tape_layout(shape))),
        "weight_tape": sum(map(math.prod, weight_tape_layout(shape))),
    }
