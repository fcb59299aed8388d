"""Spending a budget that would only overfit.

On a small, rough data set the validation error stops falling after a few dozen epochs. The mean of several short runs
is better than any one of them, though. So such a run pauses to train those teachers, has them label rattled copies of
the frames, and then learns from the copies as well. The result is one model with most of the ensemble's accuracy.
"""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .examples import Batch
from .loss import errors_on
from .run import Run

EPOCHS, STEPS = 30, 2000  # a run decides once it has done both, and each teacher then trains for as long
ROUGH = 0.03  # the validation force error, relative to the typical force, from which teachers pay off
SHARE, MOST = 0.45, 6  # of the budget, and of teachers
COPIES, MOST_ATOMS = 15, 250_000
RATTLE = 0.03  # of the shortest distance in the data


def steps(run: Run) -> Iterator[None]:
    """`run.steps()`, with the teachers' steps among them."""
    yield from _study(run)
    for _ in run.steps():
        if run.progress.teachers is None and run.epochs >= EPOCHS and run.progress.step >= STEPS:
            _decide(run)
            yield from _study(run)
        yield


def _teacher_size(run: Run) -> str:
    return "medium" if run.recipe.size == "small" else run.recipe.size


def _decide(run: Run) -> None:
    run.check()
    slower = 3 if run.recipe.minutes and _teacher_size(run) != run.recipe.size else 1
    each = slower * run.fraction
    count = min(MOST, int(SHARE / each))
    run.progress.teachers = count if count >= 2 and run.progress.noise > ROUGH and not run.recipe.start else 0
    run.progress.per_teacher = each


def _study(run: Run) -> Iterator[None]:
    """Train the teachers that are still missing, then label the copies."""
    recipe, share = run.recipe, run.progress.per_teacher
    while len(run.teachers) < (run.progress.teachers or 0):
        own = replace(
            recipe,
            size=_teacher_size(run),
            seed=recipe.seed + 1 + len(run.teachers),
            minutes=recipe.minutes and recipe.minutes * share,
            steps=recipe.steps and max(1, round(recipe.steps * share)),
        )
        model = run.model.untrained(own.size, run.model.calibration, own.seed)
        teacher = Run(model, own, run.examples, run.valid, run.ranks)
        for _ in teacher.steps():
            run.teaching = teacher.fraction
            yield
        run.teaching = 0.0
        run.teachers.append(model.frozen())
    if run.teachers:
        began = time.perf_counter()
        run.copies = _labelled_copies(run)
        run.spend(began)


def _labelled_copies(run: Run) -> list[Batch]:
    """A copy keeps its frame's pairs. Those that it misses lie at the cutoff, where they add nothing."""
    random, calibration = np.random.default_rng(run.recipe.seed), run.model.calibration
    rattle = RATTLE * np.nanmin(np.array(calibration.shortest, float)) / calibration.cutoff
    rounds = int(np.clip(MOST_ATOMS // sum(e.sizes[0] for e in run.examples), 1, COPIES))
    blank = []
    for e in rounds * list(run.examples):
        points = e.placed.points + random.normal(0, rattle * random.uniform(0.3, 1.7), e.placed.points.shape)
        # Against labels of zero the errors are the predictions, and a missing label stays missing.
        zeroed = {name: 0 * getattr(e, name) for name in ("energy", "forces", "virial")}
        blank.append(replace(e, placed=replace(e.placed, points=points), **zeroed))
    energy, forces, virial = (np.mean(x, axis=0) for x in zip(*(errors_on(t, blank, run.device) for t in run.teachers)))
    each = np.split(forces, np.cumsum([e.sizes[0] for e in blank]))
    return [
        replace(e, energy=energy[n] * e.sizes, forces=each[n], virial=virial[n : n + 1] * e.sizes)
        for n, e in enumerate(blank)
    ]
