"""Which elements a model knows, where it says so."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from ase.data import atomic_numbers, chemical_symbols
from torch import nn

from mlip_muon.errors import InputError
from mlip_muon.optim.structure.parameters import is_a, walk

# Of our potential, MACE, SevenNet and NequIP.
ATTRIBUTES = ("elements", "atomic_numbers", "type_map", "type_names")


def _number(element: Any) -> int | None:
    if isinstance(element, str):
        return atomic_numbers.get(element) or None
    is_number = isinstance(element, int | np.integer) and 0 < element < len(chemical_symbols)
    return int(element) if is_number else None


def known_elements(model: nn.Module) -> list[int] | None:
    for _, module in walk(model):
        if is_a(module, "chgnet.AtomEmbedding"):
            return list(range(1, len(next(module.parameters())) + 1))
        for name in ATTRIBUTES:
            found: Any = getattr(module, name, None)
            found = found.tolist() if hasattr(found, "tolist") else found
            if isinstance(found, Collection) and not isinstance(found, str):
                numbers = [z for z in map(_number, found) if z]
                if numbers and len(numbers) == len(found):
                    return sorted(set(numbers))
    return None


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
    if not given or not all(map(_number, given)):
        wrong = [x for x in given if not _number(x)]
        raise InputError(
            f'elements has {wrong or "none"}. Give a list such as ["H", "O"] or [1, 8].'
        )
    numbers = sorted({z for z in map(_number, given) if z})
    check_known(model, numbers)
    return numbers
