"""Cells, periodicity and positions as users bring them."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, make_supercell, molecule
from ase.calculators.calculator import PropertyNotImplementedError
from conftest import assert_equal, disordered, results
from hypothesis import given
from hypothesis import strategies as st
from matscipy.neighbours import neighbour_list

from egnn_calc import EGNNCalculator, InputError, Potential
from egnn_calc.neighbours import NeighbourList


@given(seed=st.integers(0, 10**6), pbc=st.tuples(*[st.booleans()] * 3), count=st.sampled_from([1, 3, 40]))
def test_neighbours_are_matscipys(seed, pbc, count):
    random = np.random.default_rng(seed)
    cell = np.diag(random.uniform(2, 14, 3)) + np.tril(random.uniform(-8, 8, (3, 3)), -1)
    atoms = Atoms(f"C{count}", scaled_positions=random.random((count, 3)), cell=cell, pbc=pbc)
    expected = neighbour_list("d", atoms, 5.0)
    atoms.positions += (random.integers(-9, 9, (count, 3)) * pbc) @ cell
    neighbours = NeighbourList(atoms, 5.0, skin=1.0)
    found = 5 * np.linalg.norm(neighbours.pairs.vectors(*neighbours.place(atoms)), axis=1)
    np.testing.assert_allclose(np.sort(found[found < 5]), np.sort(expected), atol=1e-9)


def test_a_one_atom_cell_equals_its_supercell(calc):
    one, many = results(calc, bulk("Cu")), results(calc, bulk("Cu").repeat(3))
    assert_equal(calc, many["energies"], one["energy"])
    assert_equal(calc, many["stress"], one["stress"])
    assert_equal(calc, many["forces"], 0)


@pytest.mark.parametrize(
    "change",
    [[[1, 0, 0], [4, 1, 0], [4, 1, 1]], [[0, 1, 0], [1, 0, 0], [0, 0, 1]], [[1, 0, 0], [900, 1, 0], [0, 700, 1]]],
)
def test_skewed_and_left_handed_cells_of_one_lattice_are_equal(calc, change):
    atoms = disordered()
    other = Atoms(atoms.numbers, atoms.positions, cell=np.array(change) @ atoms.cell, pbc=True)
    fast = EGNNCalculator(calc.potential)  # the long vectors' own rounding exceeds 1e-9
    assert_equal(fast, results(calc, other), results(calc, atoms))


def test_a_sheared_supercell_has_the_same_energy_per_atom(calc):
    atoms = disordered()
    larger = make_supercell(atoms, [[1, 1, 0], [-1, 1, 0], [0, 1, 1]])
    assert_equal(calc, calc.get_potential_energy(larger) / 2, calc.get_potential_energy(atoms))


@pytest.mark.parametrize("repeat", [1, 2])
def test_distance_from_the_origin_does_not_matter(potential, repeat):
    calc = EGNNCalculator(potential)
    for pbc in True, False:
        atoms = disordered(repeat=repeat, pbc=pbc)
        expected = results(calc, atoms)
        atoms.positions += 1e6
        assert_equal(calc, results(calc, atoms), expected)


def test_an_atom_that_flew_away_leaves_the_rest_alone(calc):
    atoms = disordered(repeat=2, pbc=False)
    assert_equal(calc, calc.get_forces(atoms + Atoms("H", [[9e8, -9e8, 9e8]]))[:-1], calc.get_forces(atoms))


@pytest.mark.parametrize("side", [0, 1, 1e4])
@pytest.mark.parametrize("name", ["CH3CH2OH", "C60"])
def test_the_cell_of_a_molecule_is_ignored(calc, name, side):
    assert_equal(calc, results(calc, molecule(name, cell=[side] * 3)), results(calc, molecule(name)))


@pytest.mark.parametrize("pbc", [(True, True, False), (False, True, False)])
@pytest.mark.parametrize("length", [0, 0.01])
def test_open_directions_need_no_cell_vector(calc, pbc, length):
    padded = fcc111("Cu", (2, 2, 3), vacuum=10)
    padded.rattle(0.1)
    padded.rotate(35, (1, 2, 3), rotate_cell=True)
    bare = Atoms(padded.numbers, padded.positions, cell=padded.cell * np.where(pbc, 1, length)[:, None], pbc=pbc)
    padded.set_cell(padded.cell * np.where(pbc, 1, 6)[:, None])
    padded.pbc = True
    assert_equal(calc, calc.get_forces(bare), calc.get_forces(padded))
    assert_equal(calc, calc.get_potential_energy(bare), calc.get_potential_energy(padded))


def test_without_a_volume_there_is_no_stress_but_all_else(calc):
    atoms = molecule("H2O", calculator=calc)
    with pytest.raises(PropertyNotImplementedError, match="volume"):
        atoms.get_stress()
    assert np.isfinite(atoms.get_forces()).all()


@pytest.mark.parametrize("atoms", [bulk("Si"), molecule("CO2"), Atoms("C2", [[0, 0, 0], [0, 0, -1.3]])], ids=str)
def test_symmetric_sites_have_finite_forces(calc, atoms):
    assert np.isfinite(calc.get_forces(atoms)).all()


def test_the_order_of_the_elements_does_not_matter():
    atoms = bulk("ZnO", "wurtzite", a=3.25, c=5.2)
    first, second = (Potential.untrained(order).predict([atoms])[0] for order in (["Zn", "O"], ["O", "Zn"]))
    assert first.energy == second.energy


def spoiled(kind, repeat):
    atoms = disordered(repeat=repeat, pbc=kind != "NaN in a molecule")
    match kind:
        case "overlap":
            atoms.positions[5] = atoms.positions[2]
        case "overlap with an image":
            atoms.positions[5] = atoms.positions[2] + atoms.cell[0]
        case "NaN" | "NaN in a molecule":
            atoms.positions[3, 1] = np.nan
        case "infinite":
            atoms.positions[3, 1] = np.inf
        case "NaN cell":
            atoms.cell[1, 1] = np.nan
        case "zero vector":
            atoms.cell[2] = 0
        case "flat cell":
            atoms.cell[2] = atoms.cell[0] + atoms.cell[1]
        case "nanometres":
            atoms.set_cell(atoms.cell / 10, scale_atoms=True)
        case "gold":
            atoms.symbols[0] = "Au"
    return atoms


@pytest.mark.parametrize("repeat", [1, 2])
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("overlap", "overlap: atoms 2, 5"),
        ("overlap with an image", "overlap: atoms 2, 5"),
        ("NaN", "atom 3 is NaN"),
        ("NaN in a molecule", "atom 3 is NaN"),
        ("infinite", "atom 3 is NaN, infinite"),
        ("NaN cell", "cell is NaN"),
        ("zero vector", "cell vector 2, which is zero"),
        ("flat cell", "not independent"),
        ("nanometres", "density"),
        ("gold", "element Au. It knows H, C, O, Si, Cu"),
    ],
)
def test_bad_structures_get_an_error_that_names_the_cause(calc, kind, message, repeat):
    good = disordered(repeat=repeat, pbc=kind != "NaN in a molecule")
    expected = results(calc, good)  # so there is a kept list and a kept result to misuse
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            calc.get_forces(spoiled(kind, repeat))
    with pytest.raises(InputError, match=f"Structure 1: .*{message}"):
        calc.potential.predict([good, spoiled(kind, repeat)])
    assert_equal(calc, results(calc, good), expected)


def test_a_large_cluster_in_nanometres_is_refused_before_its_pairs_are_listed(calc):
    atoms = bulk("Cu", cubic=True).repeat(30)
    with pytest.raises(InputError, match="density"):
        calc.get_forces(Atoms(atoms.numbers, atoms.positions / 10))
