"""Where each parameter lies in one long vector."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.structure.blocks import Matrix

LONGEST_RUN = 32
WORTH_A_LANE = 8192  # moves that another lane must save to pay for its calls


class Lane(NamedTuple):
    """A stretch of the vector whose entries move `run` at a time. It ends in a run of zeros."""

    start: int
    stop: int
    run: int

    def runs(self, vector: Tensor) -> Tensor:
        is_all = self.stop - self.start == vector.shape[0]
        return (vector if is_all else vector[self.start : self.stop]).view(-1, self.run)


class Flat:
    """Tensors of one dtype and device as `views` of one `vector`. `parts` has their matrices.

    Runs move many times as fast as single entries. So that a block of odd width does not shorten
    the runs of all, the parameters that have one lie in another lane.
    """

    def __init__(self, tensors: Sequence[Tensor], parts: Sequence[Sequence[Matrix]]) -> None:
        self.shapes, self.parts = [x.shape for x in tensors], parts
        sizes = [x.numel() for x in tensors]
        own_runs = [
            math.gcd(LONGEST_RUN, size, *(matrix.run() for matrix in its))
            for its, size in zip(parts, sizes, strict=True)
        ]
        runs = _choose_runs(set(zip(sizes, own_runs, strict=True)))
        self.lane_of = [0 if run >= runs[0] else 1 for run in own_runs]
        self.starts, self.lanes, stop = [0] * len(sizes), [], 0
        for lane, run in enumerate(runs):
            start = stop
            for k in (k for k, its in enumerate(self.lane_of) if its == lane):
                self.starts[k], stop = stop, stop + sizes[k]
            self.lanes.append(Lane(start, stop := stop + run, run))
        self.vector = tensors[0].new_zeros(stop)
        self.views = self.views_of(self.vector)

    def views_of(self, vector: Tensor) -> list[Tensor]:
        """Each tensor's part, in its shape."""
        places = zip(self.starts, self.shapes, strict=True)
        return [vector[at : at + shape.numel()].view(shape) for at, shape in places]

    def load(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """Fill the vector, and return it. None stands for zeros."""
        given = present(tensors, tensors)
        if len(given) < len(tensors):
            self.vector.zero_()
        if given:
            _torch.copy_all(present(self.views, tensors), given)
        return self.vector

    def positions(self, k: int, matrix: Matrix) -> Tensor:
        """As `Matrix.positions`, of tensor `k` in the vector. A gap has its lane's zeros."""
        local, lane = matrix.positions(), self.lanes[self.lane_of[k]]
        return torch.where(local < 0, lane.stop - lane.run, local + self.starts[k])


def present(items: Sequence[Any], tensors: Sequence[Tensor | None]) -> list[Any]:
    return [item for item, x in zip(items, tensors, strict=True) if x is not None]


def alike(params: Iterable[Tensor]) -> list[list[Tensor]]:
    """Those that can share a vector."""
    found: dict[Any, list[Tensor]] = {}
    for p in params:
        found.setdefault((p.device, p.dtype, _torch.is_sharded(p)), []).append(p)
    return list(found.values())


def _choose_runs(kinds: set[tuple[int, int]]) -> list[int]:
    """From the distinct (size, longest run), so that more layers give no more kernels."""
    shortest = min(run for _, run in kinds)

    def saving(long: int) -> int:
        return sum(size // shortest - size // long for size, run in kinds if run >= long)

    best = max(sorted({run for _, run in kinds}), key=saving)
    return [best, shortest] if saving(best) >= WORTH_A_LANE else [shortest]
