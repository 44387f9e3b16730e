"""A tiny potential of pair terms, with a matrix for each element, a bias, and two kinds of head."""

import torch
from ase import Atoms
from e3nn import o3
from torch import nn

ELEMENTS = (1, 8, 29)


class Pairs(nn.Module):
    def __init__(self, width=12, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.radial = nn.Linear(8, width)
            self.mix = o3.FullyConnectedTensorProduct(f"{width}x0e", "3x0e", "6x0e")
            self.head = nn.Linear(6, 1)

    def forward(self, atoms):
        """[atoms, 3] forces. The cell is ignored."""
        like = self.head.weight
        positions = torch.tensor(atoms.positions).to(like).requires_grad_()
        kinds = torch.eye(3).to(like)[[ELEMENTS.index(z) for z in atoms.numbers]]
        first, second = (1 - torch.eye(len(atoms))).nonzero().T
        lengths = (positions[first] - positions[second]).norm(dim=1, keepdim=True)
        basis = (-2 * (lengths - torch.linspace(0.5, 5, 8)) ** 2).exp()
        features = self.mix(self.radial(basis).tanh(), kinds[first])
        energy = self.head(features.tanh()).sum()
        return -torch.autograd.grad(energy, positions, create_graph=True)[0]


def dimers(low, high, count, symbols="Cu2"):
    """Their lengths are in Å."""
    return [
        Atoms(symbols, [[0, 0, 0], [x, 0, 0]]) for x in torch.linspace(low, high, count).tolist()
    ]


def moved(model, distance):
    """As by training, so that its layers no longer look freshly drawn."""
    generator = torch.Generator().manual_seed(0)
    for p in model.parameters():
        p.data *= 1 + distance * torch.randn(p.shape, generator=generator)
    return model
