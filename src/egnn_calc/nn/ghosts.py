"""Atoms whose energies another process computes. Between layers, only the gate's b crosses to them and back."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from .. import arrays
from ..arrays import Array


class Ghosts(Protocol):
    """The structure's atoms from `owned` on. Every process must make the same calls in the same order."""

    owned: int

    def fetch(self, values: np.ndarray) -> np.ndarray:
        """From a row for each owned atom, the rows of the ghosts."""

    def deliver(self, values: np.ndarray) -> np.ndarray:
        """From a row for each ghost, the sum over each owned atom's ghosts, wherever they are."""


def extended(ends: Array, ghosts: Ghosts | None) -> Array:
    """The owned atoms' `ends`, followed by the ghosts'. A ghost receives nothing, so its a is left at zero."""
    if ghosts is None:
        return ends
    b = ghosts.fetch(arrays.host(ends[:, ends.shape[1] // 2 :]))
    return arrays.library(ends).concatenate([ends, arrays.beside(np.hstack([np.zeros_like(b), b]), ends)])


def folded(values: Array, ghosts: Ghosts | None, first: int = 0) -> Array:
    """The owned atoms' rows, with their ghosts' columns from `first` on added in place."""
    if ghosts is None:
        return values
    own = values[: ghosts.owned]
    own[:, first:] += arrays.beside(ghosts.deliver(arrays.host(values[ghosts.owned :, first:])), own)
    return own


def folded_ends(d_ends: Array, ghosts: Ghosts | None) -> Array:
    """The gradient of `extended`. Only b crosses back."""
    return folded(d_ends, ghosts, d_ends.shape[1] // 2)


class Exchange(torch.autograd.Function):
    """`extended` for autograd."""

    @staticmethod
    def forward(context: Any, ends: Tensor, ghosts: Ghosts) -> Any:
        context.ghosts = ghosts
        return arrays.tensor(extended(arrays.view(ends), ghosts), ends.device)

    @staticmethod
    def backward(context: Any, d_ends: Tensor) -> Any:
        own = folded_ends(arrays.view(d_ends), context.ghosts)
        return arrays.tensor(own, d_ends.device), None
