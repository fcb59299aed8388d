"""LAMMPS beside the ASE calculator, and on two ranks: the figures of docs/lammps.md. Run it on a quiet machine.

    python benchmarks/ranks.py [speed] [conservation]

It needs an environment with LAMMPS, such as the one that `make test-lammps` makes, and starts mpirun itself.
"""

import json
import subprocess
import sys
import time

import numpy as np
from ase import units
from ase.build import bulk
from ase.md.velocitydistribution import Stationary, thermalize_momenta
from ase.md.verlet import VelocityVerlet

from egnn_calc import EGNNCalculator
from egnn_calc.lammps import attach


def in_lammps(x: int, y: int, z: int, temperature: int, steps: int, samples: int) -> None:
    """One rank's part. The first prints the results."""
    from mpi4py import MPI  # isort: skip
    from lammps import lammps

    lmp, world = lammps(cmdargs=["-log", "none", "-screen", "none"]), MPI.COMM_WORLD
    lmp.commands_list(["units metal", "lattice diamond 5.469", f"region box block 0 {x} 0 {y} 0 {z}"])
    lmp.commands_list(["create_box 1 box", "create_atoms 1 box", "mass 1 28.085", "neighbor 1.0 bin"])
    coupling = attach(lmp, "silicon", ["Si"], threads=1)
    lmp.commands_list([f"velocity all create {temperature} 1", "fix 1 all nve", "timestep 0.002", "run 10"])
    lmp.commands_list([f"variable p{axis} equal mass(all)*vcm(all,{axis})" for axis in "xyz"])
    first, rows, began = set(coupling.halo.tags[: coupling.halo.owned]), [], time.perf_counter()
    for _ in range(samples):
        lmp.command(f"run {steps // samples} pre no post no")
        momentum = np.linalg.norm([lmp.extract_variable(f"p{axis}") for axis in "xyz"]) / (1000 * units.fs)
        rows.append([lmp.get_thermo("etotal") / lmp.get_natoms(), momentum])
    seconds, crossed = (time.perf_counter() - began) / steps, first - set(coupling.halo.tags[: coupling.halo.owned])
    halo, before = coupling.halo, coupling.halo.sent
    coupling._evaluate(halo.owned)
    sent, foreign = world.allreduce(halo.sent - before), world.allreduce(halo.foreign)
    if world.rank == 0:
        print(json.dumps({"seconds": seconds, "rows": rows, "crossed": len(crossed), "bytes": sent / max(foreign, 1)}))


def launched(ranks: int, *numbers: int) -> dict:
    command = ["mpirun", "-n", str(ranks), sys.executable, __file__, "rank", *map(str, numbers)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def in_ase(x: int, y: int, z: int, temperature: int, steps: int, samples: int) -> dict:
    atoms = bulk("Si", a=5.469, cubic=True).repeat((x, y, z))
    atoms.calc = EGNNCalculator("silicon", threads=1)
    thermalize_momenta(atoms, temperature, exact_temperature=True, rng=np.random.default_rng(0))
    Stationary(atoms)
    dynamics, rows = VelocityVerlet(atoms, 2 * units.fs), []
    dynamics.run(10)
    began = time.perf_counter()
    for _ in range(samples):
        dynamics.run(steps // samples)
        rows.append([atoms.get_total_energy() / len(atoms), np.linalg.norm(atoms.get_momenta().sum(axis=0))])
    return {"seconds": (time.perf_counter() - began) / steps, "rows": rows}


def speed() -> None:
    case = 10, 10, 10, 1200, 80, 1
    ours, ase = launched(1, *case)["seconds"], in_ase(*case)["seconds"]
    print(f"8000 atoms on one rank: {1e3 * ours:.1f} ms a step, {ours / ase:.2f}× ASE's {1e3 * ase:.1f}")
    one, two = (launched(ranks, 20, 20, 10, 1200, 40, 1) for ranks in (1, 2))
    print(f"32,000 atoms: {1e3 * two['seconds']:.0f} ms on two ranks, {one['seconds'] / two['seconds']:.2f}× one rank")
    print(f"A step moves {two['bytes']:.0f} bytes for each halo atom.")


def conservation() -> None:
    """10 ps of a crystal that melts."""
    case = 4, 3, 3, 7000, 5000, 100
    for name, found in ("LAMMPS on two ranks", launched(2, *case)), ("ASE", in_ase(*case)):
        energy, momentum = np.array(found["rows"])[10:].T
        drift = 1e3 * np.polyfit(0.1 * np.arange(len(energy)), energy, 1)[0]
        crossed = f", {found['crossed']} atoms left the first rank" if "crossed" in found else ""
        print(f"{name}: drift {drift:.1e} meV/atom/ps, momentum at most {momentum.max():.1e}{crossed}")


if sys.argv[1:2] == ["rank"]:
    in_lammps(*map(int, sys.argv[2:]))
else:
    for section in sys.argv[1:] or ["speed", "conservation"]:
        {"speed": speed, "conservation": conservation}[section]()
