"""Choose frames: a few to stand for all, or the uncertain ones that are unlike each other."""

from collections.abc import Sequence

import numpy as np
from ase import Atoms


def sample(frames: Sequence[Atoms], count: int, seed: int) -> tuple[list[int], set[int]]:
    """The indices of up to `count` random frames, and the atomic numbers in all.

    A rare element's first few frames come before the others, so that none is missed.
    """
    order, seen = np.random.default_rng(seed).permutation(len(frames)), dict[int, int]()
    ranks = []
    for index in order.tolist():
        numbers = np.unique(frames[index].numbers).tolist()
        seen |= {z: seen.get(z, 0) + 1 for z in numbers}
        ranks.append(min([4, *(seen[z] for z in numbers)]))
    return order[np.argsort(ranks, kind="stable")[:count]].tolist(), set(seen)


def signature(changes: np.ndarray) -> np.ndarray:
    """[draws, atoms, 3] -> a unit vector that says which draws move the forces, and together.

    It is the frame's Gauss–Newton matrix between the draws, so frames that would teach the same
    have the same, however their atoms are turned or ordered.
    """
    matrix = np.einsum("dix,eix->de", changes, changes)
    return matrix.ravel() / max(float(np.linalg.norm(matrix)), 1e-300)


def most_useful(sizes: np.ndarray, signatures: np.ndarray, count: int) -> list[int]:
    """Again and again, the frame with the greatest size times distance from those chosen."""
    chosen: list[int] = []
    distances = np.full(len(sizes), 2.0)
    for _ in range(count):
        scores = sizes * distances
        scores[chosen] = -1
        chosen.append(int(scores.argmax()))
        distances = np.minimum(
            distances, np.linalg.norm(signatures - signatures[chosen[-1]], axis=1)
        )
    return chosen
