"""The steps of `egnn-calc demo`. They use the calculator as any ASE script would."""

import itertools
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.io import Trajectory
from ase.md.velocitydistribution import Stationary, thermalize_momenta
from ase.md.verlet import VelocityVerlet
from matplotlib.figure import Figure

from ..calculator import EGNNCalculator
from ..files import check_output
from .conservation import drift
from .relaxation import relax

DFT_LATTICE = 5.469  # Å, PBE, as in the training data
STEPS, INTERVAL, TEMPERATURE = 5000, 10, 1200


@dataclass(frozen=True)
class Run:
    """One entry per saved frame. Energies are in eV/atom."""

    time: np.ndarray  # ps
    potential: np.ndarray
    kinetic: np.ndarray
    momentum: np.ndarray  # the length of the total, in ASE's units
    steps_per_second: float

    @property
    def drift(self) -> float:
        """The change over the whole run of a straight line through the total energy."""
        return drift(self.time, self.potential + self.kinetic)


def outputs(folder: Path | None, force: bool) -> tuple[Path, Path]:
    """The paths of the trajectory and the plot."""
    if folder is None:
        names = (Path("egnn-calc-demo" + f"-{n}" * (n > 1)) for n in itertools.count(1))
        folder = next(name for name in names if force or not name.exists())
    folder.mkdir(parents=True, exist_ok=True)
    return check_output(folder / "nve.traj", force), check_output(folder / "demo.png", force)


def relaxed_silicon() -> tuple[Atoms, np.ndarray]:
    """The relaxed atoms, and the energy per atom at each step."""
    atoms = bulk("Si", a=5.3, cubic=True).repeat(2)
    atoms.rattle(0.1, seed=0)
    calculator = EGNNCalculator("silicon")
    (relaxed,) = relax(calculator, atoms, cell=True, fmax=1e-3, steps=500)
    relaxed.atoms.calc = calculator
    return relaxed.atoms, relaxed.energies / len(atoms)


def lattice_constant(atoms: Atoms) -> float:
    return (8 * atoms.get_volume() / len(atoms)) ** (1 / 3)


def run_nve(atoms: Atoms, path: Path) -> Run:
    thermalize_momenta(atoms, TEMPERATURE, exact_temperature=True, rng=np.random.default_rng(0))
    Stationary(atoms)
    dynamics, rows, began = VelocityVerlet(atoms, units.fs), [], time.perf_counter()

    def record() -> None:
        energies = np.array([atoms.get_potential_energy(), atoms.get_kinetic_energy()]) / len(atoms)
        rows.append([dynamics.get_time() / units.fs / 1e3, *energies, np.linalg.norm(atoms.get_momenta().sum(axis=0))])
        trajectory.write()

    with Trajectory(path, "w", atoms) as trajectory:
        dynamics.attach(record, INTERVAL)
        dynamics.run(STEPS)
    times, potential, kinetic, momentum = np.array(rows).T
    return Run(times, potential, kinetic, momentum, STEPS / (time.perf_counter() - began))


def plot(relaxation: np.ndarray, run: Run, path: Path) -> None:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    (descent, exchange), (total, momentum) = figure.subplots(2, 2)
    descent.plot(1e3 * (relaxation - relaxation[-1]), ".-")
    descent.set(title="Relaxation", xlabel="step", ylabel="energy above the minimum (meV/atom)")
    potential, kinetic = 1e3 * (run.potential - relaxation[-1]), 1e3 * run.kinetic
    for name, energy in ("potential", potential), ("kinetic", kinetic), ("total", potential + kinetic):
        exchange.plot(run.time, energy, label=name, linewidth=1)
    exchange.set(title="NVE", xlabel="time (ps)", ylabel="energy (meV/atom)")
    exchange.legend(loc="lower right", ncols=3)
    total.plot(run.time, potential + kinetic - np.mean(potential + kinetic), color="C2", linewidth=1)
    total.set(title="Total energy, magnified", xlabel="time (ps)", ylabel="deviation from the mean (meV/atom)")
    momentum.plot(run.time, run.momentum, color="C3", linewidth=1)
    momentum.set(title="Total momentum", xlabel="time (ps)", ylabel="|Σp| (√(amu·eV))")
    figure.savefig(path, dpi=110)
