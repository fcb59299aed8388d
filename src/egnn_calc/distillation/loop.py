"""`distill`: rattle, label, train, explore, pick, label, and go on."""

import itertools
import os
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms
from rich.console import Console

from ..calculator import EGNNCalculator
from ..devices import usable
from ..errors import InputError, require_positive, require_whole
from ..files import PathLike, check_output
from ..nn.model import Model
from ..potential import Potential
from ..simulate.structures import Structures
from ..training import train
from ..training.recipe import MINUTES, STEPS_PER_MINUTE, check_cutoff, size_for
from . import verdict
from .exploring import Explorer, jolted, kinds, prepared, rattled
from .ledger import Ledger
from .picking import picked
from .plan import EXPLORING, FEWEST, LAST, STAGES, TRAINING, Plan, planned
from .teachers import calculator_of

PICKED = 0.5  # the share of a round's frames that is picked. The rest are drawn at random, and keep the mean error low.
JOLTED = 0.25  # the share that is drawn and then rattled
SIZING = 0.25  # the share of its time that the size is chosen for, since a student is wanted for its speed


def distill(
    teacher: Any,
    structures: Structures,
    temperature: float = 600.0,
    minutes: float | None = None,
    *,
    labels: int | None = None,
    record: PathLike | None = None,
    resume: bool = False,
    force: bool = False,
    size: str | None = None,
    cutoff: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str = "cpu",
    progress: bool = True,
) -> Potential:
    """A potential that stands in for `teacher` on these structures, up to this temperature in K.

    teacher: any ASE calculator, or "emt", "xtb", "chgnet", "sevennet", "mace" or "module:callable".
    structures: `Atoms` or files, one or several. They are not changed.
    minutes: for everything, the teacher included; five by default.
    labels: the most calls of the teacher. Without `minutes`, all are made, and the student takes five minutes more.
    record: the extxyz file that each label is appended to; by default a new one in the temporary folder.
    resume, force: whether to go on with the labels in `record`, or else whether to replace it.
    size, cutoff, seed, threads, device, progress: as in `train`.

    The result's `errors["fresh"]` are those on new frames of its own MD, and `provenance["distillation"]` holds the
    counts and the speed-up.
    """
    began = time.perf_counter()
    for name, value in ("temperature", temperature), ("minutes", minutes):
        require_positive(name, value)
    for name, value, least in ("labels", labels, FEWEST), ("seed", seed, 0), ("threads", threads, 1):
        require_whole(name, value, least)
    if resume and record is None:
        raise InputError("To resume, give the `record` of the first run.")
    if size:
        Model.shape_of(size)
    check_cutoff(cutoff)
    usable(device)
    starts, teacher = prepared(structures), calculator_of(teacher)
    if record is None:
        handle, record = tempfile.mkstemp(".extxyz", "egnn-calc-labels-")
        os.close(handle)
        force = True
    console = Console(stderr=True, markup=False, highlight=False, quiet=not progress, soft_wrap=True)
    ledger = Ledger(teacher, check_output(record, force or resume), starts, resume, console.print)
    explorer = Explorer(starts, float(temperature), np.random.default_rng([seed, ledger.calls]))
    seconds = None if minutes is None and labels else 60 * (minutes or MINUTES)
    options = {"size": size, "cutoff": cutoff, "seed": seed, "threads": threads, "device": device}
    try:
        return _Loop(ledger, explorer, console, began, seconds, labels or np.inf, options).run()
    except BaseException as error:
        if ledger.frames:
            error.add_note(f"{ledger.path} keeps the {len(ledger.frames)} labels so far. To go on with them, resume.")
        raise


@dataclass
class _Loop:
    ledger: Ledger
    explorer: Explorer
    console: Console
    began: float
    seconds: float | None  # for everything
    cap: float  # on the teacher's calls
    options: dict[str, Any]  # of `train`
    student: Potential | None = None
    overhead: float = 0.0  # seconds that a training takes for each frame beyond its budget

    def run(self) -> Potential:
        ledger, explorer = self.ledger, self.explorer
        self._start()
        for number, share in enumerate(STAGES[1:], 1):
            plan = self._plan()
            spare = self.cap - ledger.calls - max(plan.fresh - len(ledger.fresh), 0)
            if (count := int(min(share * plan.labels - ledger.used, spare))) > 0:
                student = self._train(TRAINING * plan.study)
                for atoms, stage in self._chosen(student, count, EXPLORING * plan.study):
                    ledger.label(atoms, stage or f"round {number}")
                error = next(iter(student.potential.errors.values()))["forces"]["rmse"]
                self.console.print(
                    f"Round {number} of {len(STAGES) - 1}, {self._elapsed:.0f} s: force RMSE {1e3 * error:.3g} meV/Å, "
                    f"{explorer.stopped} of {explorer.runs} MD runs left the data, {len(ledger.frames)} labels."
                )

        count = max(int(min(plan.fresh - len(ledger.fresh), self.cap - ledger.calls)), 0)
        study, last_look = LAST * plan.study, EXPLORING * plan.study
        if self.seconds is not None:
            reserve = last_look + count * ledger.cost + self.overhead * len(ledger.frames)
            study = float(np.clip(0.98 * self.seconds - self._elapsed - reserve, study / 3, plan.study))
        self.console.print(f"Training on all labels for {study:.0f} s.")
        student = self._train(study, shown=study > 30)
        frames = explorer.frames(student, last_look, max(count, 2), ledger.typical_force, wide=False)
        for n in np.linspace(0, len(frames) - 1, count).round().astype(int):
            ledger.label(frames[n], "fresh")
        potential = verdict.judged(student, ledger, explorer)
        self.console.print(verdict.in_words(potential))
        return potential

    @property
    def _elapsed(self) -> float:
        return time.perf_counter() - self.began

    def _start(self) -> None:
        """Label rattled copies: a few to time the teacher, then the first stage, with every set of elements in it."""
        ledger, starts, T = self.ledger, self.explorer.structures, self.explorer.temperature
        formulas = ", ".join(dict.fromkeys(atoms.get_chemical_formula() for atoms in starts[:5]))
        self.console.print(f"Distilling {ledger.name} on {formulas} to {T:g} K. Labels go to {ledger.path}.")
        copies, needed = rattled(starts, T, self.explorer.random), kinds(starts)
        while len(ledger.frames) < 3 and ledger.calls < self.cap:
            ledger.label(next(copies), "rattled")
        plan = self._plan()
        if len(needed) > max(plan.labels, ledger.used) / 2:
            raise InputError(
                f"The structures have {len(needed)} sets of elements, and {plan.labels} labels are too few for them. "
                "Give more --minutes or --labels."
            )
        self.options["size"] = self.options["size"] or size_for(starts, SIZING * plan.study / 60 * STEPS_PER_MINUTE)
        self.console.print(f"A label takes {ledger.cost:.3g} s. There will be about {plan.labels + plan.fresh}.")
        while ledger.used < max(STAGES[0] * plan.labels, FEWEST // 2, len(needed)) and ledger.calls < self.cap:
            ledger.label(next(copies), "rattled")
        for elements, structure in needed.items():
            tries = itertools.islice(rattled([structure], T, self.explorer.random), 3)
            while elements not in kinds(ledger.frames):
                if ledger.calls >= self.cap or (atoms := next(tries, None)) is None:
                    raise InputError(
                        f"The teacher gave no label for {structure.get_chemical_formula()}: {ledger.error}"
                    )
                ledger.label(atoms, "rattled")

    def _plan(self) -> Plan:
        if not self.ledger.frames:
            raise InputError(f"The teacher failed on all {self.ledger.calls} frames: {self.ledger.error}")
        atoms = float(np.mean([len(atoms) for atoms in self.explorer.structures]))
        return planned(self.seconds, self.cap, self.ledger.cost, atoms, len(self.ledger.frames))

    def _train(self, seconds: float, shown: bool = False) -> EGNNCalculator:
        (training, valid), began = self.ledger.split(), time.perf_counter()
        options = {"valid": valid or None, "check": False, "progress": shown and not self.console.quiet}
        student = train(training, seconds / 60, start=self.student, **options, **self.options)
        if self.student:  # the first one may compile
            self.overhead = max(time.perf_counter() - began - seconds, 0) / len(training)
        self.student = student
        return EGNNCalculator(student, self.options["device"], threads=self.options["threads"])

    def _chosen(self, student: EGNNCalculator, count: int, seconds: float) -> list[tuple[Atoms, str]]:
        frames = self.explorer.frames(student, seconds, count, self.ledger.typical_force, wide=True)
        named, device = (("MD", atoms) for atoms in frames), usable(self.options["device"])
        best, _ = picked(student.potential, named, round(PICKED * count), device)
        rest = self.explorer.random.permutation(np.setdiff1d(np.arange(len(frames)), best))[: count - len(best)]
        chosen = {n: (frames[n], "") for n in [*best, *rest]}
        for n in rest[: int(JOLTED * count)]:
            chosen[n] = jolted(frames[n], self.explorer.temperature, self.explorer.random), "jolted"
        return [chosen[n] for n in sorted(chosen)]  # in order, since a teacher may start from its last result
