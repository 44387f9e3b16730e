"""The energies of isolated atoms, as a user gives them."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ase.data import chemical_symbols

from mlip_muon.errors import InputError


def checked_energies(given: Mapping[Any, Any] | str) -> dict[str, float]:
    """By symbol, from a mapping, from "H=-13.6,O=-2041.8" or from MACE's "{1:-13.6, 8:-2041.8}"."""
    items: Any = given.items() if isinstance(given, Mapping) else ()
    if not isinstance(given, Mapping):
        words = re.sub(r"\s*[:=]\s*", "=", re.sub(r"""[{}"',]""", " ", str(given))).split()
        items = [word.partition("=")[::2] for word in words]
    names = {str(z): x for z, x in enumerate(chemical_symbols)} | {x: x for x in chemical_symbols}
    found: dict[str, float] = {}
    for key, value in items:
        try:
            symbol, energy = names[str(key)], float(value)
        except (KeyError, TypeError, ValueError):
            symbol, energy = "", math.nan
        if not math.isfinite(energy) or symbol in found:
            raise InputError(
                f"isolated_atoms has {key}={value}. Give each element once, with its energy in "
                "eV, as in H=-13.6,O=-2041.8."
            )
        found[symbol] = energy
    return found
