"""`egnn-calc lammps`"""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError
from .output import Device, PotentialName

SETTINGS = {"ignore_unknown_options": True, "allow_extra_args": True}


def lammps(
    context: typer.Context,
    potential: PotentialName,
    elements: Annotated[str, typer.Option(help="The element of each atom type, in order, such as Ti,O.")],
    script: Annotated[Path, typer.Option("-in", "--in", help="The input script.")],
    threads: Annotated[int | None, typer.Option(min=1, help="Of each rank.  [default: 1, or all for one rank]")] = None,
    device: Device = "cpu",
) -> None:
    """Run a LAMMPS input script, on one rank or under mpirun.

    In the script, `python egnn exists` and `python egnn invoke` replace pair_style and pair_coeff. Further options,
    such as -var and -log, go to LAMMPS.

    Example: mpirun -n 4 egnn-calc lammps silicon --elements Si -in in.melt
    """
    from ..lammps import run_script

    if context.args and not context.args[0].startswith("-"):
        raise InputError(f"{context.args[0]!r} is not an option. Join the elements with commas, as in Ti,O.")
    run_script(potential, elements, script, context.args, device=device, threads=threads)
