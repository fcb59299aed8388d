"""Silicon's phonons, from ASE's own `Phonons`: the calculator drops into any ASE workflow."""

import tempfile

from _options import parse
from ase import units
from ase.build import bulk
from ase.phonons import Phonons
from matplotlib.figure import Figure

from egnn_calc import EGNNCalculator
from egnn_calc.simulate import relax

options, picture = parse(__file__, __doc__)

calculator = EGNNCalculator("silicon")
atoms = relax(calculator, bulk("Si"), cell=True, fmax=1e-3, keep_symmetry=True)[0].atoms
with tempfile.TemporaryDirectory() as cache:
    supercell = (3 if options.quick else 7,) * 3
    phonons = Phonons(atoms, calculator, supercell=supercell, delta=0.02, name=cache, use_mean_minimum_images=True)
    phonons.run()
    phonons.read()
path = atoms.cell.bandpath("GXWKGL", npoints=40 if options.quick else 300)
terahertz = phonons.band_structure(path.kpts, verbose=False) * units._e / units._hplanck / 1e12
print(f"The optical mode at Γ is at {terahertz[0].max():.2f} THz.")

figure = Figure(figsize=(7, 4.5), layout="constrained")
axes, (x, corners, names) = figure.subplots(), path.get_linear_kpoint_axis()
axes.plot(x, terahertz, color="C0")
axes.set_xticks(corners, [name.replace("G", "Γ") for name in names])
axes.set(title="Silicon", ylabel="frequency (THz)", xlim=(0, x[-1]))
axes.grid(axis="x")
figure.savefig(picture, dpi=110)
print(f"Saved {picture}.")
