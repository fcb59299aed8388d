"""Silicon melts, and its atoms leave their sites. A small perfect crystal superheats, so it is taken to 2600 K."""

import numpy as np
from _options import parse
from ase.build import bulk
from ase.io import read
from matplotlib.figure import Figure

from egnn_calc.simulate import md

options, picture = parse(__file__, __doc__)

crystal = bulk("Si", a=5.469, cubic=True).repeat(2)
steps = 40 if options.quick else 3000
figure = Figure(figsize=(10, 4), layout="constrained")
energy, wandering = figure.subplots(1, 2)
for temperature in 1200, 2600:
    path = options.output / f"{temperature}K.traj"
    md("silicon", crystal, path, ensemble="nvt", temperature=temperature, steps=steps, force=options.force)
    frames = read(path, ":")
    time = [frame.info["time_fs"] / 1e3 for frame in frames]
    moves = np.array([frame.positions for frame in frames]) - crystal.positions
    energy.plot(
        time, [frame.get_potential_energy() / len(frame) for frame in frames], label=f"{temperature} K", linewidth=1
    )
    wandering.plot(time, np.square(moves).sum(axis=2).mean(axis=1))
energy.set(xlabel="time (ps)", ylabel="potential energy (eV/atom)")
energy.legend()
wandering.set(xlabel="time (ps)", ylabel="mean squared displacement (Å²)")
figure.savefig(picture, dpi=110)
print(f"Saved {picture}.")
