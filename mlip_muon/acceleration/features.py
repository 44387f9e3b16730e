"""Features with their channels last, as kernels and matrix products want them."""

from collections.abc import Callable, Iterable, Sequence
from operator import add, mul, truediv
from typing import Any, NamedTuple

import torch
from torch import Tensor

Shapes = list[tuple[int, ...]]  # (2l + 1, channels) for each irrep


class Merged(NamedTuple):
    """e3nn's irreps, with equal neighbours joined."""

    shapes: Shapes
    places: list[tuple[int, int]]  # of each entry: its shape, and its first channel in that


def merged(irreps: Iterable[Any]) -> Merged:
    shapes: Shapes = []
    places, last = [], None
    for channels, irrep in irreps:
        if channels and irrep != last:
            shapes.append((irrep.dim, 0))
            last = irrep
        places.append((len(shapes) - 1, shapes[-1][1] if shapes else 0))
        if channels:
            shapes[-1] = irrep.dim, shapes[-1][1] + channels
    return Merged(shapes, places)


class Features:
    """One [atoms, 2l + 1, channels] tensor for each irrep, in the place of e3nn's flat tensor.

    It has the few operations that the packages apply between their layers. Any other method is
    that of the flat tensor, since a packaged NequIP brings the code of its own version.
    """

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.parts = list(parts)
        self.dtype, self.device = parts[0].dtype, parts[0].device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(flat(self), name)

    def size(self, axis: int) -> int:
        return self.shape[axis]

    @property
    def shape(self) -> tuple[int, int]:
        return self.parts[0].shape[0], sum(x.shape[1] * x.shape[2] for x in self.parts)

    def __getitem__(self, atoms: slice) -> "Features":
        is_all = atoms == slice(self.size(0))  # whose derivative would still be a copy
        return self if is_all else Features([x[atoms] for x in self.parts])

    def _scaled(self, operation: Callable[[Any, Any], Tensor], by: Tensor | float) -> "Features":
        if isinstance(by, Tensor) and by.ndim:
            by = by.view(-1, 1, 1) if by.ndim == 1 else by.view(by.shape[0], 1, 1)
        return Features([operation(x, by) for x in self.parts])

    def __mul__(self, by: Tensor | float) -> "Features":
        return self._scaled(mul, by)

    def __truediv__(self, by: Tensor | float) -> "Features":
        return self._scaled(truediv, by)

    def __add__(self, other: "Features | Tensor") -> "Features":
        return Features([*map(add, self.parts, parts_of(other, _shapes(self)))])

    __rmul__, __radd__ = __mul__, __add__


def _shapes(x: Features) -> Shapes:
    return [tuple(part.shape[1:]) for part in x.parts]


def flat(x: Features | Tensor) -> Tensor:
    """[atoms, all components] in e3nn's order."""
    if isinstance(x, Tensor):
        return x
    return joined([part.mT.flatten(1) for part in x.parts], 1)


def parts_of(x: Features | Tensor, shapes: Shapes) -> list[Tensor]:
    if isinstance(x, Features) and _shapes(x) == shapes:
        return x.parts
    pieces = split(flat(x), [size * channels for size, channels in shapes], 1)
    return [
        piece.unsqueeze(1) if size == 1 else piece.unflatten(1, (channels, size)).mT.contiguous()
        for piece, (size, channels) in zip(pieces, shapes, strict=True)
    ]


def split(x: Tensor, sizes: list[int], axis: int) -> Sequence[Tensor]:
    """The derivative of torch's is a copy, even of a single piece."""
    return x.split(sizes, axis) if len(sizes) > 1 else [x]


def joined(parts: list[Tensor], axis: int) -> Tensor:
    """torch's would copy a single part too."""
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]
