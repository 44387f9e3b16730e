"""The elements that `remember` is about."""

from collections.abc import Collection, Iterable
from typing import Any

from ase.data import chemical_symbols
from torch import nn

from mlip_muon.errors import InputError
from mlip_muon.optim.structure.atomic_numbers import atomic_number, elements_of


def known_elements(model: nn.Module) -> list[int] | None:
    return sorted(set(elements_of(model))) or None


def check_known(model: nn.Module, numbers: Collection[int]) -> None:
    known = known_elements(model)
    if known and (lacking := sorted(set(numbers) - set(known))):
        raise InputError(
            f"the model lacks {', '.join(chemical_symbols[z] for z in lacking)}, so there is "
            "nothing to remember of that. Leave it out of elements= or structures=."
        )


def chosen_elements(model: nn.Module, elements: Iterable[int | str] | None) -> list[int]:
    """Atomic numbers, from the user's choice or else from the model."""
    if elements is None:
        if known := known_elements(model):
            return known
        raise InputError(
            f"{type(model).__name__} does not say which elements it knows. Give them, as in "
            'elements=["H", "C", "O"], or give structures=.'
        )
    given: Any = [elements] if isinstance(elements, str) else elements
    given = list(given.tolist() if hasattr(given, "tolist") else given)
    if not given or not all(map(atomic_number, given)):
        wrong = [x for x in given if not atomic_number(x)]
        raise InputError(
            f'elements has {wrong or "none"}. Give a list such as ["H", "O"] or [1, 8].'
        )
    numbers = sorted({z for z in map(atomic_number, given) if z})
    check_known(model, numbers)
    return numbers
