"""Real spherical harmonics Y_lm, each with mean square one on the sphere. Index s = l² + l + m."""

import math
from functools import cache
from typing import Any

import numpy as np


def degrees(L: int) -> list[int]:
    """The degree l of each index s."""
    return [l for l in range(L + 1) for _ in range(2 * l + 1)]


def of_degree(l: int) -> slice:
    return slice(l * l, (l + 1) * (l + 1))


def norms(L: int) -> np.ndarray:
    """For each degree, the factor that keeps a sum over its 2l + 1 terms as large as one term."""
    return 1 / np.sqrt(2 * np.arange(L + 1) + 1)


def harmonics(L: int, x: Any, y: Any, z: Any) -> list[Any]:
    """Y_s of unit vectors, whose components may be numpy arrays, tensors or a kernel's values."""
    Y = {}
    cos, sin = 1 + 0 * x, 0 * x  # the two parts of (x + iy)^m
    for m in range(L + 1):
        before, legendre = 0, math.prod(range(1, 2 * m, 2))  # the m-th derivatives of P_(l-1) and P_l at z
        for l in range(m, L + 1):
            norm = math.sqrt((2 * l + 1) * (2 if m else 1) * math.factorial(l - m) / math.factorial(l + m))
            Y[l * l + l - m] = norm * legendre * sin
            Y[l * l + l + m] = norm * legendre * cos
            before, legendre = legendre, (2 * l + 1) / (l - m + 1) * z * legendre - (l + m) / (l - m + 1) * before
        cos, sin = (x, y) if m == 0 else (cos * x - sin * y, cos * y + sin * x)
    return [Y[s] for s in range(len(Y))]


@cache
def gaunt(L: int) -> np.ndarray:
    """G[i, j, k], the mean of Y_i Y_j Y_k over the sphere, by a quadrature that is exact for it."""
    z, weights = np.polynomial.legendre.leggauss(2 * L + 1)
    angle = np.linspace(0, 2 * np.pi, 3 * L + 1, endpoint=False)[:, None]
    ring = np.sqrt(1 - z * z)
    Y = np.array(harmonics(L, ring * np.cos(angle), ring * np.sin(angle), z))
    G = np.einsum("iaz,jaz,kaz,z->ijk", Y, Y, Y, weights / (2 * len(angle)))
    return np.where(abs(G) > 1e-12, G, 0)


@cache
def gradients(L: int) -> np.ndarray:
    """D[v, s, t]: along x, y or z, the slope of the polynomial r^l Y_s is Σ_t D[v, s, t] Y_t on the unit sphere.

    That slope is 2l + 1 times the part of degree l - 1 in the product of Y_s and the coordinate.
    """
    l = np.array(degrees(L))
    coordinates = gaunt(L)[[3, 1, 2]] / math.sqrt(3)
    return coordinates * (2 * l[:, None] + 1) * (l[:, None] - 1 == l)
