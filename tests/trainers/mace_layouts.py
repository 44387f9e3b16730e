"""Run by test_mace.py, in MACE's environment."""

import warnings

import mace  # noqa: F401  (first: it lets e3nn 0.4.4 load its constants)

# isort: split
import cuequivariance as cue
import cuequivariance_torch as cuet
import numpy as np
import torch
from e3nn import o3
from mace import modules
from mace.modules import blocks
from mace.modules.lora import inject_LoRAs
from mace.modules.wrapper_ops import CuEquivarianceConfig

from mlip_muon import Auto, Muon, make_plan, param_groups
from mlip_muon.nn import IrrepsLinear

SKIP = [{"type": "FullyConnectedTensorProduct"}]


def model_of(cueq_config, first="RealAgnosticInteractionBlock"):
    usual = "RealAgnosticResidualInteractionBlock"
    block = modules.interaction_classes[first if "Residual" in first else usual]
    return modules.MACE(
        r_max=4.0,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=2,
        interaction_cls=block,
        interaction_cls_first=modules.interaction_classes[first],
        num_interactions=2,
        num_elements=3,
        hidden_irreps=o3.Irreps("32x0e+32x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        atomic_energies=np.zeros(3),
        avg_num_neighbors=8.0,
        atomic_numbers=[1, 6, 8],
        correlation=2,
        gate=torch.nn.functional.silu,
        cueq_config=cueq_config,
    )


def plan_of(cueq_config):
    model = model_of(cueq_config)
    with warnings.catch_warnings(action="error"):
        plan = make_plan(model, include=SKIP)
    for entry in plan:
        assert entry.blocks or entry.reason.startswith(("embedding", "readout", "contraction")), (
            entry
        )
    assert plan["node_embedding.linear.weight"].rule == "adamw"
    assert plan["interactions.0.skip_tp.weight"].describe_blocks() == "9*(32x32)"
    return {entry.name: entry.blocks for entry in plan if entry.blocks}


assert plan_of(None) == plan_of(CuEquivarianceConfig(enabled=True, optimize_all=True))


def assert_orthogonal(module, outputs, include=None):
    """After one exact update from zero, the module's own map has equal singular values."""
    torch.nn.init.zeros_(module.weight)
    module.weight.grad = torch.randn_like(module.weight)
    Muon(param_groups(module, include=include), ns_steps=20, precision="float32").step()
    values = torch.linalg.svdvals(outputs(module))
    assert values.min() > 0.999 * values.max() > 0, values


def irreps(text):
    return cue.Irreps("O3", text)


options = {"layout": cue.mul_ir, "method": "naive"}
for linear in (
    o3.Linear("4x0e+3x0e", "5x0e+4x0e"),
    cuet.Linear(irreps("4x0e+3x0e"), irreps("5x0e+4x0e"), **options),
):
    assert_orthogonal(linear, lambda m: m(torch.eye(7)))
product = cuet.FullyConnectedTensorProduct(
    irreps("4x0e+3x0e"), irreps("2x0e"), irreps("5x0e"), **options
)
assert_orthogonal(product, lambda m: m(torch.eye(7), torch.eye(2)[[1] * 7]), SKIP)

theirs, ours = (cls("4x0e+2x1o", "3x0e+5x1o", biases=True) for cls in (o3.Linear, IrrepsLinear))
ours.load_state_dict(theirs.state_dict())
x = torch.randn(3, 10)
torch.testing.assert_close(ours(x), theirs(x))


def assert_only_the_last_moves(module, outputs):
    """`outputs()` has a row for each element or head. One that has become absent stands still."""
    optimizer = Auto(module)
    for row in 0, 0, 1:
        before = outputs().detach()
        optimizer.zero_grad()
        outputs()[row].square().sum().backward()
        optimizer.step()
        assert (outputs() != before).any(1).nonzero().tolist() == [[row]], module


x, silu = torch.randn(5, 8), torch.nn.functional.silu
for readout in (
    blocks.LinearReadoutBlock(o3.Irreps("8x0e"), o3.Irreps("3x0e")),
    *(
        cls(o3.Irreps("8x0e"), o3.Irreps("12x0e"), silu, o3.Irreps("3x0e"), 3)
        for cls in (blocks.NonLinearReadoutBlock, blocks.NonLinearBiasReadoutBlock)
    ),
):
    assert_only_the_last_moves(
        readout, lambda m=readout: torch.stack([m(x, torch.full([5], k))[:, k] for k in range(3)])
    )

non_linear = model_of(None, "RealAgnosticResidualNonLinearInteractionBlock")
for table in (
    non_linear.interactions[0].source_embedding,
    non_linear.interactions[1].target_embedding,
):
    assert_only_the_last_moves(non_linear, lambda m=table: m(torch.eye(3)))
assert make_plan(non_linear, include=r"\.skip_tp\.")["interactions.0.skip_tp.weight"].rule == "muon"

plan = Auto(inject_LoRAs(model_of(None))).plan
assert plan.shares() == {"auto": 1}
assert plan["node_embedding.linear.lora_A.weight"].describe_blocks() == "3*(1x4)"
assert plan["interactions.0.conv_tp_weights.layer0.lora_A"].describe_blocks() == "8x4"
