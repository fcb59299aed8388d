"""`distill` and `select`, with EMT as the teacher."""

import time

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.constraints import FixAtoms
from ase.md.langevin import Langevin
from ase.md.velocitydistribution import thermalize_momenta

from egnn_calc import EGNNCalculator, InputError, Potential, distill, read_frames, select
from egnn_calc.distillation import exploring
from egnn_calc.simulate import md

pytestmark = pytest.mark.filterwarnings("ignore:The student is poor")  # most get only seconds


def alloy():
    atoms = bulk("Cu", a=3.85, cubic=True)
    atoms.symbols[:2] = "Au"
    return atoms


class Moody(EMT):
    """It calls `mood` with the number of each calculation."""

    def __init__(self, mood=lambda _: None):
        super().__init__()
        self.mood, self.count = mood, 0

    def calculate(self, *arguments):
        self.count += 1
        self.mood(self.count)
        super().calculate(*arguments)


def quick(teacher, tmp_path, structure=None, **options):
    defaults = {"minutes": 0.05, "labels": 24, "record": tmp_path / "labels.xyz", "progress": False, "threads": 1}
    return distill(teacher, structure or alloy(), 600, **defaults | options)


def test_the_student_matches_the_teachers_own_md(tmp_path):
    given = alloy()
    quick(EMT(), tmp_path, record=tmp_path / "compiling.xyz")
    student = quick(EMT(), tmp_path, given, minutes=0.3, labels=200)
    assert given == alloy() and given.calc is None
    atoms, random, forces = alloy().repeat(2), np.random.default_rng(1), []
    atoms.calc, calc = EMT(), EGNNCalculator(student)
    thermalize_momenta(atoms, 1200, rng=random)
    dynamics = Langevin(atoms, 5 * units.fs, temperature_K=600, friction=0.02, fixcm=False, rng=random)
    for _ in range(10):
        dynamics.run(20)
        forces.append([atoms.get_forces(), calc.get_forces(atoms)])
        assert calc.get_uncertainty(atoms).max() < student.uncertainty.alarm
    true, found = np.swapaxes(forces, 0, 1)
    assert (error := (found - true).std()) < 0.03 * true.std()
    assert 0.4 < student.errors["fresh"]["forces"]["rmse"] / error < 2.5

    labels = read_frames(tmp_path / "labels.xyz")
    assert len(labels) == student.provenance["distillation"]["labels"]
    np.testing.assert_allclose(labels[-1].get_stress(), EMT().get_stress(labels[-1].copy()), atol=1e-7)
    fresh = sum(frame.info["config_type"] == "fresh" for frame in labels)
    assert student.provenance["frames"] + student.errors["validation"]["frames"] == len(labels) - fresh


def test_failures_are_skipped_and_counted_within_the_cap(tmp_path):
    def mood(count):
        if count % 5 == 0:
            raise RuntimeError("SCF did not converge")

    summary = quick(teacher := Moody(mood), tmp_path, minutes=0.1).provenance["distillation"]
    assert teacher.count == 24
    assert (summary["labels"], summary["failures"]) == (20, 4)


def test_a_teacher_that_never_works_is_quoted_and_replaces_no_file(tmp_path):
    (tmp_path / "labels.xyz").write_text("earlier labels")
    with pytest.raises(InputError, match=r"failed on 5 frames in a row.*EMT.*Fe"):
        quick(EMT(), tmp_path, bulk("Fe"), force=True)
    with pytest.raises(InputError, match="exists"):
        quick(EMT(), tmp_path)
    assert (tmp_path / "labels.xyz").read_text() == "earlier labels"


def test_a_crash_loses_no_label_and_resuming_repeats_none(tmp_path):
    def mood(count):
        if count == 11:
            raise KeyboardInterrupt

    path = tmp_path / "labels.xyz"
    with pytest.raises(KeyboardInterrupt) as stop:
        quick(Moody(mood), tmp_path, minutes=0.1)
    assert "keeps the 10 labels" in stop.value.__notes__[0]
    whole = path.read_bytes()
    path.write_bytes(whole + whole[:900])  # as a kill in the middle of a write leaves it
    for teacher, structure, words in (LennardJones(), None, "did not get from"), (Moody(), bulk("Cu"), "another run"):
        with pytest.raises(InputError, match=words):
            quick(teacher, tmp_path, structure, resume=True)
    quick(teacher := Moody(), tmp_path, minutes=0.1, resume=True)
    assert path.read_bytes().startswith(whole)
    assert (teacher.count, len(read_frames(path))) == (14, 24)
    teacher = Moody()
    assert quick(teacher, tmp_path, resume=True).errors["fresh"]["frames"] == 2
    assert teacher.count == 0


def test_a_teacher_too_slow_for_the_time_is_reported_after_a_few_labels(tmp_path):
    with pytest.raises(InputError, match=r"too few. Give at least 1, or give --labels"):
        quick(teacher := Moody(lambda _: time.sleep(0.2)), tmp_path, labels=None)
    assert teacher.count == 3


def test_a_slab_keeps_its_vacuum_and_its_labels_hold_the_raw_forces(tmp_path):
    slab = fcc111("Cu", (2, 2, 3), vacuum=5)
    slab.set_constraint(FixAtoms(range(4)))
    quick(EMT(), tmp_path, slab)
    for frame in read_frames(tmp_path / "labels.xyz"):
        assert len(frame) == 24 and np.array_equal(frame.cell[2].round(7), slab.cell[2].round(7))
        np.testing.assert_allclose(frame.get_forces(), EMT().get_forces(frame.copy()), atol=1e-6)
        assert frame.get_forces().all()


def test_only_small_crystals_are_repeated():
    boxed = molecule("H2O", vacuum=5, pbc=True)
    charged, chain = bulk("Cu"), Atoms("C2", [[0, 0, 0], [1.3, 0, 0]], cell=[2.6, 15, 15], pbc=True)
    charged.info["charge"] = 1
    found = [
        exploring.prepared(atoms)[0] for atoms in (bulk("Cu"), alloy() * 2, molecule("H2O"), boxed, charged, chain)
    ]
    assert [len(atoms) for atoms in found] == [32, 32, 3, 3, 1, 32]
    assert found[-1].cell.lengths()[1:].tolist() == [15, 15]


def test_many_structures_keep_to_the_cap_and_leave_out_no_element_nor_break_the_file(tmp_path):
    structures = [*(bulk("Cu", a=3.5 + n / 200) for n in range(40)), bulk("Ni")]
    for atoms in structures:
        atoms.info["weight"], atoms.arrays["residuenames"] = True, np.array([""])
    assert quick(EMT(), tmp_path, structures, minutes=0.1).elements == ["Ni", "Cu"]
    stages = [atoms.info["config_type"] for atoms in read_frames(tmp_path / "labels.xyz")]
    assert (len(stages), stages.count("rattled"), stages.count("fresh")) == (24, 6, 2)


def test_a_structure_that_the_teacher_cannot_label_is_named_before_the_time_is_spent(tmp_path):
    with pytest.raises(InputError, match=r"no label for Fe32: .*EMT"):
        quick(EMT(), tmp_path, [bulk("Cu"), bulk("Fe")], minutes=10, labels=40)


def test_a_poor_student_comes_with_a_warning(tmp_path):
    noise = np.random.default_rng(0)

    class Noisy(EMT):
        def calculate(self, *arguments):
            super().calculate(*arguments)
            self.results["forces"] = noise.normal(0, 2, (32, 3))

    with pytest.warns(UserWarning, match="The student is poor"):
        quick(Noisy(), tmp_path)


@pytest.mark.parametrize(
    ("teacher", "structure", "options", "words"),
    [
        ("sevenet", None, {}, "Did you mean 'sevennet'"),
        ("no_such_module:make", None, {}, "cannot be imported"),
        (EMT, None, {}, "must be an ASE calculator"),
        ("emt", Atoms("Cu"), {}, "nothing to learn"),
        ("emt", Atoms("Cu2"), {}, "overlap"),
        ("emt", None, {"labels": 3}, "at least 12"),
        ("emt", None, {"minutes": 0}, "above zero"),
        ("emt", None, {"size": "tiny"}, "no size"),
        ("emt", None, {"cutoff": 50}, "cutoff must"),
        ("emt", None, {"resume": True}, "no .*labels.xyz to resume"),
    ],
)
def test_bad_input_is_refused_before_the_teacher_is_called(tmp_path, teacher, structure, options, words):
    with pytest.raises(InputError, match=words):
        quick(teacher, tmp_path, structure, **options)
    assert not list(tmp_path.iterdir())


def test_the_command_takes_a_users_own_module(command, tmp_path):
    (tmp_path / "my_teacher.py").write_text("from ase.calculators.emt import EMT\ndef make():\n    return EMT()\n")
    alloy().write("POSCAR")
    words = "distill", "my_teacher:make", "POSCAR", "-o", "out", "--minutes", "0.08", "--labels", "20"
    status, _, messages = command(*words)
    assert status == 0 and "fresh frames at 600 K" in messages and "× as fast as EMT" in messages
    assert Potential.load("out").elements == ["Cu", "Au"] and len(read_frames("out.extxyz")) == 20
    status, _, messages = command(*words)
    assert status == 2 and "Go on with --resume --force" in messages and "--force alone deletes them" in messages


def silicon(scale=1.0, seed=0):
    atoms = bulk("Si", a=5.469 * scale, cubic=True).repeat(2)
    atoms.rattle(0.01, seed=seed)
    return atoms


def test_select_prefers_the_unknown_but_not_twice():
    squeezed, pinched = [silicon(0.8, seed) for seed in range(5)], silicon()
    pinched.set_distance(9, 8, 1.75)
    frames = [*(silicon(seed=seed) for seed in range(20)), *squeezed, pinched]
    worst = [EGNNCalculator("silicon").get_uncertainty(atoms).max() for atoms in frames]
    assert set(np.argsort(worst)[-5:]) == set(range(20, 25))  # by uncertainty alone, all would be alike
    first, second = select("silicon", iter(frames), 2)
    assert (first.info["origin"], second.info["origin"]) == (np.argmax(worst), 25)
    with pytest.raises(InputError, match="structure 1: Atoms overlap"):
        select("silicon", [pinched, pinched + pinched[:1]])
    assert first.info["uncertainty"] == pytest.approx(max(worst), rel=1e-3)


def test_selected_frames_carry_no_predictions_into_the_next_training(command, tmp_path):
    md("silicon", silicon(), tmp_path / "run.traj", steps=40, temperature=900)
    status, text, _ = command("select", "silicon", "run.traj", "-n", "50", "-o", "picked.xyz")
    assert status == 0 and "Saved 5 frames" in text
    for atoms in ase.io.read("picked.xyz", ":"):
        assert atoms.calc is None and set(atoms.info) == {"origin", "uncertainty"}
        np.testing.assert_allclose(atoms.positions, ase.io.read("run.traj", atoms.info["origin"]).positions, atol=1e-7)
    for words, cause in [
        (("silicon", "run.traj", "-o", "picked.xyz"), "exists"),
        (("silicon", "run.traj", "-o", "POSCAR"), "holds one structure"),
        (("copper", "run.traj", "-o", "new.xyz"), "run.traj, frame 0: This potential was not trained on element Si"),
        (("silicon", "run.traj", "-o", "new.xyz", "-n", "0"), "at least 1"),
    ]:
        status, _, messages = command("select", *words)
        assert status == 2 and cause in messages
