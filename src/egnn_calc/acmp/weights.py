"""The two published choices of the edge weights a_ij."""

import torch
from torch import Tensor, nn

from egnn_calc.nn.checks import check_edges, check_shape


def gcn_weights(edge_index: Tensor, nodes: int) -> Tensor:
    """a_ij = 1 / √(d_i d_j), shape (E,) in float64, where d counts a node's incoming edges and one self-loop."""
    check_edges(edge_index, nodes)
    j, i = edge_index
    d = 1 + i[i != j].bincount(minlength=nodes).double()
    return (d[i] * d[j]).rsqrt()


class Attention(nn.Module):
    """a_ij = softmax_j LeakyReLU(p · x_i + q · x_j) over the edges into i, with p and q learned."""

    def __init__(self, channels: int):
        super().__init__()
        self.scores = nn.Linear(channels, 2, bias=False)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        """x (N, channels) and edge_index (2, E) → (E,)."""
        check_shape("x", x, "N", self.scores.in_features)
        check_edges(edge_index, len(x))
        j, i = edge_index
        p, q = nn.functional.linear(x, self.scores.weight.to(x.dtype)).unbind(1)
        score = nn.functional.leaky_relu(p[i] + q[j], 0.2)
        highest = torch.zeros_like(p).scatter_reduce(0, i, score.detach(), "amax", include_self=False)
        share = (score - highest[i]).exp()
        return share / torch.zeros_like(p).index_add(0, i, share)[i]
