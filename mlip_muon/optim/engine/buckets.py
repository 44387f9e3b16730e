"""Move values between the flat vector and a few padded batches of blocks."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim.engine.clustering import Size, bound, cluster, costs_on
from mlip_muon.optim.engine.flat import Flat
from mlip_muon.optim.structure.blocks import Matrix, Shape


class Member(NamedTuple):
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
    def is_turned(self) -> bool:
        """Whether, with its short side first, its columns are contiguous."""
        _, inputs, outputs = self.matrix.shape
        return (inputs > outputs) != self.matrix.pieces[0].runs_along_inputs()


class Segment(NamedTuple):
    """Members that move alike. A turned one moves as it lies in memory, and is then transposed."""

    lane: int
    is_turned: bool
    shape: Shape  # as it lies in memory
    spare: int  # entries of the bucket's side that are past the last whole run
    rows: slice
    members: list[Member]

    def within(self, batch: Tensor) -> Tensor:
        part = batch if self.shape[0] == batch.shape[0] else batch[self.rows]
        part = part.mT if self.is_turned else part
        return part.narrow(2, 0, self.shape[2]) if self.spare else part


class Bucket(NamedTuple):
    shape: Shape
    segments: list[Segment]

    @property
    def elements(self) -> int:
        return self.segments[0].members[0].elements

    @property
    def members(self) -> list[Member]:
        return [member for segment in self.segments for member in segment.members]


class Buckets:
    """Blocks share a bucket only if `kind` says the same of their sizes."""

    def __init__(
        self,
        parts: Sequence[Sequence[Matrix]],
        flat: Flat,
        device: torch.device,
        kind: Callable[[Size], object] = lambda size: None,
        by_element: bool = False,
    ) -> None:
        self.flat = flat
        found = [
            Member(k, order, matrix, matrix.shape[0] if by_element else 1)
            for k, its in enumerate(parts)
            for order, matrix in enumerate(its)
        ]
        counts: Counter[Size] = Counter()
        for member in found:
            counts[member.size] += member.matrix.shape[0]
        self.buckets = [
            self._bucket([member for member in found if member.size in sizes])
            for sizes in cluster(counts, costs_on(device), lambda size: (size[2], kind(size)))
        ]
        self.counts = [bucket.shape[0] for bucket in self.buckets]
        segments = [segment for bucket in self.buckets for segment in bucket.segments]

        # For each lane: the runs that its segments read, the way back, and the segments' sizes.
        self.sources, self.targets, self.sizes, offsets = [], [], [], [0]
        for index, lane in enumerate(flat.lanes):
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
        self.bounds = torch.tensor(bounds, device="cpu").T.flatten().to(device)

    def _bucket(self, members: list[Member]) -> Bucket:
        def way(member: Member) -> tuple[int, bool]:
            return self.flat.lane_of[member.parameter], member.is_turned

        members = sorted(members, key=way)
        ends = list(accumulate(member.matrix.shape[0] for member in members))
        members = [
            member._replace(rows=slice(end - member.matrix.shape[0], end))
            for member, end in zip(members, ends, strict=True)
        ]
        size, segments = bound([member.size for member in members]), []
        for (lane, is_turned), group in groupby(members, way):
            own, (height, width) = list(group), size[::-1] if is_turned else size
            rows, spare = slice(own[0].rows.start, own[-1].rows.stop), width % self._run(lane)
            shape = rows.stop - rows.start, height, width - spare
            segments.append(Segment(lane, is_turned, shape, spare, rows, own))
        return Bucket((ends[-1], size[0], size[1]), segments)

    def _run(self, lane: int) -> int:
        return self.flat.lanes[lane].run

    def _sources(self, segment: Segment) -> Tensor:
        """Which of its lane's runs each run of the segment is. Padding reads the last."""
        lane = self.flat.lanes[segment.lane]
        zeros = lane.stop - lane.start - lane.run
        sources = torch.full(segment.shape, zeros, device="cpu")
        for member in segment.members:
            local = member.matrix.positions()
            local = local.mT if (local.shape[1] > local.shape[2]) != segment.is_turned else local
            start = self.flat.starts[member.parameter] - lane.start
            first, (count, rows, cols) = member.rows.start - segment.rows.start, local.shape
            sources[first : first + count, :rows, :cols] = torch.where(
                local < 0, zeros, local + start
            )
        return sources.flatten()[:: lane.run] // lane.run

    def is_nonzero(self, vector: Tensor) -> Tensor:
        """[blocks, 1, 1], in the order of the buckets. A running count needs no atomic adds."""
        flags = [
            lane.runs(vector).abs().sum(1).index_select(0, sources)
            for lane, sources in zip(self.flat.lanes, self.sources, strict=True)
        ]
        counts = torch.cat([vector[-1:], *flags]).bool().cumsum(0)
        before, after = counts.index_select(0, self.bounds).view(2, -1, 1, 1).unbind()
        return after > before

    def gather(self, vector: Tensor) -> list[Tensor]:
        """One new [count, rows, cols] for each bucket."""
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
                parts.append(part.mT if segment.is_turned else part)
            batches.append(_joined(parts))
        return batches

    def scatter(self, batches: Sequence[Tensor], vector: Tensor) -> None:
        """Write one [count, rows, cols] for each bucket into the vector."""
        parts: list[list[Tensor]] = [[] for _ in self.flat.lanes]
        for batch, bucket in zip(batches, self.buckets, strict=True):
            for segment in bucket.segments:
                parts[segment.lane].append(
                    segment.within(batch).reshape(-1, self._run(segment.lane))
                )
        for lane, own, targets in zip(self.flat.lanes, parts, self.targets, strict=True):
            torch.index_select(_joined(own), 0, targets, out=lane.runs(vector)[:-1])

    def per_block(self, value: Callable[[Member], float], like: Tensor) -> Tensor:
        """[blocks, 1, 1], in the order of the buckets."""
        members = [member for bucket in self.buckets for member in bucket.members]
        values = [x for member in members for x in [value(member)] * member.matrix.shape[0]]
        return torch.tensor(values, dtype=like.dtype, device="cpu").view(-1, 1, 1).to(like.device)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
