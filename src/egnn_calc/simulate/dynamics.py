"""`md`: molecular dynamics into a trajectory that survives an interruption."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.constraints import FixAtoms, FixCartesian
from ase.io import Trajectory
from ase.md.bussi import Bussi
from ase.md.md import MolecularDynamics
from ase.md.nose_hoover_chain import IsotropicMTKNPT
from ase.md.velocitydistribution import Stationary, thermalize_momenta
from ase.md.verlet import VelocityVerlet

from ..calculator import EGNNCalculator
from ..errors import InputError, require, require_whole
from ..files import PathLike, check_output
from ..uncertainty import Vigil
from .conservation import anchors, check_ensemble
from .options import Forces, calculator_for, origin
from .structures import Structure, last_frame

THERMOSTAT, BAROSTAT = 100 * units.fs, 1000 * units.fs  # time constants
LONGEST_MOVE = 1.0  # Å in one step
GO_ON = "add --extrapolate (extrapolate=True)"
LARGEST_GAIN = 1.0  # eV/atom, in the quantity that the integrator conserves


class BlowUpError(RuntimeError):
    """The run became unphysical. The frames before that are in the trajectory."""


class ExtrapolationError(BlowUpError):
    """Atoms left what the potential was trained on. The trajectory ends with the step at which they did."""


@dataclass(frozen=True)
class Settings:
    """Every frame carries these, so the trajectory is its own checkpoint."""

    ensemble: str = "nve"
    temperature: float = 300.0  # K
    steps: int = 10_000
    timestep: float = 1.0  # fs
    pressure: float = 0.0  # GPa
    repeat: Sequence[int] = (1, 1, 1)
    interval: int = 10
    seed: int = 0

    def __post_init__(self) -> None:
        check_ensemble(self.ensemble)
        require(0 <= self.temperature < np.inf, "temperature", self.temperature, "zero or more kelvin")
        require(self.temperature > 0 or self.ensemble == "nve", "temperature", 0, "above zero for a thermostat")
        require(0 < self.timestep < np.inf, "timestep", self.timestep, "a positive number of fs")
        require(np.isfinite(self.pressure), "pressure", self.pressure, "a number of GPa")
        for name, least in ("steps", 1), ("interval", 1), ("seed", 0):
            require_whole(name, getattr(self, name), least)
        whole = len(self.repeat) == 3 and all(isinstance(n, int | np.integer) and n >= 1 for n in self.repeat)
        require(whole, "repeat", self.repeat, "one or three whole numbers from 1 up")
        if self.pressure and self.ensemble != "npt":
            raise InputError("A pressure needs a barostat. Add --ensemble npt (ensemble='npt').")


@dataclass(frozen=True)
class State:
    """Where a run stands."""

    atoms: Atoms
    settings: Settings
    step: int
    temperature: float  # K, over the degrees of freedom that are free to move
    ns_per_day: float


def md(
    potential: Forces,
    structure: Structure,
    output: PathLike,
    *,
    ensemble: str | None = None,
    temperature: float | None = None,
    steps: int | None = None,
    timestep: float | None = None,
    pressure: float | None = None,
    repeat: int | Sequence[int] | None = None,
    interval: int | None = None,
    seed: int | None = None,
    extrapolate: bool = False,
    resume: bool = False,
    force: bool = False,
    progress: Callable[[State], None] | None = None,
) -> State:
    """Run MD from a copy of `structure`, or from a file's last frame, and save every `interval`-th step to a .traj.

    ensemble: "nve" (the default), "nvt" or "npt".
    temperature: K, of the first momenta and of the thermostat. Without it, a structure's own momenta are kept, and
        so is their temperature. A structure without momenta gets 300 K.
    steps, interval, seed: by default 10,000, 10 and 0.
    timestep, pressure: fs and GPa; by default from the lightest mass, and zero.
    repeat: copies along the periodic directions, or along each of the three cell vectors.
    extrapolate: go on with a warning when atoms leave what the potential was trained on.
    resume: go on from the last frame of `output` with its settings, until it has `steps` steps in all. It wins
        over `force`.
    progress: called at the start and after every step.

    Raises BlowUpError if the run becomes unphysical, or its subclass ExtrapolationError.
    """
    if Path(output).suffix != ".traj":
        raise InputError(f"{output} must end in .traj, which survives an interruption. `ase convert` makes the rest.")
    if resume and not Path(output).exists():
        raise InputError(f"There is no {output} to resume. Leave out --resume to start a run.")
    path, atoms = check_output(output, force or resume), last_frame(structure)
    options: dict[str, Any] = {"ensemble": ensemble, "temperature": temperature, "steps": steps, "timestep": timestep}
    options |= {"pressure": pressure, "repeat": _repeats(repeat, atoms), "interval": interval, "seed": seed}
    given = {name: value for name, value in options.items() if value is not None}
    calculator = calculator_for(potential)
    resume = resume and _has_frames(path)
    atoms, settings = _resumed(path, atoms, given, calculator) if resume else _started(atoms, given)
    atoms.calc, alarm = calculator, (lambda: None) if extrapolate else _alarm(calculator, atoms, settings.timestep)
    dynamics = _integrator(atoms, settings)
    if complaint := alarm():
        raise ExtrapolationError(f"The run did not start: {complaint}. To run it all the same, {GO_ON}.")
    atoms.get_forces()  # a structure that the potential refuses leaves the output untouched
    trajectory = Trajectory(path, "a" if resume else "w", atoms)
    with closing(trajectory.backend.fd):  # ASE's own `close` would commit a frame that Ctrl-C cut short
        return _run(dynamics, settings, trajectory, progress, alarm)


def _alarm(calculator: Any, atoms: Atoms, timestep: float) -> Callable[[], str | None]:
    """A function that names the atoms which have left the training data, if the calculator can tell."""
    if not (isinstance(calculator, EGNNCalculator) and calculator.potential.uncertainty):
        return lambda: None
    vigil = Vigil(calculator.potential.uncertainty, timestep)
    return lambda: vigil.complaint(calculator.get_uncertainty(atoms), atoms.numbers)


def safe_timestep(atoms: Atoms, temperature: float) -> float:
    """fs: 0.5 with hydrogen, 1 from lithium to oxygen, 2 beyond. Vibrations slow down as the root of the mass."""
    step = 0.499 * np.sqrt(atoms.get_masses().min() / max(temperature / 3000, 1))
    return float(min(2 ** np.floor(np.log2(step)), 2))


def degrees_of_freedom(atoms: Atoms) -> int:
    """Without the translation and rotation of the whole, which `md` starts at zero and which then stay there."""
    free = atoms.get_number_of_degrees_of_freedom()
    if anchors(atoms):
        return free
    return free - 3 - (0 if atoms.pbc.any() else min(len(atoms), 3) * (len(atoms) > 1))


def _repeats(repeat: int | Sequence[int] | None, atoms: Atoms) -> list[int] | None:
    if repeat is None or np.ndim(repeat):
        return np.array(repeat).tolist()
    if repeat != 1 and not atoms.pbc.any():
        raise InputError("The structure is not periodic, so it cannot be repeated. Give it a cell and pbc.")
    return np.where(atoms.pbc, repeat, 1).tolist()


def _started(atoms: Atoms, given: dict[str, Any]) -> tuple[Atoms, Settings]:
    settings = Settings(**given)
    if not (atoms.get_masses() > 0).all() or not np.isfinite(atoms.get_momenta()).all():
        raise InputError("The structure has a mass that is not positive, or a momentum that is not finite.")
    if "temperature" not in given and atoms.get_momenta().any() and degrees_of_freedom(atoms) > 0:
        settings = replace(settings, temperature=float(_temperature(atoms)))
    if repeated := max(settings.repeat) > 1:
        try:
            atoms = atoms.repeat(settings.repeat)
        except (ValueError, NotImplementedError) as error:
            raise InputError(f"The structure cannot be repeated: {str(error).splitlines()[0]}") from None
    # Copies with the same momenta would move in step for ever.
    draw = "temperature" in given or repeated or not atoms.get_momenta().any()
    if draw:
        thermalize_momenta(atoms, settings.temperature, rng=np.random.default_rng(settings.seed))
    if draw or settings.ensemble != "nve":
        _hold_still(atoms)
    if degrees_of_freedom(atoms) < 1:
        raise InputError("Nothing in this structure can move. Repeat its cell with --repeat, or free some atoms.")
    if settings.temperature and (draw or settings.ensemble != "nve"):
        if not _temperature(atoms) > 1e-6:
            raise InputError("The structure's momenta only move it as a whole. Give a --temperature to draw new ones.")
        atoms.set_momenta(atoms.get_momenta() * np.sqrt(settings.temperature / _temperature(atoms) if draw else 1))
    atoms.info = {"step": 0}
    timestep = given.get("timestep") or safe_timestep(atoms, max(settings.temperature, _temperature(atoms)))
    return atoms, replace(settings, timestep=timestep)


def _has_frames(path: Path) -> bool:
    """A run that was killed before its first frame leaves a file without any."""
    if not path.stat().st_size:
        return False
    try:
        with Trajectory(path) as trajectory:
            return len(trajectory) > 0
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be resumed: {error}") from None


def _resumed(path: Path, start: Atoms, given: dict[str, Any], calculator: Any) -> tuple[Atoms, Settings]:
    try:
        with Trajectory(path) as trajectory:
            atoms = trajectory[-1]
        saved = {name: np.array(value).tolist() for name, value in atoms.info["md"].items()}
    except KeyError, ValueError, IndexError, OSError:
        raise InputError(f"{path} is damaged, or `md` did not write it, so it cannot be resumed.") from None
    for name, value in given.items():
        if name != "steps" and value != saved[name]:
            raise InputError(
                f"{path} was run with {name} {saved[name]}, not {value}. To change it, start a new run from that file."
            )
    settings = Settings(**saved | given)
    if not np.array_equal(np.tile(start.numbers, np.prod(settings.repeat)), atoms.numbers):
        raise InputError(f"{path} was started from another structure: it holds {atoms.get_chemical_formula()}.")
    if abs(calculator.get_potential_energy(atoms) - atoms.calc.results["energy"]) > 1e-5 * len(atoms):
        raise InputError(f"{path} was run with another potential. To change it, start a new run from that file.")
    return atoms, settings


def _hold_still(atoms: Atoms) -> None:
    """Stop the system's translation and rotation as a whole."""
    if anchors(atoms):
        return
    Stationary(atoms, preserve_temperature=False)
    if not atoms.pbc.any():
        # ASE's ZeroRotation divides by a linear molecule's moment about its axis, which is only rounding.
        r, m = atoms.positions - atoms.get_center_of_mass(), atoms.get_masses()[:, None]
        inertia = np.sum(m * r * r) * np.eye(3) - r.T @ (m * r)
        spin = np.linalg.lstsq(inertia, atoms.get_angular_momentum(), rcond=1e-10)[0]
        atoms.set_momenta(atoms.get_momenta() - m * np.cross(spin, r))


def _temperature(atoms: Atoms) -> float:
    return 2 * atoms.get_kinetic_energy() / (degrees_of_freedom(atoms) * units.kB)


def _integrator(atoms: Atoms, settings: Settings) -> MolecularDynamics:
    dt, T, free = settings.timestep * units.fs, settings.temperature, degrees_of_freedom(atoms)
    if settings.ensemble == "nve":
        return VelocityVerlet(atoms, dt)
    if settings.ensemble == "nvt":
        dynamics = Bussi(atoms, dt, T, THERMOSTAT, rng=np.random.default_rng([settings.seed, atoms.info["step"]]))
        dynamics.ndof, dynamics.target_kinetic_energy = free, free * units.kB * T / 2
        return dynamics
    if not atoms.pbc.all():
        raise InputError("NPT needs a structure that is periodic in all three directions. Use --ensemble nvt.")
    if any(not isinstance(c, FixAtoms | FixCartesian) or c.get_removed_dof(atoms) for c in atoms.constraints):
        raise InputError("The barostat scales every position, so it cannot keep constraints. Use --ensemble nvt.")
    atoms.set_constraint()  # any that are left fix nothing
    # The chain heats 3N degrees of freedom. The piston's mass goes as T, and a cold one must not outrun the timestep.
    damping = BAROSTAT * np.sqrt(max(300 / T, 1))
    return IsotropicMTKNPT(atoms, dt, T * free / (3 * len(atoms)), settings.pressure * units.GPa, THERMOSTAT, damping)


def _run(
    dynamics: MolecularDynamics,
    settings: Settings,
    trajectory: Any,
    progress: Callable[[State], None] | None,
    alarm: Callable[[], str | None],
) -> State:
    atoms, first, stored = dynamics.atoms, dynamics.atoms.info["step"], asdict(settings)
    conserved, began, free = _conserved(dynamics), time.perf_counter(), degrees_of_freedom(atoms)

    def record(step: int, save: bool) -> State:
        if save:
            atoms.info = {
                "step": step,
                "time_fs": step * settings.timestep,
                "ensemble": settings.ensemble,
                "md": stored,
                **origin(atoms.calc),
            }
            trajectory.write()
        speed = (step - first) * settings.timestep * 1e-6 * 86400 / (time.perf_counter() - began)
        state = State(atoms, settings, step, 2 * atoms.get_kinetic_energy() / (free * units.kB), speed)
        if progress:
            progress(state)
        return state

    state = record(first, save=not len(trajectory))
    for step in range(first + 1, settings.steps + 1):
        if reason := _advance(dynamics, conserved):
            raise BlowUpError(
                f"The run blew up at step {step}: {reason}. {trajectory.filename} keeps the frames up to step "
                f"{atoms.info['step']}. Try a timestep below {settings.timestep:g} fs, or relax the structure first; "
                "or the potential was not trained on such structures."
            )
        if complaint := alarm():
            record(step, save=True)
            raise ExtrapolationError(
                f"The run stopped at step {step}: {complaint}. {trajectory.filename} keeps the frames so far. Label "
                f"those that `egnn-calc select` picks and train again, or {GO_ON} and --resume to go on."
            )
        if settings.ensemble == "nvt":
            if step % 1000 == 0:  # rescaling would let the rounding in the total momenta grow without bound
                _hold_still(atoms)
            if step % settings.interval == 0:  # so that a resumed run draws the same numbers
                dynamics.rng = np.random.default_rng([settings.seed, step])
        state = record(step, save=step % settings.interval == 0 or step == settings.steps)
    return state


def _conserved(dynamics: MolecularDynamics) -> float:
    if isinstance(dynamics, IsotropicMTKNPT):
        return dynamics.get_conserved_energy()
    return dynamics.atoms.get_total_energy() - getattr(dynamics, "transferred_energy", 0.0)


def _advance(dynamics: MolecularDynamics, conserved: float) -> str | None:
    """Take one step. Returns the reason to stop, if there is one."""
    atoms = dynamics.atoms
    try:
        with np.errstate(all="ignore"):
            dynamics.step()
            gain = (_conserved(dynamics) - conserved) / len(atoms)
            moves = dynamics.dt * np.sqrt(np.square(atoms.get_velocities()).sum(axis=1))
    except (InputError, RuntimeError) as error:  # the calculator refuses the geometry, or a constraint cannot be met
        return str(error).rstrip(".")
    if not np.isfinite(gain):
        return "the energy or a force is not finite"
    if moves.max() > LONGEST_MOVE:
        return f"atom {moves.argmax()} moves {moves.max():.3g} Å in one step"
    if abs(gain) > LARGEST_GAIN:
        return f"the energy that should be conserved changed by {gain:+.3g} eV/atom"
    return None
