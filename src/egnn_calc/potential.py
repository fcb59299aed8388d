"""A model with its header: load, save, predict. `docs/potential-file.md` describes the file."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.data import atomic_numbers

from . import shipped
from .devices import usable
from .elements import symbols_of
from .errors import InputError, suggestion
from .evaluation import Evaluator, Prediction
from .files import PathLike, check_output, read_tensors, write_tensors
from .kernels.shape import Shape, axes
from .nn.calibration import Calibration
from .nn.kinds import model_class
from .nn.model import Model
from .uncertainty import Uncertainty

RUN_PREFIX = "run."  # of the tensors that only a checkpoint has
SPREADS = "uncertainty.spreads"


@dataclass(frozen=True, eq=False)
class Potential:
    """An interatomic potential. Attach it to `Atoms` with `EGNNCalculator`, or call `predict` on many structures."""

    model: Model
    provenance: dict[str, Any] = field(default_factory=dict)  # the data and settings that made it
    errors: dict[str, Any] = field(default_factory=dict)  # on validation frames, in eV and Å
    name: str = "unnamed"  # the shipped name or the path that it was loaded from
    uncertainty: Uncertainty | None = None  # training adds it at the end, if the frames have forces

    def __repr__(self) -> str:
        return f"Potential({self.name!r}, elements={self.elements}, cutoff={self.cutoff})"

    def __reduce__(self) -> Any:
        return Potential, (self.model, self.provenance, self.errors, self.name, self.uncertainty)

    @property
    def elements(self) -> list[str]:
        return list(self.model.calibration.elements)

    @property
    def cutoff(self) -> float:
        """Å"""
        return self.model.calibration.cutoff

    @staticmethod
    def untrained(elements: Sequence[str], size: str = "small", seed: int = 0, model: str = "egnn") -> Potential:
        """Random weights: every symmetry and limit of a trained potential, and none of its chemistry."""
        calibration = Calibration.untrained(sorted(set(symbols_of(elements)), key=atomic_numbers.__getitem__), 5.0)
        return Potential(model_class(model).untrained(size, calibration, seed), {"seed": seed}, name="untrained")

    @staticmethod
    def load(name_or_path: PathLike) -> Potential:
        """A shipped potential by its name, or a file."""
        known, name = shipped.paths(), str(name_or_path)
        path = known[name] if isinstance(name_or_path, str) and name in known else Path(name).expanduser()
        if not path.is_file():
            raise InputError(f"{name!r} is neither a file nor a shipped potential. {suggestion(name, known)}")
        header, arrays = read_tensors(path)
        try:
            spreads, model = arrays.pop(SPREADS, None), model_from(header, arrays)
            uncertainty = None if spreads is None else _uncertainty_from(header, spreads, model)
            return Potential(model, dict(header["provenance"]), dict(header["errors"]), name, uncertainty)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not a valid potential: {error!s}.") from None

    def save(self, path: PathLike, force: bool = False) -> None:
        """Write one safetensors file. An existing file is replaced only with `force=True`."""
        write_tensors(check_output(path, force), *self.contents())

    def contents(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The file's header and arrays."""
        model = self.model
        header = {"model": model.kind, "shape": model.shape._asdict(), "calibration": asdict(model.calibration)}
        arrays = {name: tensor.detach().numpy() for name, tensor in self.model.parameters.items()}
        if self.uncertainty:
            header["uncertainty"], arrays[SPREADS] = {"alarm": self.uncertainty.alarm}, self.uncertainty.spreads.numpy()
        return header | {"provenance": self.provenance, "errors": self.errors}, arrays

    def predict(self, structures: Iterable[Atoms], device: str = "cpu") -> list[Prediction]:
        """Each structure's `energy`, `energies`, `forces`, `stress`, `stresses` and `uncertainty`, in batches."""
        if isinstance(structures, Atoms):
            raise InputError("`predict` takes a list of structures. For one, call `predict([atoms])[0]`.")
        return self.evaluator(device).many(structures)

    def require_uncertainty(self) -> Uncertainty:
        if self.uncertainty is None:
            raise InputError(
                f"The potential {self.name!r} has no estimate of its uncertainty. Training adds one at its end, from "
                "frames with forces, and `train --from` does so for an older potential or a checkpoint."
            )
        return self.uncertainty

    def evaluator(self, device: str = "cpu") -> Evaluator:
        if device not in self._evaluators:
            self._evaluators[device] = Evaluator(self.model, device=usable(device), uncertainty=self.uncertainty)
        return self._evaluators[device]

    @cached_property
    def _evaluators(self) -> dict[str, Evaluator]:
        return {}


def _uncertainty_from(header: dict[str, Any], spreads: np.ndarray, model: Model) -> Uncertainty:
    D, alarm = axes(model.shape)["F+2C"], header["uncertainty"]["alarm"]
    if spreads.shape != (len(model.calibration.elements), D + 1, D) or spreads.dtype != np.float32:
        raise ValueError(f"tensor {SPREADS!r} has shape {spreads.shape} and type {spreads.dtype}")
    if not (np.isfinite(spreads).all() and 0 < alarm < np.inf):
        raise ValueError("the uncertainty's statistics are not finite and positive")
    return Uncertainty(torch.from_numpy(spreads), alarm)


def model_from(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Model:
    """Raises ValueError unless the header makes sense and the arrays agree with it."""
    kind = model_class(header["model"])
    shape, calibration = Shape(**header["shape"]), Calibration(**header["calibration"])
    shape.check()
    calibration.check()
    arrays = {name: array for name, array in arrays.items() if not name.startswith(RUN_PREFIX)}
    expected = kind.parameter_shapes(shape, len(calibration.elements))
    if set(arrays) != set(expected):
        raise ValueError(f"it has the tensors {sorted(arrays)} in place of {sorted(expected)}")
    for name, array in arrays.items():
        if array.shape != expected[name]:
            raise ValueError(f"tensor {name!r} has shape {array.shape}, and the header implies {expected[name]}")
        if array.dtype != np.float32 or not np.isfinite(array).all():
            raise ValueError(f"tensor {name!r} does not hold finite float32 numbers")
    return kind(shape, calibration, {name: torch.from_numpy(arrays[name]) for name in expected})
