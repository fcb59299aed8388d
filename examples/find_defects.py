"""The potential's vectors vanish in the bulk, stand normal to a surface, and point at a vacancy."""

import numpy as np
from _options import parse
from ase.build import fcc100
from matplotlib.figure import Figure

from egnn_calc import EGNNCalculator

options, picture = parse(__file__, __doc__)
slab = fcc100("Cu", (6, 6, 17), a=3.616, vacuum=8, periodic=True)
slab.rattle(0.01, seed=0)
middle = np.linalg.norm(slab.positions - slab.cell.diagonal() / 2, axis=1).argmin()
vacancy = slab.pop(middle).position

# Each channel is one vector per atom. Their principal combination is the strongest; its sign is a convention.
vectors = EGNNCalculator("copper").get_descriptors(slab).vectors
arrows = np.einsum("ncx,c->nx", vectors, np.linalg.eigh(np.einsum("ncx,ndx->cd", vectors, vectors))[1][:, -1])
top = slab.get_tags() == 1
arrows *= np.sign(arrows[top, 2].mean())

to_vacancy = vacancy - slab.positions
around = np.linalg.norm(to_vacancy, axis=1) < 3
for name, atoms, expected in ("surface normal", top, np.array([[0, 0, 1]])), ("vacancy", around, to_vacancy[around]):
    cosines = (
        (arrows[atoms] * expected).sum(1) / np.linalg.norm(arrows[atoms], axis=1) / np.linalg.norm(expected, axis=1)
    )
    print(f"{atoms.sum()} vectors miss the {name} by {np.degrees(np.arccos(cosines)).mean():.1f}° on average.")

figure = Figure(figsize=(9, 4.8), layout="constrained")
axes, plane = figure.subplots(), abs(to_vacancy[:, 1]) < 1.4
axes.scatter(*slab.positions[plane][:, [2, 0]].T, s=60, color="peru")
axes.scatter(*vacancy[[2, 0]], s=60, facecolors="none", edgecolors="0.4")
scale = np.linalg.norm(arrows, axis=1).max() / 3
axes.quiver(
    *slab.positions[plane][:, [2, 0]].T, *arrows[plane][:, [2, 0]].T, scale=scale, scale_units="xy", width=0.004
)
axes.set(
    aspect="equal", xlabel="z (Å)", ylabel="x (Å)", xlim=(4, 41), title="A slice through a copper slab with a vacancy"
)
figure.savefig(picture, dpi=90)
print(f"Saved {picture}.")
