"""The shipped potentials: pinned predictions, no holes, and the errors that their cards state."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.data import covalent_radii
from ase.spacegroup import crystal
from fixtures.references import DTYPES, assert_matches_references

from egnn_calc import Potential, read_frames, shipped
from egnn_calc.training import assess

ROOT = Path(__file__).parents[1]
CRYSTALS = {
    "silicon": bulk("Si", a=5.469, cubic=True),
    "copper": bulk("Cu", a=3.616, cubic=True),
    "nickel": bulk("Ni", a=3.508, cubic=True),
    "molybdenum": bulk("Mo", a=3.168, cubic=True),
    "nbmotaw": Atoms(
        "NbMoTaW",
        cell=[3.24, 3.24, 6.48],
        pbc=True,
        positions=bulk("W", a=3.24, cubic=True).repeat((1, 1, 2)).positions,
    ),
    "titania": crystal(
        ["Ti", "O"], [(0, 0, 0), (0.305, 0.305, 0)], spacegroup=136, cellpar=[4.65, 4.65, 2.97, 90, 90, 90]
    ),
}


def energies(name, structures):
    return np.array([prediction.energy for prediction in Potential.load(name).predict(structures)])


def approach(numbers):
    return np.linspace(0.7 * covalent_radii[numbers].sum(), 0.1, 100)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", shipped.paths())
def test_predictions_match_the_pinned_references(name, dtype):
    assert_matches_references(ROOT / f"tests/fixtures/shipped/{name}.json", name, dtype)


@pytest.mark.parametrize("name", shipped.paths())
def test_every_dimers_energy_rises_all_the_way_in(name):
    for pair in itertools.combinations_with_replacement(Potential.load(name).elements, 2):
        path = [Atoms(pair, [[0, 0, 0], [0, 0, d]]) for d in approach(Atoms(pair).numbers)]
        assert (np.diff(energies(name, path)) > 0).all(), pair


@pytest.mark.parametrize("name", CRYSTALS)
def test_an_atom_pushed_into_its_neighbour_climbs_all_the_way(name):
    atoms = CRYSTALS[name].repeat(2)
    neighbour, path = np.argsort(atoms.get_distances(0, range(len(atoms)), mic=True))[1], []
    for distance in approach(atoms.numbers[[0, neighbour]]):
        atoms.set_distance(neighbour, 0, distance, fix=0, mic=True)
        path.append(atoms.copy())
    assert (np.diff(energies(name, path)) > 0).all()


@pytest.mark.parametrize("name", CRYSTALS)
def test_a_squeezed_crystal_never_falls_below_the_relaxed_one(name):
    atoms, path = CRYSTALS[name], []
    for scale in 1, *np.linspace(0.95, 0.4, 56):
        path.append(Atoms(atoms.numbers, atoms.positions * scale, cell=atoms.cell * scale, pbc=True))
    relaxed, *squeezed = energies(name, path) / len(atoms)
    assert min(squeezed) > relaxed
    assert squeezed[-1] > relaxed + 20


def test_silicons_cohesion_is_the_measured_one():
    lone, crystal = energies("silicon", [Atoms("Si"), CRYSTALS["silicon"]])
    assert lone - crystal / 8 == pytest.approx(4.63, abs=0.02)


@pytest.mark.parametrize("name", shipped.paths())
def test_the_card_states_the_errors_on_the_test_set(name):
    rows = re.findall(
        r"^\| `(\S+\.extxyz\.gz)` \| \d+ \| (\S+) / \S+ \| (\S+) / ", (ROOT / f"potentials/{name}.md").read_text(), re.M
    )
    assert rows
    for file, energy, force in rows:
        if not (ROOT.parent / "shared/data" / file).exists():
            pytest.skip("the reference data are not beside the repository")
        errors = assess(Potential.load(name), read_frames(ROOT.parent / "shared/data" / file)).errors()
        assert 1e3 * errors["energy_per_atom"]["mae"] == pytest.approx(float(energy), rel=0.01)
        assert 1e3 * errors["forces"]["mae"] == pytest.approx(float(force), rel=0.01)


def test_together_they_stay_under_ten_megabytes():
    assert sum(path.stat().st_size for path in shipped.paths().values()) < 10e6


@pytest.mark.parametrize("name", ["silicon", "copper", "nickel", "molybdenum"])
def test_a_dimer_is_bound_far_less_than_the_crystal(name):
    """Measured dimers have a quarter to a third of the cohesive energy. With nearly all of it, the liquid boils."""
    crystal = CRYSTALS[name]
    lone, solid = energies(name, [Atoms(crystal.numbers[:1]), crystal]) / [1, len(crystal)]
    dimer = (
        energies(name, [Atoms(crystal.numbers[:2], [[0, 0, 0], [0, 0, d]]) for d in np.arange(1.6, 5, 0.05)]).min() / 2
    )
    assert 0.1 < (dimer - lone) / (solid - lone) < 0.5
