"""Fitting a potential to labelled frames, and reporting its errors."""

from .fit import train
from .report import Report, assess

__all__ = ["Report", "assess", "train"]
