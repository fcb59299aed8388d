"""Labelled frames: reading them as users have them, and checking that their labels make sense."""

from egnn_calc.data.consistency import check_labels
from egnn_calc.data.labels import labelled, place
from egnn_calc.data.reading import read_frames, read_groups

__all__ = ["check_labels", "labelled", "place", "read_frames", "read_groups"]
