"""Structures from files or from memory, one at a time, and back into files."""

import os
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ase import Atoms
from ase.calculators.calculator import all_properties
from ase.io import iread, write
from ase.io.formats import UnknownFileTypeError, filetype, ioformats

from ..data.datasets import read_extxyz
from ..data.files import find_sources
from ..data.labels import PREDICTED, drop_labels
from ..errors import InputError
from ..files import PathLike, replacing

WITH_RESULTS = "extxyz", "traj", "db", "json"  # the formats that hold energies and forces
type Structure = Atoms | PathLike
type Structures = Structure | Iterable[Structure]


def named_frames(structures: Structures) -> Iterator[tuple[str, Atoms]]:
    """Every frame, with words that say which it is."""
    items = [structures] if isinstance(structures, Atoms | str | os.PathLike) else structures
    for n, item in enumerate(items):
        for name, atoms in [(f"structure {n}", item)] if isinstance(item, Atoms) else _read(item):
            if not len(atoms):
                raise InputError(f"There are no atoms in {name}.")
            yield name, atoms


def last_frame(structure: Structure) -> Atoms:
    """A copy, without its calculator."""
    return deque(named_frames(structure), maxlen=1)[0][1].copy()


def unlabelled(atoms: Atoms) -> Atoms:
    """A copy without results, momenta or the notes of an MD run, none of which hold once the atoms are moved."""
    atoms = atoms.copy()
    for stale in "momenta", "step", "time_fs", "ensemble", "md", PREDICTED, *all_properties:
        atoms.arrays.pop(stale, None)
        atoms.info.pop(stale, None)
    drop_labels(atoms)
    return atoms


def check_format(path: Path, frames: Sequence[Atoms]) -> str:
    """The format that the name gives, if it can hold these frames."""
    try:
        kind = filetype(str(path.absolute()), read=False)
    except UnknownFileTypeError:
        kind = ""
    if kind not in ioformats or not ioformats[kind].can_write:
        raise InputError(f"The name {path} gives no format that ASE writes. End it in .xyz or .traj.")
    if (count := len(frames)) > 1 and ioformats[kind].single:
        raise InputError(f"The format of {path} holds one structure, and there are {count}. End it in .xyz or .traj.")
    if kind not in WITH_RESULTS:
        try:  # a trial, before the time is spent: writers refuse in many ways what their format cannot hold
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder, path.name), [atoms.copy() for atoms in frames], kind, parallel=False)
        except Exception as error:
            raise InputError(f"ASE cannot write these atoms as {kind} ({error!r}). End {path} in .xyz.") from error
    return kind


def write_frames(path: Path, frames: Sequence[Atoms], kind: str) -> None:
    with replacing(path) as temporary:
        write(temporary.absolute(), frames, kind, parallel=False)


def _read(path: PathLike) -> Iterator[tuple[str, Atoms]]:
    if isinstance(path, str | os.PathLike) and Path(path).is_dir() and not Path(path, "F0").is_dir():
        raise InputError(f"{path} is a folder. Name the files in it.")  # ASE's bundle trajectories are folders too
    for source in find_sources([path]):
        file, count = source.path.absolute(), 0
        others = iread(file, ":", source.format, parallel=False, do_not_split_by_at_sign=True)
        try:
            for atoms in read_extxyz(file) if source.format == "extxyz" else others:
                yield f"{source.path}, frame {count}", atoms
                count += 1
        except Exception as error:  # ASE's parsers fail on damaged files with every kind of exception
            cause = f"{type(error).__name__}: {error}".removeprefix("ValueError: ").rstrip(".: ")
            raise InputError(f"{source.path}, frame {count} cannot be read as {source.format}: {cause}.") from error
        if not count:
            raise InputError(f"{source.path}, read as {source.format}, holds no structure.")
