"""The ACMP equation, against closed forms and conservation laws."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import expm
from torch.testing import assert_close

from egnn_calc.acmp import Attention, dirichlet_energy, gcn_weights, integrate
from egnn_calc.errors import InputError
from egnn_calc.nn import complete_edges

quick = settings(max_examples=15, derandomize=True, deadline=None)
seeds, methods = st.integers(0, 2**31), st.sampled_from(["euler", "rk4", "dopri5"])
PAIR = torch.tensor([[-0.5], [0.5]], dtype=torch.float64)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def random_graph(seed, n, symmetric=False):
    """Edges (2, E), their weights (E,), and the same as a matrix A[i, j]."""
    torch.manual_seed(seed)
    A = (torch.rand(n, n, dtype=torch.float64) * (torch.rand(n, n) < 0.6)).fill_diagonal_(0)
    A = (A + A.T) / 2 if symmetric else A
    i, j = A.nonzero().T
    return torch.stack([j, i]), A[i, j], A


def double_well(x0, delta, t):
    return x0 / (x0**2 + (1 - x0**2) * torch.exp(torch.as_tensor(-2 * delta * t, dtype=torch.float64))).sqrt()


@quick
@given(seeds, st.integers(1, 7))
def test_without_the_well_each_channel_follows_the_matrix_exponential(seed, n):
    edges, a, A = random_graph(seed, n)
    x0, alpha, beta, times = randn(n, 2), [0.4, 1.3], 0.6 * torch.rand_like(a), [1.0, 1.3, 2.0]
    A[edges[1], edges[0]] -= beta
    L = (A - A.sum(1).diag()).numpy()
    expected = [[expm(alpha[c] * (t - 1) * L) @ x0[:, c].numpy() for c in range(2)] for t in times]
    x = integrate(x0, edges, a, times, alpha, beta)
    assert_close(x, torch.tensor(np.array(expected)).mT, atol=1e-5, rtol=1e-5)


@quick
@given(seeds)
def test_without_coupling_each_channel_follows_the_closed_form_of_the_double_well(seed):
    edges, a, _ = random_graph(seed, 4)
    x0, delta = 2 * randn(4, 3), torch.tensor([0.0, 0.5, 2.0], dtype=torch.float64)
    x = integrate(x0, edges, a, [0, 1.5], alpha=0.0, delta=delta)
    assert_close(x[-1], double_well(x0, delta, 1.5), atol=1e-5, rtol=1e-5)


def well_error(method, **options):
    # 0.37 is a multiple of no step used here, so interpolating to it would spoil the order.
    x = integrate(PAIR / 5, complete_edges(2), 0.0, [0, 0.37, 1], delta=1.0, method=method, **options)
    return (x[1] - double_well(PAIR / 5, 1.0, 0.37)).abs().max().item()


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("rk4", 4)])
def test_fixed_steps_converge_at_their_order(method, order):
    assert np.log2(well_error(method, step=0.04) / well_error(method, step=0.019)) == pytest.approx(order, abs=0.2)


def test_dopri5_meets_its_tolerance_at_the_cost_of_a_fifth_order_method():
    calls, errors = [], []

    def counted(x, edge_index):
        calls[-1] += 1
        return x.new_zeros(2)

    for tolerance in (1e-9, 1e-13):
        calls.append(0)
        x = integrate(PAIR, complete_edges(2), counted, [0, 3], delta=1.0, tolerance=tolerance)
        errors.append((x[-1] - double_well(PAIR, 1.0, 3)).abs().max().item())
        assert errors[-1] < 10 * tolerance
    assert np.log(errors[0] / errors[1]) / np.log(calls[1] / calls[0]) == pytest.approx(5, abs=0.6)


@quick
@given(seeds, methods, st.floats(0, 0.7))
def test_symmetric_weights_conserve_the_mean(seed, method, beta):
    edges, a, _ = random_graph(seed, 6, symmetric=True)
    x0 = randn(6, 2)
    assert_close(integrate(x0, edges, a, [0, 1], beta=beta, method=method, step=0.1)[-1].mean(0), x0.mean(0))


def test_a_repelling_pair_settles_where_the_well_balances_it():
    # With x₁ = −x₂ = x, the equation is x' = 2(β − a) x + δ x (1 − x²).
    x = integrate(PAIR, complete_edges(2), 1.0, [0, 10], beta=2.5, delta=1.0)
    assert_close(x[-1], torch.tensor([[-2.0], [2.0]], dtype=torch.float64), atol=1e-5, rtol=0)


def test_gradients_of_all_coefficients_match_finite_differences():
    edges, a, _ = random_graph(0, 3)
    inputs = [value.requires_grad_() for value in (randn(3, 2).tanh(), a, randn(2), a / 3, randn(2).sigmoid())]

    def final(x0, a, *coefficients):
        return integrate(x0, edges, a, [0, 0.2], *coefficients, method="rk4", step=0.1)[-1]

    assert torch.autograd.gradcheck(final, inputs)


@quick
@given(seeds, st.integers(1, 7))
def test_the_dirichlet_energy_is_the_quadratic_form_of_the_laplacian(seed, n):
    edges, a, A = random_graph(seed, n, symmetric=True)
    x = randn(3, n, 2)
    expected = 2 / n * torch.einsum("tic,ij,tjc->t", x, A.sum(1).diag() - A, x)
    assert_close(dirichlet_energy(x, edges, a), expected)
    assert_close(dirichlet_energy(x[0], edges, a), expected[0])


def test_gcn_weights_are_the_normalised_adjacency_with_self_loops():
    edges, _, A = random_graph(1, 7, symmetric=True)
    A = (A > 0).double() + torch.eye(7)
    root = A.sum(1).rsqrt().diag()
    assert_close(gcn_weights(edges, 7), (root @ A @ root)[edges[1], edges[0]])


@pytest.mark.parametrize("scale", [1, 1e5])
def test_attention_is_a_softmax_over_incoming_edges_even_for_huge_features(scale):
    edges, _, A = random_graph(2, 6)
    attention, x = Attention(3).double(), scale * randn(6, 3)
    p, q = attention.scores.weight @ x.T
    dense = torch.nn.functional.leaky_relu(p[:, None] + q, 0.2).masked_fill(A == 0, -torch.inf).softmax(1)
    assert_close(attention(x, edges), dense[edges[1], edges[0]])


def test_weights_given_as_a_function_follow_the_state():
    # With a = d², the distance obeys d' = −2 d³, so d = 1 / √(1 + 4t).
    x = integrate(PAIR, complete_edges(2), lambda x, e: (x[e[0]] - x[e[1]])[:, 0] ** 2, [0, 2])
    assert (x[-1, 1] - x[-1, 0]).item() == pytest.approx(1 / 3, abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("method", ["euler", "rk4", "dopri5"])
@pytest.mark.parametrize("cause", [{"beta": 50.0}, {"delta": -1.0}])
def test_divergence_is_an_error_and_never_nan(cause, method, dtype):
    with pytest.raises(InputError, match="diverged by t"):
        integrate(4 * PAIR.to(dtype), complete_edges(2), 0.0, [0, 10], method=method, tolerance=1e-3, **cause)


def test_a_step_too_long_for_the_well_is_named_even_when_it_is_the_last():
    with pytest.raises(InputError, match="take a step below 1"):
        integrate(100 * PAIR.float(), complete_edges(2), 0.0, [0, 1], delta=1.0, method="rk4", step=1.0)


def test_dopri5_brings_a_far_start_into_the_well_in_float32():
    x = integrate(1e5 * PAIR.float(), complete_edges(2), 0.0, [0, 1], delta=1.0)
    assert_close(x[-1], double_well(1e5 * PAIR, 1.0, 1).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x0": PAIR[:, 0]}, r"\(N, D\)"),
        ({"x0": PAIR.long()}, "float32 or float64"),
        ({"x0": PAIR * torch.nan}, "finite"),
        ({"edge_index": complete_edges(3)}, "names node 2"),
        ({"weights": torch.ones(3)}, "one per edge"),
        ({"weights": lambda x, e: x}, "the weights"),
        ({"alpha": [1.0, 2.0]}, "one per channel"),
        ({"beta": float("nan")}, "beta holds NaN"),
        ({"times": 5.0}, r"\[0.0, 5.0\]"),
        ({"times": [0, 1, 1]}, "strictly increasing"),
        ({"method": "dopri"}, "Did you mean 'dopri5'"),
        ({"step": 0}, "positive"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(InputError, match=message):
        integrate(**{"x0": PAIR, "edge_index": complete_edges(2), "weights": 1.0, "times": [0, 1]} | changes)
