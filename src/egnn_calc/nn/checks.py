"""Checks of the tensors that users hand to the layers, where torch would broadcast silently or fail obscurely."""

import torch
from torch import Tensor

from egnn_calc.errors import InputError


def check_shape(name: str, tensor: Tensor | None, *shape: int | str) -> None:
    """Require a tensor of this shape. An axis given by name, such as "N", may have any length."""
    if not isinstance(tensor, Tensor):
        found = f"it is {'missing' if tensor is None else 'of type ' + type(tensor).__name__}"
    elif tensor.ndim != len(shape) or any(isinstance(n, int) and n != m for n, m in zip(shape, tensor.shape)):
        found = f"it has shape {tuple(tensor.shape)}"
    else:
        return
    raise InputError(f"Pass {name} as a torch tensor of shape ({', '.join(map(str, shape))}); {found}.")


def check_edges(edge_index: Tensor, nodes: int) -> None:
    """Require a (2, E) tensor of int64 node numbers, each from 0 to nodes − 1."""
    check_shape("edge_index", edge_index, 2, "E")
    if edge_index.dtype != torch.int64:
        raise InputError(f"edge_index has dtype {edge_index.dtype}. Convert it with edge_index.long().")
    if edge_index.numel():
        low, high = map(int, edge_index.aminmax())
        if low < 0 or high >= nodes:
            raise InputError(
                f"edge_index names node {low if low < 0 else high}, but there are {nodes} nodes. "
                f"Number them from 0 to {nodes - 1}."
            )
