"""Steps of a program's output that must not be fitted."""

import pytest

from egnn_calc.data import read_frames
from egnn_calc.errors import InputError

OUTCAR_HEAD = """ vasp.6.4.0
 POTCAR:    PAW_PBE H 15Jun2001
 POTCAR:    PAW_PBE H 15Jun2001
   ions per type =               1
   k-points           NKPTS =      1   k-points in BZ     NKDIM =      1   number of bands    NBANDS=      4
 k-points in reciprocal lattice and weights
   0.0 0.0 0.0 1.0
   ISPIN  =      1    spin polarized calculation?
   NELM   =      3;   NELMIN=  2; NELMDL= -5
"""
OUTCAR_STEP = """      direct lattice vectors
  5.0 0.0 0.0
  0.0 5.0 0.0
  0.0 0.0 5.0
 POSITION                                       TOTAL-FORCE (eV/Angst)
 ---
  0.0 0.0 0.0 0.1 0.0 0.0
  FREE ENERGIE OF THE ION-ELECTRON SYSTEM (eV)
  ---
  free  energy   TOTEN  =  -1.25 eV

  energy  without entropy=  -1.0  energy(sigma->0) =  -1.125
"""
STRUCTURE = """<crystal><varray name="basis"><v>5 0 0</v><v>0 5 0</v><v>0 0 5</v></varray></crystal>
<varray name="positions"><v>0 0 0</v></varray></structure>
"""
VASPRUN_HEAD = f"""<modeling>
<kpoints></kpoints><parameters><i type="int" name="NELM"> 3</i>
<i type="int" name="NELM"> 1</i></parameters>
<atominfo><array name="atoms"><set><rc><c>H</c></rc></set></array></atominfo>
<structure name="initialpos">{STRUCTURE}"""
ENERGY = '<energy><i name="e_fr_energy">-1.25</i><i name="e_0_energy">-1.125</i></energy>'
GAUSSIAN_STEP = """ Input orientation:
 -
 -
 -
 -
      1          2           0        0.000000    0.000000    {}
 -
 SCF Done:  E(RHF) =  -2.5     A.U. after    4 cycles
 Center     Atomic                   Forces (Hartrees/Bohr)
 -
 -
      1        2           0.000000000    0.000000000    0.000000000
 -
"""


def outcar(*iterations):
    return OUTCAR_HEAD + "".join("--- Iteration 1( 1) ---\n" * count + OUTCAR_STEP for count in iterations)


def vasprun(*iterations):
    tail = f'<structure>{STRUCTURE}<varray name="forces"><v>0.1 0 0</v></varray>{ENERGY}\n</calculation>\n'
    steps = ("<calculation>\n" + f"<scstep>{ENERGY}</scstep>\n" * count + tail for count in iterations)
    return VASPRUN_HEAD + "".join(steps) + "</modeling>\n"


def read(folder, text):
    (folder / "run").write_text(text)
    return read_frames(folder / "run")


@pytest.mark.parametrize("text", [outcar(2, 3, 2), vasprun(2, 3, 2)], ids=["OUTCAR", "vasprun"])
def test_a_step_that_used_all_its_iterations_is_left_out(tmp_path, text):
    with pytest.warns(UserWarning, match="run, frame 1: .* did not converge"):
        frames = read(tmp_path, text)
    assert [(atoms.info["frame"], atoms.get_potential_energy()) for atoms in frames] == [(0, -1.25), (2, -1.25)]


def test_a_run_with_no_converged_step_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"run, frame 0: .* did not converge"):
        read(tmp_path, outcar(1).replace(" POSITION", "aborting loop EDIFF was not reached (unconverged)\n POSITION"))


@pytest.mark.parametrize("text", [outcar(2, 2), vasprun(2, 2)], ids=["OUTCAR", "vasprun"])
@pytest.mark.parametrize("cut", [20, 100, 200])
def test_a_killed_run_keeps_its_complete_steps(tmp_path, text, cut):
    with pytest.warns(UserWarning, match="run, frame 1: the run is cut short"):
        assert len(read(tmp_path, text[:-cut])) == 1


def test_a_vasp_folder_gives_its_steps_once(tmp_path):
    for name, text in {"OUTCAR": outcar(2), "vasprun.xml": vasprun(2), "INCAR": "NELM = 3", "CONTCAR": ""}.items():
        (tmp_path / name).write_text(text)
    assert len(read_frames(tmp_path)) == len(read_frames(tmp_path / "OUTCAR")) == 1


def test_gaussians_failed_step_is_left_out(tmp_path):
    failed = GAUSSIAN_STEP.format("1.000000").split(" Center")[0] + " Convergence failure -- run terminated.\n"
    with pytest.warns(UserWarning, match="run, frame 1: .* did not converge"):
        assert len(read(tmp_path, " Entering Gaussian System\n" + GAUSSIAN_STEP.format("0.000000") + failed)) == 1


def test_forces_and_positions_on_different_axes_are_refused(tmp_path):
    with pytest.raises(InputError, match="NoSymm"):
        read(tmp_path, " Entering Gaussian System\n" + GAUSSIAN_STEP.format("0.000000").replace("Input", "Standard"))
