"""The potentials inside the package. Each has a card in the repository's `potentials/` folder."""

from pathlib import Path

PURPOSES = {
    "silicon": "diamond and liquid silicon, vacancies, surfaces",
    "copper": "fcc and liquid copper, vacancies, surfaces",
    "nickel": "fcc and liquid nickel, vacancies, surfaces",
    "molybdenum": "bcc and liquid molybdenum, vacancies, surfaces",
    "nbmotaw": "bcc Nb, Mo, Ta, W and their alloys",
    "water": "bulk liquid water",
    "titania": "TiO₂ crystals, oxygen vacancies",
    "aspirin": "one aspirin molecule",
    "ethanol": "one ethanol molecule",
    "acetylacetone": "one acetylacetone molecule, as the enol",
}


def paths() -> dict[str, Path]:
    return {name: Path(__file__).with_name(f"{name}.safetensors") for name in PURPOSES}
