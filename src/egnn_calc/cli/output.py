"""Printing. Markup is off throughout, so file names and labels stay text."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

GPA = 160.21766  # in one eV/Å³; written out, since importing ASE would slow `--help`

results = Console(markup=False, highlight=False, emoji=False)
messages = Console(markup=False, highlight=False, emoji=False, stderr=True)

Force = Annotated[bool, typer.Option("--force", help="Overwrite existing output.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, in eV and Å, in place of tables.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Threads to use.  [default: one per core]")]
Device = Annotated[str, typer.Option(help="cpu, or cuda for an NVIDIA GPU.")]
PotentialName = Annotated[str, typer.Argument(metavar="POTENTIAL", help="A shipped potential's name, or a file.")]


def say(text: str) -> None:
    results.print(text, soft_wrap=True)


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for n, name in enumerate(header):
        table.add_column(name, justify="left" if n < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(_printable(str(cell)) for cell in row))
    results.print(table)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
