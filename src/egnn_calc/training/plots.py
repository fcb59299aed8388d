"""Parity plots and the learning curve."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ase.units import GPa
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .report import Report

MOST_POINTS = 20_000


def plot_report(report: Report, path: Path, history: Sequence[dict[str, Any]] = ()) -> None:
    """One parity plot for each kind of label, and the learning curve if there is a history."""
    pairs = {
        ("Energy", "eV/atom"): report.energy / report.sizes,
        ("Forces", "eV/Å"): report.forces.reshape(2, -1),
        ("Stress", "GPa"): report.stress.reshape(2, -1) / GPa,
    }
    pairs = {key: pair[:, np.isfinite(pair[0])] for key, pair in pairs.items() if np.isfinite(pair[0]).any()}
    panels = len(pairs) + bool(history)
    figure = Figure(figsize=(4.2 * panels, 4.2), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    for own, ((name, unit), pair) in zip(axes, pairs.items()):
        _parity(own, name, unit, pair)
    if history:
        _learning_curve(axes[-1], history)
    figure.savefig(path, dpi=110)


def _parity(axes: Axes, name: str, unit: str, pair: np.ndarray) -> None:
    errors = abs(pair[1] - pair[0])
    worst_first = np.argsort(-errors)  # thin the crowd, but never the outliers
    shown = np.union1d(worst_first[:1000], worst_first[:: len(errors) // MOST_POINTS + 1])
    axes.axline((pair[0].mean(),) * 2, slope=1, color="0.6", linewidth=0.8, zorder=0)
    axes.scatter(pair[0, shown], pair[1, shown], s=14 if len(shown) < 1000 else 4, alpha=0.6, linewidths=0)
    axes.set(title=f"{name}: MAE {errors.mean():.3g} {unit}", xlabel=f"label ({unit})", ylabel=f"prediction ({unit})")
    axes.ticklabel_format(useOffset=False)
    axes.locator_params(nbins=4)


def _learning_curve(axes: Axes, history: Sequence[dict[str, Any]]) -> None:
    steps = [point["step"] for point in history]
    for colour, (label, unit) in enumerate([("forces", "meV/Å"), ("energy", "meV/atom")]):
        for frames, style in ("validation", "-"), ("training", ":"):
            errors = np.array([point[frames][label] for point in history], float)
            if np.isfinite(errors).any():
                axes.semilogy(steps, 1e3 * errors, style, color=f"C{colour}", label=f"{label}, {frames} ({unit})")
    axes.set(title="Learning curve", xlabel="step", ylabel="MAE")
    axes.legend(fontsize="small")
