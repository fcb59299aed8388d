"""Finding the files that a user means, and telling their formats."""

import glob
import io
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from ase.io.formats import UnknownFileTypeError, filetype, get_compression, ioformats, open_with_compression

from egnn_calc.errors import InputError

type Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# These come before ASE's guess, which takes OUTCAR.xyz for an OUTCAR and MLIP's cfg for AtomEye's.
SUFFIXES = {".xyz": "extxyz", ".extxyz": "extxyz", ".npz": "npz", ".traj": "traj", ".db": "db"}
SIGNATURES = {
    "mlip": r"\A\s*BEGIN_CFG",
    "runnerdata": r"(?ms)^\s*begin\b.*?^\s*atom\s+[-+.\d]",
    "extxyz": r"(?i)\A\s*\d+\s*\n.*properties\s*=",
    "vasp-out": r"\A\s*vasp\.\d",
    "vasp-xml": r"<modeling>",
}
# What a search of a folder picks up; the rest of a run's folder is input and restart files.
LABELLED_FORMATS = {
    *SUFFIXES.values(),
    *SIGNATURES,
    *("espresso-out", "aims-output", "gaussian-out", "orca-output", "castep-castep", "gpaw-out", "abinit-out"),
    *("nwchem-out", "gamess-us-out", "onetep-out", "qbox"),
}


@dataclass(frozen=True)
class Source:
    path: Path
    format: str
    named: bool = True  # False if it turned up in a folder


def open_text(path: Path) -> TextIO:
    return io.TextIOWrapper(open_with_compression(str(path), "rb"), encoding="utf-8-sig", errors="replace")


def find_sources(paths: Paths) -> list[Source]:
    """The files and DeePMD systems behind files, folders and globs, each once, in the order given."""
    sources: dict[Path, Source] = {}
    for item in [paths] if isinstance(paths, str | os.PathLike) else paths:
        if not isinstance(item, str | os.PathLike):
            raise InputError(f"Expected a file, folder or glob, not a {type(item).__name__}.")
        for path in _matches(Path(item).expanduser()):
            found = list(_search(path)) if path.is_dir() else [Source(path, _format(path))]
            if not found:
                raise InputError(f"The folder {path} holds no labelled files of a known format. Name the files.")
            for source in found:
                if not source.format:
                    raise InputError(f"{path} is empty, or of an unknown format. Convert the data to extended XYZ.")
                sources.setdefault(source.path.resolve(), source)
    if not sources:
        raise InputError("No files were given. Name a file, folder or glob of labelled frames.")
    return list(sources.values())


def _matches(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 (Path.glob refuses absolute patterns)
    if not matches:
        raise InputError(f"No file or folder matches {path}. Check the name and the working folder.")
    return sorted(map(Path, matches), key=_natural_order)


def _natural_order(path: Path) -> list[str | int]:
    """OUTCAR_2 comes before OUTCAR_10, so that the parts of a run stay in sequence."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path)))]


def _search(folder: Path) -> Iterator[Source]:
    if (folder / "type.raw").is_file():
        yield Source(folder, "deepmd")
        return
    if (folder / "metadata.json").is_file() and (folder / "F0").is_dir():
        yield Source(folder, "bundletrajectory")
        return
    paths = sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=_natural_order)
    formats = {path: _format(path) for path in paths if path.is_file()}
    has_vasprun = any(get_compression(path.name)[0] == "vasprun.xml" and formats.get(path) for path in paths)
    for path in paths:
        if path.is_dir() and not folder.resolve().is_relative_to(path.resolve()):  # not a link to a parent
            yield from _search(path)
        elif has_vasprun and get_compression(path.name)[0] == "OUTCAR":
            continue  # the same steps, with fewer digits
        elif formats.get(path) in LABELLED_FORMATS:
            yield Source(path, formats[path], named=False)


def _format(path: Path) -> str:
    """ASE's name for a file's format, "mlip" or "npz"; "" if the file is empty or its format unknown."""
    try:
        with open_text(path) as file:
            head = file.read(4096)
        if not head:
            return ""
        if known := SUFFIXES.get(Path(get_compression(path.name)[0]).suffix.lower()):
            return known
        for name, signature in SIGNATURES.items():
            if re.search(signature, head):
                return name
        name = filetype(str(path.absolute()))  # ASE takes a relative "mysql..." for a server
    except UnknownFileTypeError:
        return ""
    except (OSError, EOFError) as error:
        raise InputError(f"{path} cannot be opened: {error}. Check the file, or leave it out.") from error
    return name if name in ioformats else ""
