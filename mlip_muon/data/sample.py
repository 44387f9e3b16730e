"""Some frames of each file, with what a pair potential needs to predict their labels."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from mlip_muon.data import pair_model
from mlip_muon.data.dataset import Dataset
from mlip_muon.data.neighbours import checked_pairs
from mlip_muon.errors import InputError

FRAMES, FEWEST = 400, 8  # in all, and at least of each file
ATOMS, LARGEST = 40_000, 2000  # in all, and in a frame
NEIGHBOURS = 3
WEAK = 0.2  # of a file's usual forces. Weaker ones are of frames at rest, which tell little.


@dataclass
class Sample:
    dataset: Dataset
    indices: np.ndarray  # into the data set
    terms: list[pair_model.Terms]
    forces: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.indices)

    def part(self, chosen: np.ndarray | slice) -> "Sample":
        places = np.arange(len(self))[chosen]
        terms, forces = ([x[k] for k in places] for x in (self.terms, self.forces))
        return Sample(self.dataset, self.indices[places], terms, forces)

    @property
    def origins(self) -> np.ndarray:
        return np.array([self.dataset.origins[k] for k in self.indices])

    @property
    def records(self) -> np.ndarray:
        return self.dataset.records[self.indices]

    def fit(self) -> pair_model.Fit:
        return pair_model.fit(self.terms, self.forces)

    def formulas(self, reduced: bool = False) -> list[np.ndarray]:
        """The places of each formula's frames."""
        counts = self.dataset.composition[self.indices]
        counts = counts // np.gcd.reduce(counts, 1, keepdims=True) if reduced else counts
        which = np.unique(counts, axis=0, return_inverse=True)[1].ravel()
        return [np.flatnonzero(which == k) for k in np.unique(which)]

    def distances(self, places: np.ndarray) -> np.ndarray:
        """[places, places]: how unlike the frames' distributions of distances are."""
        from scipy.spatial.distance import pdist, squareform

        found = squareform(pdist([self.terms[k].energy for k in places]))
        found[found < 1e-4] = np.inf  # a frame and its copies say nothing new
        return found


def sample_of(dataset: Dataset) -> Sample:
    """Spread evenly over each file's frames that have forces."""
    rows, files = dataset.records, defaultdict(list)
    is_fit = (rows["forces_squared"] > 0) & (rows["atoms"] > 1) & (rows["atoms"] <= LARGEST)
    for index in np.flatnonzero(is_fit).tolist():
        files[dataset.origins[index]].append(index)
    indices: list[int] = []
    for its in map(np.array, files.values()):
        squares = rows["forces_squared"][its] / rows["atoms"][its]
        its = its[squares >= WEAK**2 * np.quantile(squares, 0.75, method="lower")]
        count = max(min(FRAMES, ATOMS / rows["atoms"][its].mean()) // len(files), FEWEST)
        indices += its[np.unique(np.linspace(0, len(its) - 1, int(count)).astype(int))].tolist()
    if len(indices) > 10 * FRAMES:  # very many files
        indices = indices[:: len(indices) // (5 * FRAMES)]
    own = np.argsort(-dataset.composition[indices].sum(0), kind="stable")[: pair_model.OWN].tolist()
    terms = {}
    for index in indices:
        atoms = dataset.structure(index)
        try:
            pairs, vectors = checked_pairs(atoms, pair_model.CUTOFF)
        except InputError:  # it is within the limit on edges only at a shorter cutoff
            continue
        if len(pairs):
            terms[index] = pair_model.terms_of(atoms, pairs, vectors, own)
    forces = [dataset.forces(index).astype(float) for index in terms]
    return Sample(dataset, np.array([*terms], int), [*terms.values()], forces)
