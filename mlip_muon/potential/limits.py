"""Where a potential's training data end, and the repulsion takes over from its network."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mlip_muon.data.graph import Graph
from mlip_muon.potential.repulsion import smooth_step

START, WIDTH = 0.95, 0.2  # of a pair's shortest distance; of its reach
# In units of the most crowded training atom's. Networks were seen to dive from about 3 on.
CROWDED, CRUSHED = 1.5, 3.0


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


class Limits(nn.Module):
    """What the training frames held. Inside it, the limits change nothing.

    Attributes:
        shortest: [elements, elements] in Å; the cutoff for a pair that no frame has.
        frames: [elements, elements]: how many frames have each pair.
        crowding: That of the most crowded atom.
        reach: [elements, elements] in Å: where the repulsion begins.
    """

    shortest: Tensor
    frames: Tensor
    crowding: Tensor
    reach: Tensor

    def __init__(self, elements: int, cutoff: float) -> None:
        super().__init__()
        self.cutoff, table = cutoff, torch.zeros(elements, elements, dtype=torch.float64)
        self.register_buffer("shortest", table + cutoff)
        self.register_buffer("frames", table.long())
        self.register_buffer("crowding", table.new_ones(()))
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
            found = crowding(graph, lengths, all_bonds.flatten()[kinds], self.cutoff)
            self.crowding = self.crowding.maximum(found.max())
        shortest, frames = shortest.view_as(all_bonds), frames.view_as(all_bonds)
        self.shortest = shortest.minimum(shortest.T)
        self.frames = self.frames + frames + frames.triu(1).T

        # Where both elements mostly have other partners, the network carries over what it has
        # learnt with those, and the pair's own few frames say little of where that ends.
        most = self.frames.amax(1)
        is_rare = 2 * self.frames < most.minimum(most[:, None])
        closest = (self.shortest / all_bonds).amin(1)
        with_others = closest.maximum(closest[:, None]) * all_bonds
        self.reach = START * torch.where(is_rare, with_others, self.shortest)

    def held(self, lengths: Tensor, kinds: Tensor) -> Tensor:
        """[pairs] in Å: the lengths that the network sees, which come to rest inside the reach."""
        reach = self.reach.flatten().to(lengths.dtype)[kinds]
        t = ((1 - lengths / reach) / WIDTH).clamp(0, 1)
        moved = t - t**4 * (2.5 + t * (t - 3))  # the integral of 1 − smooth_step
        return torch.where(lengths < reach, reach * (1 - WIDTH * moved), lengths)

    def crowded_share(self, graph: Graph, lengths: Tensor, bonds: Tensor) -> Tensor:
        """[atoms]: how much of each one's energy is the repulsion's alone."""
        found = crowding(graph, lengths.double(), bonds.double(), self.cutoff) / self.crowding
        return smooth_step((found - CROWDED) / (CRUSHED - CROWDED))


def pair_kinds(graph: Graph, numbers: Tensor) -> Tensor:
    """[pairs]: each one's place in the upper triangle of a flat [elements, elements] table."""
    first, second = (graph.numbers.unsqueeze(-1) == numbers).long().argmax(1)[graph.pairs].unbind(1)
    return torch.minimum(first, second) * len(numbers) + torch.maximum(first, second)
