"""Symmetries, derivatives and limits that hold for any weights, in both models, with and without a directed gate."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.data import covalent_radii
from ase.stress import voigt_6_to_full_3x3_stress as full
from conftest import ELEMENTS, assert_equal, disordered, lively, results
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ortho_group

from egnn_calc import EGNNCalculator, Potential

seeds, periodicities = st.integers(0, 10**6), st.tuples(*[st.booleans()] * 3)


@pytest.fixture(scope="module", params=[("small", "egnn"), ("medium", "egnn"), ("small", "classic")], ids=" ".join)
def kind(request):
    return dict(zip(["size", "model"], request.param))


@pytest.fixture(scope="module")
def potential(kind):
    return lively(**kind)


def dimer(pair, distance):
    return Atoms(pair, [[0, 0, 0], [0, 0, distance]])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(seed=seeds, pbc=periodicities, mirror=st.sampled_from([1, -1]))
def test_rotation_reflection_translation_and_permutation(potential, dtype, seed, pbc, mirror):
    calc, atoms, random = EGNNCalculator(potential, dtype=dtype), disordered(seed, pbc=pbc), np.random.default_rng(seed)
    turn, order = ortho_group.rvs(3, random_state=seed), random.permutation(len(atoms))
    turn *= mirror * np.linalg.det(turn)
    moved = Atoms(atoms.numbers, atoms.positions @ turn + random.normal(0, 20, 3), cell=atoms.cell @ turn, pbc=pbc)
    before, after = results(calc, atoms), results(calc, moved[order])
    assert abs(before["forces"]).max() > 0.01
    assert_equal(calc, after["energies"], before["energies"][order])
    assert_equal(calc, after["forces"], before["forces"][order] @ turn)
    assert_equal(calc, full(after["stress"]), turn.T @ full(before["stress"]) @ turn)


@pytest.mark.parametrize("scale", [0.6, 1.0, 1.7], ids=["repulsion and wall", "bonded", "nearly alone"])
def test_forces_and_stress_are_finite_differences_of_the_energy(kind, scale):
    atoms = disordered()
    atoms.set_cell(atoms.cell * scale, scale_atoms=True)
    # Without reference energies, whose size would round the differences.
    atoms.calc = EGNNCalculator(lively(lone=[0.0] * 5, **kind), dtype="float64")
    forces, stress = atoms.get_forces(), atoms.get_stress()
    np.testing.assert_allclose(forces, calculate_numerical_forces(atoms, 1e-5), atol=1e-6 * abs(forces).max())
    np.testing.assert_allclose(stress, calculate_numerical_stress(atoms, 1e-6), atol=1e-6 * abs(stress).max())


@given(seed=seeds, pbc=periodicities)
def test_kernels_give_the_float64_results_and_no_net_force(potential, seed, pbc):
    atoms, calc = disordered(seed, pbc=pbc), EGNNCalculator(potential)
    found = results(calc, atoms)
    assert_equal(calc, found, results(EGNNCalculator(potential, dtype="float64"), atoms))
    assert abs(found["forces"].sum(axis=0)).max() < 1e-12


def test_a_directed_gate_changes_the_forces():
    potential = lively("medium")
    before = EGNNCalculator(potential).get_forces(disordered())
    potential.model.parameters["aims"][:, :, 1:] = 0
    assert abs(EGNNCalculator(potential).get_forces(disordered()) - before).max() > 1e-3


def test_a_cluster_feels_no_torque(calc):
    atoms = disordered(pbc=False)
    assert_equal(calc, np.cross(atoms.positions, calc.get_forces(atoms)).sum(axis=0), 0)


def test_per_atom_energies_and_stresses_sum_to_the_totals(calc):
    found = results(calc, disordered())
    assert found["energies"].sum() == pytest.approx(found["energy"], abs=1e-9)
    np.testing.assert_allclose(found["stresses"].sum(axis=0), found["stress"], atol=1e-12)
    assert calc.get_property("free_energy") == found["energy"]


def test_lone_atoms_have_exactly_their_reference_energies(calc):
    assert calc.get_potential_energy(Atoms()) == 0
    assert calc.get_forces(Atoms()).shape == (0, 3)
    assert calc.get_potential_energy(Atoms("C")) == -1030.0
    apart = dimer("HO", 5.001)
    assert calc.get_potential_energies(apart).tolist() == [-13.6, -2040.0]
    assert not calc.get_forces(apart).any()


def test_energy_force_and_its_slope_are_continuous_at_the_cutoff(exact):
    """All three vanish there, so halving the gap must cut the energy eightfold and the force fourfold."""
    apart = exact.get_potential_energy(dimer("Si2", 6))
    near, nearer = (results(exact, dimer("Si2", 5 - gap)) for gap in (0.02, 0.01))
    assert (near["energy"] - apart) / (nearer["energy"] - apart) == pytest.approx(8, rel=0.05)
    assert near["forces"][0, 2] / nearer["forces"][0, 2] == pytest.approx(4, rel=0.05)


def test_a_dimers_force_has_no_jump_at_any_distance(potential):
    distances = np.arange(0.8, 5.1, 0.001)
    forces = np.array([p.forces[1, 2] for p in potential.predict([dimer("Si2", d) for d in distances])])
    assert abs(np.diff(forces, 3)).max() < 0.01  # a jump in the force, or of 10 eV/Å² in its slope, would show


@pytest.mark.parametrize("first", ELEMENTS)
def test_untrained_dimers_have_no_hole(potential, first):
    for second in ELEMENTS:
        bond = covalent_radii[Atoms([first, second]).numbers].sum()
        path = [dimer([first, second], d) for d in np.linspace(0.7 * bond, 0.1, 60)]
        assert (np.diff([p.energy for p in potential.predict(path)]) > 0).all()


def test_close_atoms_repel_as_zbl(exact):
    """Ziegler, Biersack and Littmark's universal potential, as LAMMPS's `pair_style zbl` documents it."""

    def zbl(d):
        x = d * (14**0.23 + 29**0.23) / 0.46850
        screening = np.dot(
            [0.18175, 0.50986, 0.28022, 0.02817], np.exp(-x * np.array([3.1998, 0.94229, 0.4029, 0.20162]))
        )
        return 14.399645 * 14 * 29 / d * screening

    rise = exact.get_potential_energy(dimer("SiCu", 0.3)) - exact.get_potential_energy(dimer("SiCu", 0.9))
    assert rise == pytest.approx(zbl(0.3) - zbl(0.9), rel=1e-6)


def test_learned_energy_is_bounded_however_wild_the_weights():
    wild = Potential.untrained(["Cu"])
    for name in "radial", "readout", "mixes":
        wild.model.parameters[name].mul_(-30)
    calibration = wild.model.calibration
    crystals = [bulk("Cu", a=3.6 * scale) for scale in np.linspace(0.4, 1.5, 23)]
    for found in wild.predict(crystals):
        assert found.energy >= calibration.binding[0] - calibration.bound - 1e-5
        assert np.isfinite(found.stress).all()


def test_small_differences_of_a_large_energy_are_resolved(potential):
    atoms, calc = disordered(pbc=False), EGNNCalculator(potential)
    energy, force = calc.get_potential_energy(atoms), calc.get_forces(atoms)
    atoms.positions -= 2e-5 * force / np.square(force).sum()  # uphill by 0.02 meV
    assert energy < -5000
    assert calc.get_potential_energy(atoms) - energy == pytest.approx(2e-5, abs=5e-6)
