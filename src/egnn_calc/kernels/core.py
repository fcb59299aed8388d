"""The kernels that guard short distances, ahead of the layers.

Inside a pair's reach, the network sees a levelled distance and the ZBL repulsion takes over. That is rare, so these
kernels treat every edge as ordinary, across the lanes, and then go back to the few that are not.
"""

from collections.abc import Iterator

import numpy as np

from .formulas import Dual, levelled, nearness, pinch, repulsion
from .language import Array, Value, Values, Variable, constant, lanes, loop, when, zeros
from .launch import LIGHT, SPANS, Atoms, indices, kernel, reads, writes
from .shape import Shape

INPUTS = {
    "vectors": reads("3 E"),  # in units of the cutoff
    "pairs": reads("Z Z 4"),  # reach, the repulsion's charges and screening, and where the pinch begins
    "species": indices("M", into="Z"),
    "spans": SPANS,
    "senders": indices("E", into="M"),
}


def close_edges(
    i: Value, vectors: Array, pairs: Array, species: Array, spans: Array, senders: Array
) -> Iterator[tuple[Value, Values, Value, Values]]:
    """The index, vector, length and pair constants of each edge of atom i that is short enough for a guard."""
    own = pairs[species[i]]
    for e in loop(spans[i, 0], spans[i, 1]):
        r, pair = vectors[:, e].load(), own[species[senders[e]]]
        limit = pair[0].clamp(min=pair[3])
        with when(r @ r < limit * limit):
            yield e, r, (r @ r).sqrt(), pair.load()


@kernel(LIGHT, **INPUTS, seen=writes("3 E"), guards=writes("N 3"))
def forward(
    atoms: Atoms,
    shape: Shape,
    vectors: Array,
    pairs: Array,
    species: Array,
    spans: Array,
    senders: Array,
    seen: Array,
    guards: Array,
) -> None:
    """`guards` holds each atom's crowding, pinch and repulsion."""
    for i in loop(*atoms):
        first, crowding, close = spans[i, 0], Variable(zeros()), Variable(np.full(2, constant(0)))
        for some in lanes(spans[i, 2] - first):
            seen[:, some + first] = r = vectors[:, some + first]
            crowding += nearness(r @ r)  # unused lanes lie beyond the cutoff
        for e, r, d, pair in close_edges(i, vectors, pairs, species, spans, senders):
            seen[:, e] = r * (levelled(d, pair[0]) / d)
            close += [pinch(d, pair[3]), repulsion(d, *pair[:3])]
        guards[i] = [crowding.value.total(), *close.value]


@kernel(LIGHT, **INPUTS, d_seen=reads("3 E"), d_guards=reads("N 3"), d_vectors=writes("3 E"))
def backward(
    atoms: Atoms,
    shape: Shape,
    vectors: Array,
    pairs: Array,
    species: Array,
    spans: Array,
    senders: Array,
    d_seen: Array,
    d_guards: Array,
    d_vectors: Array,
) -> None:
    for i in loop(*atoms):
        first, (d_crowding, d_pinch, d_energy) = spans[i, 0], d_guards[i].load()
        for some in lanes(spans[i, 2] - first):
            r = vectors[:, some + first]
            d_vectors[:, some + first] = d_seen[:, some + first] + r * (2 * d_crowding * nearness(Dual(r @ r)).slope)
        for e, r, d, pair in close_edges(i, vectors, pairs, species, spans, senders):
            stretch, pull = levelled(Dual(d), pair[0]) / Dual(d), d_seen[:, e].load()
            along = (pull @ r) * stretch.slope + d_energy * repulsion(Dual(d), *pair[:3]).slope
            along += d_pinch * pinch(Dual(d), pair[3]).slope
            d_vectors[:, e] = d_vectors[:, e].load() + pull * (stretch.value - 1) + r * (along / d)
