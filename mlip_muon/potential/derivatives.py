"""Forces and stress from the derivative of the energy by the edge vectors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mlip_muon.data.graph import Graph


class Prediction(NamedTuple):
    energy: Tensor  # [frames] eV, float64
    forces: Tensor  # [atoms, 3] eV/Å
    stress: Tensor  # [frames, 6] eV/Å³, in Voigt order and ASE's sign; zero without a volume
    energies: Tensor  # [atoms] eV, float64


def differentiate(
    atom_energies: Callable[[Graph], Tensor], graph: Graph, dtype: torch.dtype, training: bool
) -> Prediction:
    """Positions and strain act through the edge vectors alone, so one gradient gives both."""
    keep_graph = training and torch.is_grad_enabled()
    with torch.enable_grad():
        vectors = graph.vectors.detach().to(dtype).requires_grad_()
        energies = atom_energies(graph._replace(vectors=vectors))
        (pull,) = torch.autograd.grad(energies.sum(), vectors, create_graph=keep_graph)
    if not keep_graph:
        energies = energies.detach()

    frames = graph.volumes.shape[0]
    first, second = graph.pairs.unbind(1)
    forces = (
        pull.new_zeros(energies.shape[0], 3).index_add(0, first, pull).index_add(0, second, -pull)
    )
    edge = vectors.detach()
    # Voigt order: (x, y, z) with itself, then (y, z, x) with (z, x, y).
    by_pair = torch.cat([edge * pull, edge.roll(-1, 1) * pull.roll(1, 1)], dim=1)
    by_frame = pull.new_zeros(frames, 6).index_add(0, graph.frames[first], by_pair)
    energy = energies.new_zeros(frames).index_add(0, graph.frames, energies)
    return Prediction(energy, forces, by_frame / graph.volumes.to(dtype)[:, None], energies)
