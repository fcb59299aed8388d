"""Each kernel against its plain torch definition in float64, and the checks between callers and raw addresses."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import disordered, lively
from scipy.special import sph_harm_y

from egnn_calc.evaluation import Evaluator
from egnn_calc.kernels import cpu, harmonics, moments
from egnn_calc.kernels.shape import axes
from egnn_calc.nn import fused, model, plain
from egnn_calc.nn.model import SIZES


def awkward():
    """A partly filled last tile, more edges per atom than one group, pairs inside their reach, and a lone atom."""
    atoms = disordered(repeat=(2, 2, 1))[:-2]
    atoms.set_cell(atoms.cell * 0.7, scale_atoms=True)
    atoms.pbc = True, True, False
    atoms.positions[0, 2] = 40
    atoms.positions[1, 2] = -4.2
    return atoms


def random_like(x, seed):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(x.dtype)


def run(operation, size, dtype):
    """The outputs of one operation on seeded inputs, then the gradient for each input and parameter."""
    source = lively(size).model
    source = replace(source, calibration=replace(source.calibration, crowded=9.0, bonded=[1.0, 1.0, 9.0, 12.0, 12.0]))
    parameters = [p.requires_grad_() for p in source.parameters.values()]
    graph = Evaluator(source).parts(awkward())[0].graph
    graph = graph.with_vectors(graph.vectors.to(dtype).requires_grad_())
    weights, ops = source.prepare(dtype), fused if dtype == torch.float32 else plain
    N, (L, C, F, *_) = graph.owned, source.shape
    h, ends, A, V = (
        random_like(torch.empty(lengths, dtype=dtype), seed).requires_grad_()
        for seed, lengths in enumerate([(N, F), (N, 2 * C), (N, (L + 1) ** 2, C), (N, (L + 1) ** 2, C)])
    )
    if size == "huge":  # two products would magnify the rounding of inputs this far above a real one's
        A, V = ((x / 2).detach().requires_grad_() for x in (A, V))
    aimed = random_like(torch.empty(N, axes(source.shape)["ends"], dtype=dtype), 4).requires_grad_()
    guards = torch.stack([torch.linspace(0, 15, N), torch.full([N], 1e-3), torch.ones(N)], 1).to(dtype).requires_grad_()
    outputs = {
        "core": lambda: ops.core(graph, weights),
        "first moments": lambda: [ops.moments(graph, graph.vectors, ends, weights.layers[0])],
        "last moments": lambda: [ops.moments(graph, graph.vectors, aimed, weights.layers[-1])],
        "first update": lambda: ops.update(A, h, None, weights.layers[0]),
        "last update": lambda: ops.update(A, h, V, weights.layers[-1]),
        "readout": lambda: [ops.readout(graph, h, ends, guards, weights)],
        "model": lambda: [model.energies(weights, graph)],
    }[operation]()
    outputs = [x for x in outputs if x is not None]
    upstream = [random_like(x, 7) for x in outputs]
    inputs = [graph.vectors, h, ends, aimed, A, V, guards, *parameters]
    return outputs + list(torch.autograd.grad(outputs, inputs, upstream, allow_unused=True))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "operation", ["core", "first moments", "last moments", "first update", "last update", "readout", "model"]
)
def test_kernel_matches_its_definition_in_values_and_every_gradient(operation, size):
    for found, expected in zip(run(operation, size, torch.float32), run(operation, size, torch.float64), strict=True):
        assert (found is None) == (expected is None)
        if expected is not None:
            assert (found - expected).abs().max() <= 2e-5 * expected.abs().max()


@pytest.mark.parametrize("processor", ["haswell", "generic"])
def test_kernels_are_right_with_narrower_registers(processor):
    """With these numba compiles for 8 lanes and for 4, the width of NEON."""
    if processor == "haswell" and "+avx2" not in cpu.processor()[2]:
        pytest.skip("this processor has no AVX2")
    features = "+avx,+avx2,+fma" if processor == "haswell" else ""
    size = "medium" if processor == "haswell" else "small"
    test = f"{__file__}::test_kernel_matches_its_definition_in_values_and_every_gradient[model-{size}]"
    environment = os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-m", "pytest", "-q", test], env=environment, check=True)


def test_harmonics_are_scipys():
    polar, around = np.random.default_rng(0).uniform(0, np.pi, (2, 20)) * [[1], [2]]
    Y = harmonics.harmonics(4, np.sin(polar) * np.cos(around), np.sin(polar) * np.sin(around), np.cos(polar))
    for l in range(5):
        for m in range(-l, l + 1):
            full = sph_harm_y(l, abs(m), polar, around) * (-1) ** m * np.sqrt(8 * np.pi if m else 4 * np.pi)
            np.testing.assert_allclose(Y[l * l + l + m], full.imag if m < 0 else full.real, atol=1e-12)


def test_gaunt_coefficients_multiply_functions_on_the_sphere():
    direction = np.array([2, -3, 6]) / 7
    Y = np.array(harmonics.harmonics(4, *direction))
    np.testing.assert_allclose(harmonics.gaunt(4)[:9, :9] @ Y, np.outer(Y[:9], Y[:9]), atol=1e-12)


@pytest.fixture
def launch(potential):
    """Launch the edge kernel with some of its arguments changed."""
    evaluator = Evaluator(potential.model)
    graph, weights = evaluator.parts(disordered())[0].graph, evaluator.weights
    good = {
        "vectors": graph.vectors,
        "ends": weights.first_ends[graph.species],
        "table": weights.layers[0].table,
        "spans": graph.spans,
        "senders": graph.senders,
    }
    return lambda **changes: moments.forward(
        weights.shape, *(changes.get(name, lambda x: x)(x) for name, x in good.items())
    )[0]


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"vectors": lambda x: x.double()}, TypeError),
        ({"senders": lambda x: x.long()}, TypeError),
        ({"table": lambda x: x.to("meta")}, TypeError),
        ({"table": lambda x: None}, TypeError),
        ({"table": lambda x: x[:-1]}, ValueError),
        ({"table": lambda x: x.flatten(1)}, ValueError),
        ({"senders": lambda x: x[:-1]}, ValueError),
        ({"ends": lambda x: x[:-1]}, ValueError),
        ({"senders": lambda x: x + 1}, IndexError),
        ({"senders": lambda x: x - 1}, IndexError),
        ({"spans": lambda x: x + 10**6}, IndexError),
        ({"spans": lambda x: x - 1}, IndexError),
    ],
)
def test_launcher_refuses_what_would_read_the_wrong_memory(launch, change, error):
    with pytest.raises(error):
        launch(**change)


def test_memory_order_of_an_argument_does_not_matter(launch):
    assert torch.equal(launch(vectors=lambda x: x.T.contiguous().T, ends=lambda x: x.T.contiguous().T), launch())


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_vector_that_is_not_finite_stays_inside_the_table(launch, bad):
    assert launch(vectors=lambda x: x * bad).isnan().any()


def test_many_threads_do_not_each_get_a_copy_of_a_wide_gradient(monkeypatch):
    counts, original = [], cpu.run
    monkeypatch.setattr(cpu, "run", lambda function, parts: counts.append(len(parts)) or original(function, parts))
    Evaluator(lively("medium").model, threads=64)(disordered(repeat=5))
    *_, last_edges, _, first_edges, _, _ = counts  # the backward pass ends with the guards and the forces
    assert last_edges <= 8 < first_edges


def test_a_second_derivative_through_a_kernel_raises(potential):
    evaluator = Evaluator(potential.model)
    graph = evaluator.parts(disordered())[0].graph
    energy = model.energies(evaluator.weights, graph.with_vectors(graph.vectors.requires_grad_())).sum()
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(energy, graph.vectors, create_graph=True)


def test_a_gradient_that_no_kernel_computes_raises(potential):
    evaluator = Evaluator(potential.model)
    weights = replace(evaluator.weights, pairs=evaluator.weights.pairs.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="no gradient for `pairs`"):
        model.energies(weights, evaluator.parts(disordered())[0].graph)
