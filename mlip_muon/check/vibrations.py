"""Harmonic frequencies from finite differences of forces."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import BaseCalculator
from ase.geometry import find_mic, minkowski_reduce
from scipy.linalg import null_space
from tqdm import tqdm

from mlip_muon.check.evaluation import evaluate

DISPLACEMENT = 0.01  # Å
THZ = 1000 * units.fs / (2 * np.pi)  # of an angular frequency in ASE's units
WAVENUMBER = 1e10 / units._c  # cm⁻¹ in one THz
NOISE = 0.3  # THz; finite differences can make a free rotation this imaginary
PATH_POINTS = 200


@dataclass(frozen=True)
class Bands:
    """Interpolated between the wavevectors that fit the supercell."""

    distances: np.ndarray  # [points] along the path, in 1/Å
    frequencies: np.ndarray  # [points, 3 × atoms] in THz
    ticks: np.ndarray  # the distances of the special points
    labels: list[str]


@dataclass(frozen=True)
class Vibrations:
    """Imaginary frequencies are negative. Translations and a molecule's rotations are left out."""

    frequencies: np.ndarray  # rising, in THz; of a crystal, at all wavevectors of the supercell
    repeats: np.ndarray | None = None  # [3]: the supercell, in primitive cells
    wavevector: np.ndarray | None = None  # [3]: the lowest's, in the conventional reciprocal cell
    bands: Bands | None = None

    @property
    def is_stable(self) -> bool:
        return bool(self.frequencies[0] > -NOISE)


def force_constants(atoms: Atoms, calculator: BaseCalculator, repeats: np.ndarray) -> np.ndarray:
    """[atoms, 3, cells, atoms, 3] in eV/Å², from the first cell to each of the supercell."""
    supercell, rows = atoms.repeat(repeats), []
    for index in tqdm([*np.ndindex(len(atoms), 3)], "displacements", leave=False, disable=None):
        ahead, behind = supercell.copy(), supercell.copy()
        ahead.positions[index] += DISPLACEMENT
        behind.positions[index] -= DISPLACEMENT
        rows.append(evaluate(behind, calculator)[1] - evaluate(ahead, calculator)[1])
    return np.reshape(rows, (len(atoms), 3, -1, len(atoms), 3)) / (2 * DISPLACEMENT)


def rigid_motions(atoms: Atoms) -> np.ndarray:
    """[3, 5 or 6, 3 × atoms]: orthonormal and weighted by mass. A crystal cannot rotate."""
    motions = [np.tile(axis, (len(atoms), 1)) for axis in np.eye(3)]
    if not atoms.pbc.any():
        moments, axes = atoms.get_moments_of_inertia(vectors=True)
        arms = atoms.positions - atoms.get_center_of_mass()
        motions += [np.cross(axis, arms) for axis in axes[moments > 0.01]]  # two, if it is linear
    weighted = (motions * np.sqrt(atoms.get_masses())[:, None]).reshape(len(motions), -1)
    return weighted / np.linalg.norm(weighted, axis=1, keepdims=True)


def normal_modes(atoms: Atoms, constants: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rising frequencies and their motions [modes, atoms, 3], of a molecule or a crystal at Γ."""
    internal = null_space(rigid_motions(atoms))
    squares, modes = np.linalg.eigh(internal.T @ _weighted(atoms, constants.sum(2)) @ internal)
    motions = (internal @ modes).T.reshape(len(squares), len(atoms), 3)
    return _frequencies(squares), motions / np.sqrt(atoms.get_masses())[:, None]


def phonons(
    atoms: Atoms, constants: np.ndarray, repeats: np.ndarray, conventional: np.ndarray
) -> Vibrations:
    """Only wavevectors that fit the supercell count: between them, a dip may be an artefact."""
    pairs, vectors, shares = _nearest_images(atoms, repeats)

    def at(wavevector: np.ndarray) -> np.ndarray:
        phases = np.zeros((len(atoms), repeats.prod(), len(atoms)), complex)
        np.add.at(phases, pairs, shares * np.exp(2j * np.pi * vectors @ wavevector))
        matrix = _weighted(atoms, np.einsum("iacjb,icj->iajb", constants, phases))
        return _frequencies(np.linalg.eigvalsh(matrix))

    reciprocal = atoms.cell.reciprocal()
    grid = find_mic([*np.ndindex(*repeats)] / repeats @ reciprocal, reciprocal)[0]
    exact = [normal_modes(atoms, constants)[0], *map(at, grid[1:])]
    lowest = grid[np.argmin([x.min(initial=np.inf).round(4) for x in exact])]
    path = atoms.cell.bandpath(npoints=PATH_POINTS)
    distances, ticks, labels = path.get_linear_kpoint_axis()
    bands = Bands(distances, np.array([at(q) for q in path.kpts @ reciprocal]), ticks, labels)
    return Vibrations(np.sort(np.concatenate(exact)), repeats, conventional @ lowest, bands)


def _nearest_images(atoms: Atoms, repeats: np.ndarray) -> tuple[tuple, np.ndarray, np.ndarray]:
    """Indices (atom, cell, atom), vectors and shares: equally near images share a constant."""
    supercell = atoms.repeat(repeats)
    box = np.array(minkowski_reduce(supercell.cell)[0])
    scaled = (supercell.positions - atoms.positions[:, None]) @ np.linalg.inv(box)
    scaled = (scaled - scaled.round()).reshape(len(atoms), -1, len(atoms), 1, 3)
    vectors = (scaled + np.array([*product((-1, 0, 1), repeat=3)])) @ box
    lengths = np.linalg.norm(vectors, axis=-1)
    nearest = lengths < lengths.min(-1, keepdims=True) + 1e-4
    pairs = np.nonzero(nearest)[:3]
    return pairs, vectors[nearest], 1 / nearest.sum(-1)[pairs]


def _weighted(atoms: Atoms, constants: np.ndarray) -> np.ndarray:
    """The dynamical matrix of [atoms, 3, atoms, 3]."""
    roots = np.sqrt(atoms.get_masses()).repeat(3)
    matrix = constants.reshape(len(roots), -1) / np.outer(roots, roots)
    return (matrix + matrix.conj().T) / 2


def _frequencies(squares: np.ndarray) -> np.ndarray:
    return THZ * np.sign(squares) * np.sqrt(np.abs(squares))
