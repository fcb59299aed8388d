"""`relax`: each structure has its own optimiser, and all of them share each force call."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms, FixCartesian, FixSymmetry
from ase.filters import FrechetCellFilter
from ase.optimize import LBFGS

from ..calculator import EGNNCalculator
from ..errors import InputError, located, require
from ..files import PathLike, check_output
from .options import Forces, calculator_for, origin
from .structures import WITH_RESULTS, Structures, check_format, named_frames, unlabelled, write_frames


@dataclass(frozen=True)
class Relaxed:
    name: str  # where the structure came from
    atoms: Atoms  # with its energy, forces and, if it is periodic, stress
    converged: bool
    fmax: float  # eV/Å, the largest force that is left
    energies: np.ndarray  # (steps + 1,) eV

    @property
    def steps(self) -> int:
        return len(self.energies) - 1


def relax(
    potential: Forces,
    structures: Structures,
    output: PathLike | None = None,
    *,
    cell: bool = False,
    fmax: float = 0.01,
    steps: int = 1000,
    keep_symmetry: bool = False,
    force: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> list[Relaxed]:
    """Relax copies of `Atoms`, or of every frame of files, within their constraints.

    output: a file for all the results, converged or not. `force` lets it replace one.
    cell: relax the cell too, along its periodic directions.
    fmax, steps: stop when no force exceeds `fmax` eV/Å, nor any stress times the volume per atom; or after `steps`.
    keep_symmetry: keep the space group, found to within 0.01 Å.
    progress: called after each step with the number of structures that are finished, and of all.
    """
    require(0 < fmax < np.inf, "fmax", fmax, "a positive number of eV/Å")
    require(steps >= 0, "steps", steps, "zero or more")
    path = None if output is None else check_output(output, force)
    given = list(named_frames(structures))
    jobs = [_Job(name, atoms, cell, keep_symmetry) for name, atoms in given]
    if not jobs:
        raise InputError("There are no structures to relax.")
    kind = path and _format(path, [atoms for _, atoms in given])
    calculator, active = calculator_for(potential), jobs
    try:
        with warnings.catch_warnings():
            # The cell filter's logarithm reports errors of 1e-13 at every step.
            warnings.filterwarnings("ignore", r"logm result may be inaccurate.*e-1\d")
            while active:
                _evaluate(calculator, active)
                active = [job for job in active if job.advance(fmax, steps)]
                if progress:
                    progress(len(jobs) - len(active), len(jobs))
    finally:  # after Ctrl-C or an error too, the work so far is kept
        results = [job.result(fmax, origin(calculator), current=job not in active) for job in jobs]
        if path and kind and any(job.energies for job in jobs):
            write_frames(path, [result.atoms for result in results], kind)
    return results


class _Downhill(LBFGS):
    """ASE's L-BFGS also learns from steps along which the surface curves down, and then climbs to saddles."""

    def update(self, pos: np.ndarray, forces: np.ndarray, r0: np.ndarray, f0: np.ndarray) -> None:
        if self.state.iteration and (step := pos - r0) @ (f0 - forces) <= 1e-4 * (step @ step):
            forces = f0 - 0.1 * step  # a soft spring in its place, in eV/Å², so the next step is a long one
            if not step.any():
                self.state.iteration -= 1
                return
        super().update(pos, forces, r0, f0)


class _Job:
    """One structure on its way down. It is the calculator of its own atoms, and gives out the batch's results."""

    def __init__(self, name: str, atoms: Atoms, cell: bool, keep_symmetry: bool) -> None:
        self.name, self.atoms, self.fmax = name, atoms.copy(), np.inf
        self.results: dict[str, Any] = {}
        self.energies: list[float] = []
        self.constraints = list(self.atoms.constraints)
        self.periodic = bool(atoms.pbc.any() and atoms.cell.rank == 3)
        if (cell or keep_symmetry) and not self.periodic:
            option = "--cell" if cell else "--keep-symmetry"
            raise InputError(f"{option} needs a periodic structure with three cell vectors, and {name} is not one.")
        if keep_symmetry:
            self.atoms.set_constraint([*self.constraints, _symmetry(name, self.atoms)])
        self.atoms.calc = self
        target = self.atoms
        if cell:
            free = abs(atoms.cell.array[atoms.pbc]).max(axis=0) > 1e-8  # the axes that the lattice extends along
            target = FrechetCellFilter(self.atoms, mask=np.outer(free, free))
        self.optimiser = _Downhill(target, logfile=None)

    def get_forces(self, atoms: Atoms) -> np.ndarray:
        return self.results["forces"].copy()

    def get_stress(self, atoms: Atoms) -> np.ndarray:
        return self.results["stress"].copy()

    def advance(self, fmax: float, steps: int) -> bool:
        """Take a step, unless it is finished."""
        self.energies.append(self.results["energy"])
        gradient = self.optimiser.optimizable.get_gradient().reshape(-1, 3)
        self.fmax = float(np.einsum("ij,ij->i", gradient, gradient).max()) ** 0.5
        if not fmax < self.fmax < np.inf or len(self.energies) > steps:
            return False
        self.optimiser.step()
        return True

    def result(self, fmax: float, notes: dict[str, bool], current: bool) -> Relaxed:
        """`current` is false if the atoms may have moved since their last results."""
        atoms, converged = unlabelled(self.atoms), current and self.fmax <= fmax
        atoms.set_constraint(self.constraints)
        atoms.info |= {"converged": converged, **notes}
        atoms.calc = SinglePointCalculator(atoms, **self.results) if current else None
        return Relaxed(self.name, atoms, converged, self.fmax, np.array(self.energies))


def _symmetry(name: str, atoms: Atoms) -> FixSymmetry:
    try:
        return FixSymmetry(atoms)
    except Exception as error:  # spglib returns None or raises, by its version, and ASE then fails in several ways
        raise InputError(f"The symmetry of {name} cannot be found. Do two atoms overlap?") from error


def _evaluate(calculator: BaseCalculator, jobs: Sequence[_Job]) -> None:
    """A batch lists its neighbours anew at every step, so a structure on its own goes to the calculator."""
    if isinstance(calculator, EGNNCalculator) and len(jobs) > 1:
        try:
            for job, found in zip(jobs, calculator.predict(job.atoms for job in jobs)):
                stress = found.stress if job.periodic else None
                job.results = {"energy": found.energy, "forces": found.forces, "stress": stress}
            return
        except InputError:
            pass  # one at a time, the error names its file
    for job in jobs:
        with located(job.name):
            names = ["stress"] * job.periodic + ["forces", "energy"]
            job.results = {name: calculator.get_property(name, job.atoms) for name in names}


def _format(path: Path, frames: Sequence[Atoms]) -> str:
    kind = check_format(path, frames)
    if kind == "extxyz" and any(not isinstance(c, FixAtoms | FixCartesian) for a in frames for c in a.constraints):
        warnings.warn(f"The format of {path} holds no constraints but fixed atoms; .traj holds all.", stacklevel=3)
    if kind not in WITH_RESULTS:
        warnings.warn(f"The format of {path} holds no energies or forces; .xyz and .traj do.", stacklevel=3)
    return kind
