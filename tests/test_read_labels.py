"""Label keys, their conversion, and frames in memory."""

import subprocess
import sys

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from hypothesis import given, settings
from hypothesis import strategies as st

from egnn_calc.data import labelled, place, read_frames
from egnn_calc.errors import InputError

FORCES = np.array([[0.1, 0.2, 0.3], [-0.1, -0.2, -0.3]])


def frame(comment, columns="forces:R:3"):
    rows = "".join(f"Cu {i} 0 0 {x} {y} {z}\n" for i, (x, y, z) in enumerate(FORCES))
    return f'2\nLattice="2 0 0 0 3 0 0 0 4" Properties=species:S:1:pos:R:3:{columns} {comment}\n{rows}'


def read(folder, text, **keywords):
    (folder / "a.xyz").write_text(text)
    return read_frames(folder / "a.xyz", **keywords)


def copper():
    atoms = bulk("Cu", cubic=True)
    atoms.rattle(0.1, seed=1)
    atoms.calc = EMT()
    atoms.get_stress()
    return atoms


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    pattern=st.sampled_from(["{}", "REF_{}", "dft_{}", "{}_xtb"]),
    case=st.sampled_from([str.lower, str.capitalize]),
    force=st.sampled_from(["force", "forces"]),
    tensor=st.sampled_from(["stress", "virial"]),
    order=st.sampled_from([[0, 1, 2, 3, 4, 5], [0, 5, 4, 5, 1, 3, 4, 3, 2]]),
    stress=st.lists(st.floats(-1, 1), min_size=6, max_size=6),
    energy=st.floats(-1e5, 1e5),
)
def test_usual_keys_give_the_same_labels(tmp_path_factory, pattern, case, force, tensor, order, stress, energy):
    numbers = " ".join(map(str, np.array(stress)[order] * (-24 if tensor == "virial" else 1)))
    comment = f'{pattern.format(case("energy"))}={energy} {pattern.format(case(tensor))}="{numbers}"'
    (atoms,) = read(tmp_path_factory.mktemp("keys"), frame(comment, pattern.format(case(force)) + ":R:3"))
    assert atoms.get_potential_energy() == energy
    np.testing.assert_array_equal(atoms.get_forces(), FORCES)
    np.testing.assert_allclose(atoms.get_stress(), stress, atol=1e-12)


def test_two_candidates_are_an_error_until_a_prefix_picks_one(tmp_path):
    text = frame("energy=1 dft_energy=2") + frame("energy=1 DFT_energy=3")
    with pytest.raises(InputError, match=r"a.xyz, frame 0.*energy, dft_energy.*--prefix"):
        read(tmp_path, text)
    assert [atoms.calc.results for atoms in read(tmp_path, text, prefix="dft_")] == [{"energy": 2}, {"energy": 3}]
    assert read(tmp_path, text, prefix="")[0].get_potential_energy() == 1


def test_a_prefix_spares_files_without_it_but_must_be_somewhere(tmp_path):
    (tmp_path / "b.xyz").write_text(frame("energy=1 dft_energy=2"))
    with pytest.raises(InputError, match="prefix 'dft_'"):
        read(tmp_path, frame("energy=5"), prefix="dft_")
    assert [atoms.get_potential_energy() for atoms in read_frames(tmp_path, prefix="dft_")] == [5, 2]


@pytest.mark.parametrize(
    "comment",
    [
        "energy=1 free_energy=2",
        "energy=2 REF_energy=2",
        "energy=2 kinetic_energy=1 energy_per_atom=1 config_energy_weight=3 calculate_stress=T largest_force=0.3",
    ],
)
def test_the_energy_is_the_one_that_the_forces_belong_to(tmp_path, comment):
    assert read(tmp_path, frame(comment))[0].get_potential_energy() == 2


def test_missing_labels_stay_missing(tmp_path):
    text = frame("") + frame("energy=1", "velo:R:3") + '1\nenergy=1 stress="1 1 1 0 0 0"\nH 0 0 0\n'
    assert [list(atoms.calc.results) for atoms in read(tmp_path, text)] == [["forces"], ["energy"], ["energy"]]
    with pytest.warns(UserWarning, match="frame 3 has no labels"):
        read(tmp_path, text + "1\n\nH 0 0 0\n")
    with pytest.raises(InputError, match="holds no energies"):
        read(tmp_path, "1\n\nH 0 0 0\n")


@pytest.mark.parametrize(
    "bad",
    [
        frame("energy=nan"),
        frame("energy=1,5"),
        frame("REF_energy=****"),
        frame("energy=1").replace("0.2", "inf"),
        frame("energy=1").replace("Cu 1", "Cu nan"),
        frame('stress="1 2 3"'),
        frame('stress="1 1 1 0 0 0" virial="24 24 24 0 0 0"'),
        frame("energy=1 weight=-1"),
    ],
)
def test_a_bad_value_names_its_file_and_frame(tmp_path, bad):
    with pytest.raises(InputError, match=r"a\.xyz, frame 1"):
        read(tmp_path, frame("energy=1") + bad)


@pytest.mark.parametrize("key", ["Weight", "config_weight"])
def test_only_origin_type_and_weight_are_kept(tmp_path, key):
    (atoms,) = read(tmp_path, frame(f"energy=1 Config_type=md {key}=2 note=x source=elsewhere"))
    assert atoms.info == {"source": str(tmp_path / "a.xyz"), "frame": 0, "config_type": "md", "weight": 2}
    assert place(atoms) == f"{tmp_path / 'a.xyz'}, frame 0"


@pytest.mark.parametrize("suffix", ["xyz", "traj", "db", "json"])
def test_fixed_atoms_keep_their_raw_forces(tmp_path, suffix):
    atoms = copper()
    forces = atoms.get_forces()
    atoms.set_constraint(FixAtoms([0]))
    ase.io.write(tmp_path / f"a.{suffix}", atoms)
    for (result,) in (read_frames(tmp_path / f"a.{suffix}"), labelled([atoms])):
        np.testing.assert_allclose(result.get_forces(), forces, atol=1e-7)


def test_labelled_copies_and_is_idempotent(tmp_path):
    atoms = Atoms("H2", [[0, 0, 0], [0, 0, 1]], info={"REF_energy": 1})
    atoms.arrays["REF_forces"] = FORCES.copy()
    labelled([atoms])[0].calc.results["forces"][:] = 0
    assert atoms.calc is None and atoms.info == {"REF_energy": 1} and (atoms.arrays["REF_forces"] == FORCES).all()

    (first,) = read(tmp_path, frame('energy=1 virial="1 2 3 4 5 6" weight=2 config_type=md'))
    (second,) = labelled([first])
    assert second == first and second.info == first.info
    np.testing.assert_equal(second.calc.results, first.calc.results)


def test_results_of_another_structure_are_refused():
    atoms = copper()
    atoms.positions[0] += 0.1
    with pytest.raises(InputError, match=r"frame 0.*another structure"):
        labelled([atoms])


def test_reading_imports_neither_torch_nor_dpdata():
    code = "import sys, egnn_calc.data; assert not {'torch', 'dpdata'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_label_of_weight_zero_is_missing():
    atoms = Atoms("H", cell=[3, 3, 3], pbc=True, info={"REF_energy": 1.0, "REF_stress": np.zeros(6)})
    atoms.info["config_stress_weight"] = 0.0
    assert labelled([atoms])[0].calc.results == {"energy": 1.0}


def test_a_prefix_never_falls_back_to_another_methods_labels(tmp_path):
    for tag in "dft", "mace":
        Atoms("H", info={f"{tag}_energy": 1.0}).write(tmp_path / f"{tag}.xyz")
    with pytest.raises(InputError, match=r"mace\.xyz holds no"):
        read_frames(tmp_path / "*.xyz", prefix="dft_")
