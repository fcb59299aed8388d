"""Energies that cannot belong with the rest. The loss would shrug them off, but the reference energies would not."""

from collections.abc import Sequence

import numpy as np
from ase import Atoms

from ..data import place
from ..errors import InputError, listing

# eV/atom. No cohesive energy reaches 9, and only a frame with large forces can lie further above the rest.
BELOW, ABOVE = 8.0, 12.0


def check_energies(frames: Sequence[Atoms]) -> None:
    """Compare each energy per atom with a fit to the compositions that outliers cannot move."""
    known = [atoms for atoms in frames if "energy" in atoms.calc.results]
    if len(known) < 3:
        return
    shares = np.array([np.bincount(atoms.numbers, minlength=119) / len(atoms) for atoms in known])
    shares = shares[:, shares.any(axis=0)]
    energies, weights = np.array([a.calc.results["energy"] / len(a) for a in known]), np.ones(len(known))
    for _ in range(20):  # least absolute deviations, by reweighting
        weighted = shares.T * weights
        deviations = energies - shares @ np.linalg.lstsq(weighted @ shares, weighted @ energies, rcond=1e-12)[0]
        weights = 1 / np.maximum(abs(deviations), 0.1)
    spread = 10 * np.median(abs(deviations))
    work = np.array([abs(atoms.calc.results.get("forces", np.zeros(1))).max() for atoms in known])  # over 1 Å
    odd = np.flatnonzero((deviations < -BELOW - spread) | (deviations > ABOVE + spread + work))
    if len(odd):
        raise InputError(
            f"Some energies are far from those of the other frames, the first by {deviations[odd[0]]:+.3g} eV/atom: "
            f"{listing('item', [f'({place(known[n])})' for n in odd], most=4)}. They may come from a failed run or "
            "another level of theory. Remove them."
        )
