"""Closed-form parts of the model. Each works on tensors, on a kernel's values and on `Dual`s."""

from dataclasses import dataclass
from typing import Any

LEVELLING = 0.1  # the share of a pair's reach over which the network stops seeing its distance shrink
SQUASH = 8.0  # the size at which the invariants that enter the scalar network saturate
ZBL = (0.18175, 3.19980), (0.50986, 0.94229), (0.28022, 0.40290), (0.02817, 0.20162)  # screening terms a·exp(-b·x)


def spline_weights(t: Any) -> list[Any]:
    """The four cubic B-splines that cover an interval, at the fraction t of the way through it."""
    u = 1 - t
    first, last = u * u * u * (1 / 6), t * t * t * (1 / 6)
    return [first, 2 / 3 - t * t + 3 * last, 2 / 3 - u * u + 3 * first, last]


def silu(x: Any) -> Any:
    return x * x.sigmoid()


def squash(x: Any, limit: Any = SQUASH) -> Any:
    """x where it is small, and never beyond ±limit."""
    ratio = (x * (1 / limit)).clamp(-1e4, 1e4)  # its square must not overflow
    return limit * ratio / (1 + ratio * ratio).sqrt()


def squash_slope(y: Any) -> Any:
    """The slope of `squash`, from its result y, so that its input need not be kept."""
    rest = (1 - y * y * SQUASH**-2).clamp(min=0)
    return rest * rest.sqrt()


def nearness(squared: Any) -> Any:
    """A neighbour's share of an atom's crowding, from (d / cutoff)²: one at half the cutoff, zero at the cutoff."""
    x = ((1 - squared) * (4 / 3)).clamp(min=0)
    return x * x * x


def levelled(d: Any, reach: Any) -> Any:
    """The distance that the network sees: d above the reach, and a constant from 0.9 of it down."""
    x = ((reach - d) / (LEVELLING * reach)).clamp(0, 1)
    return d.clamp(min=reach) - LEVELLING * reach * x * (1 - x * x * (1 - 0.5 * x))


def repulsion(d: Any, reach: Any, charges: Any, screening: Any) -> Any:
    """One atom's half of the ZBL pair energy, switched on between the reach and 0.6 of it."""
    x = (2.5 - 2.5 * d / reach).clamp(0, 1)
    switch = x * x * x * (10 + x * (6 * x - 15))
    return 0.5 * switch * charges / d * sum(a * (-b * screening * d).exp() for a, b in ZBL)


def pinch(d: Any, tight: Any) -> Any:
    """How much shorter than any likely bond a pair is."""
    x = (1 - d / tight).clamp(min=0)
    return x * x * x


def atom_energy(learned: Any, crowding: Any, pinched: Any, binding: Any, bonded: Any, bound: Any, crowded: Any) -> Any:
    """An atom's energy above a lone atom's: zero without neighbours, whole once it is `bonded`, rising if `crowded`."""
    alone = (1 - crowding / bonded).clamp(min=0)
    excess = ((crowding / crowded - 1) * 4).clamp(min=0)
    wall = bound * excess * (excess * excess / (1 + excess * excess))
    # A metal's shortest trained distance is far inside its dimer's bond, so a nearly lone atom needs its own repulsion.
    bare = (1 - crowding / (0.3 * bonded)).clamp(min=0)
    return (1 - alone * alone * alone) * (binding + squash(learned, bound)) + wall + 1500 * bare * bare * bare * pinched


@dataclass(frozen=True)
class Dual:
    """A kernel's value with its slope. `f(Dual(x)).slope` is f'(x), so no formula needs its derivative written."""

    value: Any
    slope: Any = 1.0

    def __add__(self, other: Any) -> Dual:
        if isinstance(other, Dual):
            return Dual(self.value + other.value, self.slope + other.slope)
        return Dual(self.value + other, self.slope)

    def __mul__(self, other: Any) -> Dual:
        if isinstance(other, Dual):
            return Dual(self.value * other.value, self.slope * other.value + self.value * other.slope)
        return Dual(self.value * other, self.slope * other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Dual:
        return self + -1 * other

    def __rsub__(self, other: Any) -> Dual:
        return -1 * self + other

    def __truediv__(self, other: Any) -> Dual:
        return self * (1 / other)

    def __rtruediv__(self, other: Any) -> Dual:
        inverse = 1 / self.value
        return Dual(inverse, -1 * inverse * inverse * self.slope) * other

    def sqrt(self) -> Dual:
        root = self.value.sqrt()
        return Dual(root, 0.5 * self.slope / root)

    def exp(self) -> Dual:
        value = self.value.exp()
        return Dual(value, value * self.slope)

    def sigmoid(self) -> Dual:
        value = self.value.sigmoid()
        return Dual(value, value * (1 - value) * self.slope)

    def clamp(self, min: Any = None, max: Any = None) -> Dual:
        value = self.value.clamp(min, max)
        return Dual(value, value.equals(self.value) * self.slope)
