"""The E(n)-equivariant graph layer of Satorras, Hoogeboom and Welling (2021).

Messages see the coordinates only through squared distances, so they are invariant. Coordinates move only along
differences of coordinates, so they follow any rotation, reflection or translation, in any dimension.
"""

import torch
from torch import Tensor, nn

from egnn_calc.errors import InputError
from egnn_calc.nn.checks import check_edges, check_shape


class EGNNLayer(nn.Module):
    """One round of messages along the edges j → i:

        m_ij = φ_e(h_i, h_j, ‖x_i − x_j‖², e_ij)
        v_i ← φ_v(h_i) v_i + C_i Σ_j w_ij (x_i − x_j) φ_x(m_ij)        C_i = 1 / degree
        x_i ← x_i + v_i
        h_i ← h_i + φ_h(h_i, Σ_j w_ij m_ij)

    Each φ has two linear layers, SiLU, and `hidden` units (by default as many as `features`). The φ_v term exists
    only with `velocity=True`. The weights w_ij are 1 unless given.
    """

    def __init__(self, features: int, edge_features: int = 0, hidden: int | None = None, velocity: bool = False):
        super().__init__()
        hidden = features if hidden is None else hidden
        if min(features, hidden) < 1 or edge_features < 0:
            raise InputError(
                f"features={features}, hidden={hidden}, edge_features={edge_features}: "
                "make the first two at least 1, and the last at least 0."
            )
        self.features, self.edge_features = features, edge_features
        # φ_e's first linear layer is split by argument, so that its wide parts run once per node and not per edge.
        self.from_receiver = nn.Linear(features, hidden)
        self.from_sender = nn.Linear(features, hidden, bias=False)
        self.from_edge = nn.Linear(1 + edge_features, hidden, bias=False)
        self.phi_e = nn.Sequential(nn.SiLU(), nn.Linear(hidden, hidden), nn.SiLU())
        # Squared distances feed back into the coordinates, so a deep stack explodes unless its first moves are small.
        pull = nn.Linear(hidden, 1, bias=False)
        nn.init.normal_(pull.weight, std=0.01 / hidden**0.5)
        self.phi_x = nn.Sequential(nn.Linear(hidden, hidden), nn.SiLU(), pull)
        self.phi_h = nn.Sequential(nn.Linear(features + hidden, hidden), nn.SiLU(), nn.Linear(hidden, features))
        self.phi_v = nn.Sequential(nn.Linear(features, hidden), nn.SiLU(), nn.Linear(hidden, 1)) if velocity else None

    def forward(
        self,
        h: Tensor,
        x: Tensor,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        *,
        v: Tensor | None = None,
        edge_weight: Tensor | None = None,
        edge_shift: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The new h (N, features), x (N, D) and v (N, D), which is the step that x took.

        edge_index (2, E): senders j, then receivers i.
        edge_attr (E, edge_features): the invariants e_ij.
        v (N, D): velocities, for a layer made with `velocity=True`.
        edge_weight (E,): w_ij ≥ 0. An edge of weight 0 is as good as absent, and the output is twice differentiable
            in the weights, so a cutoff function here gives a smooth model.
        edge_shift (E, D): added to x_j, to place the sender in a periodic image.
        """
        self._check(h, x, edge_index, edge_attr, v, edge_weight, edge_shift)
        j, i = edge_index
        w = x.new_ones(len(i), 1) if edge_weight is None else edge_weight[:, None]

        def total(per_edge: Tensor) -> Tensor:
            return per_edge.new_zeros(len(x), per_edge.shape[1]).index_add(0, i, per_edge)

        r = x.index_select(0, i) - x.index_select(0, j)
        if edge_shift is not None:
            r = r - edge_shift
        e = r.square().sum(1, keepdim=True)
        if edge_attr is not None:
            e = torch.cat([e, edge_attr], dim=1)
        ends = self.from_receiver(h).index_select(0, i) + self.from_sender(h).index_select(0, j)
        m = self.phi_e(ends + self.from_edge(e))

        # The cubic changes no degree of 1 or more. Below that, it lets a node's last edge fade out: w / w would not.
        degree = total(w)
        step = total(r * (w * self.phi_x(m))) / (degree + (1 - degree).relu() ** 3)
        if self.phi_v is not None:
            step = step + self.phi_v(h) * v
        h = h + self.phi_h(torch.cat([h, total(m if edge_weight is None else w * m)], dim=1))
        return h, x + step, step

    def _check(
        self,
        h: Tensor,
        x: Tensor,
        edge_index: Tensor,
        edge_attr: Tensor | None,
        v: Tensor | None,
        edge_weight: Tensor | None,
        edge_shift: Tensor | None,
    ) -> None:
        check_shape("x", x, "N", "D")
        check_shape("h", h, len(x), self.features)
        check_edges(edge_index, len(x))
        edges = edge_index.shape[1]
        if self.edge_features or edge_attr is not None:
            check_shape(f"edge_attr (edge_features={self.edge_features})", edge_attr, edges, self.edge_features)
        if self.phi_v is not None:
            check_shape("v", v, *x.shape)
        elif v is not None:
            raise InputError("This layer takes no velocities. Make it with velocity=True, or leave v out.")
        if edge_weight is not None:
            check_shape("edge_weight", edge_weight, edges)
        if edge_shift is not None:
            check_shape("edge_shift", edge_shift, edges, x.shape[1])
