"""Neighbour lists, from vesin."""

import numpy as np
import torch
import vesin
from ase import Atoms
from ase.data import covalent_radii
from ase.geometry import complete_cell, minkowski_reduce

from mlip_muon.data.graph import Graph
from mlip_muon.data.limits import CLOSEST, check_edge_count
from mlip_muon.errors import InputError


def make_graph(atoms: Atoms, cutoff: float) -> Graph:
    """One frame's graph, with `cutoff` in Å."""
    check_geometry(atoms)
    return graph_of(atoms, *find_pairs(atoms, cutoff))


def graph_of(atoms: Atoms, pairs: np.ndarray, vectors: np.ndarray) -> Graph:
    return Graph(
        torch.tensor(atoms.numbers, dtype=torch.int64),
        torch.zeros(len(atoms), dtype=torch.int64),
        torch.from_numpy(pairs),
        torch.from_numpy(vectors),
        torch.tensor([stress_volume(atoms)], dtype=torch.float64),
    )


def stress_volume(atoms: Atoms) -> float:
    """In Å³. Infinite for a frame that has no stress: one without periodicity or a full cell."""
    volume = abs(np.linalg.det(atoms.cell.array))
    return volume if atoms.pbc.any() and volume > 0 else np.inf


def check_geometry(atoms: Atoms) -> None:
    if not (np.abs(atoms.positions).max(initial=0) < 1e8 and np.abs(atoms.cell).max() < 1e8):
        raise InputError("its positions or cell hold NaN or a huge number. Correct or remove it.")
    periodic = atoms.cell.array[atoms.pbc]
    if len(periodic) and np.linalg.matrix_rank(periodic, tol=1e-6) < len(periodic):
        raise InputError(
            "it is periodic, but has no cell in each periodic direction. Give it a Lattice, or "
            'pbc="F F F".'
        )


def _box(atoms: Atoms) -> np.ndarray:
    """A full cell of the same lattice, no more skewed than it must be."""
    box = complete_cell(atoms.cell.array * atoms.pbc[:, None])
    if np.linalg.norm(box, axis=1).prod() > 2 * abs(np.linalg.det(box)):
        box = np.array(minkowski_reduce(box, atoms.pbc)[0])
    return box


def find_pairs(atoms: Atoms, cutoff: float) -> tuple[np.ndarray, np.ndarray]:
    """Each pair within the cutoff once, as indices [pairs, 2] and vectors [pairs, 3] in Å."""
    search = vesin.NeighborList(cutoff=cutoff, full_list=False, n_threads=1)
    pairs, vectors = search.compute(atoms.positions, _box(atoms), atoms.pbc, "PD")
    return pairs.astype(np.int64), vectors


def checked_pairs(atoms: Atoms, cutoff: float) -> tuple[np.ndarray, np.ndarray]:
    """`find_pairs`, for a frame within the limit on edges and with no overlapping atoms."""
    check_edge_count(_rough_edges(atoms, cutoff), cutoff)
    pairs, vectors = find_pairs(atoms, cutoff)
    check_edge_count(2 * len(pairs), cutoff)
    lengths = np.linalg.norm(vectors, axis=1)
    if len(pairs) and lengths.min() < CLOSEST:
        first, second = pairs[lengths.argmin()] + 1
        raise InputError(
            f"atoms {first} and {second} overlap, {lengths.min():.3g} Å apart. Remove the "
            "duplicate atom or the frame. If lengths are in nm, give --length-unit."
        )
    return pairs, vectors


def closeness(atoms: Atoms, pairs: np.ndarray, vectors: np.ndarray) -> float:
    """The least distance of these pairs, in sums of the two covalent radii."""
    bonds = covalent_radii[atoms.numbers][pairs].sum(1)
    return float((np.linalg.norm(vectors, axis=1) / bonds).min(initial=np.inf))


def _rough_edges(atoms: Atoms, cutoff: float) -> float:
    """A low estimate that takes no memory: atoms in one bin of the cutoff's size, and images."""
    box = _box(atoms)
    inverse = np.linalg.inv(box)
    heights = 1 / np.linalg.norm(inverse, axis=0)
    images = np.prod(np.maximum(1, cutoff / heights[atoms.pbc]))
    if len(atoms) ** 2 * images < 1e5:
        return 0.0
    scaled = atoms.positions @ inverse
    scaled[:, atoms.pbc] %= 1
    _, counts = np.unique(np.floor(scaled * heights / cutoff), axis=0, return_counts=True)
    return float(np.square(counts).sum() * images)
