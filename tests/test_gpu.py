"""The GPU's path against the CPU's. Each test runs on the emulator, and on a real device where there is one."""

import re
import shutil
import subprocess
from contextlib import nullcontext

import emulator
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from conftest import assert_equal, disordered, emt_frames, lively, results

from egnn_calc import EGNNCalculator, InputError, Potential, distill, partition, select, train
from egnn_calc.data import labelled
from egnn_calc.evaluation import placed
from egnn_calc.kernels import cuda, update
from egnn_calc.kernels.launch import TILED, kernel, reads, writes
from egnn_calc.nn import model
from egnn_calc.nn.model import SIZES
from egnn_calc.training import loss
from egnn_calc.training.examples import Batch

pytestmark = pytest.mark.filterwarnings("ignore::egnn_calc.ExtrapolationWarning")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
WHERE = ["emulated", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(params=WHERE)
def gpu(request, monkeypatch):
    """The device's name. On the emulator, the CPU's kernels work on its memory."""
    with emulator.device(monkeypatch, threads=False) if request.param == "emulated" else torch.cuda.device(0):
        yield "meta" if request.param == "emulated" else "cuda"


@pytest.fixture(params=WHERE)
def gpu_kernels(request, monkeypatch):
    """The same, but the emulator runs the GPU's own kernels."""
    with emulator.device(monkeypatch, threads=True) if request.param == "emulated" else torch.cuda.device(0):
        yield "meta" if request.param == "emulated" else "cuda"


def silicon(repeat=2, seed=0):
    atoms = bulk("Si", cubic=True).repeat(repeat)
    atoms.rattle(0.1, seed=seed)
    return atoms


def crowded_cluster():
    """Two tiles, the last partly filled; more edges than a group holds; a pair inside its reach; a lone atom."""
    atoms = disordered(pbc=(True, False, False)) + Atoms("HCu", [[0, 40, 0], [0.3, 0.4, 0.9]])
    assert len(atoms) == 10
    return atoms


@pytest.mark.parametrize("size", SIZES)
def test_every_kernel_compiles_to_ptx_that_fits_a_block(size, tmp_path):
    variants = [(each, ()) for each in emulator.kernels()]
    # Those for forces alone keep the most in shared memory.
    variants += [
        (update.forward, ("weight_tape",)),
        (update.backward, ("weight_tape", *[*update.backward.outputs][3:])),
    ]
    for each, absent in variants:
        program = cuda.ptx(each.program(SIZES[size], absent))
        assert f".entry {each.name}(" in program.code
        assert not re.search(r"\.local|\bcall\b", program.code), f"{each.name} keeps values outside its registers"
        assert program.shared <= 1024 * (48 if size == "small" else 64)  # a T4 has 64 kB
        if size == "small" and shutil.which("ptxas"):
            (tmp_path / "k.ptx").write_text(program.code)
            subprocess.run(["ptxas", "-arch=sm_90", "k.ptx"], cwd=tmp_path, check=True)


def test_the_gpus_matrix_products_load_four_numbers_at_once():
    assert "ld.shared.v4" in cuda.ptx(update.forward.program(SIZES["small"], ("weight_tape",))).code


def test_a_tiled_kernel_that_would_race_is_refused():
    @kernel(TILED, h=reads("N F"), out=writes("N"))
    def racy(atoms, shape, h, out):
        out[atoms[0]] = h[atoms[0], 0]

    with pytest.raises(TypeError, match="only inside `spread`"):
        racy.program(SIZES["small"], ())


def test_ptx_is_compiled_once_and_then_read_from_the_cache():
    each = emulator.kernels()[0]
    first = cuda.cached_ptx(each.name, "a test", lambda: each.program(SIZES["small"], ()))
    assert cuda.cached_ptx(each.name, "a test", lambda: pytest.fail("it compiled again")) == first


def test_forces_stress_and_uncertainty_from_the_gpus_kernels_are_the_cpus(gpu_kernels):
    atoms = silicon(1) + Atoms("Si", [[2.7, 2.7, 2.7]])
    cpu, device = EGNNCalculator("silicon"), EGNNCalculator("silicon", gpu_kernels)
    assert_equal(cpu, results(device, atoms), results(cpu, atoms))
    np.testing.assert_allclose(device.get_uncertainty(atoms), cpu.get_uncertainty(atoms), rtol=2e-3)


@pytest.mark.parametrize("size", SIZES)
def test_weight_gradients_from_the_gpus_kernels_are_the_cpus(gpu_kernels, size):
    source, atoms = lively(size).model, crowded_cluster()
    parameters = [p.requires_grad_() for p in source.parameters.values()]

    def gradients(device):
        graph, _ = placed(atoms, source.calibration).connect(device=device)
        energies = model.energies(source.prepare(device=device), graph.with_vectors(graph.vectors.requires_grad_()))
        *found, d_vectors = torch.autograd.grad(energies.square().sum(), [*parameters, graph.vectors])
        return energies.cpu(), *found, graph.forces_and_virials(d_vectors, False)[0]

    for found, expected in zip(gradients(torch.empty(0, device=gpu_kernels).device), gradients(torch.device("cpu"))):
        found, expected = (torch.as_tensor(x).cpu() for x in (found, expected))
        assert (found - expected).abs().max() <= 3e-5 * expected.abs().max()


def test_the_training_gradient_is_the_cpus(gpu):
    source = Potential.untrained(["Cu", "Ag"]).model
    batch = Batch.join([Batch.of(atoms, source.calibration) for atoms in labelled(emt_frames(4))])
    for parameter in source.parameters.values():
        parameter.requires_grad_()
    found, expected = (
        loss.gradient(source.prepare(device=device), source.calibration, batch, loss.Loss(3, np.ones(3), 4), 1)[0]
        for device in (gpu, "cpu")
    )
    for x, y in zip(found, expected):  # a difference over 0.003 Å magnifies the rounding
        assert (x.cpu() - y).norm() <= 5e-3 * y.norm()


def skewed():
    atoms = silicon(1)
    atoms.set_cell([[1, 0, 0], [7, 1, 0], [3, -5, -1]] @ atoms.cell.array)
    return atoms


def far_away():
    atoms = silicon(1)
    atoms.positions += np.arange(24).reshape(8, 3) @ atoms.cell.array
    return atoms


CELLS = {
    "crystal": silicon,
    "one atom": lambda: bulk("Si", "fcc", a=3.9),
    "thin": lambda: Atoms("Si", cell=[1.4, 9, 9], pbc=True),
    "skewed and left-handed": skewed,
    "far outside the box": far_away,
    "slab": lambda: fcc111("Si", (2, 2, 3), a=3.9),
    "molecule": lambda: molecule("Si2"),
    "lone atom": lambda: Atoms("Si"),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("cell", CELLS)
def test_the_list_on_the_device_serves_every_cell(gpu, cell, dtype, monkeypatch):
    monkeypatch.setattr(partition, "SMALL", 0)
    atoms, potential = CELLS[cell](), lively()
    cpu, device = EGNNCalculator(potential, dtype=dtype), EGNNCalculator(potential, gpu, dtype)
    for step in range(4):
        found, expected = results(device, atoms), results(cpu, atoms)
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], rtol=1e-5, atol=5e-5)
        assert device._evaluator._kept.species.device.type == gpu
        atoms.rattle(0.02 if step else 0.25, seed=step)
        atoms.set_cell(atoms.cell * 1.01, scale_atoms=True)


def test_no_atoms(gpu):
    assert EGNNCalculator("silicon", gpu).get_forces(Atoms()).shape == (0, 3)


def test_a_replayed_graph_follows_moves_strain_and_new_edges_with_few_recordings(gpu, monkeypatch):
    recordings, record = [], torch.cuda.graph
    monkeypatch.setattr(torch.cuda, "graph", lambda *a, **k: recordings.append(1) or record(*a, **k))
    atoms, potential, edges = disordered(repeat=2), lively(), set()
    cpu, device = EGNNCalculator(potential), EGNNCalculator(potential, gpu)
    kept = []
    for step in range(24):
        atoms.rattle(0.04, seed=step)
        atoms.set_cell(atoms.cell * (0.99 if step > 12 else 1.001), scale_atoms=True)
        atoms.numbers[[0, step]] = atoms.numbers[[step, 0]]
        found, expected = results(device, atoms), results(cpu, atoms)
        np.testing.assert_allclose(found["forces"], expected["forces"], rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(found["stress"], expected["stress"], atol=1e-5)
        kept.append((found["energy"], expected["energy"]))
        edges.add(len(device._evaluator._kept._pairs[0].others))
    np.testing.assert_allclose(*zip(*kept), atol=1e-3)
    assert len(edges) > 8
    assert 2 <= len(recordings) <= 3  # the compression outgrows the first one's room
    del atoms[0]
    np.testing.assert_allclose(device.get_forces(atoms), cpu.get_forces(atoms), rtol=1e-4, atol=1e-4)


def test_tensors_stay_on_the_device_and_earlier_ones_do_not_change(gpu):
    atoms, cpu, device = silicon(), EGNNCalculator("silicon"), EGNNCalculator("silicon", gpu)
    frames = [silicon(seed=seed) for seed in range(6)]
    found = [device.get_tensors(atoms, torch.from_numpy(frame.positions).to(gpu), stress=True) for frame in frames]
    for prediction, frame in zip(found, frames):
        assert prediction.forces.device.type == gpu
        assert_equal(cpu, prediction.forces.cpu().numpy(), cpu.get_forces(frame))
        assert_equal(cpu, prediction.stress.cpu().numpy(), cpu.get_stress(frame))
        np.testing.assert_allclose(prediction.uncertainty.cpu().numpy(), cpu.get_uncertainty(frame), rtol=2e-3)
    with pytest.raises(InputError, match=r"shape \(64, 3\) on"):
        device.get_tensors(atoms, torch.zeros(64, 3))


def test_a_structure_in_parts_on_the_device_equals_the_whole(gpu, monkeypatch):
    atoms, cpu = silicon(3), EGNNCalculator("silicon")
    expected, described = results(cpu, atoms), cpu.get_descriptors(atoms)
    monkeypatch.setattr(partition, "SMALL", 0)
    monkeypatch.setattr(partition, "_sizes", lambda _: (0, 60 * 16))
    device = EGNNCalculator("silicon", gpu)
    assert_equal(cpu, results(device, atoms), expected)
    assert len(device._evaluator._kept.members) == 4
    assert_equal(cpu, device.get_descriptors(atoms).scalars, described.scalars)
    np.testing.assert_allclose(device.get_uncertainty(atoms), cpu.get_uncertainty(atoms), rtol=2e-3)


def test_batches_hessians_descriptors_and_picking(gpu):
    potential, frames = Potential.load("silicon"), [silicon(1), molecule("Si2"), Atoms("Si"), silicon(2)]
    cpu, device = EGNNCalculator(potential), EGNNCalculator(potential, gpu)
    for found, expected in zip(potential.predict(frames, gpu), potential.predict(frames), strict=True):
        assert_equal(cpu, found.energies, expected.energies)
        assert_equal(cpu, found.forces, expected.forces)
        np.testing.assert_allclose(found.uncertainty, expected.uncertainty, rtol=2e-3)
        if expected.stresses is None:
            assert found.stresses is None
        else:
            assert_equal(cpu, found.stresses, expected.stresses)
    assert_equal(cpu, device.get_descriptors(frames[0]).vectors, cpu.get_descriptors(frames[0]).vectors)
    assert [a.info["origin"] for a in select(potential, frames, 2, device=gpu)] == [
        a.info["origin"] for a in select(potential, frames, 2)
    ]
    if gpu == "cuda":  # the emulator has no batched gradients
        assert_equal(cpu, device.get_hessian(frames[0]), cpu.get_hessian(frames[0]))


@pytest.mark.parametrize("small", [0, 4096])
def test_bad_geometry_is_named_on_the_device(gpu, small, monkeypatch):
    monkeypatch.setattr(partition, "SMALL", small)
    atoms, device = silicon(), EGNNCalculator("silicon", gpu)
    for step in range(5):
        device.get_forces(silicon(seed=step))
    for position, words in (atoms.positions[3], "atoms 3, 5 within"), (np.nan, "atom 5 is NaN"):
        atoms.positions[5] = position
        with pytest.raises(InputError, match=words):
            device.get_forces(atoms)


def test_training_on_the_device_learns_as_on_the_cpu(gpu):
    options = {"steps": 25, "progress": False, "threads": 1}
    found, expected = (train(emt_frames(), device=device, **options) for device in (gpu, "cpu"))
    errors = [p.errors["validation"]["forces"]["rmse"] for p in (found, expected)]
    assert errors[0] == pytest.approx(errors[1], rel=0.05)
    assert found.uncertainty.alarm == pytest.approx(expected.uncertainty.alarm, rel=0.2)


def test_distillation_on_the_device(gpu, tmp_path):
    options = {"labels": 16, "device": gpu, "progress": False, "record": tmp_path / "a.xyz"}
    assert distill(EMT(), bulk("Cu"), 300, 0.08, **options).errors["fresh"]["frames"] == 2


def test_running_out_of_memory_is_a_clear_error(gpu, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20 GiB")

    monkeypatch.setattr("egnn_calc.nn.gradients.at_once", exhausted)
    with pytest.raises(InputError, match=r"ran out of memory. Use fewer atoms"):
        EGNNCalculator("silicon", gpu).get_forces(silicon())


@pytest.mark.parametrize(
    ("capability", "architectures", "is_accepted"),
    [
        ((7, 0), ["sm_75", "sm_90", "compute_120"], False),
        ((8, 0), ["sm_75", "sm_86"], False),
        ((12, 0), ["sm_90", "sm_100", "compute_100f"], False),
        ((10, 3), ["sm_100a"], False),
        ((8, 9), ["sm_75", "sm_86"], True),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((9, 0), ["sm_90a"], True),
    ],
)
def test_a_gpu_that_torch_has_no_code_for_is_refused(capability, architectures, is_accepted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    driver_calls = []
    monkeypatch.setattr(cuda, "_driver", lambda: driver_calls.append(1))
    with nullcontext() if is_accepted else pytest.raises(InputError, match=f"has code only for {architectures[0]}"):
        cuda.require(torch.device("cuda"))
    assert bool(driver_calls) == is_accepted


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_without_cuda_every_door_says_so_at_once():
    for call in (
        lambda: EGNNCalculator("silicon", device="cuda"),
        lambda: Potential.load("silicon").predict([silicon()], device="cuda"),
        lambda: train("no such file", device="cuda"),
        lambda: distill("emt", "no such file", device="cuda:0"),
    ):
        with pytest.raises(InputError, match=r"cannot be used: torch .* (without CUDA|no GPU)"):
            call()
