"""Run by test_mace.py, in MACE's environment."""

import warnings
from pathlib import Path

import mace  # noqa: F401  (first: it lets e3nn 0.4.4 load its constants)

# isort: split
import cuequivariance as cue
import cuequivariance_torch as cuet
import numpy as np
import torch
from ase.build import molecule
from e3nn import o3, set_optimization_defaults
from mace import data, modules, tools
from mace.cli import convert_e3nn_cueq
from mace.modules import blocks
from mace.modules.lora import inject_LoRAs
from mace.modules.wrapper_ops import CuEquivarianceConfig

from mlip_muon import Auto, Muon, make_plan, param_groups
from mlip_muon.nn import IrrepsLinear

SKIP = [{"type": "FullyConnectedTensorProduct"}]


def model_of(
    cueq_config, first="RealAgnosticInteractionBlock", correlation=2, max_ell=2, **options
):
    usual = "RealAgnosticResidualInteractionBlock"
    block = modules.interaction_classes[first if "Residual" in first else usual]
    return modules.ScaleShiftMACE(
        atomic_inter_scale=1.0,
        atomic_inter_shift=0.0,
        r_max=4.0,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=max_ell,
        interaction_cls=block,
        interaction_cls_first=modules.interaction_classes[first],
        num_interactions=2,
        num_elements=3,
        hidden_irreps=o3.Irreps("32x0e+32x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        atomic_energies=np.zeros(3),
        avg_num_neighbors=8.0,
        atomic_numbers=[1, 6, 8],
        correlation=correlation,
        gate=torch.nn.functional.silu,
        cueq_config=cueq_config,
        **options,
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
for group, x, y in ("SO3", "0", "1"), ("SU2", "0", "1"), ("O3", "0e", "1o"):
    ins, outs = (cue.Irreps(group, f"{a}x{x}+{b}x{y}") for a, b in ((4, 2), (5, 3)))
    assert make_plan(cuet.Linear(ins, outs, **options))["weight"].describe_blocks() == "4x5, 2x3"
ins, outs, elements = (cue.Irreps("SO3", x) for x in ("4x0+2x1", "5x0+3x1", "2x0"))
product = cuet.FullyConnectedTensorProduct(ins, elements, outs, **options)
assert Auto(product).plan["weight"].describe_blocks() == "2*(4x5), 2*(2x3)"
vectors = torch.eye(10)[4::3]  # the first component of each
assert_orthogonal(cuet.Linear(ins, outs, **options), lambda m: m(vectors)[:, 5::3])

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


def contraction(ins, outs, order, original_mace=True):
    return cuet.SymmetricContraction(
        irreps(ins), irreps(outs), order, 2, original_mace=original_mace, **options
    )


# A state from when the contraction was one block goes on with that block.
stored = torch.load(Path(__file__).parents[1] / "stored/5/contraction.pt", weights_only=True)
layer = contraction("4x0e+4x1o", "4x0e+4x1o", 2)
layer.weight.data.copy_(stored["before"])
optimizer = Auto(layer)
assert optimizer.plan["weight"].describe_blocks() == "4*(2x4), 4*(1x4)"
optimizer.load_state_dict(stored["optimizer"])
assert optimizer.plan["weight"].describe_blocks() == "2*(6x4)"
for layer.weight.grad in stored["gradients"]:
    optimizer.step()
change, expected = (x - stored["before"] for x in (layer.weight, stored["after"]))
# It goes on under today's recipe, whose warm-up is half as long.
assert torch.cosine_similarity(change.flatten(), expected.flatten(), 0) > 0.99
assert 0.9 < change.norm() / expected.norm() < 2.1

# Order 4 has fewer paths than could be coupled, and 1e has none of order 1.
ins, outs = "2x0e+2x1o", "2x0e+2x1o+2x1e"
theirs = modules.SymmetricContraction(o3.Irreps(ins), o3.Irreps(outs), 4, num_elements=2)
shapes = [p.shape for p in theirs.parameters() if p.requires_grad]
assert [x.shape for x in Auto(contraction(ins, outs, 4)).plan["weight"].blocks] == shapes


def forces_in_training(model):
    """After no step, and after each of three."""
    frame = data.AtomicData.from_config(
        data.config_from_atoms(molecule("CH3OH")), tools.AtomicNumberTable([1, 6, 8]), 4.0
    )
    batch, optimizer, seen = tools.torch_geometric.Batch.from_data_list([frame]), Auto(model), []
    for _ in range(4):
        forces = model(batch.to_dict(), training=True)["forces"]
        seen.append(forces.detach())
        optimizer.zero_grad()
        (forces - batch.positions).square().sum().backward()
        optimizer.step()
    return torch.stack(seen)


# `--enable_cueq` converts the model so. The function is then the same, and must stay the same.
torch.set_default_dtype(torch.float64)
set_optimization_defaults(jit_script_fx=False)  # scripting would take longer than these steps
for is_reduced in False, True:
    torch.manual_seed(0)
    model = model_of(None, correlation=3, max_ell=1, use_reduced_cg=is_reduced)
    converted = convert_e3nn_cueq.run(model)
    ours, theirs = (forces_in_training(x).diff(dim=0).flatten(1) for x in (converted, model))
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
    assert errors.max() < 1e-8, errors
