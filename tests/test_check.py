import json
import runpy
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.cluster import Icosahedron
from ase.constraints import FixAtoms, Hookean
from ase.io import read, write
from ase.md.langevin import Langevin
from ase.md.velocitydistribution import thermalize_momenta
from ase.md.verlet import VelocityVerlet
from hypothesis import given
from hypothesis import strategies as st
from test_md import command

from egnn_calc import InputError
from egnn_calc.simulate import check, md

EXAMPLES = Path(__file__).parents[1] / "examples"
THERMAL = np.sqrt(63.546 * units.kB * 300)  # a copper atom's momentum along one axis


def run(path, atoms, integrator=VelocityVerlet, **options):
    """By ASE alone, with the drift and spin that random momenta have."""
    atoms.calc = EMT()
    thermalize_momenta(atoms, 300, rng=np.random.default_rng(0))
    integrator(atoms, 2 * units.fs, trajectory=path, loginterval=5, **options).run(40)
    return path


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    return run(tmp_path_factory.mktemp("check") / "nve.traj", Icosahedron("Cu", 2))


def statuses(report):
    return [finding.status for finding in report.findings.values()]


def test_ases_own_nve_conserves_all_four_also_when_rounded_to_text(cluster, tmp_path):
    write(tmp_path / "run.xyz.gz", read(cluster, ":"))
    assert statuses(check(cluster)) == statuses(check(tmp_path / "run.xyz.gz")) == ["conserved"] * 4
    assert check(cluster).time[-1] == pytest.approx(0.08)


@given(st.integers(0, 12), st.integers(0, 2), st.integers(1, 8), st.sampled_from([-0.01, 0.01]))
def test_a_kick_of_one_percent_of_an_atoms_thermal_momentum_is_caught_in_any_frame(cluster, atom, axis, frame, size):
    frames = read(cluster, ":")
    frames[frame].arrays["momenta"][atom, axis] += size * THERMAL
    finding = check(frames).findings["momentum"]
    assert finding.status == "violated" and finding.value == pytest.approx(0.01 * THERMAL)


def test_a_torque_a_net_force_and_an_energy_drift_each_fail_their_own_test(cluster):
    def spoiled(spin=0.0, push=0.0, heat=0.0):
        for n, atoms in enumerate(read(cluster, ":")):
            energy, forces = atoms.get_potential_energy() + heat * n * len(atoms), atoms.get_forces() + push
            atoms.arrays["momenta"] += spin * n * np.cross([0, 0, 1], atoms.positions - atoms.positions.mean(axis=0))
            atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=forces)
            yield atoms

    for failing, fault in enumerate([{"spin": 1e-4}, {"push": 1e-3}, {"heat": 5e-4}], 1):
        assert statuses(check(spoiled(**fault))) == ["violated" if n == failing else "conserved" for n in range(4)]
    assert check(spoiled(heat=5e-4)).findings["energy_drift"].value == pytest.approx(8 * 5e-4, rel=0.05)


def test_periodicity_and_constraints_exempt_only_what_they_break(tmp_path):
    held, tied = Icosahedron("Cu", 2), Icosahedron("Cu", 2)
    held.set_constraint(FixAtoms([1]))
    tied.set_constraint([Hookean(1, 2, 1.0, 1.0), FixAtoms([])])
    assert statuses(check(run(tmp_path / "a.traj", bulk("Cu", cubic=True))))[:2] == ["conserved", "exempt"]
    assert statuses(check(run(tmp_path / "b.traj", held))) == ["exempt"] * 3 + ["conserved"]
    assert statuses(check(run(tmp_path / "c.traj", tied))) == ["conserved"] * 4


def test_a_thermostat_is_known_from_the_header_or_from_the_option(tmp_path):
    options = {"temperature_K": 300, "friction": 0.1, "fixcm": False, "rng": np.random.default_rng(1)}
    path = run(tmp_path / "run.traj", Icosahedron("Cu", 2), Langevin, **options)
    assert statuses(check(path)) == ["exempt", "exempt", "conserved", "exempt"]
    assert not check(read(path, ":")).conserved and check(read(path, ":"), ensemble="nvt").conserved


def test_nan_fails_and_missing_energies_are_not_passed_off_as_conserved(cluster):
    frames = [atoms.copy() for atoms in read(cluster, ":")]
    assert statuses(check(frames))[2:] == ["no data"] * 2
    frames[-1].arrays["momenta"][0] = np.nan
    assert json.loads(json.dumps(check(frames).summary(), allow_nan=False))["conserved"] is False


def test_frames_are_let_go_as_they_are_read(cluster):
    frame, seen = read(cluster), []

    def stream():
        for _ in range(50):
            assert sum(reference() is not None for reference in seen) <= 2
            seen.append(weakref.ref(atoms := frame.copy()))
            yield atoms

    assert check(stream()).frames == 50


def test_what_is_not_one_run_is_refused(cluster):
    frames = read(cluster, ":")
    for message, bad in ("two frames", frames[:1]), ("not those of the first", [frames[0], frames[1][1:]]):
        with pytest.raises(InputError, match=message):
            check(bad)


def test_the_exit_status_is_0_if_conserved_1_if_not_and_2_without_momenta(cluster, tmp_path, monkeypatch, capsys):
    sample, picture = EXAMPLES / "silicon-nve.traj", tmp_path / "check.png"
    status, text = command(monkeypatch, capsys, "check", sample, "--json", "--plot", picture)
    assert status == 0 and json.loads(text)["momentum"]["status"] == "conserved" and picture.stat().st_size
    assert command(monkeypatch, capsys, "check", sample, "--plot", picture)[0] == 2
    frames = read(cluster, ":")
    frames[-1].arrays["momenta"] += 0.1
    write(tmp_path / "kicked.traj", frames)
    assert command(monkeypatch, capsys, "check", tmp_path / "kicked.traj")[0] == 1
    write(tmp_path / "still.xyz", [bulk("Cu")] * 2)
    status, text = command(monkeypatch, capsys, "check", tmp_path / "still.xyz")
    assert status == 2 and "no momenta" in text


def test_an_equivariant_force_that_is_no_gradient_fails_and_ours_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", "--quick", "--output", str(tmp_path)])
    example = runpy.run_path(str(EXAMPLES / "forces_from_energy.py"))
    forces = [example["Displacement"](example["cluster"]).get_forces(example[x]) for x in ("shaken", "turned")]
    np.testing.assert_allclose(example["turn"].apply(forces[0]), forces[1], atol=1e-10)
    assert check(tmp_path / "displacement.traj").findings["momentum"].status == "violated"
    assert statuses(check(tmp_path / "gradient.traj")) == ["conserved"] * 4


def test_notes_inherited_from_a_thermostats_frame_exempt_nothing(tmp_path):
    start = md("copper", bulk("Cu", cubic=True), tmp_path / "nvt.traj", ensemble="nvt", steps=2).atoms
    frames = [start.copy() for _ in range(5)]
    frames[-1].set_momenta(start.get_momenta() + 1)
    assert not check(frames).conserved
