"""From `Atoms` to energies, forces and stresses: for one structure, for a large one in parts, or for many at once."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from ase import Atoms

from . import arrays, partition
from .arrays import Array
from .devices import reporting_memory
from .errors import InputError, located
from .graph import Graph, Placed
from .kernels import buffers, cpu, cuda
from .neighbours import OVERLAP, NeighbourList, check_overlaps
from .nn import gradients
from .nn.calibration import Calibration
from .nn.ghosts import Ghosts, folded
from .nn.model import Model
from .partition import Partition
from .replay import Replay
from .uncertainty import Uncertainty

# Small structures are joined up to this many atoms × channels: what stays in a thread's cache, and what fills a GPU.
BATCH, GPU_BATCH = 1 << 14, 1 << 20


@dataclass(frozen=True)
class Prediction:
    """One structure's results in ASE's units and signs: numpy arrays, or tensors from `get_tensors`."""

    energies: Array  # (N,) float64
    forces: Array  # (N, 3) float64
    stresses: Array | None  # (N, 6) float64, each atom's share of the stress; None without a volume
    uncertainty: Array | None = None  # (N,), the expected force error; None if the potential has no estimate

    @property
    def energy(self) -> float:
        return float(self.energies.sum())

    @property
    def stress(self) -> Array | None:
        """xx, yy, zz, yz, xz, xy"""
        return None if self.stresses is None else arrays.library(self.stresses).einsum("ij->j", self.stresses)

    def on_host(self) -> Prediction:
        if isinstance(self.forces, np.ndarray):
            return self
        return Prediction(*map(arrays.host, (self.energies, self.forces, self.stresses, self.uncertainty)))


class Raw(NamedTuple):
    """For each atom, with lengths in cutoffs."""

    energies: Array  # above a lone atom's
    uncertainty: Array | None
    nearest: Array
    forces: Array
    virials: Array | None


def volume(atoms: Atoms) -> float:
    """Zero for a structure whose cell does not span three dimensions."""
    (a, b, c), (d, e, f), (g, h, i) = atoms.cell.array.tolist()
    size = abs(a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g))
    return size if 0 < size < np.inf else 0.0


def placed(atoms: Atoms, calibration: Calibration) -> Placed:
    """A structure's pairs without a skin, for one use."""
    species, neighbours = calibration.species(atoms.numbers), NeighbourList(atoms, calibration.cutoff)
    return Placed(neighbours.pairs, *neighbours.place(atoms), species)


def checked(atoms: Atoms, calibration: Calibration) -> Placed:
    """The same for a structure that no `Evaluator` will check for overlapping atoms."""
    own = placed(atoms, calibration)
    check_overlaps(atoms, own.connect()[1] * calibration.cutoff)
    return own


class Evaluator:
    """A model with fixed parameters. It keeps the neighbour list of the last structure that it was called on."""

    def __init__(
        self,
        model: Model,
        dtype: torch.dtype = torch.float32,
        device: torch.device = buffers.CPU,
        threads: int | None = None,
        uncertainty: Uncertainty | None = None,
    ) -> None:
        self.model, self.dtype, self.device, self.threads = model, dtype, device, threads
        self.calibration = model.calibration
        with self.context():
            self.weights = model.frozen().prepare(dtype, device)
            self._spreads = uncertainty.spreads.to(device, dtype) if uncertainty else None
            self._lone = arrays.beside(np.array(self.calibration.lone), arrays.view(self.weights.limits))
        self._kept: Partition | None = None
        replayable = cuda.serves(device) and dtype == torch.float32 and model.divisible  # no step waits for the host
        self._replay: Replay[Raw] | None = Replay(device) if replayable else None

    def __call__(self, atoms: Atoms, stress: bool = True) -> Prediction:
        return self.evaluate(atoms, volume(atoms) if stress else 0.0).on_host()

    def evaluate(
        self, atoms: Atoms, size: float, positions: torch.Tensor | None = None, ghosts: Ghosts | None = None
    ) -> Prediction:
        """The owned atoms' results, left on a GPU. `size` is the volume, or zero for no stress."""
        with self.context():
            kept, parts = self._placed(atoms, positions, len(atoms) if ghosts is None else ghosts.owned)
            if kept.members:
                raw = self._in_parts(kept, parts, size > 0, ghosts)
            elif self._replay and ghosts is None and 0 < len(atoms) <= partition.SMALL:
                raw = self._replay(self._at_once, parts[0], size > 0)
            else:
                raw = self._at_once(parts[0], size > 0, ghosts)
            self._check(atoms, raw.nearest)
            virials = None if raw.virials is None else folded(raw.virials, ghosts)
            raw = raw._replace(forces=folded(raw.forces, ghosts), virials=virials)
            return self._prediction(kept.species[: kept.owned], raw, size)

    def many(self, structures: Iterable[Atoms]) -> list[Prediction]:
        """Small structures are evaluated together."""
        predictions: list[Prediction] = []
        with self.context():
            most = GPU_BATCH if cuda.serves(self.device) else BATCH * cpu.threads()
            for batch in batches(structures, most // self.model.shape.channels):
                predictions += self._batch(batch, len(predictions))
        return predictions

    @contextmanager
    def context(self) -> Iterator[None]:
        """Autograd on, whatever the caller has set, and the kernels on our threads."""
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            cpu.using_threads(self.threads),
            cpu.safe_after_fork(),
            reporting_memory(self.device),
        ):
            yield

    def parts(self, atoms: Atoms) -> list[gradients.Part]:
        """The structure's graph: whole, or for a large one in compact parts."""
        parts, nearest = self._connected(*self._placed(atoms, None, len(atoms)))
        self._check(atoms, nearest)
        return parts

    def _placed(self, atoms: Atoms, given: torch.Tensor | None, owned: int) -> tuple[Partition, list[Placed]]:
        (home, positions), kept = partition.home_of(atoms, given, self.device), self._kept
        if kept is None or not kept.covers(atoms, owned, home, positions):
            self._kept = kept = None  # free its memory first
            if given is not None:
                atoms = Atoms(atoms.numbers, arrays.host(given), cell=atoms.cell, pbc=atoms.pbc)
            self._kept = kept = Partition(self.model, atoms, owned, home)
        return kept, kept.place(atoms, positions)

    def _connected(self, kept: Partition, placed: list[Placed]) -> tuple[list[gradients.Part], Array]:
        parts, nearest = [], arrays.zeros((kept.owned,), torch.float64, self.device)
        for members, own in zip(kept.members or [arrays.count_up(len(kept.species), nearest)], placed):
            graph, distances = own.connect(self.dtype, self.device)
            parts.append(gradients.Part(members, graph))
            nearest[parts[-1].owned] = distances
        return parts, nearest

    def _check(self, atoms: Atoms, nearest: Array) -> None:
        if len(nearest) and nearest.min() < OVERLAP / self.calibration.cutoff:
            check_overlaps(atoms, arrays.host(nearest) * self.calibration.cutoff)

    def _at_once(self, own: Placed, virials: bool, ghosts: Ghosts | None = None) -> Raw:
        graph, nearest = own.connect(self.dtype, self.device)
        return self._raw(graph, gradients.at_once(self.weights, graph, self._spreads, ghosts), nearest, virials)

    def _raw(self, graph: Graph, found: gradients.Found, nearest: Array, virials: bool) -> Raw:
        errors = None if found.uncertainty is None else arrays.view(found.uncertainty)
        return Raw(arrays.view(found.energies), errors, nearest, *graph.forces_and_virials(found.d_vectors, virials))

    def _in_parts(self, kept: Partition, placed: list[Placed], virials: bool, ghosts: Ghosts | None) -> Raw:
        def zeros(*shape: int, dtype: torch.dtype = torch.float64) -> Array:
            return arrays.zeros(shape, dtype, self.device)

        (parts, nearest), N, M = self._connected(kept, placed), kept.owned, len(kept.species)
        errors = None if self._spreads is None else zeros(N, dtype=self.dtype)
        whole = Raw(zeros(N, dtype=self.dtype), errors, nearest, zeros(M, 3), zeros(M, 6) if virials else None)
        for part, found in zip(parts, gradients.in_parts(self.weights, parts, M, self._spreads, ghosts)):
            own = self._raw(part.graph, found, None, virials)
            whole.energies[part.owned] = own.energies
            arrays.add_rows(whole.forces, part.atoms, own.forces)
            if errors is not None:
                errors[part.owned] = own.uncertainty
            if virials:
                arrays.add_rows(whole.virials, part.atoms, own.virials)
        return whole

    def _batch(self, batch: list[Atoms], first: int) -> list[Prediction]:
        if len(batch) > 1:
            try:
                joined, sizes = Placed.join([placed(a, self.calibration) for a in batch]), [volume(a) for a in batch]
                raw = self._at_once(joined, any(sizes))
                self._check(batch[0], raw.nearest)
                return _split(self._prediction(joined.species, raw, 1.0).on_host(), batch, sizes)
            except InputError:
                pass  # one at a time, the error names its structure
        predictions = []
        for n, atoms in enumerate(batch, first):
            with located(f"Structure {n}"):
                predictions.append(self(atoms))
        return predictions

    def _prediction(self, species: Array, raw: Raw, size: float) -> Prediction:
        """Its arrays are new ones, since a replay overwrites its results."""
        lone = self._lone[arrays.beside(species, self._lone)]
        stresses = None if raw.virials is None else raw.virials / size
        errors = None if raw.uncertainty is None else 1 * raw.uncertainty
        return Prediction(lone + raw.energies, raw.forces / self.calibration.cutoff, stresses, errors)


def _split(whole: Prediction, batch: list[Atoms], sizes: list[float]) -> list[Prediction]:
    predictions, start = [], 0
    for atoms, size in zip(batch, sizes):
        own = slice(start, start := start + len(atoms))
        stresses = whole.stresses[own] / size if size and whole.stresses is not None else None
        errors = None if whole.uncertainty is None else whole.uncertainty[own]
        predictions.append(Prediction(whole.energies[own], whole.forces[own], stresses, errors))
    return predictions


def batches[Structure: (Atoms, Placed)](structures: Iterable[Structure], most: int) -> Iterator[list[Structure]]:
    """In order, with at most this many atoms in each, unless one structure has more."""
    batch: list[Structure] = []
    atoms = 0
    for structure in structures:
        if batch and atoms + len(structure) > most:
            yield batch
            batch, atoms = [], 0
        batch.append(structure)
        atoms += len(structure)
    if batch:
        yield batch
