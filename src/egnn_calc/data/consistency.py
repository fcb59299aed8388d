"""Catching labels of the wrong sign or unit before any time is spent on them.

Forces and stress are derivatives of the energy. Between two nearby frames, the trapezoid rule gives

    ΔE ≈ −½ (F₁ + F₂) · u + ½ (V₁σ₁ + V₂σ₂) : ε

for the strain ε and the displacements u that remain after it. If many pairs agree that a term is off by one factor,
the labels are wrong by that factor. Pairs that disagree with one another show nothing, and raise nothing.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.stress import voigt_6_to_full_3x3_stress
from scipy.spatial.distance import pdist, squareform

from egnn_calc.data.labels import place
from egnn_calc.data.pair_fit import implied_energies, reach
from egnn_calc.errors import InputError

MAX_MOVE = 0.5  # Å; beyond these two the trapezoid rule is too rough
MAX_STRAIN = 0.1
MIN_CHANGE = 1e-4  # eV per atom; smaller changes of energy drown in rounding and incomplete convergence
TOLERATED = 1.6  # a factor that the approximations could explain; the least error of units is 1.89, bohr for Å

KCAL, KJ = units.kcal / units.mol, units.kJ / units.mol
ENERGY_CAUSES = {
    "the energies are in hartree": units.Hartree,
    "the energies are in rydberg": units.Rydberg,
    "the energies are in kcal/mol": KCAL,
    "the energies are in kJ/mol": KJ,
}
# How much too large each mistake makes a label look.
CAUSES = {
    "forces": ENERGY_CAUSES
    | {
        "the forces are in hartree/bohr": units.Bohr / units.Hartree,
        "the forces are in hartree/Å": 1 / units.Hartree,
        "the forces are in rydberg/bohr": units.Bohr / units.Rydberg,
        "the forces are in eV/bohr": units.Bohr,
        "the positions are in bohr": 1 / units.Bohr,
        "the forces are in kcal/mol/Å": 1 / KCAL,
        "the forces are in kJ/mol/Å": 1 / KJ,
        "the forces are in meV/Å": 1e3,
    },
    "stress": ENERGY_CAUSES
    | {
        "the stress is in GPa": 1 / units.GPa,
        "the stress is in kbar": 10 / units.GPa,
        "the stress is in bar": 1 / units.bar,
        "the stress is in hartree/bohr³": units.Bohr**3 / units.Hartree,
        "the stress is in rydberg/bohr³": units.Bohr**3 / units.Rydberg,
    },
}
SIGN_CAUSES = {
    "forces": "the forces have the wrong sign (gradients, perhaps)",
    "stress": "the stress has the wrong sign (ASE's is positive under tension, and VASP's under compression)",
}


class Evidence(NamedTuple):
    label: str
    factor: float  # the change in energy that the label implies, over the real one
    frame: Atoms


def check_labels(frames: Iterable[Atoms]) -> None:
    """Raise InputError if frames from `read_frames` or `labelled` show forces or stress of a wrong sign or unit."""
    frames = list(frames)
    evidence = [item for first, second in _pairs(frames) for item in _compare(first, second)]
    for label in CAUSES:
        pooled = [item for item in evidence if item.label == label]
        by_source = defaultdict(list)
        for item in pooled:
            by_source[item.frame.info.get("source")].append(item)
        # One wrong file must not hide among right ones, and files of one frame each count only together.
        for group in (*by_source.values(), pooled):
            _judge(group)
        if label == "forces":
            _check_samples(frames)
    _check_magnitudes(frames)


def _pairs(frames: list[Atoms]) -> Iterator[tuple[Atoms, Atoms]]:
    """Each frame with the last one before it that has the same atoms."""
    last: dict[bytes, Atoms] = {}
    for atoms in frames:
        if "energy" in atoms.calc.results:
            key = atoms.numbers.tobytes() + atoms.pbc.tobytes()
            if key in last:
                yield last[key], atoms
            last[key] = atoms


def _compare(first: Atoms, second: Atoms) -> Iterator[Evidence]:
    a, b = first.calc.results, second.calc.results
    change = b["energy"] - a["energy"]
    least = MIN_CHANGE * len(first)
    moves, strain = second.positions - first.positions, np.zeros((3, 3))
    if first.pbc.any():
        cells = [atoms.cell.array if atoms.pbc.all() else atoms.cell.complete().array for atoms in (first, second)]
        middle = (cells[0] + cells[1]) / 2
        try:
            inverses = np.linalg.inv([*cells, middle])
        except np.linalg.LinAlgError:
            return
        strain = inverses[2] @ (cells[1] - cells[0])
        fractions = second.positions @ inverses[1] - first.positions @ inverses[0]
        moves = (fractions - np.round(fractions) * first.pbc) @ middle
    move, stretch = np.sqrt((moves**2).sum(axis=1).max()), np.abs(strain).max()
    if move > MAX_MOVE or stretch > MAX_STRAIN:
        return

    by_forces = by_stress = None  # the two terms of ΔE, where known
    if move < 1e-5:
        by_forces = 0.0
    elif "forces" in a and "forces" in b:
        by_forces = -np.vdot(a["forces"] + b["forces"], moves) / 2
    if stretch < 1e-8:
        by_stress = 0.0
    elif "stress" in a and "stress" in b:
        mean = (first.cell.volume * a["stress"] + second.cell.volume * b["stress"]) / 2
        by_stress = np.vdot(voigt_6_to_full_3x3_stress(mean), strain)
    if by_forces is None or by_stress is None:
        return
    # A term is judged only where the other is too small to be the one at fault. Stress from an incomplete basis is
    # offset (Pulay), so it needs a larger change as well.
    if max(abs(change), abs(by_forces)) > least and abs(by_stress) < 0.1 * min(abs(change), abs(by_forces)):
        yield Evidence("forces", by_forces / (change - by_stress), second)
    if max(abs(change), abs(by_stress)) > 10 * least and abs(by_forces) < 0.1 * min(abs(change), abs(by_stress)):
        yield Evidence("stress", by_stress / (change - by_forces), second)


def _judge(group: list[Evidence]) -> None:
    """Raise if a few pairs agree closely on a wrong factor, many agree roughly, or very many agree on a wrong sign."""
    if len(group) < 3:
        return
    factors = np.array([item.factor for item in group])
    factor = float(np.median(factors))
    agree = np.abs(factors - factor) < (0.3 if len(group) >= 10 else 0.05) * abs(factor)
    if len(group) >= 30 and (factors < 0).mean() > 0.8:
        agree = factors < 0
    if agree.mean() >= 0.7:
        witness = group[agree.argmax()]
        _require_unity(witness.label, factor, witness.frame, f"{agree.sum()} pairs of similar frames")


def _require_unity(label: str, factor: float, frame: Atoms, basis: str, tolerated: float = TOLERATED) -> None:
    causes = [SIGN_CAUSES[label]] if factor < 0 else []
    if not 1 / tolerated < abs(factor) < tolerated:
        known = CAUSES[label] | {"the energies are per atom": len(frame)}
        if label == "stress":
            known["the stress is multiplied by the volume, as a virial is"] = frame.cell.volume
        misfit = {cause: abs(np.log(abs(factor) / value)) for cause, value in known.items()}
        near = [cause for cause in sorted(misfit, key=misfit.__getitem__) if misfit[cause] < 0.25]
        causes.append(" or ".join(near[:3]) or f"the energies and the {label} are in different units")
    if causes:
        raise InputError(
            f"{place(frame)}: in {basis}, the energy changes implied by the {label} are {factor:.3g} times the real "
            f"ones. Most likely {', and '.join(causes)}. Convert the data to eV and Å with ASE's signs."
        )


def _check_samples(frames: list[Atoms]) -> None:
    """Frames drawn from a long run are seldom near one another. Compare their energies with a fit to their forces."""
    groups = defaultdict(list)
    for atoms in frames:
        is_molecule = not atoms.pbc.any() and 3 <= len(atoms) <= 30
        if (is_molecule or atoms.pbc.all()) and {"energy", "forces"} <= set(atoms.calc.results):
            cell = b"" if is_molecule else atoms.cell.array.tobytes()
            groups[atoms.info.get("source"), atoms.numbers.tobytes(), cell].append(atoms)
    for group in sorted(groups.values(), key=len, reverse=True)[:3]:
        first = group[0]
        # A pair model of a liquid or solid misses more than one of a molecule: it is off by 2.3 for molten silicon.
        fewest, tolerated = (20, 5.0) if first.pbc.any() else (50, TOLERATED)
        if first.pbc.any() and (len(first) > 400 or len(set(first.numbers)) > 5 or reach(first) < 3):
            continue
        if len(group) < fewest:
            continue
        sample = group[:: max(1, len(group) // (fewest + 30))]
        # Only differences between alike frames count: forces say nothing of the step between two isomers or phases.
        shapes = np.array([pdist(atoms.positions[:30]) for atoms in sample])
        alike = (squareform(pdist(shapes)) + np.diag(np.full(len(sample), np.inf))).argmin(axis=1)
        energies = np.array([[atoms.calc.results["energy"] for atoms in sample], implied_energies(sample)])
        real, implied = energies - energies[:, alike]
        # Ranks and trimmed means, so that a few outliers decide nothing.
        sizes = [np.sort(np.abs(steps))[: len(sample) * 9 // 10].mean() for steps in (real, implied)]
        if min(sizes) > 1e-4 * max(sizes) and max(sizes) > MIN_CHANGE * len(first):
            correlation = np.corrcoef(real.argsort().argsort(), implied.argsort().argsort())[0, 1]
            if abs(correlation) > max(0.75, np.tanh(6 / np.sqrt(len(sample)))):  # strong, and beyond chance
                factor = np.sign(correlation) * sizes[1] / sizes[0]
                _require_unity("forces", factor, first, f"{len(sample)} frames like this one", tolerated)


def _check_magnitudes(frames: list[Atoms]) -> None:
    """Raise if a good part of a file is beyond what matter bears. High pressure alone is not."""
    groups = defaultdict(list)
    for atoms in frames:
        groups[atoms.info.get("source")].append(atoms)
    # A file of a few frames may hold nothing but outliers.
    for group in (*(group for group in groups.values() if len(group) >= 20), frames):
        stressed = [atoms for atoms in group if "stress" in atoms.calc.results]
        if stressed:
            stress = np.array([atoms.calc.results["stress"] for atoms in stressed])
            tension = stress[:, :3].mean(axis=1)
            shear = np.abs(stress - np.outer(tension, [1, 1, 1, 0, 0, 0])).max(axis=1)
            for absurd, share in ((tension > 1, 0.02), ((shear > 1) | (tension < -100), 0.25)):
                if absurd.mean() > share:
                    raise InputError(
                        f"{place(stressed[absurd.argmax()])}: {absurd.sum()} frames have a stress that no material "
                        f"bears, here {np.abs(stress[absurd.argmax()]).max():.3g} eV/Å³. Most likely the stress is in "
                        "GPa or kbar, is a virial, or has the wrong sign. Convert it to eV/Å³, positive under tension."
                    )
        forced = [atoms for atoms in group if "forces" in atoms.calc.results and len(atoms) > 2]
        sizes = np.array([np.sqrt(np.mean(atoms.calc.results["forces"] ** 2)) for atoms in forced])
        absurd = sizes > [100 if atoms.pbc.any() else 15 for atoms in forced]  # eV/Å; hot dense matter is periodic
        if forced and absurd.mean() > 0.75:
            raise InputError(
                f"{place(forced[absurd.argmax()])}: the forces here and in most frames are near "
                f"{np.median(sizes):.3g} eV/Å, enough to break any bond. Most likely their unit is kcal/mol/Å, "
                "kJ/mol/Å or meV/Å. Convert the data, or give its units with --units (units=)."
            )
