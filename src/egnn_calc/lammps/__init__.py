"""A potential in stock LAMMPS, on any number of MPI ranks. `docs/lammps.md` explains its use and its method."""

from .coupling import attach
from .script import run_script

__all__ = ["attach", "run_script"]
