"""Water molecules set out on a grid find the liquid's structure: hydrogen bonds, and a first shell at 2.8 Å."""

import numpy as np
from _options import parse
from ase import Atoms
from ase.build import molecule
from ase.io import read
from matplotlib.figure import Figure
from scipy.spatial.transform import Rotation

from egnn_calc.simulate import md, relax

options, picture = parse(__file__, __doc__)

side, steps = (3, 40) if options.quick else (4, 20_000)
spacing = 3.104  # Å, for 1 g/cm³
water = Atoms(cell=[side * spacing] * 3, pbc=True)
for site, turn in zip(np.ndindex(side, side, side), Rotation.random(side**3, 0)):
    one = molecule("H2O")
    one.positions = turn.apply(one.positions) + spacing * np.array(site)
    water += one
water = relax("water", water, steps=20)[0].atoms  # enough to part the hydrogens that touch

path = options.output / "water.traj"
md("water", water, path, ensemble="nvt", temperature=330, steps=steps, interval=20, force=options.force)
frames = read(path, ":")
frames = frames[len(frames) // 3 :]

figure = Figure(figsize=(7, 4.5), layout="constrained")
axes, edges = figure.subplots(), np.linspace(1.2, side * spacing / 2, 80)
for a, b in "OO", "OH":
    counts = np.zeros(len(edges) - 1)
    for frame in frames:
        r = frame.positions[frame.symbols == a, None] - frame.positions[frame.symbols == b]
        r -= side * spacing * np.round(r / (side * spacing))
        counts += np.histogram(np.linalg.norm(r, axis=2), edges)[0]
    ideal = r[..., 0].size / water.get_volume() * 4 / 3 * np.pi * np.diff(edges**3)
    axes.plot((edges[1:] + edges[:-1]) / 2, counts / len(frames) / ideal, label=f"{a}–{b}")
axes.axhline(1, color="grey", linewidth=0.5)
axes.set(title="Water at 330 K", xlabel="r (Å)", ylabel="g(r)")
axes.legend()
figure.savefig(picture, dpi=110)
print(f"Saved {picture}.")
