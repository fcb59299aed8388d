"""Starting from another potential's weights: for more data, new elements or another level of theory."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from ase.data import atomic_numbers, covalent_radii

from ..nn.calibration import GUESSED, Calibration
from ..nn.model import Model
from .calibrate import compositions
from .examples import Batch, sample
from .loss import errors_on

SAME_ZERO = 0.2  # eV/atom; a larger mean error means that the new frames count energy from another zero


def transferred(start: Model, fresh: Calibration, examples: Sequence[Batch], device: torch.device) -> Model:
    """`start` for the elements of the new frames, whose own calibration is `fresh`.

    Its other elements are dropped. Training would spoil them, and their energies may have another zero.
    """
    old, known = start.calibration, np.isin(fresh.elements, start.calibration.elements)
    rows = [_most_alike(element, old.elements) for element in fresh.elements]
    before = np.where(np.outer(known, known), np.array(old.shortest, float)[np.ix_(rows, rows)], np.nan)
    shortest = np.fmin(before, np.array(fresh.shortest, float))
    free = np.array(fresh.anchors) == GUESSED
    inherited = known & free
    calibration = replace(
        fresh,
        neighbours=old.neighbours,  # the weights were fitted to these two scales
        scale=old.scale,
        lone=np.where(inherited, np.array(old.lone)[rows], fresh.lone).tolist(),
        anchors=np.where(inherited, np.array(old.anchors)[rows], fresh.anchors).tolist(),
        bound=max(old.bound, fresh.bound),
        crowded=max(old.crowded, fresh.crowded),
        binding=np.where(known, np.array(old.binding)[rows], fresh.binding).tolist(),
        bonded=np.where(known, np.array(old.bonded)[rows], fresh.bonded).tolist(),
        shortest=[[None if np.isnan(d) else d for d in row] for row in shortest.tolist()],
    )
    parameters = start.frozen().parameters
    parameters["embedding"] = parameters["embedding"][rows]
    return _levelled(replace(start, calibration=calibration, parameters=parameters), examples, free, known, device)


def _most_alike(element: str, known: Sequence[str]) -> int:
    """A new element starts as the known one that is nearest in size."""
    radii = covalent_radii[[atomic_numbers[other] for other in known]]
    return (
        known.index(element) if element in known else int(abs(radii - covalent_radii[atomic_numbers[element]]).argmin())
    )


def _levelled(
    model: Model, examples: Sequence[Batch], free: np.ndarray, old: np.ndarray, device: torch.device
) -> Model:
    """Make the frames' energies right on average.

    Of the lone energies that are `free`, the new elements' move first. The `old` ones move only if that is not enough.
    """
    known = sample([e for e in examples if np.isfinite(e.energy[0])], 20_000)
    if not known:
        return model
    calibration, errors = model.calibration, errors_on(model, known, device).energy[:, 0]
    shares = compositions(known, len(calibration.elements))
    for moving in free & ~old, free:
        if np.median(abs(errors)) > SAME_ZERO:
            shift = np.linalg.lstsq(shares * moving, errors, rcond=1e-6)[0] * moving
            anchors = np.where(moving, GUESSED, calibration.anchors).tolist()
            calibration = replace(calibration, lone=(calibration.lone - shift).tolist(), anchors=anchors)
            errors = errors - shares @ shift
    binding = calibration.binding - np.linalg.lstsq(shares, errors, rcond=1e-6)[0]
    return replace(model, calibration=replace(calibration, binding=binding.tolist()))
