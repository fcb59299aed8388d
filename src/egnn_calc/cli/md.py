"""`egnn-calc md`"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import InputError
from .output import Device, Force, PotentialName, Threads, messages, say

if TYPE_CHECKING:
    from ..simulate.dynamics import State

LOG_EVERY = 10  # seconds between the lines of a log file


def md(
    potential: PotentialName,
    structure: Annotated[Path, typer.Argument(metavar="STRUCTURE", help="Any file that ASE reads; its last frame.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The trajectory, such as run.traj.")],
    ensemble: Annotated[str | None, typer.Option(help="nve, nvt or npt.  [default: nve]")] = None,
    temperature: Annotated[float | None, typer.Option(help="In K.  [default: the file's momenta, or 300]")] = None,
    steps: Annotated[int | None, typer.Option(help="Steps in all.  [default: 10000]")] = None,
    timestep: Annotated[float | None, typer.Option(help="In fs.  [default: from the lightest mass]")] = None,
    pressure: Annotated[float | None, typer.Option(help="In GPa, for npt.  [default: 0]")] = None,
    repeat: Annotated[str | None, typer.Option(help="Copies of the cell, such as 3 or 2,2,1.  [default: 1]")] = None,
    interval: Annotated[int | None, typer.Option(help="Steps between saved frames.  [default: 10]")] = None,
    seed: Annotated[int | None, typer.Option(help="Of the momenta and the thermostat.  [default: 0]")] = None,
    threads: Threads = None,
    device: Device = "cpu",
    extrapolate: Annotated[
        bool, typer.Option("--extrapolate", help="Go on when atoms leave what the potential was trained on.")
    ] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the trajectory's last frame.")] = False,
    force: Force = False,
) -> None:
    """Run molecular dynamics.

    In nve the temperature is that of the start, and a relaxed structure settles at half of it; nvt and npt hold it.
    Exit status 1 if the run blows up, or if atoms leave what the potential was trained on.

    Example: egnn-calc md silicon POSCAR -o run.traj --ensemble nvt --temperature 600
    """
    try:
        copies = None if repeat is None else [int(n) for n in repeat.replace("x", ",").split(",")]
    except ValueError:
        raise InputError(f"--repeat takes one or three whole numbers, such as 3 or 2,2,1, not {repeat!r}.") from None

    from .. import simulate
    from ..calculator import EGNNCalculator

    try:
        with _report_progress() as watch:
            state = simulate.md(
                EGNNCalculator(potential, device, threads=threads),
                structure,
                output,
                ensemble=ensemble and ensemble.lower(),
                temperature=temperature,
                steps=steps,
                timestep=timestep,
                pressure=pressure,
                repeat=copies[0] if copies and len(copies) == 1 else copies,
                interval=interval,
                seed=seed,
                extrapolate=extrapolate,
                resume=resume,
                force=force,
                progress=watch,
            )
    except simulate.BlowUpError as error:
        messages.print(f"Error: {error}", soft_wrap=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        messages.print("Interrupted." + " Run the same command with --resume to go on." * output.exists())
        raise
    say(f"Saved {output}: {state.step} steps, {_status(state)}.")


@contextmanager
def _report_progress() -> Iterator[Callable[[State], None]]:
    """Progress on standard error: a bar in a terminal, and a line now and then in a log file."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = BarColumn(20), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=messages, transient=True, refresh_per_second=2, disable=not messages.is_terminal)
    due = 0.0

    def watch(state: State) -> None:
        nonlocal due
        now, settings = time.monotonic(), state.settings
        if not bar.tasks:
            bar.add_task("", total=settings.steps, completed=state.step)
            plan = f"steps {state.step} to {settings.steps} of {settings.timestep:g} fs, from {state.temperature:.0f} K"
            plan += f", held at {settings.temperature:.0f} K" * (settings.ensemble != "nve")
            messages.print(f"{settings.ensemble.upper()} of {len(state.atoms)} atoms: {plan}.", soft_wrap=True)
        elif now >= due:
            due = now + (0.25 if messages.is_terminal else LOG_EVERY)
            bar.update(bar.task_ids[0], completed=state.step, description=_status(state))
            if not messages.is_terminal:
                messages.print(f"step {state.step}, {_status(state)}", soft_wrap=True)

    with bar:
        yield watch


def _status(state: State) -> str:
    elapsed = state.step * state.settings.timestep / 1e3
    return f"{elapsed:g} ps, {state.temperature:.0f} K, {state.ns_per_day:.3g} ns/day"
