"""`read_frames`: which reader and which of the user's keywords each file gets."""

import warnings
from collections.abc import Iterator, Sequence

from ase import Atoms

from egnn_calc.data import datasets
from egnn_calc.data.files import Paths, Source, find_sources
from egnn_calc.data.labels import PREDICTED, NoLabelsError, require_labels, standard_frame
from egnn_calc.data.outputs import read_output
from egnn_calc.data.units import ASE_UNITS, Units, parse_units
from egnn_calc.elements import symbols_of
from egnn_calc.errors import InputError, located

KEYED_FORMATS = {"extxyz", "traj", "db", "json", "bundletrajectory"}  # their labels may be under any key
USUAL_UNITS = {"runnerdata": "hartree,bohr", "npz": "kcal/mol,angstrom"}  # of the formats that fix none


def read_frames(
    path: Paths, prefix: str | None = None, units: str | None = None, elements: Sequence[str] | None = None
) -> list[Atoms]:
    """Labelled frames in eV and Å from a file, folder or glob, or a list of those.

    Each frame's calculator holds those of `energy`, `forces` (N, 3) and `stress` (6) that the file gives. Its info
    holds `source` and `frame`, and `config_type` and `weight` where the file has them.

    prefix: picks among several sets of labels, as "dft_" does `dft_energy`; "" picks the plain keys.
    units: energy and length of files that do not record them, such as "hartree,bohr" or "kcal/mol,angstrom".
    elements: the elements of types 0, 1, ... in files that only number them.
    """
    return read_groups([path], prefix, units, elements)[0]


def read_groups(
    groups: Sequence[Paths], prefix: str | None, units: str | None, elements: Sequence[str] | None
) -> list[list[Atoms]]:
    """`read_frames` for training and validation files together, since a keyword may be meant for only one of them."""
    with located("--elements (elements=)"):
        symbols = None if elements is None else symbols_of(elements)
    searched = [
        (n, source) for n, paths in enumerate(groups) if paths or len(groups) == 1 for source in find_sources(paths)
    ]
    owned = list({source.path.resolve(): (n, source) for n, source in searched}.values())  # the last group keeps a file
    sources = [source for _, source in owned]
    frames: list[list[Atoms]] = [[] for _ in groups]
    unlabelled: list[NoLabelsError] = []
    prefix_found = False
    for (group, source), scale in zip(owned, _units_of(sources, units)):
        try:
            if prefix is not None and source.format in KEYED_FORMATS:
                found = _read(source, prefix, scale, symbols)
                if any(atoms.calc.results for atoms in found):
                    prefix_found = True
                else:
                    found = _read(source, "", scale, symbols)  # plain keys, but never another method's
            else:
                found = _read(source, None, scale, symbols)
            require_labels(found, str(source.path))
            if len(sources) > 1 and any(PREDICTED in atoms.info for atoms in found):
                warnings.warn(f"{source.path} is left out: its labels are a potential's predictions.", stacklevel=2)
                continue
            frames[group] += found
        except NoLabelsError as error:
            if source.named:
                raise
            unlabelled.append(error)
    if not all(frames[group] for group, _ in owned):
        raise unlabelled[-1 if frames[0] else 0] if unlabelled else InputError("Every file was left out.")
    for reason in unlabelled:
        warnings.warn(f"A file is left out. {reason}", stacklevel=2)
    keyed = [source for source in sources if source.format in KEYED_FORMATS]
    if prefix is not None and keyed and not prefix_found:
        raise InputError(f"No labels in {keyed[0].path} have the prefix {prefix!r}. Drop --prefix (prefix=).")
    return frames


def _units_of(sources: list[Source], units: str | None) -> list[Units | None]:
    """Each source's units; None where they are needed and unknown.

    Extended XYZ is in eV and Å only by custom, so it takes the given units if no other file can be meant.
    """
    given = None if units is None else parse_units(units)
    if given in (None, ASE_UNITS) or any(source.format in USUAL_UNITS for source in sources):
        return [given if source.format in USUAL_UNITS else ASE_UNITS for source in sources]
    if xyz := [source for source in sources if source.format == "extxyz"]:
        others = f" and {len(xyz) - 1} more extended XYZ files" if len(xyz) > 1 else ""
        warnings.warn(f"Reading {xyz[0].path}{others} in {units}, not in the usual eV and Å.", stacklevel=3)
    else:
        warnings.warn(f"--units (units=) is ignored: the format of {sources[0].path} fixes them.", stacklevel=3)
    return [given if source.format == "extxyz" else ASE_UNITS for source in sources]


def _read(source: Source, prefix: str | None, units: Units | None, elements: list[str] | None) -> list[Atoms]:
    name = str(source.path)
    frames: list[Atoms] = []
    left_out: dict[str, list[str]] = {}
    for index, raw in _steps(source, elements):
        if isinstance(raw, str):
            left_out.setdefault(raw, []).append(str(index))
            continue
        if source.format == "npz" and index == 0:
            units = datasets.npz_units(source.path) or units
        if units is None:
            usual = USUAL_UNITS[source.format]
            raise InputError(
                f'{name} does not record its units. Give them, most likely as --units {usual} (units="{usual}").'
            )
        frames.append(standard_frame(raw, {"source": name, "frame": index}, prefix, units))
    notes = [f"{name}, frame {', '.join(indices)}: {reason}." for reason, indices in left_out.items()]
    if notes and not frames:
        raise NoLabelsError(f"{' '.join(notes)} No step remains: run the calculation again, or leave the file out.")
    for note in notes:
        warnings.warn(f"{note} Left out.", stacklevel=3)
    return frames


def _steps(source: Source, elements: list[str] | None) -> Iterator[tuple[int, Atoms | str]]:
    """A file's numbered steps, with a reader's failure turned into a message that names the frame."""
    readers = {
        "extxyz": datasets.read_extxyz,
        "db": datasets.read_database,
        "runnerdata": datasets.read_n2p2,
        "npz": datasets.read_npz,
        "mlip": lambda path: datasets.read_mlip(path, elements),
        "deepmd": lambda path: datasets.read_deepmd(path, elements),
    }
    index = 0
    try:
        for step in readers[source.format](source.path) if source.format in readers else read_output(source):
            yield index, step
            index += 1
    except InputError, MemoryError, Warning:
        raise
    except Exception as error:  # ASE's and dpdata's parsers fail on damaged files with every kind of exception
        cause = str(error) if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: {error}"
        raise InputError(
            f"{source.path}, frame {index} cannot be read as {source.format}: {cause.rstrip('.')}. "
            "If the file is truncated or damaged there, mend or remove that frame."
        ) from error
