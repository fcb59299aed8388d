"""The energy model. `docs/model.md` gives its equations in the same symbols.

An edge's message is one invariant scalar per channel, as in EGNN. Each atom sums its neighbours' directions itself, and
every tensor product happens once per atom. `plain` defines the operations and `fused` runs them fast.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, singledispatch
from types import ModuleType
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, suggestion
from ..graph import Graph
from ..kernels.harmonics import norms
from ..kernels.shape import Shape, axes
from . import fused, plain
from .calibration import Calibration
from .ghosts import Exchange, Ghosts
from .weights import Layer, Weights

SIZES = {
    "small": Shape(degree=3, channels=16, scalars=32),
    "medium": Shape(degree=3, channels=32, scalars=64, gate_degree=2),
    "large": Shape(degree=4, channels=32, scalars=64, gate_degree=2),
    "huge": Shape(degree=3, channels=64, scalars=64, products=2, gate_degree=3),
}
BASIS, RADIAL_HIDDEN = 8, 32  # the widths of the network that fills the splines' tables

type Parameters = dict[str, Tensor]
# Scalars h (N, F), features V (N, S, C), and the gate's a and b (M, ends).
type State = tuple[Tensor, Tensor | None, Tensor]
# The inputs of the energy readout: the last h, the last gate terms a and b, and the guard terms.
type Features = tuple[Tensor, Tensor, Tensor]


def energies(weights: Weights, graph: Graph) -> Tensor:
    """Each atom's energy above that of a lone atom of its element, in eV."""
    return operations(graph).readout(graph, *features(weights, graph), weights)


@singledispatch
def features(weights: Weights, graph: Graph, ghosts: Ghosts | None = None) -> Features:
    ops = operations(graph)
    vectors, guards = ops.core(graph, weights)
    state = first_state(weights, graph)
    for layer, seen in zip(weights.layers, ops.share(vectors, len(weights.layers))):
        h, V, ends = advance(layer, graph, seen, state)
        state = h, V, ends if ghosts is None or layer is weights.layers[-1] else Exchange.apply(ends, ghosts)
    return h, ends, guards


def first_state(weights: Weights, graph: Graph) -> State:
    embed = operations(graph).embed
    return embed(weights.first_h, graph.species[: graph.owned]), None, embed(weights.first_ends, graph.species)


def advance(layer: Layer, graph: Graph, vectors: Tensor, state: State) -> State:
    """One layer. Of other atoms it needs only `ends`, so a part of a structure needs only that from its halo."""
    ops, (h, V, ends) = operations(graph), state
    A = ops.moments(graph, vectors, ends, layer)
    return ops.update(A, h, V, layer)


def operations(graph: Graph) -> ModuleType:
    return fused if graph.fused else plain


@dataclass(frozen=True, eq=False)
class Model:
    shape: Shape
    calibration: Calibration
    parameters: Parameters

    kind: ClassVar = "egnn"
    sizes: ClassVar = SIZES
    divisible: ClassVar[bool] = True  # a large structure can be evaluated in parts

    @classmethod
    def untrained(cls, size: str, calibration: Calibration, seed: int) -> Self:
        shape = cls.shape_of(size)
        return cls(shape, calibration, cls.initial_parameters(shape, len(calibration.elements), seed))

    @classmethod
    def shape_of(cls, size: str) -> Shape:
        if size not in cls.sizes:
            raise InputError(f"There is no size {size!r}. {suggestion(str(size), cls.sizes)}")
        return cls.sizes[size]

    @staticmethod
    def parameter_shapes(shape: Shape, elements: int) -> dict[str, tuple[int, ...]]:
        """Every parameter is a matrix or a stack of matrices. Those with a row of biases have it last."""
        L, C, F, layers, sizes = shape.degree, shape.channels, shape.scalars, shape.layers, axes(shape)
        return {
            "embedding": (elements, F + 2 * C),
            "radial_hidden": (layers, BASIS + 1, RADIAL_HIDDEN),
            "radial": (layers, RADIAL_HIDDEN + 1, (L + 2) * C),
            "mixes": (layers, sizes["mixes"], L + 1, C, C),
            "hidden": (layers, sizes["inputs"] + 1, F),
            "change": (layers, F + 1, F),
            "gates": (layers - 1, F + 1, sizes["gates"]),
            "ends": (layers, F + 1, 2 * C),
            "readout": (1, F + 2 * C),
        } | ({"aims": (layers - 1, 2, shape.gate_degree + 1, C, C)} if shape.gate_degree else {})

    @classmethod
    def initial_parameters(cls, shape: Shape, elements: int, seed: int) -> Parameters:
        """Inner values start small: the model is a polynomial of high degree, and training from large ones diverges."""
        p, C, F = cls._normal(shape, elements, seed), shape.channels, shape.scalars
        for name, parameter in p.items():
            inputs = parameter.shape[-1 if name == "readout" else -2]
            parameter *= {"embedding": 0.7, "mixes": inputs**-0.5}.get(name, (3 * inputs) ** -0.5)
        p["embedding"][:, F : F + C] += 1  # the edges' gates start open
        p["ends"][:-1, -1, :C] += 1
        p["mixes"][:, 4::2] *= 0.3  # the mixes after each product
        return p

    @classmethod
    def _normal(cls, shape: Shape, elements: int, seed: int) -> Parameters:
        generator = torch.Generator("cpu").manual_seed(seed)
        return {
            name: torch.randn(lengths, generator=generator, dtype=torch.float32, device="cpu")
            for name, lengths in cls.parameter_shapes(shape, elements).items()
        }

    def frozen(self) -> Self:
        """A copy that further training does not change."""
        return replace(self, parameters={name: p.detach().clone() for name, p in self.parameters.items()})

    def prepare(self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> Weights:
        """All that depends on the parameters alone. It is differentiable, and worth keeping while they stay fixed."""
        shape, F = self.shape, self.shape.scalars
        p = {name: tensor.to(device, dtype) for name, tensor in self.parameters.items()}
        basis, envelope, pairs, limits = (x.to(device, dtype) for x in (*self._knots, *self._guards))
        radial = plain.linear(torch.nn.functional.silu(plain.linear(basis, p["radial_hidden"])), p["radial"])
        tables = radial.unflatten(2, (shape.degree + 2, shape.channels)) * envelope
        flat, later = shape._replace(gate_degree=0), [shape] * (shape.layers - 1)
        scales = tables.new_tensor(norms(shape.gate_degree))[:, None, None]
        aims = p["aims"] * scales if shape.gate_degree else [None] * len(later)
        stacks = tables, p["mixes"], p["hidden"], p["change"], [*p["gates"], None], p["ends"], [*aims, None]
        first_h, first_ends = p["embedding"].split([F, 2 * shape.channels], dim=1)
        layers = tuple(Layer(*parts) for parts in zip([flat, *later], [*later, flat], *stacks))
        return Weights(shape, pairs, first_h, first_ends, layers, p["readout"][0] * self.calibration.scale, limits)

    @cached_property
    def _knots(self) -> tuple[Tensor, Tensor]:
        """A Bessel basis and an envelope at the splines' knots."""
        L, intervals = self.shape.degree, self.shape.intervals
        x = np.maximum(np.arange(intervals + 3) - 1, 0.01)[:, None] / intervals
        basis = 0.3 * np.sin(np.pi * np.arange(1, BASIS + 1) * x) / x
        envelope = np.ones((len(x), L + 2, 1))  # the gate's spline needs none
        envelope[:, :-1, 0] = 1.5 * (1 - x**2) ** 2 / math.sqrt(self.calibration.neighbours)
        envelope[-3:] = 0  # so each spline and its first two derivatives vanish at the cutoff
        return torch.from_numpy(basis), torch.from_numpy(envelope)

    @cached_property
    def _guards(self) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self.calibration.pairs()), torch.from_numpy(self.calibration.limits())
