"""The expected force error and its alarm, against EMT's true errors."""

import pickle
import warnings
from dataclasses import replace

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from conftest import emt_frames
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from scipy.stats import spearmanr

from egnn_calc import EGNNCalculator, ExtrapolationWarning, InputError, Potential, partition, shipped, train
from egnn_calc.files import read_tensors, write_tensors
from egnn_calc.simulate import ExtrapolationError, md, relax
from egnn_calc.training.confidence import estimated
from egnn_calc.training.examples import Batch
from egnn_calc.uncertainty import Vigil


@pytest.fixture(scope="module")
def alloy():
    # Force errors are heavy-tailed. With tens of frames, the statistics below depend on the seed and on rounding.
    return train(emt_frames(1000), valid=emt_frames(300, seed=1), steps=600, progress=False, threads=1)


def silicon(scale=1.0, seed=0):
    atoms = bulk("Si", a=5.469 * scale, cubic=True).repeat(2)
    atoms.rattle(0.08, seed=seed)
    return atoms


def true_and_expected(potential, frames):
    found = potential.predict(frames)
    errors = [np.sqrt(np.square(x.forces - EMT().get_forces(atoms)).mean()) for x, atoms in zip(found, frames)]
    return np.array(errors), np.array([x.uncertainty for x in found])


def test_it_is_calibrated_on_frames_that_it_never_saw(alloy):
    errors, expected = true_and_expected(alloy, emt_frames(300, seed=2))
    assert 0.6 < np.sqrt(np.square(expected).mean() / np.square(errors).mean()) < 1.6
    assert (expected.max(axis=1) > alloy.uncertainty.alarm).mean() <= 0.02


def test_it_ranks_errors_and_the_alarm_catches_the_large_ones(alloy):
    random, frames = np.random.default_rng(0), emt_frames(120, seed=3)
    for atoms in frames:
        atoms.set_cell(atoms.cell * random.uniform(0.82, 1.05), scale_atoms=True)
        atoms.rattle(random.uniform(0, 0.2), rng=random)
    errors, expected = true_and_expected(alloy, frames)
    assert spearmanr(errors, np.linalg.norm(expected, axis=1))[0] > 0.8
    bad = errors > 10 * alloy.errors["validation"]["forces"]["rmse"]
    assert bad.sum() > 20
    assert (expected[bad].max(axis=1) > alloy.uncertainty.alarm).mean() >= 0.9


def test_one_wild_validation_frame_does_not_deafen_the_alarm(alloy):
    frames = emt_frames(21, seed=1)
    frames[0].set_distance(0, 1, 1.3)
    frames[0].calc = SinglePointCalculator(frames[0], forces=EMT().get_forces(frames[0]))
    trained, valid = ([Batch.of(a, alloy.model.calibration) for a in some] for some in (emt_frames(80), frames))
    wild, clean = (estimated(alloy.model, trained, some).alarm for some in (valid, valid[1:]))
    assert wild == pytest.approx(clean, rel=0.05)


@pytest.mark.parametrize("name", shipped.paths())
def test_the_kernel_matches_its_definition_for_every_shipped_potential(name):
    potential, atoms = Potential.load(name), silicon(0.75)[:20] + Atoms("Si", [[0, 0, 50]])
    atoms.symbols, atoms.pbc = np.resize(potential.elements, len(atoms)), False
    fused, plain = (EGNNCalculator(potential, dtype=dtype).get_uncertainty(atoms) for dtype in ("float32", "float64"))
    np.testing.assert_allclose(fused, plain, rtol=2e-3)
    assert fused[:-1].min() > 0 == fused[-1]  # a lone atom's force is exact


def test_it_rises_in_a_squeezed_cell():
    calc = EGNNCalculator("silicon")
    assert calc.get_uncertainty(silicon(0.8)).mean() > 5 * calc.get_uncertainty(silicon()).mean()


@given(st.integers(0, 10**6))
def test_it_follows_the_atoms_through_rotation_and_reordering(seed):
    atoms, calc, order = silicon(seed=seed), EGNNCalculator("silicon"), np.random.default_rng(seed).permutation(64)
    turned = atoms[order]
    turned.set_cell(Rotation.random(rng=seed).apply(np.array(atoms.cell)), scale_atoms=True)
    np.testing.assert_allclose(calc.get_uncertainty(turned), calc.get_uncertainty(atoms)[order], rtol=5e-3)


def test_it_is_the_same_in_parts_in_a_batch_and_after_saving(monkeypatch, tmp_path):
    atoms, potential = silicon(), Potential.load("silicon")
    whole = EGNNCalculator(potential).get_uncertainty(atoms)
    np.testing.assert_allclose(potential.predict([silicon(seed=1), atoms])[1].uncertainty, whole, rtol=1e-3)
    potential.save(tmp_path / "copy")
    monkeypatch.setattr(partition, "WHOLE", 0)
    monkeypatch.setattr(partition, "PART", 320)
    for other in tmp_path / "copy", pickle.loads(pickle.dumps(potential)):
        np.testing.assert_allclose(EGNNCalculator(other).get_uncertainty(atoms), whole, rtol=1e-3)


def with_a_close_pair():
    atoms = silicon()
    atoms.set_distance(9, 8, 1.3)
    return atoms


def test_the_calculator_warns_once_and_names_the_atoms():
    calc = EGNNCalculator("silicon")
    with warnings.catch_warnings(record=True, action="always") as caught:
        calc.get_forces(silicon())
        calc.get_uncertainty(silicon(0.8))
        assert not caught
        calc.get_forces(with_a_close_pair())
        calc.get_forces(silicon(0.8))
    assert [warning.category for warning in caught] == [ExtrapolationWarning]
    assert {"8 (Si)", "9 (Si)"} <= set(str(caught[0].message).partition("atoms ")[2].split(" left")[0].split(", ")[:2])


def test_batches_and_tensors_are_watched_too():
    with pytest.warns(ExtrapolationWarning, match="In structure 1, atoms"):
        relax("silicon", [silicon(), with_a_close_pair()], steps=1)
    with pytest.warns(ExtrapolationWarning):
        found = EGNNCalculator("silicon").get_tensors(silicon(), torch.from_numpy(with_a_close_pair().positions))
    assert set(found.uncertainty.argsort()[-2:].tolist()) == {8, 9}


def test_md_forgives_a_brief_excursion_but_not_a_lasting_or_a_far_one():
    known = Potential.load("silicon").uncertainty

    def stops(height, duration):
        vigil, levels = Vigil(known, timestep=1), [0.2] * 50 + [height] * duration + [0.2] * 50
        found = [vigil.complaint(known.alarm * np.array([0.2, level]), np.array([14, 14])) for level in levels]
        return next(filter(None, found), "")[:11]

    assert [stops(3, 10), stops(1.5, 60), stops(30, 2)] == ["", "atom 1 (Si)", "atom 1 (Si)"]


@pytest.mark.filterwarnings("ignore::egnn_calc.ExtrapolationWarning")
def test_md_stops_with_its_frames_and_goes_on_when_told_to(tmp_path, command):
    atoms, path = silicon(), tmp_path / "run.traj"
    velocities = np.zeros((64, 3))
    velocities[8] = 1.2 * atoms.get_distance(8, 9, vector=True)  # about 100 eV, straight at its neighbour
    atoms.set_velocities(velocities)
    with pytest.raises(ExtrapolationError, match=r"stopped at step \d+: atoms? [89] \(Si\)") as stop:
        md("silicon", atoms, path, steps=150, timestep=0.1, interval=7)
    frames = ase.io.read(path, ":")
    assert f"step {frames[-1].info['step']}:" in str(stop.value) and len(frames) > 1
    atoms.write("start.xyz")
    silicon(0.8).write("squeezed.xyz")
    status, _, messages = command("md", "silicon", "squeezed.xyz", "-o", "other.traj")
    assert status == 1 and "did not start" in messages and not (tmp_path / "other.traj").exists()
    status, _, messages = command("md", "silicon", "start.xyz", "-o", "run.traj", "--resume", "--extrapolate")
    assert status == 0 and ase.io.read(path).info["step"] == 150


def test_a_potential_without_statistics_runs_and_says_how_to_get_them(tmp_path):
    replace(Potential.load("silicon"), uncertainty=None).save(tmp_path / "old")
    calc = EGNNCalculator(tmp_path / "old")
    assert np.array_equal(calc.get_forces(silicon()), EGNNCalculator("silicon").get_forces(silicon()))
    with pytest.raises(InputError, match=r"no estimate of its uncertainty.*train --from"):
        calc.get_uncertainty(silicon())


@pytest.mark.parametrize("damage", [lambda x: x[:, :-1], lambda x: x * np.nan, lambda x: x.astype(float)])
def test_statistics_that_contradict_the_model_are_refused(tmp_path, damage):
    header, arrays = read_tensors(shipped.paths()["silicon"])
    write_tensors(tmp_path / "bad", header, arrays | {"uncertainty.spreads": damage(arrays["uncertainty.spreads"])})
    with pytest.raises(InputError, match=r"not a valid potential.*uncertainty"):
        Potential.load(tmp_path / "bad")
