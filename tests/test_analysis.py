"""Hessians and descriptors."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.vibrations import VibrationsData
from conftest import disordered
from scipy.stats import ortho_group

from egnn_calc import EGNNCalculator, InputError, Potential, partition


@pytest.mark.parametrize("kind", ["egnn", "classic"])
@pytest.mark.parametrize(
    "atoms", [disordered()[:4], molecule("CO2"), bulk("Si"), Atoms("C2", [[0, 0, 0], [0, 0, -1]])], ids=str
)
def test_the_hessian_is_the_finite_difference_of_the_forces(kind, atoms):
    calc = EGNNCalculator(Potential.untrained(["C", "O", "Si"], model=kind), dtype="float64")
    direction, forces = np.random.default_rng(0).normal(size=(len(atoms), 3)), []
    for step in -1e-5, 1e-5:
        moved = atoms.copy()
        moved.positions += step * direction
        forces.append(calc.get_forces(moved).ravel())
    hessian, expected = EGNNCalculator(calc.potential).get_hessian(atoms), (forces[0] - forces[1]) / 2e-5
    np.testing.assert_allclose(hessian @ direction.ravel(), expected, atol=1e-5 * abs(expected).max())
    np.testing.assert_allclose(hessian, hessian.T, atol=1e-10)


def test_silicons_optical_phonon_is_near_the_measured_one():
    atoms = bulk("Si", a=5.469)
    energies = VibrationsData.from_2d(atoms, EGNNCalculator("silicon").get_hessian(atoms)).get_energies()
    np.testing.assert_allclose(abs(energies[:3]), 0, atol=1e-6)
    np.testing.assert_allclose(energies[3:].real, 0.0645, rtol=0.06)  # the Raman line at 520 cm⁻¹


@pytest.mark.parametrize("atoms", [Atoms(), Atoms("C")], ids=str)
def test_atoms_without_neighbours_have_no_curvature_and_no_direction(calc, atoms):
    np.testing.assert_array_equal(calc.get_hessian(atoms), np.zeros((3 * len(atoms),) * 2))
    np.testing.assert_array_equal(calc.get_descriptors(atoms).vectors, np.zeros((len(atoms), 16, 3)))


def test_scalars_stay_and_vectors_turn_with_the_atoms(calc):
    atoms, turn = disordered(), ortho_group.rvs(3, random_state=0)
    turn *= -np.linalg.det(turn)
    before = calc.get_descriptors(atoms)
    after = calc.get_descriptors(Atoms(atoms.numbers, atoms.positions @ turn, cell=atoms.cell @ turn, pbc=True))
    assert (before.scalars.shape, before.vectors.shape) == ((8, 32), (8, 16, 3))
    assert abs(before.vectors).max() > 0.01
    np.testing.assert_allclose(after.scalars, before.scalars, atol=1e-5)
    np.testing.assert_allclose(after.vectors, before.vectors @ turn, atol=1e-5)


def test_vectors_vanish_at_a_site_of_high_symmetry(calc):
    np.testing.assert_allclose(calc.get_descriptors(bulk("Cu")).vectors, 0, atol=1e-6)


def test_descriptors_in_parts_equal_the_whole(potential, monkeypatch):
    atoms = disordered(repeat=(5, 2, 1))
    whole = EGNNCalculator(potential).get_descriptors(atoms)
    monkeypatch.setattr(partition, "WHOLE", 0)
    monkeypatch.setattr(partition, "PART", 320)
    parts = EGNNCalculator(potential).get_descriptors(atoms)
    np.testing.assert_allclose(parts.scalars, whole.scalars, atol=1e-5)
    np.testing.assert_allclose(parts.vectors, whole.vectors, atol=1e-5)


def test_the_classic_model_has_no_descriptors():
    with pytest.raises(InputError, match="default model"):
        EGNNCalculator(Potential.untrained(["Cu"], model="classic")).get_descriptors(bulk("Cu"))
