"""The energy's gradient along the edge vectors, by autograd: at once, or part by part to save memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import arrays
from ..arrays import Array
from ..graph import Graph
from ..kernels.shape import Shape, axes
from . import fused, model
from .ghosts import Ghosts, extended, folded_ends
from .weights import Weights


class Found(NamedTuple):
    energies: Tensor  # (N,)
    d_vectors: Tensor  # (3, E), the gradient of their sum
    uncertainty: Tensor | None  # (N,), if `spreads` were given


def at_once(weights: Weights, graph: Graph, spreads: Tensor | None = None, ghosts: Ghosts | None = None) -> Found:
    vectors = graph.vectors.detach().requires_grad_()
    energies, errors = _read(weights, graph, model.features(weights, graph.with_vectors(vectors), ghosts), spreads)
    return Found(energies.detach(), torch.autograd.grad(energies.sum(), vectors)[0], errors)


@dataclass(frozen=True)
class Part:
    atoms: Array  # (M,), the indices in the whole structure of the owned atoms, then of the halo
    graph: Graph

    @property
    def owned(self) -> Array:
        return self.atoms[: self.graph.owned]


@dataclass(frozen=True)
class Held:
    """A state between two layers, or its gradient. `ends` is wide, so it is kept once and not with every halo."""

    own: dict[int, tuple[Tensor, Tensor | None]]  # each part's h and V
    ends: Array  # of the whole structure

    def of(self, n: int, rows: Array) -> model.State:
        h, V = self.own[n]
        return h, V, fused.embed(arrays.tensor(self.ends), arrays.tensor(rows)).to(h.device)


def entering(weights: Weights, held: Sequence[Held], n: int, part: Part) -> model.State:
    """The state of part n after as many layers as are held."""
    return held[-1].of(n, part.atoms) if held else model.first_state(weights, part.graph)


def before_last_layer(
    weights: Weights, parts: Sequence[Part], seen: Sequence[Tensor], ghosts: Ghosts | None = None
) -> list[Held]:
    """The state after each other layer. `seen` holds the parts' levelled edge vectors."""
    atoms, held = sum(part.graph.owned for part in parts), list[Held]()
    for layer in weights.layers[:-1]:
        own, whole = {}, _no_ends(atoms, layer.shape, seen[0])
        for n, part in enumerate(parts):
            h, V, ends = model.advance(layer, part.graph, seen[n], entering(weights, held, n, part))
            own[n] = h, V
            arrays.add_rows(whole, part.owned, arrays.view(ends))
        held.append(Held(own, extended(whole, ghosts)))
    return held


def in_parts(
    weights: Weights, parts: Sequence[Part], atoms: int, spreads: Tensor | None = None, ghosts: Ghosts | None = None
) -> Iterator[Found]:
    """What `at_once` gives, for each part of a structure with this many atoms. Only one part's tapes exist at a time.

    Every layer but the last first runs forward over all parts. Then each layer, from the last down, runs forward again
    and backward. Between layers the parts exchange `ends`, and on the way back its gradient.
    """
    graphs = [part.graph for part in parts]
    ops = model.operations(graphs[0])
    vectors = [graph.vectors.detach().requires_grad_() for graph in graphs]
    seen, guards = zip(*(ops.core(graph.with_vectors(r), weights) for graph, r in zip(graphs, vectors)))

    held = before_last_layer(weights, parts, [r.detach() for r in seen], ghosts)

    energies, errors, d_guards = [], [], []
    d_seen: list[list[Tensor]] = [[] for _ in parts]
    d_after: Held | None = None
    for layer in reversed(weights.layers):
        d_before = Held({}, _no_ends(atoms if held else 0, layer.edge_shape, seen[0]))
        for n, part in enumerate(parts):
            state, r = entering(weights, held, n, part), _leaf(seen[n])
            inputs = [r, *map(_leaf, state)] if held else [r]  # the first state is constant
            h, _, ends = outputs = model.advance(layer, part.graph, r, tuple(inputs[1:]) or state)  # type: ignore[arg-type]
            if d_after is None:
                own_guards = _leaf(guards[n])
                energy, error = _read(weights, part.graph, (h, ends, own_guards), spreads)
                *gradients, d_own_guards = torch.autograd.grad(energy.sum(), [*inputs, own_guards])
                energies.append(energy.detach())
                errors.append(error)
                d_guards.append(d_own_guards)
            else:
                gradients = list(torch.autograd.grad(outputs, inputs, d_after.of(n, part.owned)))  # type: ignore[arg-type]
                del d_after.own[n]
            d_seen[n].append(gradients[0])
            if held:
                d_before.own[n] = gradients[1], gradients[2]
                arrays.add_rows(d_before.ends, part.atoms, arrays.view(gradients[3]))
                del held[-1].own[n]
        if held:
            held.pop()
            d_after = Held(d_before.own, folded_ends(d_before.ends, ghosts))

    for n, graph in enumerate(graphs):
        total = fused.add(d_seen.pop(0)) if graph.fused else sum(d_seen.pop(0))
        (d_vectors,) = torch.autograd.grad([seen[n], guards[n]], vectors[n], [total, d_guards[n]])  # type: ignore[list-item]
        yield Found(energies[n], d_vectors, errors[n])


def _read(
    weights: Weights, graph: Graph, features: model.Features, spreads: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    ops = model.operations(graph)
    errors = None if spreads is None else ops.uncertainty(graph, *features, spreads, weights)
    return ops.readout(graph, *features, weights), errors


def _leaf(x: Tensor | None) -> Tensor:
    assert x is not None
    return x.detach().requires_grad_()


def _no_ends(atoms: int, shape: Shape, like: Tensor) -> Array:
    return arrays.zeros((atoms, axes(shape)["ends"]), like.dtype, like.device)
