"""Arrays that lie where the work is done: torch's on a GPU, and numpy's for every other device.

On the CPU, torch would wake its own threads for a large array, and they then spin against the kernels'. Operators and
most functions are spelt alike in both libraries, and the rest are here.
"""

from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .kernels import buffers, cuda

type Array = Any


def library(x: Array) -> ModuleType:
    return torch if isinstance(x, Tensor) else np


def tensor(x: Array, device: torch.device | None = None) -> Tensor:
    """It shares the memory, unless that has to move to the given device."""
    x = x if isinstance(x, Tensor) else torch.from_numpy(x)
    return x if device is None or x.device == device else x.to(device)


def view(x: Tensor) -> Array:
    return x if cuda.serves(x.device) else host(x)


def host(x: Array) -> np.ndarray:
    return x.numpy(force=True) if isinstance(x, Tensor) else x


def beside(x: Array, other: Array) -> Array:
    return tensor(np.array(x), other.device) if isinstance(other, Tensor) and not isinstance(x, Tensor) else x


def same(kept: bytes | None, x: np.ndarray) -> bool:
    """Whether `kept` is `x.tobytes()`, without that copy, and only up to the first difference."""
    return kept is not None and len(kept) == x.nbytes and kept.startswith(np.ascontiguousarray(x).data)


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Array:
    return view(buffers.maker(shape, dtype, True, device if cuda.serves(device) else buffers.CPU)())


def indices(x: Array) -> Array:
    return x.int().contiguous() if isinstance(x, Tensor) else np.ascontiguousarray(x, np.int32)


def count_up(count: int, like: Array) -> Array:
    return library(like).arange(count, dtype=library(like).int32, device=like.device)


def repeat(x: Array, counts: Array) -> Array:
    return x.repeat_interleave(counts) if isinstance(x, Tensor) else np.repeat(x, counts)


def take(x: Array, rows: Array) -> Array:
    return x.index_select(0, rows) if isinstance(x, Tensor) else x.take(rows, axis=0)


def squares(x: Array) -> Array:
    """Each row's squared length."""
    return x.square().sum(1) if isinstance(x, Tensor) else np.einsum("ij,ij->i", x, x)


def add_rows(whole: Array, rows: Array, values: Array) -> None:
    """`whole[rows] += values` for distinct rows. In numpy it is three times faster to move each row as one item."""
    if isinstance(whole, Tensor):
        whole.index_add_(0, rows, values)
    else:
        row = np.dtype((np.void, whole.itemsize * whole.shape[1]))
        whole.view(row)[:, 0][rows] = (whole.take(rows, axis=0) + values).view(row)[:, 0]
