"""`egnn-calc properties`"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .output import GPA, Json, PotentialName, messages, print_json, print_table, say

if TYPE_CHECKING:
    from ..simulate.crystal import Properties

JOULES_PER_SQUARE_METRE = 16.021766  # in one eV/Å²


def properties(
    potential: PotentialName,
    structure: Annotated[Path, typer.Argument(metavar="STRUCTURE", help="A crystal, in any file that ASE reads.")],
    json: Json = False,
) -> None:
    """Find a crystal's cell, elastic constants and defect energies.

    Cohesive, vacancy and surface energies are given for an element. Exit status 1 if a relaxation did not converge.

    Example: egnn-calc properties silicon Si.cif
    """
    from .. import simulate

    with messages.status("Relaxing the crystal, strained copies and defects"):
        found = simulate.properties(potential, structure)
    if json:
        print_json(asdict(found))
    else:
        _print(found)
    if not found.converged:
        messages.print("A relaxation did not converge, so these figures are not reliable.")
        raise typer.Exit(1)


def _print(found: Properties) -> None:
    rows = {
        "a, b, c": "{:.4f}, {:.4f}, {:.4f} Å".format(*found.cell[:3]),
        "α, β, γ": "{:.2f}°, {:.2f}°, {:.2f}°".format(*found.cell[3:]),
        "volume": f"{found.volume_per_atom:.3f} Å³/atom",
        "energy": f"{found.energy_per_atom:.4f} eV/atom",
        "bulk modulus": f"{GPA * found.bulk_modulus:.1f} GPa, with B' = {found.bulk_modulus_derivative:.2f}",
    }
    if found.surface_energies:
        anchored = " (set from experiment: the data had no lone atom)" * (found.lone_atom == "cohesive energy")
        rows["cohesive energy"] = f"{found.cohesive_energy:.3f} eV/atom{anchored}"
        rows["vacancy"] = f"{found.vacancy_energy:.3f} eV"
        for face, energy in found.surface_energies.items():
            rows[f"surface ({face})"] = f"{JOULES_PER_SQUARE_METRE * energy:.3f} J/m²"
    say(f"{found.formula}, space group {found.space_group}")
    for name, value in rows.items():
        say(f"  {name:<16} {value}")
    axes = "xx", "yy", "zz", "yz", "xz", "xy"
    table = [[axis, *(f"{GPA * c:z.1f}" for c in row)] for axis, row in zip(axes, found.elastic_constants)]
    print_table(["C (GPa)", *axes], table)
    if not found.stable:
        say("The elastic constants are not positive definite: this crystal is unstable with this potential.")
