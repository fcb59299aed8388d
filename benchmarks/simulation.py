"""What `md` adds to its force calls, and what `relax` gains by batching. Ratios of CPU time on one thread.

Usage: python benchmarks/simulation.py [--quick] [--molecules POTENTIAL]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from ase.build import bulk, molecule
from ase.optimize import LBFGS

from egnn_calc import EGNNCalculator
from egnn_calc.simulate import md, relax


class Timed(EGNNCalculator):
    seconds = 0.0

    def calculate(self, *arguments, **keywords):
        began = time.process_time()
        super().calculate(*arguments, **keywords)
        self.seconds += time.process_time() - began


def timed(function):
    began = time.process_time()
    result = function()
    return time.process_time() - began, result


def md_overhead(steps):
    atoms = bulk("Si", a=5.469, cubic=True).repeat(4)
    for ensemble in "nve", "nvt", "npt":
        calculator = Timed("silicon")
        calculator.get_stress(atoms) if ensemble == "npt" else calculator.get_forces(atoms)  # loads the kernels
        calculator.seconds = 0.0
        with tempfile.TemporaryDirectory() as folder:
            began = time.process_time()
            md(calculator, atoms, Path(folder, "run.traj"), ensemble=ensemble, temperature=600, steps=steps)
            ratio = (time.process_time() - began) / calculator.seconds
        print(f"md, {ensemble}, {len(atoms)} atoms: {ratio:.2f}× its force calls (target: at most 1.3)")


def relax_gain(potential, count):
    calculator, molecules = EGNNCalculator(potential), [molecule("CH3CH2OH") for _ in range(count)]
    for seed, atoms in enumerate(molecules):
        atoms.rattle(0.05, seed=seed)
    relax(calculator, molecules[:2], steps=1), relax(calculator, molecules[0], steps=1)  # loads the kernels

    def ase_loop():
        steps = []
        for atoms in [atoms.copy() for atoms in molecules]:
            atoms.calc = calculator
            optimiser = LBFGS(atoms, logfile=None)
            optimiser.run(fmax=0.01, steps=1000)
            steps.append(optimiser.nsteps)
        return steps

    batch, steps = timed(lambda: [result.steps for result in relax(calculator, molecules)])
    print(f"relax, {count} ethanol molecules in one batch: {batch:.2f} s, {np.mean(steps):.0f} steps each")
    loops = {"ASE's LBFGS": ase_loop, "relax": lambda: [relax(calculator, atoms)[0].steps for atoms in molecules]}
    for name, loop in loops.items():
        seconds, steps = timed(loop)
        print(f"  {seconds / batch:.2f}× as fast as a loop over {name}, {np.mean(steps):.0f} steps each (target: 3)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer steps and molecules")
    parser.add_argument("--molecules", default="ethanol", help="the potential to relax ethanol with")
    options = parser.parse_args()
    torch.set_num_threads(1)
    md_overhead(40 if options.quick else 1000)
    relax_gain(options.molecules, 30 if options.quick else 100)
