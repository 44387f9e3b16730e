"""Choose which sizes of block share a padded batch."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple

import torch

Size = tuple[int, ...]  # rows ≤ cols, and then anything that `kind` may look at


class CostModel(NamedTuple):
    overhead: float  # multiply-adds that take as long as launching one bucket's kernels
    most: int  # buckets


CPU_COSTS = CostModel(overhead=1e6, most=12)
GPU_COSTS = CostModel(overhead=1e9, most=4)
MOST_PADDING = 4  # padded entries for each real one, unless the limit on buckets forces more


def costs_on(device: torch.device) -> CostModel:
    return CPU_COSTS if device.type == "cpu" else GPU_COSTS


def bound(sizes: Sequence[Size]) -> Size:
    return max(size[0] for size in sizes), max(size[1] for size in sizes)


def _work(sizes: Sequence[Size]) -> float:
    """Multiply-adds of one padded matrix; moving an entry about is counted as 100."""
    rows, cols = bound(sizes)
    return rows * cols * 100 + rows**2 * min(10 * cols + 5 * rows, 4 * cols + 14 * rows)


def cluster(
    counts: Counter[Size], costs: CostModel, kind: Callable[[Size], object]
) -> list[list[Size]]:
    """Merge sizes of one kind while the padding costs less than the launches it saves.

    The saving is weighed for one matrix of each size, so that more layers give no more kernels.
    """

    def extra(a: list[Size], b: list[Size], weight: Callable[[Size], int]) -> float:
        return sum(sum(map(weight, part)) * (_work(a + b) - _work(part)) for part in (a, b))

    def compact(sizes: list[Size]) -> bool:
        rows, cols = bound(sizes)
        return sum(counts[s] * (rows * cols - MOST_PADDING * s[0] * s[1]) for s in sizes) <= 0

    clusters = [[size] for size in sorted(counts)]
    while True:
        pairs = [(a, b) for a, b in combinations(clusters, 2) if kind(a[0]) == kind(b[0])]
        offers = [(extra(a, b, lambda _: 1), a, b) for a, b in pairs if compact(a + b)]
        if not offers or min(offers)[0] > costs.overhead:
            if len(clusters) <= costs.most or not pairs:
                return clusters
            offers = [(extra(a, b, counts.__getitem__), a, b) for a, b in pairs]
        _, a, b = min(offers)
        clusters = [c for c in clusters if c not in (a, b)] + [a + b]
