"""LAMMPS against the ASE calculator. `make test-lammps` installs LAMMPS and runs these."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from conftest import lively

from egnn_calc import InputError
from egnn_calc.lammps import attach

pytestmark = pytest.mark.skipif(
    not (find_spec("lammps") and find_spec("mpi4py") and shutil.which("mpirun")),
    reason="LAMMPS, mpi4py or mpirun is not installed; `make test-lammps` installs them",
)
CASES, EXAMPLE = Path(__file__).with_name("lammps_cases.py"), Path(__file__).parents[1] / "examples" / "in.melt"
STATIC = [
    "disordered_silicon",
    "triclinic_titania_in_either_type_order",
    "a_box_smaller_than_the_cutoff",
    "open_boxes_with_empty_ranks",
    "other_units",
    "a_rank_in_parts",
    "an_overlaid_style_adds_its_energy",
]
MOVING = ["nve_follows_ase_while_atoms_change_ranks", "minimize_and_npt_find_the_lattice"]
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
    "OMP_NUM_THREADS": "1",
}


def mpirun(ranks, *words, folder=None):
    command = ["mpirun", "-n", str(ranks), sys.executable, *map(str, words)]
    return subprocess.run(command, env=os.environ | OPEN_MPI, cwd=folder, capture_output=True, text=True, timeout=300)


def script(ranks, folder, text, *words):
    (folder / "in.test").write_text(text)
    words = words or ("--elements", "Si")
    return mpirun(ranks, "-m", "egnn_calc", "lammps", "silicon", "-in", "in.test", *words, folder=folder)


@pytest.mark.parametrize(("ranks", "cases"), [(1, STATIC), (2, STATIC + MOVING), (4, STATIC)])
def test_lammps_agrees_with_the_calculator(ranks, cases):
    done = mpirun(ranks, "-m", "mpi4py", CASES, *cases)
    assert re.findall(r"passed: (\w+)", done.stdout) == cases, done.stderr
    assert done.returncode == 0


def test_an_error_on_one_rank_stops_all_and_names_the_atoms_by_id():
    done = mpirun(2, CASES, "an_overlap_on_one_rank")
    assert "Error on rank 1 at step 0: Atoms overlap: atoms 193, 194 within" in done.stderr
    assert done.returncode and "passed" not in done.stdout


@pytest.mark.lammps_python_package
def test_the_example_script_runs_in_a_loop_with_clear_and_lammps_options(tmp_path):
    looped = f"variable n loop 2\nlabel again\nclear\ninclude {EXAMPLE}\nnext n\njump SELF again\n"
    done = script(2, tmp_path, looped, "--elements", "Si", "-var", "steps", "20", "-log", "own.log")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "own.log").read_text().count("on 2 procs for 20 steps with 512 atoms") == 2


@pytest.mark.lammps_python_package
def test_atoms_outside_the_training_data_get_one_warning(tmp_path):
    squeezed = EXAMPLE.read_text().replace("5.469", "4.4")
    done = script(1, tmp_path, squeezed, "--elements", "Si", "-var", "steps", "3")
    assert done.stderr.count("left what the potential was trained on") == 1


@pytest.mark.lammps_python_package
@pytest.mark.parametrize(
    ("ranks", "old", "new", "words"),
    [
        (1, "invoke", "", "does not use the potential. Replace its pair_style"),
        (1, "fix heat", "fix mc all gcmc 1 2 0 1 1 300 -4 0.1\nfix heat", "`fix gcmc` does not work"),
        (2, "units metal", "units lj", "units lj"),
        (2, "fix heat", "fox heat", "Unknown command: fox"),
        (
            1,
            "fix heat",
            "pair_style hybrid lj/cut 2\npair_coeff * * lj/cut 0 1\nfix heat",
            "A later pair_style replaced",
        ),
    ],
)
def test_a_bad_script_ends_with_its_cause(tmp_path, ranks, old, new, words):
    done = script(ranks, tmp_path, EXAMPLE.read_text().replace(old, new))
    assert words in done.stderr
    assert done.returncode == 2 and "Traceback" not in done.stderr


def test_attach_refuses_what_would_give_wrong_forces():
    from mpi4py import MPI  # noqa: F401, I001 - loads the MPI library, which LAMMPS's wheel does not find by itself
    from lammps import lammps

    lmp = lammps(cmdargs=["-log", "none", "-screen", "none"])
    with pytest.raises(InputError, match="no box yet"):
        attach(lmp, "silicon", ["Si"])
    lmp.commands_list(["units metal", "region box block 0 9 0 9 0 9", "create_box 1 box", "fix move all nve"])
    for potential, elements, words in [
        ("silicon", ["Si", "Si"], "has 1 atom types"),
        ("silicon", ["Ge"], "not trained on element Ge"),
        ("silicon", ["si"], "chemical symbols"),
        (lively(model="classic"), ["Si"], "classic"),
    ]:
        with pytest.raises(InputError, match=words):
            attach(lmp, potential, elements)
    lmp.command("fix hold all setforce 0 0 0")
    with pytest.raises(InputError, match=r"Fix hold \(setforce\) would act before"):
        attach(lmp, "silicon", ["Si"])
    lmp.commands_list(["unfix hold", "pair_style hybrid/overlay zbl 1 2"])
    with pytest.raises(InputError, match="would replace the hybrid"):
        attach(lmp, "silicon", ["Si"])
    lmp.command("pair_style lj/cut 3")
    attach(lmp, "silicon", "Si")
    assert lmp.available_ids("fix") == ["move", "egnn"]
