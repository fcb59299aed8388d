"""Tensors for kernels to write to.

The C library hands large freed blocks back to the system, and faulting their pages in again at the next step can
cost more than the arithmetic. So large blocks are kept here and used again once nothing refers to them.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

CPU = torch.device("cpu")
SMALL = 1 << 15  # bytes; the C library keeps smaller blocks itself
KEPT = 1 << 29  # bytes; when more than this lies idle, all of it is released

_idle: defaultdict[int, list[np.ndarray]] = defaultdict(list)


def maker(
    shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool = False, device: torch.device = CPU
) -> Callable[[], torch.Tensor]:
    """A function that gives a new tensor at each call."""
    needed = math.prod(shape) * dtype.itemsize
    if needed < SMALL or device != CPU:  # torch keeps a GPU's blocks itself
        return partial(torch.zeros if zeroed else torch.empty, shape, dtype=dtype, device=device)
    step = 1 << (needed.bit_length() - 3)  # four sizes to each doubling, so a changing edge count finds its block
    return partial(
        _reused, -(-needed // step) * step, shape, torch.empty(0, dtype=dtype, device=CPU).numpy().dtype, zeroed
    )


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return maker(shape, dtype)()


def _reused(size: int, shape: tuple[int, ...], dtype: np.dtype, zeroed: bool) -> torch.Tensor:
    try:
        block = _idle[size].pop()
    except IndexError:
        if sum(size * len(blocks) for size, blocks in list(_idle.items())) > KEPT:
            _idle.clear()
        block = np.empty(size + 64, np.uint8)
        block = block[-block.ctypes.data % 64 :]  # aligned to a cache line
    view = np.ndarray(shape, dtype, block)
    if zeroed:
        view.fill(0)  # torch would wake its own threads, which then spin against ours
    weakref.finalize(view, _keep, size, block).atexit = False
    return torch.from_numpy(view)


def _keep(size: int, block: np.ndarray) -> None:
    _idle[size].append(block)
