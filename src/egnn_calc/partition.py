"""A structure's pairs from one step to the next: whole, or for a large one in compact parts."""

import numpy as np
import torch
from ase import Atoms

from . import arrays
from .arrays import Array
from .graph import Placed
from .kernels import buffers, cpu, cuda
from .neighbours import NeighbourList, regions
from .nn.model import Model

SKIN = 1.0  # Å
# Sizes in atoms × channels. Activations take about 1 kB for each.
WHOLE = 1 << 18  # a larger structure is evaluated in parts
PART = 1 << 16  # per thread
GPU_WHOLE, GPU_PART = 1 / 3000, 1 / 16_000  # the same for each byte of a GPU's memory
SMALL = 4096  # atoms; up to here a GPU's step is mostly launches, so the host keeps the list and a graph is replayed


class Partition:
    """It holds for as long as `covers` says so. Only the first `owned` atoms get pairs; the others are ghosts."""

    def __init__(self, model: Model, atoms: Atoms, owned: int, device: torch.device) -> None:
        """`device` is where the list is made and kept."""
        self.owned, self.device, self._numbers = owned, device, atoms.numbers.tobytes()
        self._neighbours = NeighbourList(atoms, model.calibration.cutoff, SKIN, cpu.threads(), device)
        pairs, species = self._neighbours.pairs.of_first(owned), model.calibration.species(atoms.numbers)
        self.species = arrays.beside(species, pairs.others)
        whole, part = (size // model.shape.channels for size in _sizes(device))
        self.members: list[Array] = []  # of each part, if there are several: its owned atoms, then its halo
        self._pairs = [pairs]
        if owned > whole and model.divisible:
            points = self._neighbours.place(atoms)[0][:owned]
            groups = [arrays.beside(rows, pairs.others) for rows in regions(arrays.host(points), part)]
            self.members, self._pairs = map(list, zip(*(pairs.part(rows, len(atoms)) for rows in groups)))
            del self._neighbours.pairs  # the parts hold the same again

    def covers(self, atoms: Atoms, owned: int, device: torch.device, positions: Array) -> bool:
        same = (owned, device) == (self.owned, self.device) and arrays.same(self._numbers, atoms.numbers)
        return same and self._neighbours.covers(atoms, positions)

    def place(self, atoms: Atoms, positions: Array) -> list[Placed]:
        points, shifts = self._neighbours.place(atoms, positions)
        if not self.members:
            return [Placed(self._pairs[0], points, shifts, self.species)]
        return [
            Placed(pairs, arrays.take(points, rows), shifts, arrays.take(self.species, rows))
            for rows, pairs in zip(self.members, self._pairs)
        ]


def home_of(atoms: Atoms, positions: torch.Tensor | None, device: torch.device) -> tuple[torch.device, Array]:
    """Where this structure's list belongs, and its positions there."""
    if cuda.serves(device) and (positions is not None or len(atoms) > SMALL):
        given = np.require(atoms.positions, float, ["C", "W"]) if positions is None else positions
        return device, arrays.tensor(given, device)
    return buffers.CPU, atoms.positions if positions is None else arrays.host(positions)


def _sizes(device: torch.device) -> tuple[int, int]:
    if not cuda.serves(device):
        return WHOLE, PART * cpu.threads()
    memory = torch.cuda.get_device_properties(device).total_memory
    return int(GPU_WHOLE * memory), int(GPU_PART * memory)
