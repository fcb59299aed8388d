"""Atoms and the edges between them, as the model sees them. Lengths here are in units of the cutoff."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from . import arrays
from .arrays import Array
from .kernels import cuda, geometry
from .kernels.buffers import CPU
from .kernels.shape import Shape
from .neighbours import Pairs

ANY_SHAPE = Shape(1, 16, 16)  # the geometry kernels are the same for every model


@dataclass(frozen=True)
class Graph:
    """Flat arrays for one structure, a part of one, or several. Each owned atom's edges lie together."""

    species: Tensor  # (M,) int32, the index of each atom's element; the N owned atoms come first
    vectors: Tensor  # (3, E), from the receiver to the sender
    spans: Tensor  # (N, 3) int32: an atom's first edge, the one from which on all lie beyond the cutoff, and the end
    senders: Tensor  # (E,) int32

    @property
    def owned(self) -> int:
        return self.spans.shape[0]

    @cached_property
    def receivers(self) -> Tensor:
        return torch.repeat_interleave(self.spans[:, 2].long() - self.spans[:, 0])

    @property
    def fused(self) -> bool:
        """Whether the kernels serve this graph. The plain torch definitions serve all others."""
        return _has_kernels(self.vectors.dtype, self.vectors.device)

    def with_vectors(self, vectors: Tensor) -> Graph:
        return replace(self, vectors=vectors)

    def forces_and_virials(self, d_vectors: Tensor, virials: bool) -> tuple[Array, Array | None]:
        """From the energy's gradient along the edges: forces (M, 3) and its gradient by strain (M, 6), in float64."""
        if self.fused:
            inputs = self.vectors, d_vectors, self.species, self.spans, self.senders
            force, virial = geometry.forces(ANY_SHAPE, *inputs, without=() if virials else ("virials",))
        else:
            (r, pull), (a, b) = (_summable(x).double().T for x in (self.vectors.detach(), d_vectors)), geometry.VOIGT
            force, virial = self._to_both_ends(pull, -1), None
            if virials:
                virial = self._to_both_ends((r[:, a] * pull[:, b] + r[:, b] * pull[:, a]) / 4, 1)
        return arrays.view(force), None if virial is None else arrays.view(virial)

    def _to_both_ends(self, values: Tensor, sign: int) -> Tensor:
        total = values.new_zeros(len(self.species), values.shape[1]).index_add_(0, _summable(self.receivers), values)
        return total.index_add_(0, _summable(self.senders), values, alpha=sign)


@dataclass(frozen=True)
class Placed:
    """Listed pairs with the positions that they have now. It takes half the memory of its graph."""

    pairs: Pairs
    points: Array  # (M, 3) float64
    shifts: Array  # (T, 3) float64, the lattice translations
    species: Array  # (M,) int32

    def __len__(self) -> int:
        return len(self.species)

    @staticmethod
    def join(parts: Sequence[Placed]) -> Placed:
        """Several whole structures as one."""
        pairs = Pairs.join([p.pairs for p in parts], [len(p.shifts) for p in parts])
        points, shifts, species = (np.concatenate(x) for x in zip(*((p.points, p.shifts, p.species) for p in parts)))
        return Placed(pairs, points, shifts, species)

    def connect(self, dtype: torch.dtype = torch.float32, device: torch.device = CPU) -> tuple[Graph, Array]:
        """The graph, and each owned atom's distance to its nearest neighbour, or one if it has none."""
        home, pairs = device if cuda.serves(device) else CPU, self.pairs
        inputs = [arrays.tensor(x, home) for x in (self.points, self.shifts, pairs.listed, pairs.others, pairs.images)]
        species = arrays.tensor(self.species, device)
        if _has_kernels(dtype, device):
            vectors, spans, senders, nearest = geometry.edge_vectors(ANY_SHAPE, *inputs)
            return Graph(species, vectors, spans, senders), arrays.view(nearest)
        pairs = Pairs(*inputs[2:])
        r = pairs.vectors(*inputs[:2])
        nearest = r.new_ones(len(pairs.listed)).scatter_reduce_(0, pairs.receivers.long(), r.norm(dim=1), "amin")
        spans, senders = pairs.listed[:, [0, 1, 1]].to(device), pairs.others.to(device)
        return Graph(species, r.T.to(dtype).to(device), spans, senders), arrays.view(nearest)


def _has_kernels(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype == torch.float32 and (device == CPU or cuda.serves(device))


def _summable(x: Tensor) -> Tensor:
    """Where float64 exists, which on Apple's GPUs it does not."""
    return x if cuda.serves(x.device) else x.cpu()
