"""Along the directions that would change what a model knew, shorten a step and pull back.

It acts on the change that the step has made, so it knows nothing of the rule.
"""

import json
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlip_muon.errors import InputError
from mlip_muon.optim import _torch
from mlip_muon.optim.rules.eigenbasis import rotate, rotate_back
from mlip_muon.optim.stepping.buckets import Buckets
from mlip_muon.optim.stepping.flat import Flat
from mlip_muon.optim.structure.blocks import Block, Matrix
from mlip_muon.optim.structure.parameters import flatten, unflatten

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
            blocks = tuple(map(Block.from_plain, pieces))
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
    """The `Directions` of a bucket's tiles, short side first, and padded with zeros."""

    left: Tensor  # [count, rows, rows]
    right: Tensor  # [count, cols, cols]
    sensitivities: Tensor  # [count, elements, rows, cols]
    origin: Tensor  # [count, elements, rows, cols]
    radius: Tensor  # [count, 1, 1, 1]

    def kept(self, start: Tensor, step: Tensor) -> Tensor:
        """The step that takes the place of this one. Both batches are overwritten."""
        pull, bases = start.sub_(self.origin), (self.left, self.right)
        # The step's own length sets the pull, so a skipped step or an absent element has none.
        length, distance = (torch.linalg.matrix_norm(x, keepdim=True) for x in (step, pull))
        k = length.div_(self.radius).mul_(distance.div_(self.radius).square_())
        # (X + aD) / (1 + c r) - aD with a = k / c is the formula, and takes one rotation.
        pull.mul_(k.clamp(max=1))
        damping = torch.addcmul(torch.ones_like(k), self.sensitivities, k.clamp(min=1))
        x = rotate(step.add_(pull).transpose(1, 2).contiguous(), *bases)
        return rotate_back(x.div_(damping.transpose(1, 2)), *bases).transpose(1, 2).sub_(pull)


def _stacked(tiles: Sequence[Directions], rows: int, cols: int, like: Tensor) -> _Batch:
    padded = []
    for _, left, right, *entries, radius in tiles:
        if len(left) > len(right):
            left, right, entries = right, left, [x.mT for x in entries]
        down, across = rows - len(left), cols - len(right)
        sides = pad(left, (0, down, 0, down)), pad(right, (0, across, 0, across))
        entries = [pad(x, (0, across, 0, down)) for x in entries]
        padded.append((*sides, *entries, radius.view(1, 1, 1)))
    return _Batch(*(torch.stack(x).to(like).contiguous() for x in zip(*padded, strict=True)))


class Projection:
    """For `alike` parameters, under `no_grad`. An element with no step keeps its bits."""

    def __init__(self, members: Mapping[Tensor, Remembered]) -> None:
        self.weights, found = list(members), [x.directions for x in members.values()]
        tiles = [[x.tile for x in its] for its in found]
        self.before, self.after = Flat(self.weights, tiles), Flat(self.weights, tiles)
        self.buckets = Buckets(self.before, lambda size: None, by_element=True)
        self.batches = [
            _stacked([found[x.parameter][x.order] for x in its], rows, cols, self.before.vector)
            for (*_, rows, cols), _, its in self.buckets.buckets
        ]

    def before_a_step(self) -> None:
        self.before.load(self.weights)

    def after_a_step(self) -> None:
        before, after = self.before.vector, self.after.load(self.weights)
        starts, steps = map(self.buckets.gather, (before, after.sub_(before)))
        with _torch.full_precision(before.device):
            kept = [*map(_Batch.kept, self.batches, starts, steps)]
        self.buckets.scatter(kept, None, after)
        after.add_(before)
        _torch.copy_all(self.weights, self.after.views)
