"""How unlike the training frames' an atom's surroundings are, from the geometry alone.

The spread of a force misses two things. Symmetry makes it zero in any perfect crystal, known or
not. And small changes of the weights say little of a network far from its data.
"""

from collections.abc import Sequence
from math import factorial
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols
from scipy.sparse import csr_array
from scipy.special import lpmv

from mlip_muon.data.neighbours import find_pairs

# Stored error bars depend on these.
RANGE = 5.0  # Å
SHELLS, CHANNELS, DEGREE = 12, 4, 6  # degree 6 tells close packing from a liquid
FEATURES = SHELLS * CHANNELS + SHELLS // 3 * DEGREE

RIDGE = 0.02  # of a neighbour: smaller differences do not count
FOLDS = 5
FEW_ATOMS = 5  # an element with fewer takes mostly the covariance of all


class Neighbourhood:
    """The atoms within `RANGE` of each atom of a structure."""

    def __init__(self, atoms: Atoms) -> None:
        pairs, vectors = find_pairs(atoms, RANGE)
        self.numbers = atoms.numbers.copy()
        centres, self._neighbours = np.concatenate([pairs, pairs[:, ::-1]]).T
        self._vectors = np.concatenate([vectors, -vectors])
        self._lengths = np.linalg.norm(self._vectors, axis=1).clip(min=1e-9)
        weights, edges = np.cos(np.pi / 2 * self._lengths / RANGE) ** 2, np.arange(len(centres))
        self._sums = csr_array((weights, (centres, edges)), (len(atoms), len(edges)))

    def rms(self, values: np.ndarray) -> np.ndarray:
        """[atoms] -> [atoms]: over each atom and its neighbours, of which the near count most."""
        total = values**2 + self._sums @ values[self._neighbours] ** 2
        return np.sqrt(total / (1 + self._sums.sum(1)))

    def features(self, channels: np.ndarray) -> np.ndarray:
        """[atoms, FEATURES]: the neighbours in each shell, by channel, and their bond order.

        `channels` has one for each atomic number. Bond order is Steinhardt's, for every third
        shell, and not divided by the number of neighbours.
        """
        places = self._lengths[:, None] * SHELLS / RANGE - np.arange(1, SHELLS + 1)
        shells, kinds = np.exp(-(places**2) / 2), channels[self.numbers[self._neighbours], None]
        found = [self._sums @ (shells * (kinds == k)) for k in range(CHANNELS)]
        x, y, z = self._vectors.T
        cosines, angles = (z / self._lengths).clip(-1, 1), np.arctan2(y, x)
        for degree in range(1, DEGREE + 1):
            power = np.zeros((len(self.numbers), SHELLS // 3))
            for m in range(degree + 1):
                harmonic = lpmv(m, degree, cosines) * np.exp(1j * m * angles)
                weight = (1 + (m > 0)) * factorial(degree - m) / factorial(degree + m)
                power += weight * np.abs(self._sums @ (shells[:, 2::3] * harmonic[:, None])) ** 2
            found.append(np.sqrt(power))
        return np.concatenate(found, 1)


class Surroundings(NamedTuple):
    """The mean and covariance of each element's features in the training frames."""

    elements: np.ndarray  # [elements] atomic numbers, in order
    means: np.ndarray  # [elements, FEATURES]
    whiteners: np.ndarray  # [elements, FEATURES, FEATURES]: to a length of 1 at the data's edge

    def distances(self, around: Neighbourhood, features: np.ndarray | None = None) -> np.ndarray:
        """[atoms]: Mahalanobis's. A force also depends on the neighbours, so theirs count too."""
        features = around.features(_channels(self.elements)) if features is None else features
        found = np.zeros(len(features))  # nothing is known of an element that no frame had
        for k in np.flatnonzero(np.isin(self.elements, around.numbers)):
            its = around.numbers == self.elements[k]
            found[its] = np.linalg.norm((features[its] - self.means[k]) @ self.whiteners[k], axis=1)
        return around.rms(found)


def edge(distances: Sequence[np.ndarray], share: float) -> float:
    """Of [atoms] for each frame: what no atom passes in this `share` of the frames; at least 1."""
    return max(float(np.quantile([x.max() for x in distances], share)), 1.0)


def fit(frames: Sequence[Atoms]) -> Surroundings:
    """The edge comes from frames that the covariance has not seen, as a new frame is."""
    elements = np.unique(np.concatenate([atoms.numbers for atoms in frames]))
    features = [Neighbourhood(atoms).features(_channels(elements)) for atoms in frames]
    unseen, folds = [], np.arange(len(frames)) % FOLDS
    for fold in np.unique(folds):
        others = np.flatnonzero(folds != fold).tolist() if len(frames) > 1 else [0]
        part = _gaussians([frames[k].numbers for k in others], [features[k] for k in others])
        for k in np.flatnonzero(folds == fold).tolist():
            unseen.append(part.distances(Neighbourhood(frames[k]), features[k]))
    whole = _gaussians([atoms.numbers for atoms in frames], features)
    return whole._replace(whiteners=whole.whiteners / np.float32(edge(unseen, 0.99)))


def _channels(elements: np.ndarray) -> np.ndarray:
    """[atomic numbers]. Past four elements, some share one."""
    return np.searchsorted(elements, np.arange(len(chemical_symbols))) % CHANNELS


def _gaussians(numbers: list[np.ndarray], features: list[np.ndarray]) -> Surroundings:
    elements, which, counts = np.unique(
        np.concatenate(numbers), return_inverse=True, return_counts=True
    )
    rows = np.concatenate(features)
    means = np.stack([rows[which == k].mean(0) for k in range(len(elements))])
    rows -= means[which]
    sums = np.stack([rows[which == k].T @ rows[which == k] for k in range(len(elements))])
    share = (1 / (1 + (counts / FEW_ATOMS) ** 2))[:, None, None]
    covariances = (1 - share) * sums / counts[:, None, None] + share * sums.sum(0) / len(rows)
    whiteners = np.linalg.cholesky(np.linalg.inv(covariances + RIDGE**2 * np.eye(FEATURES)))
    return Surroundings(elements, means, whiteners.astype(np.float32))
