"""ACMPNet uses the graph: it learns what a plain MLP cannot."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from egnn_calc.acmp import ACMPNet
from egnn_calc.errors import InputError
from egnn_calc.nn import complete_edges


def held_out_accuracy(flip, **options):
    """Nodes 0 to 39 show their class. Each has a featureless partner of the same class or, with `flip`, the other."""
    torch.manual_seed(0)
    shown, partners = torch.arange(40) % 2, torch.arange(40, 80)
    y = torch.cat([shown, shown ^ flip])
    x = torch.cat([torch.eye(2)[shown], torch.zeros(40, 2)])
    edges = torch.stack([torch.arange(80), torch.cat([partners, partners - 40])])
    model = ACMPNet(2, 2, hidden=16, dropout=0.0, step=0.25, **options)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(50):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(x, edges)[:60], y[:60]).backward()
        optimiser.step()
    return (model(x, edges).argmax(1) == y)[60:].float().mean().item()


@pytest.mark.parametrize("options", [{"flip": 0}, {"flip": 0, "attention": True}, {"flip": 1, "beta": 1.0}])
def test_featureless_nodes_are_classified_from_their_neighbours(options):
    assert held_out_accuracy(time=1.0, **options) == 1


def test_at_time_zero_the_graph_plays_no_part():
    assert held_out_accuracy(flip=0, time=0.0) == 0.5


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.integers(1, 8), st.booleans())
def test_renumbering_the_nodes_or_storing_them_sparsely_changes_no_logit(seed, n, attention):
    torch.manual_seed(seed)
    model = ACMPNet(5, 3, hidden=8, time=0.5, beta=0.5, attention=attention).eval()
    x, edges, order = torch.randn(n, 5).relu(), complete_edges(n)[:, torch.rand(n * (n - 1)) < 0.5], torch.randperm(n)
    assert_close(model(x[order].to_sparse(), order.argsort()[edges]), model(x, edges)[order])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ACMPNet(5, 0), "classes=0"),
        (lambda: ACMPNet(5, 2, time=-1), "time is -1"),
        (lambda: ACMPNet(5, 2)(torch.zeros(3, 4), complete_edges(3)), r"features .* \(N, 5\)"),
        (lambda: ACMPNet(5, 2)(torch.zeros(3, 5), complete_edges(4)), "names node 3"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
