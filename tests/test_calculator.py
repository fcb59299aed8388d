"""The calculator's life: edits between calls, sharing, copying, threads and processes."""

import copy
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ase.db
import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from ase.outputs import all_outputs
from conftest import assert_equal, disordered, lively, results
from hypothesis import given
from hypothesis import strategies as st

from egnn_calc import EGNNCalculator, InputError, partition
from egnn_calc.kernels import cpu
from egnn_calc.kernels.language import lanes, loop
from egnn_calc.kernels.launch import kernel, reads, writes
from egnn_calc.nn.model import SIZES


def edit(atoms, kind, random):
    match kind:
        case "nudge":
            atoms.positions += random.normal(0, 0.08, atoms.positions.shape)
        case "jump":
            atoms.positions[random.integers(len(atoms))] += random.normal(0, 1, 3)
        case "strain":
            atoms.set_cell(atoms.cell @ (np.eye(3) + random.normal(0, 0.03, (3, 3))), scale_atoms=True)
        case "squeeze":
            atoms.set_cell(atoms.cell * 0.9, scale_atoms=True)
        case "cell alone":
            atoms.set_cell(atoms.cell * 0.97)
        case "wrap":
            atoms.wrap()
        case "swap":
            atoms.numbers[[0, -1]] = atoms.numbers[-1], 29
        case "flip":
            atoms.pbc[random.integers(3)] ^= True
        case "add":
            atoms += Atoms("H", [random.uniform(0, 5, 3)])
        case "delete":
            del atoms[random.integers(len(atoms))]
        case "reorder":
            atoms.positions = random.permutation(atoms.positions)


EDITS = ["nudge", "jump", "strain", "squeeze", "cell alone", "wrap", "swap", "flip", "add", "delete", "reorder"]


@given(seed=st.integers(0, 10**6), kinds=st.lists(st.sampled_from(EDITS), min_size=4, max_size=10), pbc=st.booleans())
def test_after_any_edits_a_used_calculator_equals_a_fresh_one(potential, seed, kinds, pbc):
    atoms, calc, random = disordered(seed, (2, 2, 1), pbc), EGNNCalculator(potential), np.random.default_rng(seed)
    calc.get_forces(atoms)
    for kind in kinds:
        edit(atoms, kind, random)
        fresh = potential.predict([atoms, Atoms()])[0]  # a batch has no skin
        np.testing.assert_allclose(calc.get_forces(atoms), fresh.forces, atol=2e-5 * (1 + abs(fresh.forces).max()))


@pytest.mark.parametrize("by", ["moving", "straining"])
def test_a_pair_that_creeps_in_from_beyond_the_skin_is_found(potential, by):
    atoms, calc = Atoms("Si2", [[0, 0, 0], [0, 0, 6.05]], cell=[40] * 3, pbc=True), EGNNCalculator(potential)
    for _ in range(40):
        if by == "moving":
            atoms.positions[:, 2] += 0.02, -0.02
        else:
            atoms.set_cell(atoms.cell * 0.993, scale_atoms=True)
        assert calc.get_forces(atoms).any() == (atoms.get_distance(0, 1) < 5)
    assert atoms.get_distance(0, 1) < 5


def test_one_calculator_serves_several_structures(calc):
    images = [disordered(seed) for seed in range(3)]
    for atoms in images:
        atoms.calc = calc
    for atoms, expected in 2 * list(zip(images, calc.potential.predict(images))):
        np.testing.assert_allclose(atoms.get_forces(), expected.forces, atol=5e-5)


def test_calculators_in_two_threads_get_their_own_results(potential):
    def work(seed):
        calc = EGNNCalculator(potential, threads=2)
        return [calc.get_forces(disordered(seed + n, repeat=4)) for n in range(5)]

    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(list(pool.map(work, [0, 10])), [work(0), work(10)])


@pytest.mark.parametrize("pbc", [True, False])
@pytest.mark.parametrize("form", [np.asfortranarray, lambda x: np.repeat(x, 2, axis=1)[:, ::2], np.float32])
def test_any_layout_of_the_positions_works_and_is_left_alone(calc, form, pbc):
    atoms = disordered(pbc=pbc)
    atoms.positions = atoms.positions.astype(np.float32)
    expected, positions = results(calc, atoms), form(atoms.get_positions())
    positions.flags.writeable = False
    atoms.arrays["positions"] = positions
    assert_equal(calc, results(copy.deepcopy(calc), atoms), expected)


def test_kept_results_do_not_change(potential):
    calc = EGNNCalculator(potential)
    calc.get_stress(disordered(repeat=6))
    kept, copied = calc.results, copy.deepcopy(calc.results)
    for seed in 1, 2:
        calc.get_stress(disordered(seed, repeat=6))
    np.testing.assert_equal(kept, copied)


def test_a_mixed_batch_equals_one_at_a_time(potential):
    batch = [molecule("H2O"), disordered(), Atoms("C"), Atoms(), bulk("Cu"), disordered(repeat=6), molecule("C60")]
    calc = EGNNCalculator(potential)
    for atoms, found in zip(batch, potential.predict(iter(batch)), strict=True):
        expected = results(calc, atoms)
        assert (found.stress is None) == ("stress" not in expected)
        assert_equal(calc, {name: getattr(found, name) for name in expected if name != "energy"}, expected)


@pytest.mark.parametrize(("size", "dtype"), [("small", "float32"), ("medium", "float64"), ("deep", "float32")])
def test_a_structure_in_parts_equals_the_whole(monkeypatch, size, dtype):
    atoms, potential = disordered(repeat=(5, 2, 1)), lively(size)
    expected = results(EGNNCalculator(potential, dtype=dtype), atoms)
    monkeypatch.setattr(partition, "WHOLE", 0)
    monkeypatch.setattr(partition, "PART", 20 * potential.model.shape.channels)
    calc = EGNNCalculator(potential, dtype=dtype)
    assert len(calc._evaluator.parts(atoms)) == 4
    assert_equal(calc, results(calc, atoms), expected)


def test_threads_agree_with_one_and_repeat_exactly(potential):
    atoms = disordered(repeat=5)
    one, three, again = (EGNNCalculator(potential, threads=n) for n in (1, 3, 3))
    assert_equal(one, results(three, atoms), results(one, atoms))
    np.testing.assert_equal(results(again, atoms), results(three, atoms))


def test_threads_follow_torch_unless_told():
    torch.set_num_threads(2)
    assert cpu.threads() == 2
    with cpu.using_threads(3):
        assert cpu.threads() == 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_works_after_the_parent_used_threads(potential):
    torch.set_num_threads(2)
    torch.ones(10**6).exp()  # starts torch's pool
    atoms = disordered(repeat=6)
    expected = EGNNCalculator(potential).get_forces(atoms)
    atoms.calc = EGNNCalculator(lively("medium"))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(Atoms.get_forces, [atoms]).get(timeout=120).shape == expected.shape
        atoms.calc = EGNNCalculator(potential)
        np.testing.assert_allclose(pool.apply_async(Atoms.get_forces, [atoms]).get(timeout=120), expected, atol=5e-5)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")])
def test_the_callers_torch_mode_does_not_matter(context):
    calc = EGNNCalculator("silicon")
    atoms = bulk("Si", cubic=True)
    atoms.rattle(0.1)
    with context():
        found = results(EGNNCalculator("silicon"), atoms)
    assert_equal(calc, found, results(calc, atoms))


def test_a_float64_default_works_and_no_global_setting_changes():
    def settings():
        return torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().sum()

    expected = EGNNCalculator(lively()).get_forces(disordered())
    torch.set_default_dtype(torch.float64)
    try:
        before = settings()
        np.testing.assert_array_equal(EGNNCalculator(lively(), threads=2).get_forces(disordered()), expected)
        assert settings() == before
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_work(calc, duplicate):
    atoms = disordered()
    atoms.calc = calc
    atoms.get_forces()
    twin = duplicate(atoms)
    assert twin.calc.todict() == calc.todict()
    assert_equal(calc, results(twin.calc, disordered(1)), results(calc, disordered(1)))


@pytest.mark.parametrize("name", ["run.traj", "run.db", "run.extxyz"])
def test_ase_stores_the_results(calc, tmp_path, name):
    atoms = disordered()
    atoms.calc = calc
    properties = atoms.get_properties(["energy", "forces", "stress"])
    assert set(calc.results) <= set(all_outputs)
    assert json.loads(json.dumps(calc.todict())) == calc.todict()
    ase.io.write(tmp_path / name, atoms)
    np.testing.assert_allclose(ase.io.read(tmp_path / name).get_forces(), properties["forces"], atol=1e-7)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"potential": "silicon", "dtpye": "float64"}, TypeError, "Did you mean 'dtype'"),
        ({"potental": "silicon"}, TypeError, "Did you mean 'potential'"),
        ({"potential": "sillicon"}, InputError, "Did you mean 'silicon'"),
        ({"potential": "silicon", "dtype": "half"}, InputError, "float32"),
        ({"potential": "silicon", "threads": 0}, InputError, "at least 1"),
        ({"potential": "silicon", "device": "gpu"}, InputError, "device 'gpu'"),
    ],
)
def test_misspellings_get_a_suggestion(arguments, error, message):
    with pytest.raises(error, match=message):
        EGNNCalculator(**arguments)


def test_a_changing_edge_count_needs_no_more_memory_and_no_compiling(potential):
    atoms, calc, random = disordered(repeat=2), EGNNCalculator(potential), np.random.default_rng(0)

    def wander(steps):
        for _ in range(steps):
            atoms.positions += random.normal(0, 0.1, atoms.positions.shape)
            calc.get_forces(atoms)
        return tracemalloc.get_traced_memory()[0], len(cpu._compiled)

    tracemalloc.start()
    (memory, kernels), (later_memory, later_kernels) = wander(300), wander(600)
    tracemalloc.stop()
    assert later_kernels == kernels
    assert later_memory < memory + 1e6  # one step's arrays are about that much


def test_processes_share_an_empty_cache_and_later_ones_do_not_compile(tmp_path):
    script = (
        "import ase.build as b, egnn_calc; print(egnn_calc.EGNNCalculator('silicon').get_forces(b.bulk('Si', a=5.4)))"
    )

    def start():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=-1, stderr=-1, text=True)

    together = [process.communicate() for process in [start() for _ in range(3)]]
    output, messages = start().communicate()
    assert output.startswith("[[")
    assert [out for out, _ in together] == [output] * 3
    assert any("Compiling" in err for _, err in together)
    assert not messages


def test_kernels_work_where_no_folder_is_writable(monkeypatch):
    def nowhere(*_):
        raise PermissionError("read-only")

    @kernel(h=reads("N F"), out=writes("N F"))
    def square(atoms, shape, h, out):
        for i in loop(*atoms):
            for c in lanes(shape.scalars):
                out[i, c] = h[i, c] * h[i, c]

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", nowhere)
    assert square(SIZES["small"], torch.full((2, 32), 3.0))[0].unique().tolist() == [9]
