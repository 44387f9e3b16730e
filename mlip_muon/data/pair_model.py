"""A pair potential fitted to forces alone: crude, but enough to see if other labels agree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from scipy import sparse

from mlip_muon.data.neighbours import stress_volume

CUTOFF, TAPER = 5.0, 1.0  # Å
# Cubic splines in the logarithm of distance over covalent bond length, from 0.4 to 4.
FIRST, SPACING, SPLINES = np.log(0.4), 0.09, 29
OWN = 4  # elements that have functions of their own; all others share one set
SIZE = (OWN + 1) * (OWN + 2) // 2 * SPLINES
RIDGE = 1e-5
_CUBIC = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
_VOIGT = [0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]


class Terms(NamedTuple):
    """What each of the potential's `SIZE` coefficients adds to a frame."""

    energy: np.ndarray  # [SIZE], per atom
    stress: np.ndarray  # [6, SIZE]
    forces: sparse.csr_matrix  # [3 atoms, SIZE]
    stiffness: np.ndarray  # [SIZE]: curvature × length⁴, the mean over each atom's shortest bond
    repulsion: np.ndarray  # [atoms, 3]: the forces of a plain, steep repulsion, of no set size
    closeness: float  # of the nearest pair, in sums of covalent radii


def terms_of(atoms: Atoms, pairs: np.ndarray, vectors: np.ndarray, own: Sequence[int]) -> Terms:
    """The pairs are those within `CUTOFF`. `own` has up to `OWN` atomic numbers."""
    lengths, count = np.linalg.norm(vectors, axis=1), len(pairs)
    relative = lengths / covalent_radii[atoms.numbers][pairs].sum(1)
    ranks = np.full(len(covalent_radii), len(own))
    ranks[list(own)] = range(len(own))
    low, high = np.sort(ranks[atoms.numbers][pairs], axis=1).T
    exact = (np.log(relative) - FIRST) / SPACING
    place = exact.clip(0, SPLINES - 3 - 1e-9)
    columns = ((high * (high + 1) // 2 + low) * SPLINES + place.astype(int))[:, None] + np.arange(4)
    powers, rate = np.vander(place % 1, 4, True), ((place == exact) / SPACING / lengths)[:, None]
    splines = powers @ _CUBIC
    slopes = powers[:, :3] * [1, 2, 3] @ _CUBIC[1:] * rate
    curvatures = powers[:, :2] * [2, 6] @ _CUBIC[2:] * rate**2 - slopes / lengths[:, None]
    t = ((CUTOFF - lengths) / TAPER).clip(0, 1)[:, None]
    taper, fall = t * t * (3 - 2 * t), 6 * t * (t - 1) / TAPER

    def matrix(values: np.ndarray) -> sparse.csr_matrix:
        starts = 4 * np.arange(count + 1)
        return sparse.csr_matrix((values.ravel(), columns.ravel(), starts), (count, SIZE))

    # A pair whose energy rises with its length pulls its first atom towards its second.
    directions = vectors / lengths[:, None]
    rows = (3 * pairs[:, :, None] + np.arange(3)).ravel()
    pulls = np.stack([directions, -directions], 1).ravel()
    pull = sparse.csc_matrix((pulls, rows, 6 * np.arange(count + 1)), (3 * len(atoms), count))
    derivative = matrix(slopes * taper + splines * fall)
    strains = vectors[:, _VOIGT[0]] * directions[:, _VOIGT[1]] / stress_volume(atoms)
    shortest = np.full(len(atoms), np.inf)
    np.minimum.at(shortest, pairs.ravel(), relative.repeat(2))
    is_bond = (relative <= shortest[pairs].max(1)) & (lengths < CUTOFF - TAPER)
    return Terms(
        matrix(splines * taper).T @ np.full(count, 1 / len(atoms)),
        (derivative.T @ strains).T,
        pull.tocsr() @ derivative,
        matrix(curvatures).T @ (is_bond * lengths**4 / max(is_bond.sum(), 1)),
        (pull @ -(relative**-7 * taper[:, 0])).reshape(-1, 3),
        relative.min(),
    )


class Fit(NamedTuple):
    coefficients: np.ndarray  # [SIZE]
    quality: float = 0.0  # the share of the forces' variance that it would predict anew
    stiffness: float = 0.0  # of a typical frame's bonds, in eV Å²
    error: float = np.inf  # the standard error of that


def fit(terms: Sequence[Terms], forces: Sequence[np.ndarray]) -> Fit:
    sizes = np.array([np.sqrt(np.square(x).mean()) for x in forces])
    weights = 1 / np.maximum(sizes, np.median(sizes) or 1)  # so that no wild frame decides
    gram, moments, total = np.zeros((SIZE, SIZE)), np.zeros(SIZE), 1e-300
    for each, labels, weight in zip(terms, forces, weights, strict=True):
        used = np.unique(each.forces.indices)
        design, target = each.forces[:, used].toarray() * weight, labels.ravel() * weight
        gram[np.ix_(used, used)] += design.T @ design
        moments[used] += target @ design
        total += target @ target
    used, coefficients = np.flatnonzero(gram.diagonal() > 1e-12), np.zeros(SIZE)
    if not len(used):
        return Fit(coefficients)
    gram = gram[np.ix_(used, used)]
    inverse = np.linalg.inv(gram + RIDGE * gram.diagonal().mean() * np.eye(len(used)))
    coefficients[used] = found = inverse @ moments[used]
    left = 1 - (2 * found @ moments[used] - found @ gram @ found) / total
    # Generalised cross-validation. Forces sum to zero, and a molecule's have no torque.
    equations = sum(max(x.size - 6, 1) for x in forces)
    if (free := 1 - (inverse * gram).sum() / equations) < 0.3:
        return Fit(coefficients)
    left = max(left, 0) / free**2
    bonds = np.array([x.stiffness[used] for x in terms])
    errors = np.sqrt(np.abs((bonds @ inverse * bonds).sum(1)) * left * total / equations)
    return Fit(coefficients, 1 - left, float(np.median(bonds @ found)), float(np.median(errors)))
