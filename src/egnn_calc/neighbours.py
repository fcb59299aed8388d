"""Neighbour lists with a skin, for any cell and periodicity. vesin searches, once the geometry is checked and tamed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
import vesin
from ase import Atoms

from . import arrays
from .arrays import Array
from .errors import AtomsError, InputError
from .kernels.buffers import CPU

FARTHEST = 1e9  # Å; beyond this, float64 no longer resolves a position to 1e-7 Å
DENSEST = 5.0  # atoms/Å³, thirty times diamond's
OVERLAP = 0.01  # Å
CROWD = 500_000  # atoms; from here on, a search on a GPU may need much of its memory
FEW = 32  # atoms; a molecule this small lists every pair, which needs no search and never goes stale


@dataclass(frozen=True)
class Pairs:
    """Pairs of atoms that may be within the cutoff, both ways round. All arrays are int32."""

    listed: Array  # (N, 2), the range of pairs of each atom
    others: Array  # (E,), the other atom
    images: Array  # (E,), the row of the table of lattice translations that the other atom is moved by

    @staticmethod
    def from_counts(counts: Array, others: Array, images: Array) -> Pairs:
        ends = counts.cumsum(0)
        return Pairs(*map(arrays.indices, (arrays.library(ends).stack([ends - counts, ends], 1), others, images)))

    @cached_property
    def counts(self) -> Array:
        return self.listed[:, 1] - self.listed[:, 0]

    @property
    def receivers(self) -> Array:
        return arrays.repeat(arrays.count_up(len(self.listed), self.listed), self.counts)

    def vectors(self, points: Array, shifts: Array) -> Array:
        return points[self.others] - points[self.receivers] + shifts[self.images]

    @staticmethod
    def join(parts: Sequence[Pairs], translations: Sequence[int]) -> Pairs:
        """The pairs of several structures, whose tables of translations have the given lengths."""
        edges = [len(p.others) for p in parts]
        atom, image = (np.cumsum([0, *n[:-1]], dtype=np.int32) for n in ([len(p.listed) for p in parts], translations))
        others = np.concatenate([p.others for p in parts]) + np.repeat(atom, edges)
        images = np.concatenate([p.images for p in parts]) + np.repeat(image, edges)
        return Pairs.from_counts(np.concatenate([p.counts for p in parts]), others, images)

    def of_first(self, count: int) -> Pairs:
        """The pairs of the first atoms alone."""
        end = int(self.listed[count - 1, 1]) if count else 0
        return Pairs(self.listed[:count], self.others[:end], self.images[:end])

    def part(self, owned: Array, atoms: int) -> tuple[Array, Pairs]:
        """The given atoms followed by their halo, and their pairs numbered accordingly. `atoms` counts them all."""
        xp, counts = arrays.library(owned), self.counts[owned]
        edges = arrays.repeat(self.listed[owned, 0] - (counts.cumsum(0) - counts), counts)
        edges += arrays.count_up(len(edges), owned)
        others = self.others[edges]
        number = xp.empty(atoms, dtype=xp.int32, device=owned.device)  # only the entries in use are ever touched
        number[others] = -1
        number[owned] = arrays.count_up(len(owned), owned)
        halo = xp.unique(others[number[others] < 0])
        number[halo] = len(owned) + arrays.count_up(len(halo), owned)
        return xp.concatenate([owned, halo]), Pairs.from_counts(counts, number[others], self.images[edges])


@cache
def _every_pair(count: int) -> Pairs:
    others = np.nonzero(~np.eye(count, dtype=bool))[1]
    return Pairs.from_counts(np.full(count, count - 1), others, np.zeros_like(others))


class NeighbourList:
    """The pairs within cutoff + skin, which hold every pair within the cutoff for as long as `covers` says so.

    On a GPU, the search and all that is needed at each step lie there. `positions` then stand in for the atoms' own.
    """

    def __init__(
        self, atoms: Atoms, cutoff: float, skin: float = 0.0, threads: int = 1, device: torch.device = CPU
    ) -> None:
        check_positions(atoms)
        self.cutoff, self.skin, self.pbc = cutoff, skin, atoms.pbc.copy()
        self.periodic, self._count = any(self.pbc.tolist()), len(atoms)
        self.complete = not self.periodic and len(atoms) <= FEW and device == CPU
        if self.complete:
            self.pairs = _every_pair(len(atoms))
            return
        home, self.cell = np.array(atoms.positions, float), _full_cell(atoms)
        box, self._reduction = _reduced(self.cell, self.pbc)
        fractions = home @ np.linalg.inv(box)
        wraps = np.floor(fractions) * self.pbc
        fractions -= wraps
        radius = cutoff + skin
        for axis in np.flatnonzero(~self.pbc):
            fractions[:, axis] = _without_gaps(fractions[:, axis], 1.01 * radius)
        _check_density(fractions, box, self.pbc, radius)
        self.home, self._wraps, points = (
            x if device == CPU else arrays.tensor(x, device) for x in (home, wraps, fractions @ box)
        )
        self.pairs, self._translations = _search(points, box, self.pbc, radius, threads)
        self._raw_cell, self._lattice = atoms.cell.array.copy(), self._lattice_in(self.cell)

    def covers(self, atoms: Atoms, positions: Array | None = None) -> bool:
        """Whether no unlisted pair can have come within the cutoff, by strain and by the atoms' own moves together."""
        positions = atoms.positions if positions is None else positions
        if len(atoms) != self._count or atoms.pbc.tobytes() != self.pbc.tobytes():
            return False
        if self.complete:
            return bool(np.abs(positions).max(initial=0) <= FARTHEST)
        home, slack = self.home, self.skin
        if self._strained(atoms):
            deformation = np.linalg.solve(self.cell, _full_cell(atoms))
            home = home @ arrays.beside(deformation, home)
            slack = np.linalg.svd(deformation, compute_uv=False)[-1] * (self.cutoff + self.skin) - self.cutoff
        return not len(home) or 2 * float(arrays.squares(positions - home).max()) ** 0.5 <= slack  # False for NaN

    def place(self, atoms: Atoms, positions: Array | None = None) -> tuple[Array, Array]:
        """The points (N, 3) and the table of lattice translations that the pairs refer to, in units of the cutoff."""
        positions = atoms.positions if positions is None else positions
        if self.complete:
            return np.divide(positions, self.cutoff, dtype=float, order="C"), np.zeros((1, 3))
        offsets, shifts = self._lattice_in(_full_cell(atoms)) if self._strained(atoms) else self._lattice
        return (arrays.beside(positions, offsets) - offsets) / self.cutoff, shifts

    def _strained(self, atoms: Atoms) -> bool:
        return self.periodic and atoms.cell.array.tobytes() != self._raw_cell.tobytes()

    def _lattice_in(self, cell: np.ndarray) -> tuple[Array, Array]:
        box, wraps = self._reduction @ cell, self._wraps
        return wraps @ arrays.beside(box, wraps), arrays.beside(self._translations @ box / self.cutoff, wraps)


def check_positions(atoms: Atoms) -> None:
    if not np.abs(atoms.positions).max(initial=0) <= FARTHEST:
        bad = np.flatnonzero(~(np.abs(atoms.positions) <= FARTHEST).all(axis=1))
        raise AtomsError(
            f"The position of {{}} is NaN, infinite or beyond {FARTHEST:.0e} Å: {atoms.positions[bad[0]].tolist()}. "
            "If a simulation led here, try a shorter timestep.",
            bad,
        )


def check_overlaps(atoms: Atoms, distances: np.ndarray) -> None:
    """`distances` holds each atom's distance to its nearest neighbour, in Å."""
    if distances.min(initial=np.inf) < OVERLAP:
        bad = np.flatnonzero(distances < OVERLAP)
        images = ", counting periodic images" if atoms.pbc.any() else ""
        raise AtomsError(f"Atoms overlap: {{}} within {OVERLAP} Å of another{images}. Remove the duplicates.", bad)


def _full_cell(atoms: Atoms) -> np.ndarray:
    """The periodic cell vectors, with unit vectors at right angles to them in the open directions."""
    cell, periodic = np.eye(3), np.array(atoms.cell.array[atoms.pbc], float)
    if not len(periodic):
        return cell
    if not np.abs(periodic).max() <= FARTHEST:
        raise InputError(f"The cell is NaN, infinite or beyond {FARTHEST:.0e} Å: {atoms.cell.array.tolist()}.")
    for axis in np.flatnonzero(atoms.pbc & ~atoms.cell.array.any(axis=1)):
        raise InputError(f"pbc is True along cell vector {axis}, which is zero. Set the cell, or set pbc to False.")
    _, sizes, directions = np.linalg.svd(periodic)
    if sizes[-1] < 1e-12 * sizes[0]:
        raise InputError(f"The periodic cell vectors are not independent: {periodic.tolist()}.")
    cell[atoms.pbc], cell[~atoms.pbc] = periodic, directions[len(periodic) :]
    return cell


def _reduced(cell: np.ndarray, pbc: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same lattice with short vectors, and the integer matrix that gives them. A search hangs in a skewed cell."""
    if np.linalg.norm(cell, axis=1).prod() < 2 * abs(np.linalg.det(cell)):
        return cell, np.eye(3)
    from ase.geometry import minkowski_reduce

    _, reduction = minkowski_reduce(cell, pbc)
    return reduction @ cell, reduction


def _without_gaps(x: np.ndarray, widest: float) -> np.ndarray:
    """Coordinates from zero up, with every stretch of vacuum cut to `widest`. A search is slow and lossy in a void."""
    order, closed = np.argsort(x), np.zeros_like(x)
    closed[order[1:]] = np.cumsum(np.minimum(np.diff(x[order]), widest))
    return closed


def _check_density(fractions: np.ndarray, box: np.ndarray, pbc: np.ndarray, radius: float) -> None:
    """Bound the number of pairs before they are listed, from the fullest of boxes about `radius` wide."""
    heights = 1 / np.linalg.norm(np.linalg.inv(box), axis=0)
    per_vector = np.where(pbc, np.maximum(heights // radius, 1), 1 / radius)
    volume = abs(np.linalg.det(box)) / per_vector.prod()
    if len(fractions) > DENSEST * volume:
        bins = (fractions * per_vector).astype(np.int64) @ np.array([1, 1 << 21, 1 << 42])
        density = np.unique(bins, return_counts=True)[1].max() / volume
        if density > DENSEST:
            raise InputError(
                f"The density reaches {density:.3g} atoms/Å³, and the limit is {DENSEST:g} (diamond has 0.18). "
                "Are the cell and the positions in Å?"
            )


def _search(points: Array, box: np.ndarray, pbc: np.ndarray, radius: float, threads: int) -> tuple[Pairs, np.ndarray]:
    """The pairs, and the translations that they refer to, in cell vectors."""
    xp, search = (
        arrays.library(points),
        vesin.NeighborList(cutoff=radius, full_list=True, sorted=True, n_threads=threads),
    )
    if xp is torch and len(points) > CROWD:
        torch.cuda.empty_cache()  # vesin allocates for itself, and cannot use what torch keeps idle
    try:
        both, S = search.compute(points, arrays.beside(box, points), pbc.tolist(), "PS", copy=False)
    except RuntimeError as error:
        raise torch.OutOfMemoryError(str(error)) if "out of memory" in str(error) else error from None
    if len(both) >= 2**31:
        raise InputError(f"The structure has {len(both):,} pairs of neighbours, and the limit is {2**31:,}.")
    reach = int(S.max()) if len(S) else 0
    side = 2 * reach + 1
    images = (S[:, 0] * side + S[:, 1]) * side + S[:, 2] + side**3 // 2
    used = np.arange(side**3)
    if side > 7:  # a thin cell, which uses few of these
        used, images = xp.unique(images, return_inverse=True)
    translations = np.stack(np.unravel_index(arrays.host(used), (side,) * 3), axis=1) - reach
    counts = xp.bincount(both[:, 0], minlength=len(points))
    return Pairs.from_counts(counts, both[:, 1], images), translations.astype(float)


def regions(points: np.ndarray, most: int) -> list[np.ndarray]:
    """The atoms' indices in compact groups of at most `most`, from halving along the longest side again and again."""

    def split(members: np.ndarray) -> list[np.ndarray]:
        if len(members) <= most:
            return [np.sort(members)]
        own, half = points[members], len(members) // 2
        order = np.argpartition(own[:, np.ptp(own, axis=0).argmax()], half)
        return split(members[order[:half]]) + split(members[order[half:]])

    return split(np.arange(len(points)))
