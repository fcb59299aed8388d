"""The kernels on either side of the model: from positions to edge vectors, and from their gradients to forces."""

import numpy as np
import torch

from .language import DOUBLE, Array, Variable, constant, loop, where
from .launch import LIGHT, SPANS, Atoms, indices, kernel, reads, sums, writes
from .shape import Shape

VOIGT = [0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]  # xx yy zz yz xz xy


@kernel(
    LIGHT,
    points=reads("P 3", torch.float64),  # the atoms, owned ones first, in units of the cutoff
    shifts=reads("T 3", torch.float64),  # lattice translations, in the same units
    listed=indices("N 2", into="E", inclusive=True),
    others=indices("E", into="P"),
    images=indices("E", into="T"),
    vectors=writes("3 E"),
    spans=writes("N 3", torch.int32),
    senders=writes("E", torch.int32),
    nearest=writes("N", torch.float64),
)
def edge_vectors(
    atoms: Atoms,
    shape: Shape,
    points: Array,
    shifts: Array,
    listed: Array,
    others: Array,
    images: Array,
    vectors: Array,
    spans: Array,
    senders: Array,
    nearest: Array,
) -> None:
    """Subtract in float64, then round. Each atom's edges within the cutoff go to the front, the rest to the back."""
    for i in loop(*atoms):
        own, (first, last) = points[i].load(), listed[i].load()
        front, least = Variable(first), Variable(constant(1, DOUBLE))
        for e in loop(first, last):
            j = others[e]
            r = points[j].load() - own + shifts[images[e]].load()
            squared = r @ r
            slot = where(squared < 1, front.value, last - 1 - (e - front.value))
            vectors[:, slot], senders[slot] = r, j
            front.value = where(squared < 1, front.value + 1, front.value)
            least.value = squared.clamp(max=least.value)
        spans[i], nearest[i] = [first, front.value, last], least.value.sqrt()


@kernel(
    LIGHT,
    vectors=reads("3 E"),
    d_vectors=reads("3 E"),
    species=reads("M", torch.int32),  # gives the number of atoms
    spans=SPANS,
    senders=indices("E", into="M"),
    forces=sums("M 3", torch.float64),
    virials=sums("M 6", torch.float64),
)
def forces(
    atoms: Atoms,
    shape: Shape,
    vectors: Array,
    d_vectors: Array,
    species: Array,
    spans: Array,
    senders: Array,
    forces: Array,
    virials: Array | None,
) -> None:
    """Add each edge's gradient to one end and take it from the other, in float64, so that the forces sum to zero.

    The gradient with respect to strain is shared equally between the ends.
    """
    a, b = VOIGT
    for i in loop(*atoms):
        force, virial = (Variable(np.full(n, constant(0, DOUBLE))) for n in (3, 6))
        for e in loop(spans[i, 0], spans[i, 1]):
            j, pull = senders[e], np.array([x.to(DOUBLE) for x in d_vectors[:, e].load()])
            force += pull
            forces[j] = forces[j].load() - pull
            if virials is not None:
                r = np.array([x.to(DOUBLE) for x in vectors[:, e].load()])
                half = (r[a] * pull[b] + r[b] * pull[a]) * 0.25
                virial += half
                virials[j] = virials[j].load() + half
        forces[i] = forces[i].load() + force.value
        if virials is not None:
            virials[i] = virials[i].load() + virial.value
