"""The GPU tests, and then the figures that docs/gpu.md lists. It is meant to take under eight minutes.

    pip install -e '.[dev,cuda]'
    python benchmarks/gpu.py [TRAINING_FILE]

TRAINING_FILE holds labelled frames of many elements. Without it, the training figure uses random alloys.
`--device cpu --shrink 100` checks the script itself where there is no GPU.
"""

import argparse
import itertools
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator

from egnn_calc import EGNNCalculator, read_frames, train
from egnn_calc.devices import usable

REBUILD = 50  # steps between two neighbour lists, as in a hot solid


def silicon(count: float) -> Atoms:
    side = max(2, int(np.ceil((count / options.shrink / 8) ** (1 / 3) - 1e-9)))
    atoms = bulk("Si", a=5.469, cubic=True).repeat(side)
    atoms.rattle(0.05, seed=0)
    return atoms


def seconds_per_step(step: Callable[[float], object], steps: int) -> float:
    """`step` moves all atoms along x by the given length, which uses up the list's skin every REBUILD steps."""
    for _ in range(6):
        step(1e-6)
    wait, began = torch.cuda.synchronize if device.type == "cuda" else lambda: None, time.perf_counter()
    for _ in range(steps):
        step(0.5 / (REBUILD - 0.5))
    wait()
    return (time.perf_counter() - began) / steps


def on_device(atoms: Atoms, steps: int) -> float:
    calc, positions = EGNNCalculator("silicon", options.device), torch.from_numpy(atoms.positions).to(device)
    return seconds_per_step(lambda move: (positions[:, 0].add_(move), calc.get_tensors(atoms, positions)), steps)


def through_ase(atoms: Atoms, steps: int) -> float:
    atoms.calc = EGNNCalculator("silicon", options.device)

    def step(move: float) -> None:
        atoms.positions[:, 0] += move
        atoms.get_forces()

    return seconds_per_step(step, steps)


def agreement() -> None:
    atoms = silicon(32_768)
    found, expected = (EGNNCalculator("silicon", name) for name in (options.device, "cpu"))
    for name in "stress", "forces":
        difference = abs(found.get_property(name, atoms) - expected.get_property(name, atoms)).max()
        print(f"{name} of {len(atoms)} atoms differ from the CPU's by at most {difference:.1e}")


def throughput() -> None:
    for count, (name, way) in itertools.product([2.5e5, 1e6], [("on the device", on_device), ("in ASE", through_ase)]):
        atoms = silicon(count)
        print(f"{len(atoms)} atoms {name}: {len(atoms) / way(atoms, 2 * REBUILD):.2e} atom-steps/s")


def latency() -> None:
    atoms = silicon(512)
    print(f"{len(atoms)} atoms in ASE: {1e3 * through_ase(atoms, 10 * REBUILD):.2f} ms")


def training() -> None:
    frames = read_frames(options.file) if options.file else alloys()
    size, rates = np.mean([len(atoms) for atoms in frames]), []
    for name in options.device, "cpu":
        done = train(frames, 0.2, size="medium", device=name, threads=2, check=False, progress=False).provenance
        rates.append(done["steps"] * done["recipe"]["batch"] * size / 12)
    print(f"Training: {rates[0]:.3g} atoms/s against {rates[1]:.3g} on two cores, {rates[0] / rates[1]:.1f}×")


def alloys() -> list[Atoms]:
    """Their labels mean nothing, and cost the same."""
    random, frames = np.random.default_rng(0), []
    for _ in range(5000 // options.shrink):
        atoms = bulk("Cu", a=4.2, cubic=True).repeat((2, 2, 1))
        atoms.numbers = random.integers(1, 84, 16)
        atoms.rattle(0.1, rng=random)
        atoms.calc = SinglePointCalculator(atoms, energy=random.normal(), forces=random.normal(0, 0.5, (16, 3)))
        frames.append(atoms)
    return frames


def capacity() -> None:
    atoms = silicon(1e7)
    seconds = on_device(atoms, 3)
    peak = torch.cuda.max_memory_reserved() if device.type == "cuda" else 0
    print(f"{len(atoms)} atoms: {seconds:.2f} s a step, and torch held at most {peak / 1e9:.1f} GB")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?")
parser.add_argument("--device", default="cuda")
parser.add_argument("--shrink", type=int, default=1, help="divide the numbers of atoms and frames by this")
options = parser.parse_args()
device, failed = usable(options.device), False
if device.type == "cuda":
    print(torch.cuda.get_device_name(), flush=True)
    tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/test_gpu.py", "-k", "cuda"]
    failed = bool(subprocess.run(tests, cwd=Path(__file__).parents[1]).returncode)
for section in agreement, latency, throughput, training, capacity:
    try:
        section()
    except Exception:  # time on a GPU is scarce, so the other sections still run
        traceback.print_exc()
        failed = True
    sys.stdout.flush()
sys.exit(failed)
