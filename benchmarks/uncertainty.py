"""The shipped potentials' uncertainty on test sets, the cost of the watch, and fine-tuning beside a fresh start.

    python benchmarks/uncertainty.py DATA [SECTION ...]

DATA is a folder with the files that the cards in `potentials` name.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.build import bulk
from scipy.stats import spearmanr

from egnn_calc import EGNNCalculator, Potential, read_frames, train
from egnn_calc.training import assess

TESTS = {
    "silicon": "mlearn/Si-test",
    "copper": "mlearn/Cu-test",
    "nickel": "mlearn/Ni-test",
    "molybdenum": "mlearn/Mo-test",
    "nbmotaw": "nbmotaw/test",
    "titania": "tio2/test",
    "water": "water/test",
    "aspirin": "rmd17/aspirin-test",
    "ethanol": "rmd17/ethanol-test",
    "acetylacetone": "acac/test-300K",
}


def frames_of(name: str) -> list[Atoms]:
    return read_frames(Path(sys.argv[1], f"{name}.extxyz.gz"))


def tests() -> None:
    for name, test in [*TESTS.items(), ("acetylacetone", "acac/test-600K")]:
        potential, frames = Potential.load(name), frames_of(test)
        found = potential.predict(frames)
        true = np.array([np.square(x.forces - atoms.get_forces()).mean() for x, atoms in zip(found, frames)])
        expected = np.array([np.square(x.uncertainty).mean() for x in found])
        alarms = np.array([x.uncertainty.max() > potential.uncertainty.alarm for x in found])
        print(
            f"{test}: rank correlation {spearmanr(true, expected)[0]:.2f}, expected over true "
            f"{np.sqrt(expected.mean() / true.mean()):.2f}, alarms on {alarms.sum()} of {len(alarms)} frames"
        )


def watch() -> None:
    """Calls with and without it take turns."""
    silicon = bulk("Si", a=5.469, cubic=True)
    cases = [("silicon", silicon * 2), ("silicon", silicon * 4), ("molybdenum", bulk("Mo", cubic=True) * 6)]
    for name, atoms in [*cases, ("acetylacetone", frames_of(TESTS["acetylacetone"])[0].copy())]:
        potential = Potential.load(name)
        both, times = [EGNNCalculator(p, threads=1) for p in (potential, replace(potential, uncertainty=None))], []
        for _ in range(300):
            atoms.positions[0, 0] += 1e-6
            for calculator in both:
                began = time.perf_counter()
                calculator.get_forces(atoms)
                times.append(time.perf_counter() - began)
        watched, plain = np.median(np.reshape(times, (-1, 2)), axis=0)
        print(f"{name}, {len(atoms)} atoms: the watch costs {watched / plain - 1:.1%}")


def tuning() -> None:
    few, test = frames_of("mlearn/Mo-train")[::9][:20], frames_of("mlearn/Mo-test")
    options = {"steps": 3000, "threads": 1, "progress": False}
    for name, potential in {
        "nbmotaw as it is": Potential.load("nbmotaw"),
        "fine-tuned": train(few, start="nbmotaw", **options),
        "from scratch": train(few, size="large", **options),
    }.items():
        errors = assess(potential, test).errors()
        print(
            f"{name}: {1e3 * errors['energy_per_atom']['mae']:.1f} meV/atom, {1e3 * errors['forces']['mae']:.1f} meV/Å"
        )


for section in sys.argv[2:] or ["tests", "watch", "tuning"]:
    {"tests": tests, "watch": watch, "tuning": tuning}[section]()
