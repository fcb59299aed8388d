"""Geometric vector perceptrons, after Jing, Eismann, Suriana, Townshend and Dror (2021).

Features are pairs: scalars s (..., F) that a rotation or reflection leaves alone, and vectors V (..., C, 3) that
follow it. Vectors are only ever mixed across channels or scaled by invariants, and reach the scalars only through
their norms. Sizes are pairs (F, C) too, and C may be 0.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from egnn_calc.errors import InputError
from egnn_calc.nn.checks import check_edges, check_shape

type Activation = Callable[[Tensor], Tensor]

# Added to squared norms, because the norm has no gradient at the zero vector.
EPSILON = 1e-8


def _norms(V: Tensor) -> Tensor:
    """(..., C, 3) → (..., C)."""
    # Faster than a sum over so short an axis.
    x, y, z = V.square().unbind(-1)
    return (x + y + z + EPSILON).sqrt()


def _mix(weight: Tensor, V: Tensor) -> Tensor:
    """W V for W (C', C) and V (..., C, 3), as one wide matrix product: many products with 3 columns are slow."""
    wide = torch.kron(weight, torch.eye(3, dtype=weight.dtype, device=weight.device))
    return nn.functional.linear(V.flatten(-2), wide).unflatten(-1, (len(weight), 3))


def _matrix(rows: int, columns: int) -> nn.Parameter:
    """Weights that keep the size of the vectors that they mix."""
    return nn.Parameter(torch.randn(rows, columns) / max(columns, 1) ** 0.5)


class GVP(nn.Module):
    """The perceptron, from sizes `inputs` to sizes `outputs`:

        V_h = W_h V;   V_μ = W_μ V_h;   s_m = W_m [s, ‖V_h‖] + b;   s' = σ(s_m)
        V' = σ⁺(‖V_μ‖) ⊙ V_μ                  by default
        V' = sigmoid(W_g s_m + b_g) ⊙ V_μ     with `gate=True`, in place of σ⁺

    σ is `activation` and σ⁺ is `vector_activation`. None leaves s' = s_m, or V' = V_μ.
    """

    def __init__(
        self,
        inputs: tuple[int, int],
        outputs: tuple[int, int],
        activation: Activation | None = torch.relu,
        vector_activation: Activation | None = torch.sigmoid,
        gate: bool = False,
    ):
        super().__init__()
        _check_sizes("inputs", inputs, scalars=0)
        _check_sizes("outputs", outputs, scalars=1)
        if outputs[1] and not inputs[1]:
            raise InputError("Scalars have no direction to make vectors from. Give the inputs a vector channel.")
        self.inputs, self.activation, self.vector_activation = inputs, activation, vector_activation
        hidden = max(inputs[1], outputs[1])
        self.W_h = _matrix(hidden, inputs[1])
        self.W_mu = _matrix(outputs[1], hidden)
        self.W_m = nn.Linear(inputs[0] + hidden, outputs[0])
        self.W_g = nn.Linear(outputs[0], outputs[1]) if gate and outputs[1] else None

    def forward(self, s: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
        """s (..., F) and V (..., C, 3) → s' (..., F') and V' (..., C', 3)."""
        check_shape("s", s, *s.shape[:-1], self.inputs[0])
        check_shape("V", V, *s.shape[:-1], self.inputs[1], 3)
        V_h = _mix(self.W_h, V)
        V = _mix(self.W_mu, V_h)
        s = self.W_m(torch.cat([s, _norms(V_h)], dim=-1))
        if self.W_g is not None:
            V = self.W_g(s).sigmoid()[..., None] * V
        elif self.vector_activation is not None:
            V = self.vector_activation(_norms(V))[..., None] * V
        return (s if self.activation is None else self.activation(s)), V


class GVPConv(nn.Module):
    """The graph layer, for node features h = (s, V) of sizes `nodes` and edge features e of sizes `edges`:

        h_i ← LayerNorm(h_i + Dropout(Σ_j g([h_j, e_ji])) / degree)      g is three GVPs
        h_i ← LayerNorm(h_i + Dropout(f(h_i)))                           f is two GVPs

    Dropout drops whole vectors, and LayerNorm divides a node's vectors by their RMS norm, so both are equivariant.
    The last GVP of g and of f has no σ or σ⁺, so that an update can take either sign.
    """

    def __init__(
        self,
        nodes: tuple[int, int],
        edges: tuple[int, int],
        dropout: float = 0.1,
        activation: Activation = torch.relu,
        vector_activation: Activation = torch.sigmoid,
        gate: bool = False,
    ):
        super().__init__()
        _check_sizes("nodes", nodes, scalars=1)
        _check_sizes("edges", edges, scalars=0)
        if not 0 <= dropout < 1:
            raise InputError(f"dropout is {dropout}. Pass a probability, at least 0 and below 1.")
        self.nodes, self.edges = nodes, edges

        def chain(*sizes: tuple[int, int]) -> nn.ModuleList:
            inner = [GVP(a, b, activation, vector_activation, gate) for a, b in pairwise(sizes[:-1])]
            return nn.ModuleList([*inner, GVP(sizes[-2], sizes[-1], None, None, gate)])

        F, C = nodes
        self.message = chain((F + edges[0], C + edges[1]), nodes, nodes, nodes)
        self.feed_forward = chain(nodes, (4 * F, 2 * C), nodes)
        self.message_norm, self.feed_forward_norm = nn.LayerNorm(F), nn.LayerNorm(F)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, s: Tensor, V: Tensor, edge_index: Tensor, edge_s: Tensor, edge_V: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The new s (N, F) and V (N, C, 3).

        edge_index (2, E) holds senders j, then receivers i. The edges carry edge_s (E, F_e) and edge_V (E, C_e, 3).
        """
        check_shape("s", s, "N", self.nodes[0])
        check_shape("V", V, len(s), self.nodes[1], 3)
        check_edges(edge_index, len(s))
        j, i = edge_index
        check_shape("edge_s", edge_s, len(j), self.edges[0])
        check_shape("edge_V", edge_V, len(j), self.edges[1], 3)
        degree = i.bincount(minlength=len(s)).clamp(min=1)[:, None]

        def mean(per_edge: Tensor) -> Tensor:
            flat = per_edge.flatten(1)
            total = flat.new_zeros(len(degree), flat.shape[1]).index_add(0, i, flat)
            return (total / degree).unflatten(1, per_edge.shape[1:])

        ds = torch.cat([s.index_select(0, j), edge_s], dim=1)
        dV = torch.cat([V.index_select(0, j), edge_V], dim=1)
        for gvp in self.message:
            ds, dV = gvp(ds, dV)
        s, V = self._update(s, V, mean(ds), mean(dV), self.message_norm)

        ds, dV = s, V
        for gvp in self.feed_forward:
            ds, dV = gvp(ds, dV)
        return self._update(s, V, ds, dV, self.feed_forward_norm)

    def _update(self, s: Tensor, V: Tensor, ds: Tensor, dV: Tensor, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
        """LayerNorm(h + Dropout(dh))."""
        V = V + self.dropout(torch.ones_like(dV[..., :1])) * dV
        mean_square = V.square().sum((1, 2), keepdim=True) / max(V.shape[1], 1)
        return norm(s + self.dropout(ds)), V * (mean_square + EPSILON).rsqrt()


def _check_sizes(name: str, sizes: tuple[int, int], scalars: int) -> None:
    if not isinstance(sizes, tuple | list) or len(sizes) != 2 or sizes[0] < scalars or sizes[1] < 0:
        raise InputError(f"{name} is {sizes}. Pass a pair: {scalars} or more scalars, and 0 or more vector channels.")
