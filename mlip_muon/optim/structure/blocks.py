"""Matrices as strided views of a parameter."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim._torch import has_values

Shape = tuple[int, int, int]  # count, inputs, outputs


class Block(NamedTuple):
    """The view `parameter.flatten().as_strided(shape, strides, offset)`.

    `shape` is (count, inputs, outputs). A block whose `corner` is not (0, 0) is a further piece
    of the matrix before it, and starts at that (input, output).
    """

    offset: int
    shape: Shape
    strides: Shape
    corner: tuple[int, int] = (0, 0)

    @classmethod
    def dense(cls, inputs: int, outputs: int, offset: int = 0, transposed: bool = False) -> "Block":
        """One contiguous matrix, stored (input, output) or, if `transposed`, (output, input)."""
        strides = (0, 1, inputs) if transposed else (0, outputs, 1)
        return cls(offset, (1, inputs, outputs), strides)

    @classmethod
    def from_plain(cls, fields: Any) -> "Block":
        offset, shape, strides, corner = fields
        return cls(offset, tuple(shape), tuple(strides), tuple(corner))

    def runs_along_inputs(self) -> bool:
        """Whether neighbours in memory are inputs of one output, rather than the reverse."""
        return self.strides[1] == 1 and (self.strides[2] != 1 or self.shape[1] > self.shape[2])

    def run(self) -> int:
        """A length such that each matrix is made of aligned, contiguous runs of it."""
        axes = list(zip(self.shape, self.strides, strict=True))
        width = max((n for n, stride in axes[1:] if stride == 1), default=1)
        return math.gcd(self.offset, width, *(stride for n, stride in axes if n > 1 and stride > 1))

    def view_of(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset)

    def positions(self) -> Tensor:
        """[count, inputs, outputs] indices into the flattened parameter."""
        a, b, c = (
            torch.arange(n, device="cpu") * s for n, s in zip(self.shape, self.strides, strict=True)
        )
        return self.offset + a[:, None, None] + b[:, None] + c


class Matrix(NamedTuple):
    """`count` linear maps of one shape, each made of the same pieces."""

    shape: Shape
    pieces: tuple[Block, ...]

    def run(self) -> int:
        """As `Block.run`, with each run also aligned within the matrix."""
        if len({piece.runs_along_inputs() for piece in self.pieces}) > 1:
            return 1
        return math.gcd(*(n for piece in self.pieces for n in (piece.run(), *piece.corner)))

    def positions(self) -> Tensor:
        """[count, inputs, outputs] indices into the flattened parameter; -1 where no piece lies."""
        index = torch.full(self.shape, -1, device="cpu")
        for piece in self.pieces:
            (row, col), (_, rows, cols) = piece.corner, piece.shape
            index[:, row : row + rows, col : col + cols] = piece.positions()
        return index


def matrices(blocks: Iterable[Block]) -> list[Matrix]:
    runs: list[list[Block]] = []
    for block in blocks:
        if block.corner == (0, 0) or not runs:
            runs.append([])
        runs[-1].append(block)
    return [
        Matrix(
            (
                run[0].shape[0],
                max(b.corner[0] + b.shape[1] for b in run),
                max(b.corner[1] + b.shape[2] for b in run),
            ),
            tuple(run),
        )
        for run in runs
    ]


def join(paths: Iterable[tuple[Any, Any, Block]]) -> tuple[Block, ...]:
    """Place (input, output, block) paths that share an input or an output in one matrix.

    `8x0e+8x0e` is one linear map stored in pieces. Orthogonal pieces do not make it orthogonal.
    """
    components: list[list[tuple[Any, Any, Block]]] = []
    for path in paths:
        if 0 in path[2].shape:
            continue
        touched = [c for c in components if any(i == path[0] or o == path[1] for i, o, _ in c)]
        components = [c for c in components if c not in touched]
        components.append([*(p for c in touched for p in c), path])

    blocks = []
    for component in components:
        if len({(i, o) for i, o, _ in component}) < len(component):  # parallel paths cannot tile
            blocks += [block for _, _, block in component]
            continue
        rows = _starts({i: block.shape[1] for i, _, block in component})
        cols = _starts({o: block.shape[2] for _, o, block in component})
        blocks += [block._replace(corner=(rows[i], cols[o])) for i, o, block in component]
    return tuple(blocks)


def _starts(sizes: dict[Any, int]) -> dict[Any, int]:
    return dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))


def from_slices(entries: Iterable[Any]) -> tuple[Block, ...]:
    """The blocks of `weight_index_slices`, whose slices may also be (start, stop, step)."""
    blocks = []
    for entry in entries:
        where, shape = slice_pair(entry)
        if len(shape) == 2 and 0 not in shape:  # e3nn also lists its biases
            step = where[2] or 1
            blocks.append(Block(where[0] or 0, (1, *shape), (0, shape[1] * step, step)))
    return tuple(blocks)


def slice_pair(entry: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """An entry of `weight_index_slices` as ((start, stop, step), (rows, cols))."""
    where, shape = (entry.slice_1D, entry.shape_2D) if hasattr(entry, "slice_1D") else entry
    if isinstance(where, slice):
        where = (where.start, where.stop, where.step)
    return tuple(where), tuple(shape)


def check_cover(name: str, blocks: Sequence[Block], numel: int) -> None:
    """Refuse blocks that miss an entry of the parameter, share one, or reach outside it."""
    index = torch.cat([m.positions().flatten() for m in matrices(blocks)])
    if not has_values(index):  # under torch's fake tensors
        return
    index = index[index != -1]
    if len(index) != numel or index.min() < 0 or index.max() >= numel or index.bincount().max() > 1:
        raise ValueError(
            f"The blocks of {name} do not cover each of its {numel} entries exactly once. "
            "Correct the layout of its module."
        )
