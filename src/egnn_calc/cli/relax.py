"""`egnn-calc relax`"""

from pathlib import Path
from typing import Annotated

import typer

from .output import Device, Force, PotentialName, messages, print_table, say

ROWS = 20  # of the table; those that did not converge come first


def relax(
    potential: PotentialName,
    structures: Annotated[list[str], typer.Argument(metavar="STRUCTURE...", help="Files or globs; every frame.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="One file for the results, such as relaxed.xyz.")],
    cell: Annotated[bool, typer.Option("--cell", help="Relax the cell too.")] = False,
    fmax: Annotated[float, typer.Option(help="The largest force to leave, in eV/Å.")] = 0.01,
    steps: Annotated[int, typer.Option(help="The most steps for each structure.")] = 1000,
    keep_symmetry: Annotated[bool, typer.Option("--keep-symmetry", help="Keep the space group.")] = False,
    device: Device = "cpu",
    force: Force = False,
) -> None:
    """Relax structures, many in one batch.

    The output holds every structure with its energy and forces. Exit status 1 if one did not converge.

    Example: egnn-calc relax silicon POSCAR -o relaxed.xyz --cell
    """
    from .. import simulate
    from ..calculator import EGNNCalculator

    with messages.status("Relaxing") as status:
        results = simulate.relax(
            EGNNCalculator(potential, device),
            structures,
            output,
            cell=cell,
            fmax=fmax,
            steps=steps,
            keep_symmetry=keep_symmetry,
            force=force,
            progress=lambda done, total: status.update(f"Relaxing: {done} of {total} finished"),
        )
    rows = [
        [
            x.name,
            x.atoms.get_chemical_formula(),
            x.steps,
            f"{x.energies[-1]:.4f}",
            f"{x.fmax:.1e}",
            "yes" if x.converged else "NO",
        ]
        for x in sorted(results, key=lambda x: x.converged)[:ROWS]
    ]
    rows += [[f"and {len(results) - ROWS} more"]] * (len(results) > ROWS)
    print_table(["structure", "formula", "steps", "energy\neV", "fmax\neV/Å", "converged"], rows, 2)
    converged = sum(x.converged for x in results)
    say(f"Saved {output}: {converged} of {len(results)} converged.")
    if converged < len(results):
        say("Relax that file again to go on, or raise --steps or --fmax.")
        raise typer.Exit(1)
