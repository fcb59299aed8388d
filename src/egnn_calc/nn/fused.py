"""The operations of `plain` on fused kernels: float32, on the CPU or a GPU, with first derivatives only.

Outside training, none of them calls torch on a CPU array that grows with the atoms. torch would wake its own threads,
which spin against the kernels'.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from ..graph import Graph
from ..kernels import buffers
from ..kernels import core as core_kernels
from ..kernels import moments as moments_kernels
from ..kernels import readout as readout_kernels
from ..kernels import update as update_kernels
from .weights import Layer, Weights


def core(graph: Graph, weights: Weights) -> tuple[Tensor, Tensor]:
    return _Core.apply(graph.vectors, weights.pairs, graph, weights.shape)


def share(x: Tensor, count: int) -> tuple[Tensor, ...]:
    return _Share.apply(x, count)


def embed(table: Tensor, species: Tensor) -> Tensor:
    if table.requires_grad or not table.is_cpu:
        return table.index_select(0, species)
    out = buffers.empty((species.shape[0], table.shape[1]), table.dtype)
    np.take(table.numpy(), species.numpy(), axis=0, out=out.numpy(), mode="clip")  # "raise" would copy
    return out


def moments(graph: Graph, vectors: Tensor, ends: Tensor, layer: Layer) -> Tensor:
    return _Moments.apply(vectors, ends, layer.table, graph, layer.edge_shape)


def update(A: Tensor, h: Tensor, V: Tensor | None, layer: Layer) -> tuple[Tensor, Tensor | None, Tensor]:
    return _Update.apply(A, h, V, *layer.matrices, layer)


def readout(graph: Graph, h: Tensor, ends: Tensor, guards: Tensor, weights: Weights) -> Tensor:
    return _Readout.apply(h, ends, guards, weights.readout, weights.limits, graph.species, weights.shape)


def uncertainty(graph: Graph, h: Tensor, ends: Tensor, guards: Tensor, spreads: Tensor, weights: Weights) -> Tensor:
    return readout_kernels.uncertainty(weights.shape, h, ends, guards, spreads, graph.species)[0]


def _unwanted(context: Any, *gradients: str) -> tuple[str, ...]:
    """Of the gradients of the leading inputs, those that nothing asks for."""
    if torch.is_grad_enabled():
        raise RuntimeError("The fused kernels have no second derivatives. Use float64, which runs in plain torch.")
    return tuple(name for name, needed in zip(gradients, context.needs_input_grad) if not needed)


def _require_constant(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad:
        raise RuntimeError(f"The fused kernels have no gradient for `{name}`, which is not trained.")


class _Core(Function):
    @staticmethod
    def forward(context: Any, vectors: Tensor, pairs: Tensor, graph: Graph, shape: Any) -> Any:
        _require_constant("pairs", pairs)
        context.shape, inputs = shape, (vectors, pairs, graph.species, graph.spans, graph.senders)
        context.save_for_backward(*inputs)
        return tuple(core_kernels.forward(shape, *inputs))

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> Any:
        _unwanted(context)
        return *core_kernels.backward(context.shape, *context.saved_tensors, *upstream), None, None, None


class _Share(Function):
    @staticmethod
    def forward(context: Any, x: Tensor, count: int) -> Any:
        return tuple(x.detach() for _ in range(count))

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> Any:
        _unwanted(context)
        return add(upstream), None


def add(tensors: Sequence[Tensor]) -> Tensor:
    """The sum, which on the CPU takes this thread alone."""
    total = tensors[0]
    if not total.is_cpu:
        return sum(tensors[1:], total)
    for tensor in tensors[1:]:
        out = buffers.empty(tuple(total.shape), total.dtype)
        np.add(total.numpy(), tensor.numpy(), out=out.numpy())
        total = out
    return total


class _Moments(Function):
    @staticmethod
    def forward(context: Any, vectors: Tensor, ends: Tensor, table: Tensor, graph: Graph, shape: Any) -> Any:
        context.shape, inputs = shape, (vectors, ends, table, graph.spans, graph.senders)
        context.save_for_backward(*inputs)
        return moments_kernels.forward(shape, *inputs)[0]

    @staticmethod
    def backward(context: Any, d_A: Tensor) -> Any:
        without = _unwanted(context, "d_vectors", "d_ends", "d_table")
        return *moments_kernels.backward(context.shape, *context.saved_tensors, d_A, without=without), None, None


class _Update(Function):
    @staticmethod
    def forward(context: Any, *inputs: Any) -> Any:
        *tensors, layer = inputs
        without: tuple[str, ...] = () if any(context.needs_input_grad[3:]) else ("weight_tape",)
        without += ("new_V",) if layer.gates is None else ()
        h, V, ends, *tapes = update_kernels.forward(layer.shape, *tensors, without=without)
        context.layer = layer
        context.save_for_backward(*tapes)
        return h, V, ends

    @staticmethod
    def backward(context: Any, *upstream: Tensor | None) -> Any:
        without = _unwanted(context, *update_kernels.backward.outputs)
        inputs = *context.saved_tensors, *context.layer.transposed, *upstream
        return *update_kernels.backward(context.layer.shape, *inputs, without=without), None


class _Readout(Function):
    @staticmethod
    def forward(context: Any, *inputs: Any) -> Any:
        *tensors, context.shape = inputs
        _require_constant("limits", tensors[4])
        context.save_for_backward(*tensors)
        return readout_kernels.forward(context.shape, *tensors)[0]

    @staticmethod
    def backward(context: Any, d_energies: Tensor) -> Any:
        without = tuple({"d_weight"}.intersection(_unwanted(context, *readout_kernels.backward.outputs)))
        gradients = readout_kernels.backward(context.shape, *context.saved_tensors, d_energies, without=without)
        return *gradients, None, None, None
