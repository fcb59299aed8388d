"""`train --from`, with EMT as the truth."""

import ase.io
import pytest
import torch
from ase import Atoms
from ase.build import molecule
from ase.calculators.singlepoint import SinglePointCalculator
from conftest import emt_frames

from egnn_calc import EGNNCalculator, InputError, Potential, train
from egnn_calc.data import labelled
from egnn_calc.training import assess

QUICK = {"progress": False, "threads": 1}


@pytest.fixture(scope="module")
def start():
    return train(emt_frames(80), steps=700, isolated={"Cu": 3.51, "Ag": 2.96}, **QUICK)


def shifted(frames, zeros):
    for atoms in frames:
        atoms.calc.results["energy"] += sum(zeros.get(symbol, 0) for symbol in atoms.symbols)
    return labelled(frames)


def errors(potential, frames):
    found = assess(potential, frames).errors()
    return found["energy_per_atom"]["rmse"], found["forces"]["rmse"]


@pytest.mark.parametrize(
    ("elements", "zeros"),
    [(("Cu", "Ag"), {}), (("Cu", "Ag"), {"Cu": -44_000.0, "Ag": -3900.0}), (("Cu", "Au"), {"Au": -500.0})],
    ids=["more data", "another zero of energy", "a new element"],
)
def test_a_few_frames_go_further_than_from_scratch(start, elements, zeros):
    few, unseen = (shifted(emt_frames(count, seed, elements), zeros) for count, seed in [(8, 5), (30, 6)])
    before = start.model.frozen().parameters
    tuned, scratch = (train(few, steps=200, start=origin, **QUICK) for origin in (start, None))
    assert errors(tuned, unseen)[1] < 0.7 * errors(scratch, unseen)[1]
    # Eight cells of four atoms cannot tell a new element's energy at the compositions that they lack.
    assert errors(tuned, unseen if "Ag" in elements else few)[0] < 0.02
    assert all(torch.equal(before[name], p) for name, p in start.model.parameters.items())


def test_lone_atoms_keep_their_energies_unless_the_zero_moves(start):
    def lone(zeros, **options):
        tuned = train(shifted(emt_frames(12, 5), zeros), steps=1, start=start, **options, **QUICK)
        return [EGNNCalculator(tuned).get_potential_energy(Atoms(symbol)) for symbol in ("Cu", "Ag")]

    assert lone({}) == [3.51, 2.96]
    assert lone({"Cu": -100, "Ag": -200}) == pytest.approx([-96.49, -197.04], abs=0.05)
    assert lone({"Cu": -100, "Ag": -200}, isolated={"Cu": -96.0})[0] == -96.0


def test_a_new_elements_zero_leaves_the_old_lone_atoms_alone():
    start, frames = Potential.load("acetylacetone"), []
    for symbol, extra in ("O", 0), ("S", -8800):
        atoms = molecule("CH3COCH3")
        energy = start.predict([atoms])[0].energy + extra
        atoms.symbols[0] = symbol
        atoms.calc = SinglePointCalculator(atoms, energy=energy)
        frames.append(atoms)
    tuned = train(frames, steps=1, start=start, check=False, **QUICK)
    assert tuned.model.calibration.lone[:3] == start.model.calibration.lone
    assert [x.energy for x in tuned.predict(frames)] == pytest.approx(
        [a.get_potential_energy() for a in frames], abs=0.5
    )


def test_the_command_drops_the_elements_that_it_no_longer_trains(command, start):
    start.save("start")
    ase.io.write("copper.xyz", emt_frames(12, elements=["Cu"]))
    status, _, messages = command("train", "copper.xyz", "--from", "start", "-o", "tuned", "--steps", "5")
    assert status == 0 and "Fine-tuning size small" in messages
    assert Potential.load("tuned").elements == ["Cu"] and Potential.load("tuned").uncertainty


def test_what_the_start_fixes_cannot_be_changed_nor_resumed_from_another(start, tmp_path):
    for options in {"size": "large"}, {"cutoff": 6}, {"model": "classic"}:
        with pytest.raises(InputError, match=f"keeps the {next(iter(options))}"):
            train(emt_frames(4), steps=1, start=start, **options, **QUICK)
    options = {"steps": 2, "checkpoint": tmp_path / "run", **QUICK}
    train(emt_frames(4), start=start, **options)
    with pytest.raises(InputError, match="another run: start was"):
        train(emt_frames(4), resume=True, **options)
