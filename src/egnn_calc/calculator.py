"""The ASE face of a potential."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import BaseCalculator, PropertyNotImplementedError

from . import analysis, arrays
from .devices import usable
from .errors import InputError, require_whole, suggestion
from .evaluation import Evaluator, Prediction, volume
from .files import PathLike
from .potential import Potential
from .uncertainty import ExtrapolationWarning

STATE = {"positions": float, "numbers": int, "cell": float, "pbc": bool}  # all that the results depend on
DTYPES = {"float32": torch.float32, "float64": torch.float64}


class EGNNCalculator(BaseCalculator):
    """Energies, forces and stresses from a shipped potential's name, a file or a `Potential`.

    float32 on the CPU and on CUDA runs on the fused kernels; float64 and other devices run in plain torch, many times
    slower. It warns once when atoms leave what the potential was trained on.
    `threads` sets the number of threads, which otherwise follows `torch.get_num_threads()`.
    """

    implemented_properties: ClassVar = ["energy", "free_energy", "energies", "forces", "stress", "stresses"]

    def __init__(
        self,
        potential: Potential | PathLike | None = None,
        device: str = "cpu",
        dtype: str = "float32",
        threads: int | None = None,
        **unknown: Any,
    ) -> None:
        for word in unknown:
            choices = "potential", "device", "dtype", "threads"
            raise TypeError(f"EGNNCalculator has no keyword {word!r}. {suggestion(word, choices)}")
        if potential is None:
            raise TypeError(
                "EGNNCalculator needs a potential: a shipped name such as 'silicon', a path or a Potential."
            )
        dtype = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
        if dtype not in DTYPES:
            raise InputError(f"dtype must be 'float32' or 'float64', not {dtype!r}.")
        require_whole("threads", threads, 1)
        self.potential = potential if isinstance(potential, Potential) else Potential.load(potential)
        found, threads = usable(device), threads and int(threads)
        super().__init__({"potential": self.potential.name, "device": str(found), "dtype": dtype, "threads": threads})
        self._evaluator = Evaluator(self.potential.model, DTYPES[dtype], found, threads, self.potential.uncertainty)
        self._wants_stress = self._warned = False

    def __reduce__(self) -> Any:
        options = [self.parameters[key] for key in ("device", "dtype", "threads")]
        kept = {"results": self.results, "_state": self._state, "_errors": self._errors, "_warned": self._warned}
        return type(self), (self.potential, *options), kept

    @property
    def atoms(self) -> Atoms | None:
        """The geometry of the last calculation. It is made on demand, since a copy at every step is slow."""
        if not self._state:
            return None
        kept: dict[str, np.ndarray] = {name: np.frombuffer(self._state[name], dtype) for name, dtype in STATE.items()}
        return Atoms(**kept | {name: kept[name].reshape(-1, 3) for name in ("positions", "cell")})

    @atoms.setter
    def atoms(self, atoms: Atoms | None) -> None:
        self.results: dict[str, Any] = {}
        self._errors: np.ndarray | None = None
        self._state = {} if atoms is None else _state(atoms)

    def todict(self) -> dict[str, Any]:
        return dict(self.parameters)

    def reset(self) -> None:
        self.atoms = None

    def _get_name(self) -> str:
        return "egnn"

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        """What changed since the last calculation. Comparing bytes is ten times faster than ASE's way."""
        return [name for name, array in _arrays(atoms).items() if not arrays.same(self._state.get(name), array)]

    def calculate(
        self, atoms: Atoms | None = None, properties: Sequence[str] = ("energy",), system_changes: Any = None
    ) -> None:
        atoms = self.atoms if atoms is None else atoms
        if atoms is None:
            raise InputError("The calculator has no atoms yet. Pass them, or call the method on the Atoms object.")
        # Stress costs a little, so it is left out until it is first asked for.
        self._wants_stress |= "stress" in properties or "stresses" in properties
        self.reset()
        found = self._evaluator(atoms, self._wants_stress)
        energy = found.energy
        self.results = {"energy": energy, "free_energy": energy, "energies": found.energies, "forces": found.forces}
        if found.stresses is not None:
            self.results |= {"stress": found.stress, "stresses": found.stresses}
        self._state, self._errors = _state(atoms), found.uncertainty
        self._watch(found, atoms)

    def predict(self, structures: Iterable[Atoms]) -> list[Prediction]:
        """`Potential.predict` on this calculator's device and threads, with its watch."""
        structures = list(structures)
        predictions = self._evaluator.many(structures)
        for n, (found, atoms) in enumerate(zip(predictions, structures)):
            self._watch(found, atoms, f"In structure {n}")
        return predictions

    def get_tensors(self, atoms: Atoms, positions: torch.Tensor, stress: bool = False) -> Prediction:
        """The results for `atoms` at other positions (N, 3), as tensors that never leave the device."""
        device = self._evaluator.device
        if not isinstance(positions, torch.Tensor) or positions.shape != (len(atoms), 3) or positions.device != device:
            raise InputError(f"The positions must be a tensor of shape ({len(atoms)}, 3) on {device}.")
        found = self._evaluator.evaluate(atoms, volume(atoms) if stress else 0.0, positions.detach().double())
        self._watch(found, atoms)
        return Prediction(*(None if x is None else arrays.tensor(x) for x in vars(found).values()))

    def get_uncertainty(self, atoms: Atoms) -> np.ndarray:
        """Each atom's expected force error (N,) in eV/Å: the root mean square of a component."""
        self.potential.require_uncertainty()
        if self._errors is None or self.check_state(atoms):
            warned, self._warned = self._warned, True  # whoever asks needs no warning
            try:
                self.calculate(atoms)
            finally:
                self._warned = warned
        return np.array(self._errors, float)

    def _watch(self, found: Prediction, atoms: Atoms, place: str = "In this structure") -> None:
        known, errors = self.potential.uncertainty, found.uncertainty
        if not self._warned and known and errors is not None and len(errors) and errors.max() > known.alarm:
            complaint = known.complaint(arrays.host(errors), atoms.numbers)
            warnings.warn(f"{place}, {complaint}. This calculator warns only once.", ExtrapolationWarning, stacklevel=2)
            self._warned = True

    def get_hessian(self, atoms: Atoms) -> np.ndarray:
        """The energy's second derivatives (3N, 3N) in eV/Å², as `VibrationsData.from_2d` takes them."""
        with self._evaluator.context():
            return analysis.hessian(self.potential.model, atoms, self._evaluator.device)

    def get_descriptors(self, atoms: Atoms) -> analysis.Descriptors:
        """The potential's own features of each atom: invariant `scalars` (N, F) and `vectors` (N, C, 3)."""
        return analysis.descriptors(self._evaluator, atoms)

    def get_property(self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True) -> Any:
        if name not in self.implemented_properties:
            raise PropertyNotImplementedError(f"{name} is not implemented. There are: {self.implemented_properties}")
        if atoms is not None and self.check_state(atoms):
            self.reset()
        if name not in self.results:
            if not allow_calculation:
                return None
            structure = self.atoms if atoms is None else atoms
            if name in ("stress", "stresses") and structure is not None and not volume(structure):
                raise PropertyNotImplementedError("Stress needs a cell with a volume, and this structure has none.")
            self.calculate(structure, [name])
        result = self.results[name]
        return result if isinstance(result, float) else result.copy()


def _arrays(atoms: Atoms) -> dict[str, np.ndarray]:
    own = atoms.positions, atoms.numbers, atoms.cell.array, atoms.pbc
    return {name: np.ascontiguousarray(array, dtype) for (name, dtype), array in zip(STATE.items(), own)}


def _state(atoms: Atoms) -> dict[str, bytes]:
    return {name: array.tobytes() for name, array in _arrays(atoms).items()}
