"""EGNNLayer on untrained weights: its equations, its symmetries and its smoothness."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from egnn_calc.errors import InputError
from egnn_calc.nn import EGNNLayer, complete_edges, cutoff_edges, nearest_edges

quick = settings(max_examples=25, derandomize=True, deadline=None)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def make_layer(seed=0, **options):
    """A layer whose coordinate update is of order one, so that an error in it shows."""
    torch.manual_seed(seed)
    layer = EGNNLayer(4, hidden=8, **options).double()
    torch.nn.init.normal_(layer.phi_x[-1].weight)
    return layer


def test_the_layer_matches_its_equations_written_edge_by_edge():
    layer = make_layer(edge_features=2, velocity=True)
    edges = torch.tensor([[1, 2, 3, 0, 1], [0, 0, 0, 1, 2]])
    h, x, v, e = randn(4, 4), randn(4, 3), randn(4, 3), randn(5, 2)
    first = torch.cat([layer.from_receiver.weight, layer.from_sender.weight, layer.from_edge.weight], dim=1)
    new_h, new_x, new_v = layer(h, x, edges, e, v=v)
    for i in range(4):
        incoming = [(j, e_ij) for (j, receiver), e_ij in zip(edges.T, e) if receiver == i]
        m_i, v_i = torch.zeros(8, dtype=torch.float64), layer.phi_v(h[i]) * v[i]
        for j, e_ij in incoming:
            arguments = torch.cat([h[i], h[j], (x[i] - x[j]).norm()[None] ** 2, e_ij])
            m_ij = layer.phi_e(first @ arguments + layer.from_receiver.bias)
            m_i, v_i = m_i + m_ij, v_i + (x[i] - x[j]) * layer.phi_x(m_ij) / len(incoming)
        assert_close((new_h[i], new_x[i], new_v[i]), (h[i] + layer.phi_h(torch.cat([h[i], m_i])), x[i] + v_i, v_i))


@quick
@given(st.integers(0, 2**31), st.integers(1, 7), st.integers(1, 5), st.booleans(), st.sampled_from([1, -1]))
def test_rotation_reflection_translation_and_permutation_together(seed, n, d, velocity, determinant):
    layer = make_layer(seed, edge_features=2, velocity=velocity)
    h, x, v = randn(n, 4), randn(n, d), randn(n, d)
    edges = complete_edges(n)[:, torch.rand(n * (n - 1)) < 0.7]
    e, w, shift = randn(edges.shape[1], 2), randn(edges.shape[1]).abs(), randn(edges.shape[1], d)
    Q, move, order = torch.linalg.qr(randn(d, d)).Q, randn(d), torch.randperm(n)
    Q[0] *= determinant * Q.det().sign()

    h1, x1, v1 = layer(h, x, edges, e, v=v if velocity else None, edge_weight=w, edge_shift=shift)
    v = v[order] @ Q if velocity else None
    moved = layer(h[order], x[order] @ Q + move, order.argsort()[edges], e, v=v, edge_weight=w, edge_shift=shift @ Q)
    assert_close(moved, (h1[order], x1[order] @ Q + move, v1[order] @ Q))


def test_renumbering_a_perfect_lattice_changes_no_output():
    layer = make_layer()
    x = torch.cartesian_prod(*[torch.arange(3.0).double()] * 3)
    h, order = randn(27, 4), torch.randperm(27)
    expected = [a[order] for a in layer(h, x, nearest_edges(x, 4))]
    assert_close(layer(h[order], x[order], nearest_edges(x[order], 4)), expected)


def test_gradients_at_coincident_points_match_finite_differences():
    layer = make_layer()
    h, x = randn(3, 4), torch.ones(3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: layer(h, x, complete_edges(3)), x)
    assert torch.autograd.gradgradcheck(lambda x: layer(h, x, complete_edges(3)), x)


def test_weights_of_zero_one_and_two_drop_keep_and_double_an_edge():
    layer = make_layer()
    h, x, edges = randn(4, 4), randn(4, 3), complete_edges(4)
    copies = torch.tensor([0, 0, 0, 1, 0, 0, 2, 1, 0, 1, 1, 1])
    assert_close(layer(h, x, edges, edge_weight=copies.double()), layer(h, x, edges.repeat_interleave(copies, dim=1)))


def test_a_cutoff_weight_keeps_outputs_and_gradients_continuous_as_the_last_edge_leaves():
    layer, h = make_layer(), randn(2, 4)

    def outputs(distance):
        x = torch.tensor([[0.0], [distance]], dtype=torch.float64, requires_grad=True)
        j, i = edges = cutoff_edges(x, 2.0)
        new_h, new_x, _ = layer(h, x, edges, edge_weight=(2 - (x[i] - x[j]).norm(dim=1)) ** 2)
        return new_h, new_x, torch.autograd.grad(new_h.sum() + new_x[0, 0], x)[0]

    assert_close(outputs(2 - 1e-8), outputs(2 + 1e-8), atol=1e-6, rtol=0)


def test_shifted_edges_of_a_periodic_cell_match_the_middle_of_a_long_chain():
    layer, h, x = make_layer(), randn(2, 4), torch.tensor([[0.0], [0.8]]).double()
    chain = torch.cat([x - 2, x, x + 2])
    expected = [a[2:4] for a in layer(h.repeat(3, 1), chain, cutoff_edges(chain, 1.5))]
    edges, shift = torch.tensor([[1, 1, 0, 0], [0, 0, 1, 1]]), torch.tensor([[0.0], [-2.0], [0.0], [2.0]]).double()
    assert_close(layer(h, x, edges, edge_shift=shift), expected)


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({}, {"h": torch.zeros(3, 5)}, r"h as a torch tensor of shape \(3, 4\)"),
        ({}, {"edge_index": complete_edges(3).T}, r"\(2, E\)"),
        ({}, {"edge_index": complete_edges(3).float()}, "long"),
        ({}, {"edge_index": complete_edges(3) - 1}, "names node -1"),
        ({}, {"v": torch.zeros(3, 2)}, "velocity=True"),
        ({}, {"edge_attr": torch.zeros(6, 1)}, "edge_features=0"),
        ({}, {"edge_weight": torch.zeros(6, 1)}, "edge_weight"),
        ({}, {"edge_shift": torch.zeros(2)}, "edge_shift"),
        ({"velocity": True}, {}, "Pass v .* missing"),
        ({"edge_features": 1}, {}, "edge_attr .* missing"),
        ({"hidden": 0}, {}, "hidden=0"),
    ],
)
def test_mistakes_are_named(options, changes, message):
    arguments = {"h": torch.zeros(3, 4), "x": torch.zeros(3, 2), "edge_index": complete_edges(3)}
    with pytest.raises(InputError, match=message):
        EGNNLayer(4, **options)(**arguments | changes)
