"""Along the directions that would change what a model knew, shorten a step and pull back.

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
    """Of one tile. Along each direction, an element's step X becomes (X - k r D) / (1 + c r).

    D is the weights minus `origin`, k is ‖X‖ ‖D‖² / radius³, and c is max(1, k).
    """

    tile: Matrix
    left: Tensor  # [rows, rows]
    right: Tensor  # [cols, cols]
    sensitivities: Tensor  # r: [elements, rows, cols], in those bases
    origin: Tensor  # [elements, rows, cols]: the remembered weights
    radius: Tensor  # a scalar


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
            shapes = [(rows, rows), (cols, cols), *[(elements, rows, cols)] * 2, ()]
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

    places: Tensor  # [count, rows, elements, cols] into the vector of all weights
    left: Tensor  # [count, rows, rows]
    right: Tensor  # [count, cols, cols]
    sensitivities: Tensor  # [count, rows, elements, cols]
    origin: Tensor  # [count, rows, elements, cols]
    radius: Tensor  # [count, 1, 1, 1]

    def gather(self, weights: Tensor) -> Tensor:
        return weights.index_select(0, self.places.view(-1)).view_as(self.places)

    def kept(self, before: Tensor, after: Tensor) -> Tensor:
        """The weights that take the place of `after`."""
        start, shape = self.gather(before), self.places.shape
        x = self.gather(after).sub_(start)
        pull = start - self.origin
        # The step's own length sets the pull, so a skipped step or an absent element has none.
        k = _lengths(x) / self.radius * (_lengths(pull) / self.radius).square()
        # (X + aD) / (1 + c r) - aD with a = k / c is the formula, and takes one rotation.
        pull.mul_(k.clamp(max=1))
        damping = torch.addcmul(torch.ones_like(k), self.sensitivities, k.clamp(min=1))
        x = torch.bmm(self.left.mT, x.add_(pull).flatten(2)).view(shape)
        x = torch.bmm(x.flatten(1, 2), self.right).view(shape).div_(damping)
        x = torch.bmm(self.left, x.flatten(2)).view(shape)
        return torch.bmm(x.flatten(1, 2), self.right.mT).view(shape).sub_(pull).add_(start)


def _lengths(x: Tensor) -> Tensor:
    """Of each element's matrix. Axes that lie apart reduce slowly."""
    of_rows = torch.linalg.vector_norm(x, dim=3, keepdim=True)
    return torch.linalg.vector_norm(of_rows, dim=1, keepdim=True)


def _short_side_first(x: Directions, offset: int, spare: int) -> _Batch:
    """One tile, without the axis of the count."""
    index = x.tile.positions()
    index = torch.where(index < 0, spare, index + offset)
    is_wide = len(x.left) <= len(x.right)
    order, sides = ((1, 0, 2), (x.left, x.right)) if is_wide else ((2, 0, 1), (x.right, x.left))
    index, sensitivities, origin = (y.permute(order) for y in (index, x.sensitivities, x.origin))
    return _Batch(index, *sides, sensitivities, origin, x.radius.view(1, 1, 1))


def _stacked(tiles: Sequence[_Batch], spare: int, like: Tensor) -> _Batch:
    rows, cols = (max(x.places.shape[axis] for x in tiles) for axis in (0, 2))
    padded = []
    for index, left, right, sensitivities, origin, radius in tiles:
        down, across = rows - len(left), cols - len(right)
        margins = (0, across, 0, 0, 0, down)
        sides = pad(left, (0, down, 0, down)), pad(right, (0, across, 0, across))
        entries = pad(sensitivities, margins), pad(origin, margins)
        padded.append((pad(index, margins, value=spare), *sides, *entries, radius))
    index, *rest = (torch.stack(x).contiguous() for x in zip(*padded, strict=True))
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
        after = self.read()
        with _torch.full_precision(before.device):
            kept = flatten(x.kept(before, after) for x in self.batches).index_select(0, self.back)
        _torch.copy_all(self.weights, unflatten(kept, parameter_shapes(self.weights)))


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
