import json

import numpy as np
import pytest
from ase.build import bulk, diamond111, fcc100, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.morse import MorsePotential
from ase.eos import EquationOfState
from ase.io import write
from ase.optimize import BFGS
from test_md import command, silicon

from egnn_calc import EGNNCalculator, InputError
from egnn_calc.simulate import crystal, properties

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # spglib's, about its own error handling


@pytest.fixture(scope="module", autouse=True)
def small_cells():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(crystal, "WIDTH", 7.0)
        yield


@pytest.fixture(scope="module")
def copper(small_cells):
    atoms = bulk("Cu", a=3.7).repeat((2, 1, 1))
    atoms.rotate(37, (1, 2, 3), rotate_cell=True)
    atoms.rattle(0.03)
    return properties(EMT(), atoms)


def relaxed_energy(atoms, calculator):
    atoms.calc = calculator
    BFGS(atoms, logfile=None).run(fmax=2e-3)
    return atoms.get_potential_energy()


def test_a_turned_rattled_supercell_gives_the_stress_free_conventional_cell(copper):
    assert (copper.formula, copper.space_group, copper.converged, copper.stable) == ("Cu4", "Fm-3m", True, True)
    assert copper.cell == pytest.approx([copper.cell[0]] * 3 + [90] * 3)
    assert abs(EMT().get_stress(bulk("Cu", a=copper.cell[0]))).max() < 5e-5


def test_elastic_constants_and_bulk_modulus_are_the_curvature_of_the_energy(copper):
    def curvature(strain, h=0.004):
        cells = [bulk("Cu", a=copper.cell[0]) for _ in range(3)]
        for atoms, size in zip(cells, (-h, 0, h)):
            atoms.set_cell(atoms.cell @ (np.eye(3) + size * np.array(strain)))
        return np.diff([EMT().get_potential_energy(atoms) for atoms in cells], 2)[0] / h**2 / copper.volume_per_atom

    C, shear = np.array(copper.elastic_constants), [[0, 0.5, 0], [0.5, 0, 0], [0, 0, 0]]
    expected = [curvature(np.diag([1, 0, 0])), curvature(shear), *[curvature(np.eye(3)) / 9] * 2]
    assert [C[0, 0], C[5, 5], (C[0, 0] + 2 * C[0, 1]) / 3, copper.bulk_modulus] == pytest.approx(expected, rel=0.01)


def test_the_equation_of_state_agrees_with_ases_nonlinear_fit(copper):
    fit = EquationOfState(copper.volumes, copper.energies, "birchmurnaghan")
    fit.fit()
    assert [copper.bulk_modulus, copper.bulk_modulus_derivative] == pytest.approx(fit.eos_parameters[1:3], rel=1e-4)


def test_defect_energies_match_cells_from_ases_builders(copper):
    a, each = copper.cell[0], copper.energy_per_atom
    for face, build in ("111", fcc111), ("100", fcc100):
        slab = build("Cu", (1, 1, 7), a=a, vacuum=8)
        expected = (relaxed_energy(slab, EMT()) - len(slab) * each) / (2 * slab.cell.area(2))
        assert copper.surface_energies[face] == pytest.approx(expected, rel=0.01)
    vacancy = relaxed_energy(bulk("Cu", a=a, cubic=True).repeat(2)[:-1], EMT()) - 31 * each
    assert copper.vacancy_energy == pytest.approx(vacancy, abs=2e-3)


def test_nearest_neighbour_bonds_give_the_energies_that_counting_them_does():
    found = properties(MorsePotential(epsilon=0.5, r0=2.5, rcut1=1.2, rcut2=1.3), bulk("Cu", "hcp", a=2.55))
    assert found.cell == pytest.approx([2.5, 2.5, 2.5 * (8 / 3) ** 0.5, 90, 90, 120], abs=1e-3)
    assert [found.cohesive_energy, found.vacancy_energy] == pytest.approx([6 * 0.5] * 2, abs=1e-3)
    assert found.surface_energies["0001"] == pytest.approx(3 * 0.5 / 2 / (2.5**2 * 3**0.5 / 2), rel=1e-3)


def test_a_compound_has_no_defect_energies_and_a_molecule_is_refused():
    found = properties(EMT(), bulk("CuAu", "cesiumchloride", a=3.0))
    assert found.space_group == "Pm-3m" and found.vacancy_energy is found.surface_energies is None
    with pytest.raises(InputError, match="needs a crystal"):
        properties(EMT(), molecule("N2"))


def test_the_command_cuts_diamond_111_between_its_double_layers(tmp_path, monkeypatch, capsys):
    write(tmp_path / "Si.cif", silicon())
    status, text = command(monkeypatch, capsys, "properties", "silicon", tmp_path / "Si.cif", "--json")
    found, _ = json.JSONDecoder().raw_decode(text)  # standard error follows, and may warn of the cut that loses
    slab = diamond111("Si", (1, 1, 14), a=found["cell"][0], vacuum=8)[1:-1]  # its outermost atoms have one bond
    excess = relaxed_energy(slab, EGNNCalculator("silicon")) - len(slab) * found["energy_per_atom"]
    assert status == 0 and found["surface_energies"]["111"] == pytest.approx(excess / 2 / slab.cell.area(2), rel=0.02)
    status, text = command(monkeypatch, capsys, "properties", "silicon", tmp_path / "Si.cif")
    assert status == 0 and "set from experiment" in text and "surface (111)" in text
