"""Why forces must come from an energy.

EGNN's coordinate update, Σ_j c_ij (x_i − x_j), turns with the atoms, so it is tempting to use it as a force. But with
c_ij ≠ c_ji, two atoms do not push each other equally, and a cluster in empty space sets itself in motion. The gradient
of an energy that depends only on relative positions cannot do that.
"""

import numpy as np
from _options import parse
from ase.build import bulk
from ase.calculators.calculator import Calculator
from matplotlib.figure import Figure
from scipy.spatial.transform import Rotation

from egnn_calc import EGNNCalculator
from egnn_calc.simulate import check, md, relax

options, picture = parse(__file__, __doc__)


class Displacement(Calculator):
    """Springs between neighbours, each atom's divided by its number of neighbours, as EGNN's update is."""

    implemented_properties = ("energy", "forces")

    def __init__(self, at_rest):
        super().__init__()
        self.lengths = at_rest.get_all_distances()
        near = (self.lengths > 0) & (self.lengths < 4)
        self.stiffness = 20 * near / near.sum(axis=1, keepdims=True)  # eV/Å², and not symmetric

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms, properties, system_changes)
        r = atoms.positions[:, None] - atoms.positions
        d = np.linalg.norm(r, axis=2)
        c = self.stiffness * (self.lengths - d) / (d + np.eye(len(d)))
        energy = np.sum(self.stiffness * (self.lengths - d) ** 2) / 4  # of the symmetric part
        self.results = {"energy": energy, "forces": np.einsum("ij,ijk->ik", c, r)}


crystal = bulk("Si", a=5.469, cubic=True).repeat(3)
cluster = crystal[crystal.get_distances(104, range(len(crystal))) < 5]
cluster.pbc = False
cluster = relax("silicon", cluster, fmax=0.1)[0].atoms
shaken, turn = cluster.copy(), Rotation.random(None, 0)
shaken.rattle(0.05)
turned = shaken.copy()
turned.positions = turn.apply(shaken.positions)

figure = Figure(figsize=(7, 4.5), layout="constrained")
axes, steps = figure.subplots(), 100 if options.quick else 2000
for name, calculator in ("displacement", Displacement(cluster)), ("gradient", EGNNCalculator("silicon")):
    error = abs(turn.apply(calculator.get_forces(shaken)) - calculator.get_forces(turned)).max()
    path = options.output / f"{name}.traj"
    md(calculator, cluster, path, temperature=300, steps=steps, timestep=1, extrapolate=True, force=options.force)
    report = check(path)
    verdict = f"{name}: check {'passes' if report.conserved else 'fails'}"
    print(f"{verdict}; its forces turn with the atoms to within {error:.0e} eV/Å")
    axes.semilogy(report.time[1:], report.series["momentum"][1:], label=verdict)
axes.axhline(report.findings["momentum"].tolerance, color="grey", linestyle="--", label="tolerance")
axes.set(title="Both forces are equivariant", xlabel="time (ps)", ylabel="total momentum (√(amu·eV))")
axes.legend(loc="center right")
figure.savefig(picture, dpi=110)
print(f"Saved {picture}.")
