"""100 ps of NVE with a shipped potential: the energy drift, the closest approach, and whether each molecule held.

    python benchmarks/stability.py NAME [STRUCTURE]

Crystals and water are built here. For a molecule, give a file whose first frame is its geometry.
"""

import sys

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.constraints import FixCom
from ase.data import covalent_radii
from ase.md.langevin import Langevin
from ase.md.velocitydistribution import thermalize_momenta
from ase.md.verlet import VelocityVerlet
from ase.optimize import FIRE
from ase.spacegroup import crystal
from scipy.sparse.csgraph import connected_components

from egnn_calc import EGNNCalculator

random = np.random.default_rng(0)


def alloy() -> Atoms:
    atoms = bulk("W", a=3.3, cubic=True).repeat(3)
    atoms.symbols = random.permutation(np.resize(["Nb", "Mo", "Ta", "W"], len(atoms)))
    return atoms


def water() -> Atoms:
    """27 molecules at 1 g/cm³."""
    atoms = Atoms(cell=[9.31] * 3, pbc=True)
    for site in np.ndindex(3, 3, 3):
        one = molecule("H2O")
        one.euler_rotate(*random.uniform(0, 360, 3))
        one.translate(np.array(site) * 9.31 / 3)
        atoms += one
    return atoms


def rutile() -> Atoms:
    sites = [(0, 0, 0), (0.305, 0.305, 0)]
    return crystal(["Ti", "O"], sites, spacegroup=136, cellpar=[4.68, 4.68, 2.99, 90, 90, 90], size=(2, 2, 2))


# The structure, the temperature in K and the timestep in fs. The elements and the alloy run at 1.2 × the melting point.
RUNS = {
    "silicon": (lambda: bulk("Si", a=5.469, cubic=True).repeat(2), 2024, 2),
    "copper": (lambda: bulk("Cu", a=3.75, cubic=True).repeat((3, 2, 2)), 1630, 4),
    "nickel": (lambda: bulk("Ni", a=3.63, cubic=True).repeat((3, 2, 2)), 2074, 4),
    "molybdenum": (lambda: bulk("Mo", a=3.25, cubic=True).repeat(3), 3475, 4),
    "nbmotaw": (alloy, 3790, 4),
    "titania": (rutile, 1500, 2),
    "water": (water, 350, 1),
}


def fragments(atoms: Atoms) -> int:
    radii = covalent_radii[atoms.numbers]
    return connected_components(atoms.get_all_distances(mic=atoms.pbc.any()) < 1.35 * np.add.outer(radii, radii))[0]


def main(name: str, structure: str | None = None) -> None:
    build, temperature, timestep = RUNS.get(name, (lambda: ase.io.read(structure, 0), 500, 1))
    atoms = build()
    atoms.calc = EGNNCalculator(name, threads=1)
    FIRE(atoms, logfile=None).run(fmax=0.5, steps=200)
    pieces = fragments(atoms)
    thermalize_momenta(atoms, temperature, rng=random)
    atoms.set_constraint(FixCom())
    Langevin(
        atoms, timestep * units.fs, temperature_K=temperature, friction=0.01 / units.fs, fixcm=False, rng=random
    ).run(1500)
    atoms.set_constraint()
    atoms.set_momenta(atoms.get_momenta() * (temperature / atoms.get_temperature()) ** 0.5)

    dynamics, rows = VelocityVerlet(atoms, timestep * units.fs), []
    for _ in range(200):
        dynamics.run(500 // timestep)
        distances = atoms.get_all_distances(mic=atoms.pbc.any())[np.triu_indices(len(atoms), 1)]
        rows.append([atoms.get_total_energy() / len(atoms), atoms.get_temperature(), distances.min(), fragments(atoms)])
    energy, temperatures, closest, counts = np.array(rows).T
    drift = 1e3 * np.polyfit(0.5 * np.arange(len(energy)), energy, 1)[0]
    print(
        f"{name}: {len(atoms)} atoms, {timestep} fs, started at {temperature} K, mean {temperatures.mean():.0f} K, "
        f"drift {drift:.1e} meV/atom/ps, closest {closest.min():.2f} Å, "
        f"fragments {pieces} and at most {counts.max():.0f}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
