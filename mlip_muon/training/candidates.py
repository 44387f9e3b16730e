"""From a file of candidates to a file of the frames to label next."""

import re
from os import PathLike
from pathlib import Path

import ase.io
from ase import Atoms

from mlip_muon.data.limits import check_atom_count
from mlip_muon.data.neighbours import check_geometry, checked_pairs
from mlip_muon.data.sources import Sources, Structure, structures
from mlip_muon.errors import InputError, located
from mlip_muon.files import replacing
from mlip_muon.sensitivity.error_bars import ErrorBars

# A candidate's own labels are a model's guesses, and would pass for the reference's.
LABEL = re.compile("energ|force|stress|virial|grad", re.IGNORECASE)


def write_selection(
    bars: ErrorBars, candidates: Sources, count: int, out: str | PathLike[str], cutoff: float
) -> int:
    """Write extended XYZ, best frame first, and return the number of candidates."""
    path = Path(out)
    if path.exists():
        raise InputError(f"{path} exists. Remove it, or name a new file.")
    if not path.parent.is_dir():
        raise InputError(f"{path.parent} is not a directory. Create it first.")
    pool = [_checked(structure, cutoff) for structure in structures(candidates)]
    chosen = [_marked(pool[k], k, bars) for k in bars.select(pool, count)]
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        ase.io.write(file, chosen, format="extxyz")
    return len(pool)


def _checked(structure: Structure, cutoff: float) -> Atoms:
    """Within the limits of a training frame, which it is to become."""
    with located(structure.where):
        check_atom_count(len(structure.atoms))
        check_geometry(structure.atoms)
        checked_pairs(structure.atoms, cutoff)
    return structure.atoms


def _marked(candidate: Atoms, index: int, bars: ErrorBars) -> Atoms:
    atoms = candidate.copy()  # which has no calculator
    atoms.arrays = {key: x for key, x in atoms.arrays.items() if not LABEL.search(key)}
    atoms.arrays["error_bar"] = bars(candidate)
    atoms.info = {
        # ASE escapes quotes alone, and a line break would end the comment.
        key: re.sub(r"[\r\n]", " ", x.replace("\\", "\\\\")) if isinstance(x, str) else x
        for key, x in atoms.info.items()
        if not LABEL.search(str(key))
    } | {"candidate": index}
    return atoms
