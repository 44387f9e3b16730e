"""Where atoms overlap more than in any training frame, and the repulsion takes over."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mlip_muon.data.graph import Graph
from mlip_muon.potential.repulsion import smooth_step

START, WIDTH = 0.95, 0.2  # of a pair's shortest distance; of its reach
# In units of the most crowded training atom's. Networks were seen to dive from about 3 on.
CROWDED, CRUSHED = 1.5, 3.0
# In units of the densest training atom's: about the same two compressions of a crystal.
DENSE, DENSEST = 1.5, 2.0
# Data often end far outside an overlap: an ordered alloy has no like neighbours, and a cold crystal
# no collisions. So, whatever the data, the network keeps what ordinary matter has:
OVERLAP = 0.7  # of the covalent bond. Triple bonds and the largest antisites lie above it.
CLOSE_PACKED = 12.0  # neighbours at that bond's length
SMALL = 1.0  # Å. Atoms of a smaller radius, H to Ne, do not change places with large ones.


def tapered(lengths: Tensor, cutoff: float) -> Tensor:
    """[pairs]: 1, and smoothly 0 towards the cutoff."""
    return smooth_step((1 - lengths / cutoff) / WIDTH)


def per_atom(values: Tensor, graph: Graph) -> Tensor:
    """[pairs] -> [atoms]: the sum over each atom's pairs."""
    total = values.new_zeros(graph.numbers.shape[0])
    return total.index_add(0, graph.pairs[:, 0], values).index_add(0, graph.pairs[:, 1], values)


def crowding(graph: Graph, lengths: Tensor, bonds: Tensor, cutoff: float) -> Tensor:
    """[atoms]: about the number of neighbours at bond length. It rises as their repulsion does."""
    return per_atom((bonds / lengths) ** 6 * tapered(lengths, cutoff), graph)


def density(graph: Graph, lengths: Tensor, cutoff: float) -> Tensor:
    """[atoms] in 1/Å³. It rises as a cell shrinks, and hardly with a swap or a collision.

    Covalent radii miss the overlap of anions and noble gases, which this needs no radius to see.
    """
    return per_atom(lengths**-3 * tapered(lengths, cutoff), graph)


def antisite_crowding(graph: Graph, lengths: Tensor, radii: Tensor, cutoff: float) -> Tensor:
    """[atoms]: the crowding of each site, if its frame's largest atom sat there.

    `radii` are those of the atoms, in Å.
    """
    largest = radii.new_zeros(len(graph.volumes)).scatter_reduce(0, graph.frames, radii, "amax")
    guests = torch.where(radii < SMALL, radii, largest[graph.frames])
    total = torch.zeros_like(radii)
    for site, neighbour in graph.pairs.T, graph.pairs.T.flip(0):
        bonds = guests[site] + radii[neighbour]
        total.index_add_(0, site, (bonds / lengths) ** 6 * tapered(lengths, cutoff))
    return total


class Limits(nn.Module):
    """What the training frames held. Inside it, the limits change nothing.

    Attributes:
        shortest: [elements, elements] in Å; the cutoff for a pair that no frame has.
        frames: [elements, elements]: how many frames have each pair.
        crowding: That of the most crowded atom, and enough to leave ordinary matter alone.
        density: That of the densest atom; infinite if it was not recorded.
        reach: [elements, elements] in Å: where the repulsion begins.
    """

    shortest: Tensor
    frames: Tensor
    crowding: Tensor
    density: Tensor
    reach: Tensor

    def __init__(self, elements: int, cutoff: float) -> None:
        super().__init__()
        self.cutoff, table = cutoff, torch.zeros(elements, elements, dtype=torch.float64)
        self.register_buffer("shortest", table + cutoff)
        self.register_buffer("frames", table.long())
        self.register_buffer("crowding", table.new_ones(()))
        self.register_buffer("density", table.new_full((), cutoff**-3))
        self.register_buffer("reach", table + cutoff)

    def widen(self, graphs: Iterable[Graph], numbers: Tensor, radii: Tensor) -> None:
        """Take in more frames, on the CPU. `numbers` and `radii` are those of the elements."""
        all_bonds, size = radii + radii[:, None], len(numbers) ** 2
        shortest, frames = self.shortest.flatten().clone(), torch.zeros(size, dtype=torch.int64)
        for graph in graphs:
            kinds = pair_kinds(graph, numbers)
            lengths = graph.vectors.double().norm(dim=1)
            shortest.scatter_reduce_(0, kinds, lengths, "amin")
            seen = (graph.frames[graph.pairs[:, 0]] * size + kinds).unique() % size
            frames += seen.bincount(minlength=size)
            own = radii[element_rows(graph, numbers)]
            found = crowding(graph, lengths, own[graph.pairs].sum(1), self.cutoff).max()
            ordinary = antisite_crowding(graph, lengths, own, self.cutoff).clamp(min=CLOSE_PACKED)
            self.crowding = self.crowding.maximum(found).maximum(ordinary.max() / CROWDED)
            self.density = self.density.maximum(density(graph, lengths, self.cutoff).max())
        shortest, frames = shortest.view_as(all_bonds), frames.view_as(all_bonds)
        self.shortest = shortest.minimum(shortest.T)
        self.frames = self.frames + frames + frames.triu(1).T

        # Compressed data show few of the pairs at their closest, and the network carries over what
        # it has learnt of an element with other partners.
        closest = (self.shortest / all_bonds).amin(1)
        known = closest.minimum(closest[:, None]) * all_bonds
        self.reach = (START * known).minimum(self.overlap(radii))

    def overlap(self, radii: Tensor) -> Tensor:
        """[elements] -> [elements, elements] in Å: the greatest reach."""
        return (OVERLAP * (radii + radii[:, None])).clamp(max=START * self.cutoff)

    def held(self, lengths: Tensor, kinds: Tensor) -> Tensor:
        """[pairs] in Å: the lengths that the network sees, which come to rest inside the reach."""
        reach = self.reach.flatten().to(lengths.dtype)[kinds]
        t = ((1 - lengths / reach) / WIDTH).clamp(0, 1)
        moved = t - t**4 * (2.5 + t * (t - 3))  # the integral of 1 − smooth_step
        return torch.where(lengths < reach, reach * (1 - WIDTH * moved), lengths)

    def crowded_share(self, graph: Graph, lengths: Tensor, bonds: Tensor) -> Tensor:
        """[atoms]: how much of each one's energy is the repulsion's alone."""
        found = crowding(graph, lengths.double(), bonds.double(), self.cutoff) / self.crowding
        crowded = smooth_step((found - CROWDED) / (CRUSHED - CROWDED))
        found = density(graph, lengths.double(), self.cutoff) / self.density
        return crowded + (1 - crowded) * smooth_step((found - DENSE) / (DENSEST - DENSE))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        if f"{prefix}reach" in state_dict:
            state_dict.setdefault(f"{prefix}density", torch.tensor(torch.inf))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        buffers = state["_buffers"]
        buffers.setdefault("density", torch.full_like(buffers["crowding"], torch.inf))
        super().__setstate__(state)


def element_rows(graph: Graph, numbers: Tensor) -> Tensor:
    """[atoms]: each one's place among the elements' atomic `numbers`."""
    return (graph.numbers.unsqueeze(-1) == numbers).long().argmax(1)


def pair_kinds(graph: Graph, numbers: Tensor) -> Tensor:
    """[pairs]: each one's place in the upper triangle of a flat [elements, elements] table."""
    first, second = element_rows(graph, numbers)[graph.pairs].unbind(1)
    return torch.minimum(first, second) * len(numbers) + torch.maximum(first, second)
