"""Teacher calculators, selected by a short name or by "module:callable"."""

import pkgutil
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError, suggestion


@dataclass(frozen=True)
class TeacherSpec:
    """How to construct and install a named teacher."""

    factory: str  # "module:callable", which returns an ASE calculator
    arguments: dict[str, Any]  # keyword arguments of the factory
    requirements: tuple[str, ...]  # equal to the extra of the teacher's name in pyproject.toml

    @property
    def install_command(self) -> str:
        return "pip install " + " ".join(f'"{requirement}"' for requirement in self.requirements)


TEACHERS = {
    "emt": TeacherSpec("ase.calculators.emt:EMT", {}, ("ase",)),
    "xtb": TeacherSpec("tblite.ase:TBLite", {"method": "GFN2-xTB", "verbosity": 0}, ("tblite>=0.8",)),
    "chgnet": TeacherSpec("chgnet.model.dynamics:CHGNetCalculator", {}, ("chgnet>=0.4.2",)),
    "sevennet": TeacherSpec(
        "sevenn.calculator:SevenNetCalculator", {"model": "7net-0"}, ("sevenn>=0.13", "torch<2.16")
    ),
    "mace": TeacherSpec("mace.calculators:mace_mp", {"model": "medium"}, ("mace-torch>=0.3.17", "torch<2.16")),
}


def calculator_of(teacher: Any) -> Any:
    """Return the ASE calculator for `teacher`: a calculator, a key of `TEACHERS` or "module:callable"."""
    calculator = _build_teacher(teacher) if isinstance(teacher, str) else teacher
    if isinstance(calculator, type) or not hasattr(calculator, "get_forces"):
        raise InputError(f"The teacher must be an ASE calculator, such as EMT(), or give one. It is {calculator!r}.")
    return calculator


def _build_teacher(name: str) -> Any:
    if name.lower() in TEACHERS:
        return _build_named_teacher(name.lower())
    if ":" in name:
        return _build_custom_teacher(name)
    raise InputError(f"There is no teacher {name!r}. {suggestion(name, TEACHERS)} Others go by module:callable.")


def _build_named_teacher(name: str) -> Any:
    spec = TEACHERS[name]
    try:
        # These packages emit many warnings about their own use of torch, which a user cannot act on.
        with warnings.catch_warnings(action="ignore"):
            return pkgutil.resolve_name(spec.factory)(**spec.arguments)
    except Exception as error:  # an incompatible dependency can raise any exception
        raise InputError(
            f"The teacher {name} failed to load ({_format_error(error)}). To install it, run: {spec.install_command}"
        ) from error


def _build_custom_teacher(name: str) -> Any:
    module, _, attribute = name.rpartition(":")
    working_directory = str(Path.cwd())
    sys.path.insert(0, working_directory)
    try:
        target = pkgutil.resolve_name(f"{module.removesuffix('.py')}:{attribute}")
    except Exception as error:
        raise InputError(
            f"The teacher {name!r} cannot be imported from {working_directory} or a package ({_format_error(error)})."
            + _format_location(error)
        ) from error
    else:
        return _call_factory(name, target) if callable(target) else target
    finally:
        sys.path.remove(working_directory)


def _call_factory(name: str, factory: Callable[[], Any]) -> Any:
    try:
        return factory()
    except Exception as error:
        message = f"The teacher {name!r} failed to load ({_format_error(error)})."
        raise InputError(message + _format_location(error)) from error


def _format_location(error: Exception) -> str:
    """Return a sentence with the innermost line of `error` in a file of the working directory, if there is one."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if Path(frame.filename).parent == Path.cwd()]
    return f" See {Path(user_frames[-1].filename).name}, line {user_frames[-1].lineno}." if user_frames else ""


def _format_error(error: Exception) -> str:
    """Return the type and the message of `error` on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())
