"""How much the forces change along each direction of a block, as two Kronecker factors.

The factors are the mean G Gᵀ and Gᵀ G of the block's probes G, as in Shampoo (arXiv 1802.09568).
"""

import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from mlip_muon.optim.stepping.projection import Directions, Remembered
from mlip_muon.optim.structure.blocks import Block, Matrix, matrices
from mlip_muon.optim.structure.parameters import flatten
from mlip_muon.optim.structure.plan import Entry
from mlip_muon.optim.structure.tiles import tiles
from mlip_muon.optim.structure.weights import new_layers

TILE = 128
LEFT_OVER = 0.25  # of the change of the forces under a random step
FLOOR = 0.05  # of a factor's mean eigenvalue, since a few structures miss some directions
RADIUS = 0.06  # of a tile's size; the pull towards the remembered weights sets in around there
ZERO = 1e-2  # of the typical size, below which a block counts as starting at zero


def _entries(weights: Tensor, index: Tensor) -> Tensor:
    """[elements, rows, cols], with zeros where no piece of the matrix lies."""
    index = index.to(weights.device)
    return weights.detach().flatten()[index] * (index >= 0)


class _Tile:
    def __init__(self, tile: Matrix, weights: Tensor, size: float, is_new: bool) -> None:
        self.tile, self.size, self.index = tile, size, tile.positions().to(weights.device)
        self.origin = _entries(weights, self.index).cpu().float()
        elements, rows, cols = tile.shape
        # A new layer, such as a LoRA factor, has far to go, and is not pulled.
        radius = math.inf if is_new else RADIUS * size * (rows * cols) ** 0.5
        self.radius = torch.tensor(radius, dtype=torch.float32, device="cpu")
        self.left, self.right = weights.new_zeros(rows, rows), weights.new_zeros(cols, cols)
        self.by_element = weights.new_zeros(elements)

    def add(self, grad: Tensor) -> None:
        """[elements, rows, cols]"""
        wide, tall = grad.transpose(0, 1).flatten(1), grad.flatten(0, 1)
        self.left.addmm_(wide, wide.T)
        self.right.addmm_(tall.T, tall)
        self.by_element += grad.square().sum((1, 2))

    def diagonalized(self) -> Directions:
        (rows, left), (cols, right) = (
            torch.linalg.eigh(x.cpu().double()) for x in (self.left, self.right)
        )
        rows, cols = (x.clamp(min=0) / x.sum().clamp(min=1e-300) for x in (rows, cols))
        rows, cols = (x + FLOOR * x.mean() for x in (rows, cols))
        sensitivities = self.by_element.cpu()[:, None, None] * rows.outer(cols)
        return Directions(
            self.tile, left.float(), right.float(), sensitivities, self.origin, self.radius
        )


class Factors:
    """Each weight is in units of its block's size, as `Auto`'s steps are.

    Make it before frozen parameters are thawed for the probes: the others set the damping.
    """

    def __init__(self, weights: Sequence[Tensor], entries: Sequence[Entry]) -> None:
        self.entries = entries
        # A bias or a gain is one row.
        blocks = [
            matrices(x.blocks or [Block.dense(1, w.numel())])
            for w, x in zip(weights, entries, strict=True)
        ]
        sizes = [
            [_entries(w, x.positions()).square().mean().sqrt().item() for x in its]
            for w, its in zip(weights, blocks, strict=True)
        ]
        of_matrices = (x for e, its in zip(entries, sizes, strict=True) for x in its if e.blocks)
        typical = statistics.median_high([x for x in of_matrices if x > 0] or [1.0])
        new = new_layers({w: x.blocks for w, x in zip(weights, entries, strict=True) if x.blocks})
        new |= {w for w in weights if not w.any()}
        self.tiles = [
            [
                _Tile(tile, w.detach(), size if size > ZERO * typical else typical, w in new)
                for matrix, size in zip(its, their_sizes, strict=True)
                for tile in tiles(matrix, (TILE, TILE))
            ]
            for w, its, their_sizes in zip(weights, blocks, sizes, strict=True)
        ]
        self.is_trained = [
            w.requires_grad and bool(x.blocks) for w, x in zip(weights, entries, strict=True)
        ]

    def add(self, probe: Sequence[Tensor]) -> bool:
        """At a length of 1, so that a strained structure counts no more than a calm one.

        Returns whether it had any length.
        """
        grads = [
            [_entries(grad, x.index).mul_(x.size) for x in its]
            for grad, its in zip(probe, self.tiles, strict=True)
        ]
        trained = (x for its, ok in zip(grads, self.is_trained, strict=True) if ok for x in its)
        length = flatten(trained).double().norm().item()
        if length > 0:
            for its, their_tiles in zip(grads, self.tiles, strict=True):
                for grad, tile in zip(its, their_tiles, strict=True):
                    tile.add(grad / length)
        return length > 0

    def directions(self) -> dict[str, Remembered]:
        """The sensitivities are in units of λ, at which a direction keeps half of a first step."""
        found = [[x.diagonalized() for x in its] for its in self.tiles]
        trained = (x for its, ok in zip(found, self.is_trained, strict=True) if ok for x in its)
        damping = _damping([x.sensitivities for x in trained])
        return {
            entry.name: Remembered(
                entry.shape,
                [x._replace(sensitivities=(x.sensitivities / damping).float()) for x in its],
            )
            for entry, its in zip(self.entries, found, strict=True)
        }


def _damping(sensitivities: Sequence[Tensor]) -> float:
    """The λ that leaves `LEFT_OVER`, by bisection. Weights that do nothing have no say in it.

    The tiles' changes of the forces add as lengths do, since a step turns all of them one way.
    """

    def change(damping: float) -> float:
        return sum((s / (1 + s / damping) ** 2).sum().sqrt().item() for s in sensitivities)

    whole = change(math.inf)
    low, high = -60.0, 0.0  # log2 of λ / whole²
    for _ in range(12):
        middle = (low + high) / 2
        is_weak = change(whole**2 * 2**middle) > LEFT_OVER * whole
        low, high = (low, middle) if is_weak else (middle, high)
    return whole**2 * 2**low
