"""`egnn-calc check`"""

from pathlib import Path
from typing import Annotated

import typer

from .output import Force, Json, print_json, say


def check(
    trajectory: Annotated[Path, typer.Argument(metavar="TRAJECTORY", help="With momenta, from any calculator.")],
    plot: Annotated[Path | None, typer.Option(help="Save the curves to this file, such as check.png.")] = None,
    ensemble: Annotated[str | None, typer.Option(help="nve, nvt or npt.  [default: the file's, or nve]")] = None,
    json: Json = False,
    force: Force = False,
) -> None:
    """Check that a trajectory conserves momentum and energy.

    What a thermostat, a constraint or periodicity does not conserve is shown, and exempt.
    Exit status 0 if conserved, 1 if not, and 2 for bad input.

    Example: egnn-calc check run.traj --plot check.png
    """
    from .. import simulate

    report = simulate.check(trajectory, ensemble=ensemble and ensemble.lower(), plot=plot, force=force)
    if json:
        print_json(report.summary())
        raise typer.Exit(not report.conserved)
    say(f"{report.frames} frames of {report.ensemble or 'an unrecorded ensemble, taken as nve'}")
    for name, x in report.findings.items():
        value = "" if x.value is None else f"{x.value:.1e}"
        limit = "" if x.tolerance is None else f" {'≤' if x.status == 'conserved' else '>'} {x.tolerance:.1e}"
        figures = value and f"{value}{limit} {x.unit}"
        say(f"  {name.replace('_', ' '):<17} {x.status:<10} {figures:<30} {x.note}")
    if report.drift_rate is not None and report.findings["energy_drift"].status != "exempt":
        say(f"The energy drifts by {1e3 * report.drift_rate:.2g} meV/atom/ps.")
    if not report.conserved:
        say("NOT conserved." + " If a thermostat ran, say so with --ensemble nvt." * (report.ensemble is None))
        raise typer.Exit(1)
    tested = any(x.status == "conserved" for x in report.findings.values())
    say("Everything that should be conserved is." if tested else "Nothing in this run can be tested. Check an NVE run.")
