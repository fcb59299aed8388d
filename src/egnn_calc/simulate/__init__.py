"""Simulations, built on the integrators, optimisers and filters of ASE."""

from typing import TYPE_CHECKING

from ..lazy import exports

if TYPE_CHECKING:
    from .conservation import check
    from .crystal import properties
    from .dynamics import BlowUpError, ExtrapolationError, md
    from .relaxation import relax

__all__ = ["BlowUpError", "ExtrapolationError", "check", "md", "properties", "relax"]
__getattr__, __dir__ = exports(
    __name__,
    BlowUpError="dynamics",
    ExtrapolationError="dynamics",
    check="conservation",
    md="dynamics",
    properties="crystal",
    relax="relaxation",
)
