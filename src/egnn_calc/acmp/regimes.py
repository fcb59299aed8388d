"""The three regimes of ACMP on two groups of particles in a plane, and their animation."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.animation import PillowWriter
from matplotlib.figure import Figure

from egnn_calc.acmp.equation import dirichlet_energy, integrate
from egnn_calc.errors import InputError
from egnn_calc.files import check_output

# β is in units of a strong edge's weight, so 0.5 leaves each group attracting itself and repelling the other.
BETA_AND_DELTA = {"attraction": (0.0, 0.0), "repulsion": (0.5, 0.0), "repulsion + Allen-Cahn": (0.5, 0.2)}


@dataclass(frozen=True)
class Regime:
    """One run: times (T,), positions (T, N, 2), Dirichlet energies (T,), and each particle's group, 0 or 1, (N,)."""

    name: str
    times: np.ndarray
    positions: np.ndarray
    energies: np.ndarray
    groups: np.ndarray


def simulate_regimes(particles: int = 80, duration: float = 15.0, frames: int = 60, seed: int = 0) -> list[Regime]:
    """Collapse, unbounded growth and bounded separation, from one random start on one random graph.

    A particle has about 12 neighbours. Edges are strong within a group, and a fifth as strong between the groups.
    """
    if particles < 4 or frames < 2 or not duration > 0 or seed < 0:
        raise InputError(
            f"particles={particles}, frames={frames}, duration={duration}, seed={seed}: "
            "ask for at least 4 particles and 2 frames, a positive duration, and a seed of 0 or more."
        )
    rng = np.random.default_rng(seed)
    groups = np.arange(particles) % 2
    # Each particle picks 6 others, and the next in a ring, which keeps the graph connected.
    offsets = np.column_stack([np.ones(particles, dtype=int), rng.integers(1, particles, (particles, 6))])
    i = np.repeat(np.arange(particles), offsets.shape[1])
    j = (i + offsets.ravel()) % particles
    edges = np.unique(np.hstack([[j, i], [i, j]]), axis=1)
    strong = 2 * particles / edges.shape[1]
    weights = torch.from_numpy(strong * np.where(groups[edges[0]] == groups[edges[1]], 1.0, 0.2))
    edge_index, x0 = torch.from_numpy(edges), torch.from_numpy(rng.uniform(-1.5, 1.5, (particles, 2)))
    times = torch.linspace(0, duration, frames, dtype=torch.float64)

    regimes = []
    for name, (beta, delta) in BETA_AND_DELTA.items():
        x = integrate(x0, edge_index, weights, times, beta=beta * strong, delta=delta)
        regimes.append(Regime(name, times.numpy(), x.numpy(), dirichlet_energy(x, edge_index, weights).numpy(), groups))
    return regimes


def animate_regimes(path: str | Path, regimes: list[Regime] | None = None, force: bool = False) -> list[Regime]:
    """Draw the particles beside their Dirichlet energies: all frames to a .gif, or the last one to a .png.

    Returns the regimes, which are by default those of `simulate_regimes()`. Only `force` replaces an existing file.
    """
    path = check_output(path, force)
    if path.suffix.lower() not in (".gif", ".png"):
        raise InputError(f"Cannot draw to {path}. End the name in .gif for the animation, or .png for its last frame.")
    regimes = simulate_regimes() if regimes is None else regimes

    figure = Figure(figsize=(3 * len(regimes) + 3, 3.1), dpi=75, layout="constrained")
    *panels, chart = figure.subplots(1, len(regimes) + 1)
    artists = []
    for k, (panel, regime) in enumerate(zip(panels, regimes)):
        reach, colour = 1.1 * np.abs(regime.positions).max(), f"C{k + 2}"
        panel.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
        panel.set_title(regime.name, color=colour)
        trails = panel.plot([], [], color="0.8", lw=0.5, zorder=0)[0]
        dots = panel.scatter(*regime.positions[0].T, s=14, c=[f"C{group}" for group in regime.groups])
        artists.append((trails, dots, chart.semilogy(regime.times, regime.energies, color=colour)[0]))
    chart.set(title="Dirichlet energy", xlabel="time")

    def show(frame: int) -> None:
        for regime, (trails, dots, curve) in zip(regimes, artists):
            past = regime.positions[: frame + 1]
            # A NaN after each particle's path lifts the pen, so one line draws them all.
            trails.set_data(*np.concatenate([past, np.full_like(past[:1], np.nan)]).T.reshape(2, -1))
            dots.set_offsets(past[-1])
            curve.set_data(regime.times[: frame + 1], regime.energies[: frame + 1])

    # Laying the figure out again for each frame would double the time, and make the axes jitter.
    figure.draw_without_rendering()
    figure.set_layout_engine(None)
    frames = len(regimes[0].times)
    if path.suffix.lower() == ".png":
        show(frames - 1)
        figure.savefig(path)
    else:
        with PillowWriter(fps=12).saving(figure, path, figure.dpi) as writer:
            for frame in range(frames):
                show(frame)
                writer.grab_frame()
    return regimes
