"""The cost of `atoms.get_forces()` beside NEP's and MACE's, and the other speed figures of docs/performance.md.

    pip install -e '.[benchmarks]'
    python benchmarks/speed.py PEERS [SECTION ...]

PEERS is a folder with the NEP files `Si.nep.txt` and `Cu.nep.txt` of GPUMD, and a `peers.py` that offers
`nep(element)`, `mace(atoms, shape)`, `crystal(element, repeat)` and `microseconds_per_atom(atoms, calculator,
seconds)`. The last moves the atoms as in a hot solid, so neighbour lists count. Run it on a quiet machine.
"""

import importlib
import resource
import subprocess
import sys
import time
from statistics import median

import numpy as np
import torch
from ase import Atoms, units
from ase.build import molecule
from ase.md.velocitydistribution import thermalize_momenta
from ase.md.verlet import VelocityVerlet

from egnn_calc import EGNNCalculator, Potential, train
from egnn_calc.nn.model import SIZES

sys.path.insert(0, sys.argv[1])
peers = importlib.import_module("peers")


def acetylacetone() -> Atoms:
    """The enol's geometry, roughly."""
    heavy = [
        [0, 0.7, 0],
        [1.2, 0, 0],
        [-1.24, 0, 0],
        [2.54, 0.67, 0],
        [-2.54, 0.78, 0],
        [1.22, -1.33, 0],
        [-1.28, -1.26, 0],
    ]
    methyl = np.array([[2.45, 1.77, 0], [3.12, 0.35, 0.89], [3.12, 0.35, -0.89]])
    return Atoms("C5O2H8", [*heavy, [0, 1.79, 0], [0.2, -1.6, 0], *methyl, *(methyl * [-1, 1, 1] + [0, 0.1, 0])])


def cost(atoms: Atoms, potential: str | Potential, threads: int = 1, seconds: float = 1.0) -> float:
    return peers.microseconds_per_atom(atoms, EGNNCalculator(potential, threads=threads), seconds)


def versus(name: str, atoms: Atoms, potential: str | Potential, peer: object) -> None:
    """Three turns each, so that a slow spell of the machine hits both."""
    turns = [(cost(atoms, potential), peers.microseconds_per_atom(atoms, peer, 1.0)) for _ in range(3)]
    ours, theirs = np.median(turns, axis=0)
    print(f"{name}, {len(atoms)} atoms: {ours:.1f} against {theirs:.0f} µs/atom, {theirs / ours:.1f}× faster")


def nep() -> None:
    for name, element, repeat in ("silicon", "Si", 2), ("silicon", "Si", 4), ("silicon", "Si", 8), ("copper", "Cu", 5):
        versus(f"{name} against NEP", peers.crystal(element, repeat), name, peers.nep(element))


def mace() -> None:
    atoms = peers.crystal("Si", 4)
    versus("size medium against mace-mp-medium", atoms, Potential.untrained(["Si"], "medium"), peers.mace(atoms))
    atoms = acetylacetone()
    versus("acetylacetone against mace-paper", atoms, "acetylacetone", peers.mace(atoms, "mace-paper"))


def sizes() -> None:
    atoms = peers.crystal("Si", 4)
    for size in SIZES:
        versus(f"size {size} against NEP", atoms, Potential.untrained(["Si"], size), peers.nep("Si"))


def melt() -> None:
    """Real MD in a liquid, where the neighbour list is rebuilt every few steps."""
    atoms = peers.crystal("Si", 5)
    atoms.calc = EGNNCalculator("silicon")
    thermalize_momenta(atoms, 7000, rng=np.random.default_rng(0))
    VelocityVerlet(atoms, 2 * units.fs).run(500)
    costs = []
    for calculator, steps in (atoms.calc, 400), (peers.nep("Si"), 15):
        atoms.calc, began = calculator, time.perf_counter()
        VelocityVerlet(atoms, 2 * units.fs).run(steps)
        costs.append(1e6 * (time.perf_counter() - began) / steps / len(atoms))
    print(f"liquid MD against NEP: {costs[0]:.1f} against {costs[1]:.0f} µs/atom, {costs[1] / costs[0]:.1f}× faster")


def threads() -> None:
    for repeat in 2, 4, 8, 16:
        atoms = peers.crystal("Si", repeat)
        one, two = np.median([[cost(atoms, "silicon", n) for n in (1, 2)] for _ in range(3)], axis=0)
        print(
            f"two threads against one, {len(atoms)} atoms: {two:.1f} against {one:.1f} µs/atom, {one / two:.2f}× faster"
        )


def million() -> None:
    small, large = (cost(peers.crystal("Si", repeat), "silicon") for repeat in (8, 50))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"10⁶ atoms: {large:.1f} µs/atom, {large / small:.2f}× that of 4096 atoms; peak memory {peak:.1f} GB")


def batch() -> None:
    for name, template in ("ethanol", molecule("CH3CH2OH")), ("acetylacetone", acetylacetone()):
        potential, molecules = Potential.load(name), [template.copy() for _ in range(1000)]
        for n, atoms in enumerate(molecules):
            atoms.rattle(0.03, seed=n)
            atoms.translate(12 * np.array(np.unravel_index(n, (10, 10, 10))))
        many = median(seconds(potential.predict, molecules) for _ in range(5)) * 1e6 / (1000 * len(template))
        one = cost(sum(molecules[1:300], molecules[0]), potential)
        print(f"predict on 1000 × {name}: {many:.1f} µs/atom, {many / one:.2f}× that of 300 in one structure")


def training() -> None:
    frames = [peers.crystal("Si", 2) for _ in range(100)]
    for n, atoms in enumerate(frames):
        atoms.rattle(0.1, seed=n)
        atoms.calc = EGNNCalculator("silicon")
        atoms.get_stress()
    _, few, more = (seconds(train, frames, steps=n, size="small", threads=1, progress=False) for n in (10, 200, 1400))
    step = 1e6 * (more - few) / 1200 / 64
    for atoms in frames[0], peers.crystal("Si", 4):
        print(f"training: {step:.0f} µs/atom, {step / cost(atoms, 'silicon'):.1f}× a force call on {len(atoms)}")


def start() -> None:
    imports = "import torch, ase; from ase.build import bulk"
    first = f"{imports}; import egnn_calc; egnn_calc.EGNNCalculator('silicon').get_forces(bulk('Si'))"
    turns = [
        [seconds(subprocess.run, [sys.executable, "-c", code]) for code in (first, imports, "import torch, ase")]
        for _ in range(5)
    ]
    ours, base, bare = np.median(turns, axis=0)
    print(f"first forces: {ours:.2f} s, {ours / base:.2f}× torch and ase.build, {ours / bare:.2f}× torch and ase")


def seconds(function, *arguments, **options) -> float:
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began


if __name__ == "__main__":
    torch.set_num_threads(1)
    sections = {f.__name__: f for f in (million, nep, sizes, melt, threads, batch, training, start, mace)}
    for section in sys.argv[2:] or sections:
        sections[section]()
