"""Construction of teachers by name, and the error for a teacher that fails to load."""

import shlex
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ase.build import molecule
from ase.calculators.fd import calculate_numerical_forces
from ase.units import Bohr, Hartree

from egnn_calc.distillation.teachers import TEACHERS, calculator_of

REPOSITORY_ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(sys.platform == "win32", reason="tblite has no wheel for Windows")
def test_xtb_teacher_gives_the_gfn2_energy_and_its_gradient():
    from tblite.interface import Calculator

    atoms = molecule("H2O")
    atoms.rattle(0.05, seed=0)
    atoms.calc = calculator_of("xtb")
    reference = Calculator("GFN2-xTB", atoms.numbers, atoms.positions / Bohr)
    expected_energy = reference.singlepoint().get("energy") * Hartree
    assert atoms.get_potential_energy() == pytest.approx(expected_energy, abs=1e-4)
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, eps=1e-3), atol=2e-3)


@pytest.mark.parametrize("name", sorted(TEACHERS.keys() - {"emt"}))
def test_install_command_matches_the_extra_and_the_manual(name):
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    manual = (REPOSITORY_ROOT / "docs" / "distillation.md").read_text(encoding="utf-8")
    install_command = TEACHERS[name].install_command
    assert shlex.split(install_command) == ["pip", "install", *project["optional-dependencies"][name]]
    assert f"`{install_command}`" in manual


@pytest.fixture(
    params=[
        ("import absent_package", "ModuleNotFoundError: No module named 'absent_package'"),
        ("import math\nmath.script", "AttributeError: module 'math' has no attribute 'script'"),
        ("def build(**_):\n    raise RuntimeError('download\\n  failed')", "RuntimeError: download failed"),
    ],
    ids=["missing dependency", "incompatible dependency", "constructor error"],
)
def expected_cause(request, tmp_path):
    """Write a module `broken_teacher` whose `build` fails to load, and return the text of its error."""
    source, cause = request.param
    (tmp_path / "broken_teacher.py").write_text(source)
    molecule("H2O").write(tmp_path / "water.xyz")
    yield cause
    sys.modules.pop("broken_teacher", None)


def test_named_teacher_error_is_one_line_with_the_cause_and_install_command(
    command, expected_cause, monkeypatch, tmp_path
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(TEACHERS, "sevennet", replace(TEACHERS["sevennet"], factory="broken_teacher:build"))
    status, _, stderr = command("distill", "sevennet", "water.xyz", "-o", "student.safetensors")
    assert status == 2
    assert stderr.splitlines() == [
        f"Error: The teacher sevennet failed to load ({expected_cause}). "
        'To install it, run: pip install "sevenn>=0.13" "torch<2.16"'
    ]


def test_custom_teacher_error_is_one_line_with_the_cause(command, expected_cause):
    status, _, stderr = command("distill", "broken_teacher:build", "water.xyz", "-o", "student.safetensors")
    assert status == 2
    (line,) = stderr.splitlines()
    assert line.startswith("Error: The teacher 'broken_teacher:build' ")
    assert expected_cause in line


def test_custom_teacher_error_names_the_line_in_a_sibling_module(command, tmp_path):
    (tmp_path / "lazy_teacher.py").write_text("def build():\n    import teacher_settings\n")
    (tmp_path / "teacher_settings.py").write_text("settings = {}\nsettings['cutoff']\n")
    molecule("H2O").write(tmp_path / "water.xyz")
    status, _, stderr = command("distill", "lazy_teacher:build", "water.xyz", "-o", "student.safetensors")
    assert status == 2
    assert stderr.strip().endswith("(KeyError: 'cutoff'). See teacher_settings.py, line 2.")
