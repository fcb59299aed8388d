"""How the labels and the time are shared out."""

from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from ..training.recipe import MINUTES

STAGES = 0.08, 0.16, 0.3, 0.5, 0.75, 1.0  # the share of the labels after the rattled copies, and after each round
FRESH, MOST_FRESH = 0.06, 100  # the share and the number of labels that judge the result
FEWEST = 12  # labels
TEACHING, LONGEST_STUDY = 0.35, 3600  # the teacher's share of the time, and the most seconds that the student takes
DIGESTED = 500  # atoms for each second of the student's; it could not fit more
TRAINING, EXPLORING = 0.05, 0.035  # the shares of the student's time in each round
LAST = 1 - (len(STAGES) - 1) * (TRAINING + EXPLORING)  # the share that they leave


@dataclass(frozen=True)
class Plan:
    labels: int  # to train and validate on
    fresh: int
    study: float  # the student's seconds


def planned(seconds: float | None, cap: float, cost: float, atoms: float, have: int) -> Plan:
    """`cost` is the seconds that a label of so many `atoms` takes, and `have` counts the labels so far."""
    total, study = cap, 60 * MINUTES
    if seconds is not None:
        affordable = max(TEACHING * seconds, seconds - LONGEST_STUDY) / cost
        if max(affordable, have) < FEWEST:
            raise InputError(
                f"A label takes {cost:.3g} s, so {seconds / 60:g} minutes are too few. Give at least "
                f"{np.ceil(FEWEST * cost / TEACHING / 60):.0f}, or give --labels (labels=) in place of a time."
            )
        total = min(total, affordable, max(DIGESTED * (1 - TEACHING) * seconds / atoms, 5 * FEWEST))
        study = min(seconds - total * cost, LONGEST_STUDY)
    fresh = int(np.clip(FRESH * total, 2, MOST_FRESH))
    return Plan(int(total) - fresh, fresh, study)
