"""Descriptors of every frame of a file, written for OVITO or for numpy."""

from pathlib import Path

import ase.io
import numpy as np

from ..calculator import EGNNCalculator
from ..errors import located
from ..files import PathLike, replacing
from .structures import named_frames


def write_descriptors(potential: PathLike, structures: PathLike, output: Path) -> int:
    """Returns the number of frames.

    Extended XYZ gets the columns `scalar_0`, ... and, three wide, `vector_0`, .... An npz file gets `scalars`,
    `vectors`, `numbers` and `frame`, with one row for each atom of each frame.
    """
    calculator, rows, count = EGNNCalculator(potential), [], 0
    with replacing(output) as temporary:
        for count, (name, frame) in enumerate(named_frames(structures), 1):
            with located(name):
                found = calculator.get_descriptors(frame)
            if output.suffix == ".npz":
                rows.append((found.scalars, found.vectors, frame.numbers, np.full(len(frame), count - 1)))
                continue
            atoms = frame.copy()
            atoms.arrays |= {f"scalar_{n}": column for n, column in enumerate(found.scalars.T)}
            atoms.arrays |= {f"vector_{n}": column for n, column in enumerate(found.vectors.swapaxes(0, 1))}
            with temporary.open("a", encoding="utf-8") as file:
                ase.io.write(file, atoms, format="extxyz")
        if rows:
            scalars, vectors, numbers, frames = map(np.concatenate, zip(*rows))
            np.savez(temporary, scalars=scalars, vectors=vectors, numbers=numbers, frame=frames)
    return count
