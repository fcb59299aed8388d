"""Two silicon clusters collide off centre and stick: each loses its momentum, and the total does not change."""

import numpy as np
from _options import parse
from ase import units
from ase.build import bulk
from ase.io import read
from matplotlib.figure import Figure

from egnn_calc.simulate import check, md, relax

options, picture = parse(__file__, __doc__)

crystal = bulk("Si", a=5.469, cubic=True).repeat(4)
ball = crystal[np.linalg.norm(crystal.positions - 2 * 5.469, axis=1) < (5 if options.quick else 8.8)]
ball.pbc = False
target = relax("silicon", ball, fmax=0.05)[0].atoms
projectile, N = target.copy(), len(target)
width = np.ptp(target.positions[:, 0])
projectile.translate([-width - (2 if options.quick else 6), 0.4 * width, 0])
projectile.set_velocities(np.tile([0.015 / units.fs, 0, 0], (N, 1)))  # 1500 m/s

path = options.output / "collision.traj"
# The potential never saw a cluster, and says so. Momentum is conserved however wrong the forces are.
steps = 100 if options.quick else 2000
md("silicon", target + projectile, path, steps=steps, extrapolate=True, force=options.force)
report, frames = check(path), read(path, ":")
for name, finding in report.findings.items():
    print(f"{name}: {finding.status}, {finding.value:.1e} {finding.unit}")

figure = Figure(figsize=(11, 3.5), layout="constrained")
scene, curves = figure.subplots(1, 2)
for frame, alpha in (frames[0], 0.15), (frames[-1], 0.9):
    scene.scatter(*frame.positions[:, :2].T, c=["C0"] * N + ["C1"] * N, alpha=alpha, linewidths=0)
scene.set(title="First frame (pale) and last", xlabel="x (Å)", ylabel="y (Å)", aspect="equal")
along = np.array([frame.get_momenta()[:, 0] for frame in frames])
for name, part in ("target", along[:, :N]), ("projectile", along[:, N:]), ("total", along):
    curves.plot(report.time, part.sum(axis=1), label=name)
curves.set(xlabel="time (ps)", ylabel="momentum along x (√(amu·eV))")
curves.legend()
figure.savefig(picture, dpi=110)
print(f"Saved {picture}.")
