"""Which frames train, and which validate."""

import itertools
import os
from collections.abc import Iterable, Sequence

import numpy as np
from ase import Atoms

from ..data import labelled, read_groups
from ..errors import InputError
from ..files import PathLike

type Frames = PathLike | Iterable[PathLike | Atoms]
SHARE, MOST = 0.05, 500
BLOCKS = 5, 20  # the fewest and the most


def gather(
    training: Frames, valid: Frames | None, prefix: str | None, units: str | None, elements: Sequence[str] | None
) -> tuple[list[Atoms], list[Atoms]]:
    """The training frames and the validation frames. Those with nothing to fit are left out."""
    given = [[x] if isinstance(x, str | os.PathLike | Atoms) else list(x) for x in (training, valid) if x is not None]
    paths = [[x for x in items if not isinstance(x, Atoms)] for items in given]
    groups = read_groups(paths, prefix, units, elements) if any(paths) else [[] for _ in given]
    for items, frames in zip(given, groups):
        if in_memory := [x for x in items if isinstance(x, Atoms)]:
            frames += labelled(in_memory)
        frames[:] = [atoms for atoms in frames if atoms.calc.results and atoms.info.get("weight", 1) > 0]
    # A lone atom does not teach its element, so a table of them may hold elements that the potential must refuse.
    bonded = {z for atoms in groups[0] if not _looks_lone(atoms) for z in atoms.numbers.tolist()}
    frames = [atoms for atoms in groups[0] if int(atoms.numbers[0]) in bonded]
    if not frames or not groups[-1]:
        raise InputError("There are no frames with labels, a weight above zero and more than a lone atom.")
    if valid is not None:
        return frames, groups[1]
    held = held_out(frames)
    return [a for a, out in zip(frames, held) if not out], [a for a, out in zip(frames, held) if out]


def _looks_lone(atoms: Atoms) -> bool:
    return len(atoms) == 1 and bool((atoms.cell.lengths()[atoms.pbc] > 7).all())


def held_out(frames: Sequence[Atoms]) -> np.ndarray:
    """A mask of about 5% of the frames, in blocks spread evenly over the data.

    Neighbouring frames of an MD run are nearly equal, so a random choice would validate on what was trained. A block
    never spans two files, and a file shorter than a block is held out whole. Data of many kinds gets more blocks, since
    a few long ones would miss most kinds and take much of the others.
    """
    wanted = min(round(SHARE * len(frames)), MOST)
    held = np.zeros(len(frames), bool)
    if not wanted:
        return held
    kinds = len({atoms.info.get("config_type") for atoms in frames})
    length = -(-wanted // int(np.clip(kinds, *BLOCKS)))
    blocks = []
    for _, group in itertools.groupby(range(len(frames)), lambda n: frames[n].info.get("source")):
        indices = list(group)
        blocks += [indices[first : first + length] for first in range(0, len(indices), length)]
    count = max(1, round(wanted * len(blocks) / len(frames)))
    for n in range(count):
        held[blocks[(2 * n + 1) * len(blocks) // (2 * count)]] = True
    return sparing_elements(frames, held)


def sparing_elements(frames: Sequence[Atoms], held: np.ndarray) -> np.ndarray:
    """The mask `held`, less single atoms and the frames without which an element would not be trained."""
    held = held.copy()
    trained = {z for atoms, out in zip(frames, held) if not out and len(atoms) > 1 for z in atoms.numbers.tolist()}
    for n in np.flatnonzero(held).tolist():
        own = set(frames[n].numbers.tolist())
        if len(frames[n]) == 1 or not own <= trained:
            held[n] = False
            trained |= own if len(frames[n]) > 1 else set()
    return held
