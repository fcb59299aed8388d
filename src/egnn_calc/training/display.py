"""A run's progress on standard error: a bar in a terminal, and a line for each validation in a log file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from .run import Run


@contextmanager
def watching(run: Run, heading: str, shown: bool) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step."""
    console = Console(stderr=True, markup=False, highlight=False, quiet=not shown)
    console.print(heading, soft_wrap=True)
    columns = BarColumn(20), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, disable=not (shown and console.is_terminal), refresh_per_second=2) as bar:
        task, checks = bar.add_task("starting", total=1), len(run.progress.history)

        def update() -> None:
            nonlocal checks
            if len(run.progress.history) > checks:
                checks = len(run.progress.history)
                bar.update(task, description=_errors(run))
                if not console.is_terminal:
                    console.print(f"{run.overall:4.0%}  step {run.progress.step}  {_errors(run)}", soft_wrap=True)
            if run.teaching:
                bar.update(task, description=f"teacher {len(run.teachers) + 1} of {run.progress.teachers}")
            bar.update(task, completed=run.overall)

        yield update


def _errors(run: Run) -> str:
    latest = run.progress.history[-1]
    frames = "validation" if any(latest["validation"].values()) else "training"
    units = {"energy": "meV/atom", "forces": "meV/Å"}
    return f"{frames} MAE " + ", ".join(f"{1e3 * x:.2f} {units[name]}" for name, x in latest[frames].items() if x)
