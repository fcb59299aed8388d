"""`egnn-calc train`, `test` and `potentials`."""

import atexit
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import InputError
from .output import GPA, Device, Force, Json, PotentialName, Threads, messages, print_json, print_table, say

Files = Annotated[list[str], typer.Argument(metavar="FILE...", help="Labelled frames: files, folders or globs.")]
Prefix = Annotated[str | None, typer.Option(help="Picks among several sets of labels, such as dft_.")]
Units = Annotated[str | None, typer.Option(help="For formats that record none, such as hartree,bohr.")]
Elements = Annotated[str | None, typer.Option(help="For formats that only number them, such as Cu,O.")]


def train(
    files: Files,
    output: Annotated[Path, typer.Option("--output", "-o", help="The potential's file, such as mine.safetensors.")],
    minutes: Annotated[float | None, typer.Option(help="Time to train for.  [default: 5]")] = None,
    steps: Annotated[int | None, typer.Option(help="Steps to train for, in place of a time.")] = None,
    valid: Annotated[
        list[str] | None, typer.Option(help="Validation frames; quote a glob.  [default: 5% of the frames]")
    ] = None,
    start: Annotated[
        str | None, typer.Option("--from", metavar="POTENTIAL", help="Fine-tune this potential, by name or file.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="egnn, or classic for EGNN layers alone.  [default: egnn]")] = None,
    size: Annotated[str | None, typer.Option(help="small, medium, large or huge.  [default: from the budget]")] = None,
    cutoff: Annotated[float | None, typer.Option(help="In Å.  [default: from the data]")] = None,
    isolated: Annotated[str | None, typer.Option(help="Lone atoms' energies in eV, such as H=-13.6,O=-2043.")] = None,
    prefix: Prefix = None,
    units: Units = None,
    elements: Elements = None,
    check: Annotated[bool, typer.Option(help="Refuse labels that seem to have the wrong sign, unit or zero.")] = True,
    seed: Annotated[int, typer.Option(help="Of the first weights and the order of the frames.")] = 0,
    threads: Threads = None,
    device: Device = "cpu",
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the same command's interrupted run.")] = False,
    force: Force = False,
) -> None:
    """Fit a potential to energies, forces and stresses.

    Beside the output it writes a plot, OUTPUT.png, and while it runs a checkpoint, OUTPUT.checkpoint.

    Example: egnn-calc train OUTCAR* -o mine.safetensors --minutes 10
    """
    from ..files import check_output

    check_output(output, force)
    picture, checkpoint = (output.with_name(output.name + ending) for ending in (".png", ".checkpoint"))
    check_output(picture, force)
    if checkpoint.exists() and not (resume or force):
        raise InputError(f"{checkpoint} holds an unfinished run. Go on with --resume, or start again with --force.")

    from ..training.fit import train_and_report
    from ..training.plots import plot_report

    rank, device = _joined_by_torchrun(device)
    try:
        potential, report = train_and_report(
            files,
            minutes,
            steps=steps,
            valid=valid or None,
            start=start,
            model=model,
            size=size,
            cutoff=cutoff,
            isolated=_energies(isolated),
            prefix=prefix,
            units=units,
            elements=elements,
            seed=seed,
            threads=threads,
            device=device,
            distributed=rank is not None,
            checkpoint=checkpoint,
            resume=resume,
            force=force,
            check=check,
        )
    except KeyboardInterrupt:
        messages.print("Interrupted." + " Add --resume to the same command to go on." * checkpoint.exists())
        raise
    if rank:
        return
    potential.save(output, force)
    checkpoint.unlink()
    say(f"Errors on the {next(iter(potential.errors))} frames:")
    print_report(report.summary())
    plot_report(report, picture, potential.provenance["history"])
    say(f"Saved {output} and {picture}.")


def test(
    potential: PotentialName,
    files: Files,
    json: Json = False,
    plot: Annotated[Path | None, typer.Option(help="Save parity plots to this file, such as parity.png.")] = None,
    prefix: Prefix = None,
    units: Units = None,
    elements: Elements = None,
    force: Force = False,
) -> None:
    """Report a potential's errors on labelled frames.

    Example: egnn-calc test mine.safetensors held-out.xyz --plot parity.png
    """
    from ..data import read_frames
    from ..files import check_picture
    from ..potential import Potential
    from ..training.report import assess

    if plot:
        check_picture(plot, force)
    report = assess(Potential.load(potential), read_frames(files, prefix, units, elements))
    (print_json if json else print_report)(report.summary())
    if plot:
        from ..training.plots import plot_report

        plot_report(report, plot)


def potentials() -> None:
    """List the shipped potentials.

    Example: egnn-calc potentials
    """
    from .. import shipped
    from ..files import read_tensors

    rows = []
    for name, path in shipped.paths().items():
        header, _ = read_tensors(path)
        calibration, size = header["calibration"], header["provenance"]["recipe"]["size"]
        rows.append([name, " ".join(calibration["elements"]), size, shipped.PURPOSES[name]])
    print_table(["name", "elements", "size", "for"], rows, text_columns=4)
    say("Their errors and limits are on the cards in the repository's potentials folder.")


def _joined_by_torchrun(device: str) -> tuple[int | None, str]:
    """This process's rank and its own device, if `torchrun` started it."""
    from torch import distributed

    if not (distributed.is_available() and distributed.is_torchelastic_launched()):
        return None, device
    distributed.init_process_group("gloo")
    atexit.register(distributed.destroy_process_group)
    return distributed.get_rank(), f"cuda:{os.environ['LOCAL_RANK']}" if device == "cuda" else device


def _energies(text: str | None) -> dict[str, float]:
    try:
        pairs = (item.split("=") for item in text.split(",")) if text else ()
        return {name.strip(): float(value) for name, value in pairs}
    except ValueError:
        raise InputError(f"--isolated takes a list such as H=-13.6,O=-2043.2, not {text!r}.") from None


def print_report(summary: dict[str, Any]) -> None:
    columns = {
        "energy_per_atom": ("energy\nmeV/atom", 1e3),
        "forces": ("forces\nmeV/Å", 1e3),
        "stress": ("stress\nGPa", GPA),
    }
    columns = {key: column for key, column in columns.items() if summary["overall"][key]}
    rows = [
        [name, errors["frames"], *(" / ".join(_figures(errors[key], scale)) for key, (_, scale) in columns.items())]
        for name, errors in [("all", summary["overall"]), *summary["by_config_type"].items()]
    ]
    print_table(["MAE / RMSE", "frames", *(title for title, _ in columns.values())], rows)
    if summary["overall"]["forces"]:
        rows = [[name, x["atoms"], " / ".join(_figures(x["forces"], 1e3))] for name, x in summary["by_element"].items()]
        print_table(["element", "atoms", "forces\nmeV/Å"], rows)
    rows = [[x["frame"], _figure(x["energy_per_atom"], 1e3), _figure(x["force_rmse"], 1e3)] for x in summary["worst"]]
    print_table(["worst frames", "energy error\nmeV/atom", "force RMSE\nmeV/Å"], rows)


def _figures(errors: dict[str, float] | None, scale: float) -> list[str]:
    return [_figure(errors[name], scale) for name in ("mae", "rmse")] if errors else ["-"]


def _figure(value: float | None, scale: float) -> str:
    if value is None:
        return "-"
    return f"{value * scale:.0f}" if abs(value * scale) >= 99.95 else f"{value * scale:#.3g}"
