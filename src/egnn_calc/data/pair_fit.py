"""Rough energies from forces alone: a linear model of pair terms, fitted to frames of the same atoms.

M frames, N atoms, P pairs, K terms. The energies share an unknown constant.
"""

import numpy as np
from ase import Atoms


def implied_energies(frames: list[Atoms]) -> np.ndarray:
    """Energies (M) of molecules, or of periodic frames that share a cell, as their forces imply them."""
    terms = _bulk_terms if frames[0].pbc.any() else _molecule_terms
    energies, design = (np.array(part) for part in zip(*map(terms, frames)))  # (M, K), (M, N, 3, K)
    design = design.reshape(-1, energies.shape[1])
    forces = np.array([atoms.calc.results["forces"] for atoms in frames]).ravel()
    normal = design.T @ design
    normal += np.diag(1e-8 * normal.diagonal() + 1e-30)
    return energies @ np.linalg.solve(normal, design.T @ forces)


def _molecule_terms(atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
    """The energies and forces of 1/d, 1/d² and 1/d³ for each pair of atoms."""
    i, j = np.triu_indices(len(atoms), 1)
    ends = np.eye(len(atoms))[i] - np.eye(len(atoms))[j]  # (P, N)
    vectors = atoms.positions[i] - atoms.positions[j]
    d = np.linalg.norm(vectors, axis=1, keepdims=True).clip(0.1)
    k = np.arange(1, 4)
    return (1 / d**k).ravel(), np.einsum("pn,px,pk->nxpk", ends, vectors, k / d ** (k + 2)).reshape(len(atoms), 3, -1)


def _bulk_terms(atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
    """The energies and forces of powers of x = 1/d − 1/cutoff for each pair of elements."""
    cutoff = min(4.5, reach(atoms))
    fractions = atoms.get_scaled_positions(wrap=False)
    steps = fractions[:, None] - fractions
    vectors = (steps - np.round(steps)) @ atoms.cell.array
    distances = np.linalg.norm(vectors, axis=2)
    i, j = np.nonzero((distances > 0.1) & (distances < cutoff))
    d, k = distances[i, j, None], np.arange(2, 12)
    x = 1 / d - 1 / cutoff

    elements, types = np.unique(atoms.numbers, return_inverse=True)
    kind = np.minimum(types[i], types[j]) * len(elements) + np.maximum(types[i], types[j])
    energies, forces = np.zeros((len(elements) ** 2, len(k))), np.zeros((len(atoms), len(elements) ** 2, 3, len(k)))
    np.add.at(energies, kind, x**k / 2)
    np.add.at(forces, (i, kind), (vectors[i, j] / d**3)[:, :, None] * (k * x ** (k - 1))[:, None])
    return energies.ravel(), forces.swapaxes(1, 2).reshape(len(atoms), 3, -1)


def reach(atoms: Atoms) -> float:
    """Half the cell's least height: within it, an atom sees one image of another."""
    return atoms.cell.volume / atoms.cell.areas().max() / 2 if atoms.cell.volume else 0.0
