"""An energy model made of published EGNN layers alone, to compare the default model with.

The layers move the atoms as they go, and every edge is weighted by a smooth cutoff. The guards on either side, that is
the repulsion, the bound and the lone-atom limit, are the default model's.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.func import functional_call

from ..graph import Graph
from ..kernels.shape import Shape
from . import plain
from .egnn import EGNNLayer
from .model import BASIS, Features, Model, Parameters, features, operations
from .weights import Weights


@dataclass(frozen=True)
class ClassicWeights(Weights):
    parameters: Parameters

    def trained(self) -> list[Tensor]:
        return [self.readout, *(p for name, p in self.parameters.items() if name != "readout")]


@features.register
def classic_features(weights: ClassicWeights, graph: Graph, ghosts: None = None) -> Features:
    ops, p, layer = operations(graph), weights.parameters, _layer(weights.shape)
    vectors, guards = ops.core(graph, weights)
    squared = vectors.square().sum(0)
    basis = torch.cos(torch.pi * torch.arange(1, BASIS + 1).to(squared) * squared.sqrt()[:, None])
    edges = {"edge_weight": (1 - squared).clamp(min=0) ** 3, "edge_shift": vectors.T}
    edge_index = torch.stack([graph.senders.long(), graph.receivers])
    h, x = p["embedding"][graph.species], vectors.new_zeros(graph.owned, 3)  # x is how far each atom has moved
    for n in range(weights.shape.layers):
        own = {name: p[name][n].view_as(like) for name, like in layer.named_parameters()}
        h, x, _ = functional_call(layer, own, (h, x, edge_index, basis), edges)
    return h, plain.linear(h, p["head"]), guards


def _layer(shape: Shape) -> EGNNLayer:
    """A layer without weights of its own."""
    with torch.device("meta"):
        return EGNNLayer(shape.scalars, edge_features=BASIS)


class ClassicModel(Model):
    kind = "classic"
    sizes = {  # noqa: RUF012
        name: Shape(degree=1, channels=16, scalars=scalars, layers=4)
        for name, scalars in [("small", 32), ("medium", 64), ("large", 128), ("huge", 192)]
    }
    divisible = False  # coordinates cross the edges too

    @staticmethod
    def parameter_shapes(shape: Shape, elements: int) -> dict[str, tuple[int, ...]]:
        F, hidden = shape.scalars, 2 * shape.channels
        stacks = {name: (shape.layers, *torch.atleast_2d(p).shape) for name, p in _layer(shape).named_parameters()}
        return {"embedding": (elements, F), **stacks, "head": (F + 1, hidden), "readout": (1, F + hidden)}

    @classmethod
    def initial_parameters(cls, shape: Shape, elements: int, seed: int) -> Parameters:
        parameters = cls._normal(shape, elements, seed)
        for name, parameter in parameters.items():
            if name != "embedding":
                parameter *= (3 * parameter.shape[-1]) ** -0.5
        parameters["phi_x.2.weight"] *= 0.01  # the first moves must be small
        return parameters

    def prepare(self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> Weights:
        p = {name: tensor.to(device, dtype) for name, tensor in self.parameters.items()}
        pairs, limits = (x.to(device, dtype) for x in self._guards)
        readout, embedding = p["readout"][0] * self.calibration.scale, p["embedding"]
        return ClassicWeights(self.shape, pairs, embedding, embedding[:, :0], (), readout, limits, p)
