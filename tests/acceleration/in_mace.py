"""Accelerated MACE models against their own code. Run it in MACE's environment."""

import copy

import torch
from mace.calculators import MACECalculator

from benchmarks.acceleration import models
from mlip_muon import accelerate
from tests.acceleration.same import (
    assert_close,
    assert_same,
    kernel_calls,
    results,
    saved,
    structures,
)

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
FRAMES = structures()[0]


def build(irreps, *blocks, **options):
    names = [f"RealAgnostic{x}InteractionBlock" for x in blocks]
    return models.mace([1, 6, 8], irreps, names, **{"radial_MLP": [8], "max_ell": 2} | options)


usual = build("4x0e+4x1o+4x2e", "", "Residual")
fast = assert_same(usual, 1e-10)


def outputs(model, key, frames, **options):
    return model(usual.batch(frames).to_dict(), **options)[key]


for key, option in ("edge_forces", "compute_edge_forces"), ("hessian", "compute_hessian"):
    found = (outputs(x, key, FRAMES[1:2], **{option: True}) for x in (fast, usual.model))
    assert_close(*([x] for x in found), 1e-10)

# Its tables are part of its state, and a checkpoint may bring others.
state = usual.model.state_dict()
state |= {key: -x.flip(-1) for key, x in state.items() if "U_matrix" in key or "_w3j_" in key}
for model in fast, usual.model:
    model.load_state_dict(state)
assert_close(results(usual, fast, FRAMES), results(usual, usual.model, FRAMES), 1e-10)

plain = saved(fast)
assert type(plain) is type(usual.model)
calculator = MACECalculator(models=[plain], default_dtype="float64")
expected = calculator.get_forces(FRAMES[0])
accelerate(calculator).reset()
assert kernel_calls(lambda: calculator.get_forces(FRAMES[0]))
assert abs(calculator.get_forces(FRAMES[0]) - expected).max() < 1e-10

others = {"max_ell": 1, "correlation": 2, "apply_cutoff": False}
assert_same(build("4x0e+4x1o", "ResidualNonLinear", "AttResidual", **others), 1e-10, [FRAMES])
torch.set_default_dtype(torch.float32)
dense = build("4x0e", "Density", "DensityResidual", use_agnostic_product=True, **others)
fast = assert_same(dense, 1e-4, [FRAMES])

from e3nn.util import jit  # noqa: E402

scripted = jit.compile(copy.deepcopy(fast))  # as `mace_run_train` ends
assert_close(*([outputs(x, "forces", FRAMES)] for x in (scripted, dense.model)), 1e-4)
