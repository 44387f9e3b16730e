"""Our potential as a model of torch-sim's."""

import copy
from os import PathLike
from typing import Any

import torch
from ase.stress import voigt_6_to_full_3x3_stress
from torch import Tensor
from torch_sim.models.interface import ModelInterface

from mlip_muon.data import Graph, make_graph
from mlip_muon.data.batch import join_pairs
from mlip_muon.data.dataset import check_elements
from mlip_muon.potential import Potential, load_potential
from mlip_muon.potential.device import choose_device

VOIGT = voigt_6_to_full_3x3_stress(range(6)).astype(int).tolist()


class TorchSimModel(ModelInterface):
    """All systems of a state in one pass. Their neighbours are found on the CPU.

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
        self.potential = model.to(self._device).eval().requires_grad_(False)

    def forward(self, state: Any, **_: Any) -> dict[str, Tensor]:
        """Energy [systems] in eV, forces [atoms, 3] in eV/Å and stress [systems, 3, 3] in eV/Å³."""
        check_elements(state.atomic_numbers.cpu().numpy(), self.potential.elements)
        graphs = [make_graph(atoms, self.potential.config.cutoff) for atoms in state.to_atoms()]
        graph = Graph(
            state.atomic_numbers.long(),
            state.system_idx,
            join_pairs([x.pairs.numpy() for x in graphs], [len(x.numbers) for x in graphs]),
            torch.cat([x.vectors for x in graphs]),
            torch.cat([x.volumes for x in graphs]),
        )
        energy, forces, stress, _energies = self.potential(graph.to(self._device))
        found = {"energy": energy, "forces": forces, "stress": stress[:, torch.tensor(VOIGT)]}
        return {name: x.to(self._dtype) for name, x in found.items()}
