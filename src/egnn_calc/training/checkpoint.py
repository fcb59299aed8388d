"""A checkpoint is a potential's file with the run's state added, so it opens as a potential too."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch

from ..errors import InputError
from ..files import read_tensors, write_tensors
from ..potential import RUN_PREFIX, Potential, model_from
from .examples import Batch
from .run import Progress, Run


def save(path: Path, potential: Potential, run: Run, data: str) -> None:
    header, arrays = potential.contents()
    header["run"] = {"recipe": asdict(run.recipe), "progress": asdict(run.progress), "data": data}
    header["run"]["teachers"] = [teacher.shape._asdict() for teacher in run.teachers]
    arrays |= {RUN_PREFIX + name: tensor.numpy() for name, tensor in run.optimiser.state().items()}
    for n, teacher in enumerate(run.teachers):
        arrays |= {f"{RUN_PREFIX}teacher.{n}.{name}": tensor.numpy() for name, tensor in teacher.parameters.items()}
    write_tensors(path, header, arrays)


def resumed(path: Path, new: Run, data: str, size: str | None) -> Run:
    """`new` has the same frames and options, but its threads and device may differ.

    `size` is the one that the user gave, if any. The shapes are the file's, since later releases may choose others.
    """
    if not path.is_file():
        raise InputError(f"There is no checkpoint {path} to resume from. Start the run without --resume.")
    header, arrays = read_tensors(path)
    if "run" not in header:
        raise InputError(f"{path} is a finished potential, not a checkpoint.")
    saved, given = header["run"]["recipe"], asdict(new.recipe)
    given["size"] = size or saved["size"]
    changed = [
        f"{name} was {saved.get(name)} and is now {given[name]}"
        for name in ("minutes", "steps", "start", "model", "size", "cutoff", "seed")
        if saved.get(name) != given[name]
    ]
    if changed or header["run"]["data"] != data:
        cause = changed[0] if changed else "the frames or the isolated atoms' energies differ"
        raise InputError(f"{path} belongs to another run: {cause}. Repeat the first command with --resume added.")
    run = Run(Potential.load(path).model, replace(new.recipe, size=saved["size"]), new.examples, new.valid, new.ranks)
    run.restore(
        {name: torch.from_numpy(arrays[RUN_PREFIX + name]).view_as(x) for name, x in run.optimiser.state().items()}
    )
    run.progress = Progress(**header["run"]["progress"])
    for n, shape in enumerate(header["run"].get("teachers", [])):
        prefix = f"{RUN_PREFIX}teacher.{n}."
        own = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
        run.teachers.append(model_from(header | {"shape": shape}, own))
    return run


def fingerprint(examples: Sequence[Batch], extra: object) -> str:
    digest = hashlib.sha256(repr(extra).encode())
    for example in examples:
        for array in example.placed.species, example.energy, example.forces, example.virial, example.weights:
            digest.update(array.tobytes())
    return digest.hexdigest()
