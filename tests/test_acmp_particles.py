"""ACMP as particles: the three regimes, their animation, and the ASE dynamics."""

import io

import ase.io
import numpy as np
import pytest
import torch
from ase.build import molecule
from ase.constraints import FixAtoms
from PIL import Image

from egnn_calc.acmp import ACMPDynamics, Attention, animate_regimes, simulate_regimes
from egnn_calc.errors import InputError


@pytest.fixture(scope="module", params=[0, 1])
def regimes(request):
    return simulate_regimes(particles=30, duration=40.0, frames=9, seed=request.param)


def test_attraction_alone_collapses_the_dirichlet_energy(regimes):
    energies = regimes[0].energies
    assert (np.diff(energies[:4]) < 0).all()
    assert energies[-1] < 1e-9 * energies[0]


def test_repulsion_alone_grows_the_dirichlet_energy_exponentially(regimes):
    rates = np.diff(np.log(regimes[1].energies))
    assert rates[-1] == pytest.approx(rates[-2], rel=0.01)
    assert regimes[1].energies[-1] > 1e9 * regimes[1].energies[0]


def test_the_allen_cahn_term_keeps_the_dirichlet_energy_bounded_and_above_zero(regimes):
    ratios = regimes[2].energies / regimes[2].energies[0]
    assert 0.1 < ratios.min() <= ratios.max() < 10


def test_the_animation_has_a_distinct_frame_for_each_time_and_the_still_is_its_last(tmp_path):
    regimes = simulate_regimes(particles=8, duration=2.0, frames=3)
    animate_regimes(tmp_path / "a.gif", regimes)
    animate_regimes(tmp_path / "a.png", regimes)
    with pytest.raises(ValueError, match="exists"):
        animate_regimes(tmp_path / "a.png", regimes)
    with Image.open(tmp_path / "a.gif") as gif, Image.open(tmp_path / "a.png") as png:
        assert gif.n_frames == 3
        differences = []
        for frame in range(3):
            gif.seek(frame)
            differences.append(np.abs(np.asarray(gif.convert("L"), float) - np.asarray(png.convert("L"))).mean())
    assert np.argmin(differences) == 2


def test_atoms_on_the_default_graph_close_on_their_centroid_exponentially(tmp_path):
    atoms, log, seen = molecule("CH3OH"), io.StringIO(), []
    centroid, offsets = atoms.positions.mean(0), atoms.positions - atoms.positions.mean(0)
    dynamics = ACMPDynamics(atoms, timestep=0.25, trajectory=tmp_path / "a.traj", logfile=log, loginterval=2)
    dynamics.attach(lambda: seen.append(dynamics.get_time()), interval=3)
    dynamics.run(3)
    dynamics.run(3)

    frames = ase.io.read(tmp_path / "a.traj", ":")
    assert seen == [0, 0.75, 1.5]
    assert [frame.info["time"] for frame in frames] == [0, 0.5, 1, 1.5]
    for frame, line in zip(frames, log.getvalue().splitlines(), strict=True):
        expected = offsets * np.exp(-frame.info["time"])
        np.testing.assert_allclose(frame.positions, centroid + expected, atol=1e-6)
        assert frame.info["dirichlet_energy"] == pytest.approx(2 * (expected**2).sum(1).mean(), rel=1e-5)
        assert float(line.split()[-1]) == pytest.approx(frame.info["dirichlet_energy"], rel=1e-5)


def test_the_well_sends_atoms_to_the_corners_of_a_cube_however_they_were_turned():
    atoms = molecule("CH3OH")
    atoms.rotate(40, (1, 2, 3))
    corners = np.sign(atoms.positions)
    ACMPDynamics(atoms, alpha=0.0, delta=2.0, timestep=5.0).run(2)
    np.testing.assert_allclose(atoms.positions, corners, atol=1e-5)


def test_attention_draws_atoms_to_one_point():
    torch.manual_seed(0)
    atoms = molecule("CH4")
    ACMPDynamics(atoms, weights=Attention(3), timestep=10.0).run(1)
    assert np.ptp(atoms.positions, axis=0).max() < 1e-3


def test_a_refused_run_leaves_an_earlier_trajectory_alone(tmp_path):
    ase.io.write(tmp_path / "a.traj", molecule("H2"))
    with pytest.raises(InputError, match="one per channel"):
        ACMPDynamics(molecule("CH4"), alpha=[1.0, 2.0], trajectory=tmp_path / "a.traj")
    assert len(ase.io.read(tmp_path / "a.traj")) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda folder: ACMPDynamics(molecule("H2"), timestep=0), "positive time"),
        (lambda folder: ACMPDynamics(molecule("H2", constraint=FixAtoms([0]))), "del atoms.constraints"),
        (lambda folder: simulate_regimes(particles=1), "at least 4"),
        (lambda folder: animate_regimes(folder / "a.mp4"), r"\.gif"),
        (lambda folder: animate_regimes(folder / "missing" / "a.gif"), "does not exist"),
    ],
)
def test_mistakes_are_named(call, message, tmp_path):
    with pytest.raises(InputError, match=message):
        call(tmp_path)
