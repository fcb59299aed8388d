"""`egnn-calc distill` and `select`."""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError
from .output import Device, Force, PotentialName, Threads, messages, print_table, say

ROWS = 10  # of the table of chosen frames


def distill(
    teacher: Annotated[
        str, typer.Argument(metavar="TEACHER", help="emt, xtb, chgnet, sevennet, mace, or module:callable.")
    ],
    structures: Annotated[list[str], typer.Argument(metavar="STRUCTURE...", help="Files or globs; every frame.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The potential's file, such as mine.safetensors.")],
    temperature: Annotated[float, typer.Option(help="The highest that the potential is for, in K.")] = 600.0,
    minutes: Annotated[float | None, typer.Option(help="Time for all, the teacher included.  [default: 5]")] = None,
    labels: Annotated[int | None, typer.Option(help="The most calls of the teacher.  [default: from the time]")] = None,
    size: Annotated[str | None, typer.Option(help="small, medium, large or huge.  [default: from the time]")] = None,
    cutoff: Annotated[float | None, typer.Option(help="In Å.  [default: from the structures]")] = None,
    seed: Annotated[int, typer.Option(help="Of the frames and the first weights.")] = 0,
    threads: Threads = None,
    device: Device = "cpu",
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the labels of an earlier run.")] = False,
    force: Force = False,
) -> None:
    """Turn a slow ASE calculator into a fast potential.

    Each label is appended to OUTPUT.extxyz as it arrives.

    Example: egnn-calc distill xtb molecule.xyz -o mine.safetensors --temperature 500 --minutes 20
    """
    from ..files import check_output

    record = output.with_name(output.name + ".extxyz")
    if record.exists() and not force and (output.exists() or not resume):
        words = "--resume --force, which replaces only the potential" if output.exists() else "--resume"
        raise InputError(f"{record} holds an earlier run's labels. Go on with {words}. --force alone deletes them.")
    check_output(output, force)

    from .. import distillation

    try:
        potential = distillation.distill(
            teacher,
            structures,
            temperature,
            minutes,
            labels=labels,
            record=record,
            resume=resume,
            force=force,
            size=size,
            cutoff=cutoff,
            seed=seed,
            threads=threads,
            device=device,
        )
    except KeyboardInterrupt:
        messages.print("Interrupted." + " Add --resume to the same command to go on." * record.exists())
        raise
    potential.save(output, force)
    say(f"Saved {output}, and its labels in {record}.")


def select(
    potential: PotentialName,
    trajectory: Annotated[list[str], typer.Argument(metavar="TRAJECTORY...", help="Files or globs; every frame.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="One file for the frames, such as picked.xyz.")],
    count: Annotated[int, typer.Option("--count", "-n", help="How many frames to pick.")] = 50,
    device: Device = "cpu",
    force: Force = False,
) -> None:
    """Pick the frames that are most worth labelling: uncertain, and unlike each other.

    Example: egnn-calc select mine.safetensors run.traj -n 50 -o picked.xyz
    """
    from .. import distillation

    frames = distillation.select(potential, trajectory, count, output, device=device, force=force)
    rows: list[list[object]] = [[a.info["origin"], f"{a.info['uncertainty']:.3g}"] for a in frames[:ROWS]]
    rows += [[f"and {len(frames) - ROWS} more"]] * (len(frames) > ROWS)
    print_table(["frame", "worst atom's expected\nforce error, eV/Å"], rows)
    say(f"Saved {len(frames)} frames to {output}" + (", which is all that there are." if len(frames) < count else "."))
