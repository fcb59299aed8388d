"""What a model gives beyond energies and forces: second derivatives and per-atom descriptors."""

from dataclasses import dataclass

import numpy as np
import torch
from ase import Atoms

from . import arrays
from .errors import InputError
from .evaluation import Evaluator, checked
from .nn import gradients, model
from .nn.model import Model

MOST_HESSIAN_ATOMS = 2000
HESSIAN_EDGES = 4000  # rows are taken together up to this many edges in all, which bounds their memory


@dataclass(frozen=True)
class Descriptors:
    scalars: np.ndarray  # (N, F), unchanged by rotation and reflection
    vectors: np.ndarray  # (N, C, 3) in x, y, z; they turn with the atoms


def descriptors(evaluator: Evaluator, atoms: Atoms) -> Descriptors:
    """The scalars that the energy is read from, and the part of degree one of the last features that GVP gated."""
    weights = evaluator.weights
    if len(weights.layers) < 2:
        raise InputError("Descriptors are the GVP features of the default model, and this potential has none.")
    scalars = np.empty((len(atoms), weights.shape.scalars), np.float32)
    vectors = np.empty((len(atoms), weights.shape.channels, 3), np.float32)
    with evaluator.context():
        parts = evaluator.parts(atoms)
        seen = [model.operations(part.graph).core(part.graph, weights)[0] for part in parts]
        held = gradients.before_last_layer(weights, parts, seen)
        for n, (part, r) in enumerate(zip(parts, seen)):
            state = gradients.entering(weights, held, n, part)
            h, _, _ = model.advance(weights.layers[-1], part.graph, r, state)
            assert state[1] is not None
            scalars[arrays.host(part.owned)] = h.cpu().numpy()
            xyz = state[1].cpu().numpy()[:, [3, 1, 2]]  # harmonics go y, z, x
            vectors[arrays.host(part.owned)] = xyz.transpose(0, 2, 1)
    return Descriptors(scalars, vectors)


def hessian(source: Model, atoms: Atoms, device: torch.device) -> np.ndarray:
    """∂²E/∂x∂x (3N, 3N) in eV/Å², by autograd through the plain operations in float64. Images move with their atom."""
    N, cutoff = len(atoms), source.calibration.cutoff
    if N > MOST_HESSIAN_ATOMS:
        raise InputError(f"The Hessian is limited to {MOST_HESSIAN_ATOMS} atoms, and this structure has {N}.")
    graph, _ = checked(atoms, source.calibration).connect(torch.float64, device)
    if not len(graph.senders):
        return np.zeros((3 * N, 3 * N))
    moves = graph.vectors.new_zeros(N, 3).requires_grad_()
    vectors = graph.vectors + (moves[graph.senders] - moves[graph.receivers]).T / cutoff
    energy = model.energies(source.frozen().prepare(torch.float64, device), graph.with_vectors(vectors)).sum()
    (slope,) = torch.autograd.grad(energy, moves, create_graph=True)
    directions = torch.eye(3 * N, dtype=torch.float64, device=device).view(-1, N, 3)
    rows = [
        torch.autograd.grad(slope, moves, some, retain_graph=True, is_grads_batched=True)[0]
        for some in directions.split(HESSIAN_EDGES // len(graph.senders) + 1)
    ]
    return torch.cat(rows).view(3 * N, 3 * N).cpu().numpy()
