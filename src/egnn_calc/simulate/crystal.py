"""`properties`: what one first asks of a new potential."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import spglib
from ase import Atoms
from ase.build import surface
from ase.calculators.calculator import BaseCalculator
from matscipy.elasticity import fit_elastic_constants, generate_strained_configs

from ..calculator import EGNNCalculator
from ..errors import InputError
from .options import Forces, calculator_for
from .relaxation import relax
from .structures import Structure, last_frame

SYMPREC = 0.01  # Å
VOLUMES = np.linspace(0.94, 1.06, 9)  # of the relaxed one
STRAIN = 0.005
WIDTH = 12.0  # Å, at least, between a vacancy and its images and through a slab
CUBIC_FACES = {"100": (1, 0, 0), "110": (1, 1, 0), "111": (1, 1, 1)}
OTHER_FACES = CUBIC_FACES | {"001": (0, 0, 1)}
HEXAGONAL_FACES = {"0001": (0, 0, 1), "10-10": (1, 0, 0), "11-20": (1, 1, 0)}


@dataclass(frozen=True)
class Properties:
    """At zero temperature and pressure, in eV and Å. The last four are only for an element."""

    formula: str  # of the conventional cell
    space_group: str
    cell: list[float]  # a, b, c, α, β, γ of the conventional cell
    energy_per_atom: float
    volume_per_atom: float
    volumes: list[float]  # the equation of state, per atom
    energies: list[float]
    bulk_modulus: float  # eV/Å³, from a Birch–Murnaghan fit
    bulk_modulus_derivative: float
    elastic_constants: list[list[float]]  # (6, 6) eV/Å³, with relaxed atoms, along the conventional cell's axes
    stable: bool  # whether the elastic constants are positive definite
    converged: bool  # whether every relaxation did
    cohesive_energy: float | None = None
    lone_atom: str | None = (
        None  # the origin of the lone atom's energy; "cohesive energy" means that it is no prediction
    )
    vacancy_energy: float | None = None
    surface_energies: dict[str, float] | None = None  # eV/Å², of relaxed, unreconstructed faces


def properties(potential: Forces, structure: Structure) -> Properties:
    """Relax a crystal within its symmetry, and find its equation of state, elastic constants and defect energies."""
    atoms, lab = last_frame(structure), _Lab(calculator_for(potential))
    if not atoms.pbc.all() or atoms.cell.rank < 3:
        raise InputError("`properties` needs a crystal: a structure with a cell, periodic in all three directions.")
    atoms.set_constraint()
    lab.calculator.get_potential_energy(atoms)  # it names what is wrong with a structure better than spglib does
    for _ in range(2):  # a rattled crystal shows its symmetry only once it is relaxed
        primitive = _standard(atoms, primitive=True)[0]
        (atoms,) = lab.relaxed([primitive], 2e-4, cell=True)
    conventional, group, number = _standard(atoms, primitive=False)
    N, element = len(atoms), len(set(atoms.numbers)) == 1
    energy = atoms.get_potential_energy() / N

    scaled = [atoms.copy() for _ in VOLUMES]
    for copy, ratio in zip(scaled, VOLUMES):
        copy.set_cell(atoms.cell * ratio ** (1 / 3), scale_atoms=True)
    volumes = VOLUMES * atoms.get_volume() / N
    energies = np.array([copy.get_potential_energy() / N for copy in lab.relaxed(scaled, 1e-3)])
    modulus, derivative = _birch_murnaghan(volumes, energies - energy)

    strained = lab.relaxed(list(generate_strained_configs(atoms.copy(), "triclinic", 3, STRAIN)), 2e-4)
    C = fit_elastic_constants(strained, "triclinic", 3, STRAIN, verbose=False)[0]

    cohesive = origin = vacancy = surfaces = None
    if element:
        cohesive = float(lab.calculator.get_potential_energy(Atoms(atoms.numbers[:1])) - energy)
        if isinstance(lab.calculator, EGNNCalculator):
            calibration = lab.calculator.potential.model.calibration
            origin = calibration.anchors[calibration.elements.index(atoms.symbols[0])]
        vacancy = lab.vacancy(conventional, energy)
        faces = HEXAGONAL_FACES if 143 <= number <= 194 else CUBIC_FACES if number > 194 else OTHER_FACES
        surfaces = {name: lab.surface(conventional, hkl, energy) for name, hkl in faces.items()}
    return Properties(
        formula=conventional.get_chemical_formula("metal"),
        space_group=group,
        cell=conventional.cell.cellpar().tolist(),
        energy_per_atom=float(energy),
        volume_per_atom=float(atoms.get_volume() / N),
        volumes=volumes.tolist(),
        energies=energies.tolist(),
        bulk_modulus=modulus,
        bulk_modulus_derivative=derivative,
        elastic_constants=C.tolist(),
        stable=bool(np.linalg.eigvalsh(C).min() > 0),
        converged=lab.converged,
        cohesive_energy=cohesive,
        lone_atom=origin,
        vacancy_energy=vacancy,
        surface_energies=surfaces,
    )


@dataclass
class _Lab:
    """Relaxes structures, and remembers whether any failed to converge."""

    calculator: BaseCalculator
    converged: bool = True

    def relaxed(self, structures: Sequence[Atoms], fmax: float, cell: bool = False) -> list[Atoms]:
        results = relax(self.calculator, structures, fmax=fmax, cell=cell, keep_symmetry=cell, steps=500)
        self.converged &= all(result.converged for result in results)
        return [result.atoms for result in results]

    def vacancy(self, crystal: Atoms, energy: float) -> float:
        """At the first site, in a cell of fixed size."""
        atoms = crystal.repeat(np.ceil(WIDTH * crystal.cell.reciprocal().lengths()).astype(int))
        del atoms[0]
        atoms.rattle(0.01, seed=0)  # the symmetric vacancy can be a saddle
        return float(self.relaxed([atoms], 2e-3)[0].get_potential_energy() - len(atoms) * energy)

    def surface(self, crystal: Atoms, hkl: tuple[int, int, int], energy: float) -> float:
        """The lowest over the planes at which the crystal can be cut: diamond's (111) has two."""
        layers = int(np.ceil(WIDTH * np.linalg.norm(hkl @ crystal.cell.reciprocal()))) + 1
        heights = (crystal.get_scaled_positions() @ hkl).round(4) % 1
        slabs = []
        for lowest in np.unique(heights.round(4), return_index=True)[1]:
            shifted = crystal.copy()
            shifted.translate(1e-3 * np.linalg.pinv([hkl])[:, 0] @ crystal.cell - crystal.positions[lowest])
            slabs.append(surface(shifted, hkl, layers, vacuum=10.0))
        excess = min(slab.get_potential_energy() - len(slab) * energy for slab in self.relaxed(slabs, 2e-3))
        return float(excess / (2 * slabs[0].cell.area(2)))


def _standard(atoms: Atoms, primitive: bool) -> tuple[Atoms, str, int]:
    """The primitive or conventional cell in the standard orientation, and the space group's symbol and number."""
    cell = atoms.cell.array, atoms.get_scaled_positions(), atoms.numbers
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        found, standard = (
            spglib.get_symmetry_dataset(cell, SYMPREC),
            spglib.standardize_cell(cell, primitive, False, SYMPREC),
        )
    if found is None or standard is None:
        raise InputError("The symmetry of the structure cannot be found. Do two atoms overlap?")
    lattice, fractions, numbers = standard
    return Atoms(numbers, scaled_positions=fractions, cell=lattice, pbc=True), found.international, found.number


def _birch_murnaghan(volumes: np.ndarray, energies: np.ndarray) -> tuple[float, float]:
    """The bulk modulus and its derivative by pressure. The equation is a cubic in V^(−2/3), so the fit is linear."""
    E = np.polynomial.Polynomial.fit(volumes ** (-2 / 3), energies, 3)
    roots = np.array(E.deriv().roots(), complex)
    for x in roots[np.isreal(roots)].real:
        if volumes[-1] ** (-2 / 3) < x < volumes[0] ** (-2 / 3) and (curvature := E.deriv(2)(x)) > 1e-3:
            return float(4 / 9 * curvature * x**3.5), float(4 + 2 / 3 * x * E.deriv(3)(x) / curvature)
    raise InputError("The energy has no minimum near the relaxed volume. Is the structure a crystal, and in Å?")
