"""The graph that `Auto(compile=True)` gives a GPU. It is traced and run, and no code is generated.

A step sees a model's blocks alone, so each model here stands for all with its kinds of block.
"""

import pytest
import torch
from e3nn import o3
from torch import nn

from mlip_muon import Auto
from mlip_muon.optim.rules.auto import kernel
from mlip_muon.potential import ModelConfig, Potential
from tests.optim.reference import set_gradients, weights


def plain():
    """Torch's own layers, one of them cut into tiles."""
    layers = nn.Embedding(3, 6), nn.MultiheadAttention(6, 2), nn.Conv1d(2, 6, 3), nn.LayerNorm(6)
    return nn.ModuleList([*layers, nn.Linear(6, 300)])


def equivariant():
    """As in NequIP, Allegro, MACE and SevenNet: maps in pieces, and one for each element."""
    pieces = o3.Linear("3x0e+2x0e", "4x0e+2x0e", instructions=[(0, 0), (1, 0), (1, 1)])
    return nn.ModuleList([pieces, o3.FullyConnectedTensorProduct("5x0e+4x1o", "3x0e", "6x0e+2x1o")])


def many_elements():
    """From 16 named elements on, they share their steps."""
    config = ModelConfig(layers=2, l_max=1, width=4, radial_width=4, radial_depth=1)
    return Potential(config, range(20, 38))


@pytest.fixture
def graphs(monkeypatch):
    """Those that were traced. They have Inductor's decompositions, and no write in place."""
    found, compile = [], torch.compile

    def backend(graph, inputs):
        found.append(torch._dynamo.lookup_backend("aot_eager_decomp_partition")(graph, inputs))
        return found[-1]

    def traced(function, options=None, **rest):
        return compile(function, backend=backend, **rest)

    monkeypatch.setattr(kernel, "DEVICES", ())
    monkeypatch.setattr(torch, "compile", traced)
    return found


@pytest.mark.parametrize(
    ("build", "pretrained"), [(plain, False), (equivariant, True), (many_elements, False)]
)
def test_one_graph_takes_the_steps_of_torchs_operators(build, pretrained, graphs):
    changes = []
    for compile in True, False:
        torch.manual_seed(0)
        model = build().double()
        optimizer, start = Auto(model, pretrained=pretrained, compile=compile), weights(model)
        for step in range(8):
            set_gradients(model, step)
            if build is many_elements:  # they share only once a batch has lacked some
                model.embedding.weight.grad[step::8] = 0
            optimizer.param_groups[0]["lr"] = 1 - 0.05 * step
            optimizer.step(skip=step == 3)
        changes.append({name: x - start[name] for name, x in weights(model).items()})
    assert len(graphs) == 1
    assert ("shares steps" in str(optimizer.plan)) == (build is many_elements)
    for name, expected in changes[1].items():
        assert (changes[0][name] - expected).norm() < 1e-5 * expected.norm(), name
