"""Units as people write them: Ha/Bohr, kcal mol⁻¹ Å⁻¹, eV/A^3, kbar."""

import re
import unicodedata

import numpy as np
from ase import units

from mlip_muon.errors import InputError

# The powers of energy, length and amount of substance.
DIMENSIONS = {
    "energy": (1, 0, 0),
    "length": (0, 1, 0),
    "forces": (1, -1, 0),
    "stress": (1, -3, 0),
    "virial": (1, 0, 0),
}
EXAMPLES = {
    "energy": "eV, meV, kcal/mol, kJ/mol, Hartree or Rydberg",
    "length": "Angstrom, Bohr, nm or pm",
    "forces": "eV/Angstrom, Hartree/Bohr or kcal/mol/Angstrom",
    "stress": "eV/Angstrom^3, GPa, kbar or bar",
    "virial": "eV or Hartree",
}
_SPELLINGS = {
    (1, 0, 0): {
        "ev electronvolt": 1.0,
        "mev": 1e-3,
        "hartree ha eh": units.Hartree,
        "rydberg ry ryd": units.Rydberg,
    },
    (0, 1, 0): {
        "angstrom angstroem ang angs a aa": 1.0,
        "bohr ao": units.Bohr,
        "nm nanometer nanometre": units.nm,
        "pm": 0.01,
    },
    (1, -3, 0): {
        "gpa": units.GPa,
        "mpa": 1e-3 * units.GPa,
        "pa pascal": units.Pascal,
        "kbar kb kilobar": 1e3 * units.bar,
        "bar": units.bar,
        "atm": 1.01325 * units.bar,
    },
    (1, 0, 1): {"kcal": units.kcal, "kj": units.kJ},
    (0, 0, 1): {"mol mole": units.mol},
}
_NAMES = {
    name: (size, powers)
    for powers, sizes in _SPELLINGS.items()
    for names, size in sizes.items()
    for name in names.split()
}
ATOMIC = re.compile(r"a\.? ?u\.?|atomic([ _]units?)?", re.IGNORECASE)
_FACTOR = re.compile(r"(/?)([a-z]+)(-?\d)?")


def _plain(text: str) -> str:
    """Lower case, with no accents, superscripts or brackets: kcal/(mol·Å) -> kcal/mol/a."""
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).lower()
    text = re.sub(r"\^|\*\*|[{}\[\]]", "", text.replace("\u2212", "-"))
    text = re.sub(r"\ba_?0", "ao", re.sub(r"\be_h\b", "eh", text))
    text = re.sub(r"[\s*_\u00b7\u22c5]+", " ", text)
    text = re.sub(" ?/ ?| per ", "/", text)
    text = re.sub(r"/\(([^()/]*)\)", lambda x: "/" + "/".join(x[1].split()), text)
    return re.sub("[()]", "", text).strip()


def size_of(unit: str, quantity: str) -> float | None:
    """In eV and Å. None if `unit` is not a unit of this quantity."""
    energy, length, _ = wanted = DIMENSIONS[quantity]
    if ATOMIC.fullmatch(unit.strip()):
        return units.Hartree**energy * units.Bohr**length
    size, dimension = 1.0, np.zeros(3, int)
    for word in _plain(unit).replace("/", " /").split():
        found = _FACTOR.fullmatch(word)
        if not found or not (known := _NAMES.get(found[2]) or _NAMES.get(found[2].rstrip("s"))):
            return None
        power = int(found[3] or 1) * (-1 if found[1] else 1)
        size = size * known[0] ** power if power > 0 else size / known[0] ** -power
        dimension += power * np.array(known[1])
    return size if tuple(dimension) == wanted else None


def checked_size(name: str, unit: str, quantity: str) -> float:
    if (size := size_of(unit, quantity)) is None:
        raise InputError(
            f"{name} is {unit!r}, which is not a known unit of {quantity}. Use one such as "
            f"{EXAMPLES[quantity]}."
        )
    return size
