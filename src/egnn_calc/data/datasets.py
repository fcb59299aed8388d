"""Readers for the formats in which training sets are kept. Each yields frames in the file's own units and keys."""

import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import ase.db
import numpy as np
from ase import Atoms
from ase.data import atomic_numbers
from ase.io.extxyz import key_val_str_to_dict, read_xyz
from ase.io.runner.reader import read_runnerdata
from ase.io.runner.runneratoms import Units as RunnerUnits

from egnn_calc.data.files import open_text
from egnn_calc.data.labels import NoLabelsError
from egnn_calc.data.units import Units, parse_units
from egnn_calc.errors import InputError

CUT_SHORT = "the frame is cut short"
XYZ_KEYS = re.compile(r"(?<!\S)((?i:lattice|properties|pbc)|stress|virial)(?=\s*=)")
XYZ_SPELLING = {"lattice": "Lattice", "properties": "Properties", "pbc": "pbc", "stress": "@s", "virial": "@v"}
NPZ_KEYS = {
    "numbers": ("z", "nuclear_charges"),
    "positions": ("R", "coords"),
    "energy": ("E", "energies"),
    "forces": ("F", "forces"),
}


def read_extxyz(path: Path) -> Iterator[Atoms]:
    """ASE gets one frame at a time: given a file, it stops silently at a blank line and seeks backwards in gzip."""
    with open_text(path) as file:
        for count in filter(str.strip, file):
            if not count.strip().isdigit():
                raise ValueError(f"expected the number of atoms, found {count.strip()[:40]!r}")
            lines = list(islice(file, int(count) + 1))
            if len(lines) <= int(count) or _ends_within_a_number(lines[1:]):
                raise ValueError(CUT_SHORT)
            yield from read_xyz(io.StringIO(count + "".join(lines)), 0, properties_parser=_parse_comment)


def _ends_within_a_number(rows: list[str]) -> bool:
    """Whether the last row has no line end, and fewer decimals than the rows above it all have."""
    if len(rows) < 2 or rows[-1].endswith("\n"):
        return False
    *above, last = (len(row.rstrip().rpartition(" ")[2].partition(".")[2]) for row in rows)
    return len(set(above)) == 1 and last < above[0]


def _parse_comment(line: str) -> dict[str, Any]:
    """ASE's parser, but with GPUMD's keywords in any case, and without its demand for nine numbers in a stress."""
    info = key_val_str_to_dict(XYZ_KEYS.sub(lambda key: XYZ_SPELLING[key[0].lower()], line))
    if "Properties" in info:
        columns = re.sub(r"(?i)\b(species|pos)(?=:)", lambda name: name[0].lower(), info["Properties"])
        info["Properties"] = re.sub(r":[rsil](?=:\d)", lambda kind: kind[0].upper(), columns)
    for key in ("stress", "virial"):
        if XYZ_SPELLING[key] in info:
            info[key] = np.asarray(info.pop(XYZ_SPELLING[key]))
    return info


def read_database(path: Path) -> Iterator[Atoms]:
    """`ase.io.read` would drop the rows' key-value pairs and data, where labels and `config_type` may be."""
    for row in ase.db.connect(path.absolute(), type="db", serial=True).select():
        atoms = row.toatoms()
        atoms.info.update(row.data | row.key_value_pairs)
        yield atoms


def _blocks(path: Path, begin: str, end: str) -> Iterator[list[list[str]]]:
    """The lines from each `begin` up to its `end`, split into words."""
    block: list[list[str]] = []
    with open_text(path) as file:
        for words in filter(None, map(str.split, file)):
            if words[0].startswith("#"):
                continue
            if (words[0] == begin) == bool(block):
                raise ValueError(CUT_SHORT if block else f"expected {begin!r}, found {words[0][:40]!r}")
            if words[0] == end:
                yield block
                block = []
            else:
                block.append(words)
    if block:
        raise ValueError(CUT_SHORT)


def read_n2p2(path: Path) -> Iterator[Atoms]:
    """ASE would miss a cut frame, start one at a comment that says "begin", and take `set=test` for a column."""
    for block in _blocks(path, "begin", "end"):
        block[0] = [word for word in block[0] if not word.startswith("set=")]
        text = "".join(" ".join(words) + "\n" for words in block if words[0] != "comment")
        yield from read_runnerdata(io.StringIO(text), slice(None), input_units=RunnerUnits.ASE)


def read_mlip(path: Path, elements: Sequence[str] | None) -> Iterator[Atoms]:
    for block in _blocks(path, "BEGIN_CFG", "END_CFG"):
        # A section is a heading and the rows of numbers below it.
        headings: dict[str, list[str]] = {}
        rows: dict[str, list[list[str]]] = {}
        for words in block:
            if words[0][0].isalpha() and words[0].lower() not in ("nan", "inf"):
                name = words[0].lower().rstrip(":")
                headings[name], rows[name] = words[1:], []
            else:
                rows[name].append(words)
        if "stress" in rows:
            raise ValueError("the sign of a Stress section is not known; only PlusStress is read")
        table = np.array(rows["atomdata"], dtype=float)
        if table.shape != (int(rows["size"][0][0]), len(headings["atomdata"])):
            raise ValueError("AtomData does not match Size or its own heading")
        columns = dict(zip(headings["atomdata"], table.T))
        vectors = rows.get("supercell", [])
        cell = np.array(vectors + [[0, 0, 0]] * (3 - len(vectors)), dtype=float)
        kind = "cartes" if "cartes_x" in columns else "direct"
        positions = np.column_stack([columns[f"{kind}_{axis}"] for axis in "xyz"])
        atoms = Atoms(
            numbers=_atomic_numbers(columns["type"].astype(int), elements, path),
            positions=positions if kind == "cartes" else positions @ cell,
            cell=cell,
            pbc=np.arange(3) < len(vectors),
        )
        if "fx" in columns:
            atoms.arrays["forces"] = np.column_stack([columns[f"f{axis}"] for axis in "xyz"])
        if "energy" in rows:
            atoms.info["energy"] = rows["energy"] or headings["energy"]
        if "plusstress" in rows:
            virial = dict(zip(headings["plusstress"], rows["plusstress"][0], strict=True))
            atoms.info["virial"] = [virial[axes] for axes in ("xx", "yy", "zz", "yz", "xz", "xy")]
        yield atoms


def _atomic_numbers(types: np.ndarray, elements: Sequence[str] | None, path: Path) -> np.ndarray:
    if types.min() < 0:
        raise ValueError("an atom's type is negative")
    if elements is None or types.max() >= len(elements):
        raise InputError(
            f"{path} does not name the element of atom type {types.max()}. "
            'List the elements from type 0 on, as in --elements Cu,O (elements=["Cu", "O"]).'
        )
    return np.array([atomic_numbers[symbol] for symbol in elements])[types]


def read_deepmd(folder: Path, elements: Sequence[str] | None) -> Iterator[Atoms]:
    from dpdata.plugins import deepmd  # slow to import

    # The format classes, unlike dpdata.LabeledSystem, accept a system without energies.
    if any(folder.glob("set.*/real_atom_types.npy")):
        systems = deepmd.DeePMDMixedFormat().from_labeled_system_mix(str(folder))
    elif any(folder.glob("set.*")):
        systems = [deepmd.DeePMDCompFormat().from_labeled_system(str(folder))]
    else:
        systems = [deepmd.DeePMDRawFormat().from_labeled_system(str(folder))]
    for data in systems:
        names = data["atom_names"] if set(data["atom_names"]) <= set(atomic_numbers) else elements
        numbers = _atomic_numbers(data["atom_types"], names, folder)
        keys = {"energies": "energy", "forces": "forces", "virials": "virial"}
        labels = {label: data[key] for key, label in keys.items() if key in data}
        for label, values in labels.items():
            if len(values) != len(data["coords"]):
                raise InputError(f"{folder}: only some frames have the {label}. Give each set a system of its own.")
        for i, (positions, cell) in enumerate(zip(data["coords"], data["cells"], strict=True)):
            info = {label: values[i] for label, values in labels.items()}
            yield Atoms(numbers=numbers, positions=positions, cell=cell, pbc=not data.get("nopbc"), info=info)


def read_npz(path: Path) -> Iterator[Atoms]:
    """One molecule's frames, under the array names of MD17 or revised MD17."""
    with np.load(path, allow_pickle=False) as file:
        if any(key.lower() in ("cell", "cells", "lattice", "box") for key in file):
            raise InputError(f"{path} has a cell, but npz files are read as molecules. Convert it to extended XYZ.")
        data = {name: file[key] for name, keys in NPZ_KEYS.items() for key in keys if key in file}
        if "numbers" not in data or "positions" not in data:
            raise NoLabelsError(f"{path} has the arrays {', '.join(file)}. Name them z, R, E and F, as in MD17.")
    numbers, positions = data.pop("numbers"), data.pop("positions")
    for frame, *values in zip(positions, *data.values(), strict=True):
        yield Atoms(numbers=numbers, positions=frame, info=dict(zip(data, values)))


def npz_units(path: Path) -> Units | None:
    """The units that an sGDML file records, if it does."""
    with np.load(path, allow_pickle=False) as file:
        if "e_unit" in file and "r_unit" in file:
            return parse_units(",".join(file[key].astype(str).item() for key in ("e_unit", "r_unit")))
    return None
