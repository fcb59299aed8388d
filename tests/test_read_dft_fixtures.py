"""Real output of DFT programs, from fixtures/dft. Expected values never pass through ASE's readers or units."""

import gzip
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from ase.data import atomic_numbers
from scipy.constants import physical_constants

from egnn_calc import InputError, read_frames
from egnn_calc.data import check_labels

DFT_DIRECTORY = Path(__file__).parent / "fixtures" / "dft"
HARTREE_EV = physical_constants["Hartree energy in eV"][0]
BOHR_ANGSTROM = physical_constants["Bohr radius"][0] * 1e10
# Absolute tolerances in eV and Å, which cover the rounding of the printed numbers.
TOLERANCES = {"positions": 1e-5, "cell": 1e-5, "energy": 1e-5, "forces": 1e-5, "stress": 1e-5}
FRAME_COUNTS = {
    "espresso/scf.out": 1,
    "espresso/relax.out": 5,
    "espresso/vc-relax.out": 4,
    "espresso/md.out": 4,
    "gpaw/legacy.txt": 3,
    "gpaw/current.txt": 3,
    "nwchem/gradient.nwo": 1,
}
UNREAD_FORMAT = pytest.mark.xfail(
    raises=InputError, strict=True, reason="the reader does not recognise the layout of GPAW's current calculator"
)
OUTPUT_NAMES = [pytest.param(name, marks=[UNREAD_FORMAT] if "current" in name else []) for name in FRAME_COUNTS]


def parse_numbers(elements):
    return np.array([element.text.split() for element in elements], float)


def parse_espresso_step(step):
    """The XML file is in Hartree atomic units, and its stress is positive under compression."""
    atom_elements = step.findall("atomic_structure/atomic_positions/atom")
    expected = {
        "numbers": [atomic_numbers[element.get("name")] for element in atom_elements],
        "positions": parse_numbers(atom_elements) * BOHR_ANGSTROM,
        "cell": parse_numbers(step.find("atomic_structure/cell")) * BOHR_ANGSTROM,
        "energy": float(step.findtext("total_energy/etot")) * HARTREE_EV,
        "forces": parse_numbers(step.findall("forces")).reshape(-1, 3) * HARTREE_EV / BOHR_ANGSTROM,
    }
    # The XML file gives zero for a fixed atom. pw.x removes the net force, so the other atoms give its raw force.
    is_fixed = ~expected["forces"].any(axis=1)
    expected["forces"][is_fixed] = -expected["forces"].sum(axis=0)
    if step.find("stress") is not None:
        stress = -parse_numbers(step.findall("stress")).reshape(3, 3) * HARTREE_EV / BOHR_ANGSTROM**3
        expected["stress"] = stress[[0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]]
    return expected


def read_espresso_steps(path):
    """`output` is a calculation of its own in scf, and in vc-relax, which ends with one in a new plane-wave basis."""
    root = ElementTree.parse(path.with_suffix(".xml")).getroot()
    steps = root.findall("step")
    if root.findtext("input/control_variables/calculation") in ("scf", "vc-relax"):
        steps.append(root.find("output"))
    return [parse_espresso_step(step) for step in steps]


def read_gpaw_steps(path):
    return json.loads(path.with_suffix(".json").read_text())


def read_nwchem_steps(path):
    """The positions come from the input file, and the labels from the printed energy and gradient in atomic units."""
    geometry = np.array(re.findall(r"(?m)^  ([OH]) (\S+) (\S+) (\S+)$", path.with_suffix(".nw").read_text()))
    text = path.read_text()
    rows = text.split("DFT ENERGY GRADIENTS")[1].splitlines()[4 : 4 + len(geometry)]
    gradient = np.array([row.split()[5:] for row in rows], float)
    expected = {
        "numbers": [atomic_numbers[symbol] for symbol in geometry[:, 0]],
        "positions": geometry[:, 1:].astype(float),
        "cell": np.zeros((3, 3)),
        "energy": float(re.search(r"Total DFT energy = +(\S+)", text)[1]) * HARTREE_EV,
        "forces": -gradient * HARTREE_EV / BOHR_ANGSTROM,
    }
    return [expected]


def read_expected_steps(name):
    readers = {"espresso": read_espresso_steps, "gpaw": read_gpaw_steps, "nwchem": read_nwchem_steps}
    path = DFT_DIRECTORY / name
    steps = readers[path.parent.name](path)
    assert len(steps) == FRAME_COUNTS[name]
    return steps


def assert_frames_match_steps(frames, steps):
    for atoms, expected in zip(frames, steps, strict=True):
        actual = {"numbers": atoms.numbers, "positions": atoms.positions, "cell": atoms.cell.array} | atoms.calc.results
        assert actual.keys() == expected.keys()
        assert atoms.numbers.tolist() == expected["numbers"]
        assert not atoms.constraints
        for name in expected.keys() - {"numbers"}:
            relative_tolerance = 2e-7 if name == "energy" else 0  # the CODATA releases differ by 1e-7
            np.testing.assert_allclose(actual[name], expected[name], relative_tolerance, TOLERANCES[name], err_msg=name)


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_output_gives_the_geometry_and_labels_of_every_step(name):
    frames = read_frames(DFT_DIRECTORY / name)
    assert_frames_match_steps(frames, read_expected_steps(name))
    assert [atoms.info["frame"] for atoms in frames] == list(range(FRAME_COUNTS[name]))
    check_labels(frames)


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_gzipped_output_gives_the_same_steps(tmp_path, name):
    path = tmp_path / "run.gz"
    path.write_bytes(gzip.compress((DFT_DIRECTORY / name).read_bytes()))
    assert_frames_match_steps(read_frames(path), read_expected_steps(name))


def test_directory_search_reads_the_output_and_skips_the_other_files(tmp_path):
    for name in "md.in", "md.out", "md.xml", "Si.ld1.in":
        shutil.copy(DFT_DIRECTORY / "espresso" / name, tmp_path)
    assert_frames_match_steps(read_frames(tmp_path), read_expected_steps("espresso/md.out"))


def test_killed_espresso_run_keeps_its_complete_steps(tmp_path):
    text = (DFT_DIRECTORY / "espresso/md.out").read_text()
    path = tmp_path / "md.out"
    path.write_text(text[: text.rindex("iteration #")])
    with pytest.warns(UserWarning, match="md.out, frame 3: the run is cut short"):
        frames = read_frames(path)
    assert_frames_match_steps(frames, read_expected_steps("espresso/md.out")[:3])


def test_unconverged_espresso_run_gives_no_frame():
    with pytest.raises(InputError, match=r"unconverged\.out"):
        read_frames(DFT_DIRECTORY / "espresso/unconverged.out")


@pytest.mark.xfail(raises=AssertionError, strict=True, reason="the reader reports the intact file as damaged")
def test_unconverged_espresso_run_is_reported_as_unconverged():
    with pytest.raises(InputError, match="did not converge"):
        read_frames(DFT_DIRECTORY / "espresso/unconverged.out")


def test_wrong_force_sign_is_detected_in_real_md_frames():
    frames = read_frames(DFT_DIRECTORY / "espresso/md.out")
    for atoms in frames:
        atoms.calc.results["forces"] = -atoms.calc.results["forces"]
    with pytest.raises(InputError, match="sign"):
        check_labels(frames)
