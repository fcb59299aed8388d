"""`attach`: the potential as the callback of a `fix external`."""

import os
import re
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from ase import Atoms
from ase.calculators.lammps import convert
from ase.data import atomic_numbers

from ..devices import usable
from ..elements import symbols_of
from ..errors import AtomsError, InputError, require_whole
from ..evaluation import Evaluator, Prediction
from ..files import PathLike
from ..partition import SKIN
from ..potential import Potential
from ..uncertainty import ExtrapolationWarning
from .halo import Alone, Halo

FIX = "egnn"
# Fixes act in the order that they were made, and these read or replace the forces that are there by then.
READERS = (
    r"setforce|aveforce|lineforce|planeforce|freeze|enforce2d|shake|rattle|store/force|smd|neb|pafi|ffl|flow/gauss"
)
OVERLAY = "To add a style, give `pair_style hybrid/overlay zero CUTOFF ...` and `pair_coeff * * zero` after attaching."
ORDER = [0, 1, 2, 5, 4, 3]  # from ASE's xx yy zz yz xz xy to LAMMPS's xx yy zz xy xz yz


def attach(
    lmp: Any,
    potential: Potential | PathLike,
    elements: Sequence[str] | str,
    *,
    device: str = "cpu",
    threads: int | None = None,
) -> Coupling:
    """Make `potential` the forces of a `lammps` object. Call it on every rank, after the box exists.

    elements: the element of each atom type, in the types' order.
    device: "cuda" gives the ranks of a machine its GPUs in turn.
    threads: of each rank; by default one, or torch's count if there is only one rank.
    """
    require_whole("threads", threads, 1)
    potential = potential if isinstance(potential, Potential) else Potential.load(potential)
    numbers = _numbers(lmp, potential, elements)
    if not potential.model.divisible:
        raise InputError("A potential of the model 'classic' cannot be split over ranks, so it does not run in LAMMPS.")
    if (style := lmp.extract_global("units")) == "lj":
        raise InputError("A potential has physical units, and LAMMPS is set to `units lj`. Use `units metal`.")
    if (lmp.extract_global("pair_style") or "").startswith("hybrid") and FIX not in lmp.available_ids("fix"):
        raise InputError(f"Attaching the potential would replace the hybrid pair style. {OVERLAY}")
    comm = _communicator(lmp)
    _check_order(lmp, comm)
    if device == "cuda" and comm.size > 1 and torch.cuda.is_available():
        from mpi4py import MPI

        device = f"cuda:{comm.Split_type(MPI.COMM_TYPE_SHARED).rank % torch.cuda.device_count()}"
    threads = threads or (1 if comm.size > 1 else None)
    evaluator = Evaluator(potential.model, device=usable(device), threads=threads, uncertainty=potential.uncertainty)
    coupling = Coupling(lmp, comm, potential, evaluator, numbers, style)
    # The pair style adds nothing. Its cutoff makes LAMMPS keep the ghosts, and move atoms between ranks in time. Being
    # hybrid, it makes Monte Carlo fixes use the full energy, and not that of pairs.
    lmp.command(f"pair_style hybrid/overlay zero {potential.cutoff / coupling.length!r}")
    lmp.command("pair_coeff * * zero")
    lmp.command(
        f"comm_modify cutoff {(potential.cutoff + SKIN) / coupling.length!r}"
    )  # should a later style be shorter
    lmp.command(f"fix {FIX} all external pf/callback 1 1")
    lmp.set_fix_external_callback(FIX, coupling.callback)
    return coupling


class Coupling:
    """One rank's share: its own atoms and their ghosts, taken as a cluster with no cell."""

    def __init__(
        self, lmp: Any, comm: Any, potential: Potential, evaluator: Evaluator, numbers: np.ndarray, units: str
    ) -> None:
        self.lmp, self.comm, self.potential, self.evaluator, self.numbers = lmp, comm, potential, evaluator, numbers
        self.length, self.energy, self.force = (  # of LAMMPS's units, in ours
            float(convert(1.0, name, units, "ASE")) for name in ("distance", "energy", "force")
        )
        self.halo: Halo | None = None
        self._cluster, self._types, self._warned = Atoms(), np.empty(0), False

    def callback(self, _: Any, step: int, owned: int, *arrays: Any) -> None:
        """LAMMPS would ignore an exception here, and go on with stale forces."""
        try:
            self._give(self._evaluate(owned), arrays[-1], step)
        except BaseException as error:
            if isinstance(error, AtomsError) and self.halo:
                error = AtomsError(error.args[0], np.unique(self.halo.tags[error.args[1]]))
            abort(self.comm, error, f"at step {step}")

    def _evaluate(self, owned: int) -> Prediction:
        count = owned + self.lmp.extract_setting("nghost")
        tags, types, positions = (self._array(name, count) for name in ("id", "type", "x"))
        halo = self.halo
        if self.comm.allreduce(halo is None or halo.owned != owned or not np.array_equal(tags, halo.tags)):
            if count and not tags.all():
                raise InputError("The potential needs atom IDs. Remove `atom_modify id no`.")
            if self.lmp.find_pair_neighlist("zero") < 0:
                raise InputError(f"A later pair_style replaced the potential's, which keeps its ghosts. {OVERLAY}")
            # It tries a deletion by excluding the atom from LAMMPS's own lists, through a group of this name.
            if any("gcmc_exclusion_group" in (name or "") for name in self.lmp.available_ids("group")):
                raise InputError("`fix gcmc` does not work with the potential, which cannot see its trial deletions.")
            self.halo = Halo(self.comm, tags, owned)
        if not np.array_equal(types, self._types):
            self._cluster, self._types = Atoms(self.numbers[types - 1]), types.copy()
        np.multiply(positions.reshape(count, 3), self.length, out=self._cluster.positions)
        return self.evaluator.evaluate(self._cluster, 1.0, ghosts=self.halo).on_host()

    def _array(self, name: str, count: int) -> np.ndarray:
        return self.lmp.numpy.extract_atom(name, nelem=count) if count else np.empty(0, int)

    def _give(self, found: Prediction, forces: np.ndarray, step: int) -> None:
        lmp, known, errors = self.lmp, self.potential.uncertainty, found.uncertainty
        assert found.stresses is not None
        energies, virials = found.energies / self.energy, found.stresses.take(ORDER, axis=1) / -self.energy
        astray = bool(known and errors is not None and errors.max(initial=0) > known.alarm)
        *sums, alarms = self.comm.allreduce(np.array([energies.sum(), *np.einsum("ij->j", virials), astray]))
        lmp.fix_external_set_energy_global(FIX, sums[0])
        lmp.fix_external_set_virial_global(FIX, sums[1:])
        if len(energies):
            forces[:] = found.forces / self.force
            lmp.numpy.fix_external_set_energy_peratom(FIX, energies)
            lmp.numpy.fix_external_set_virial_peratom(FIX, virials)
        if astray and not self._warned:
            assert known and self.halo and errors is not None
            complaint = known.complaint(errors, self._cluster.numbers, self.halo.tags)
            # Shown as a warning whatever the filters say, since one that raised here would end the run.
            warnings.showwarning(
                ExtrapolationWarning(f"At step {step}, {complaint}."), ExtrapolationWarning, "LAMMPS", 0
            )
        self._warned |= bool(alarms)


def abort(comm: Any, error: BaseException, place: str) -> NoReturn:
    """End all ranks, which would otherwise wait for this one for ever."""
    if not isinstance(error, InputError | KeyboardInterrupt):
        traceback.print_exception(error)
    print(f"Error on rank {comm.rank} {place}: {error or type(error).__name__}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    time.sleep(1)  # mpirun drops the output that it has not passed on by the time that a rank dies
    if comm.size > 1:
        comm.Abort(2)
    os._exit(2)


def _numbers(lmp: Any, potential: Potential, elements: Sequence[str] | str) -> np.ndarray:
    if not lmp.extract_setting("box_exist"):
        raise InputError("LAMMPS has no box yet. Attach the potential after `create_box` or `read_data`.")
    symbols = symbols_of(elements)
    if len(symbols) != (types := lmp.extract_setting("ntypes")):
        raise InputError(f"LAMMPS has {types} atom types. Give one element for each, in place of {symbols}.")
    numbers = np.array([atomic_numbers[symbol] for symbol in symbols])
    potential.model.calibration.species(numbers)
    return numbers


def _check_order(lmp: Any, comm: Any) -> None:
    """The library gives the fixes' styles only as text, and only on the first rank."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fixes")
        lmp.command(f'info fixes out overwrite """{path}"""')
        text = comm.allreduce(path.read_text() if comm.rank == 0 else "")
    for name, style in re.findall(r"(\S+),\s+style = (\S+),", text):
        if name == FIX:
            return  # a new fix of this name takes the old one's place
        if re.match(READERS, style):
            raise InputError(f"Fix {name} ({style}) would act before the potential's forces exist. Attach it first.")


def _communicator(lmp: Any) -> Any:
    """A copy of LAMMPS's, so that our messages never meet its own."""
    if lmp.extract_setting("world_size") == 1:
        return Alone()
    if (comm := lmp.get_mpi_comm()) is None:
        raise InputError("Several ranks need mpi4py, built for the same MPI as LAMMPS and imported before it.")
    return comm.Dup()
