"""What a graph repeats: both edges of a pair have one length, and atoms of a kind one matrix."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

TILE_COST = 8  # forming a tile's matrices takes about as long as applying them to so many atoms


def is_traced() -> bool:
    """Whether a graph is being recorded, which must not depend on the values in a tensor."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or get_proxy_mode() is not None


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).abs().max() <= 16 * torch.finfo(a.dtype).eps * a.abs().max())


@torch.no_grad()
def _one_of_each_pair(
    edges: Tensor, harmonics: Tensor, odd: Tensor, radial: Tensor
) -> Tensor | None:
    """Half of the edges, if the others are their reverses, with the same radial input.

    `edges` is [edges, 2], and `odd` marks the harmonics that change their sign with the direction.
    """
    if not len(edges) or not odd.any():
        return None

    def projected(x: Tensor) -> Tensor:  # along a direction that no symmetry prefers
        return (x.double() * torch.arange(1, x.shape[1] + 1).double().sqrt().exp().sin()).sum(1)

    along = projected(harmonics * odd)
    is_forward = along > 0
    ends = torch.where(is_forward[:, None], edges, edges.flip(1))
    # Periodic images have the same atoms, so they are told apart by direction and length.
    order = (along.abs() + projected(radial)).argsort()
    order = order[(ends[:, 0] * (edges.max() + 1) + ends[:, 1])[order].argsort(stable=True)]
    kept, others = order[is_forward[order]], order[~is_forward[order]]
    is_paired = (
        torch.equal(ends[kept], ends[others])
        and _are_equal(harmonics[kept], harmonics[others] * (1 - 2 * odd.int()))
        and _are_equal(radial[kept], radial[others])
    )
    return kept if is_paired else None


class Edges(NamedTuple):
    atoms: Tensor  # [edges, 2], as (receiver, sender)
    harmonics: Tensor  # [edges, components]
    radial: Tensor  # [edges, features]: the input of the radial networks
    both_ways: bool  # whether each stands for its reverse too


def edges_of(
    atoms: Tensor, harmonics: Tensor, radial: Tensor, factor: Tensor | None, odd: Tensor | None
) -> Edges:
    """`factor` is [edges, 1], and scales the messages. Without `odd`, all edges are kept."""
    kept = None
    if odd is not None:
        lengthwise = radial if factor is None else torch.cat([radial, factor], 1)
        kept = _one_of_each_pair(atoms, harmonics, odd, lengthwise)
    tensors = [atoms, harmonics if factor is None else harmonics * factor, radial]
    if kept is not None:
        tensors = [x.index_select(0, kept) for x in tensors]
    return Edges(tensors[0], tensors[1], tensors[2], kept is not None)


class Tiles(NamedTuple):
    """The atoms in rows of one kind each, so that one batched product serves all kinds."""

    atoms: Tensor  # [tiles, size]; a tile's last atom is repeated to fill it
    slots: Tensor  # [atoms]: where each one is in that, flattened
    attributes: Tensor  # [tiles, attributes]
    elements: Tensor | None = None  # [tiles], if the attributes are a constant one-hot

    def own(self, weights: Tensor) -> Tensor:
        """[attributes, a, b] -> [tiles, a, b]"""
        if self.elements is not None:
            return weights.index_select(0, self.elements)
        if weights.is_contiguous():
            return (self.attributes @ weights.flatten(1)).unflatten(1, weights.shape[1:])
        # e3nn stores (a, attributes, b). Many small products cost less than a copy of that.
        repeated = self.attributes.repeat(weights.shape[1], 1, 1)
        found = torch.bmm(repeated, weights.transpose(0, 1)).transpose(0, 1)
        # This copy makes the gradient contiguous too, or its products would run one by one.
        return found.flatten(1).unflatten(1, weights.shape[1:])


def tiles_of(attributes: Tensor, kinds: Tensor | None) -> Tiles:
    """`attributes` is [atoms, attributes]. Unless `kinds` decide them, an atom is its own tile."""
    count = attributes.shape[0]
    everyone = torch.arange(count)
    if kinds is not None and count:
        order, counts = kinds.argsort(stable=True), kinds.unique(return_counts=True)[1]
        sizes = everyone[: -(-count // torch.get_num_threads()), None] + 1  # work for each thread
        size = int(((-(-counts // sizes)).sum(1, True) * (sizes + TILE_COST)).argmin()) + 1
        bounds, start = [], 0
        for length in counts.tolist():
            bounds += [(k, start + length - 1) for k in range(start, start + length, size)]
            start += length
        first, last = torch.tensor(bounds).T[..., None]
        wanted = first + everyone[:size]
        atoms = order[wanted.minimum(last)]
        slots = torch.empty_like(everyone)
        slots[order] = (wanted <= last).flatten().nonzero().flatten()
        shared = attributes[atoms[:, 0]]
        if torch.equal(shared[slots // size], attributes):
            elements = shared.argmax(1)
            is_one_hot = (shared == (elements[:, None] == torch.arange(shared.shape[1]))).all()
            return Tiles(
                atoms, slots, shared, elements if is_one_hot and not shared.requires_grad else None
            )
    return Tiles(everyone[:, None], everyone, attributes)
