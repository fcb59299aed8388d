import ase.io
import numpy as np
import pytest
import spglib
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.constraints import FixAtoms
from ase.io import read, write
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from test_md import command, silicon

from egnn_calc import EGNNCalculator, InputError
from egnn_calc.simulate import relax


def rattled(seed):
    atoms = silicon()
    atoms.rattle(0.1, seed=seed)
    return atoms


@given(st.floats(0.9, 2.2))
def test_a_lennard_jones_dimer_finds_its_minimum_also_from_where_the_curve_bends_down(distance):
    (result,) = relax(LennardJones(rc=10), Atoms("Ar2", [[0, 0, 0], [0, 0, distance]]), fmax=1e-5)
    assert result.converged and result.atoms.get_distance(0, 1) == pytest.approx(2 ** (1 / 6), abs=1e-5)


@settings(max_examples=4)
@given(st.lists(st.floats(-0.04, 0.04), min_size=9, max_size=9))
def test_any_strained_cell_relaxes_to_the_minimum_of_the_energy_curve(strain):
    best = minimize_scalar(lambda a: EMT().get_potential_energy(bulk("Cu", a=a)), (3.5, 3.7), tol=1e-5).x
    atoms = bulk("Cu")
    atoms.set_cell(atoms.cell @ (np.eye(3) + np.reshape(strain, (3, 3))))
    (result,) = relax(EMT(), atoms, cell=True, fmax=1e-4)
    np.testing.assert_allclose(result.atoms.cell.cellpar(), [best / 2**0.5] * 3 + [60] * 3, rtol=2e-4)


def test_a_batch_shares_its_force_calls_and_ends_where_each_would_alone(monkeypatch):
    structures = [rattled(0), Atoms("Si"), rattled(1).repeat((2, 1, 1)), rattled(2)]
    alone = [relax("silicon", atoms, fmax=1e-3)[0] for atoms in structures]
    calls, predict = [], EGNNCalculator.predict
    monkeypatch.setattr(EGNNCalculator, "predict", lambda *arguments: calls.append(1) or predict(*arguments))
    together = relax("silicon", structures, fmax=1e-3)
    assert len(calls) == sorted(result.steps for result in together)[-2] + 1  # the last one finishes on its own
    for one, other in zip(alone, together, strict=True):
        np.testing.assert_allclose(one.atoms.positions, other.atoms.positions, atol=1e-3)
    assert np.array_equal(structures[0].positions, rattled(0).positions)


@pytest.mark.filterwarnings("error")
def test_a_cell_relaxes_without_warnings_about_rounding():
    atoms = bulk("Si", a=5.3, cubic=True).repeat(2)
    atoms.rattle(0.1, seed=0)
    assert relax("silicon", atoms, cell=True)[0].converged


def test_a_slab_keeps_its_fixed_atoms_and_its_vacuum():
    slab = fcc111("Cu", (1, 1, 3), a=3.7, vacuum=6)
    assert relax(EMT(), slab, cell=True)[0].atoms.cell.lengths() == pytest.approx([2.5, 2.5, slab.cell[2, 2]], abs=0.05)
    slab.set_constraint(FixAtoms([0]))
    atoms = relax(EMT(), slab)[0].atoms
    assert (abs(atoms.positions - slab.positions).max(axis=1) > 0).tolist() == [False, True, True]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_keep_symmetry_holds_an_unstable_crystal_that_would_otherwise_shear():
    atoms = bulk("Cu", "bcc", a=2.85, cubic=True)
    atoms.set_cell(atoms.cell * [1, 1, 1.002], scale_atoms=True)
    kept, free = (relax(EMT(), atoms, cell=True, fmax=1e-4, keep_symmetry=keep)[0].atoms for keep in (True, False))
    groups = [spglib.get_spacegroup((x.cell, x.get_scaled_positions(), x.numbers), 1e-2) for x in (kept, free)]
    assert groups[0] == "Im-3m (229)" != groups[1] and not kept.constraints


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error:The format")
def test_keeping_symmetry_is_no_constraint_that_the_output_could_lose(tmp_path):
    assert relax(EMT(), bulk("Cu"), tmp_path / "out.xyz", cell=True, keep_symmetry=True)[0].converged


@pytest.mark.parametrize("name", ["out.xyz", "out.traj", "out.db"])
def test_the_output_carries_the_energy_and_forces_of_its_own_positions(tmp_path, name):
    relax("silicon", [rattled(0), rattled(1)], tmp_path / name, steps=2)
    frames = read(tmp_path / name, ":")
    assert len(frames) == 2
    for atoms in frames:
        assert atoms.get_potential_energy() == pytest.approx(
            EGNNCalculator("silicon").get_potential_energy(atoms), abs=1e-4
        )
        np.testing.assert_allclose(atoms.get_forces(), EGNNCalculator("silicon").get_forces(atoms), atol=1e-4)


def test_a_poscar_is_written_with_a_warning_that_it_holds_no_energy(tmp_path):
    with pytest.warns(UserWarning, match="no energies"):
        relax("silicon", silicon(), tmp_path / "POSCAR")
    assert len(read(tmp_path / "POSCAR")) == 8


def test_mistakes_are_named(tmp_path):
    for message, structures, options in [
        ("structure 1: .*not trained on element Cu", [silicon(), bulk("Cu")], {}),
        ("--cell needs a periodic", molecule("Si2"), {"cell": True}),
        ("overlap", silicon() + silicon(), {"keep_symmetry": True}),
        ("holds one structure", [silicon()] * 2, {"output": tmp_path / "POSCAR"}),
        ("cannot write these atoms as vasp", molecule("Si2"), {"output": tmp_path / "POSCAR"}),
        ("no format", silicon(), {"output": tmp_path / "out.nothing"}),
        ("fmax", silicon(), {"fmax": 0}),
        ("is a folder", tmp_path, {}),
    ]:
        with pytest.raises(InputError, match=message):
            relax("silicon", structures, **options)


def test_the_exit_status_says_whether_all_converged(tmp_path, monkeypatch, capsys):
    write(tmp_path / "in.xyz", [silicon(), rattled(0)])
    words = "relax", "silicon", tmp_path / "in.xyz", "-o", tmp_path / "out.xyz"
    assert command(monkeypatch, capsys, *words, "--steps", 1)[0] == 1
    assert [atoms.info["converged"] for atoms in read(tmp_path / "out.xyz", ":")] == [True, False]
    assert command(monkeypatch, capsys, *words)[0] == 2
    assert command(monkeypatch, capsys, *words, "--force")[0] == 0


def test_an_interruption_keeps_the_work_and_old_labels_are_dropped(tmp_path):
    done, rattled = bulk("Cu", cubic=True), bulk("Cu", cubic=True)
    rattled.rattle(0.1)
    rattled.info["dft_energy"] = -1.0

    def interrupt(finished, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        relax("copper", [done, rattled], tmp_path / "out.traj", progress=interrupt)
    first, second = ase.io.read(tmp_path / "out.traj", ":")
    assert (first.info["converged"], second.info["converged"]) == (True, False)
    assert second.calc is None
    assert "dft_energy" not in second.info
