"""`egnn-calc descriptors` and `particles`."""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError
from .output import Force, PotentialName, print_table, say


def descriptors(
    potential: PotentialName,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A structure or trajectory that ASE reads.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A file that ends in .extxyz, .xyz or .npz.")],
    force: Force = False,
) -> None:
    """Write each atom's invariant scalars and direction-aware vectors.

    Example: egnn-calc descriptors copper run.traj -o described.extxyz
    """
    from ..files import check_output

    if output.suffix not in (".extxyz", ".xyz", ".npz"):
        raise InputError(f"{output} must end in .extxyz, .xyz or .npz.")
    check_output(output, force)

    from ..simulate.describing import write_descriptors

    say(f"Saved the descriptors of {write_descriptors(potential, file, output)} frames to {output}.")


def particles(
    output: Annotated[Path, typer.Option("--output", "-o", help="A .gif, or a .png of the end.")] = Path(
        "particles.gif"
    ),
    force: Force = False,
) -> None:
    """Animate the three regimes of ACMP's toy particle dynamics.

    Example: egnn-calc particles -o regimes.gif
    """
    from ..acmp import animate_regimes

    rows = [[r.name, f"{r.energies[0]:.3g}", f"{r.energies[-1]:.3g}"] for r in animate_regimes(output, force=force)]
    print_table(["Dirichlet energy", "start", "end"], rows)
    say(f"Saved {output}.")
