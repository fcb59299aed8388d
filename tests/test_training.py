"""Fitting, with EMT as the truth."""

import copy
from dataclasses import replace

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.singlepoint import SinglePointCalculator
from conftest import emt_frames
from hypothesis import given
from hypothesis import strategies as st

from egnn_calc import InputError, Potential, read_frames, train
from egnn_calc.data import labelled
from egnn_calc.kernels.geometry import VOIGT
from egnn_calc.nn import model
from egnn_calc.nn.model import SIZES
from egnn_calc.simulate import md, relax
from egnn_calc.training import assess, fit, loss, recipe, run, teachers
from egnn_calc.training.examples import Batch
from egnn_calc.training.split import held_out

QUICK = {"progress": False, "threads": 1}


@pytest.fixture(scope="module")
def frames():
    return emt_frames()


@pytest.fixture(scope="module")
def unseen():
    return labelled(emt_frames(10, seed=1))


def without(frames, *labels):
    frames = copy.deepcopy(frames)
    for atoms in frames:
        for label in labels:
            del atoms.calc.results[label]
    return frames


def lone(element, energy):
    atoms = Atoms(element)
    atoms.calc = SinglePointCalculator(atoms, energy=energy)
    return atoms


def same_weights(first, second):
    return all(torch.equal(p, second.model.parameters[name]) for name, p in first.model.parameters.items())


@pytest.mark.parametrize(("kind", "threads", "share"), [("egnn", 1, 0.03), ("egnn", 2, 0.03), ("classic", 1, 0.2)])
def test_it_learns_energies_forces_and_stresses_of_unseen_frames(frames, unseen, kind, threads, share):
    report = assess(train(frames, steps=700, model=kind, threads=threads, progress=False), unseen)
    for labels, predictions in report.energy, report.forces, report.stress:
        assert abs(predictions - labels).mean() < share * labels.std()


@pytest.mark.parametrize("missing", [(), ("energy",), ("forces",), ("stress",), ("forces", "stress")])
def test_the_gradient_is_that_of_double_backward_in_float64(frames, missing):
    source = Potential.untrained(["Cu", "Ag"]).model
    parameters = [p.requires_grad_() for p in source.parameters.values()]
    batch = Batch.join([Batch.of(a, source.calibration) for a in [*without(frames[:2], *missing), frames[2]]])
    batch, present = replace(batch, weights=np.array([1.0, 3.0, 0.5])), loss.Loss(0.05, np.array([0.1, 0.2, 0.3]), 4.0)

    weights = source.prepare()
    both = [loss.gradient(weights, source.calibration, batch, present, sign)[0] for sign in (1, -1)]
    found = torch.autograd.grad(weights.trained(), parameters, [(a + b) / 2 for a, b in zip(*both)])

    graph, _ = batch.placed.connect(torch.float64)
    energies = model.energies(source.prepare(torch.float64), graph.with_vectors(graph.vectors.requires_grad_()))
    pull = torch.autograd.grad(energies.sum(), graph.vectors, create_graph=True)[0].T
    forces = pull.new_zeros(12, 3).index_add(0, graph.receivers, pull).index_add(0, graph.senders, -pull) / 5
    (a, b), r = VOIGT, graph.vectors.T
    virial = pull.new_zeros(3, 6).index_add(0, graph.receivers // 4, (r[:, a] * pull[:, b] + r[:, b] * pull[:, a]) / 2)

    def term(prediction, label, weight, soft, transform=lambda x: x):
        known = np.isfinite(label).all(axis=1)
        errors = transform(prediction[known] - torch.tensor(label[known]))
        return (errors.square().sum(1) + soft**2).sqrt() @ torch.tensor(weight[known])

    def pressure(x):
        return x[:, :3].mean(1, keepdim=True) * torch.tensor(loss.ISOTROPIC)

    total = (
        term(energies.view(3, 4).mean(1, keepdim=True), batch.energy[:, None] / 4, 0.2 * batch.weights, 0.1)
        + term(forces, batch.forces, np.repeat(batch.weights, 4), 0.2)
        + term(virial / 4, batch.virial / 4, 4 * loss.SHEAR * batch.weights, 0.3, lambda x: x - pressure(x))
        + term(virial / 4, batch.virial / 4, 4 * loss.PRESSURE * batch.weights, 0.3, pressure)
    )
    for ours, expected in zip(found, torch.autograd.grad(total, parameters)):
        assert (ours - expected).norm() < 0.01 * expected.norm()


def test_a_missing_label_is_not_taken_for_zero(frames, unseen):
    mixed = without(frames[:14], "forces", "stress") + without(frames[14:28], "energy") + frames[28:]
    report = assess(train(mixed, steps=700, **QUICK), unseen)
    for labels, predictions in report.energy, report.forces:
        assert abs(predictions - labels).mean() < 0.05 * labels.std()


@pytest.mark.parametrize("missing", [("energy", "stress"), ("forces", "stress")])
def test_one_kind_of_label_is_enough(frames, missing):
    errors = train(without(frames, *missing), steps=30, **QUICK).errors["validation"]
    assert [name for name in ("energy", "forces", "stress") if errors[name] is None] == list(missing)


def test_a_frame_of_weight_zero_has_no_effect(frames):
    wrong = copy.deepcopy(frames[0])
    wrong.calc.results["energy"] += 50
    wrong.info["weight"] = 0
    assert same_weights(train([wrong, *frames], steps=10, **QUICK), train(frames, steps=10, **QUICK))


def test_isolated_atoms_are_exact_and_the_rest_follow_the_cohesive_energy(frames):
    potential = train([*frames, lone("Cu", 3.51)], steps=5, **QUICK)
    assert potential.predict([Atoms("Cu")])[0].energy == 3.51
    assert potential.model.calibration.anchors == ["data", "cohesive energy"]
    assert train(frames, steps=5, isolated={"Ag": 2.96}, **QUICK).predict([Atoms("Ag")])[0].energy == 2.96

    copper = emt_frames(10, elements=["Cu"])
    lowest = min(atoms.get_potential_energy() / 4 for atoms in copper)
    assert train(copper, steps=5, **QUICK).predict([Atoms("Cu")])[0].energy == pytest.approx(lowest + 3.49)


@pytest.mark.parametrize("threads", [1, 2])
def test_the_same_seed_steps_and_threads_give_the_same_potential(frames, threads):
    first, same, other = (train(frames, steps=25, seed=seed, threads=threads, progress=False) for seed in (1, 1, 2))
    assert same_weights(first, same)
    assert not same_weights(first, other)


def interrupt_after(monkeypatch, steps):
    original, calls = run.Run._step, iter(range(steps))

    def step(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        original(*arguments)

    monkeypatch.setattr(fit, "SAVE_EVERY", 0)
    monkeypatch.setattr(run.Run, "_step", step)


@pytest.mark.parametrize("stop", [4, 20, 55], ids=["before the teachers", "among them", "after them"])
def test_a_resumed_run_ends_as_an_unbroken_one(frames, tmp_path, monkeypatch, stop):
    monkeypatch.setattr(teachers, "EPOCHS", 3)
    monkeypatch.setattr(teachers, "STEPS", 9)
    options = {"steps": 60, "checkpoint": tmp_path / "run", **QUICK}
    unbroken = train(frames, steps=60, **QUICK)
    assert unbroken.provenance["teachers"] >= 2
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, stop)
        train(frames, **options)
    assert Potential.load(tmp_path / "run").elements == ["Cu", "Ag"]
    with pytest.raises(InputError, match="exists"):
        train(frames, **options)
    with pytest.raises(InputError, match=r"another run: the frames"):
        train(frames[1:], resume=True, **options)
    with pytest.raises(InputError, match="steps was 60 and is now 61"):
        train(frames, resume=True, **options | {"steps": 61})
    assert same_weights(train(frames, resume=True, **options), unbroken)


def test_a_checkpoint_resumes_after_the_sizes_and_their_choice_have_changed(frames, tmp_path, monkeypatch):
    options = {"steps": 20, "checkpoint": tmp_path / "run", **QUICK}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, 9)
        train(frames, **options)
    unbroken = train(frames, steps=20, **QUICK)
    monkeypatch.setitem(SIZES, "small", SIZES["medium"])
    monkeypatch.setattr(recipe, "LARGE_FROM", 1)
    with pytest.raises(InputError, match="size was small and is now medium"):
        train(frames, resume=True, **options | {"size": "medium"})
    assert same_weights(train(frames, resume=True, **options | {"size": None}), unbroken)


def test_a_run_that_diverges_recovers(frames, unseen, monkeypatch):
    original = run.Run._step

    def step(self, *arguments):
        original(self, *arguments)
        if self.progress.step == 100:
            self.optimiser.values.mul_(30)

    monkeypatch.setattr(run.Run, "_step", step)
    labels, predictions = assess(train(frames, steps=300, **QUICK), unseen).forces
    assert abs(predictions - labels).mean() < 0.05 * labels.std()


def test_a_time_budget_ends_the_run_and_torchs_settings_are_kept(frames):
    torch.set_num_threads(2)
    with torch.no_grad():
        assert train(frames, minutes=0.005, progress=False).provenance["steps"] >= 1
    assert torch.get_num_threads() == 2


@given(lengths=st.lists(st.integers(1, 400), min_size=1, max_size=30))
def test_validation_frames_come_in_a_few_blocks(lengths):
    frames = [Atoms("H2", info={"source": n}) for n, length in enumerate(lengths) for _ in range(length)]
    held = held_out(frames)
    assert held.sum() <= 0.1 * len(frames) + 1
    assert held.any() == (len(frames) > 10)
    seams = [n for n in np.flatnonzero(np.diff(held)) if frames[n].info == frames[n + 1].info]
    assert len(seams) <= 2 * (5 + len(lengths))


def test_data_of_many_kinds_validates_on_most_of_them_and_loses_little_of_any():
    frames = [Atoms("H2", info={"config_type": str(n // 100)}) for n in range(1200)]
    shares = held_out(frames).reshape(12, 100).mean(axis=1)
    assert (shares > 0).sum() >= 10 and shares.max() <= 0.06


def test_the_only_frame_of_an_element_stays_in_training():
    frames = [Atoms("H2") for _ in range(20)]
    (chosen,) = np.flatnonzero(held_out(frames))
    frames[chosen] = Atoms("HF")
    assert not held_out(frames).any()


@pytest.mark.parametrize(
    ("atoms", "minutes", "size", "cutoff"),
    [
        (bulk("Si"), 0.5, "small", 5),
        (bulk("Si"), 2, "medium", 5),
        (bulk("Cu"), 60, "large", 5),
        (molecule("H2O"), 5, "large", 5),
        (molecule("H2O"), 30, "huge", 5),
        (bulk("K"), 5, "large", 7.5),
    ],
)
def test_size_and_cutoff_follow_the_data_and_the_budget(atoms, minutes, size, cutoff):
    atoms.calc = SinglePointCalculator(atoms, energy=0)
    chosen = recipe.choose([atoms], minutes, None, "egnn", None, None, 0, 1, torch.device("cpu"), 1, None)
    assert (chosen.size, chosen.cutoff) == (size, cutoff)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": 1, "steps": 5}, "not both"),
        ({"minutes": 0}, "above zero"),
        ({"steps": 0}, "at least 1"),
        ({"size": "tiny"}, "small, medium, large"),
        ({"model": "clasic"}, "Did you mean 'classic'"),
        ({"cutoff": 50}, "between 2 and 12"),
        ({"cutoff": 2}, "nothing to fit"),
        ({"isolated": {"Cuu": 1}}, "Cuu"),
        ({"valid": emt_frames(1, elements=["Au"])}, "frame 0.*element Au"),
        ({"resume": True}, "checkpoint"),
    ],
)
def test_bad_options_are_refused_before_the_time_is_spent(frames, options, message):
    with pytest.raises(InputError, match=message):
        train(frames, **QUICK | options)


def test_overlapping_atoms_are_named_with_their_frame(frames):
    spoiled = copy.deepcopy(frames)
    spoiled[7].positions[1] = spoiled[7].positions[0]
    spoiled[7].calc = SinglePointCalculator(spoiled[7], energy=1.0)
    with pytest.raises(InputError, match=r"frame 7.*overlap: atoms 0, 1"):
        train(spoiled, **QUICK)


@pytest.mark.parametrize("energy", [0, -20_100])
def test_one_absurd_energy_is_named_and_not_fitted(energy):
    frames = emt_frames(elements=["Cu"])
    for n, atoms in enumerate(frames):
        atoms.calc.results["energy"] = energy if n == 7 else atoms.calc.results["energy"] - 20_000
    with pytest.raises(InputError, match=r"far from those of the other frames.*item \(frame 7\)"):
        train(frames, **QUICK)


def test_an_element_seen_only_as_a_lone_atom_stays_unknown(frames):
    assert train([*frames, lone("Au", 3.8)], steps=2, **QUICK).elements == ["Cu", "Ag"]


def test_a_validation_file_is_not_trained_on(frames, tmp_path):
    ase.io.write(tmp_path / "a.xyz", frames[:30])
    ase.io.write(tmp_path / "b.xyz", frames[30:])
    potential = train(tmp_path / "*.xyz", valid=tmp_path / "b.xyz", steps=2, **QUICK)
    assert (potential.provenance["files"], potential.errors["validation"]["frames"]) == (["a.xyz"], 10)


def test_our_own_predictions_in_a_folder_are_not_trained_on(tmp_path):
    frames = emt_frames(5, elements=["Cu"])
    ase.io.write(tmp_path / "labels.xyz", frames)
    md("copper", frames[0], tmp_path / "run.traj", steps=20)
    relax("copper", frames[0], tmp_path / "relaxed.xyz")
    with pytest.warns(UserWarning, match="predictions"):
        assert len(read_frames(tmp_path)) == 5
