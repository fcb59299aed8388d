"""The output of electronic-structure programs: ASE reads it, and a scan finds the steps that must not be fitted.

A run that was killed or had a bad step is ordinary, and its output is not a file to edit. Such steps are therefore
left out with a warning.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.io.formats import ioformats

from egnn_calc.data.files import Source, open_text
from egnn_calc.errors import InputError

# What a program prints when it ends well, and when it gives up on a step.
ENDINGS = {
    "espresso-out": ("JOB DONE", "convergence NOT achieved"),
    "gaussian-out": ("Normal termination", "Convergence failure"),
    "orca-output": ("ORCA TERMINATED NORMALLY", "SCF NOT CONVERGED"),
}
UNCONVERGED = "the electronic steps did not converge"
UNFINISHED = "the run is cut short"


@dataclass
class Scan:
    steps: int | None = None  # complete ionic steps, where the scan counts them
    unconverged: set[int] = field(default_factory=set)
    stopped: str = ""  # why the last step is incomplete, if it is


def read_output(source: Source) -> Iterator[Atoms | str]:
    """Each step of a file that ASE reads: its frame, or else the reason to leave it out."""
    scan = _scan(source)
    index, complete = -1, True
    for index, atoms in enumerate(_read_with_ase(source, scan.steps)):
        results = getattr(atoms.calc, "results", {})
        complete = not scan.stopped or ("energy" in results and len(results.get("forces", ())) == len(atoms))
        # ASE gives NaN for an energy that ORCA marks as not converged.
        if index in scan.unconverged or (source.format == "orca-output" and np.isnan(results.get("energy", 0))):
            yield UNCONVERGED
        else:
            yield atoms if complete else scan.stopped
    if scan.stopped and complete:
        yield scan.stopped


def _read_with_ase(source: Source, steps: int | None) -> Iterator[Atoms]:
    if steps == 0:
        return
    form, index, path = ioformats[source.format], slice(0, steps), source.path.absolute()
    with open_text(path) if path.is_file() else nullcontext() as file:
        # ASE lists its FHI-aims reader as needing a name, which would rule out gzip, but it takes an open file too.
        if source.format == "aims-output":
            frames = form.read(file, index)
        else:
            target = file if form.acceptsfd and not form.isbinary else path
            frames = ase.io.iread(target, index, source.format, parallel=False, do_not_split_by_at_sign=True)
        while True:
            with warnings.catch_warnings():
                # Neither says anything about the labels; ASE takes every ORCA gradient for a relaxation.
                warnings.filterwarnings("ignore", "FHI-aims IO is moving|Geometry optimization did not converge")
                atoms = next(frames, None)
            if atoms is None:
                return
            yield atoms


def _scan(source: Source) -> Scan:
    if source.format == "vasp-out":
        return _scan_outcar(source.path)
    if source.format == "vasp-xml":
        return _scan_vasprun(source.path)
    if source.format not in ENDINGS:
        return Scan()
    with open_text(source.path) as file:
        text = file.read()
    has_input_axes = "Input orientation:" in text or "Z-Matrix orientation:" in text
    if source.format == "gaussian-out" and "Forces (Hartrees/Bohr)" in text and not has_input_axes:
        raise InputError(
            f"{source.path} gives forces in the input orientation, but positions only in the standard one. "
            "Run Gaussian with NoSymm or Geom=PrintInputOrient."
        )
    finished, failed = ENDINGS[source.format]
    return Scan(stopped=UNCONVERGED if failed in text else "" if finished in text else UNFINISHED)


def _scan_outcar(path: Path) -> Scan:
    """VASP 5 does not mark a step as unconverged, so one that used all NELM iterations counts as such."""
    steps, unconverged = 0, set()
    limit, iterations, closing = 0, 0, False
    with open_text(path) as file:
        for line in file:
            if not limit and (match := re.match(r"\s*NELM\s*=\s*(\d+);", line)):
                limit = int(match[1])
            elif "- Iteration" in line:
                iterations += 1
            elif "EDIFF was not reached" in line:
                unconverged.add(steps)
            elif "FREE ENERGIE OF THE ION-ELECTRON SYSTEM" in line:
                closing = True
            elif closing and "energy(sigma->0)" in line and line.endswith("\n"):
                if iterations >= limit > 1:
                    unconverged.add(steps)
                steps, iterations, closing = steps + 1, 0, False
    return Scan(steps, unconverged, UNFINISHED if iterations or closing else "")


def _scan_vasprun(path: Path) -> Scan:
    steps, unconverged = 0, set()
    limit, iterations = 0, 0
    with open_text(path) as file:
        for line in file:
            # The first NELM is the ground state's; a later one belongs to response functions.
            if not limit and (match := re.search(r'name="NELM">\s*(\d+)', line)):
                limit = int(match[1])
            elif "<scstep>" in line:
                iterations += 1
            elif "</calculation>" in line:
                if iterations >= limit > 1:
                    unconverged.add(steps)
                steps, iterations = steps + 1, 0
    return Scan(steps, unconverged, UNFINISHED if iterations else "")
