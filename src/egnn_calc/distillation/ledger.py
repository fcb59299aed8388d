"""The teacher's calls, and the file that keeps every label from the moment it arrives."""

import io
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress, islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.singlepoint import SinglePointCalculator
from ase.io import write

from ..data import read_frames
from ..data.datasets import read_extxyz
from ..errors import InputError
from ..training.recipe import typical_force
from ..training.split import sparing_elements

GIVE_UP = 5  # failures before the first label, or four times as many in a row later
ELECTRONS = "initial_charges", "initial_magmoms", "charge", "spin", "multiplicity"
VALIDATES = 16  # one label in so many


class Ledger:
    """A frame's `config_type` is its stage. Those of the stage "fresh" are never trained or validated on."""

    def __init__(
        self, teacher: Any, path: Path, structures: Sequence[Atoms], resume: bool, say: Callable[[str], None]
    ) -> None:
        self.teacher, self.path, self.name = teacher, path, type(teacher).__name__
        self.frames: list[Atoms] = []
        self.fresh: list[Atoms] = []  # some of those
        self.seconds: list[float] = []  # that each label took
        self.calls = self._failing = 0
        self.error, self._say = "", say  # the teacher's last error
        if resume:
            self._read(structures)
        self._started = resume  # an old file is replaced only once there is a label to put in its place

    @property
    def failures(self) -> int:
        return self.calls - len(self.frames)

    @property
    def cost(self) -> float:
        """Seconds for a label. The first calls of a teacher often compile or load, so they count least."""
        return float(np.mean(self.seconds[2:]) if len(self.seconds) > 4 else min(self.seconds))

    @property
    def typical_force(self) -> float:
        """In the rattled copies, which no student had a hand in."""
        return typical_force([atoms for atoms in self.frames if atoms.info["config_type"] == "rattled"])

    @property
    def used(self) -> int:
        """The number of labels that train or validate."""
        return len(self.frames) - len(self.fresh)

    def split(self) -> tuple[list[Atoms], list[Atoms]]:
        """The training and the validation frames. A frame stays on its side as more arrive.

        Jolted frames only train, since their errors would set the alarm higher than MD needs it.
        """
        usual = [atoms for atoms in self.frames if atoms.info["config_type"] not in ("fresh", "jolted")]
        held = sparing_elements(usual, np.arange(len(usual)) % VALIDATES == VALIDATES // 4)
        jolted = [atoms for atoms in self.frames if atoms.info["config_type"] == "jolted"]
        return [*compress(usual, ~held), *jolted], list(compress(usual, held))

    def label(self, atoms: Atoms, stage: str) -> None:
        """Ask the teacher. A failure is counted and skipped, unless nothing else comes."""
        self.calls, began = self.calls + 1, time.perf_counter()
        try:
            results = _results(self.teacher, atoms)
        except Exception as error:  # a teacher is any program, and fails in any way
            self._fail(error)
            return
        self._failing, seconds = 0, time.perf_counter() - began
        frame = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)  # other notes may not read back
        frame.arrays |= {name: atoms.arrays[name] for name in ELECTRONS if name in atoms.arrays}
        frame.info = {name: atoms.info[name] for name in ELECTRONS if isinstance(atoms.info.get(name), Real)}
        frame.info |= {"config_type": stage, "teacher": self.name, "calls": self.calls, "seconds": round(seconds, 6)}
        frame.calc, text = SinglePointCalculator(frame, **results), io.StringIO()
        write(text, frame, "extxyz", parallel=False)
        with self.path.open("a" if self._started else "w", encoding="utf-8") as file:
            file.write(text.getvalue())
            file.flush()
            if seconds > 0.1:  # worth waiting for the disk
                os.fsync(file.fileno())
        self._started = True
        self.frames.append(frame)
        self.fresh += [frame] * (stage == "fresh")
        self.seconds.append(seconds)

    def _fail(self, error: Exception) -> None:
        self._failing, known, self.error = self._failing + 1, self.error, f"{type(error).__name__}: {error}"
        if self._failing >= GIVE_UP * (4 if self.frames else 1):
            raise InputError(
                f"The teacher failed on {self._failing} frames in a row, last with {self.error}"
            ) from error
        if not known:
            self._say(f"The teacher failed on a frame, with {self.error}. Such frames are skipped and counted.")
        with suppress(AttributeError):  # it must not start from the state that failed
            self.teacher.reset()

    def _read(self, structures: Sequence[Atoms]) -> None:
        if not self.path.is_file():
            raise InputError(f"There is no {self.path} to resume from. Start the run without --resume.")
        if not _without_torn_end(self.path):
            return
        self.frames, notes = read_frames(self.path), [atoms.info for atoms in read_extxyz(self.path)]
        if any(note.get("teacher") != self.name or "seconds" not in note for note in notes):
            raise InputError(f"{self.path} holds labels that `distill` did not get from {self.name}.")
        formulas = {atoms.get_chemical_formula() for atoms in structures}
        if others := {atoms.get_chemical_formula() for atoms in self.frames} - formulas:
            raise InputError(f"{self.path} belongs to another run: it holds {min(others)}.")
        self.fresh = [atoms for atoms in self.frames if atoms.info["config_type"] == "fresh"]
        self.calls, self.seconds = int(notes[-1]["calls"]), [note["seconds"] for note in notes]


def _results(teacher: Any, atoms: Atoms) -> dict[str, Any]:
    """The raw labels. Stress goes first, since a teacher that is asked for it later may start again."""
    atoms, results = atoms.copy(), {}
    atoms.set_constraint()
    atoms.calc = teacher
    if atoms.pbc.all():
        with suppress(PropertyNotImplementedError):
            results["stress"] = atoms.get_stress()
    results["forces"] = atoms.get_forces()
    try:
        results["energy"] = float(atoms.get_potential_energy(force_consistent=True))
    except PropertyNotImplementedError, TypeError:
        results["energy"] = float(atoms.get_potential_energy())
    if not all(np.isfinite(x).all() for x in results.values()):
        raise ValueError("its results are not finite")
    return {name: x if name == "energy" else np.array(x, float) for name, x in results.items()}


def _without_torn_end(path: Path) -> int:
    """Cut off a last frame that a crash left unfinished. Returns the bytes that remain."""
    with path.open("r+b") as file:
        whole = 0
        for count in iter(file.readline, b""):
            if not count.strip().isdigit():
                return path.stat().st_size  # not ours to cut; the reader names the cause
            lines = list(islice(iter(file.readline, b""), int(count) + 1))
            if len(lines) <= int(count) or not lines[-1].endswith(b"\n"):
                return file.truncate(whole)
            whole = file.tell()
    return whole
