"""Files of format 1, as commit a243166 wrote them, open and resume. See fixtures/README.md.

These tests use only names that the manual documents, so that they outlive a change of the package's internals.
"""

import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest
from ase.calculators.emt import EMT
from ase.io import read
from fixtures.references import DTYPES, assert_matches_references

from egnn_calc import EGNNCalculator, InputError, Potential, distill, read_frames, train
from egnn_calc.simulate import md

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "format-1"
POTENTIAL_FILES = {
    "small": "small.safetensors",
    "medium": "medium.safetensors",
    "classic": "classic.safetensors",
    "checkpoint": "run.checkpoint",
}
TRAINING_OPTIONS = {
    "steps": 130,
    "valid": "validation.extxyz",
    "start": "small.safetensors",
    "checkpoint": "run.checkpoint",
    "threads": 1,
    "progress": False,
}
DISTILLATION_OPTIONS = {"temperature": 600, "record": "labels.extxyz", "threads": 1, "progress": False}
STORED_LABEL_COUNT = 39
MD_STRUCTURE_FILES = {"nve": "constrained.extxyz", "nvt": "alloy.extxyz", "npt": "alloy.extxyz"}


@pytest.fixture(scope="module")
def unpacked_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-1")
    shutil.copytree(FIXTURE_DIRECTORY, directory, dirs_exist_ok=True)
    for path in directory.glob("*.xz"):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
        path.unlink()
    return directory


@pytest.fixture(autouse=True)
def working_directory(unpacked_directory, tmp_path, monkeypatch):
    """Each test runs in its own copy of the fixtures, since resuming modifies them."""
    shutil.copytree(unpacked_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def teacher_positions(monkeypatch):
    """The positions of each structure that EMT evaluates."""
    positions = []
    original_calculate = EMT.calculate

    def record_positions(calculator, atoms, *arguments, **keywords):
        positions.append(atoms.positions.copy())
        original_calculate(calculator, atoms, *arguments, **keywords)

    monkeypatch.setattr(EMT, "calculate", record_positions)
    return positions


def get_frame_arrays(atoms):
    return {
        "numbers": atoms.numbers,
        "positions": atoms.positions,
        "cell": atoms.cell.array,
        "momenta": atoms.get_momenta(),
        "energy": atoms.get_potential_energy(),
        "forces": atoms.get_forces(apply_constraint=False),
        "stress": atoms.calc.results.get("stress", np.zeros(0)),
    }


def assert_frames_identical(actual_frames, expected_frames):
    assert expected_frames
    for actual, expected in zip(actual_frames, expected_frames, strict=True):
        np.testing.assert_equal(get_frame_arrays(actual), get_frame_arrays(expected))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", POTENTIAL_FILES)
def test_stored_potential_reproduces_its_predictions(name, dtype):
    assert_matches_references(f"{name}.json", POTENTIAL_FILES[name], dtype)


@pytest.mark.parametrize("name", POTENTIAL_FILES)
def test_stored_potential_reproduces_its_predictions_after_saving_again(name):
    Potential.load(POTENTIAL_FILES[name]).save("copy.safetensors")
    assert_matches_references(f"{name}.json", "copy.safetensors", "float64")


@pytest.mark.parametrize("name", ["small", "medium", "classic"])
def test_stored_potential_keeps_its_extrapolation_threshold_and_errors(name):
    contents = Path(POTENTIAL_FILES[name]).read_bytes()
    header_size = int.from_bytes(contents[:8], "little")
    header = json.loads(json.loads(contents[8 : 8 + header_size])["__metadata__"]["egnn-calc"])
    potential = Potential.load(POTENTIAL_FILES[name])
    assert header["version"] == 1
    assert potential.uncertainty.alarm == header["uncertainty"]["alarm"]
    assert potential.errors["validation"]["forces"] == header["errors"]["validation"]["forces"]


def test_stored_checkpoint_has_no_uncertainty():
    with pytest.raises(InputError, match="uncertainty"):
        EGNNCalculator("run.checkpoint").get_uncertainty(read("alloy.extxyz"))


def test_stored_checkpoint_resumes_to_the_reference_result():
    """The stored steps ran on two threads, so a run that starts again on one thread misses these tolerances."""
    potential = train("train.extxyz", resume=True, **TRAINING_OPTIONS)
    predictions = potential.predict(read("validation.extxyz", ":"))
    expected = json.loads(Path("checkpoint-resumed.json").read_text())
    for name, tolerance in {"energy": 2e-5, "forces": 5e-5, "stress": 2e-6}.items():
        actual = [getattr(prediction, name) for prediction in predictions]
        np.testing.assert_allclose(actual, expected[name], rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    ("path", "changed_options"),
    [("train.extxyz", {"seed": 1}), ("train.extxyz", {"start": None}), ("fewer.extxyz", {})],
    ids=["seed", "initial potential", "frames"],
)
def test_stored_checkpoint_refuses_other_inputs(path, changed_options):
    lines = Path("train.extxyz").read_text().splitlines(keepends=True)
    Path("fewer.extxyz").write_text("".join(lines[int(lines[0]) + 2 :]))
    contents = Path("run.checkpoint").read_bytes()
    with pytest.raises(InputError, match=r"run\.checkpoint"):
        train(path, resume=True, **TRAINING_OPTIONS | changed_options)
    assert Path("run.checkpoint").read_bytes() == contents


@pytest.mark.filterwarnings("ignore:The student is poor")
def test_stored_labels_alone_train_a_student(teacher_positions):
    stored_frames = read_frames("labels.extxyz")
    options = DISTILLATION_OPTIONS | {"minutes": 0.05, "labels": STORED_LABEL_COUNT}
    potential = distill("emt", "alloy.extxyz", resume=True, **options)
    assert teacher_positions == []
    assert_frames_identical(read_frames("labels.extxyz"), stored_frames)
    assert potential.provenance["distillation"]["labels"] == STORED_LABEL_COUNT
    assert potential.errors["fresh"]["frames"] == 1
    assert potential.provenance["frames"] + potential.errors["validation"]["frames"] == STORED_LABEL_COUNT - 1


@pytest.mark.filterwarnings("ignore:The student is poor")
def test_stored_labels_are_extended_and_not_recomputed(teacher_positions):
    stored_frames = read_frames("labels.extxyz")
    options = DISTILLATION_OPTIONS | {"minutes": 0.05, "labels": STORED_LABEL_COUNT + 1}
    potential = distill("emt", "alloy.extxyz", resume=True, **options)
    *reused_frames, new_frame = read_frames("labels.extxyz")
    assert_frames_identical(reused_frames, stored_frames)
    assert potential.provenance["distillation"]["labels"] == STORED_LABEL_COUNT + 1
    assert len(teacher_positions) == 1
    np.testing.assert_allclose(teacher_positions[0], new_frame.positions, rtol=0, atol=1e-7)
    assert all(np.abs(atoms.positions - new_frame.positions).max() > 1e-3 for atoms in stored_frames)


@pytest.mark.parametrize("ensemble", MD_STRUCTURE_FILES)
def test_stored_trajectory_resumes_to_the_reference_frames(ensemble):
    """The call gives no settings, so the file must supply its step count, timestep, temperature, pressure and seed."""
    path = f"{ensemble}.traj"
    stored_frames = read(path, ":")
    reported_steps = []
    md(
        "small.safetensors",
        MD_STRUCTURE_FILES[ensemble],
        path,
        resume=True,
        progress=lambda state: reported_steps.append(state.step),
    )
    frames = read(path, ":")
    assert reported_steps == list(range(20, 41))
    assert [atoms.info["step"] for atoms in frames] == [0, 10, 20, 30, 40]
    assert_frames_identical(frames[:3], stored_frames)
    tolerances = {"positions": 1e-5, "cell": 1e-5, "momenta": 1e-4, "energy": 5e-5, "forces": 5e-5, "stress": 2e-6}
    for actual, expected in zip(frames, read(f"{ensemble}-resumed.traj", ":"), strict=True):
        actual_arrays = get_frame_arrays(actual)
        expected_arrays = get_frame_arrays(expected)
        for name, tolerance in tolerances.items():
            if np.size(expected_arrays[name]):
                np.testing.assert_allclose(
                    actual_arrays[name], expected_arrays[name], rtol=0, atol=tolerance, err_msg=name
                )
