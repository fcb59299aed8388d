"""Files, folders and the formats of training sets."""

import gzip

import ase.db
import numpy as np
import pytest
from ase import Atoms
from ase.units import Bohr, Hartree
from hypothesis import given, settings
from hypothesis import strategies as st

from egnn_calc.data import read_frames
from egnn_calc.errors import InputError

XYZ = """2
Lattice="4 0 0 0 5 0 0 0 6" Properties=species:S:1:pos:R:3:forces:R:3 energy=-1.5
O 0.0 0.0 0.0 0.25 0.00 0.00
H 1.0 0.0 0.0 -0.25 0.00 0.00
"""
N2P2 = """begin set=train
comment from the beginning of a run
lattice 4 0 0
lattice 0 5 0
lattice 0 0 6
atom 0 0 0 O 0 0 0.25 0 0
atom 1 0 0 H 0 0 -0.25 0 0
energy -1.5
charge 0
end
"""
CFG = """BEGIN_CFG
 Size
    2
 Supercell
    4 0 0
    0 5 0
    0 0 6
 AtomData: id type direct_x direct_y direct_z fx fy fz
    1 1 0 0 0 0.25 0 0
    2 0 0.25 0 0 -0.25 0 0
 Energy
    -1.5
 PlusStress: xx yy zz xy xz yz
    120 240 360 720 600 480
 Feature EFS_by VASP
END_CFG
"""
TEXTS = {"a.xyz": XYZ, "input.data": N2P2, "a.cfg": CFG}
KEYWORDS = {"units": "eV,angstrom", "elements": ["H", "O"]}
POSITIONS, FORCES = np.array([[0, 0, 0], [1, 0, 0]]), np.array([[0.25, 0, 0], [-0.25, 0, 0]])
seeded = settings(derandomize=True, deadline=None, max_examples=80, database=None)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def assert_hydroxyl(atoms, energy=1.0, length=1.0):
    assert list(atoms.symbols) == ["O", "H"]
    assert atoms.get_potential_energy() == pytest.approx(-1.5 * energy)
    np.testing.assert_allclose(atoms.positions, POSITIONS * length)
    np.testing.assert_allclose(atoms.get_forces(), FORCES * energy / length, rtol=1e-6)


@seeded
@given(
    name=st.sampled_from(sorted(TEXTS)),
    mark=st.sampled_from(["", "\ufeff"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    gap=st.sampled_from(["", "\n", " \n\n"]),
    zipped=st.booleans(),
)
def test_the_way_a_file_was_saved_changes_nothing(tmp_path_factory, name, mark, newline, gap, zipped):
    data = (mark + (TEXTS[name] + gap) * 3).replace("\n", newline).encode()
    path = tmp_path_factory.mktemp("saved") / f"é [1]@2 {name}{'.gz' * zipped}"
    path.write_bytes(gzip.compress(data) if zipped else data)
    frames = read_frames(path, **KEYWORDS)
    assert [atoms.info["frame"] for atoms in frames] == [0, 1, 2]
    for atoms in frames:
        assert_hydroxyl(atoms)
        assert atoms.pbc.all() and atoms.get_volume() == pytest.approx(120)


@seeded
@given(name=st.sampled_from(sorted(TEXTS)), data=st.data())
def test_a_file_cut_anywhere_in_its_last_frame_names_that_frame(tmp_path_factory, name, data):
    text = TEXTS[name]
    path = write(tmp_path_factory.mktemp("cut") / name, text + text[: data.draw(st.integers(1, len(text) - 2))])
    with pytest.raises(InputError, match=f"{name}, frame 1"):
        read_frames(path, **KEYWORDS)


def test_gpumd_keywords_may_have_any_case(tmp_path):
    text = XYZ.replace("Lattice=", "lattice = ").replace("Properties=species:S:1:pos:R", "PROPERTIES=Species:s:1:Pos:r")
    (atoms,) = read_frames(write(tmp_path / "train.xyz", text))
    assert_hydroxyl(atoms)
    assert atoms.pbc.all()


def test_units_are_asked_for_and_spare_the_other_files(tmp_path):
    paths = [write(tmp_path / "input.data", N2P2), write(tmp_path / "a.xyz", XYZ)]
    with pytest.raises(InputError, match=r"input\.data does not record its units.*--units"):
        read_frames(paths)
    atomic, plain = read_frames(paths, units="Hartree, bohr")
    assert_hydroxyl(atomic, Hartree, Bohr)
    assert atomic.get_volume() == pytest.approx(120 * Bohr**3)
    assert_hydroxyl(plain)
    with pytest.raises(InputError, match="Did you mean 'hartree'"):
        read_frames(paths, units="hartee,bohr")


def test_units_never_apply_or_lapse_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="not in the usual eV"):
        assert_hydroxyl(read_frames(write(tmp_path / "a.xyz", XYZ), units="hartree,bohr")[0], Hartree, Bohr)
    with pytest.warns(UserWarning, match="ignored"):
        assert_hydroxyl(read_frames(write(tmp_path / "a.cfg", CFG), units="hartree,bohr", elements=["H", "O"])[0])


def test_mlip_needs_its_elements_and_gives_a_virial(tmp_path):
    path = write(tmp_path / "a.cfg", CFG)
    for elements in (None, ["H"], ["H", "Oxygen"]):
        with pytest.raises(InputError, match="--elements"):
            read_frames(path, elements=elements)
    np.testing.assert_allclose(read_frames(path, elements=["H", "O"])[0].get_stress(), -np.arange(1, 7))


@pytest.mark.parametrize("keys", ["z R E F", "nuclear_charges coords energies forces"])
def test_md17_files_are_converted_from_the_given_units(tmp_path, keys):
    np.savez(tmp_path / "a.npz", **dict(zip(keys.split(), ([8, 1], [POSITIONS], [[-1.5]], [FORCES]))))
    with pytest.raises(InputError, match="units"):
        read_frames(tmp_path / "a.npz")
    assert_hydroxyl(read_frames(tmp_path / "a.npz", units="kcal/mol,angstrom")[0], energy=0.0433641)


def test_units_recorded_in_an_npz_file_win(tmp_path):
    np.savez(tmp_path / "a.npz", z=[8, 1], R=[POSITIONS], E=[-1.5], F=[FORCES], e_unit="eV", r_unit="Ang")
    assert_hydroxyl(read_frames(tmp_path / "a.npz", units="hartree,bohr")[0])


def test_pickled_arrays_are_not_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", z=np.array([8, 1], dtype=object), R=[POSITIONS], E=[-1.5])
    with pytest.raises(InputError, match="pickle"):
        read_frames(tmp_path / "a.npz", **KEYWORDS)


@pytest.mark.parametrize("layout", ["raw", "npy", "mixed"])
def test_deepmd_systems_are_found_in_a_tree(tmp_path, layout):
    system = write(tmp_path / "set" / "OH" / "type.raw", "0 0" if layout == "mixed" else "1 0").parent
    arrays = {"coord": POSITIONS, "force": FORCES, "energy": -1.5, "box": np.diag([4, 5, 6]), "virial": 120 * np.eye(3)}
    if layout == "mixed":
        arrays["real_atom_types"] = [1, 0]
        write(system / "type_map.raw", "H\nO\n")
    for name, values in arrays.items():
        if layout == "raw":
            np.savetxt(system / f"{name}.raw", [np.ravel(values)] * 2)
        else:
            (system / "set.000").mkdir(exist_ok=True)
            np.save(system / "set.000" / name, np.squeeze([np.ravel(values)] * 2))
    _, atoms = read_frames(tmp_path, elements=["H", "O"])
    assert_hydroxyl(atoms)
    np.testing.assert_allclose(atoms.get_stress(), [-1, -1, -1, 0, 0, 0])


def test_a_database_gives_its_keys_and_data(tmp_path):
    database = ase.db.connect(tmp_path / "a.db")
    database.write(Atoms("OH", POSITIONS), dft_energy=-1.5, config_type="md", data={"dft_forces": FORCES})
    (atoms,) = read_frames(tmp_path / "a.db")
    assert_hydroxyl(atoms)
    assert atoms.info["config_type"] == "md"


def test_folders_and_globs_give_each_file_once_in_natural_order(tmp_path):
    paths = [write(tmp_path / f"run{number}" / "OUTCAR.xyz", XYZ) for number in (2, 10)]
    write(tmp_path / "run2" / "notes.txt", "Not data.")
    for given_as in (tmp_path, f"{tmp_path}/run*", f"{tmp_path}/**/*.xyz", [paths[0], tmp_path]):
        assert [atoms.info["source"] for atoms in read_frames(given_as)] == list(map(str, paths))
    write(tmp_path / "start.xyz", "1\n\nH 0 0 0\n")
    with pytest.warns(UserWarning, match=r"start\.xyz holds no energies"):
        assert len(read_frames(tmp_path)) == 2


def test_paths_that_give_nothing_are_errors(tmp_path):
    notes, empty = write(tmp_path / "notes.txt", "Not data."), write(tmp_path / "empty.xyz", "")
    for path in (notes, empty, tmp_path, tmp_path / "absent*", [], write(tmp_path / "x" / ".a.gz", "plain")):
        with pytest.raises(InputError):
            read_frames(path)
