"""The barrier for a vacancy's hop in copper, from ASE's nudged elastic band. All images share one calculator."""

from _options import parse
from ase.build import bulk
from ase.mep import NEB
from ase.optimize import FIRE
from ase.utils.forcecurve import fit_images
from matplotlib.figure import Figure

from egnn_calc import EGNNCalculator
from egnn_calc.simulate import relax

options, picture = parse(__file__, __doc__)

calculator = EGNNCalculator("copper")
crystal = relax(calculator, bulk("Cu", cubic=True), cell=True)[0].atoms.repeat(2 if options.quick else 3)
before, after = crystal[1:], crystal[1:]
after.positions[0] = crystal.positions[0]  # a neighbour of the missing atom takes its place
before, after = (result.atoms for result in relax(calculator, [before, after]))

images = [before.copy() for _ in range(4 if options.quick else 6)] + [after]
for image in images:
    image.calc = calculator
band = NEB(images, climb=True, allow_shared_calculator=True, method="improvedtangent")
band.interpolate()
converged = FIRE(band, logfile=None).run(fmax=0.05 if options.quick else 0.01, steps=300)
fit = fit_images(images)
print(f"The barrier is {max(fit.energies):.3f} eV{'' if converged else ', and the band did not converge'}.")

figure = Figure(figsize=(7, 4.5), layout="constrained")
axes = figure.subplots()
axes.plot(fit.fit_path, fit.fit_energies, fit.path, fit.energies, "o", color="C0")
axes.set(title="A vacancy hop in copper", xlabel="distance along the path (Å)", ylabel="energy (eV)")
figure.savefig(picture, dpi=110)
print(f"Saved {picture}.")
