"""Cut a large matrix into tiles, each of which a rule then takes as a matrix of its own."""

from collections.abc import Iterator
from itertools import pairwise, product

from mlip_muon.optim.structure.blocks import Block, Matrix

Span = tuple[int, int]
ALIGNMENT = 16  # so that entries still move in runs


def _spans(size: int, longest: int) -> list[Span]:
    count = -(-size // longest)
    length = -(-size // (count * ALIGNMENT)) * ALIGNMENT
    return list(pairwise([*range(0, size, length), size]))


def _part(piece: Block, window: tuple[Span, Span]) -> Iterator[Block]:
    """What lies in the window, if anything does."""
    offset, shape, corner = piece.offset, [], []
    axes = zip(window, piece.corner, piece.shape[1:], piece.strides[1:], strict=True)
    for (start, stop), at, size, stride in axes:
        low, high = max(start, at), min(stop, at + size)
        offset += (low - at) * stride
        shape.append(high - low)
        corner.append(low - start)
    if min(shape) > 0:
        whole = piece.shape[0], shape[0], shape[1]
        yield Block(offset, whole, piece.strides, (corner[0], corner[1]))


def windows(matrix: Matrix, longest: tuple[int, int]) -> dict[tuple[Span, Span], Matrix]:
    """By their inputs and outputs, which are about equal and at most `longest`, multiples of 16."""
    count, inputs, outputs = matrix.shape
    found = {}
    for rows, cols in product(_spans(inputs, longest[0]), _spans(outputs, longest[1])):
        if pieces := tuple(x for piece in matrix.pieces for x in _part(piece, (rows, cols))):
            found[rows, cols] = Matrix((count, rows[1] - rows[0], cols[1] - cols[0]), pieces)
    return found


def tiles(matrix: Matrix, longest: tuple[int, int]) -> list[Matrix]:
    return list(windows(matrix, longest).values())
