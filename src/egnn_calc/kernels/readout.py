"""The kernels that turn an atom's last scalars into its energy, and into the uncertainty of its force."""

import numpy as np

from .formulas import Dual, atom_energy, silu
from .language import Array, Lanes, Value, Variable, lanes, loop, scratch, sync, where, width, zeros
from .launch import LIGHT, Atoms, indices, kernel, reads, sums, writes
from .shape import Shape

INPUTS = {
    "h": reads("N F"),
    "ends": reads("N 2C"),
    "guards": reads("N 3"),  # crowding, pinch and repulsion
    "weight": reads("F+2C"),
    "limits": reads("Z 4"),  # the last four arguments of `atom_energy`
    "species": indices("M", into="Z"),
}


def learned(i: Value, h: Array, ends: Array, weight: Array) -> Value:
    """weight · [h, silu(ends)]"""
    total, F = Variable(zeros()), h.shape[1]
    for c in lanes(F):
        total += weight[c] * h[i, c]
    for c in lanes(ends.shape[1]):
        total += weight[c + F] * silu(ends[i, c])
    return total.value.total()


@kernel(LIGHT, **INPUTS, energies=writes("N"))
def forward(
    atoms: Atoms,
    shape: Shape,
    h: Array,
    ends: Array,
    guards: Array,
    weight: Array,
    limits: Array,
    species: Array,
    energies: Array,
) -> None:
    for i in loop(*atoms):
        crowding, pinched, repulsion = guards[i].load()
        energies[i] = (
            atom_energy(learned(i, h, ends, weight), crowding, pinched, *limits[species[i]].load()) + repulsion
        )


@kernel(
    LIGHT,
    **INPUTS,
    d_energies=reads("N"),
    d_h=writes("N F"),
    d_ends=writes("N 2C"),
    d_guards=writes("N 3"),
    d_weight=sums("F+2C"),
)
def backward(
    atoms: Atoms,
    shape: Shape,
    h: Array,
    ends: Array,
    guards: Array,
    weight: Array,
    limits: Array,
    species: Array,
    d_energies: Array,
    d_h: Array,
    d_ends: Array,
    d_guards: Array,
    d_weight: Array | None,
) -> None:
    F = shape.scalars
    for i in loop(*atoms):
        raw, (crowding, pinched, _), own = learned(i, h, ends, weight), guards[i].load(), limits[species[i]].load()
        d_raw = d_energies[i] * atom_energy(Dual(raw), crowding, pinched, *own).slope
        slopes = atom_energy(raw, Dual(crowding), pinched, *own), atom_energy(raw, crowding, Dual(pinched), *own)
        d_guards[i] = [*(d_energies[i] * energy.slope for energy in slopes), d_energies[i]]
        for c in lanes(F):
            d_h[i, c] = d_raw * weight[c]
            if d_weight is not None:
                d_weight[c] += d_raw * h[i, c]
        for c in lanes(ends.shape[1]):
            active = silu(Dual(ends[i, c]))
            d_ends[i, c] = d_raw * weight[c + F] * active.slope
            if d_weight is not None:
                d_weight[c + F] += d_raw * active.value


@kernel(
    h=INPUTS["h"],
    ends=INPUTS["ends"],
    guards=INPUTS["guards"],
    spreads=reads("Z F+2C+1 F+2C"),  # each element's whitening matrix, and in the last row its mean features
    species=INPUTS["species"],
    errors=writes("N"),
)
def uncertainty(
    atoms: Atoms, shape: Shape, h: Array, ends: Array, guards: Array, spreads: Array, species: Array, errors: Array
) -> None:
    F, D = shape.scalars, spreads.shape[2]
    x, columns = scratch(D), [Lanes(first) for first in range(0, D, width())]
    for i in loop(*atoms):
        own = spreads[species[i]]
        sync()
        for c in lanes(F):
            x[c] = h[i, c] - own[D, c]
        for c in lanes(D - F):
            x[c + F] = silu(ends[i, c]) - own[D, c + F]
        sync()
        y = Variable(zeros(len(columns)))
        for k in loop(D):
            y += np.array([own[k, c] for c in columns]) * x[k]
        errors[i] = where(guards[i, 0] > 0, (y.value @ y.value).total().sqrt(), 0)
