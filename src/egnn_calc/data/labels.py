"""Finding a frame's labels under whatever keys they have, and putting them in one standard form.

A key is a quantity with an optional tag before or after it, in any case: `energy`, `REF_forces`, `energy_xtb`.
"""

import re
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.stress import full_3x3_to_voigt_6_stress

from egnn_calc.data.units import ASE_UNITS, Units
from egnn_calc.errors import InputError

PREDICTED = "predicted_by_egnn_calc"  # in the info of frames that `md` and `relax` wrote with one of our potentials
QUANTITY = r"(?P<quantity>free_energy|energy|force|stress|virial)s?"
KEYS = [re.compile(rf"(?P<tag>.*?)[_.-]?{QUANTITY}"), re.compile(rf"{QUANTITY}[_.-](?P<tag>.+)")]
LABELS = {"free_energy": "energy", "energy": "energy", "force": "forces", "stress": "stress", "virial": "stress"}
# Tags of settings, statistics and other energies, which count as labels only when a prefix asks for them.
OTHER_TAGS = re.compile(
    r"(^|_)(kin|kinetic|fermi|cut|cutoff|tol|weight|sigma|std|var|err|error|max|min|per|hull|formation|calculate)(_|$)"
)


class NoLabelsError(InputError):
    """A file or a list of frames holds nothing to fit."""


class Candidate(NamedTuple):
    key: str
    tag: str
    quantity: str
    value: Any


def place(atoms: Atoms) -> str:
    """Where a frame came from, for messages: "OUTCAR, frame 3"."""
    parts = [str(atoms.info["source"])] if "source" in atoms.info else []
    if "frame" in atoms.info:
        parts.append(f"frame {atoms.info['frame']}")
    return ", ".join(parts) or f"a frame of {atoms.get_chemical_formula()}"


def labelled(frames: Iterable[Atoms]) -> list[Atoms]:
    """Copies of frames in the form that `read_frames` gives, with labels from their calculators, info or arrays."""
    result = []
    for index, atoms in enumerate([frames] if isinstance(frames, Atoms) else frames):
        if not isinstance(atoms, Atoms):
            raise InputError(f"Item {index} is a {type(atoms).__name__}, not an ase.Atoms. Use read_frames for files.")
        origin = {"frame": index} | {key: atoms.info[key] for key in ("source", "frame") if key in atoms.info}
        result.append(standard_frame(atoms, origin))
        if _is_stale(atoms):
            raise InputError(
                f"{place(result[-1])}: the calculator's results belong to another structure. The atoms changed after "
                "the calculation, or frames share a calculator. Give each frame its own SinglePointCalculator."
            )
    require_labels(result, "The list of frames")
    return result


def require_labels(frames: list[Atoms], name: str) -> None:
    """Raise if no frame has a label, and warn if some have none."""
    bare = [atoms for atoms in frames if not atoms.calc.results]
    if len(bare) == len(frames):
        raise NoLabelsError(
            f"{name} holds no energies, forces or stresses. Give the output of a calculation, "
            "or frames with keys such as energy and forces, or REF_energy and REF_forces."
        )
    if bare:
        warnings.warn(f"{place(bare[0])} has no labels ({len(bare)} such frames in all).", stacklevel=2)


def standard_frame(raw: Atoms, origin: dict[str, Any], prefix: str | None = None, units: Units = ASE_UNITS) -> Atoms:
    """A new frame with only the structure, the labels in ASE's units, `origin`, `config_type` and `weight`."""
    atoms = Atoms(
        numbers=raw.numbers,
        positions=raw.positions * units.length,
        cell=raw.cell.array * units.length,
        pbc=raw.pbc,
        info=origin,
    )
    if not (np.isfinite(atoms.positions).all() and np.isfinite(atoms.cell.array).all()):
        raise InputError(f"{place(atoms)}: the positions or the cell hold NaN or infinity. Remove this frame.")
    if not len(atoms):
        raise InputError(f"{place(atoms)}: there are no atoms. Remove this frame.")
    _keep_notes(raw, atoms)

    found: dict[str, list[Candidate]] = {}
    for candidate in _candidates(raw, prefix):
        # MACE marks a placeholder with a weight of zero.
        name = "virials" if candidate.quantity == "virial" else LABELS[candidate.quantity]
        if not np.array_equal(raw.info.get(f"config_{name}_weight", 1), 0):
            found.setdefault(LABELS[candidate.quantity], []).append(candidate)
    if "stress" in found and np.linalg.det(atoms.cell.array) == 0:
        del found["stress"]
    results = {label: _choose(label, found[label], atoms, units) for label in sorted(found)}
    atoms.calc = SinglePointCalculator(atoms, **results)
    return atoms


def _is_stale(atoms: Atoms) -> bool:
    known = getattr(atoms.calc, "atoms", None)
    if known is None or not getattr(atoms.calc, "results", None):
        return False
    return not (
        np.array_equal(known.numbers, atoms.numbers)
        and np.abs(known.positions - atoms.positions).max() < 1e-10
        and np.abs(known.cell.array - atoms.cell.array).max() < 1e-10
    )


def _keep_notes(raw: Atoms, atoms: Atoms) -> None:
    info = {str(key).lower(): value for key, value in raw.info.items()}
    if PREDICTED in info:
        atoms.info[PREDICTED] = True
    if "config_type" in info:
        atoms.info["config_type"] = str(info["config_type"])
    weight = info.get("config_weight", info.get("weight"))
    if weight is not None:
        number = _numbers(weight)
        if number.size != 1 or not 0 <= number.item() < np.inf:
            raise InputError(f"{place(atoms)}: the weight is {weight}. Make it one number, zero or more.")
        atoms.info["weight"] = number.item()


@lru_cache(maxsize=1024)
def _split_key(key: str) -> tuple[str, str] | None:
    """The tag and the quantity of a key, or None if it names no label."""
    match = KEYS[0].fullmatch(key.lower()) or KEYS[1].fullmatch(key.lower())
    return (match["tag"], match["quantity"]) if match else None


def drop_labels(atoms: Atoms) -> None:
    """Remove from info and arrays all that could be read as a label, since the atoms have moved."""
    for store in atoms.info, atoms.arrays:
        for key in [key for key in store if _split_key(str(key))]:
            del store[key]


def _candidates(raw: Atoms, prefix: str | None) -> Iterator[Candidate]:
    """All that could be a label. A calculator's results are used as they are, so constraints do not touch them."""
    for store in (getattr(raw.calc, "results", {}), raw.info, raw.arrays):
        for key, value in store.items():
            parts = _split_key(str(key))
            if parts is None or value is None:
                continue
            tag, quantity = parts
            if store is raw.arrays and quantity != "force":  # per-atom energies and virials
                continue
            if prefix is not None:
                wanted = tag == prefix.lower().strip("_.-")
            else:  # a tagged flag, or a tagged force that is one number, is a note about the frame
                is_note = isinstance(value, bool) or (quantity == "force" and np.ndim(value) < 2)
                wanted = not tag or not (is_note or OTHER_TAGS.search(tag))
            if wanted:
                yield Candidate(key, tag, quantity, value)


def _choose(label: str, candidates: list[Candidate], atoms: Atoms, units: Units) -> Any:
    """The value that all candidates for a label agree on."""
    # Forces are derivatives of the free energy, so it replaces the energy of the same tag.
    free = {c.tag for c in candidates if c.quantity == "free_energy"}
    candidates = [c for c in candidates if not (c.quantity == "energy" and c.tag in free)]
    try:
        first, *others = (_convert(c, atoms, units) for c in candidates)
        # A stress and a virial are rounded differently when they are written.
        if all(np.allclose(first, other, rtol=1e-3 if label == "stress" else 0, atol=1e-5) for other in others):
            return first
    except InputError:
        if len({c.tag for c in candidates}) == 1:
            raise
    choices = sorted({f'"{c.tag}_"' if c.tag else '""' for c in candidates}, reverse=True)
    remedy = "Remove or rename all but one of them (a virial is -stress × volume)."
    if len(choices) > 1:
        remedy = f"Pick the reference with --prefix (prefix= in read_frames): {' or '.join(choices)}."
    keys = ", ".join(c.key for c in candidates)
    raise InputError(f"{place(atoms)}: the keys {keys} give different values for the {label}. {remedy}")


def _numbers(value: Any) -> np.ndarray:
    """A value as float64, or NaN if it is not numeric."""
    try:
        return np.asarray(value, dtype=float) if not isinstance(value, bool) else np.array(np.nan)
    except TypeError, ValueError:
        return np.array(np.nan)


def _convert(candidate: Candidate, atoms: Atoms, units: Units) -> Any:
    key, _, quantity, value = candidate
    label, value = LABELS[quantity], _numbers(value)
    if not np.isfinite(value).all():
        raise InputError(f"{place(atoms)}: {key} is NaN, infinite or not a number. Remove this label or this frame.")
    if label == "energy" and value.size == 1:
        return value.item() * units.energy
    if label == "forces" and value.shape == (len(atoms), 3):
        return value * (units.energy / units.length)
    if label == "stress" and value.size in (6, 9):
        voigt = value.ravel() if value.size == 6 else full_3x3_to_voigt_6_stress(value.reshape(3, 3))
        return voigt * units.energy / (-atoms.cell.volume if quantity == "virial" else units.length**3)
    needed = {"energy": "one number", "forces": f"{len(atoms)} × 3 numbers", "stress": "6 or 9 numbers"}[label]
    raise InputError(f"{place(atoms)}: {key} has shape {value.shape}, but must be {needed}. Mend or remove it.")
