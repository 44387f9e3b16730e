"""Run by test_large.py, in the environment of fairchem and MatterSim."""

import torch
from fairchem.core.models.uma.nn.layer_norm import EquivariantRMSNormArraySphericalHarmonicsV2
from fairchem.core.models.uma.nn.mole import MOLE, MOLEGlobals
from fairchem.core.models.uma.nn.so3_layers import SO3_Linear
from mattersim.forcefield.m3gnet.m3gnet import M3Gnet
from mattersim.forcefield.potential import Potential

from mlip_muon import Auto, Muon, make_plan


def assert_orthogonal(module, weight, maps):
    """After one exact update from zero, each of the module's own maps has equal singular values."""
    torch.nn.init.zeros_(weight).grad = torch.randn_like(weight)
    Muon(module, ns_steps=20, precision="float32").step()
    for matrix in maps():
        values = torch.linalg.svdvals(matrix)
        assert values.min() > 0.999 * values.max() > 0, values


linear = SO3_Linear(4, 6, lmax=2)
basis = torch.eye(4)[:, None].expand(4, 9, 4)
assert_orthogonal(linear, linear.weight, lambda: linear(basis).unbind(1))

mixing = MOLEGlobals(torch.eye(3), torch.tensor([4, 4, 4]))
experts = MOLE(3, 4, 6, mixing, bias=True)
torch.nn.init.zeros_(experts.bias)
assert_orthogonal(experts, experts.weights, lambda: experts(torch.eye(4).repeat(3, 1)).split(4))

assert not any(
    x.decay or x.blocks for x in make_plan(EquivariantRMSNormArraySphericalHarmonicsV2(2, 8))
)

model = M3Gnet(num_blocks=1, units=8, device="cpu")
Potential(model).save("small/model.pth")
optimizer, one_hot = Auto(model), torch.eye(95)
for element in 3, 7:
    before = model.atom_embedding(one_hot).detach()
    optimizer.zero_grad()
    model.atom_embedding(one_hot[element]).square().sum().backward()
    optimizer.step()
    assert (model.atom_embedding(one_hot) != before).any(1).nonzero().tolist() == [[element]]
