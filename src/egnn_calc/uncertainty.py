"""How far each atom is from the training data, as an expected force error. `docs/uncertainty.md` gives the method."""

import math
from dataclasses import dataclass

import numpy as np
from ase.data import chemical_symbols
from torch import Tensor

from .errors import listing

MEMORY = 50.0  # fs, of the running mean that MD is judged by
FIRST = 1 / 3  # the share of the first frame's errors that this mean starts from


class ExtrapolationWarning(UserWarning):
    """Atoms have left what the potential was trained on."""


@dataclass(frozen=True, eq=False)
class Uncertainty:
    spreads: Tensor  # (Z, D + 1, D): each element's whitening matrix, scaled to eV/Å, and its mean features last
    alarm: float  # eV/Å; an atom with a larger expected error has left the training data

    def strays(self, errors: np.ndarray) -> np.ndarray:
        """The indices of the atoms beyond the alarm, the worst first."""
        found = np.flatnonzero(errors > self.alarm)
        return found[np.argsort(-errors[found])] if len(found) else found

    def complaint(self, errors: np.ndarray, numbers: np.ndarray, names: np.ndarray | None = None) -> str:
        """Words for the strays, which are called by their indices or by `names`."""
        strays = self.strays(errors)
        called = [f"{n if names is None else names[n]} ({chemical_symbols[numbers[n]]})" for n in strays.tolist()]
        return (
            f"{listing('atom', called)} left what the potential was trained on: the expected force error reaches "
            f"{errors[strays[0]]:.2g} eV/Å, and the alarm is at {self.alarm:.2g}"
        )


class Vigil:
    """The alarm for MD. In any warm run, an atom now and then passes the alarm for a few fs and does no harm.

    So it judges each atom's running mean, which a lasting excursion or a very far one takes past the alarm.
    """

    def __init__(self, uncertainty: Uncertainty, timestep: float) -> None:
        self._uncertainty, self._share = uncertainty, 1 - math.exp(-timestep / MEMORY)
        self._mean: np.ndarray | None = None

    def complaint(self, errors: np.ndarray, numbers: np.ndarray) -> str | None:
        """Call it at the start and after each step."""
        self._mean = errors * FIRST if self._mean is None else self._mean + self._share * (errors - self._mean)
        strays = self._mean > self._uncertainty.alarm
        return self._uncertainty.complaint(np.maximum(errors, self._mean) * strays, numbers) if strays.any() else None
