"""Choosing frames that are uncertain, and unlike each other."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from ase import Atoms

from ..devices import usable
from ..errors import InputError, located, require_whole
from ..evaluation import batches, checked
from ..files import PathLike, check_output
from ..graph import Placed
from ..kernels import cpu
from ..nn import plain
from ..potential import Potential
from ..simulate.structures import Structures, check_format, named_frames, unlabelled, write_frames
from ..training.confidence import last_layer


def select(
    potential: Potential | PathLike,
    trajectory: Structures,
    count: int = 50,
    output: PathLike | None = None,
    *,
    device: str = "cpu",
    force: bool = False,
) -> list[Atoms]:
    """The `count` frames that would teach the potential most, the best first and without any results.

    Each one's info has `origin`, its place among the given frames, and `uncertainty`, its worst atom's in eV/Å.
    """
    require_whole("count", count, 1)
    path = None if output is None else check_output(output, force)
    potential = potential if isinstance(potential, Potential) else Potential.load(potential)
    # The frames are read twice, so that a long trajectory is never in memory.
    source = trajectory if isinstance(trajectory, Atoms | str | Path) else list(trajectory)  # type: ignore[arg-type]
    first = [atoms for _, atoms in itertools.islice(named_frames(source), min(count, 2))]
    if not first:
        raise InputError("There are no frames to choose from.")
    kind = path and check_format(path, first)
    order, errors = picked(potential, named_frames(source), count, usable(device))
    rank, chosen = {n: k for k, n in enumerate(order)}, {}
    for n, (_, atoms) in zip(range(max(order) + 1), named_frames(source)):
        if n in rank:
            chosen[n] = unlabelled(atoms)
            chosen[n].info |= {"origin": n, "uncertainty": float(errors[n])}
    frames = [chosen[n] for n in order]
    if path and kind:
        write_frames(path, frames, kind)
    return frames


def picked(
    potential: Potential, frames: Iterable[tuple[str, Atoms]], count: int, device: torch.device
) -> tuple[list[int], np.ndarray]:
    """The chosen frames' numbers in the order of choice, and every frame's largest uncertainty.

    A frame stands for its most uncertain atom. That atom's whitened features point the way in which it is new, and a
    chosen frame discounts those that point its way, by the squared sine of the angle between them.
    """
    deviations, species = _worst_atoms(potential, frames, device)
    errors = np.linalg.norm(deviations, axis=1)
    worth = np.log1p(errors / potential.require_uncertainty().alarm)  # or one wild event would take all the places
    directions, scores, order = deviations / np.maximum(errors, 1e-20)[:, None], worth.copy(), []
    for _ in range(min(count, len(errors))):
        order.append(best := int(scores.argmax()))
        cosines = (np.einsum("nd,d->n", directions, directions[best]) * (species == species[best])).clip(0, 1)
        scores = np.minimum(scores, worth * (1 - cosines**2))
        scores[best] = -1
    return order, errors


def _worst_atoms(
    potential: Potential, frames: Iterable[tuple[str, Atoms]], device: torch.device
) -> tuple[np.ndarray, np.ndarray]:
    spreads, model = potential.require_uncertainty().spreads, potential.model
    weights, deviations, species = model.frozen().prepare(device=device), [], []

    def listed(name: str, atoms: Atoms) -> Placed:
        with located(name):
            return checked(atoms, model.calibration)

    with cpu.torch_on_one_thread():
        for batch in batches((listed(*frame) for frame in frames), 500):
            x, own = last_layer(weights, Placed.join(batch))
            y, starts = plain.whitened(x, own, spreads).nan_to_num(), np.cumsum([0, *map(len, batch)])
            lengths = y.norm(dim=1).numpy()
            worst = [start + lengths[start:stop].argmax() for start, stop in itertools.pairwise(starts)]
            deviations.append(y.numpy()[worst])
            species.append(own.numpy()[worst])
    return np.concatenate(deviations), np.concatenate(species)
