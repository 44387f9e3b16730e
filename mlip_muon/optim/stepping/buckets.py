"""Move values between the flat vector and a few padded batches of blocks."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim.stepping.clustering import Size, bound, cluster, costs_on
from mlip_muon.optim.stepping.flat import Flat
from mlip_muon.optim.structure.blocks import Matrix, Shape


class Placement(NamedTuple):
    """`matrix.shape[0]` matrices of one parameter, which lie together in a bucket."""

    parameter: int
    order: int  # among the parameter's matrices
    matrix: Matrix
    elements: int  # how many of its matrices form one block
    rows: slice = slice(0)  # along the bucket's first axis

    @property
    def size(self) -> Size:
        return min(self.matrix.shape[1:]), max(self.matrix.shape[1:]), self.elements

    @property
    def is_transposed(self) -> bool:
        """Whether, with its short side first, its columns are contiguous."""
        _, inputs, outputs = self.matrix.shape
        return (inputs > outputs) != self.matrix.pieces[0].runs_along_inputs()


class Segment(NamedTuple):
    """Members that move alike. A transposed one moves as it lies in memory, and is then flipped."""

    lane: int
    is_transposed: bool
    shape: Shape  # as it lies in memory
    spare: int  # entries of the bucket's side that are past the last whole run
    rows: slice
    members: list[Placement]

    def within(self, batch: Tensor) -> Tensor:
        part = batch if self.shape[0] == batch.shape[0] else batch[self.rows]
        part = part.mT if self.is_transposed else part
        return part.narrow(2, 0, self.shape[2]) if self.spare else part


class Bucket(NamedTuple):
    shape: tuple[int, int, int, int]  # count, elements, rows, cols
    segments: list[Segment]
    members: list[Placement]


class Buckets:
    """Blocks share a bucket only if `kind` says the same of their sizes."""

    def __init__(self, flat: Flat, kind: Callable[[Size], object], by_element: bool) -> None:
        self.flat, device = flat, flat.vector.device
        found = [
            Placement(k, order, matrix, matrix.shape[0] if by_element else 1)
            for k, its in enumerate(flat.parts)
            for order, matrix in enumerate(its)
        ]
        counts: Counter[Size] = Counter()
        for member in found:
            counts[member.size] += member.matrix.shape[0]
        self.buckets = [
            self._bucket([member for member in found if member.size in sizes])
            for sizes in cluster(counts, costs_on(device), lambda size: (size[2], kind(size)))
        ]
        self.members = [member for bucket in self.buckets for member in bucket.members]
        segments = [segment for bucket in self.buckets for segment in bucket.segments]

        # For each lane: the runs that its segments read, the way back, and the segments' sizes.
        self.sources, self.targets, self.sizes, offsets = [], [], [], [0]
        for index, lane in enumerate(flat.lanes if found else ()):
            own = [segment for segment in segments if segment.lane == index]
            sources = torch.cat([self._sources(segment) for segment in own])
            targets = sources.new_empty((lane.stop - lane.start) // lane.run)
            targets[sources] = torch.arange(len(sources), device="cpu")
            self.sources.append(sources.to(device))
            self.targets.append(targets[:-1].to(device))
            self.sizes.append([math.prod(segment.shape) // lane.run for segment in own])
            offsets.append(offsets[-1] + len(sources))

        # The first run of each block among those of all lanes, and the one past its last.
        bounds = []
        for segment in segments:
            count, rows, cols = segment.shape
            runs, first = rows * cols // flat.lanes[segment.lane].run, offsets[segment.lane]
            bounds += [(first + k * runs, first + (k + 1) * runs) for k in range(count)]
            offsets[segment.lane] += count * runs
        self.bounds = torch.tensor(bounds, device="cpu").t().flatten().to(device)

    def _bucket(self, members: list[Placement]) -> Bucket:
        def way(member: Placement) -> tuple[int, bool]:
            return self.flat.lane_of[member.parameter], member.is_transposed

        members = sorted(members, key=way)
        ends = list(accumulate(member.matrix.shape[0] for member in members))
        members = [
            member._replace(rows=slice(end - member.matrix.shape[0], end))
            for member, end in zip(members, ends, strict=True)
        ]
        size, segments = bound([member.size for member in members]), []
        for (lane, is_transposed), group in groupby(members, way):
            own, (height, width) = list(group), size[::-1] if is_transposed else size
            rows = slice(own[0].rows.start, own[-1].rows.stop)
            spare = width % self.flat.lanes[lane].run
            shape = rows.stop - rows.start, height, width - spare
            segments.append(Segment(lane, is_transposed, shape, spare, rows, own))
        elements = members[0].elements
        return Bucket((ends[-1] // elements, elements, size[0], size[1]), segments, members)

    def _sources(self, segment: Segment) -> Tensor:
        """Which of its lane's runs each run of the segment is. Padding reads the last."""
        lane = self.flat.lanes[segment.lane]
        sources = torch.full(segment.shape, lane.stop - lane.run, device="cpu")
        for member in segment.members:
            own = self.flat.positions(member.parameter, member.matrix)
            own = own.mT if (own.shape[1] > own.shape[2]) != segment.is_transposed else own
            first, (count, rows, cols) = member.rows.start - segment.rows.start, own.shape
            sources[first : first + count, :rows, :cols] = own
        return (sources.flatten()[:: lane.run] - lane.start) // lane.run

    def is_nonzero(self, vector: Tensor) -> Tensor:
        """A running count needs no atomic adds."""
        flags = [
            lane.runs(vector).abs().sum(1).index_select(0, sources)
            for lane, sources in zip(self.flat.lanes, self.sources, strict=True)
        ]
        counts = torch.cat([vector[-1:], *flags]).bool().cumsum(0)
        before, after = counts.index_select(0, self.bounds).view(2, -1).unbind()
        return (after > before).to(vector.dtype)

    def gather(self, vector: Tensor) -> list[Tensor]:
        moved = [
            iter(lane.runs(vector).index_select(0, sources).split_with_sizes(sizes))
            for lane, sources, sizes in zip(self.flat.lanes, self.sources, self.sizes, strict=True)
        ]
        batches = []
        for bucket in self.buckets:
            parts = []
            for segment in bucket.segments:
                part = next(moved[segment.lane]).view(segment.shape)
                part = torch.nn.functional.pad(part, (0, segment.spare)) if segment.spare else part
                parts.append(part.mT if segment.is_transposed else part)
            batches.append(_joined(parts).view(bucket.shape))
        return batches

    def split(self, numbers: Tensor) -> list[Tensor]:
        shapes = [(*numbers.shape[:-1], *bucket.shape[:2], 1, 1) for bucket in self.buckets]
        parts = numbers.split_with_sizes([shape[-4] * shape[-3] for shape in shapes], -1)
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def by_member(self, numbers: Tensor) -> Iterator[tuple[Placement, Tensor]]:
        """[..., matrices] -> [..., count] for each."""
        counts = [member.matrix.shape[0] for member in self.members]
        return zip(self.members, numbers.split(counts, -1), strict=True)

    def scatter(self, batches: Sequence[Tensor], factors: Tensor | None, vector: Tensor) -> None:
        parts: list[list[Tensor]] = [[] for _ in self.flat.lanes]
        if factors is not None:
            batches = [x.mul_(k) for x, k in zip(batches, self.split(factors), strict=True)]
        for batch, bucket in zip(batches, self.buckets, strict=True):
            matrices = batch.flatten(0, 1)
            for segment in bucket.segments:
                run = self.flat.lanes[segment.lane].run
                parts[segment.lane].append(segment.within(matrices).reshape(-1, run))
        for lane, own, targets in zip(self.flat.lanes, parts, self.targets, strict=True):
            torch.index_select(_joined(own), 0, targets, out=lane.runs(vector)[:-1])


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
