"""A neighbour list that lasts for many steps of a simulation."""

import numpy as np
from ase import Atoms

from mlip_muon.data.neighbours import check_geometry, find_pairs


class SkinList:
    """Searches to `cutoff + skin`, and again only when an unlisted pair could be in range."""

    def __init__(self, cutoff: float, skin: float) -> None:
        self.cutoff, self.skin, self.searches = cutoff, skin, 0
        self._atoms: Atoms | None = None

    def __call__(self, atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
        """The pairs within the cutoff [pairs, 2], and their vectors [pairs, 3] in Å."""
        check_geometry(atoms)
        change = self._change(atoms)
        if change is None:
            self._atoms, self.searches = (
                Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc),
                self.searches + 1,
            )
            self._pairs, self._vectors = find_pairs(atoms, self.cutoff + self.skin)
            vectors = self._vectors
        else:
            strain, moves = change
            vectors = self._vectors @ strain + moves[self._pairs[:, 1]] - moves[self._pairs[:, 0]]
        near = np.einsum("ij,ij->i", vectors, vectors) < self.cutoff**2
        return self._pairs[near], vectors[near]

    def _change(self, atoms: Atoms) -> tuple[np.ndarray, np.ndarray] | None:
        """The cell's deformation and each atom's further move, if the list still holds."""
        old = self._atoms
        if old is None or len(old) != len(atoms) or (old.pbc != atoms.pbc).any():
            return None
        before, now = old.cell.array[old.pbc], atoms.cell.array[atoms.pbc]
        strain = np.eye(3) + np.linalg.pinv(before) @ (now - before)
        moves = atoms.positions - old.positions @ strain
        shrink = np.linalg.svd(strain, compute_uv=False).min()
        reach = shrink * (self.cutoff + self.skin) - 2 * np.linalg.norm(moves, axis=1).max(
            initial=0
        )
        return (strain, moves) if reach >= self.cutoff else None
