"""How a student did: its errors on fresh frames, and its speed."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from ase import Atoms

from ..calculator import EGNNCalculator
from ..data import labelled
from ..potential import Potential
from ..training import assess
from ..training.confidence import alarm_for
from ..uncertainty import Uncertainty
from .exploring import Explorer
from .ledger import Ledger

POOR = 0.2  # the force RMSE, as a share of the forces' RMS, from which a student is of little use
LONGER = "To go on with the labels so far, give more --minutes or --labels with --resume --force."


def judged(student: EGNNCalculator, ledger: Ledger, explorer: Explorer) -> Potential:
    """The student's potential with its results recorded. `explorer` has just made the fresh frames."""
    potential = student.potential
    errors = dict(potential.errors)
    summary = {
        "teacher": ledger.name,
        "temperature": explorer.temperature,
        "labels": len(ledger.frames),
        "failures": ledger.failures,
        "runs": explorer.runs,
        "stopped": explorer.stopped,
        "speed_up": ledger.cost / _cost(student, explorer.structures),
    }
    if ledger.fresh:
        report = assess(potential, labelled(ledger.fresh))
        errors["fresh"], typical = report.errors(), max(np.sqrt(np.square(report.forces[0]).mean()), 1e-9)
        summary["relative_error"] = share = float(errors["fresh"]["forces"]["rmse"] / typical)
        if share > POOR:
            warnings.warn(f"The student is poor: its force error is {share:.0%} of the forces. {LONGER}", stacklevel=4)
    provenance = potential.provenance | {"distillation": summary}
    return replace(potential, errors=errors, provenance=provenance, uncertainty=_alert(student, ledger))


def _alert(student: EGNNCalculator, ledger: Ledger) -> Uncertainty:
    """The student's uncertainty, with an alarm that the jolted frames do not raise."""
    potential, usual = student.potential, [atoms for atoms in ledger.frames if atoms.info["config_type"] != "jolted"]
    found = potential.predict(usual[:: len(usual) // 1000 + 1], student.parameters["device"])
    error, known = next(iter(potential.errors.values()))["forces"]["rmse"], potential.require_uncertainty()
    return replace(
        known, alarm=min(known.alarm, alarm_for(error, np.array([np.asarray(x.uncertainty).max() for x in found])))
    )


def in_words(potential: Potential) -> str:
    summary, fresh = potential.provenance["distillation"], potential.errors.get("fresh")
    lines = [f"{summary['labels']} labels; the teacher failed on {summary['failures']} more frames."]
    if fresh:
        forces = fresh["forces"]
        lines.append(
            f"On {fresh['frames']} fresh frames at {summary['temperature']:g} K: energy MAE "
            f"{1e3 * fresh['energy_per_atom']['mae']:.3g} meV/atom; force MAE {1e3 * forces['mae']:.3g} and RMSE "
            f"{1e3 * forces['rmse']:.3g} meV/Å, which is {summary['relative_error']:.1%} of the forces' RMS."
        )
    else:
        lines.append("No fresh frame got a label, so the errors are unknown.")
    if summary["stopped"]:
        lines.append(f"{summary['stopped']} of its last {summary['runs']} MD runs left the data. {LONGER}")
    return "\n".join([*lines, f"It is {summary['speed_up']:.3g}× as fast as {summary['teacher']} on these structures."])


def _cost(student: EGNNCalculator, structures: Sequence[Atoms]) -> float:
    """Seconds for a step of MD's forces, as the mean over some of the structures."""
    costs = []
    for atoms in structures[:: len(structures) // 5 + 1]:
        times = []
        for _ in range(20):
            began = time.perf_counter()
            student.reset()
            student.get_uncertainty(atoms)  # a whole force call, which never warns
            times.append(time.perf_counter() - began)
        costs.append(np.median(times))
    return float(np.mean(costs))
