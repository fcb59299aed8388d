"""Giving a fitted model its estimate of uncertainty. No weight changes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..graph import Placed
from ..kernels.buffers import CPU
from ..nn import model, plain
from ..nn.model import Model
from ..nn.weights import Weights
from ..uncertainty import Uncertainty
from .examples import Batch, groups, sample
from .loss import errors_on

RIDGE = 1e-7  # of the mean variance; float32 resolves nothing below it
MOST_ATOMS = 200_000
OUTLIER = 5.0  # times the force error that 85% of the validation frames stay below
FEW = 30  # an element's own scale counts half where this many of its atoms validate
# The alarm is at least these multiples of the validation error, and of what 99% of the training frames stay below.
ABOVE_ERROR, ABOVE_DATA = 9.0, 1.5


def estimated(
    fitted: Model, examples: Sequence[Batch], valid: Sequence[Batch], device: torch.device = CPU
) -> Uncertainty | None:
    """None where no frame has forces. Without validation forces the training errors set the scale, too low."""
    held, seen = ([e for e in some if np.isfinite(e.forces).all()] for some in (valid, examples))
    if not (held or seen):
        return None
    Z, judged = len(fitted.calibration.elements), sample(held or seen, MOST_ATOMS // 4)
    errors = np.square(errors_on(fitted, judged, device).forces).mean(axis=1)
    weights = _weights(judged, errors)
    errors *= weights
    trained = _with_every_element(sample(examples, MOST_ATOMS), examples)
    x, species = _features(fitted, trained, device)
    spreads = _whitening(x, species, Z)
    valid_x, valid_species = _features(fitted, judged, device)
    distances = plain.whitened(valid_x, valid_species, spreads).norm(dim=1).numpy()

    # Each element's scale makes its mean square right on the validation atoms.
    sums = (
        np.bincount(valid_species, squares, Z) + FEW * squares.mean() for squares in (errors, weights * distances**2)
    )
    spreads[:, :-1] *= torch.from_numpy(np.sqrt(np.divide(*sums))).float()[:, None, None]
    starts = np.cumsum([0, *(e.sizes[0] for e in trained[:-1])])
    worst = np.maximum.reduceat(plain.whitened(x, species, spreads).norm(dim=1).numpy(), starts)
    alarm = alarm_for(errors.mean() ** 0.5, worst)
    return Uncertainty(spreads, alarm) if spreads.isfinite().all() and 0 < alarm < np.inf else None


def alarm_for(error: float, worst: np.ndarray) -> float:
    """From the validation force RMSE, and the largest uncertainty in each training frame."""
    return float(max(ABOVE_ERROR * error, ABOVE_DATA * np.quantile(worst, 0.99)))


def last_layer(weights: Weights, placed: Placed) -> tuple[Tensor, Tensor]:
    """The atoms' features (N, F + 2C) and their species, on the CPU."""
    h, ends, _ = model.features(weights, placed.connect(device=weights.readout.device)[0])
    return plain.last_layer(h, ends).cpu(), torch.from_numpy(placed.species)


def _features(fitted: Model, examples: Sequence[Batch], device: torch.device) -> tuple[Tensor, Tensor]:
    weights = fitted.frozen().prepare(device=device)
    x, species = zip(*(last_layer(weights, batch.placed) for batch in groups(examples, 500)))
    return torch.cat(x), torch.cat(species)


def _weights(frames: Sequence[Batch], squares: np.ndarray) -> np.ndarray:
    """For each atom, from its error²: one, or less in a wild frame, which would set the scale and deafen the alarm."""
    sizes = np.array([e.sizes[0] for e in frames])
    each = np.add.reduceat(squares, np.cumsum(sizes) - sizes) / sizes
    limit = OUTLIER**2 * np.quantile(each, 0.85, method="lower") + 1e-20
    return np.repeat((limit / np.maximum(each, limit)) ** 2, sizes)


def _with_every_element(some: Sequence[Batch], examples: Sequence[Batch]) -> list[Batch]:
    """A sample, with the frames of the elements that are too rare to be sampled."""
    counts = np.bincount(np.concatenate([e.placed.species for e in some]), minlength=119)
    chosen, taken = list(some), set(map(id, some))
    for example in examples:
        if id(example) not in taken and counts[example.placed.species].min() < 2000:
            chosen.append(example)
            np.add.at(counts, example.placed.species, 1)
    return chosen


def _whitening(x: Tensor, species: Tensor, elements: int) -> Tensor:
    """(Z, D + 1, D): W with Wᵀ · covariance · W = 1, and then the mean."""
    D, own = x.shape[1], [x[species == z].double() for z in range(elements)]
    means = [rows.sum(0) / max(len(rows), 1) for rows in own]
    scatters = [(rows - mean).T @ (rows - mean) for rows, mean in zip(own, means)]
    variance = float(sum(scatter.trace() for scatter in scatters)) / (len(x) * D) + 1e-12
    spreads = torch.empty(elements, D + 1, D, dtype=torch.float32)
    for z, count in enumerate(max(len(rows), 1) for rows in own):
        ridge = RIDGE + min(0.01 * (D / count) ** 3, 1)  # a few atoms leave most directions unseen, not impossible
        values, vectors = torch.linalg.eigh(scatters[z] / count)
        spreads[z, :-1], spreads[z, -1] = vectors / (values.clamp(min=0) + ridge * variance).sqrt(), means[z]
    return spreads
