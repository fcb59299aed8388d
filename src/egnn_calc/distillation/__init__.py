"""Making a potential from a slow calculator, and choosing the frames that are worth its time."""

from .loop import distill
from .picking import select

__all__ = ["distill", "select"]
