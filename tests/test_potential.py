"""The potential's file."""

import numpy as np
import pytest
import safetensors.torch
import torch
from conftest import disordered, lively

from egnn_calc import InputError, Potential
from egnn_calc.files import read_tensors, write_tensors


@pytest.fixture
def path(potential, tmp_path):
    potential.save(tmp_path / "mine é.safetensors")
    return tmp_path / "mine é.safetensors"


@pytest.mark.parametrize("kind", ["egnn", "classic"])
def test_a_saved_potential_predicts_the_same(kind, tmp_path):
    potential, path = lively(model=kind), tmp_path / "mine"
    potential.save(path)
    before, after = (p.predict([disordered()])[0] for p in (potential, Potential.load(path)))
    assert before.energy == after.energy
    np.testing.assert_array_equal(before.forces, after.forces)


def test_a_header_without_a_gate_degree_means_zero(path, potential):
    header, arrays = read_tensors(path)
    del header["shape"]["gate_degree"]
    write_tensors(path, header, arrays)
    assert Potential.load(path).predict([disordered()])[0].energy == potential.predict([disordered()])[0].energy


def test_the_seed_alone_decides_untrained_weights():
    first, same, other = (Potential.untrained(["C", "O", "Si"], seed=s).predict([disordered()])[0] for s in (0, 0, 1))
    assert first.energy == same.energy != other.energy


@pytest.mark.parametrize(("elements", "size"), [([], "small"), (["Xx"], "small"), (["X"], "small"), (["C"], "smal")])
def test_untrained_refuses_unknown_elements_and_sizes(elements, size):
    with pytest.raises(InputError, match=r"chemical symbols|Did you mean 'small'"):
        Potential.untrained(elements, size)


def test_saving_never_overwrites_unasked(path):
    before, other = path.read_bytes(), Potential.untrained(["H"])
    with pytest.raises(InputError, match="exists"):
        other.save(path)
    with pytest.raises(InputError, match="does not exist"):
        other.save(path.parent / "missing" / "other.safetensors")
    assert path.read_bytes() == before
    other.save(path, force=True)
    assert Potential.load(path).elements == ["H"]


def test_a_full_disk_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        Potential.untrained(["H"]).save(path, force=True)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-4], "truncated"),
        (lambda data: data[:-4] + b"\0\0\0\0", "checksum"),
        (lambda data: data.replace(b"-13.6", b"-13.7"), "checksum"),
        (lambda data: data.replace(b'version\\": 1', b'version\\": 9'), "version 9.*Upgrade"),
        (lambda data: safetensors.torch.save({"x": torch.ones(1)}), "did not write it"),
    ],
)
def test_a_damaged_file_is_named_as_such(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        Potential.load(path)


def test_a_pickle_is_never_run(path):
    class Trap:
        def __reduce__(self):
            return path.with_name("ran").touch, ()

    torch.save(Trap(), path)
    with pytest.raises(InputError, match="pickle"):
        Potential.load(path)
    assert not path.with_name("ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, arrays: header["shape"].update(channels=32), "has shape"),
        (lambda header, arrays: header["shape"].update(channels=17), "no kernels"),
        (lambda header, arrays: header["shape"].update(intervals=10**9), "no kernels"),
        (lambda header, arrays: header["shape"].update(gate_degree=4), "no kernels"),
        (lambda header, arrays: header["shape"].update(gate_degree=-1), "no kernels"),
        (lambda header, arrays: header["shape"].update(gate_degree=1), "tensors"),
        (lambda header, arrays: header["calibration"].update(cutoff=-1), "cutoff"),
        (lambda header, arrays: header["calibration"]["lone"].pop(), "lone"),
        (lambda header, arrays: header.pop("shape"), "shape"),
        (lambda header, arrays: arrays.pop("mixes"), "tensors"),
        (lambda header, arrays: arrays.update(mixes=arrays["mixes"] * np.nan), "finite"),
        (lambda header, arrays: arrays.update(mixes=arrays["mixes"].astype(float)), "float32"),
    ],
)
def test_a_header_and_tensors_that_disagree_are_refused(path, change, message):
    header, arrays = read_tensors(path)
    change(header, arrays)
    write_tensors(path, header, arrays)
    with pytest.raises(InputError, match=message):
        Potential.load(path)
