"""Our blocks in a model of your own, compiled, and trained with one line."""

import torch
from torch import nn

from mlip_muon import Auto, make_plan
from mlip_muon.nn import EdgeMLP, IrrepsLinear


class Dipole(nn.Module):
    """A vector for each molecule, from the vectors to its atoms."""

    def __init__(self):
        super().__init__()
        self.radial = EdgeMLP([4, 16, 8])
        self.mix = IrrepsLinear("8x1o", "8x1o")
        self.readout = IrrepsLinear("8x1o", "1x1o")

    def forward(self, vectors):  # [molecules, atoms, 3]
        basis = torch.exp(-((vectors.norm(dim=-1, keepdim=True) - torch.arange(4)) ** 2))
        features = (self.radial(basis).unsqueeze(-1) * vectors.unsqueeze(-2)).mean(1)
        return self.readout(self.mix(features.flatten(1)))


torch.manual_seed(0)
vectors = torch.randn(64, 6, 3)
dipoles = (vectors * torch.cos(vectors.norm(dim=-1, keepdim=True))).mean(1)

model = torch.compile(Dipole(), fullgraph=True)
print(make_plan(model))
optimizer = Auto(model)
for step in range(101):
    optimizer.zero_grad()
    loss = (model(vectors) - dipoles).square().mean()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.5f}")
