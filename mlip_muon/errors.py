"""The error that the command line reports without a traceback."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """A file or option that the user can correct. The message names the cause and the remedy."""


def check_range(option: str, value: float, low: float, high: float) -> None:
    """Refuse a value outside [low, high], and NaN."""
    if not low <= value <= high:
        raise InputError(f"{option} is {value}. Choose a value from {low:g} to {high:g}.")


def check_choice(option: str, value: str, choices: Collection[str]) -> str:
    """The choice that `value` spells, in any letter case."""
    for choice in choices:
        if choice.lower() == str(value).lower():
            return choice
    raise InputError(f"{option} is {value!r}. Choose one of {', '.join(choices)}.")


def nearest(word: str, known: Collection[str]) -> str:
    """A hint for a misspelt name."""
    close = get_close_matches(word, known, n=1, cutoff=0.5)
    return f"Did you mean {close[0]}?" if close else f"The choices are {', '.join(known)}."


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put a file or frame before the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def check_format(what: str, found: int, newest: int) -> None:
    if found > newest:
        raise InputError(
            f"{what} has format {found}, from a newer release; this one reads up to {newest}. "
            "Upgrade mlip-muon."
        )
