"""Everything that is read off the training frames before any weight is fitted."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from ..kernels.formulas import nearness
from ..nn.calibration import GUESSED, Calibration, cohesion
from .examples import Batch

SHORT_BOND = 1.65  # Å
ROOM = 1.15  # the wall begins this far beyond the most crowded atom of the data


def calibrated(blank: Calibration, examples: Sequence[Batch], force: float, given: Mapping[str, float]) -> Calibration:
    """`force` is the typical force component, and `given` holds the lone-atom energies that the user knows."""
    Z = len(blank.elements)
    shortest, neighbours, atoms = np.full((Z, Z), np.inf), 0, []
    for example in examples:
        own = example.placed
        receivers, squared = own.pairs.receivers, np.square(own.pairs.vectors(own.points, own.shifts)).sum(axis=1)
        np.minimum.at(shortest.reshape(-1), own.species[receivers] * Z + own.species[own.pairs.others], squared)
        neighbours += int((squared < 1).sum())
        nearest = np.ones(len(own.species))
        np.minimum.at(nearest, receivers, squared)
        crowding = np.bincount(receivers, nearness(torch.from_numpy(squared)).numpy(), len(own.species))
        atoms.append(np.array([own.species, crowding, np.sqrt(nearest) * blank.cutoff]))
    species, crowding, nearest = np.concatenate(atoms, axis=1)
    lone, anchors, binding, spread = _reference_energies(blank.elements, examples, given)
    return replace(
        blank,
        neighbours=max(neighbours / sum(e.sizes[0] for e in examples), 1.0),
        scale=0.6 * min(force, 2.0),
        bound=max(5.0, 3 * spread),
        crowded=ROOM * max(float(crowding.max()), 3.0),
        lone=lone.tolist(),
        anchors=anchors,
        binding=binding.tolist(),
        bonded=[_bonded(crowding[species == n], nearest[species == n]) for n in range(Z)],
        shortest=[[float(np.sqrt(x) * blank.cutoff) if x < 1 else None for x in row] for row in shortest],
    )


def _bonded(crowding: np.ndarray, nearest: np.ndarray) -> float:
    """The crowding at which an element has all of its binding energy, from its atoms in the data.

    An atom with short bonds, as in a molecule, owes that energy to one or a few neighbours. In a metal or a network it
    builds up with all of them. Left to itself, a network fitted to the bulk binds a dimer as strongly, and so it boils.
    """
    return 1.0 if np.median(nearest) < SHORT_BOND else max(1.0, 1.2 * float(np.median(crowding)))


def compositions(examples: Sequence[Batch], elements: int) -> np.ndarray:
    """(frames, Z): the share of each element in each frame."""
    return np.array([np.bincount(e.placed.species, minlength=elements) / e.sizes[0] for e in examples])


def _reference_energies(
    elements: Sequence[str], examples: Sequence[Batch], given: Mapping[str, float]
) -> tuple[np.ndarray, list[str], np.ndarray, float]:
    """Each element's lone energy, its origin and its typical binding energy; and the largest deviation per atom.

    Where a lone energy is unknown, the most stable frame is taken to be bound by the elements' cohesive energies.
    The least-squares solutions are the smallest ones, so data with one composition is no trouble.
    """
    lone, anchors = np.zeros(len(elements)), [GUESSED] * len(elements)
    cohesive = np.array([cohesion(element) for element in elements])
    known = [example for example in examples if np.isfinite(example.energy[0])]
    for example in sorted(known, key=lambda e: -e.energy[0]):  # of several spin states, the lowest comes last
        if is_lone(example):
            lone[example.placed.species[0]], anchors[example.placed.species[0]] = example.energy[0], "data"
    for element, energy in given.items():
        lone[elements.index(element)], anchors[elements.index(element)] = energy, "given"
    bonded = [example for example in known if not is_lone(example)]
    if not bonded:
        return lone, anchors, -cohesive, 0.0

    shares, energies = compositions(bonded, len(elements)), np.array([e.energy[0] / e.sizes[0] for e in bonded])
    free = np.array(anchors) == GUESSED
    lone[free] = np.linalg.lstsq(shares[:, free], energies - shares @ (lone - cohesive), rcond=1e-6)[0]
    binding = np.linalg.lstsq(shares, energies - shares @ (lone - cohesive), rcond=1e-6)[0] - cohesive
    deviations = energies - shares @ (lone + binding)
    if free.all():
        lowest = deviations.min() if len(elements) == 1 else np.quantile(deviations, 0.05)
        lone, binding = lone + lowest, binding - lowest
    return lone, anchors, binding, float(abs(deviations).max())


def is_lone(example: Batch) -> bool:
    return example.sizes[0] == 1 and not len(example.placed.pairs.others)
