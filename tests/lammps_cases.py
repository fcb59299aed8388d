"""What `test_lammps.py` runs under mpirun: `python lammps_cases.py CASE...`. Each case asserts for itself."""

import sys

from mpi4py import MPI  # isort: skip

import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.lammps import convert
from ase.md.velocitydistribution import Stationary, thermalize_momenta
from ase.md.verlet import VelocityVerlet
from ase.spacegroup import crystal
from lammps import lammps

from egnn_calc import EGNNCalculator, partition
from egnn_calc.lammps import attach

WORLD = MPI.COMM_WORLD
TO_ASE = [0, 1, 2, 5, 4, 3]


def silicon(repeat=(3, 2, 2), rattle=0.15):
    atoms = bulk("Si", a=5.469, cubic=True).repeat(repeat)
    atoms.rattle(rattle, seed=0)
    return atoms


def titania():
    atoms = crystal(
        ["Ti", "O"], [(0, 0, 0), (0.305, 0.305, 0)], spacegroup=136, cellpar=[4.68, 4.68, 2.99], size=(3, 2, 2)
    )
    atoms.set_cell(atoms.cell.array @ [[1, 0, 0], [0.03, 1, 0], [-0.02, 0.04, 1]], scale_atoms=True)
    atoms.rattle(0.05, seed=0)
    return atoms


def loaded(atoms, elements, style="metal"):
    """The atoms in LAMMPS, with their indices plus one as IDs. The cell must be lower triangular."""
    lmp, length = lammps(cmdargs=["-log", "none", "-screen", "none"]), convert(1.0, "distance", "ASE", style)
    (x, _, _), (xy, y, _), (xz, yz, z) = atoms.cell.array * length
    shape = f"prism 0 {x} 0 {y} 0 {z} {xy} {xz} {yz}" if xy else f"block 0 {x} 0 {y} 0 {z}"
    lmp.commands_list(
        [f"units {style}", "atom_modify map yes", "boundary " + " ".join("fp"[p] for p in atoms.pbc.tolist())]
    )
    lmp.commands_list([f"region box {shape}", f"create_box {len(elements)} box"])
    lmp.commands_list([f"mass {n} {Atoms(element).get_masses()[0]}" for n, element in enumerate(elements, 1)])
    types, positions = [elements.index(s) + 1 for s in atoms.symbols], atoms.get_positions(wrap=True) * length
    velocities = atoms.get_velocities() * 1000 * units.fs
    lmp.create_atoms(
        len(atoms), list(range(1, len(atoms) + 1)), types, positions.ravel().tolist(), velocities.ravel().tolist()
    )
    assert lmp.get_natoms() == len(atoms)
    return lmp


def gathered(lmp, values):
    """Per-atom values of all ranks, in the order of the IDs."""
    count = lmp.extract_setting("nlocal")
    parts = WORLD.allgather((lmp.numpy.extract_atom("id")[:count].copy(), values()[:count].copy()) if count else None)
    ids, rows = (np.concatenate(x) for x in zip(*filter(None, parts)))
    return rows[np.argsort(ids)]


def per_atom(lmp, name):
    return gathered(lmp, lambda: lmp.numpy.extract_atom(name))


def compare(atoms, potential, elements, style="metal"):
    lmp, calculator = loaded(atoms, elements, style), EGNNCalculator(potential)
    attach(lmp, potential, elements)
    lmp.commands_string("""
        compute e all pe/atom
        compute s all stress/atom NULL virial
        compute sums all reduce sum c_e c_s[1]
        thermo_style custom pe pxx pyy pzz pxy pxz pyz c_sums[*]
        thermo_modify norm no
        run 0""")

    def close(found, quantity, expected, tolerance):
        np.testing.assert_allclose(
            convert(np.array(found), quantity, style, "ASE"), expected, rtol=3e-6, atol=tolerance
        )

    close(lmp.get_thermo("pe"), "energy", calculator.get_potential_energy(atoms), 1e-6 * len(atoms))
    close(per_atom(lmp, "f"), "force", calculator.get_forces(atoms), 5e-5)
    energies = gathered(lmp, lambda: lmp.numpy.extract_compute("e", 1, 1))
    close(energies, "energy", calculator.get_property("energies", atoms), 1e-5)
    pressure = [lmp.get_thermo(name) for name in ("pxx", "pyy", "pzz", "pyz", "pxz", "pxy")]
    close(pressure, "pressure", -calculator.get_stress(atoms), 1e-6)
    stresses = gathered(lmp, lambda: lmp.numpy.extract_compute("s", 1, 2))[:, TO_ASE] / lmp.get_thermo("vol")
    close(stresses, "pressure", calculator.get_property("stresses", atoms), 1e-7)
    assert abs(calculator.get_forces(atoms)).max() > 0.5
    return lmp


def disordered_silicon():
    compare(silicon(), "silicon", ["Si"])


def triclinic_titania_in_either_type_order():
    compare(titania(), "titania", ["Ti", "O"])
    compare(titania(), "titania", ["O", "Ti"])


def a_box_smaller_than_the_cutoff():
    compare(silicon((1, 1, 1)), "silicon", ["Si"])


def open_boxes_with_empty_ranks():
    for pbc in [False, False, False], [False, True, True]:
        atoms = silicon((2, 2, 2))
        atoms.cell[0, 0], atoms.pbc = 60, pbc
        atoms.positions += 1
        atoms.cell[1:] *= 1 if pbc[1] else 1.3
        lmp = compare(atoms, "silicon", ["Si"])
        assert min(WORLD.allgather(lmp.extract_setting("nlocal"))) == 0 or WORLD.size == 1


def other_units():
    for style in "real", "electron":
        compare(silicon(), "silicon", ["Si"], style)


def a_rank_in_parts():
    """The first rank alone, so that both ways must exchange in step."""
    before = partition.WHOLE, partition.PART
    if WORLD.rank == 0:
        partition.WHOLE, partition.PART = 0, 10 * 32
    compare(titania(), "titania", ["Ti", "O"])
    partition.WHOLE, partition.PART = before


def nve_follows_ase_while_atoms_change_ranks():
    atoms = silicon((4, 2, 2), 0.02)
    thermalize_momenta(atoms, 1500, rng=np.random.default_rng(0))
    Stationary(atoms)
    atoms.set_velocities(atoms.get_velocities() + np.array([0.02, 0, 0]) / units.fs)  # 4 Å in the run
    lmp = loaded(atoms, ["Si"])
    attach(lmp, "silicon", ["Si"])
    lmp.commands_list(["neighbor 1.0 bin", "fix 1 all nve", "timestep 0.001", "run 0"])
    energy, own = lmp.get_thermo("etotal"), set(lmp.numpy.extract_atom("id")[: lmp.extract_setting("nlocal")])
    lmp.command("run 200")
    assert own != set(lmp.numpy.extract_atom("id")[: lmp.extract_setting("nlocal")]) or WORLD.size == 1
    np.testing.assert_allclose(per_atom(lmp, "v").mean(axis=0), [20, 0, 0], atol=1e-11)
    atoms.calc = EGNNCalculator("silicon")
    expected = -atoms.get_total_energy()
    VelocityVerlet(atoms, units.fs).run(200)
    expected += atoms.get_total_energy()  # what the integrator's finite step leaves
    assert abs(lmp.get_thermo("etotal") - energy - expected) < 2e-6 * len(atoms) and abs(expected) < 3e-4 * len(atoms)
    np.testing.assert_allclose(per_atom(lmp, "v"), atoms.get_velocities() * 1000 * units.fs, atol=2e-3)


def minimize_and_npt_find_the_lattice():
    atoms = silicon((2, 2, 2), 0.05)
    atoms.set_cell(atoms.cell * 0.98, scale_atoms=True)
    for commands, tolerance in [
        (["fix 1 all box/relax iso 0 vmax 0.002", "minimize 0 1e-3 300 1000"], 0.002),
        (["velocity all create 50 1", "fix 1 all npt temp 50 50 0.02 iso 0 0 0.2 drag 2", "run 600"], 0.005),
    ]:
        lmp = loaded(atoms, ["Si"])
        attach(lmp, "silicon", ["Si"])
        lmp.commands_list(commands)
        assert abs(lmp.get_thermo("lx") / 2 / 5.469 - 1) < tolerance, lmp.get_thermo("lx")  # PBE's


def an_overlaid_style_adds_its_energy():
    lmp, alone = compare(silicon(), "silicon", ["Si"]), loaded(silicon(), ["Si"])
    before = lmp.get_thermo("pe")
    lmp.commands_list(["pair_style hybrid/overlay zero 5.0 zbl 2 3", "pair_coeff * * zero", "pair_coeff * * zbl 14 14"])
    alone.commands_list(["pair_style zbl 2 3", "pair_coeff * * 14 14", "run 0"])
    lmp.command("run 0")
    assert alone.get_thermo("pe") > 1 and abs(lmp.get_thermo("pe") - before - alone.get_thermo("pe")) < 1e-4


def an_overlap_on_one_rank():
    lmp = loaded(silicon((6, 2, 2)) + Atoms("Si2", [[24, 1, 1]] * 2), ["Si"])
    attach(lmp, "silicon", ["Si"])
    lmp.command("run 5")


if __name__ == "__main__":
    for case in sys.argv[1:]:
        globals()[case]()
        WORLD.Barrier()
        if WORLD.rank == 0:
            print(f"passed: {case}", flush=True)
