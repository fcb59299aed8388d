"""`check`: whether a trajectory conserves what its physics says that it should."""

import os
from array import array
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.io import Trajectory

from ..errors import InputError, suggestion
from ..files import PathLike, check_picture, replacing
from .structures import Structures, named_frames

ENSEMBLES = "nve", "nvt", "npt"
MOMENTUM = 0.002  # of the lightest atom's thermal momentum, √(m kT)
FORCE = 0.002  # of the RMS force component
ENERGY = 0.02  # of the kinetic energy; velocity Verlet at a sound timestep wobbles by up to about 1%
ROUNDING = 1e-5  # no tolerance is smaller, in any of the units, so that atoms at rest pass


@dataclass(frozen=True)
class Finding:
    status: str  # "conserved", "violated", "exempt" or "no data"
    value: float | None  # None without data, or where the trajectory holds NaN
    tolerance: float | None
    unit: str
    note: str  # why it is exempt, or what the tolerance is


@dataclass(frozen=True)
class Conservation:
    findings: dict[str, Finding]  # "momentum", "angular_momentum", "net_force" and "energy_drift"
    ensemble: str | None  # None if nothing says which, and then NVE is assumed
    frames: int
    time: np.ndarray | None  # (frames,) ps, where the trajectory records it
    series: dict[str, np.ndarray]  # (frames,) for each finding

    @property
    def conserved(self) -> bool:
        return all(finding.status != "violated" for finding in self.findings.values())

    @property
    def drift_rate(self) -> float | None:
        """eV/atom/ps"""
        change = self.findings["energy_drift"].value
        return None if change is None or self.time is None else change / float(np.ptp(self.time))

    def summary(self) -> dict[str, Any]:
        head = {"conserved": self.conserved, "frames": self.frames, "ensemble": self.ensemble}
        return head | {name: asdict(x) for name, x in self.findings.items()} | {"drift_per_ps": self.drift_rate}


def check(
    trajectory: Structures, *, ensemble: str | None = None, plot: PathLike | None = None, force: bool = False
) -> Conservation:
    """Test momentum, angular momentum, net force and energy, in a file or frames from any calculator.

    One frame is in memory at a time. `ensemble` is for trajectories that do not record whether a thermostat ran.
    `plot` names a picture to write, and `force` lets it replace a file.
    """
    check_ensemble(ensemble)
    picture = None if plot is None else check_picture(plot, force)
    with np.errstate(all="ignore"):
        first, columns, strained = _scan(trajectory)
        recorded, time = _recorded(trajectory, first, columns["time"])
        report = _judge(first, columns, ensemble or recorded or ("npt" if strained else None), time)
    if picture:
        _plot(report, picture)
    return report


def check_ensemble(ensemble: str | None) -> None:
    if ensemble not in (None, *ENSEMBLES):
        raise InputError(f"There is no ensemble {ensemble!r}. {suggestion(str(ensemble), ENSEMBLES)}")


def drift(time: np.ndarray, energy: np.ndarray) -> float:
    """The change over the whole run of a straight line through the energy."""
    t = time - time.mean()
    return float(abs(t @ (energy - energy[0]) / (t @ t)) * np.ptp(time))


def anchors(atoms: Atoms) -> list[str]:
    """The names of the constraints that can push on the system from outside."""

    def internal(constraint: Any) -> bool:
        name = type(constraint).__name__
        if name in ("FixAtoms", "FixCartesian", "FixScaled"):  # files with a mask give these even if nothing is fixed
            return not constraint.get_removed_dof(atoms)
        if name == "Hookean":
            return hasattr(constraint, "indices")  # a spring between two atoms
        return name in ("FixBondLengths", "FixLinearTriatomic", "ExternalForce")

    return sorted({type(constraint).__name__ for constraint in atoms.constraints if not internal(constraint)})


def _scan(trajectory: Structures) -> tuple[Atoms, dict[str, np.ndarray], bool]:
    """The first frame, a few numbers for each frame, and whether the cell changes."""
    columns: dict[str, array[float]] = {}
    first, strained = Atoms(), False
    for name, atoms in named_frames(trajectory):
        if not atoms.has("momenta"):
            raise InputError(f"There are no momenta in {name}. Save the run as .traj, or as extended XYZ with momenta.")
        first = first or atoms.copy()
        if not np.array_equal(atoms.numbers, first.numbers):
            raise InputError(f"The atoms of {name} are not those of the first frame. Check one run at a time.")
        strained |= bool(atoms.pbc.any() and abs(atoms.cell.array - first.cell.array).max() > 1e-6)
        for key, values in _measure(atoms).items():
            columns.setdefault(key, array("d")).extend(np.ravel(values))
    frames = len(columns.get("time", ()))
    if frames < 2:
        raise InputError(f"It takes two frames to see a change, and the trajectory has {frames}.")
    if not any(columns["kinetic"]):
        raise InputError("All momenta are zero, so this is not a trajectory of molecular dynamics.")
    return first, {key: np.reshape(values, (frames, -1)).squeeze() for key, values in columns.items()}, strained


def _measure(atoms: Atoms) -> dict[str, Any]:
    def stored(*names: str) -> Any:
        offered = (name for name in names if atoms.calc and name in atoms.calc.results)
        return next((atoms.calc.get_property(name, atoms) for name in offered), None)

    p, m = atoms.get_momenta(), atoms.get_masses()
    energy, forces = stored("free_energy", "energy"), stored("forces")
    springs = sum(c.adjust_potential_energy(atoms) for c in atoms.constraints if hasattr(c, "adjust_potential_energy"))
    kinetic = (np.square(p).sum(axis=1) / m).sum() / 2
    return {
        "time": atoms.info.get("time_fs", np.nan),
        "momentum": p.sum(axis=0),
        "angular_momentum": np.cross(atoms.positions - m @ atoms.positions / m.sum(), p).sum(axis=0),
        "kinetic": kinetic,
        "thermal": kinetic - np.square(p.sum(axis=0)).sum() / m.sum() / 2,
        "has": [energy is not None, forces is not None],
        "energy": np.nan if energy is None else energy + springs + kinetic,
        "net_force": np.nan if forces is None else np.linalg.norm(forces.sum(axis=0)),
        "rms_force": np.nan if forces is None else np.sqrt(np.square(forces).mean()),
    }


def _recorded(trajectory: Structures, first: Atoms, femtoseconds: np.ndarray) -> tuple[str | None, np.ndarray | None]:
    """The ensemble and the times in ps, from the frames as `md` writes them or from the header that ASE writes."""
    # A run that merely started from one of `md`'s frames inherits its notes, but its clock stands still.
    ensemble = first.info.get("ensemble") if not any(np.diff(femtoseconds) == 0) else None
    header: dict[str, Any] = {}
    if isinstance(trajectory, str | os.PathLike) and Path(trajectory).suffix == ".traj" and Path(trajectory).is_file():
        with Trajectory(trajectory) as file:
            header = file.description or {}
    if method := header.get("md-type"):
        ensemble = "nve" if method == "VelocityVerlet" else "npt" if "NPT" in method else "nvt"
        if method == "LangevinBAOAB":  # it is any of the three, and its header does not say which
            ensemble = None
        femtoseconds = np.arange(len(femtoseconds)) * header["timestep"] / units.fs * header.get("interval", np.nan)
    return ensemble if ensemble in ENSEMBLES else None, femtoseconds / 1e3 if all(np.diff(femtoseconds) > 0) else None


def _judge(first: Atoms, columns: dict[str, np.ndarray], ensemble: str | None, time: np.ndarray | None) -> Conservation:
    N, frames, (has_energy, has_forces) = len(first), len(columns["time"]), columns["has"].T.astype(bool)
    series = {key: np.linalg.norm(columns[key] - columns[key][0], axis=1) for key in ("momentum", "angular_momentum")}
    series["net_force"] = columns["net_force"]
    series["energy_drift"] = (columns["energy"] - columns["energy"][has_energy.argmax()]) / N
    at = (np.arange(frames) if time is None else time)[has_energy]
    change = drift(at, series["energy_drift"][has_energy]) if len(at) > 1 else None
    net_force = series["net_force"][has_forces].max() if has_forces.any() else None

    thermal = np.sqrt(first.get_masses().min() * 2 * _typical(columns["thermal"]) / (3 * N))
    radius = max(np.sqrt(first.positions.var(axis=0).sum()), 1.0)
    bath = {"nvt": "a thermostat acts", "npt": "a barostat acts"}.get(ensemble or "")
    held = f"{', '.join(anchors(first))} holds the atoms" if anchors(first) else None
    periodic = "the system is periodic" if first.pbc.any() else None
    findings = {
        "momentum": _finding(
            series["momentum"].max(),
            MOMENTUM * thermal,
            "√(amu·eV)",
            f"{MOMENTUM:.1%} of the lightest atom's thermal momentum",
            held or bath,
        ),
        "angular_momentum": _finding(
            series["angular_momentum"].max(),
            MOMENTUM * thermal * radius,
            "Å·√(amu·eV)",
            "the momentum's, times the radius of gyration",
            periodic or held or bath,
        ),
        "net_force": _finding(
            net_force, FORCE * _typical(columns["rms_force"]), "eV/Å", f"{FORCE:.1%} of the RMS force", held
        ),
        "energy_drift": _finding(
            change, ENERGY * _typical(columns["kinetic"]) / N, "eV/atom", f"{ENERGY:.0%} of the kinetic energy", bath
        ),
    }
    return Conservation(findings, ensemble, frames, time, series)


def _typical(values: np.ndarray) -> float:
    """The median, so that a run which explodes at its end does not widen its own tolerances."""
    finite = values[np.isfinite(values)]
    return max(float(np.median(finite)), 0.0) if len(finite) else 0.0


def _finding(value: float | None, tolerance: float, unit: str, basis: str, exemption: str | None) -> Finding:
    if value is None:
        return Finding("no data", None, None, unit, "the frames do not hold it")
    if not np.isfinite(value):
        return Finding("violated", None, None, unit, "the frames hold NaN or infinity")
    if exemption:
        return Finding("exempt", float(value), None, unit, exemption)
    limit = float(max(tolerance, ROUNDING))
    status = "conserved" if value <= limit else "violated"
    return Finding(status, float(value), limit, unit, f"tolerance: {basis if limit > ROUNDING else 'rounding'}")


def _plot(report: Conservation, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.5), layout="constrained")
    x, label = (np.arange(report.frames), "frame") if report.time is None else (report.time, "time (ps)")
    quantities = "|P − P₀|", "|L − L₀|", "|ΣF|", "E − E₀"
    for axes, quantity, (name, finding) in zip(figure.subplots(2, 2).flat, quantities, report.findings.items()):
        colour = {"conserved": "C2", "violated": "C3"}.get(finding.status, "grey")
        axes.plot(x, report.series[name], color=colour, linewidth=1)
        limit = f"tolerance {finding.tolerance:.1e}" if finding.tolerance else finding.note
        title = f"{name.replace('_', ' ')}: {finding.status} ({limit})"
        axes.set(title=title, xlabel=label, ylabel=f"{quantity} ({finding.unit})")
        axes.title.set_fontsize(10)
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=110)
