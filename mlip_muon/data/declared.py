"""What a frame says of its own numbers: their units, their weights, and its head."""

import math
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from numbers import Real
from typing import Any

from mlip_muon.data.config import ReadConfig
from mlip_muon.data.units import ATOMIC, EXAMPLES, size_of
from mlip_muon.errors import InputError

Warn = Callable[[str], None]
DEFAULT_HEAD = "Default"  # MACE's name for that of a frame with none

_QUANTITIES = {
    "energy": "(tot|total|pot|potential)?_?energy|energies",
    "length": "lengths?|distances?|dist|pos|positions?|coords?|coordinates?",
    "forces": "forces?|gradients?",
    "stress": "stress(es)?",
    "virial": "virials?",
}
AFFIXED = "((ref|dft|qm)[_-]?)?({})([_-](ref|dft|qm))?"  # a name, as in REF_energy
# LAMMPS's names too. Its stresses are in bar or atm, but converters differ on keeping that.
_SYSTEMS = {"ase": "eV Angstrom", "metal": "eV Angstrom", "real": "kcal/mol Angstrom"}
_UNIT_KEY = re.compile(r"_?(?:(.+?)[_.-]?)?units?(?:_dict)?|units?[_.-](.+)", re.IGNORECASE)
_size_of = lru_cache(256)(size_of)


def _declarations(info: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """(its key, what it is the unit of, the unit)"""
    for key, value in info.items():
        if not (found := _UNIT_KEY.fullmatch(key)):
            continue
        if isinstance(value, dict):  # as SchNetPack's `_property_unit_dict`
            yield from ((f"{key}[{k}]", str(k).lower(), str(v)) for k, v in value.items())
        elif subject := found[1] or found[2]:
            yield key, subject.lower(), str(value)
        elif isinstance(value, str):  # a number is rather a count of units
            yield from ((key, *pair) for pair in _of_all(value))


def _of_all(text: str) -> Iterator[tuple[str, str]]:
    """From `units=metal`, `units="Hartree, Bohr"` or `units="energy:eV, forces:eV/A"`."""
    text = "Hartree Bohr" if ATOMIC.fullmatch(text) else _SYSTEMS.get(text.lower(), text)
    for word in re.sub(r"\s*[:=]\s*", ":", text).replace(",", " ").replace(";", " ").split():
        subject, _, unit = word.rpartition(":")
        fitting = (quantity for quantity in _QUANTITIES if _size_of(unit, quantity))
        yield subject.lower() or next(fitting, "energy"), unit


class Units:
    """An option wins over the file, and the file over eV and Å."""

    def __init__(self, info: dict[str, Any], config: ReadConfig, warn: Warn) -> None:
        self._given, self._declared, self._warn = config.units, [*_declarations(info)], warn
        self._energy_key = config.energy_key or ""
        self.named: set[str] = set()  # of the quantities so far, those with a unit that is stated

    def size(self, quantity: str, key: str = "") -> float:
        """In eV and Å, of the unit of this quantity, which is stored under `key`."""
        declared = [x for x in self._declared if x[1] == key.lower()] or [
            x for x in self._declared if re.fullmatch(AFFIXED.format(_QUANTITIES[quantity]), x[1])
        ]
        found = {f"{name}={unit}": _size_of(unit, quantity) for name, _, unit in declared}
        option = f"--{quantity}-unit"
        if found or quantity in self._given:
            self.named.add(quantity)
        if given := self._given.get(quantity):
            size: Any = _size_of(given, quantity)
            for text in (text for text, its in found.items() if not _is_close(its, size)):
                self._warn(f"The file declares {text}, but {option} {given} is used.")
            return size
        if not found:
            return self._usual(quantity)
        remedy = "Correct it" + f", or give {option}" * (quantity != "virial")
        (first, size), *_ = found.items()
        for text, its in found.items():
            if its is None:
                raise InputError(
                    f"it declares {text}, which is not a known unit of {quantity}, such as "
                    f"{EXAMPLES[quantity]}. {remedy}."
                )
            if not _is_close(its, size):
                raise InputError(f"it declares both {first} and {text}. {remedy}.")
        return size

    def _usual(self, quantity: str) -> float:
        if quantity in ("energy", "length"):
            return 1.0
        power = {"virial": 0, "forces": 1, "stress": 3}[quantity]
        size = self.size("energy", self._energy_key) / self.size("length") ** power
        if "energy" in self.named and quantity == "forces":  # a stress has units of its own
            self.named.add(quantity)
        return size


def _is_close(size: float | None, other: float) -> bool:
    return size is not None and math.isclose(size, other, rel_tol=1e-9)


def weights_of(info: dict[str, Any]) -> dict[str, float]:
    """MACE's weight of each kind of label."""
    given = {key.lower(): value for key, value in info.items() if key.lower().endswith("weight")}

    def weight(*keys: str) -> float:
        key = next((key for key in keys if key in given), "")
        value: Any = given.get(key, 1.0)
        if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise InputError(f"its {key} is {value}. Give a number that is 0 or more.")
        return float(value)

    names = {
        "energy": ["config_energy_weight"],
        "forces": ["config_forces_weight", "config_force_weight"],
        "stress": ["config_stress_weight"],
        "virial": ["config_virials_weight", "config_virial_weight"],
    }
    return {kind: weight("config_weight") * weight(*keys) for kind, keys in names.items()}


def text_of(info: dict[str, Any], name: str) -> str | None:
    """Such as the head or the config_type, on one line."""
    return next((" ".join(str(v).split()) for k, v in info.items() if k.lower() == name), None)
