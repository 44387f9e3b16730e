"""The structures that a distillation starts from, and rattled copies of them."""

import numpy as np
from ase import Atoms
from ase.data import reference_states
from scipy.linalg import expm

from mlip_muon.check.structure import check_sites, pieces
from mlip_muon.data.neighbours import closeness, find_pairs
from mlip_muon.data.sources import Sources, structures
from mlip_muon.errors import InputError, located

FEWEST_ATOMS = 48  # in a periodic cell, for it to melt and to have a liquid's order
RATTLE = 0.08  # the most, as a share of the shortest distance
STRETCH, SHEAR = 0.05, 0.03
NEAR = 4.0  # Å; every structure has a pair within it


def read_structures(sources: Sources) -> list[Atoms]:
    """With no labels and no constraints."""
    found = []
    for structure in structures(sources):
        given = structure.atoms
        with located(structure.where):
            check_sites(given)
            if not len(find_pairs(given, NEAR)[0]):
                raise InputError(
                    f"no two atoms are within {NEAR:g} Å. Give a crystal with its cell, a liquid "
                    "or a molecule, in Å."
                )
        found.append(Atoms(given.numbers, given.positions, cell=given.cell, pbc=given.pbc))
    return found


def enlarged(atoms: Atoms, fewest: int = FEWEST_ATOMS) -> Atoms:
    """Repeated in the directions in which it is endless, the thinnest first."""
    counts = np.ones(3, int)
    if dimensions := pieces(atoms)[1]:
        heights = np.where(atoms.pbc, 1 / atoms.cell.complete().reciprocal().lengths(), np.inf)
        heights[np.argsort(heights)[dimensions:]] = np.inf  # the vacuum lies along the longest
        while len(atoms) * counts.prod() < fewest:
            counts[np.argmin(heights * counts)] += 1
    return atoms.repeat(counts)


def is_bulk(atoms: Atoms) -> bool:
    """Whether it has a cell with no vacuum, which a pressure can set."""
    return pieces(atoms)[1] == 3


def is_alloy(atoms: Atoms) -> bool:
    """Of metals alone, whose atoms change places far too slowly for a short run to see."""
    lattices = {(reference_states[z] or {}).get("symmetry") for z in atoms.numbers}
    return len(set(atoms.numbers)) > 1 and lattices <= {"fcc", "bcc", "hcp"}


def least_gap(atoms: Atoms) -> float:
    """The shortest distance, in sums of the two covalent radii."""
    return closeness(atoms, *find_pairs(atoms, NEAR))


def strain(atoms: Atoms, cell: np.ndarray, logarithm: np.ndarray) -> None:
    """Give the atoms this cell, deformed by a symmetric [3, 3]."""
    atoms.set_cell(cell @ expm(logarithm), scale_atoms=True)


def rattled(start: Atoms, rng: np.random.Generator) -> Atoms:
    """From hardly disturbed to far from it, since a crystal's stiffness needs the first."""
    atoms, size = start.copy(), rng.random()
    if is_alloy(start) and rng.random() < 0.5:
        atoms.numbers = rng.permutation(atoms.numbers)
    if is_bulk(start):
        shear = rng.uniform(-SHEAR, SHEAR, (3, 3)) * rng.random()
        strain(
            atoms, start.cell.array, rng.uniform(-STRETCH, STRETCH) * np.eye(3) + shear + shear.T
        )
    shortest = np.linalg.norm(find_pairs(start, NEAR)[1], axis=1).min()
    moves = RATTLE * size * shortest * rng.normal(size=(len(atoms), 3))
    least, positions = 0.7 * least_gap(atoms), atoms.get_positions()
    atoms.positions = positions + moves
    while least_gap(atoms) < least:
        moves *= 0.8
        atoms.positions = positions + moves
    return atoms
