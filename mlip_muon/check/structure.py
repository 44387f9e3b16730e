"""From a user's structure to a whole molecule, or to a crystal's primitive cell."""

from collections import deque
from os import PathLike

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from mlip_muon.check.lattice import standardized
from mlip_muon.data.neighbours import check_geometry, closeness, find_pairs
from mlip_muon.data.sources import structures
from mlip_muon.errors import InputError, located

MOST_ATOMS = 2000  # as given, and in a supercell
MOST_DISPLACED = 200  # each costs six force evaluations
VACUUM = 3.2  # Å beyond two covalent radii: more than lies between layers or molecules of a solid


def prepared(source: Atoms | str | PathLike[str]) -> tuple[Atoms, list[str]]:
    """A copy that is periodic in all directions or in none, and notes on what was changed."""
    if isinstance(source, Atoms):
        return _prepared(source, "the structure", [])
    ((count, last),) = deque(enumerate(structures(source), start=1), maxlen=1)
    notes = [f"The file has {count} frames, and this is the last."] if count > 1 else []
    return _prepared(last.atoms, last.origin, notes)


def _prepared(given: Atoms, where: str, notes: list[str]) -> tuple[Atoms, list[str]]:
    atoms = given.copy()
    if atoms.constraints:
        notes.append("Its constraints were dropped: every atom is free.")
        atoms.set_constraint()
    atoms.set_array("momenta", None)
    with located(where):
        check_sites(atoms)
        count, dimensions, positions = pieces(atoms)
        if dimensions == 3:
            atoms = standardized(atoms)[0]
        elif dimensions:
            raise InputError(
                f"it is a {'wire' if dimensions == 1 else 'slab'}, which has no bulk modulus or "
                "elastic constants. Give the bulk crystal, periodic in three directions and with "
                "no vacuum, or a molecule."
            )
        elif count > 1 or len(atoms) == 1:
            what = f"{count} pieces with vacuum between them" if count > 1 else "a lone atom"
            raise InputError(f"it is {what}. Give one molecule, or a crystal with its cell, in Å.")
        else:
            if atoms.pbc.any():
                notes.append("Vacuum surrounds it, so it was taken out of its periodic box.")
            atoms.positions, atoms.pbc, atoms.cell = positions, False, np.zeros(3)
            atoms.center(vacuum=10)  # some calculators need a cell
        if len(atoms) > MOST_DISPLACED:
            raise InputError(
                f"{'its primitive cell' if dimensions else 'it'} has {len(atoms)} atoms, over the "
                f"limit of {MOST_DISPLACED}. Give a smaller molecule, or a smaller or perfect cell."
            )
    return atoms, notes


def check_sites(atoms: Atoms) -> None:
    if not len(atoms):
        raise InputError("it has no atoms. Give a crystal or a molecule.")
    if len(atoms) > MOST_ATOMS:
        raise InputError(
            f"it has {len(atoms):,} atoms, over the limit of {MOST_ATOMS:,}. Give one unit cell."
        )
    # ASE fills such a site with its commonest element. CIF has the first form, and PDB the second.
    sites = atoms.info.get("occupancy")
    shares = [x for site in sites.values() for x in site.values()] if type(sites) is dict else []
    for share in [*shares, *atoms.arrays.get("occupancy", [])]:
        if not isinstance(share, str) and 0 < share < 0.99:  # CIF writes an unknown one as ?
            raise InputError(
                f"a site has a partial occupancy of {share:g}, and a potential needs whole atoms. "
                "Give an ordered cell, with one atom or none on each site."
            )
    check_geometry(atoms)
    periodic = atoms.cell.array[atoms.pbc]
    if atoms.pbc.any() and np.linalg.det(periodic @ periodic.T) <= 1.01:
        raise InputError(
            "its cell is too small for one atom. Give it in Å, or none for a molecule."
        )
    pairs, vectors = find_pairs(atoms, 2.0)
    if closeness(atoms, pairs, vectors) < 0.4:
        raise InputError(
            f"atoms overlap, down to {np.linalg.norm(vectors, axis=1).min():.3g} Å apart. Remove "
            "any duplicate atom, and give lengths in Å."
        )


def pieces(atoms: Atoms) -> tuple[int, int, np.ndarray]:
    """How many pieces vacuum separates, and in how many dimensions they are endless.

    Also positions [atoms, 3] in which the cell's faces cut no molecule.
    """
    radii = covalent_radii[atoms.numbers]
    pairs, vectors = find_pairs(atoms, 2 * radii.max() + VACUUM)
    near = np.linalg.norm(vectors, axis=1) < radii[pairs].sum(1) + VACUUM
    first, second = np.concatenate([pairs[near], pairs[near, ::-1]]).T
    vectors = np.concatenate([vectors[near], -vectors[near]])
    positions, placed, count = atoms.get_positions(), np.zeros(len(atoms), bool), 0
    while not placed.all():
        placed[placed.argmin()], count = True, count + 1
        while (outward := placed[first] & ~placed[second]).any():
            positions[second[outward]] = positions[first[outward]] + vectors[outward]
            placed[second[outward]] = True
    # A contact that these positions do not close leads to a periodic image.
    translations = positions[first] + vectors - positions[second]
    return count, int(np.linalg.matrix_rank(translations.T @ translations, tol=0.01)), positions
