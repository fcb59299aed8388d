"""The one exception for mistakes that a user can mend."""

import difflib
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any


class InputError(ValueError):
    """Bad input. The message says what was wrong, where, and what to do; the command line shows it as it is."""


class AtomsError(InputError):
    """Bad input that lies with certain atoms. Its arguments are a text with {} for them, and their indices."""

    def __str__(self) -> str:
        return self.args[0].format(listing("atom", self.args[1]))


def require(valid: object, name: str, value: object, wanted: str) -> None:
    if not valid:
        raise InputError(f"{name} must be {wanted}, not {value!r}.")


def require_whole(name: str, value: Any, least: int) -> None:
    """None passes, since it stands for a default."""
    valid = value is None or (isinstance(value, Integral) and least <= int(value) < 2**63)
    require(valid, name, value, f"a whole number of at least {least}")


def require_positive(name: str, value: Any) -> None:
    require(
        value is None or (isinstance(value, Real) and 0 < float(value) < math.inf), name, value, "a number above zero"
    )


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a misspelt word, or else lists them all."""
    choices = list(choices)
    near = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(choices)}."


def listing(noun: str, items: Iterable[object], most: int = 8) -> str:
    """For example "atom 3", or "atoms 0, 1, 2 and 40 more"."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return f"{noun}{'s' * (len(names) > 1)} {', '.join(names[:most])}{rest}"


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say where an InputError from this context arose."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
