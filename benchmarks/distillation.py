"""`distill`, judged on the teacher's own MD with another seed: the figures of docs/distillation.md.

    pip install -e '.[xtb,sevennet]'
    python benchmarks/distillation.py {emt,sevennet,xtb} FOLDER [STAGE ...]

The stages are `student`, `accuracy`, `alarm`, `stability` and `picking`, by default all but the last. What is slow
to make is kept in FOLDER. OMP_NUM_THREADS sets the threads, and MINUTES another budget.
"""

import os
import sys
import time
import warnings
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.langevin import Langevin
from ase.md.velocitydistribution import thermalize_momenta
from ase.neighborlist import neighbor_list
from ase.optimize import LBFGS
from ase.spacegroup import crystal
from matplotlib.figure import Figure

from egnn_calc import EGNNCalculator, ExtrapolationWarning, Potential, distill
from egnn_calc.distillation import loop
from egnn_calc.distillation.teachers import calculator_of
from egnn_calc.simulate import md


def alloy() -> Atoms:
    atoms = bulk("Cu", a=3.85, cubic=True).repeat(2)
    atoms.symbols[np.random.default_rng(0).permutation(32)[:16]] = "Au"
    return atoms


def phosphate() -> Atoms:
    """γ-Li₃PO₄"""
    sites = [(0.164, 0.501, 0.301), (0.424, 0.75, 0.206), (0.411, 0.25, 0.309)]
    sites += [(0.342, 0.043, 0.206), (0.050, 0.25, 0.294), (0.090, 0.75, 0.122)]
    atoms = crystal(["Li", "Li", "P", "O", "O", "O"], sites, spacegroup=62, cellpar=[10.59, 6.18, 4.98, 90, 90, 90])
    return Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=True)


def dipeptide() -> Atoms:
    """Alanine dipeptide, stretched out."""
    xy = [(2, 2.1), (3.4, 2.6), (4.9, 4.6), (4.7, 6.1), (5.8, 8.3), (3.6, 4), (5.8, 6.8), (4.4, 1.9), (3.6, 6.7)]
    xy += [(2, 1), (2.7, 4.6), (6.7, 6.4), (4.8, 8.6)]
    methyls = [(x, y, z) for x, y in [(1.5, 2.5), (6.4, 8.6)] for z in (0.9, -0.9)]
    side = [(5.4, 4.3, 0.9), (5.1, 4.5, -2.1), (6.6, 4.7, -1.2), (5.8, 3.1, -1.2), (5.7, 4.2, -1.2)]
    atoms = Atoms("C5N2O2H12C", [*((x, y, 0) for x, y in xy), *methyls, *side], calculator=teacher)
    LBFGS(atoms, logfile=None).run(fmax=0.1)
    return atoms.copy()


# The structure, the temperature in K, the minutes, and the timestep in fs and steps of the teacher's own MD.
CASES = {
    "emt": (alloy, 900, 0.5, 5, 3000),
    "sevennet": (phosphate, 1200, 20, 2, 1400),
    "xtb": (dipeptide, 500, 20, 1, 8000),
}
name, folder = sys.argv[1], Path(sys.argv[2])
build, T, minutes, timestep, steps = CASES[name]
minutes = float(os.environ.get("MINUTES", minutes))
teacher, saved = calculator_of(name), folder / f"{name}.safetensors"
warnings.simplefilter("ignore", ExtrapolationWarning)


def labelled(atoms: Atoms, calculator: object) -> Atoms:
    frame = atoms.copy()
    frame.calc = SinglePointCalculator(frame, forces=calculator.get_forces(atoms))
    return frame


def dynamics(calculator: object, temperature: float, count: int, every: int, seed: int = 77) -> list[Atoms]:
    """Langevin MD, without its first 200 steps."""
    atoms, random, frames = build(), np.random.default_rng(seed), []
    atoms.calc = calculator
    thermalize_momenta(atoms, 2 * temperature, rng=random)
    run = Langevin(atoms, timestep * units.fs, temperature_K=temperature, friction=0.05, fixcm=False, rng=random)
    run.run(200)
    for _ in range(count // every):
        run.run(every)
        frames.append(labelled(atoms, calculator))
    return frames


def kept(kind: str, make: object) -> list[Atoms]:
    path = folder / f"{name}-{kind}.traj"
    if not path.exists():
        ase.io.write(path, make())
    return ase.io.read(path, ":")


def reference() -> list[Atoms]:
    return kept("md", lambda: dynamics(teacher, T, steps, 10))


def errors(potential: Potential, frames: list[Atoms]) -> np.ndarray:
    return np.array([x.forces - atoms.get_forces() for x, atoms in zip(potential.predict(frames), frames)])


def rms(x: np.ndarray, axis: object = None) -> np.ndarray:
    return np.sqrt(np.square(x).mean(axis))


def student() -> None:
    began = time.perf_counter()
    distill(teacher, build(), T, minutes, record=folder / f"{name}.extxyz", force=True).save(saved, force=True)
    print(f"It took {(time.perf_counter() - began) / 60:.2f} minutes.")


def accuracy() -> None:
    potential, frames = Potential.load(saved), reference()
    found, typical = errors(potential, frames), rms(np.array([atoms.get_forces() for atoms in frames]))
    print(
        f"Force MAE {1e3 * abs(found).mean():.1f}, RMSE {1e3 * rms(found):.1f} meV/Å: {rms(found) / typical:.2%} of RMS"
    )
    costs = []
    for calculator in teacher, EGNNCalculator(potential):
        atoms, times = frames[0].copy(), []
        for step in range(20):
            atoms.rattle(0.01, seed=step)
            began = time.perf_counter()
            calculator.get_forces(atoms)
            times.append(time.perf_counter() - began)
        costs.append(np.median(times))
    print(f"Size {potential.provenance['recipe']['size']} is {costs[0] / costs[1]:.0f}× as fast as the teacher.")


def alarm() -> None:
    """On frames of the teacher's MD that were scaled and rattled, and labelled again."""

    def spoil() -> list[Atoms]:
        random, frames = np.random.default_rng(0), []
        for atoms in reference()[:120]:
            scale, atoms = random.uniform(0.8, 1.2), atoms.copy()
            atoms.cell, atoms.positions = atoms.cell * scale, atoms.positions * scale
            atoms.rattle(random.uniform(0, 0.2), rng=random)
            try:
                frames.append(labelled(atoms, teacher))
            except RuntimeError:  # xTB's SCF
                teacher.reset()
        return frames

    potential, spoilt, frames = Potential.load(saved), kept("spoilt", spoil), reference()
    squeezed = frames[0].copy()
    squeezed.cell, squeezed.positions = squeezed.cell * 0.8, squeezed.positions * 0.8
    bad = rms(errors(potential, spoilt), (1, 2)) > 10 * potential.errors["validation"]["forces"]["rmse"]
    expected = [[x.uncertainty for x in potential.predict(some)] for some in (spoilt, frames, [frames[0], squeezed])]
    fired, false = (np.max(x, axis=1) > potential.uncertainty.alarm for x in expected[:2])
    print(f"The alarm fires on {fired[bad].mean():.1%} of {bad.sum()} bad frames and {false.mean():.1%} of the MD's.")
    print(f"Scaling by 0.8 raises the uncertainty {expected[2][1].mean() / expected[2][0].mean():.0f}×.")


def distribution(frames: list[Atoms], pair: tuple[int, int]) -> np.ndarray:
    """The mean number of neighbours in each 0.1 Å up to 5 Å."""
    counts = np.zeros(50)
    for atoms in frames:
        i, j, d = neighbor_list("ijd", atoms, 5.0)
        counts += np.histogram(d[(atoms.numbers[i] == pair[0]) & (atoms.numbers[j] == pair[1])], 50, (0, 5))[0]
    return counts / len(frames) / (frames[0].numbers == pair[0]).sum()


def stability() -> None:
    potential, frames = Potential.load(saved), reference()
    path, options = folder / f"{name}-own.traj", {"ensemble": "nvt", "temperature": T, "timestep": timestep}
    md(potential, frames[0], path, steps=round(100_000 / timestep), interval=200, force=True, **options)  # or it stops
    own = ase.io.read(path, ":")
    alarms = np.mean([x.uncertainty.max() > potential.uncertainty.alarm for x in potential.predict(own)])
    late = [labelled(atoms, teacher) for atoms in own[-20:]]
    print(f"100 ps: {alarms:.1%} of frames alarm; late force RMSE {1e3 * rms(errors(potential, late)):.1f}")
    numbers = np.unique(frames[0].numbers)
    pairs, figure = [(a, b) for a in numbers for b in numbers if a <= b], Figure((9, 3.5), layout="constrained")
    axes, r, differences = figure.subplots(), np.arange(0.05, 5, 0.1), []
    for n, pair in enumerate(pairs):
        true, found = distribution(frames[:: len(frames) // 140], pair), distribution(own[::2], pair)
        differences.append([abs(true - found).sum(), (true + found).sum()])
        axes.plot(r, found / r**2 / 0.4 / np.pi, color=f"C{n}", label="–".join(Atoms(pair).symbols))
        axes.plot(r, true / r**2 / 0.4 / np.pi, ".", color=f"C{n}")
    print(f"The radial distributions overlap by {1 - np.divide(*np.sum(differences, axis=0)):.1%}.")
    axes.set(xlabel="distance (Å)", ylabel="neighbours per Å³", title="Student (lines) and teacher (dots)")
    axes.legend(ncols=2)
    figure.savefig(folder / f"{name}-rdf.png", dpi=100)


def picking() -> None:
    """With few labels, where the choice matters. The hotter frames show the worst case."""
    frames, hot = reference(), kept("hot", lambda: dynamics(teacher, 1.3 * T, steps // 2, 10))
    loop.JOLTED = 0.0
    for seed in range(3):
        for loop.PICKED in 0.0, 0.5:
            potential = distill(
                teacher, build(), T, 0.75, labels=150 if name == "xtb" else 40, seed=seed, progress=False
            )
            found, strained = errors(potential, frames), errors(potential, hot)
            worst = [1e3 * np.quantile(np.linalg.norm(x, axis=2).max(axis=1), 0.99) for x in (found, strained)]
            print(f"seed {seed}, {loop.PICKED:.0%} picked: RMSE {1e3 * rms(found):.1f}, worst atom {np.round(worst)}")


folder.mkdir(exist_ok=True)
for stage in sys.argv[3:] or ["student", "accuracy", "alarm", "stability"]:
    {f.__name__: f for f in (student, accuracy, alarm, stability, picking)}[stage]()
