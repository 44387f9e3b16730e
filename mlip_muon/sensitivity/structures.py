"""Plausible structures, made from a list of elements alone."""

from collections.abc import Iterator, Sequence
from itertools import count, product

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, covalent_radii

NONMETALS = "H He B C N O F Ne Si P S Cl Ar Ge As Se Br Kr Sb Te I Xe Rn"
ANIONS = {"O": 6, "F": 2, "H": 1, "C": 1, "N": 1, "S": 1, "Cl": 1, "P": 0.5, "Se": 0.5, "Br": 0.5}
ATOMS = 16
KINDS = 4  # of elements in a structure, besides its anion
GAP = 0.65  # Å that a nonmetal keeps free around its covalent radius, where it has no bond
VACUUM = 4.0  # Å on each side
PACKING = 0.75  # the share of a metal's volume that its atoms fill


def made_up(elements: Sequence[int], rng: np.random.Generator) -> Iterator[Atoms]:
    """Periodic cells of tightly packed atoms. They go through all elements before any returns.

    Every other one is a salt or an oxide, as about half of all known crystals are. Every fifth has
    a vacuum around its atoms, for surfaces and molecules.
    """
    anions = {z: w for name, w in ANIONS.items() if (z := atomic_numbers[name]) in elements}
    chances = np.array(list(anions.values())) / sum(anions.values())
    turns = count()
    while True:
        order = rng.permutation(elements)
        for kinds in np.array_split(order, -(-len(order) // KINDS)):
            rest = rng.choice(kinds, ATOMS - len(kinds), p=rng.dirichlet(np.ones(len(kinds))))
            numbers, turn = np.append(kinds, rest), next(turns)
            if anions and turn % 2:
                numbers[rng.integers(ATOMS // 3, ATOMS // 2) :] = rng.choice(
                    list(anions), p=chances
                )
            atoms = _packed(numbers, rng)
            if turn % 5 == 4:
                atoms.center(vacuum=VACUUM)
            yield atoms


def _packed(numbers: np.ndarray, rng: np.random.Generator) -> Atoms:
    """Soft spheres in a cube, pushed apart from random places."""
    radii = covalent_radii[numbers]
    is_nonmetal = np.isin(numbers, [atomic_numbers[name] for name in NONMETALS.split()])
    volumes = 4 / 3 * np.pi * np.where(is_nonmetal, (radii + GAP) ** 3, radii**3 / PACKING)
    side = (volumes.sum() * rng.uniform(0.75, 1.15)) ** (1 / 3)
    contact = radii[:, None] + radii  # [atoms, atoms] in Å
    if not is_nonmetal.all():  # then the nonmetals are ions, which do not bind to each other
        contact += 2 * GAP * np.outer(is_nonmetal, is_nonmetal)
    images = side * np.array(list(product((-1, 0, 1), repeat=3)))
    positions = rng.uniform(0, side, (len(numbers), 3))
    for _ in range(60):
        vectors = positions[:, None, None] - positions[:, None] + images  # [atoms, atoms, 27, 3]
        lengths = np.linalg.norm(vectors, axis=3).clip(min=1e-9)
        overlap = (contact[..., None] - lengths).clip(min=0)
        positions = (positions + 0.3 * np.einsum("ijk,ijkx->ix", overlap / lengths, vectors)) % side
    return Atoms(numbers, positions, cell=[side] * 3, pbc=True)
