"""The loss and its gradient, from first derivatives alone.

The force loss's gradient is that of the energy's slope along one direction, v = dloss/dF. So it is the difference of
the energy's gradients at x and at x + h·v, and the first of those comes with the forces. A strain added to the
displacement does the same for stress. The sign of h alternates, so the error of a one-sided difference averages out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from ase.stress import voigt_6_to_full_3x3_stress
from torch import Tensor

from .. import arrays
from ..graph import Graph
from ..kernels import cuda
from ..kernels.buffers import CPU
from ..nn import gradients, model
from ..nn.calibration import Calibration
from ..nn.model import Model
from ..nn.weights import Weights
from .examples import Batch, groups

STEP = 0.003  # Å, the largest displacement
ISOTROPIC = np.array([1, 1, 1, 0, 0, 0])
# Weights of the errors per atom in eV, beside force errors in eV/Å. A plane-wave code's pressure often disagrees with
# its own energies (Pulay stress), so it counts only where the energies are silent.
SHEAR, PRESSURE = 0.1, 0.01


class Residuals(NamedTuple):
    """Prediction minus label, and NaN where there is no label."""

    energy: np.ndarray  # (B, 1) eV/atom
    forces: np.ndarray  # (N, 3) eV/Å
    virial: np.ndarray  # (B, 6) eV/atom

    def tally(self) -> np.ndarray:
        """(2, 3): for each of the three, the sum of the known errors' sizes, and their number."""
        known = [abs(x[np.isfinite(x)]) for x in self]
        return np.array([[x.sum() for x in known], [x.size for x in known]])


def mean_sizes(tally: np.ndarray) -> np.ndarray:
    """The MAE of each of the three, or NaN."""
    return tally[0] / np.where(tally[1] > 0, tally[1], np.nan)


@dataclass(frozen=True)
class Loss:
    """Σ weight · √(|error|² + soft²) over the atoms' forces and the frames' energies and virials.

    It is quadratic for errors below the present typical one, and beyond that an outlier pulls no harder than the rest.
    """

    energy_weight: float  # 1/Å
    soft: np.ndarray  # (3,), for energy, force and virial
    frame_size: float  # each frame's energy weighs as this many atoms

    def slopes(self, errors: Residuals, batch: Batch) -> Residuals:
        """The gradient with respect to each frame's energy, each force and each frame's virial."""
        per_frame = self.frame_size * batch.weights / batch.sizes
        pressure = errors.virial[:, :3].mean(axis=1, keepdims=True) * ISOTROPIC
        by_shear = _slopes(errors.virial - pressure, SHEAR * per_frame, self.soft[2])
        return Residuals(
            _slopes(errors.energy, self.energy_weight * per_frame, self.soft[0]),
            _slopes(errors.forces, np.repeat(batch.weights, batch.sizes), self.soft[1]),
            by_shear + _slopes(pressure, PRESSURE * per_frame, self.soft[2]),
        )


def residuals(calibration: Calibration, batch: Batch, graph: Graph, energies: Tensor, d_vectors: Tensor) -> Residuals:
    found = graph.forces_and_virials(d_vectors, virials=bool(np.isfinite(batch.virial).any()))
    forces, virials = map(arrays.host, found)
    energy = batch.per_frame(np.array(calibration.lone)[batch.placed.species] + arrays.host(energies))
    virial = batch.virial if virials is None else batch.per_frame(virials) - batch.virial
    sizes = batch.sizes[:, None]
    return Residuals(
        (energy - batch.energy)[:, None] / sizes, forces / calibration.cutoff - batch.forces, virial / sizes
    )


def errors_on(fitted: Model, examples: Sequence[Batch], device: torch.device = CPU) -> Residuals:
    weights, found = fitted.frozen().prepare(device=device), []
    for batch in groups(examples, 20_000 if cuda.serves(device) else 500):
        graph, _ = batch.placed.connect(device=device)
        found.append(residuals(fitted.calibration, batch, graph, *gradients.at_once(weights, graph)[:2]))
    return Residuals(*map(np.concatenate, zip(*found)))


def gradient(
    weights: Weights, calibration: Calibration, batch: Batch, loss: Loss, sign: int
) -> tuple[list[Tensor], Residuals]:
    """The loss's gradient for each of `weights.trained()`, and the batch's errors."""
    trained, device = weights.trained(), weights.readout.device
    graph, _ = batch.placed.connect(device=device)
    energies = model.energies(weights, graph.with_vectors(graph.vectors.requires_grad_()))
    d_vectors, *here = torch.autograd.grad(energies.sum(), [graph.vectors, *trained])
    errors = residuals(calibration, batch, graph, energies, d_vectors)
    slopes = loss.slopes(errors, batch)

    strain = -voigt_6_to_full_3x3_stress(slopes.virial * [1, 1, 1, 0.5, 0.5, 0.5])
    cutoff, own = calibration.cutoff, batch.placed
    h = sign * STEP / max(abs(slopes.forces).max(), abs(strain).max() * cutoff, abs(slopes.energy).max() / 10, 1e-12)
    points, shifts = own.points + h / cutoff * slopes.forces, own.shifts
    if strain.any():
        points += h * np.einsum("ni,nij->nj", own.points, np.repeat(strain, batch.sizes, axis=0))
        shifts = shifts + h * np.einsum("ni,nij->nj", shifts, np.repeat(strain, batch.images, axis=0))

    moved, _ = replace(own, points=points, shifts=shifts).connect(device=device)
    upstream = torch.from_numpy(np.repeat(h * slopes.energy[:, 0] - 1, batch.sizes).astype(np.float32))
    there = torch.autograd.grad(model.energies(weights, moved) @ upstream.to(device), trained)
    return list(torch._foreach_div(torch._foreach_add(here, there), h)), errors


def _slopes(errors: np.ndarray, weights: np.ndarray, soft: float) -> np.ndarray:
    """A missing label adds nothing."""
    factor = weights / np.sqrt(np.einsum("ij,ij->i", errors, errors) + soft**2 + 1e-20)
    return np.where(np.isfinite(factor)[:, None], errors * factor[:, None], 0)
