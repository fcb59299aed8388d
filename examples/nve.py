"""NVE of a molecule and of a crystal: single atoms swing to and fro, and their total momentum stays zero."""

import numpy as np
from _options import parse
from ase.build import bulk, molecule
from ase.io import read
from matplotlib.figure import Figure

from egnn_calc.simulate import check, md

options, picture = parse(__file__, __doc__)

systems = {"ethanol": molecule("CH3CH2OH"), "silicon": bulk("Si", a=5.469, cubic=True).repeat(2)}
steps = 60 if options.quick else 2000
figure = Figure(figsize=(10, 6), layout="constrained")
for (name, atoms), (above, below) in zip(systems.items(), figure.subplots(2, 2).T):
    path = options.output / f"{name}.traj"
    md(name, atoms, path, temperature=500, steps=steps, interval=5, force=options.force)
    report, momenta = check(path), np.array([frame.get_momenta() for frame in read(path, ":")])
    print(f"{name}: conserved {report.conserved}, largest total momentum {report.findings['momentum'].value:.1e}")

    above.semilogy(report.time, np.linalg.norm(momenta[:, 0], axis=1), label="one atom")
    above.semilogy(report.time, np.linalg.norm(momenta.sum(axis=1), axis=1), label="all together")
    above.set(title=name, ylabel="momentum (√(amu·eV))")
    above.legend(loc="center right")
    below.plot(report.time, 1e3 * report.series["energy_drift"], color="C2", linewidth=1)
    below.set(xlabel="time (ps)", ylabel="change in total energy (meV/atom)")
figure.savefig(picture, dpi=110)
print(f"Saved {picture}.")
