"""What the simulations share in taking their arguments."""

from ase.calculators.calculator import BaseCalculator

from ..calculator import EGNNCalculator
from ..data.labels import PREDICTED
from ..files import PathLike
from ..potential import Potential

type Forces = PathLike | Potential | BaseCalculator  # a name, a file, a potential or any ASE calculator


def calculator_for(potential: Forces) -> BaseCalculator:
    return potential if hasattr(potential, "get_forces") else EGNNCalculator(potential)


def origin(calculator: BaseCalculator) -> dict[str, bool]:
    """The note on saved frames that keeps our own predictions out of a folder's training data."""
    return {PREDICTED: True} if isinstance(calculator, EGNNCalculator) else {}
