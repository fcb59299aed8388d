"""A fast machine-learned interatomic potential for ASE."""

from typing import TYPE_CHECKING

from .lazy import exports

if TYPE_CHECKING:
    from .calculator import EGNNCalculator
    from .data import read_frames
    from .distillation import distill, select
    from .errors import InputError
    from .potential import Potential
    from .training import train
    from .uncertainty import ExtrapolationWarning

__all__ = [
    "EGNNCalculator",
    "ExtrapolationWarning",
    "InputError",
    "Potential",
    "distill",
    "read_frames",
    "select",
    "train",
]
__getattr__, __dir__ = exports(
    __name__,
    EGNNCalculator="calculator",
    ExtrapolationWarning="uncertainty",
    InputError="errors",
    Potential="potential",
    distill="distillation",
    read_frames="data",
    select="distillation",
    train="training",
)
