"""Train on your own data. ASE's EMT stands in for DFT, and labels rattled cells of a gold–copper alloy."""

import numpy as np
from _options import parse
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.io import write
from matplotlib.figure import Figure

from egnn_calc import read_frames, train

options, picture = parse(__file__, __doc__)

random, frames = np.random.default_rng(0), []
for _ in range(16 if options.quick else 150):
    atoms = bulk("Cu", a=random.uniform(3.75, 3.95), cubic=True).repeat((2, 1, 1) if options.quick else 2)
    atoms.symbols = random.choice(["Cu", "Au"], len(atoms))
    atoms.set_cell(atoms.cell @ (np.eye(3) + random.normal(0, 0.015, (3, 3))), scale_atoms=True)
    atoms.rattle(random.uniform(0.02, 0.15), rng=random)
    atoms.calc = EMT()
    atoms.get_stress()  # and with it the energy and forces, which `write` saves
    frames.append(atoms)
write(options.output / "train.xyz", frames[: -len(frames) // 5])
write(options.output / "test.xyz", frames[-len(frames) // 5 :])

potential = train(options.output / "train.xyz", steps=30 if options.quick else 2000, size="small")
potential.save(options.output / "gold-copper.safetensors", force=options.force)

test = read_frames(options.output / "test.xyz")
true = np.concatenate([atoms.get_forces() for atoms in test]).ravel()
predicted = np.concatenate([prediction.forces for prediction in potential.predict(test)]).ravel()
title = f"Frames it never saw: force MAE {1e3 * abs(predicted - true).mean():.1f} meV/Å"
print(title)

figure = Figure(figsize=(5.5, 5), layout="constrained")
axes = figure.subplots()
axes.axline((0, 0), slope=1, color="grey", linewidth=0.5)
axes.plot(true, predicted, ".", markersize=3)
axes.set(title=title, xlabel="EMT (eV/Å)", ylabel="the new potential (eV/Å)")
figure.savefig(picture, dpi=110)
print(f"Saved {picture}.")
