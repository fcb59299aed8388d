"""`train`: from files or frames to a potential."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols

from ..data import check_labels, place
from ..devices import reporting_memory, usable
from ..errors import InputError, listing, located, suggestion
from ..files import PathLike, check_output
from ..kernels import cpu
from ..nn.calibration import Calibration
from ..nn.kinds import model_class
from ..potential import Potential
from . import checkpoint as checkpoints
from . import teachers
from .calibrate import calibrated, is_lone
from .confidence import estimated
from .display import watching
from .examples import Batch
from .outliers import check_energies
from .ranks import Ranks
from .recipe import choose
from .report import Report, assess
from .run import Run
from .split import Frames, gather
from .transfer import transferred

SAVE_EVERY = 20  # seconds


def train(frames_or_paths: Frames, minutes: float | None = None, **options: Any) -> Potential:
    """Fit a potential to the energies, forces and stresses that the frames have. All else is chosen from the data.

    frames_or_paths: labelled `Atoms`, or files, folders and globs as `read_frames` takes them.
    minutes, steps: the budget, one or the other; five minutes by default. Only `steps` is exactly repeatable.
    valid: validation frames or paths. By default about 5% of the frames are held out, in blocks.
    start: a potential, its name or its file, to fine-tune. It gives the model, size and cutoff.
    model: "egnn", or "classic" for published EGNN layers alone.
    size, cutoff: "small", "medium", "large" or "huge", and Å.
    isolated: the energies of lone atoms in eV, such as {"H": -13.6}, where the frames have none.
    prefix, units, elements: for files that are ambiguous, as in `read_frames`.
    seed, threads: by default 0, and torch's thread count.
    device: "cpu", "cuda" or another of torch's.
    distributed: whether the processes of `torch.distributed` share the run. Each must make the same call.
    checkpoint, resume: a file that is rewritten as the run goes on, and whether to go on from it.
    force: whether a new run may replace an existing checkpoint.
    check: whether to refuse labels that seem to have the wrong sign, unit or zero of energy.
    progress: whether to show progress on standard error.
    """
    known = signature(train_and_report).parameters
    for word in options.keys() - known:
        raise TypeError(f"train has no keyword {word!r}. {suggestion(word, known)}")
    return train_and_report(frames_or_paths, minutes, **options)[0]


def train_and_report(
    frames_or_paths: Frames,
    minutes: float | None = None,
    *,
    steps: int | None = None,
    valid: Frames | None = None,
    start: Potential | PathLike | None = None,
    model: str | None = None,
    size: str | None = None,
    cutoff: float | None = None,
    isolated: Mapping[str, float] | None = None,
    prefix: str | None = None,
    units: str | None = None,
    elements: Sequence[str] | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str = "cpu",
    distributed: bool = False,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    force: bool = False,
    check: bool = True,
    progress: bool = True,
) -> tuple[Potential, Report]:
    """`train`, with the report on the validation frames, or on the training frames if there are too few to spare."""
    if resume and checkpoint is None:
        raise InputError("To resume, give the `checkpoint` that the first run was given.")
    path = None if checkpoint is None else check_output(checkpoint, force=resume or force)
    where, ranks = usable(device), Ranks.of_group() if distributed else Ranks()
    origin = start if start is None or isinstance(start, Potential) else Potential.load(start)
    frames, valid_frames = gather(frames_or_paths, valid, prefix, units, elements)
    if check:
        with located("The labels look wrong (--no-check, or check=False, overrules this)"):
            check_labels(frames)
            check_energies([*frames, *valid_frames])
    threads = cpu.threads() if threads is None else threads
    recipe = choose(frames, minutes, steps, model, size, cutoff, seed, threads, where, ranks.count, origin)
    symbols = [chemical_symbols[z] for z in np.unique(np.concatenate([atoms.numbers for atoms in frames]))]
    isolated = _isolated(isolated or {}, symbols)
    source, judged = _source(frames), valid_frames or list(frames)

    with (
        cpu.using_threads(recipe.threads),
        cpu.torch_on_one_thread(),
        torch.inference_mode(False),
        torch.enable_grad(),
        reporting_memory(where),
    ):
        blank = Calibration.untrained(symbols, recipe.cutoff)
        examples, valid_examples = _examples(_drained(frames), blank), _examples(valid_frames, blank)
        calibration = calibrated(blank, examples, recipe.force, isolated)
        bonded = [example for example in examples if not is_lone(example)]
        if not any(d for row in calibration.shortest for d in row):
            raise InputError(
                f"No atom of the frames has a neighbour within {recipe.cutoff} Å, so there is nothing to fit."
            )
        if origin:
            first = transferred(origin.model, calibration, bonded, where)
        else:
            first = model_class(recipe.model).untrained(recipe.size, calibration, recipe.seed)
        run = Run(first, recipe, bonded, valid_examples, ranks)
        data = checkpoints.fingerprint([*examples, *valid_examples], sorted(isolated.items()))
        if resume and path:
            run = checkpoints.resumed(path, run, data, size)

        heading = (
            f"{'Fine-tuning' if origin else 'Training'} size {run.recipe.size} with a cutoff of {recipe.cutoff:g} Å "
            f"on {len(examples)} frames of {', '.join(symbols)}; {len(valid_frames)} more validate."
        )
        with watching(run, heading, progress and not ranks.own) as show:
            saved = -np.inf
            for _ in teachers.steps(run):
                show()
                if path and not ranks.own and (time.monotonic() > saved + SAVE_EVERY or run.fraction == 1):
                    checkpoints.save(path, _potential(run, source), run, data)
                    saved = time.monotonic()

        potential = replace(_potential(run, source), uncertainty=estimated(run.model, bonded, valid_examples, where))
        report = assess(potential, judged)
        potential.errors["validation" if valid_frames else "training"] = report.errors()
    return potential, report


def _isolated(energies: Mapping[str, float], elements: Sequence[str]) -> dict[str, float]:
    """Those of the elements at hand, so that one table serves many data sets."""
    bad = [
        f"{name}={value}" for name, value in energies.items() if name not in chemical_symbols or not np.isfinite(value)
    ]
    if bad:
        raise InputError(f"Each isolated atom needs a chemical symbol and a finite energy: {listing('item', bad)}.")
    return {element: float(energies[element]) for element in elements if element in energies}


def _drained(frames: list[Atoms]) -> Iterator[Atoms]:
    """Each frame in turn. The list lets go of it, so that the examples can take its memory."""
    frames.reverse()
    while frames:
        yield frames.pop()


def _examples(frames: Iterable[Atoms], calibration: Calibration) -> list[Batch]:
    examples = []
    for atoms in frames:
        with located(place(atoms)):
            examples.append(Batch.of(atoms, calibration))
    return examples


def _source(frames: Sequence[Atoms]) -> dict[str, Any]:
    """The files go without their folders, which may be private."""
    names = sorted({Path(atoms.info["source"]).name for atoms in frames if atoms.info.get("source")})
    return {"files": names[:20], "frames": len(frames)}


def _potential(run: Run, source: dict[str, Any]) -> Potential:
    provenance = {
        "egnn-calc": version("egnn-calc"),
        **source,
        "recipe": asdict(run.recipe),
        "steps": run.progress.step,
        "teachers": len(run.teachers),
        "history": list(run.progress.history),
    }
    return Potential(run.model.frozen(), provenance, name="trained")
