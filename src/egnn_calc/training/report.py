"""A potential's errors on labelled frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from ..data import place
from ..errors import InputError, located
from ..evaluation import Prediction
from ..potential import Potential

WORST = 5


@dataclass(frozen=True)
class Report:
    """Pairs of arrays, the labels first and then the predictions, in eV and Å. A missing label is NaN."""

    frames: Sequence[Atoms]
    energy: np.ndarray  # (2, B)
    forces: np.ndarray  # (2, N, 3)
    stress: np.ndarray  # (2, B, 6)

    @property
    def sizes(self) -> np.ndarray:
        return np.array([len(atoms) for atoms in self.frames])

    def errors(self, chosen: np.ndarray | None = None) -> dict[str, Any]:
        """MAE and RMSE over all frames or the chosen ones. Forces and stresses count each component."""
        sizes = self.sizes
        chosen = np.ones(len(sizes), bool) if chosen is None else chosen
        energy = _difference(self.energy)[chosen]
        return {
            "frames": int(chosen.sum()),
            "energy_per_atom": _statistics(energy / sizes[chosen]),
            "energy": _statistics(energy),
            "forces": _statistics(_difference(self.forces[:, np.repeat(chosen, sizes)])),
            "stress": _statistics(_difference(self.stress)[chosen]),
        }

    def summary(self) -> dict[str, Any]:
        """The errors overall, by `config_type` and by element, and the worst frames."""
        kinds = np.array([str(atoms.info.get("config_type", "")) for atoms in self.frames])
        numbers, forces = np.concatenate([atoms.numbers for atoms in self.frames]), _difference(self.forces)
        return {
            "overall": self.errors(),
            "by_config_type": {
                kind or "(none)": self.errors(kinds == kind) for kind in sorted(set(kinds.tolist())) if any(kinds)
            },
            "by_element": {
                chemical_symbols[z]: {"atoms": int((numbers == z).sum()), "forces": _statistics(forces[numbers == z])}
                for z in np.unique(numbers)
            },
            "worst": self._worst(),
        }

    def _worst(self) -> list[dict[str, Any]]:
        """By force RMSE, or by energy where no frame has forces."""
        sizes = self.sizes
        squares = np.add.reduceat(np.square(_difference(self.forces)).mean(axis=1), np.cumsum(sizes) - sizes)
        forces, energy = np.sqrt(squares / sizes), _difference(self.energy) / sizes
        order = np.argsort(-(forces if np.isfinite(forces).any() else abs(energy)), kind="stable")[:WORST]
        return [
            {"frame": place(self.frames[n]), "force_rmse": _number(forces[n]), "energy_per_atom": _number(energy[n])}
            for n in order
        ]


def assess(potential: Potential, frames: Sequence[Atoms]) -> Report:
    """`frames` are as `read_frames` or `data.labelled` returns them."""
    predictions = _predictions(potential, frames)
    labels, missing = [atoms.calc.results for atoms in frames], np.full(6, np.nan)
    forces = [own.get("forces", np.full((len(atoms), 3), np.nan)) for own, atoms in zip(labels, frames)]
    return Report(
        frames,
        np.array([[own.get("energy", np.nan) for own in labels], [p.energy for p in predictions]]),
        np.array([np.concatenate(forces), np.concatenate([p.forces for p in predictions])]),
        np.array(
            [
                [own.get("stress", missing) for own in labels],
                [missing if p.stresses is None else p.stress for p in predictions],
            ]
        ),
    )


def _predictions(potential: Potential, frames: Sequence[Atoms]) -> list[Prediction]:
    try:
        return potential.predict(frames)
    except InputError:
        for atoms in frames:  # find it again, to name its file
            with located(place(atoms)):
                potential.evaluator()(atoms)
        raise


def _difference(pair: np.ndarray) -> np.ndarray:
    return pair[1] - pair[0]


def _statistics(errors: np.ndarray) -> dict[str, float] | None:
    known = errors[np.isfinite(errors)]
    return {"mae": float(abs(known).mean()), "rmse": float(np.sqrt(np.square(known).mean()))} if known.size else None


def _number(x: float) -> float | None:
    return float(x) if np.isfinite(x) else None
