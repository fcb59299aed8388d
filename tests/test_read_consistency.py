"""Wrong signs and units, in frames whose right labels come from ASE's calculators."""

import numpy as np
import pytest
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.units import Bohr, GPa, Hartree
from hypothesis import given, settings
from hypothesis import strategies as st

from egnn_calc.data import check_labels, labelled
from egnn_calc.errors import InputError


def sample(start, count, rattle=0.0, strain=0.0, seed=0, source="a.xyz"):
    rng, frames = np.random.default_rng(seed), []
    for _ in range(count):
        atoms = start.copy()
        atoms.positions += rng.normal(0, rattle, (len(atoms), 3))
        if atoms.pbc.all():
            atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, strain, (3, 3))), scale_atoms=True)
            atoms.wrap()
        else:
            atoms.euler_rotate(*rng.uniform(0, 360, 3))
        atoms.calc, atoms.info["source"] = EMT(), source
        atoms.get_forces()
        frames += labelled([atoms])
    return frames


def scaled(frames, label, factor):
    frames = labelled(frames)
    for atoms in frames:
        atoms.calc.results[label] = atoms.calc.results[label] * factor
    return frames


@pytest.fixture(scope="module")
def sets():
    return {
        "rattled": sample(bulk("Cu", cubic=True), 12, rattle=0.04),
        "strained": sample(bulk("Cu"), 20, strain=0.02),
        "molecule": sample(molecule("CH4"), 60, rattle=0.05),
        "hot": sample(bulk("Cu", cubic=True) * 2, 24, rattle=0.2),
    }


@pytest.mark.parametrize(
    ("name", "label", "factor", "cause"),
    [
        ("rattled", "forces", -1, "forces have the wrong sign"),
        ("rattled", "forces", Bohr / Hartree, "hartree/bohr"),
        ("rattled", "forces", Bohr, "eV/bohr"),
        ("rattled", "energy", 1 / Hartree, "energies are in hartree"),
        ("rattled", "energy", 1 / 4, "per atom"),
        ("strained", "stress", -1, "stress has the wrong sign"),
        ("strained", "stress", 1 / GPa, "GPa"),
        ("strained", "stress", -10 / GPa, "wrong sign.*kbar"),
        ("molecule", "forces", -1, "wrong sign"),
        ("molecule", "forces", 23.06, "kcal/mol"),
        ("hot", "forces", -1, "wrong sign"),
        ("hot", "stress", 10 / GPa, "GPa or kbar"),
    ],
)
def test_a_wrong_label_is_named(sets, name, label, factor, cause):
    check_labels(sets[name])
    with pytest.raises(InputError, match=f"a.xyz, frame .*{cause}"):
        check_labels(scaled(sets[name], label, factor))


def test_one_wrong_file_does_not_hide_among_right_ones(sets):
    wrong = scaled(sample(bulk("Ni", cubic=True), 6, rattle=0.01, source="b.xyz"), "forces", -1)
    with pytest.raises(InputError, match=r"b\.xyz"):
        check_labels(sets["rattled"] + wrong)


def test_a_step_in_energy_between_two_isomers_raises_nothing(sets):
    stretched = molecule("CH4")
    stretched.positions[1] *= 2
    others = sample(stretched, 40, rattle=0.05)
    for atoms in others:
        atoms.calc.results["energy"] += 30
    check_labels(sets["molecule"] + others)


def test_high_pressure_alone_raises_nothing():
    atoms = bulk("Fe")
    atoms.calc = SinglePointCalculator(atoms, stress=[-1000 * GPa] * 3 + [0] * 3)
    check_labels(labelled([atoms] * 30))


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.integers(0, 12), st.floats(0, 0.3), st.floats(0, 0.06), st.integers(0, 1000))
def test_right_labels_raise_nothing(count, rattle, strain, seed):
    check_labels(sample(bulk("Cu", orthorhombic=True), count, rattle, strain, seed))
