"""The settings of a run, chosen from the data and the budget where the user gave none."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from ase import Atoms

from ..errors import InputError, require_positive, require_whole
from ..neighbours import NeighbourList
from ..nn.calibration import LONGEST_CUTOFF
from ..nn.kinds import model_class
from ..potential import Potential

MINUTES = 5.0
# The first rate, and a batch's atoms for each of up to two threads. A short run needs many bold steps, and a longer one
# ends lower with calmer ones.
SHORT, LONG = (0.01, 56), (0.006, 112)
GPU_ATOMS, GPU_BATCHES = 4096, 16  # a GPU's batch has up to this many atoms, while an epoch keeps this many batches
CUTOFF, WIDEST = 5.0, 8.0  # Å
FEWEST_NEIGHBOURS = 24  # a sparser solid or liquid gets a longer cutoff
# A size pays off from about this many steps on. A minute counts as a fixed number of steps, and not a measured one, so
# that the same command picks the same size on every machine.
MEDIUM_FROM, LARGE_FROM, HUGE_FROM, STEPS_PER_MINUTE = 10_000, 25_000, 45_000, 6_000


@dataclass(frozen=True)
class Recipe:
    model: str
    size: str
    cutoff: float  # Å
    minutes: float | None  # the budget is one of these two
    steps: int | None
    batch: int  # frames
    force: float  # eV/Å, the typical component
    energy_weight: float  # 1/Å, at the end of the run
    seed: int
    threads: int
    device: str
    rate: float  # the optimiser's, at the start
    start: str | None  # a digest of the weights that fine-tuning started from


def choose(
    frames: Sequence[Atoms],
    minutes: float | None,
    steps: int | None,
    model: str | None,
    size: str | None,
    cutoff: float | None,
    seed: int,
    threads: int,
    device: torch.device,
    ranks: int,
    start: Potential | None,
) -> Recipe:
    if minutes is not None and steps is not None:
        raise InputError("Give the budget in minutes or in steps, not both.")
    for name, value, least in ("steps", steps, 1), ("threads", threads, 1), ("seed", seed, 0):
        require_whole(name, value, least)
    require_positive("minutes", minutes)
    check_cutoff(cutoff)
    if steps is None:
        minutes = float(minutes or MINUTES)
    length = steps or (minutes or 0) * STEPS_PER_MINUTE
    rate, share = LONG if length >= MEDIUM_FROM else SHORT
    if start:
        model, size, cutoff = _inherited(start, model, size, cutoff)
    else:
        model, size = model or "egnn", size or size_for(frames, length)
        model_class(model).shape_of(size)

    if len(frames) < ranks:
        raise InputError(f"{ranks} ranks need at least as many training frames, and there are {len(frames)}.")
    lanes, atoms = min(threads, 2) * ranks, np.mean([len(frame) for frame in frames])
    batch = min(lanes * max(1, round(share / atoms)), len(frames))
    if device.type != "cpu":
        batch = max(batch, min(ranks * round(GPU_ATOMS / atoms), len(frames) // GPU_BATCHES))
    return Recipe(
        model=model,
        size=size,
        cutoff=float(cutoff or _cutoff(frames)),
        minutes=minutes,
        steps=steps and int(steps),
        batch=batch,
        force=typical_force(frames),
        energy_weight=float(np.clip(atoms / 7, 3, 15)),  # a larger frame's energy per atom is the better average
        seed=int(seed),
        threads=int(threads),
        device=str(device),
        rate=rate * _boldness(frames, length, start),
        start=_digest(start) if start else None,
    )


def typical_force(frames: Sequence[Atoms]) -> float:
    """A component in eV/Å: near the RMS, but blind to outliers."""
    forces = [frame.calc.results["forces"] for frame in frames if "forces" in frame.calc.results]
    return float(max(1.4 * abs(np.concatenate(forces)).mean(), 0.02)) if forces else 1.0


def check_cutoff(cutoff: float | None) -> None:
    if cutoff is not None and not 2 <= cutoff <= LONGEST_CUTOFF:
        raise InputError(f"The cutoff must lie between 2 and {LONGEST_CUTOFF:g} Å, not at {cutoff}.")


def _inherited(start: Potential, model: str | None, size: str | None, cutoff: float | None) -> tuple[str, str, float]:
    sizes = {shape: name for name, shape in start.model.sizes.items()}
    own = start.model.kind, sizes.get(start.model.shape, "custom"), start.cutoff
    for name, given, value in zip(("model", "size", "cutoff"), (model, size, cutoff), own):
        if given not in (None, value):
            raise InputError(f"Fine-tuning keeps the {name} of {start.name}, which is {value}. Leave that option out.")
    return own


def _boldness(frames: Sequence[Atoms], steps: float, start: Potential | None) -> float:
    """The fewer the new frames beside the old ones, the less the weights may move, however long the run.

    A new element changes too much for that.
    """
    if start is None or not set(start.elements).issuperset(s for atoms in frames for s in atoms.symbols.species()):
        return 1.0
    return float(np.clip(len(frames) / start.provenance.get("frames", 1), min(0.1, 30 / steps), 1))


def _digest(potential: Potential) -> str:
    weights = potential.model.parameters
    return hashlib.sha256(b"".join(weights[name].detach().numpy().tobytes() for name in sorted(weights))).hexdigest()[
        :16
    ]


def size_for(frames: Sequence[Atoms], steps: float) -> str:
    """Only molecules and rich chemistry gain enough from `huge` to pay for its cost in use."""
    elements = np.unique(np.concatenate([frame.numbers for frame in frames]))
    demanding = len(elements) > 8 or not any(frame.pbc.any() for frame in frames)
    if demanding and steps >= HUGE_FROM:
        return "huge"
    return "large" if steps >= LARGE_FROM else "medium" if steps >= MEDIUM_FROM else "small"


def _cutoff(frames: Sequence[Atoms]) -> float:
    """5 Å, or longer where the atoms are so large that this would miss their second and third shells."""
    sample = [frame for frame in frames[:: len(frames) // 20 + 1] if frame.pbc.all()]
    nearest, counts = [], []
    radii = np.arange(CUTOFF, WIDEST + 0.1, 0.5)
    for frame in sample:
        try:
            neighbours = NeighbourList(frame, WIDEST)
        except InputError:
            continue  # reported with its file when the frames are prepared
        d = WIDEST * np.linalg.norm(neighbours.pairs.vectors(*neighbours.place(frame)), axis=1)
        nearest.append(d.min(initial=WIDEST))
        counts.append([(d < radius).sum() / len(frame) for radius in radii])
    if not nearest or not 2.4 < np.median(nearest) < WIDEST:
        return CUTOFF  # short bonds: few neighbours then means vacuum, which a longer cutoff would not mend
    return float(radii[np.searchsorted(np.median(counts, axis=0)[:-1], FEWEST_NEIGHBOURS)])
