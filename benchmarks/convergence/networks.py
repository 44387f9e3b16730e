"""Other projects' networks, behind the interface that our trainer drives."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import peers
from mlip_muon.data import Graph
from mlip_muon.potential import ModelConfig, Potential


class _Guest(Potential):
    def __init__(self, config: ModelConfig, *constants: Any) -> None:
        super().__init__(config, *constants, repulsion=False)
        del self.embedding, self.layers, self.readout

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def atom_energies(self, graph: Graph) -> Tensor:
        types = (graph.numbers.unsqueeze(1) == self.numbers).int().argmax(1)
        edges = torch.cat([graph.pairs, graph.pairs.flip(1)]).T
        learned = self.learned(types, edges, torch.cat([graph.vectors, -graph.vectors]))
        return learned.flatten() * self.scale + self.shifts[types]

    def learned(self, types: Tensor, edges: Tensor, vectors: Tensor) -> Tensor:
        raise NotImplementedError


class NequIP(_Guest):
    def __init__(self, config: ModelConfig, *constants: Any) -> None:
        super().__init__(config, *constants)
        options = {"seed": torch.initial_seed(), "avg_num_neighbors": self.neighbours.item()}
        options["compile_mode"] = "compile"  # builds it without TorchScript, so it can be traced
        self.network = peers.nequip_like(config, self.elements, **options).model.func

    def learned(self, types: Tensor, edges: Tensor, vectors: Tensor) -> Tensor:
        inputs = {"atom_types": types, "edge_index": edges, "edge_vectors": vectors}
        return self.network(inputs)["atomic_energy"]


class SchNet(_Guest):
    """torch-geometric's, made of `nn.Linear`. It is given our edges, for periodic cells."""

    def __init__(self, config: ModelConfig, *constants: Any) -> None:
        from torch_geometric.nn.models import SchNet

        super().__init__(config, *constants)
        self.network = SchNet(config.width, config.width, config.layers, 20, config.cutoff)
        for interaction in self.network.interactions:
            del interaction.mlp  # a second name of `conv.nn`, which tracing cannot follow

    def learned(self, types: Tensor, edges: Tensor, vectors: Tensor) -> Tensor:
        net, lengths = self.network, vectors.square().sum(1).sqrt()
        features, basis = net.embedding(self.numbers[types]), net.distance_expansion(lengths)
        for interaction in net.interactions:
            features = features + interaction(features, edges, lengths, basis)
        return net.lin2(net.act(net.lin1(features)))


# None has a repulsive core, so that all that they predict is learnt.
NETWORKS = {
    "ours": (partial(Potential, repulsion=False), ModelConfig()),
    "nequip": (NequIP, ModelConfig(l_max=1)),
    "schnet": (SchNet, ModelConfig()),
}
