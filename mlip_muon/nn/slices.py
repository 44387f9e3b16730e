"""Where the matrices lie in a flat weight."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch


class WeightSlice(NamedTuple):
    """`weight[slice_1D].view(shape_2D)` is one (inputs, outputs) matrix."""

    slice_1D: slice
    shape_2D: tuple[int, int]

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled slice object would not load with `weights_only=True`.
        return _slice_at, (self.slice_1D.start, *self.shape_2D)


def _slice_at(start: int, rows: int, cols: int) -> WeightSlice:
    """Users' pickles name this function: it keeps its name, module and arguments."""
    return WeightSlice(slice(start, start + rows * cols), (rows, cols))


torch.serialization.add_safe_globals([_slice_at])


def weight_slices(shapes: Iterable[tuple[int, int]]) -> list[WeightSlice]:
    """The slices of matrices that are stored one after another."""
    slices, start = [], 0
    for rows, cols in shapes:
        slices.append(_slice_at(start, rows, cols))
        start += rows * cols
    return slices
