"""The commands `demo`, `train`, `test`, `potentials` and `particles`, as a user types them."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import ase.io
import numpy as np
import pytest
from conftest import emt_frames

from egnn_calc import EGNNCalculator, cli, shipped


@pytest.fixture
def data(tmp_path):
    frames = emt_frames(30, elements=["Cu"])
    for n, atoms in enumerate(frames):
        atoms.info["config_type"] = "[red]hot:fire:" if n % 2 else "cold"
    ase.io.write(tmp_path / "[b]é data.xyz", frames)
    return "[b]é data.xyz"


def test_the_demo_meets_its_figures_and_keeps_earlier_output(command, tmp_path):
    status, out, _ = command("demo", "--output", "new/folder")
    lattice, drift, momentum = (
        float(re.search(rf"{name} +(\S+)", out)[1]) for name in ("constant", "drift", "momentum")
    )
    assert status == 0
    assert lattice == pytest.approx(5.469, rel=0.002)
    assert drift <= 0.02
    assert momentum <= 1e-9
    frames = ase.io.read("new/folder/nve.traj", ":")
    assert (len(frames), len(frames[0]), round(frames[0].get_temperature())) == (501, 64, 1200)
    assert (tmp_path / "new/folder/demo.png").stat().st_size > 10_000
    assert command("demo", "--output", "new/folder")[0] == 2


def test_train_saves_a_potential_and_a_plot_and_never_overwrites(command, data, tmp_path):
    words = "train", data, "-o", "mine.safetensors", "--steps", "40", "--isolated", "Cu=3.51", "--threads", "1"
    status, out, err = command(*words)
    assert status == 0
    assert "validation MAE" in err
    assert "worst frames" in out
    assert {path.name for path in tmp_path.iterdir()} == {data, "mine.safetensors", "mine.safetensors.png"}
    assert EGNNCalculator("mine.safetensors").get_potential_energy(ase.Atoms("Cu")) == 3.51
    assert "exists" in command(*words)[2]
    assert command(*words, "--force")[0] == 0


def test_test_reports_the_calculators_errors_and_keeps_markup_as_text(command, data, tmp_path):
    calc, frames = EGNNCalculator("copper"), ase.io.read(tmp_path / data, ":")
    errors = np.array([calc.get_forces(atoms) - atoms.get_forces() for atoms in frames])
    summary = json.loads(command("test", "copper", data, "--json", "--plot", "parity.png")[1])
    assert summary["overall"]["forces"]["mae"] == pytest.approx(abs(errors).mean(), rel=1e-4)
    assert summary["by_config_type"]["cold"]["forces"]["rmse"] == pytest.approx(
        np.sqrt((errors[::2] ** 2).mean()), rel=1e-4
    )
    assert summary["by_element"]["Cu"]["atoms"] == 120
    assert summary["worst"][0]["frame"].endswith(f"frame {(errors**2).sum(axis=(1, 2)).argmax()}")
    assert (tmp_path / "parity.png").exists()
    out = command("test", "copper", data)[1]
    assert "[red]hot:fire:" in out
    assert data in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["test", "coper", "DATA"], "Did you mean 'copper'"),
        (["test", "silicon", "DATA"], "frame 0: This potential was not trained on element Cu"),
        (["test", "copper", "missing.xyz"], "missing.xyz"),
        (["test", "DATA", "DATA"], "not a potential"),
        (["test", "copper", "DATA", "--plot", "plot.txt"], "must end in"),
        (["train", "DATA", "-o", "missing/mine"], "folder missing does not exist"),
        (["train", "DATA", "-o", "mine", "--isolated", "Cu"], "--isolated takes"),
        (["train", "DATA", "-o", "mine", "--resume"], "no checkpoint"),
        (["particles", "-o", "film.avi"], ".gif"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(command, data, words, message):
    status, _, err = command(*(data if word == "DATA" else word for word in words))
    assert status == 2
    assert message in err


def test_potentials_lists_every_shipped_one(command):
    out = command("potentials")[1]
    assert all(name in out for name in shipped.paths())


def test_particles_draws_the_three_regimes(command, tmp_path):
    assert command("particles", "-o", "end.png")[0] == 0
    assert (tmp_path / "end.png").stat().st_size > 10_000


def test_every_help_has_an_example(command):
    for info in cli.app.registered_commands:
        assert "egnn-calc " + info.callback.__name__ in command(info.callback.__name__, "--help")[1].split("Example")[1]


def test_version_option_prints_the_project_version(command):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert command("--version") == (0, f"egnn-calc {project['version']}\n", "")


def test_help_does_not_wait_for_heavy_imports():
    script = "import sys, egnn_calc.cli; assert not {'torch', 'numba', 'ase', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", ["out.extxyz", "out.npz"])
def test_descriptors_writes_what_the_calculator_gives(command, data, tmp_path, name):
    assert command("descriptors", "copper", data, "-o", name)[0] == 0
    expected = EGNNCalculator("copper").get_descriptors(ase.io.read(tmp_path / data, -1))
    if name == "out.npz":
        saved = np.load(name)
        scalar, vector = (saved[key][saved["frame"] == 29, 5] for key in ("scalars", "vectors"))
    else:
        scalar, vector = (ase.io.read(name, 29).arrays[key] for key in ("scalar_5", "vector_5"))
    np.testing.assert_allclose(scalar, expected.scalars[:, 5], atol=1e-5)
    np.testing.assert_allclose(vector, expected.vectors[:, 5], atol=1e-5)
    assert "exists" in command("descriptors", "copper", data, "-o", name)[2]
