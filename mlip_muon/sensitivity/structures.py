"""Plausible structures, made from a list of elements alone."""

from collections.abc import Iterator, Sequence
from itertools import count, product

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, covalent_radii

NONMETALS = "H He B C N O F Ne Si P S Cl Ar Ge As Se Br Kr Sb Te I Xe Rn"
ANIONS = {"O": 6, "F": 2, "H": 1, "C": 1, "N": 1, "S": 1, "Cl": 1, "P": 0.5, "Se": 0.5, "Br": 0.5}
BINDERS = "H B C C N N O O O F P S"  # the commoner ones more than once
ATOMS = 16
KINDS = 4  # of elements in a structure, besides its anion
GAP = 0.65  # Å that a nonmetal keeps free around its covalent radius, where it has no bond
MULTIPLE_BOND = 0.85  # its length over a single one's
VACUUM = 4.0  # Å on each side
PACKING = 0.75  # the share of a metal's volume that its atoms fill


def made_up(elements: Sequence[int], rng: np.random.Generator) -> Iterator[Atoms]:
    """Periodic cells of tightly packed atoms. They go through all elements before any returns.

    They take turns: an alloy, a salt or an oxide, and one whose nonmetals bind to each other, as
    in a nitrate or a molecule. Every fifth has a vacuum around its atoms.
    """
    anions = {z: w for name, w in ANIONS.items() if (z := atomic_numbers[name]) in elements}
    chances = np.array(list(anions.values())) / sum(anions.values())
    binders = [z for name in BINDERS.split() if (z := atomic_numbers[name]) in elements]
    turns = count()
    while True:
        order = rng.permutation(elements)
        for kinds in np.array_split(order, -(-len(order) // KINDS)):
            rest = rng.choice(kinds, ATOMS - len(kinds), p=rng.dirichlet(np.ones(len(kinds))))
            numbers, turn = np.append(kinds, rest), next(turns)
            is_salt, is_covalent = bool(anions) and turn % 3 == 1, bool(binders) and turn % 3 == 2
            if is_salt:
                first = rng.integers(ATOMS // 3, ATOMS // 2)
                numbers[first:] = rng.choice(list(anions), p=chances)
            if is_covalent:
                numbers[KINDS:] = rng.choice(rng.choice(binders, 3), ATOMS - KINDS)
            atoms = _packed(numbers, is_covalent, rng)
            if turn % 5 == 4:
                atoms.center(vacuum=VACUUM)
            yield atoms


def _packed(numbers: np.ndarray, is_covalent: bool, rng: np.random.Generator) -> Atoms:
    """Soft spheres in a cube, pushed apart from random places."""
    radii = covalent_radii[numbers]
    is_nonmetal = np.isin(numbers, [atomic_numbers[name] for name in NONMETALS.split()])
    volumes = 4 / 3 * np.pi * np.where(is_nonmetal, (radii + GAP) ** 3, radii**3 / PACKING)
    side = (volumes.sum() * rng.uniform(0.75, 1.15)) ** (1 / 3)
    contact = radii[:, None] + radii  # [atoms, atoms] in Å
    are_nonmetals = np.outer(is_nonmetal, is_nonmetal)
    if is_covalent or is_nonmetal.all():
        contact[are_nonmetals] *= rng.uniform(MULTIPLE_BOND, 1)
    else:  # ions, which do not bind to each other
        contact[are_nonmetals] += 2 * GAP
    images = side * np.array(list(product((-1, 0, 1), repeat=3)))
    positions = rng.uniform(0, side, (len(numbers), 3))
    for _ in range(60):
        vectors = positions[:, None, None] - positions[:, None] + images  # [atoms, atoms, 27, 3]
        lengths = np.linalg.norm(vectors, axis=3).clip(min=1e-9)
        overlap = (contact[..., None] - lengths).clip(min=0)
        positions = (positions + 0.3 * np.einsum("ijk,ijkx->ix", overlap / lengths, vectors)) % side
    return Atoms(numbers, positions, cell=[side] * 3, pbc=True)
