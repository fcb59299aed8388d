"""CUDA graphs: a small structure's step is recorded and replayed, since its launches cost more than its kernels.

A recording fixes every address and length. So the inputs are copied into arrays with room to spare, and the kernels
never reach the spare part, because each atom's span names its own edges.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from . import arrays
from .graph import Placed
from .neighbours import Pairs

ROOM = 1.25  # times the edges and translations at the time of recording
PATIENCE = (
    3  # calls with one number of atoms before it is recorded; they also load the kernels, which a recording cannot
)


class Replay[Results]:
    """Stands in for `step(placed, virials)`. Its results are overwritten by the next call."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._kind, self._calls = device, (0, False), 0
        self._recorded: tuple[Placed, torch.cuda.CUDAGraph, Results] | None = None
        self._pairs: Pairs | None = None  # those that the recording's inputs hold

    def __call__(self, step: Callable[[Placed, bool], Results], placed: Placed, virials: bool) -> Results:
        if (kind := (len(placed.points), virials)) != self._kind:
            self._kind, self._calls, self._recorded = kind, 0, None
        self._calls += 1
        if self._calls <= PATIENCE:
            return step(placed, virials)
        if self._recorded is None or any(len(x) > len(room) for x, room in _arrays(placed, self._recorded[0])):
            self._recorded = self._pairs = None  # free its memory first
            fixed, graph = self._padded(placed), torch.cuda.CUDAGraph()
            # Other threads may go on using the device meanwhile.
            recording = torch.cuda.graph(graph, stream=torch.cuda.Stream(self._device), capture_error_mode="relaxed")
            with torch.cuda.device(self._device), recording:
                self._recorded = fixed, graph, step(fixed, virials)
        fixed, graph, results = self._recorded
        for x, room in _arrays(placed, fixed)[: 2 if placed.pairs is self._pairs else None]:
            room[: len(x)].copy_(arrays.tensor(x))
        self._pairs = placed.pairs
        graph.replay()
        return results

    def _padded(self, placed: Placed) -> Placed:
        def room(x: arrays.Array, spare: bool) -> Tensor:
            length = int(ROOM * len(x)) + 128 if spare else len(x)
            return arrays.tensor(x, self._device).new_zeros(length, *x.shape[1:])

        pairs = Pairs(
            room(placed.pairs.listed, False), room(placed.pairs.others, True), room(placed.pairs.images, True)
        )
        return Placed(pairs, room(placed.points, False), room(placed.shifts, True), room(placed.species, False))


def _arrays(*both: Placed) -> list[tuple[arrays.Array, Tensor]]:
    """Their arrays side by side. Only the first two change while the pairs stay."""
    return list(zip(*((p.points, p.shifts, p.species, p.pairs.listed, p.pairs.others, p.pairs.images) for p in both)))
