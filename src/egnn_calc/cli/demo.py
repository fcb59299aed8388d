"""`egnn-calc demo`"""

from pathlib import Path
from typing import Annotated

import typer

from .output import Force, say


def demo(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Folder for the trajectory and the plot.")
    ] = None,
    force: Force = False,
) -> None:
    """Relax silicon, run MD and check what is conserved.

    Without --output, the results go to a new folder: egnn-calc-demo, then egnn-calc-demo-2 and so on.

    Example: egnn-calc demo --output first-run
    """
    from ..simulate import demo as steps

    trajectory, picture = steps.outputs(output, force)
    say("Relaxing 64 rattled silicon atoms and their cell with the shipped potential 'silicon'.")
    atoms, relaxation = steps.relaxed_silicon()
    lattice = steps.lattice_constant(atoms)
    say(f"  lattice constant        {lattice:.4f} Å ({100 * (lattice / steps.DFT_LATTICE - 1):+.2f}% from DFT's 5.469)")
    say(f"Running {steps.STEPS} steps of NVE, 1 fs each, started at {steps.TEMPERATURE} K.")
    run = steps.run_nve(atoms, trajectory)
    say(f"  energy drift            {1e3 * run.drift:.4f} meV/atom")
    say(f"  largest total momentum  {run.momentum.max():.1e} √(amu·eV)")
    say(f"  speed                   {run.steps_per_second:.0f} steps/s")
    steps.plot(relaxation, run, picture)
    say(f"Saved {trajectory} and {picture}.")
