"""What a model takes from its training data without learning it: scales, reference energies and limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from ase.data import atomic_numbers, chemical_symbols, covalent_radii
from ase.data.cohesive_energies import cohesive_energy
from ase.units import Bohr, Hartree

from ..errors import InputError, listing

ZBL_LENGTH = 0.46850  # Å
LONGEST_CUTOFF = 12.0  # Å
GUESSED = "cohesive energy"  # the anchor of a lone atom whose energy nobody gave


@dataclass(frozen=True)
class Calibration:
    """Lists have one entry per element. Units are eV and Å."""

    elements: list[str]
    cutoff: float
    neighbours: float  # the mean number within the cutoff
    scale: float  # the energy of one unit of the network's output
    bound: float  # no atom's learned energy goes beyond ± this
    crowded: float  # the crowding from which a wall holds the atoms apart
    lone: list[float]  # the energy of an atom without neighbours
    anchors: list[str]  # where each of those comes from: "data", "given" or "cohesive energy"
    binding: list[float]  # a typical atom's energy above a lone one's
    bonded: list[float]  # the crowding below which an atom's energy fades toward a lone one's
    shortest: list[list[float | None]]  # the shortest trained distance of each pair, if it met within the cutoff

    @staticmethod
    def untrained(elements: Sequence[str], cutoff: float) -> Calibration:
        Z = len(elements)
        return Calibration(
            elements=list(elements),
            cutoff=cutoff,
            neighbours=30.0,
            scale=0.2,
            bound=5.0,
            crowded=40.0,
            lone=[0.0] * Z,
            anchors=[GUESSED] * Z,
            binding=[-cohesion(element) for element in elements],
            bonded=[1.0] * Z,
            shortest=[[None] * Z for _ in elements],
        )

    def check(self) -> None:
        """Raises ValueError for values that no training gives, as a file may hold them."""
        Z = len(self.elements)
        if not Z or len(set(self.elements)) < Z or not all(atomic_numbers.get(e) for e in self.elements):
            raise ValueError(f"the elements are {self.elements}")
        for name in "cutoff", "neighbours", "scale", "bound", "crowded":
            if not 0 < getattr(self, name) < (LONGEST_CUTOFF if name == "cutoff" else 1e6) + 1e-9:
                raise ValueError(f"{name} is {getattr(self, name)}")
        for name in "lone", "binding", "bonded":
            values = np.array(getattr(self, name), float)
            if values.shape != (Z,) or not np.isfinite(values).all() or (name == "bonded" and values.min() <= 0):
                raise ValueError(f"{name} does not hold one valid number for each of {Z} elements")
        shortest = np.array(self.shortest, float)
        if shortest.shape != (Z, Z) or (shortest <= 0).any():
            raise ValueError(f"shortest is not a {Z} × {Z} table of distances")

    @cached_property
    def numbers(self) -> np.ndarray:
        return np.array([atomic_numbers[element] for element in self.elements])

    @cached_property
    def _lookup(self) -> np.ndarray:
        lookup = np.full(len(chemical_symbols) + 1, -1, np.int32)
        lookup[self.numbers] = np.arange(len(self.numbers))
        return lookup

    def species(self, numbers: np.ndarray) -> np.ndarray:
        """For each atomic number, its index among the elements."""
        species = self._lookup.take(numbers, mode="clip")
        if species.min(initial=0) < 0:
            unknown = [dict(enumerate(chemical_symbols)).get(z, z) for z in np.unique(numbers[species < 0])]
            raise InputError(
                f"This potential was not trained on {listing('element', unknown)}. It knows {', '.join(self.elements)}."
            )
        return species

    @property
    def _bonds(self) -> np.ndarray:
        return np.add.outer(*[covalent_radii[self.numbers]] * 2)

    def reach(self) -> np.ndarray:
        """(Z, Z): the distance inside which the repulsion replaces the network. It lies below all trained distances.

        A pair that training met only far apart, or never, gets the repulsion at a distance that suits its radii.
        """
        bond, shortest = self._bonds, np.array(self.shortest, float)
        reach = np.where(np.isnan(shortest), 0.9 * bond, np.minimum(0.95 * shortest, bond + 0.6))
        return np.minimum(reach, 0.9 * self.cutoff)

    def pairs(self) -> np.ndarray:
        """(Z, Z, 4): reach, Z_i Z_j e², inverse screening length and where the pinch begins. Lengths are in cutoffs."""
        Z = self.numbers
        charges, screening = np.outer(Z, Z) * Hartree * Bohr, np.add.outer(Z**0.23, Z**0.23) / ZBL_LENGTH
        tight = np.minimum(0.8 * self._bonds / self.cutoff, 0.9)
        return np.stack([self.reach() / self.cutoff, charges / self.cutoff, screening * self.cutoff, tight], axis=2)

    def limits(self) -> np.ndarray:
        """(Z, 4): each element's `binding` and `bonded`, then `bound` and `crowded`."""
        return np.array([[*own, self.bound, self.crowded] for own in zip(self.binding, self.bonded)])


def cohesion(element: str) -> float:
    """The measured cohesive energy per atom, or zero where none is tabulated. Hydrogen's is half of H₂'s bond."""
    return 2.24 if element == "H" else float(cohesive_energy[atomic_numbers[element]] or 0)
