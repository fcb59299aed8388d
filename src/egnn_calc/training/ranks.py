"""Data-parallel training: each process of `torch.distributed` takes its share of every batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from ..errors import InputError


@dataclass(frozen=True)
class Ranks:
    """By default one process on its own. All ranks hold the same frames and weights, and take the same steps."""

    own: int = 0
    count: int = 1
    group: Any = None

    @staticmethod
    def of_group() -> Ranks:
        if not distributed.is_initialized():
            raise InputError("Call torch.distributed.init_process_group before train(distributed=True).")
        group = distributed.new_group(backend="gloo")  # the sums lie on the host, where NCCL does not reach
        return Ranks(distributed.get_rank(), distributed.get_world_size(), group)

    def summed(self, gradients: list[Tensor], numbers: np.ndarray) -> tuple[list[Tensor], np.ndarray]:
        """Both, added over the ranks in one message."""
        if self.count == 1:
            return gradients, numbers
        flat = torch.cat([*(g.flatten() for g in gradients), torch.from_numpy(numbers).float().flatten()])
        distributed.all_reduce(flat, group=self.group)
        *parts, rest = flat.split([*(g.numel() for g in gradients), numbers.size])
        return [part.view(g.shape) for part, g in zip(parts, gradients)], rest.double().numpy().reshape(numbers.shape)

    def agreed(self, *numbers: float) -> list[float]:
        """The first rank's, for what clocks and a GPU's rounding would let differ."""
        shared = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.count > 1:
            distributed.broadcast(shared, 0, group=self.group)
        return shared.tolist()
