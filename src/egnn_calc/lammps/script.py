"""An ordinary input script, in which `python egnn exists` and `python egnn invoke` attach the potential.

LAMMPS itself reads the script, so its loops, `include` and `clear` work as ever.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import PathLike
from ..potential import Potential
from .coupling import FIX, abort, attach
from .halo import Alone

HOW = f"Replace its pair_style and pair_coeff with the two lines `python {FIX} exists` and `python {FIX} invoke`."


def run_script(
    potential: Potential | PathLike,
    elements: Sequence[str] | str,
    script: PathLike,
    arguments: Sequence[str] = (),
    *,
    device: str = "cpu",
    threads: int | None = None,
) -> None:
    """`arguments` are LAMMPS's own, such as ["-var", "T", "300"]. On several ranks, an error ends them all."""
    comm = _world()
    try:
        potential = potential if isinstance(potential, Potential) else Potential.load(potential)
        if not re.search(rb"invoke|include|jump", Path(script).read_bytes()):
            raise InputError(f"{script} does not use the potential. {HOW}")
        lmp, attached = _started(arguments, comm), []

        def on_invoke() -> None:
            try:
                attached.append(attach(lmp, potential, elements, device=device, threads=threads))
            except Exception as error:  # LAMMPS would bury the message under a traceback and its own
                abort(comm, error, f"in {script}")

        setattr(sys.modules["__main__"], FIX, on_invoke)  # where LAMMPS looks for functions
        try:
            lmp.file(str(script))
        except Exception as error:  # the module raises the base class
            raise InputError(f"LAMMPS stopped: {str(error).strip()}") from None
        lmp.close()
        if not attached:
            raise InputError(f"{script} ran without the potential. {HOW}")
    except BaseException as error:
        if comm.size > 1:
            abort(comm, error, f"in {script}")
        raise


def _world() -> Any:
    try:
        from mpi4py import MPI
    except ImportError:
        return Alone()
    return MPI.COMM_WORLD


def _started(arguments: Sequence[str], comm: Any) -> Any:
    try:
        from lammps import lammps
    except ImportError:
        raise InputError("LAMMPS's Python module is not installed. Run: conda install -c conda-forge lammps") from None
    try:
        lmp = lammps(cmdargs=list(arguments))
    except Exception as error:
        raise InputError(f"LAMMPS did not start with the arguments {list(arguments)}: {error}") from None
    if lmp.extract_setting("universe_size") != comm.size:
        raise InputError("Several ranks need a LAMMPS that was built with MPI, and mpi4py for the same MPI.")
    if not lmp.has_package("PYTHON"):
        raise InputError("Scripts need a LAMMPS with its PYTHON package. Without it, use egnn_calc.lammps.attach.")
    return lmp
