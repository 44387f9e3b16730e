"""Our potential as a model of torch-sim's."""

import copy
from os import PathLike
from typing import Any

import torch
from ase.stress import voigt_6_to_full_3x3_stress
from torch import Tensor
from torch_sim.models.interface import ModelInterface
from torch_sim.neighbors import torchsim_nl

from mlip_muon.data import Graph
from mlip_muon.data.dataset import check_elements
from mlip_muon.potential import Potential, load_potential
from mlip_muon.potential.device import choose_device
from mlip_muon.potential.lone_atoms import check_lone_atoms

VOIGT = voigt_6_to_full_3x3_stress(range(6)).astype(int).tolist()


class TorchSimModel(ModelInterface):
    """All systems of a state in one pass., with torch-sim's neighbour list.

    Args:
        model: A `Potential`, or the path of a `.safetensors` file.
        device: "cpu", "cuda", "cuda:N" or "auto".
        dtype: Of the state and the results. The network keeps its own.
    """

    def __init__(
        self,
        model: Potential | str | PathLike[str],
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float64,
    ) -> None:
        super().__init__()
        self._device, self._dtype = choose_device(str(device)), dtype
        self._compute_forces = self._compute_stress = True
        model = copy.deepcopy(model) if isinstance(model, Potential) else load_potential(model)
        self.potential = model.to(self._device).eval().requires_grad_(False).fuse()
        self._guessed = set(model.elements) - set(model.card.get("isolated", []))

    def forward(self, state: Any, **_: Any) -> dict[str, Tensor]:
        """Energy [systems] in eV, forces [atoms, 3] in eV/Å and stress [systems, 3, 3] in eV/Å³."""
        check_elements(state.atomic_numbers.cpu().numpy(), self.potential.elements)
        graph = _graph(state, self.potential.config.cutoff).to(self._device)
        pairs = graph.frames[graph.pairs[:, 0]].bincount(minlength=len(graph.volumes))
        check_lone_atoms(graph.numbers[pairs[graph.frames] == 0].cpu().numpy(), self._guessed)
        energy, forces, stress, _energies = self.potential(graph)
        found = {"energy": energy, "forces": forces, "stress": stress[:, torch.tensor(VOIGT)]}
        return {name: x.to(self._dtype) for name, x in found.items()}


def _graph(state: Any, cutoff: float) -> Graph:
    cells, positions = state.row_vector_cell, state.positions
    periodic = state.pbc.expand(len(cells), 3)
    (first, second), systems, shifts = torchsim_nl(
        positions, cells, periodic, cutoff, state.system_idx
    )
    # It lists both edges of a pair. Those of an atom and its own image have opposite shifts.
    is_forward = (shifts.sign() * shifts.new_tensor([4, 2, 1])).sum(1) > 0
    once = (first < second) | ((first == second) & is_forward)
    pairs = torch.stack([first, second], 1)[once].long()
    images = torch.einsum("pi,pij->pj", shifts[once].to(cells), cells[systems[once]])
    vectors = positions[pairs[:, 1]] - positions[pairs[:, 0]] + images
    volumes = cells.det().abs().double()
    volumes = volumes.where(periodic.any(1) & (volumes > 0), torch.inf)
    return Graph(state.atomic_numbers.long(), state.system_idx, pairs, vectors, volumes)
