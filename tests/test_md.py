import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.harmonic import SpringCalculator
from ase.constraints import FixAtoms, FixBondLengths
from ase.io import read, ulm, write
from ase.md.verlet import VelocityVerlet
from hypothesis import given
from hypothesis import strategies as st

from egnn_calc import InputError
from egnn_calc.cli import main
from egnn_calc.simulate import BlowUpError, md
from egnn_calc.simulate.dynamics import safe_timestep


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.traj"


def copper():
    return bulk("Cu", a=3.59, cubic=True)


def silicon():
    return bulk("Si", a=5.469, cubic=True)


def command(monkeypatch, capsys, *words):
    """The exit status, and all that was printed."""
    monkeypatch.setattr(sys, "argv", ["egnn-calc", *map(str, words)])
    monkeypatch.setattr("warnings.showwarning", None)  # `main` replaces it
    with pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code, "".join(capsys.readouterr())


def test_nve_follows_ases_verlet_from_the_structures_own_momenta(path):
    atoms = copper()
    atoms.set_momenta(np.random.default_rng(0).normal(0.5, 1, (4, 3)))
    md(EMT(), atoms, path, steps=25, timestep=2)
    assert atoms.calc is None and np.array_equal(atoms.positions, copper().positions)
    atoms.calc = EMT()
    VelocityVerlet(atoms, 2 * units.fs).run(25)
    assert [frame.info["step"] for frame in read(path, ":")] == [0, 10, 20, 25]
    np.testing.assert_allclose(read(path).positions, atoms.positions, atol=1e-12)


@given(st.sampled_from(["N2", "CO2", "H2O", "CH4"]), st.floats(1, 2000), st.integers(0, 99))
def test_a_molecule_starts_at_its_temperature_and_neither_drifts_nor_spins(tmp_path_factory, name, T, seed):
    atoms, path = molecule(name), tmp_path_factory.mktemp("md") / "run.traj"
    atoms.rotate(seed, (1, 2, 3))
    md(SpringCalculator(atoms.positions, 1.0), atoms, path, temperature=T, steps=1, seed=seed)
    start = read(path, 0)
    assert abs(start.get_momenta().sum(axis=0)).max() < 1e-10 and abs(start.get_angular_momentum()).max() < 1e-10
    modes = {"N2": 1, "CO2": 3, "H2O": 3, "CH4": 9}[name]  # a linear molecule bends at once, and then has three axes
    assert start.get_kinetic_energy() == pytest.approx(modes * units.kB * T / 2)


def test_the_timestep_follows_the_lightest_mass_and_the_temperature():
    assert [safe_timestep(Atoms(formula), 300) for formula in ("CuH", "C2", "TiO2", "Si", "Au")] == [0.5, 1, 1, 2, 2]
    assert safe_timestep(Atoms("H", masses=[0.113]), 300) < 0.25
    assert safe_timestep(Atoms("Si"), 9000) == 1


def test_the_thermostat_gives_each_mode_of_a_harmonic_solid_half_kt_of_potential_energy(path):
    atoms = copper().repeat(3)
    atoms.set_constraint(FixAtoms(range(54)))
    md(SpringCalculator(atoms.positions, 5.0), atoms, path, ensemble="nvt", temperature=400, steps=1200, timestep=5)
    mean = np.mean([frame.get_potential_energy() for frame in read(path, "30:")])
    assert mean == pytest.approx(3 * 54 * units.kB * 400 / 2, rel=0.08)


def test_the_barostat_reaches_the_pressure_in_gigapascals(path):
    md("silicon", silicon(), path, ensemble="npt", pressure=3, steps=600, interval=3)
    stress = np.mean([frame.get_stress(include_ideal_gas=True)[:3] for frame in read(path, "20:")])
    assert -stress / units.GPa == pytest.approx(3, abs=0.4)


@pytest.mark.parametrize("ensemble", ["nve", "nvt"])
def test_a_poscars_fixed_atoms_stay_put_in_every_copy(path, tmp_path, ensemble):
    slab = fcc111("Cu", (1, 1, 3), vacuum=6, periodic=True)
    slab.set_constraint(FixAtoms([0]))
    write(tmp_path / "POSCAR", slab)
    md(EMT(), tmp_path / "POSCAR", path, ensemble=ensemble, repeat=(2, 1, 1), steps=10)
    moved = np.linalg.norm(read(path).positions - read(path, 0).positions, axis=1) > 0
    assert moved.tolist() == [False, True, True] * 2


def test_a_fixed_bond_keeps_its_length(path):
    atoms = molecule("H2O")
    atoms.set_constraint(FixBondLengths([(0, 1)]))
    md(EMT(), atoms, path, steps=5)
    assert read(path).get_distance(0, 1) == pytest.approx(atoms.get_distance(0, 1), abs=1e-9)


def test_a_blow_up_says_why_and_keeps_the_frames(path):
    with pytest.raises(BlowUpError, match=r"blew up at step \d+: .*(moves|energy).*timestep below 60 fs"):
        md(EMT(), copper(), path, timestep=60, interval=1, steps=200)
    assert all(np.isfinite(frame.get_total_energy()) for frame in read(path, ":"))


@pytest.mark.parametrize("ensemble", ["nve", "nvt"])
def test_ctrl_c_in_the_middle_of_a_frame_resumes_to_the_same_run(path, tmp_path, monkeypatch, ensemble):
    options = {"ensemble": ensemble, "temperature": 700, "steps": 20, "interval": 5, "seed": 3}
    md(EMT(), copper(), tmp_path / "whole.traj", **options)

    def interrupt(*_):
        raise KeyboardInterrupt

    def arm(state):
        if state.step == 12:
            monkeypatch.setattr(ulm.Writer, "child", interrupt)  # after the positions, before the energy

    with pytest.raises(KeyboardInterrupt):
        md(EMT(), copper(), path, progress=arm, **options)
    monkeypatch.undo()
    md(EMT(), copper(), path, resume=True)
    for found, expected in zip(read(path, ":"), read(tmp_path / "whole.traj", ":"), strict=True):
        np.testing.assert_allclose(found.positions, expected.positions, atol=1e-10)


def test_a_killed_run_resumes(path):
    script = (
        "import sys; from ase.build import bulk; from ase.calculators.emt import EMT;"
        "from egnn_calc.simulate import md;"
        "md(EMT(), bulk('Cu', cubic=True), sys.argv[1], steps=10**6, interval=1)"
    )
    with subprocess.Popen([sys.executable, "-c", script, path]) as process:
        while process.poll() is None and not (path.exists() and path.stat().st_size > 20_000):
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    steps = read(path).info["step"] + 3
    md(EMT(), copper(), path, resume=True, steps=steps)
    assert [frame.info["step"] for frame in read(path, ":")] == list(range(steps + 1))


def test_a_run_is_neither_overwritten_nor_resumed_as_another(path, potential):
    md(EMT(), copper(), path, steps=2)
    before = path.read_bytes()
    for message, forces, atoms, options in [
        ("exists", EMT(), copper(), {}),
        ("temperature 300.0, not 500", EMT(), copper(), {"resume": True, "temperature": 500}),
        ("another structure", EMT(), bulk("Ni", cubic=True), {"resume": True}),
        ("another potential", potential, copper(), {"resume": True}),
        ("not trained on", "silicon", copper(), {"force": True}),
    ]:
        with pytest.raises(InputError, match=message):
            md(forces, atoms, path, **options)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("atoms", "options", "message"),
    [
        (copper(), {"ensemble": "nvtt"}, "Did you mean 'nvt'"),
        (copper(), {"temperature": float("nan")}, "temperature"),
        (copper(), {"temperature": 0, "ensemble": "nvt"}, "above zero"),
        (copper(), {"timestep": 0}, "timestep"),
        (copper(), {"pressure": 1}, "needs a barostat"),
        (copper(), {"repeat": (2, 2)}, "one or three"),
        (bulk("Cu"), {}, "Nothing in this structure can move"),
        (molecule("N2"), {"repeat": 2}, "not periodic"),
        (molecule("N2"), {"ensemble": "npt"}, "periodic in all three"),
        (Atoms(copper(), constraint=FixAtoms([0])), {"ensemble": "npt"}, "cannot keep constraints"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_anything_is_written(path, atoms, options, message):
    with pytest.raises(InputError, match=message):
        md(EMT(), atoms, path, **options)
    assert not path.exists()


def test_the_command_shows_progress_and_tells_a_blow_up_from_bad_input(path, tmp_path, monkeypatch, capsys):
    write(structure := tmp_path / "[red]sí @1.xyz", silicon())
    status, text = command(
        monkeypatch, capsys, "md", "silicon", structure, "-o", path, "--steps", 5, "--repeat", "2,1,1"
    )
    assert status == 0 and "16 atoms" in text and " K, " in text and "ns/day" in text
    status, text = command(monkeypatch, capsys, "md", "silicon", structure, "-o", path, "--timestep", 90, "--force")
    assert status == 1 and "blew up" in text
    structure.write_text("8\n\nSi 0 0")
    status, text = command(monkeypatch, capsys, "md", "silicon", structure, "-o", path, "--force")
    assert status == 2 and "[red]sí @1.xyz, frame 0 cannot be read" in text


def test_help_has_an_example_and_imports_nothing_heavy():
    script = (
        "import sys; from egnn_calc.cli import app\n"
        "for name in 'md', 'relax', 'check', 'properties': app([name, '--help'], standalone_mode=False)\n"
        "assert not {'ase', 'numpy', 'torch'} & set(sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).count("Example: egnn-calc") == 4


def test_a_thermostat_holds_the_files_own_temperature(tmp_path):
    hot = md("copper", bulk("Cu", cubic=True), tmp_path / "hot.traj", repeat=2, temperature=1600, steps=20)
    later = md("copper", tmp_path / "hot.traj", tmp_path / "later.traj", ensemble="nvt", steps=1)
    assert later.settings.temperature == pytest.approx(hot.temperature)
    assert md("copper", tmp_path / "hot.traj", tmp_path / "later.traj", steps=3, resume=True, force=True).step == 3
