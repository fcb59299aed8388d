"""GVP and GVPConv on untrained weights: their equations, their symmetries and their gradients at zero."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from torch.testing import assert_close

from egnn_calc.errors import InputError
from egnn_calc.nn import GVP, GVPConv, complete_edges

quick = settings(max_examples=20, derandomize=True, deadline=None)
seeds, signs = st.integers(0, 2**31), st.sampled_from([1, -1])
VARIANTS = {
    "sigmoid": {},
    "floor": {"vector_activation": lambda norm: norm.clamp(min=0.5)},
    "gate": {"gate": True},
}
variants = st.sampled_from(list(VARIANTS))


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def orthogonal(determinant):
    Q = torch.linalg.qr(randn(3, 3)).Q
    return Q * determinant * Q.det().sign()


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_perceptron_matches_its_equations_in_numpy(variant):
    torch.manual_seed(0)
    gvp, s, V = GVP((3, 2), (6, 5), **VARIANTS[variant]).double(), randn(3), randn(2, 3)
    p = {name: value.numpy() for name, value in gvp.state_dict().items()}
    V_h = p["W_h"] @ V.numpy()
    V_mu = p["W_mu"] @ V_h
    s_m = p["W_m.weight"] @ np.r_[s.numpy(), np.linalg.norm(V_h, axis=1)] + p["W_m.bias"]
    norms = np.linalg.norm(V_mu, axis=1)
    if variant == "gate":
        scale = expit(p["W_g.weight"] @ s_m + p["W_g.bias"])
    else:
        scale = expit(norms) if variant == "sigmoid" else np.maximum(0.5, norms)
    assert_close(gvp(s, V), (torch.tensor(np.maximum(s_m, 0)), torch.tensor(scale[:, None] * V_mu)))


@quick
@given(seeds, variants, signs, st.integers(0, 3), st.integers(1, 4), st.integers(0, 4))
def test_the_perceptron_follows_rotations_and_reflections(seed, variant, determinant, scalars, channels, outputs):
    torch.manual_seed(seed)
    gvp = GVP((scalars, channels), (5, outputs), **VARIANTS[variant]).double()
    s, V, Q = randn(2, 3, scalars), randn(2, 3, channels, 3), orthogonal(determinant)
    s1, V1 = gvp(s, V)
    assert_close(gvp(s, V @ Q), (s1, V1 @ Q))


@quick
@given(seeds, variants, signs, st.integers(1, 6), st.integers(0, 3), st.booleans())
def test_the_graph_layer_is_equivariant_with_dropout_on_or_nodes_renumbered(seed, variant, sign, n, C, training):
    torch.manual_seed(seed)
    layer = GVPConv((5, C), (2, 1), dropout=0.4, **VARIANTS[variant]).double().train(training)
    edges = complete_edges(n)[:, torch.rand(n * (n - 1)) < 0.7]
    s, V, edge_s, edge_V = randn(n, 5), randn(n, C, 3), randn(edges.shape[1], 2), randn(edges.shape[1], 1, 3)
    # Dropout's draws go by node number, so only without it can the nodes be renumbered.
    Q, order = orthogonal(sign), torch.arange(n) if training else torch.randperm(n)
    torch.manual_seed(0)
    s1, V1 = layer(s, V, edges, edge_s, edge_V)
    torch.manual_seed(0)
    assert_close(layer(s[order], V[order] @ Q, order.argsort()[edges], edge_s, edge_V @ Q), (s1[order], V1[order] @ Q))


def test_the_graph_layer_matches_its_equations_written_node_by_node():
    torch.manual_seed(0)
    layer = GVPConv((5, 3), (2, 1)).double().eval()
    edges = torch.tensor([[1, 2, 3, 0, 1], [0, 0, 0, 1, 2]])
    s, V, edge_s, edge_V = randn(4, 5), randn(4, 3, 3), randn(5, 2), randn(5, 1, 3)

    def through(gvps, *h):
        for gvp in gvps:
            h = gvp(*h)
        return h

    def normalised(s, V):
        return (s - s.mean()) / (s.var(correction=0) + 1e-5).sqrt(), V / V.norm(dim=1).square().mean().sqrt()

    assert len(layer.message) == 3
    for i, actual in enumerate(zip(*layer(s, V, edges, edge_s, edge_V))):
        incoming = [(k, j) for k, (j, receiver) in enumerate(edges.T) if receiver == i]
        messages = [
            through(layer.message, torch.cat([s[j], edge_s[k]]), torch.cat([V[j], edge_V[k]])) for k, j in incoming
        ]
        h = normalised(*(own + sum(m[part] / len(messages) for m in messages) for part, own in enumerate((s[i], V[i]))))
        assert_close(actual, normalised(*(a + b for a, b in zip(h, through(layer.feed_forward, *h)))))


def test_dropout_reaches_the_vectors_while_training():
    torch.manual_seed(0)
    # With no edges, and the scalars kept out of the vectors by σ⁺, only the vectors' own dropout can change them.
    layer = GVPConv((2, 4), (0, 0), dropout=0.5).double()
    arguments = randn(8, 2), randn(8, 4, 3), complete_edges(0), randn(0, 0), randn(0, 0, 3)
    assert not torch.allclose(layer.train()(*arguments)[1], layer.eval()(*arguments)[1])


@pytest.mark.parametrize("variant", VARIANTS)
def test_zero_vectors_stay_zero_and_have_finite_gradients(variant):
    torch.manual_seed(0)
    layer = GVPConv((5, 3), (2, 1), **VARIANTS[variant])
    V, edge_V = torch.zeros(3, 3, 3, requires_grad=True), torch.zeros(6, 1, 3, requires_grad=True)
    s1, V1 = layer(torch.randn(3, 5), V, complete_edges(3), torch.randn(6, 2), edge_V)
    assert not V1.any()
    gradients = torch.autograd.grad(s1[:, 0].sum() + V1.sum(), [V, edge_V, *layer.parameters()])
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GVP(4, (4, 1)), "Pass a pair"),
        (lambda: GVP((4, 0), (4, 1)), "no direction"),
        (lambda: GVP((4, 2), (4, 1))(torch.zeros(7, 4), torch.zeros(7, 3, 2)), r"V .* \(7, 2, 3\)"),
        (lambda: GVP((4, 2), (4, 1))(torch.zeros(7, 5), torch.zeros(7, 2, 3)), r"s .* \(7, 4\)"),
        (lambda: GVPConv((4, 2), (1, 1), dropout=1.0), "probability"),
        (
            lambda: GVPConv((1, 1), (1, 1))(
                torch.zeros(2, 1), torch.zeros(2, 1, 3), complete_edges(2), torch.zeros(2, 1), torch.zeros(2, 3)
            ),
            r"edge_V .* \(2, 1, 3\)",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
