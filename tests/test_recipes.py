"""The code of docs/recipes.md, as it stands there."""

import os
import re
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.calculators.fd import calculate_numerical_forces
from ase.vibrations import VibrationsData
from conftest import emt_frames

from egnn_calc import EGNNCalculator, InputError, Potential, train
from egnn_calc.files import read_tensors

TEXT = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text(encoding="utf-8")
PHONOPY, D3, TORCHRUN = re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)


def run(code):
    exec(code, names := {})
    return names


def test_phonopy_gives_the_hessians_frequencies_and_silicons():
    names = run(PHONOPY)
    (centre, edge), atoms = names["phonons"].qpoints.frequencies, names["atoms"]
    own = VibrationsData.from_2d(atoms, names["calc"].get_hessian(atoms)).get_frequencies().real * 0.0299792  # THz
    np.testing.assert_allclose(centre, own, atol=0.05)
    np.testing.assert_allclose([centre[-1], *edge[::2]], [15.5, 4.5, 12.3, 13.9], rtol=0.15)  # measured


def test_d3_binds_and_the_sums_forces_are_its_gradient():
    atoms = run(D3)["atoms"]
    assert -0.3 < atoms.get_potential_energy() - EGNNCalculator("ethanol").get_potential_energy(atoms) < -0.03
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 0.005), atol=2e-3)


def torchrun(folder, *words):
    ase.io.write(folder / "data.xyz", emt_frames(60))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PET_LOCAL_ADDR": "127.0.0.1"}
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *words], cwd=folder, env=environment, check=True)


def test_two_ranks_of_the_command_share_a_time_budget_and_write_once(tmp_path):
    torchrun(tmp_path, *re.search(r"torchrun (.*) 10", TEXT)[1].split(), "0.03")
    history = Potential.load(tmp_path / "mine.safetensors").provenance["history"]
    assert history[-1]["step"] > 3 and not (tmp_path / "mine.safetensors.checkpoint").exists()


def test_two_ranks_sum_to_one_ranks_gradient(tmp_path):
    """After one step, the optimiser's checkpoint holds the first gradient's covariances."""
    (tmp_path / "script.py").write_text(TORCHRUN.replace("steps=20", "steps=1, checkpoint='two'"))
    torchrun(tmp_path, "--standalone", "--nproc-per-node", "2", "script.py")
    train(tmp_path / "data.xyz", steps=1, threads=2, checkpoint=tmp_path / "one", progress=False)
    one, two = (read_tensors(tmp_path / name)[1] for name in ("one", "two"))
    names = [name for name in one if "covariance" in name]
    assert len(names) == 18
    for name in names:
        assert np.linalg.norm(two[name] - one[name]) < 2e-3 * np.linalg.norm(one[name])


def test_without_a_process_group_it_says_what_to_call():
    with pytest.raises(InputError, match="init_process_group"):
        train(emt_frames(4), steps=1, distributed=True)
