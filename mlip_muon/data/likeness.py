"""Which frames are nearly the same: copies, and neighbours in a trajectory."""

from collections import deque
from functools import lru_cache

import numpy as np
from ase import Atoms

WAVES = np.arange(2.0, 10.0)  # 1/Å
PROJECTIONS = 32
# What is kept of each frame to compare it by.
SKETCH = np.dtype(
    [
        ("distances", "f4", len(WAVES)),  # changes about as the distances do, in Å
        ("forces", "f4", PROJECTIONS),  # a random projection, which keeps angles; NaN with none
        ("moved", "f4", 2),  # Å, since the frame before and since `LAG` frames before
    ]
)
COPY = 0.003  # Å; more than rounding the positions does
STEP, LAG = 0.15, 4  # Å: the most that atoms move between neighbouring frames; frames
ONWARD = 0.7  # In a trajectory, one step is under this share of `LAG` steps. Else they are equal.
ALIKE, CHANCE = 0.7, 0.02  # the least cosine of two frames' forces; links by chance, for a frame
RESTING = 0.01  # eV/Å, below which forces tell no frames apart
WINDOW, NEARBY = 10_000, 30  # frames on either side in which like forces are looked for


@lru_cache(16)
def _projection(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((size, PROJECTIONS), np.float32)


class Sketcher:
    """Takes the frames in the order of their files."""

    def __init__(self, cutoff: float) -> None:
        self._cutoff = cutoff
        self._recent: deque[Atoms] = deque(maxlen=LAG)

    def sketch(
        self, atoms: Atoms, pairs: np.ndarray, lengths: np.ndarray, forces: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """`lengths` are those of the `pairs` in Å. Turning or reordering changes no `distances`."""
        phases = np.sqrt(atoms.numbers)[pairs].sum(1)
        waves = np.sin((np.outer(WAVES, lengths) + phases).astype(np.float32))
        weights = np.square(1 - np.square(lengths / self._cutoff))
        distances = waves @ weights / (np.linalg.norm(weights) or 1) / WAVES / len(WAVES) ** 0.5
        is_resting = np.square(forces).mean() < RESTING**2
        projected = forces.ravel() @ _projection(forces.size) * (np.nan if is_resting else 1)
        if self._recent and not np.array_equal(self._recent[-1].numbers, atoms.numbers):
            self._recent.clear()
        moved = [_moved(self._recent[k], atoms) if self._recent else np.nan for k in (-1, 0)]
        self._recent.append(atoms)
        return distances, projected, np.array(moved)


def _moved(before: Atoms, atoms: Atoms) -> float:
    """The root mean square displacement in Å, without that of the whole or through a wall."""
    steps = atoms.positions - before.positions
    if atoms.pbc.any():
        cell = atoms.cell.complete().array
        steps -= (np.round(steps @ np.linalg.inv(cell)) * atoms.pbc) @ cell
    return float(np.sqrt(steps.var(0).sum()))


class Likeness:
    """For each frame, those that it would flatter if they were trained on."""

    def __init__(self, sketches: np.ndarray, formulas: np.ndarray, atoms: np.ndarray) -> None:
        from scipy.spatial import KDTree  # slow to import
        from scipy.special import betaincinv

        self._formulas, self._tree = formulas, KDTree(sketches["distances"])
        self._forces = np.ascontiguousarray(sketches["forces"])
        self._squares = np.square(self._forces).sum(1)
        step, far = sketches["moved"].T
        far = np.fmax(far, np.roll(far, -2))  # the first frames have too few before them
        self._follows = np.append((step < STEP) & (step < ONWARD * far), False)
        # Independent frames of few atoms have like forces by chance, and flatter nothing.
        # The stiffest third of the modes makes up most of the forces.
        modes = np.clip(atoms, 2, PROJECTIONS // 2)
        share = np.minimum(2 * CHANCE / np.minimum(np.bincount(formulas)[formulas], WINDOW), 1)
        self._cosines = np.maximum(np.sqrt(1 - betaincinv((modes - 1) / 2, 0.5, share)), ALIKE)

    def copies(self, index: int) -> np.ndarray:
        """With the frame itself."""
        found = np.array(self._tree.query_ball_point(self._tree.data[index], COPY))
        return found[self._formulas[found] == self._formulas[index]]

    def chained(self, index: int) -> np.ndarray:
        """Its copies, and the frames beside it in a trajectory."""
        beside = np.array([index - 1, index + 1])[self._follows[index : index + 2]]
        return np.union1d(self.copies(index), beside)

    def alike(self, index: int) -> np.ndarray:
        """Those, and the frames of nearly the same forces, wherever they stand."""
        near = slice(max(index - WINDOW, 0), index + WINDOW)
        squares = self._squares[near] + self._squares[index]
        cosines = np.full(len(squares), self._cosines[index], np.float32)
        if self._follows[index : index + 2].any():  # nearby in a trajectory, nothing is chance
            cosines[max(index - NEARBY - near.start, 0) : index + NEARBY - near.start] = ALIKE
        is_alike = 2 * (self._forces[near] @ self._forces[index]) > cosines * squares
        is_alike &= self._formulas[near] == self._formulas[index]
        return np.union1d(self.chained(index), near.start + np.flatnonzero(is_alike))
