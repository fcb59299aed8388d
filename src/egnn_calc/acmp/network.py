"""A node classifier whose depth is the integration time of the ACMP equation."""

import math

import torch
from torch import Tensor, nn

from egnn_calc.acmp.equation import integrate
from egnn_calc.acmp.weights import Attention, gcn_weights
from egnn_calc.errors import InputError
from egnn_calc.nn.checks import check_edges, check_shape


class ACMPNet(nn.Module):
    """Encoder, ODE and read-out:

        x(0) = MLP(features);   x(T) by `integrate`;   logits = linear([x(0), x(T)])

    T is `time`; at 0 the graph plays no part and this is a plain MLP. α and δ are learned per channel, between 0 and
    twice their starting values `alpha` and `delta`, so `delta=0` turns the double well off. The weights are
    GCN-normalised, or learned with `attention=True`. Each node shares `beta` among its edges, β_ij = beta / degree_i:
    the same β on every edge would make the equation stiff at a hub. `method` and `step` are those of `integrate`.

    The read-out also sees x(0), because where neighbours differ in class a node's own features are the best evidence.
    """

    def __init__(
        self,
        features: int,
        classes: int,
        hidden: int = 64,
        time: float = 2.0,
        alpha: float = 1.0,
        beta: float = 0.0,
        delta: float = 0.5,
        attention: bool = False,
        dropout: float = 0.5,
        method: str = "euler",
        step: float = 0.1,
    ):
        super().__init__()
        if min(features, classes, hidden) < 1:
            raise InputError(f"features={features}, classes={classes}, hidden={hidden}: make each at least 1.")
        if not (0 <= time < math.inf and 0 <= dropout < 1):
            raise InputError(f"time is {time} and dropout is {dropout}. Pass a finite time ≥ 0, and 0 ≤ dropout < 1.")
        self.time, self.alpha, self.beta, self.delta, self.method, self.step = time, alpha, beta, delta, method, step
        self.embed = nn.Linear(features, hidden)
        # tanh starts every channel between the wells, where the cubic is not stiff.
        self.encode = nn.Sequential(nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, hidden), nn.Tanh())
        self.attention = Attention(hidden) if attention else None
        self.rates = nn.Parameter(torch.zeros(2, hidden))
        self.read_out = nn.Sequential(nn.Dropout(dropout), nn.Linear(2 * hidden, classes))

    def forward(self, features: Tensor, edge_index: Tensor) -> Tensor:
        """features (N, F), dense or sparse, and edge_index (2, E) → logits (N, classes)."""
        check_shape("features", features, "N", self.embed.in_features)
        nodes = features.shape[0]
        check_edges(edge_index, nodes)
        x = x0 = self.encode(self.embed(features))
        if self.time:
            weights = gcn_weights(edge_index, nodes) if self.attention is None else self.attention
            beta = self.beta / edge_index[1].bincount()[edge_index[1]].to(x.dtype)
            scale = 2 * self.rates.sigmoid()
            alpha, delta = self.alpha * scale[0], self.delta * scale[1]
            x = integrate(x0, edge_index, weights, [0, self.time], alpha, beta, delta, self.method, step=self.step)[-1]
        return self.read_out(torch.cat([x0, x], dim=1))
