"""The command line. Each command parses, calls the library and prints, and imports the library only when it runs."""

import sys
import warnings
from collections.abc import Callable
from typing import Annotated

import typer

from ..errors import InputError
from . import check, demo, distilling, fitting, lammps, md, methods, properties, relax
from .output import messages

app = typer.Typer(
    help="A fast machine-learned interatomic potential for ASE.",
    epilog="Example: egnn-calc demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS: list[Callable[..., None]] = [
    *(demo.demo, fitting.potentials, fitting.train, fitting.test),
    *(distilling.distill, distilling.select),
    *(md.md, relax.relax, check.check, properties.properties),
    *(methods.descriptors, methods.particles, lammps.lammps),
]
for command in COMMANDS:
    app.command(context_settings=lammps.SETTINGS if command is lammps.lammps else None)(command)


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        typer.echo(f"egnn-calc {version('egnn-calc')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Typer takes the options that precede the command from this signature."""


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: messages.print(f"Warning: {message}", soft_wrap=True)
    try:
        app()
    except (InputError, OSError) as error:
        messages.print(f"Error: {error}", soft_wrap=True)
        sys.exit(2)
