"""The model's operations in plain torch.

These are the specification of the kernels and the tests' oracle. They also serve float64, second derivatives and
devices without kernels. `fused` has the same functions.
"""

import torch
from torch import Tensor

from ..graph import Graph
from ..kernels import formulas
from ..kernels.harmonics import degrees, gaunt, harmonics, norms, of_degree
from .weights import Layer, Weights


def core(graph: Graph, weights: Weights) -> tuple[Tensor, Tensor]:
    """The edge vectors with short distances levelled (3, E), and each atom's crowding, pinch and repulsion (N, 3)."""
    pair = weights.pairs[graph.species[graph.receivers], graph.species[graph.senders]].T
    squared = graph.vectors.square().sum(0)
    d = squared.sqrt()
    guards = torch.stack(
        [formulas.nearness(squared), formulas.pinch(d, pair[3]), formulas.repulsion(d, *pair[:3])], dim=1
    )
    return graph.vectors * (formulas.levelled(d, pair[0]) / d), _sum_over_edges(graph, guards)


def share(x: Tensor, count: int) -> tuple[Tensor, ...]:
    """x, for several users."""
    return (x,) * count


def embed(table: Tensor, species: Tensor) -> Tensor:
    return table[species]


def moments(graph: Graph, vectors: Tensor, ends: Tensor, layer: Layer) -> Tensor:
    """A_i[s] = Σ_j silu((a_i + b_j) · Y + R_gate(d_ij)) · R_l(d_ij) · Y_s, as (N, S, C). `ends` is [a, b]."""
    L, intervals = layer.shape.degree, layer.shape.intervals
    d = vectors.square().sum(0).sqrt()
    position = (d * intervals).clamp(max=intervals)
    knot = position.detach().nan_to_num().long().clamp(max=intervals - 1)
    R = sum(w[:, None, None] * layer.table[knot + n] for n, w in enumerate(formulas.spline_weights(position - knot)))
    a, b = ends.unflatten(1, (2, -1, layer.shape.channels)).unbind(1)
    Y = torch.stack(harmonics(L, *(vectors / d)), dim=1)[:, :, None]
    along = ((a[graph.receivers] + b[graph.senders]) * Y[:, : a.shape[1]]).sum(1)
    g = formulas.silu(along + R[:, -1])  # type: ignore[index]
    return _sum_over_edges(graph, (g[:, None] * R)[:, degrees(L)] * Y)


def update(A: Tensor, h: Tensor, V: Tensor | None, layer: Layer) -> tuple[Tensor, Tensor | None, Tensor]:
    """The new scalars h (N, F), features V (N, S, C) and `ends` (N, 2 (G + 1)² C)."""
    L, C = layer.shape.degree, layer.shape.channels
    G = A.new_tensor(gaunt(L))
    first, for_U, for_W, *around = layer.mixes[:, degrees(L)]

    V = _mix(A, first) if V is None else V + _mix(A, first)
    for before, after in zip(around[::2], around[1::2]):
        V = V + _mix(torch.einsum("nic,njc,ijk->nkc", _mix(V, before), V, G), after)

    U, W = _mix(V, for_U), _mix(V, for_W)
    UW = U * W
    q = [UW[:, of_degree(l)].sum(1) * norm for l, norm in enumerate(norms(L).tolist())]
    z = formulas.silu(linear(torch.cat([h, formulas.squash(torch.cat([V[:, 0], *q], dim=1))], dim=1), layer.hidden))
    h = h + linear(z, layer.change)
    gated = None if layer.gates is None else V + linear(z, layer.gates).view(-1, L + 1, C)[:, degrees(L)] * W
    ends = linear(h, layer.ends)
    if gated is not None and layer.aims is not None:
        low = degrees(layer.shape.gate_degree)
        sides = torch.stack([_mix(gated[:, : len(low)], aim[low]) for aim in layer.aims], dim=1)
        ends = torch.cat([sides[:, :, :1] + ends.view(-1, 2, 1, C), sides[:, :, 1:]], dim=2).flatten(1)
    return h, gated, ends


def readout(graph: Graph, h: Tensor, ends: Tensor, guards: Tensor, weights: Weights) -> Tensor:
    """Each atom's energy above a lone atom's (N,)."""
    learned = last_layer(h, ends) @ weights.readout
    crowding, pinched, repulsion = guards.T
    return formulas.atom_energy(learned, crowding, pinched, *weights.limits[graph.species[: graph.owned]].T) + repulsion


def uncertainty(graph: Graph, h: Tensor, ends: Tensor, guards: Tensor, spreads: Tensor, weights: Weights) -> Tensor:
    """Each atom's expected force error (N,), without a gradient. An atom with no neighbours has no force to err in."""
    lengths = whitened(last_layer(h, ends).detach(), graph.species[: graph.owned], spreads).norm(dim=1)
    return lengths * (guards[:, 0] > 0)


def last_layer(h: Tensor, ends: Tensor) -> Tensor:
    """(N, F + 2C): what the learned energy is linear in."""
    return torch.cat([h, formulas.silu(ends)], dim=1)


def whitened(x: Tensor, species: Tensor, spreads: Tensor) -> Tensor:
    """How each row deviates from the training atoms of its element."""
    out = torch.empty_like(x)
    for z in species.unique().tolist():
        out[species == z] = (x[species == z] - spreads[z, -1]) @ spreads[z, :-1]
    return out


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """The weight's last row is the bias."""
    return x @ weight[..., :-1, :] + weight[..., -1:, :]


def _mix(x: Tensor, matrices: Tensor) -> Tensor:
    return torch.einsum("nsc,scd->nsd", x, matrices)


def _sum_over_edges(graph: Graph, values: Tensor) -> Tensor:
    return values.new_zeros(graph.owned, *values.shape[1:]).index_add(0, graph.receivers, values)
