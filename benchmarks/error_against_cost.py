"""Draw force error on the silicon test set against the cost of a force call on 512 atoms.

    python benchmarks/error_against_cost.py PEERS TEST MACE_MAE PICTURE [POTENTIAL ...]

PEERS is as for speed.py, and MACE_MAE is the test error in meV/Å that mace_training.py printed.
"""

import importlib
import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from egnn_calc import EGNNCalculator, read_frames

folder, test, mace_error, picture, *potentials = sys.argv[1:]
sys.path.insert(0, folder)
peers = importlib.import_module("peers")
torch.set_num_threads(1)
atoms, frames = peers.crystal("Si", 4), read_frames(test)


def cost(calculator) -> float:
    """The better of two turns."""
    return min(peers.microseconds_per_atom(atoms, calculator, 1.0) for _ in range(2))


def error(make) -> float:
    return 1e3 * abs(np.concatenate([make().get_forces(frame.copy()) - frame.get_forces() for frame in frames])).mean()


makers = {f"egnn-calc, {Path(name).stem}": lambda name=name: EGNNCalculator(name) for name in ["silicon", *potentials]}
makers["NEP, fitted to other data"] = lambda: peers.nep("Si")
points = {name: (cost(make()), error(make)) for name, make in makers.items()}
points["MACE, trained for 11 minutes"] = cost(peers.mace(atoms)), float(mace_error)

figure = Figure(figsize=(7, 4.2), layout="constrained")
axes = figure.subplots()
for name, (time, mae) in points.items():
    print(f"{name}: {time:.1f} µs/atom, {mae:.1f} meV/Å")
    axes.scatter(time, mae, color="C0" if name.startswith("egnn-calc") else "C1", zorder=2)
    axes.annotate(name, (time, mae), (0, 7), textcoords="offset points", ha="center")
axes.axhline(60, color="0.6", linestyle=":", label="best published on this set (MTP)")
axes.set(xscale="log", xlim=(2, 5e4), ylim=(0, 1.2 * max(mae for _, mae in points.values())))
axes.set(xlabel="cost of a force call (µs/atom, one core)", ylabel="force MAE on the test set (meV/Å)")
axes.legend(loc="lower right")
figure.savefig(picture, dpi=100)
