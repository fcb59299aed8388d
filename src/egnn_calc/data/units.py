"""Units as users name them."""

from dataclasses import dataclass

from ase import units

from egnn_calc.errors import InputError, suggestion

ENERGIES = {
    "ev": 1.0,
    "mev": 1e-3,
    "hartree": units.Hartree,
    "ha": units.Hartree,
    "rydberg": units.Rydberg,
    "ry": units.Rydberg,
    "kcal/mol": units.kcal / units.mol,
    "kj/mol": units.kJ / units.mol,
}
LENGTHS = {"angstrom": 1.0, "ang": 1.0, "å": 1.0, "a": 1.0, "bohr": units.Bohr, "nm": units.nm}


@dataclass(frozen=True)
class Units:
    """A file's units in eV and Å. Its forces are in energy/length, and its stress in energy/length³."""

    energy: float = 1.0
    length: float = 1.0


ASE_UNITS = Units()


def parse_units(text: str) -> Units:
    """The units that a text such as "hartree,bohr" names."""
    words = [word.strip().lower() for word in str(text).split(",")]
    if len(words) != 2:
        raise InputError(f'--units (units=) takes an energy and a length, such as "hartree,bohr", not {text!r}.')
    for word, kind, known in zip(words, ("energy", "length"), (ENERGIES, LENGTHS)):
        if word not in known:
            raise InputError(f"Unknown {kind} unit {word!r} in {text!r}. {suggestion(word, known)}")
    return Units(ENERGIES[words[0]], LENGTHS[words[1]])
