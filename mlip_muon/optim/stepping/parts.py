"""The matrices on which a rule works, and the size of their state."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from mlip_muon.optim.rules.rule import Rule
from mlip_muon.optim.stepping.clustering import Size
from mlip_muon.optim.structure.blocks import Block, Matrix, matrices
from mlip_muon.optim.structure.plan import Entry, describe
from mlip_muon.optim.structure.tiles import tiles


def tiles_of(matrix: Matrix, rule: type[Rule[Any]]) -> list[Matrix]:
    return tiles(matrix, rule.tile(*matrix.shape[1:]))


def parts_of(entry: Entry, rule: type[Rule[Any]]) -> list[Matrix]:
    """For a rule that takes a parameter with no blocks as a matrix, it is one column."""
    entries = math.prod(entry.shape)
    column = [Block.dense(entries, 1, transposed=True)] if rule.entrywise and entries else []
    its_rule = rule.for_blocks(bool(entry.blocks))
    return [tile for x in matrices(entry.blocks or column) for tile in tiles_of(x, its_rule)]


def state_shapes(rule: type[Rule[Any]], options: Any) -> Callable[[Size], dict[str, torch.Size]]:
    """From (rows, cols, elements) to the shapes of one block's state, with no padding."""

    @cache
    def shapes(size: Size) -> dict[str, torch.Size]:
        state = rule.init(torch.zeros((), device="cpu").expand(1, size[2], *size[:2]), options)
        fields = zip(getattr(state, "_fields", ()), state, strict=True)
        return {name: x.shape for name, x in fields if x is not None}

    return shapes


def state_sizes(entry: Entry, rule: type[Rule[Any]], options: Any) -> list[int]:
    """The numbers that each of its parts keeps."""
    shapes = state_shapes(rule.for_blocks(bool(entry.blocks)), options)
    sizes = [(*sorted(sides), count) for (count, *sides), _ in parts_of(entry, rule)]
    return [sum(shape.numel() for shape in shapes(size).values()) for size in sizes]


def remark(entry: Entry, rule: type[Rule[Any]], longest: float) -> str:
    """What the plan must add, where a rule that rotates does not take a block as it is."""
    parts = parts_of(entry, rule)
    if entry.blocks and any(max(part.shape[1:]) > longest for part in parts):
        return f"sides above {longest} are not rotated"
    return f"rotated as {describe(parts)}" if len(parts) > len(matrices(entry.blocks)) > 0 else ""
