"""A molecule's bond lengths and angles."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

BOND = 1.3  # times the two covalent radii


@dataclass(frozen=True)
class Geometry:
    bonds: dict[str, list[float]]  # Å, by a name such as "H–O"
    angles: dict[str, list[float]]  # degrees, by a name such as "H–O–H"
    changed: int  # bonds that the relaxation broke or formed


def geometry(atoms: Atoms, start: Atoms) -> Geometry:
    bonds, angles, symbols = defaultdict(list), defaultdict(list), atoms.get_chemical_symbols()
    bonded = _bonded(atoms)
    for j, centre in enumerate(symbols):
        partners = sorted(np.flatnonzero(bonded[j]), key=symbols.__getitem__)
        for i in partners:
            if (centre, j) < (symbols[i], i):
                bonds[f"{centre}–{symbols[i]}"].append(float(atoms.get_distance(i, j)))
        for i, k in combinations(partners, 2):
            angles[f"{symbols[i]}–{centre}–{symbols[k]}"].append(float(atoms.get_angle(i, j, k)))
    changed = int((bonded != _bonded(start)).sum()) // 2
    return Geometry(dict(sorted(bonds.items())), dict(sorted(angles.items())), changed)


def _bonded(atoms: Atoms) -> np.ndarray:
    radii, distances = covalent_radii[atoms.numbers], atoms.get_all_distances()
    return (distances > 0) & (distances < BOND * (radii[:, None] + radii))
