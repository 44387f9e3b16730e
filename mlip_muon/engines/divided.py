"""Our potential on atoms that an engine has divided among MPI processes.

A process computes its own atoms alone. After each layer it gets the features of their neighbours
from those atoms' owners, so one cutoff of halo serves a network of any depth.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from mlip_muon.data.dataset import check_elements
from mlip_muon.data.graph import Graph
from mlip_muon.data.neighbours import check_geometry, find_pairs
from mlip_muon.errors import InputError
from mlip_muon.potential import Potential
from mlip_muon.potential.derivatives import differentiate


class Results(NamedTuple):
    energy: float  # eV, of all atoms
    forces: np.ndarray  # [own atoms, 3] eV/Å
    virial: np.ndarray  # [6] eV, of all atoms, in Voigt order


class Halo:
    """A process's rows are its own atoms, and then its halo's, in the order of their owners."""

    def __init__(self, world: Any, counts: np.ndarray, halo: np.ndarray) -> None:
        """`counts` are each process's atoms, and `halo` indexes them all, in rising order."""
        self.world, self.own = world, int(counts[world.rank])
        bounds = np.concatenate([[0], np.cumsum(counts)])
        wanted = np.split(halo, np.searchsorted(halo, bounds[1:-1]))
        asked = world.alltoall(wanted)
        self.rows = torch.from_numpy(np.concatenate(asked) - bounds[world.rank])
        self.sent, self.received = (np.array([len(x) for x in parts]) for parts in (asked, wanted))

    def _swap(self, values: Tensor, sent: np.ndarray, received: np.ndarray) -> Tensor:
        width = values.shape[1:].numel()
        found = torch.empty(received.sum(), *values.shape[1:], dtype=values.dtype)
        outgoing = values.detach().cpu().contiguous().numpy()
        self.world.Alltoallv([outgoing, width * sent], [found.numpy(), width * received])
        return found.to(values.device)

    def fill(self, values: Tensor) -> Tensor:
        """With the halo's rows as their owners have them."""
        theirs = self._swap(values[self.rows], self.sent, self.received)
        return torch.cat([values[: self.own], theirs])

    def fold(self, values: Tensor) -> Tensor:
        """The transpose of `fill`: the halo's rows are added to their owners', and become zero."""
        theirs = self._swap(values[self.own :], self.received, self.sent)
        folded = values.index_add(0, self.rows.to(values.device), theirs)
        folded[self.own :] = 0
        return folded

    def exchange(self, features: list[Tensor]) -> list[Tensor]:
        """In one message, so that all processes take the derivatives in one order."""
        joined = _Fill.apply(torch.cat(features, 1), self)
        return list(joined.split([x.shape[1] for x in features], 1))


class _Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, halo: Halo) -> Tensor:
        ctx.halo = halo
        return halo.fill(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.halo.fold(grad), None


def calculate(model: Potential, own: Atoms, world: Any) -> Results:
    """Every process of the mpi4py communicator calls this, with its own atoms in the whole cell.

    Each checks all atoms, so that all raise an error or none does, and none is left waiting.
    """
    numbers, positions = zip(*world.allgather((own.numbers, own.positions)), strict=True)
    counts = np.array([len(x) for x in numbers])
    whole = Atoms(np.concatenate(numbers), np.concatenate(positions), cell=own.cell, pbc=own.pbc)
    check_elements(whole.numbers, model.elements)
    check_geometry(whole)
    mine = counts[: world.rank].sum() + np.arange(len(own))
    graph, others = _graph(whole, mine, model.config.cutoff)
    halo = Halo(world, counts, others)

    def energies(graph: Graph) -> Tensor:
        found = model.atom_energies(graph, halo.exchange)
        return torch.cat([found[: len(own)], found.new_zeros(len(others))])

    found = differentiate(energies, graph.to(model.shifts.device), model.dtype, False)
    forces = halo.fold(found.forces)[: len(own)].double().cpu().numpy()
    sums = torch.cat([found.energy, -found.stress[0].double()]).cpu().numpy()
    sums = world.allreduce(np.append(sums, forces.sum()))
    if not np.isfinite(sums).all():
        raise InputError("the forces are not finite. Look for atoms that lie on one another.")
    return Results(sums[0], forces, sums[1:7])


def _graph(whole: Atoms, mine: np.ndarray, cutoff: float) -> tuple[Graph, np.ndarray]:
    """Of the pairs that have one of these atoms, and the indices of the other atoms in them."""
    near = np.concatenate([mine, np.setdiff1d(_near(whole, mine, cutoff), mine)])
    pairs, vectors = np.empty((0, 2), np.int64), np.empty((0, 3))
    if len(near):
        pairs, vectors = find_pairs(whole[near], cutoff)
    is_mine = (pairs[:, 0] < len(mine)) | (pairs[:, 1] < len(mine))
    pairs, vectors = pairs[is_mine], vectors[is_mine]
    is_used = np.bincount(pairs.ravel(), minlength=len(near)) > 0
    is_used[: len(mine)] = True
    rows, pairs = near[is_used], (np.cumsum(is_used) - 1)[pairs]
    arrays = whole.numbers[rows], np.zeros_like(rows), pairs, vectors, np.ones(1)
    return Graph(*map(torch.from_numpy, arrays)), rows[len(mine) :]


def _near(whole: Atoms, mine: np.ndarray, cutoff: float) -> np.ndarray:
    """The atoms inside a box around these, along the cell's own axes."""
    if not len(mine):
        return mine
    inverse = np.linalg.inv(whole.cell.complete())
    scaled, margin = whole.positions @ inverse, cutoff * np.linalg.norm(inverse, axis=0)
    low, high = scaled[mine].min(0) - margin, scaled[mine].max(0) + margin
    inside = np.where(whole.pbc, (scaled - low) % 1, scaled - low)
    return np.flatnonzero(((inside >= 0) & (inside <= high - low)).all(1))
