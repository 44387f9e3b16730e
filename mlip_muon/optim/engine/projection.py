"""Shorten a step along the directions that would change what a model knew.

It acts on the change that the step has made, so it knows nothing of the rule.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlip_muon.errors import InputError
from mlip_muon.optim import _torch
from mlip_muon.optim.engine.clustering import cluster, costs_on
from mlip_muon.optim.structure.blocks import Block, Matrix
from mlip_muon.optim.structure.parameters import flatten, parameter_shapes, unflatten

FORMAT = 1  # of a memory


class Directions(NamedTuple):
    """Of one tile. A change X becomes left (shares ⊙ leftᵀ X right) rightᵀ, for each element."""

    tile: Matrix
    left: Tensor  # [rows, rows]
    right: Tensor  # [cols, cols]
    shares: Tensor  # [elements, rows, cols], from 0 to 1


class Remembered(NamedTuple):
    """Of one parameter."""

    shape: tuple[int, ...]
    directions: list[Directions]


def packed(found: Mapping[str, Remembered]) -> dict[str, Any]:
    """As one text and one vector, which any kind of checkpoint can hold."""
    layout = {name: [shape, [x.tile for x in its]] for name, (shape, its) in found.items()}
    tensors = [tensor for _, its in found.values() for x in its for tensor in x[1:]]
    return {"layout": json.dumps(layout), "directions": flatten(tensors)}


def unpacked(state: Mapping[str, Any]) -> dict[str, Remembered]:
    found, start = {}, 0
    for name, (shape, tiles) in json.loads(state["layout"]).items():
        found[name] = Remembered(tuple(shape), [])
        for (elements, rows, cols), pieces in tiles:
            blocks = tuple(Block(offset, *map(tuple, rest)) for offset, *rest in pieces)  # type: ignore[arg-type]
            shapes = [(rows, rows), (cols, cols), (elements, rows, cols)]
            stop = start + sum(map(prod, shapes))
            tensors = unflatten(state["directions"][start:stop], shapes)
            tile = Matrix((elements, rows, cols), blocks)
            found[name].directions.append(Directions(tile, *tensors))
            start = stop
    return found


def check_shapes(found: Mapping[str, Remembered], named: Mapping[str, Tensor], what: str) -> None:
    for name, (shape, _) in found.items():
        if name not in named or named[name].shape != shape:
            here = f"has shape {list(named[name].shape)}" if name in named else "is missing"
            raise InputError(
                f"{what} is of another model: it remembers {name} of shape {list(shape)}, which "
                f"{here} in this one. Call remember on this model."
            )


class _Batch(NamedTuple):
    """Tiles, padded with zeros. With the elements between the sides, a rotation is one product."""

    places: Tensor  # [count, rows, elements, cols] into the vector of all changes
    left: Tensor  # [count, rows, rows]
    right: Tensor  # [count, cols, cols]
    shares: Tensor  # [count, rows, elements, cols]

    def project(self, changes: Tensor) -> Tensor:
        x, shape = changes[self.places], self.places.shape
        x = torch.bmm(self.left.mT, x.flatten(2)).view(shape)
        x = torch.bmm(x.flatten(1, 2), self.right).view(shape).mul_(self.shares)
        x = torch.bmm(self.left, x.flatten(2)).view(shape)
        return torch.bmm(x.flatten(1, 2), self.right.mT)


def _short_side_first(x: Directions, offset: int, spare: int) -> _Batch:
    """One tile, without the axis of the count."""
    index = x.tile.positions()
    index = torch.where(index < 0, spare, index + offset)
    if len(x.left) <= len(x.right):
        return _Batch(index.transpose(0, 1), x.left, x.right, x.shares.transpose(0, 1))
    return _Batch(index.permute(2, 0, 1), x.right, x.left, x.shares.permute(2, 0, 1))


def _stacked(tiles: Sequence[_Batch], spare: int, like: Tensor) -> _Batch:
    rows, cols = (max(x.places.shape[axis] for x in tiles) for axis in (0, 2))
    padded = []
    for index, left, right, shares in tiles:
        down, across = rows - len(left), cols - len(right)
        margins = (0, across, 0, 0, 0, down)
        sides = pad(left, (0, down, 0, down)), pad(right, (0, across, 0, across))
        padded.append((pad(index, margins, value=spare), *sides, pad(shares, margins)))
    index, *rest = map(torch.stack, zip(*padded, strict=True))
    return _Batch(index.to(like.device), *(x.to(like) for x in rest))


class _Part:
    """The parameters of one dtype on one device."""

    def __init__(self, members: Mapping[Tensor, Remembered]) -> None:
        self.weights = list(members)
        like, spare = self.weights[0], sum(p.numel() for p in members)
        self.zero = like.new_zeros(1)  # at `spare`, for the padding
        by_size, offset = defaultdict(list), 0
        for p, (_, directions) in members.items():
            for tile in (_short_side_first(x, offset, spare) for x in directions):
                rows, elements, cols = tile.places.shape
                by_size[rows, cols, elements].append(tile)
            offset += p.numel()
        counts = Counter[tuple[int, ...]]({size: len(x) for size, x in by_size.items()})
        self.batches = [
            _stacked([x for size in sizes for x in by_size[size]], spare, like)  # type: ignore[index]
            for sizes in cluster(counts, costs_on(like.device), lambda size: size[2])
        ]
        index = flatten(x.places for x in self.batches)
        self.back = index.argsort()[:spare]  # each entry is in one place, and the padding is last

    def read(self) -> Tensor:
        return flatten([*self.weights, self.zero])

    def project(self, before: Tensor) -> None:
        changes = self.read().sub_(before)
        with _torch.full_precision(before.device):
            after = flatten(x.project(changes) for x in self.batches)[self.back].add_(before[:-1])
        _torch.copy_all(self.weights, unflatten(after, parameter_shapes(self.weights)))


class Projection:
    def __init__(self, members: Mapping[Tensor, Remembered]) -> None:
        kinds: dict[Any, dict[Tensor, Remembered]] = defaultdict(dict)
        for p, remembered in members.items():
            kinds[p.device, p.dtype][p] = remembered
        self.parts = [_Part(x) for x in kinds.values()]

    @contextmanager
    def around_a_step(self) -> Iterator[None]:
        """Under `no_grad`. An element that the step leaves alone keeps its bits."""
        befores = [part.read() for part in self.parts]
        yield
        for part, before in zip(self.parts, befores, strict=True):
            part.project(before)
