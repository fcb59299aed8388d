"""Labelled frames as the trainer keeps them, and batches of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from ase import Atoms

from ..evaluation import checked, volume
from ..graph import Placed
from ..nn.calibration import Calibration


@dataclass(frozen=True)
class Batch:
    """B frames with N atoms in all. A missing label is NaN. One frame is a batch of one."""

    placed: Placed
    sizes: np.ndarray  # (B,) atoms
    images: np.ndarray  # (B,) rows of the table of lattice translations
    weights: np.ndarray  # (B,)
    energy: np.ndarray  # (B,) eV
    forces: np.ndarray  # (N, 3) eV/Å
    virial: np.ndarray  # (B, 6) eV, stress × volume

    @staticmethod
    def of(atoms: Atoms, calibration: Calibration) -> Batch:
        labels, own = atoms.calc.results, checked(atoms, calibration)
        return Batch(
            own,
            np.array([len(atoms)]),
            np.array([len(own.shifts)]),
            np.array([atoms.info.get("weight", 1.0)], float),
            np.array([labels.get("energy", np.nan)]),
            labels["forces"] if "forces" in labels else np.full((len(atoms), 3), np.nan),
            labels.get("stress", np.full(6, np.nan))[None] * volume(atoms),
        )

    @staticmethod
    def join(parts: Sequence[Batch]) -> Batch:
        if len(parts) == 1:
            return parts[0]
        columns = zip(*((b.sizes, b.images, b.weights, b.energy, b.forces, b.virial) for b in parts))
        return Batch(Placed.join([b.placed for b in parts]), *map(np.concatenate, columns))

    def per_frame(self, values: np.ndarray) -> np.ndarray:
        """Sum per-atom values over each frame."""
        return np.add.reduceat(values, np.cumsum(self.sizes) - self.sizes)


def groups(examples: Sequence[Batch], atoms: int) -> Iterator[Batch]:
    """The frames in order, joined into batches of about this many atoms."""
    labels = np.cumsum([example.sizes[0] for example in examples]) // atoms
    for _, group in groupby(zip(labels, examples), lambda pair: pair[0]):
        yield Batch.join([example for _, example in group])


def sample(examples: Sequence[Batch], atoms: int) -> Sequence[Batch]:
    """Evenly spaced frames with about this many atoms."""
    return examples[:: int(sum(e.sizes[0] for e in examples) // atoms) + 1]
