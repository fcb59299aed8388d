"""Frames to offer the teacher: rattled and strained copies at first, and then the student's own MD."""

import itertools
import time
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from ase import Atoms, units
from ase.md.langevin import Langevin
from ase.md.velocitydistribution import thermalize_momenta

from ..calculator import EGNNCalculator
from ..errors import InputError, located
from ..graph import Placed
from ..neighbours import NeighbourList, check_overlaps
from ..simulate.dynamics import safe_timestep
from ..simulate.structures import Structures, named_frames, unlabelled
from ..uncertainty import ExtrapolationWarning

FEWEST = 24  # atoms; a smaller crystal is repeated, or an atom's neighbours would be its own images
REACH = 6.0  # Å, beyond any bond
VACUUM = 4.5  # Å between two planes of atoms
STRETCH, SHEAR = 0.018, 0.01  # standard deviations of the strain
EXPANSION = 1e-5  # 1/K, that of a typical solid
HOTTEST = 1.3  # times the temperature, so that the user's MD stays well inside the data
FRICTION = 0.005 / units.fs
SEGMENT, APART = 400, 10  # steps of one run, and the fewest between two of its frames


def prepared(structures: Structures) -> list[Atoms]:
    found = []
    for name, given in named_frames(structures):
        atoms = unlabelled(given)
        with located(name):
            _bond(atoms)
        # A charge or spin in `info` belongs to the whole cell, and would not be repeated with it.
        fixed = any(
            atoms.info.get(name, plain) != plain for name, plain in {"charge": 0, "spin": 0, "multiplicity": 1}.items()
        )
        solid = _solid_axes(atoms)
        while len(atoms) < FEWEST and solid.any() and not fixed:
            atoms = atoms.repeat(np.eye(3, dtype=int)[np.where(solid, atoms.cell.lengths(), np.inf).argmin()] + 1)
        found.append(atoms)
    if not found:
        raise InputError("There are no structures to start from.")
    # The labels may not reach them all, so each set of elements comes first, and the rest in no order.
    first = list(kinds(found).values())
    rest = [atoms for atoms in found if not any(atoms is other for other in first)]
    return first + [rest[n] for n in np.random.default_rng(0).permutation(len(rest))]


def kinds(structures: Sequence[Atoms]) -> dict[frozenset[int], Atoms]:
    """One structure for each set of elements."""
    return {frozenset(atoms.numbers.tolist()): atoms for atoms in structures}


def rattled(structures: Sequence[Atoms], temperature: float, random: np.random.Generator) -> Iterator[Atoms]:
    """Each structure in turn, without end."""
    for structure, bond in itertools.cycle((atoms, _bond(atoms)) for atoms in structures):
        yield _shaken(
            _strained(structure, structure, temperature, random), bond * random.uniform(0.15, 1), temperature, random
        )


def jolted(atoms: Atoms, temperature: float, random: np.random.Generator) -> Atoms:
    """A frame of MD, rattled as well. A long run reaches further into the stiff directions than any short one shows."""
    return _shaken(atoms.copy(), _bond(atoms) * random.uniform(0.5, 1.3), temperature, random)


def _shaken(atoms: Atoms, length: float, T: float, random: np.random.Generator) -> Atoms:
    size = length * np.clip(0.05 * np.sqrt(T / 600), 0.02, 0.08)
    atoms.set_positions(atoms.positions + random.normal(0, size, (len(atoms), 3)))
    return atoms


class Explorer:
    """Short Langevin runs. Each goes on from where the last sound one ended, so slow changes add up over the rounds."""

    def __init__(self, structures: Sequence[Atoms], temperature: float, random: np.random.Generator) -> None:
        self.structures, self.temperature, self.random = structures, temperature, random
        self._reached, self._turns = list(structures), itertools.cycle(range(len(structures)))
        self.runs = self.stopped = 0  # of the last call, and those of them that the student could not finish
        self._error = ""

    def frames(self, student: EGNNCalculator, seconds: float, count: int, force: float, wide: bool) -> list[Atoms]:
        """At least `count` frames, and up to eight times as many if time allows.

        To widen the data quickly, a run goes past the alarm, to where an atom's expected error is about the typical
        `force`, and that frame is included. With `wide`, the runs vary in temperature and strain, and otherwise they
        are those that a user would make.
        """
        limit = float(np.clip(student.potential.require_uncertainty().alarm, force, 3 * force))
        found: list[Atoms] = []
        deadline, self.runs, self.stopped = time.perf_counter() + seconds, 0, 0
        with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):
            while len(found) < count or time.perf_counter() < deadline:
                for atoms in self._run(student, limit, wide):
                    found.append(atoms)
                    if len(found) >= count and time.perf_counter() > deadline:
                        break
                if self.runs > 100 and not found:
                    raise InputError(f"The student cannot run MD on these structures: {self._error}")
                if len(found) > 64 * count:
                    break
        return [found[n] for n in np.linspace(0, len(found) - 1, min(len(found), 8 * count)).round().astype(int)]

    def _run(self, student: EGNNCalculator, limit: float, wide: bool) -> Iterator[Atoms]:
        n, random = next(self._turns), self.random
        structure, T = self.structures[n], self.temperature
        start = structure if random.random() < 0.1 else self._reached[n]
        T *= HOTTEST * random.uniform(0.01, 1) ** 0.4 if wide else 1
        atoms = _strained(start, structure, T, random, int(wide))
        atoms.calc = student
        thermalize_momenta(atoms, T * (2 if start is structure else 1), rng=random)  # half becomes potential energy
        # Sampling needs no conserved energy, so the step is twice that of `md`.
        step = 2 * safe_timestep(atoms, T) * units.fs
        dynamics = Langevin(atoms, step, temperature_K=T, friction=FRICTION, fixcm=False, rng=random)
        self.runs += 1
        ceiling = (3 * len(atoms) + 10) * units.kB * T  # an unrelaxed start or a poor student would heat up without end
        try:
            forces = atoms.get_forces(md=True)
            for count in range(1, SEGMENT + 1):
                forces = dynamics.step(forces)
                lost = student.get_uncertainty(atoms).max() > limit
                if count % APART == 0 and (heat := atoms.get_kinetic_energy() / ceiling) > 1:
                    atoms.set_momenta(atoms.get_momenta() / heat**0.5)
                if lost or (count % APART == 0 and count > 2 * APART):
                    yield unlabelled(atoms)
                if lost:
                    break
            else:
                self._reached[n] = unlabelled(atoms)
                return
        except (InputError, RuntimeError) as error:  # the geometry is refused, or a constraint cannot be met
            self._error = str(error)
        self.stopped += 1
        self._reached[n] = start if random.random() < 0.7 else structure


def _strained(atoms: Atoms, structure: Atoms, T: float, random: np.random.Generator, amount: int = 1) -> Atoms:
    """A copy in the structure's cell, strained along the directions in which it is solid."""
    atoms = atoms.copy()
    if (solid := _solid_axes(structure)).any():
        periodic = structure.cell.array[solid]
        within, shear = np.linalg.pinv(periodic) @ periodic, random.normal(0, SHEAR / 2**0.5, (3, 3))
        stretch = min(EXPANSION * T / 2, 0.02) + STRETCH * np.clip(random.normal(), -2.2, 2.2)
        strain = np.eye(3) + amount * within @ (stretch * np.eye(3) + shear + shear.T) @ within
        atoms.positions = atoms.get_scaled_positions(wrap=False) @ structure.cell.complete() @ strain
        atoms.cell = structure.cell.array @ strain
    return atoms


def _solid_axes(atoms: Atoms) -> np.ndarray:
    """Which cell vectors are periodic and cross no vacuum. The gaps between layers and molecules are narrower."""
    if not atoms.pbc.any():
        return atoms.pbc
    bond, cell = _bond(atoms), atoms.cell.complete()
    fractions = np.sort(atoms.get_scaled_positions(), axis=0)
    heights = 1 / np.linalg.norm(np.linalg.inv(cell), axis=0)
    gaps = heights * np.diff(fractions, axis=0, append=fractions[:1] + 1).max(axis=0)
    return atoms.pbc & (gaps < max(1.5 * bond, VACUUM))


def _bond(atoms: Atoms) -> float:
    """The typical distance to the nearest neighbour."""
    neighbours = NeighbourList(atoms, REACH)
    nearest = REACH * Placed(neighbours.pairs, *neighbours.place(atoms), np.zeros(len(atoms), np.int32)).connect()[1]
    check_overlaps(atoms, nearest)
    if nearest.min() >= REACH:
        raise InputError(f"No atom has a neighbour within {REACH:g} Å, so there is nothing to learn.")
    return float(np.median(nearest[nearest < REACH]))
