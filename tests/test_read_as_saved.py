"""Real files, as their programs saved them."""

import gzip
import json
from pathlib import Path

import pytest

from egnn_calc.data import check_labels, read_frames

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "data" / "as-saved"
if not FOLDER.is_dir():
    pytest.skip("the reference files in ../shared/data/as-saved are absent", allow_module_level=True)
EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))
KEYWORDS = {
    "gap-si.xyz": {"prefix": "dft_"},
    "mlip-train.cfg": {"elements": ["Cu"]},
    "n2p2/input.data": {"units": "hartree,bohr"},
    "md17-ethanol.npz": {"units": "kcal/mol,angstrom"},
}


def close(value):
    return pytest.approx(value, rel=1e-6, abs=1e-12)


@pytest.mark.filterwarnings("ignore:.*OUTCAR, frame 2. the run is cut short")
@pytest.mark.parametrize("name", EXPECTED)
def test_a_real_file_gives_its_known_labels(name):
    expected, frames = EXPECTED[name], read_frames(FOLDER / name, **KEYWORDS.get(name, {}))
    first, last = frames[0].calc.results, frames[-1].calc.results
    assert len(frames) == expected["frames"]
    assert frames[0].get_chemical_formula() == expected["formula"]
    assert first["energy"] == close(expected.get("free_energy", expected["energy"]))
    assert first["forces"][0] == close(expected["force"])
    assert first.get("stress") == (expected["stress"] and close(expected["stress"]))
    if "last_energy" in expected:
        assert last["energy"] == close(expected["last_energy"])
        assert last["forces"][0] == close(expected["last_force"])
    check_labels(frames)


@pytest.mark.filterwarnings("ignore:.*the run is cut short")
@pytest.mark.parametrize("name", ["aims.out", "espresso-pw.out", "gaussian.log", "orca.out", "vasp-outcar/OUTCAR"])
def test_a_gzipped_output_gives_the_same_frames(tmp_path, name):
    (tmp_path / "run.gz").write_bytes(gzip.compress((FOLDER / name).read_bytes()))
    assert read_frames(tmp_path / "run.gz") == read_frames(FOLDER / name)
