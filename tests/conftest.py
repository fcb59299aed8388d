import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from hypothesis import settings

from egnn_calc import EGNNCalculator, Potential, cli
from egnn_calc.nn.model import SIZES

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

ELEMENTS = ["H", "C", "O", "Si", "Cu"]
DEEP = SIZES["small"]._replace(layers=3, gate_degree=1)  # no size has a middle layer, but a file may


def lively(size="small", lone=(-13.6, -1030.0, -2040.0, -0.8, -0.2), model="egnn"):
    """Untrained weights, scaled up so that every term of the model shows in the forces."""
    with patch.dict(SIZES, deep=DEEP):
        potential = Potential.untrained(ELEMENTS, size=size, seed=1, model=model)
    potential.model.parameters["readout"].mul_(10)
    for name, factor in {"egnn": {"radial": 2}, "classic": {"phi_x.2.weight": 100, "from_edge.weight": 3}}[
        model
    ].items():
        potential.model.parameters[name].mul_(factor)
    calibration = replace(potential.model.calibration, lone=list(lone))
    return Potential(replace(potential.model, calibration=calibration))


@pytest.fixture(scope="session")
def potential():
    return lively()


@pytest.fixture(params=["float32", "float64"])
def calc(request, potential):
    return EGNNCalculator(potential, dtype=request.param)


@pytest.fixture
def exact(potential):
    return EGNNCalculator(potential, dtype="float64")


@pytest.fixture(autouse=True)
def one_torch_thread():
    """Small tensors gain nothing from torch's pool, and it is very slow on a busy machine."""
    torch.set_num_threads(1)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Returns the exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)  # the command replaces it; this puts it back

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["egnn-calc", *words])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


def disordered(seed=0, repeat=1, pbc=True):
    """A sheared, rattled cell of several elements."""
    random = np.random.default_rng(seed)
    atoms = bulk("Si", cubic=True).repeat(repeat)
    atoms.set_cell(atoms.cell @ (np.eye(3) + random.normal(0, 0.04, (3, 3))), scale_atoms=True)
    atoms.positions += random.normal(0, 0.15, (len(atoms), 3))
    return Atoms(random.choice(ELEMENTS[1:4], len(atoms)), atoms.positions, cell=atoms.cell, pbc=pbc)


def results(calc, atoms):
    stress = ["stress", "stresses"] if atoms.cell.rank == 3 else []
    return {name: calc.get_property(name, atoms) for name in ["energy", "energies", "forces", *stress]}


def assert_equal(calc, found, expected):
    """To float32 rounding, or to 1e-9 in float64. Dictionaries are compared on the keys that both have."""
    if isinstance(expected, dict):
        for name in expected.keys() & found.keys():
            assert_equal(calc, found[name], expected[name])
    else:
        tolerance = 1e-9 if calc.parameters["dtype"] == "float64" else 5e-5
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def emt_frames(count=40, seed=0, elements=("Cu", "Ag")):
    """Rattled and strained four-atom alloy cells, labelled by EMT."""
    random, frames = np.random.default_rng(seed), []
    for _ in range(count):
        atoms = bulk("Cu", a=random.uniform(3.7, 4.0), cubic=True)
        atoms.symbols = random.choice(elements, 4)
        atoms.set_cell(atoms.cell @ (np.eye(3) + random.normal(0, 0.015, (3, 3))), scale_atoms=True)
        atoms.positions += random.normal(0, 0.08, (4, 3))
        labels = {name: EMT().get_property(name, atoms) for name in ("energy", "forces", "stress")}
        atoms.calc = SinglePointCalculator(atoms, **labels)
        frames.append(atoms)
    return frames
