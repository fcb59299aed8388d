"""Elements as users name them."""

from collections.abc import Iterable

from ase.data import atomic_numbers

from .errors import InputError


def symbols_of(elements: Iterable[str] | str) -> list[str]:
    """Chemical symbols, from a list of them or from a text such as "Ti,O"."""
    symbols = elements.replace(",", " ").split() if isinstance(elements, str) else list(elements)
    if unknown := [symbol for symbol in symbols if not atomic_numbers.get(symbol)]:
        raise InputError(f"{unknown[0]!r} is no element. Give the elements as chemical symbols, such as Ti,O.")
    if not symbols:
        raise InputError("The list of elements is empty. Give them as chemical symbols, such as Ti,O.")
    return symbols
