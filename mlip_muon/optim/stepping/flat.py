"""Where each parameter lies in one long vector."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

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
    """Runs move many times as fast as single entries. So that a block of odd width does not
    shorten the runs of all, the parameters that have one lie in another lane.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], parts: Sequence[Sequence[Matrix]]
    ) -> None:
        self.shapes, self.parts = shapes, parts
        sizes = [math.prod(shape) for shape in self.shapes]
        own_runs = [
            math.gcd(LONGEST_RUN, size, *(matrix.run() for matrix in its))
            for its, size in zip(parts, sizes, strict=True)
        ]
        runs = _choose_runs(set(zip(sizes, own_runs, strict=True)))
        self.lane_of = [0 if run >= runs[0] else 1 for run in own_runs]
        self.starts, self.lanes, self.size = [0] * len(shapes), [], 0
        for lane, run in enumerate(runs):
            start = self.size
            for k in (k for k, its in enumerate(self.lane_of) if its == lane):
                self.starts[k], self.size = self.size, self.size + sizes[k]
            self.size += run
            self.lanes.append(Lane(start, self.size, run))

    def views(self, vector: Tensor) -> list[Tensor]:
        """Each parameter's part, in its shape."""
        places = zip(self.starts, self.shapes, strict=True)
        return [vector[at : at + math.prod(shape)].view(shape) for at, shape in places]


def _choose_runs(kinds: set[tuple[int, int]]) -> list[int]:
    """From the distinct (size, longest run), so that more layers give no more kernels."""
    shortest = min(run for _, run in kinds)

    def saving(long: int) -> int:
        return sum(size // shortest - size // long for size, run in kinds if run >= long)

    best = max(sorted({run for _, run in kinds}), key=saving)
    return [best, shortest] if saving(best) >= WORTH_A_LANE else [shortest]
