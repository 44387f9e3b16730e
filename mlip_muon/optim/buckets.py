"""Sort matrices into a few padded batches. This is done once, before the first step."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate, combinations
from typing import NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim.blocks import Matrix, Shape, matrices
from mlip_muon.optim.plan import Entry
from mlip_muon.optim.rule import SPARE

Size = tuple[int, int]  # rows ≤ cols

# The factor on an orthogonal update, from the inputs and outputs of the map, however it is stored.
SCALES: dict[str, Callable[[int, int], float]] = {
    "adam": lambda i, o: 0.2 * max(i, o) ** 0.5,  # entries of about 0.2, like AdamW's
    "original": lambda i, o: max(1, o / i) ** 0.5,
    "spectral": lambda i, o: (o / i) ** 0.5,
    "nequip": lambda i, o: max(1, i / o) ** 0.5,  # the original rule, applied to (input, output)
    "none": lambda i, o: 1.0,
}


class CostModel(NamedTuple):
    overhead: float  # multiply-adds that take as long as launching one bucket's kernels
    most: int  # buckets


CPU_COSTS = CostModel(overhead=1e6, most=12)
GPU_COSTS = CostModel(overhead=1e9, most=4)
MOST_PADDING = 4  # padded entries for each real one, unless the limit on buckets forces more


class Member(NamedTuple):
    """`matrix.shape[0]` matrices of one parameter, which lie together in a bucket."""

    parameter: int
    order: int  # among the parameter's matrices
    matrix: Matrix
    rows: slice  # along the bucket's first axis

    @property
    def size(self) -> Size:
        return _size(self.matrix)


class Bucket(NamedTuple):
    shape: Shape
    members: list[Member]
    turned: int  # how many of its matrices, the last ones, have their columns contiguous

    def halves(self) -> tuple[Shape, Shape]:
        """The shapes of the straight and of the turned matrices, as they lie in memory."""
        count, rows, cols = self.shape
        return (count - self.turned, rows, cols), (self.turned, cols, rows)


def _is_turned(matrix: Matrix) -> bool:
    return (matrix.shape[1] > matrix.shape[2]) != matrix.pieces[0].runs_along_inputs()


def _size(matrix: Matrix) -> Size:
    return min(matrix.shape[1:]), max(matrix.shape[1:])


def _bound(sizes: Sequence[Size]) -> Size:
    return max(rows for rows, _ in sizes), max(cols for _, cols in sizes)


def _work(sizes: Sequence[Size]) -> float:
    """Multiply-adds of one padded matrix; moving an entry about is counted as 100."""
    rows, cols = _bound(sizes)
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
        rows, cols = _bound(sizes)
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


class Buckets:
    """Moves values between a flat vector of parameters and the padded batches.

    The vector ends in `SPARE` zeros, from which padding is read. Values move in contiguous runs,
    many times as fast as one by one, so a turned matrix is moved as it lies and then transposed.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        device: torch.device,
        kind: Callable[[Size], object] = lambda size: None,
    ) -> None:
        found = [(k, n, m) for k, e in enumerate(entries) for n, m in enumerate(matrices(e.blocks))]
        found.sort(key=lambda item: _is_turned(item[2]))
        counts: Counter[Size] = Counter()
        for *_, matrix in found:
            counts[_size(matrix)] += matrix.shape[0]
        self.buckets = []
        for sizes in cluster(counts, CPU_COSTS if device.type == "cpu" else GPU_COSTS, kind):
            members, total = [], 0
            for k, n, matrix in found:
                if _size(matrix) in sizes:
                    members.append(Member(k, n, matrix, slice(total, total + matrix.shape[0])))
                    total += matrix.shape[0]
            turned = sum(m.matrix.shape[0] for m in members if _is_turned(m.matrix))
            self.buckets.append(Bucket((total, *_bound(sizes)), members, turned))
        self.shapes = [bucket.shape for bucket in self.buckets]
        self.halves = [bucket.halves() for bucket in self.buckets]

        starts = [0, *accumulate(torch.Size(entry.shape).numel() for entry in entries)]
        lengths = [shape[2] for halves in self.halves for shape in halves if shape[0]]
        self.run = math.gcd(SPARE, *starts, *lengths, *(matrix.run() for *_, matrix in found))
        parts = [x.flatten() for bucket in self.buckets for x in _sources(bucket, starts)]
        sources = torch.cat(parts)[:: self.run] // self.run
        targets = sources.new_empty(starts[-1] // self.run + 1)
        targets[sources] = torch.arange(len(sources), device="cpu")
        self.sources, self.targets = sources.to(device), targets[:-1].to(device)

        # The number of the matrix that each run lies in.
        self.counts = [count for count, _, _ in self.shapes]
        areas = [rows * cols for count, rows, cols in self.shapes for _ in range(count)]
        ends = torch.tensor(areas, device="cpu").cumsum(0)
        self.owners = torch.searchsorted(ends, targets[:-1] * self.run, right=True).to(device)

    def has_gradient(self, flat: Tensor) -> list[Tensor]:
        """A flat vector -> one [count, 1, 1] for each bucket: whether a matrix is not all zero.

        It is for an element that the batch lacks. Its fading momentum, once normalised, would go
        on taking steps of full size.
        """
        runs = flat[:-SPARE].view(-1, self.run).abs().sum(1)
        totals = flat.new_zeros(sum(self.counts)).index_add(0, self.owners, runs)
        return list((totals > 0).view(-1, 1, 1).split(self.counts))

    def gather(self, flat: Tensor) -> list[Tensor]:
        """A flat vector -> one [count, rows, cols] for each bucket."""
        moved = flat.view(-1, self.run).index_select(0, self.sources).flatten()
        parts = iter(moved.split([math.prod(shape) for pair in self.halves for shape in pair]))
        batches = []
        for straight, turned in self.halves:
            first, second = next(parts).view(straight), next(parts).view(turned)
            batches.append(torch.cat([first, second.mT]) if turned[0] else first)
        return batches

    def scatter(self, batches: Sequence[Tensor], flat: Tensor) -> None:
        """Write one [count, rows, cols] for each bucket into a flat vector."""
        parts = []
        for batch, (straight, turned) in zip(batches, self.halves, strict=True):
            first, second = batch.split([straight[0], turned[0]])
            parts += [first.flatten(), second.mT.flatten()]
        runs = torch.cat(parts).view(-1, self.run)
        torch.index_select(runs, 0, self.targets, out=flat[:-SPARE].view(-1, self.run))

    def per_matrix(self, value: Callable[[int, int], float], like: Tensor) -> list[Tensor]:
        """`value(inputs, outputs)` as one [count, 1, 1] for each bucket."""
        rows = [
            [value(*m.matrix.shape[1:]) for m in bucket.members for _ in range(m.matrix.shape[0])]
            for bucket in self.buckets
        ]
        return [
            torch.tensor(r, dtype=like.dtype, device="cpu").view(-1, 1, 1).to(like.device)
            for r in rows
        ]


def _sources(bucket: Bucket, starts: list[int]) -> tuple[Tensor, Tensor]:
    """Where in the flat vector each entry of the bucket's halves lies."""
    sources = torch.full(bucket.shape, starts[-1], device="cpu")
    for member in bucket.members:
        local = member.matrix.positions()
        local = local.mT if local.shape[1] > local.shape[2] else local
        index = torch.where(local < 0, starts[-1], local + starts[member.parameter])
        sources[member.rows, : member.size[0], : member.size[1]] = index
    straight, turned = sources.split([len(sources) - bucket.turned, bucket.turned])
    return straight, turned.mT
