"""A linear classifier on the potential's scalars tells fcc, hcp, bcc and liquid copper atoms apart."""

import numpy as np
from _options import parse
from ase import units
from ase.build import bulk
from ase.md.velocitydistribution import thermalize_momenta
from ase.md.verlet import VelocityVerlet
from matplotlib.figure import Figure
from scipy.linalg import eigh
from scipy.special import softmax

from egnn_calc import EGNNCalculator

options, picture = parse(__file__, __doc__)
calculator = EGNNCalculator("copper")
# All four have the same density, so that it gives nothing away. About half of the starting temperature remains.
PHASES = {
    "fcc": (bulk("Cu", "fcc", a=3.66, cubic=True).repeat(3), 1200),
    "hcp": (bulk("Cu", "hcp", a=2.588, c=4.226, orthorhombic=True).repeat((5, 3, 3)), 1200),
    "bcc": (bulk("Cu", "bcc", a=2.905, cubic=True).repeat(3), 1200),  # it holds only in a cell this small
    "liquid": (bulk("Cu", "fcc", a=3.66, cubic=True).repeat(3), 7000),
}


def snapshots(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Every atom's scalars and phase, from one MD run of each phase."""
    scalars, phases = [], []
    for phase, (start, temperature) in enumerate(PHASES.values()):
        atoms = start.copy()
        atoms.calc = calculator
        thermalize_momenta(atoms, temperature, rng=np.random.default_rng(seed))
        dynamics = VelocityVerlet(atoms, 4 * units.fs)
        dynamics.run(20 if options.quick else 400)
        for _ in range(2 if options.quick else 15):
            dynamics.run(20)
            scalars.append(calculator.get_descriptors(atoms).scalars)
            phases += [phase] * len(atoms)
    return np.concatenate(scalars).astype(float), np.array(phases)


# Fisher's discriminants whiten the scalars, and the first three draw the picture. Logistic regression classifies.
(x, phase), (unseen, truth) = snapshots(seed=0), snapshots(seed=2)
means = np.array([x[phase == n].mean(axis=0) for n in range(4)])
directions = eigh(np.cov(means.T), np.cov((x - means[phase]).T) + 1e-10 * np.eye(x.shape[1]))[1][:, ::-1]
known, points = (np.c_[(scalars - x.mean(axis=0)) @ directions, np.ones(len(scalars))] for scalars in (x, unseen))
weights = np.zeros((known.shape[1], 4))
for _ in range(2000):
    weights -= 0.5 * known.T @ (softmax(known @ weights, axis=1) - np.eye(4)[phase]) / len(known)
guess = (points @ weights).argmax(axis=1)
print(f"{np.mean(guess == truth):.1%} of {len(truth)} atoms of other runs are classified correctly.")

figure = Figure(figsize=(9, 4), layout="constrained")
for other, axes in enumerate(figure.subplots(1, 2), 1):
    for n, name in enumerate(PHASES):
        label = f"{name}: {np.mean(guess[truth == n] == n):.1%}"
        axes.scatter(*points[truth == n][:, [0, other]].T, s=4, alpha=0.5, linewidths=0, label=label)
    axes.set(xlabel="discriminant 1", ylabel=f"discriminant {other + 1}")
axes.legend(markerscale=4)
figure.savefig(picture, dpi=90)
print(f"Saved {picture}.")
