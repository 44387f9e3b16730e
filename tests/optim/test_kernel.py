"""Auto's C++ kernel against its plain path."""

from functools import partial

import pytest
import torch
from e3nn import o3
from safetensors.torch import load_file
from torch import nn
from torch._dynamo.utils import counters

from mlip_muon import Auto
from mlip_muon.nn.linear import ElementLinear
from tests.conftest import ROOT
from tests.optim.reference import Count, set_gradients, weights, zoo
from tests.optim.trajectories import RECIPES, auto, trajectory


def network(dtype):
    """With padding, tiles, sides of odd length, many elements, and a block of pieces with a gap."""
    model = zoo()
    model.elements = range(50, 70)
    model["pieces"] = o3.Linear("9x0e+8x0e", "10x0e+3x0e", instructions=[(0, 0), (1, 0), (1, 1)])
    layers = nn.Linear(37, 150), nn.Linear(32, 48), nn.Linear(30, 45), ElementLinear([16], 20, [24])
    return model.update(dict(zip("abcd", layers, strict=True))) or model.to(dtype)


def changes(dtype, steps, make=Auto, **options):
    model = network(dtype)
    optimizer, start = make(model, **options), weights(model)
    for step in range(steps):
        set_gradients(model, step, 1e3 if step == 8 else 1e-4)
        model.d.weight.grad.view(16, 20, 24)[:, step % 3 :: 3] = 0
        model.b.weight.grad = None if step == 3 else model.b.weight.grad
        optimizer.step(skip=step == 6)
    found = {name: (x - start[name]).double() for name, x in weights(model).items()}
    return found, optimizer


def error(found, expected):
    return max((found[name] - x).norm() / x.norm() for name, x in expected.items())


@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize("threads", [1, 2])
def test_it_takes_the_same_steps(pretrained, threads):
    expected, _ = changes(torch.float64, 14, pretrained=pretrained)
    torch.set_num_threads(threads)
    try:
        found, _ = changes(torch.float64, 14, pretrained=pretrained, compile=True)
    finally:
        torch.set_num_threads(1)
    assert error(found, expected) < 1e-7


@pytest.mark.parametrize("name", [name for name in RECIPES if name.startswith("auto")])
def test_it_keeps_each_recipes_trajectory_through_a_spike_and_a_restart(name):
    stored = load_file(ROOT / "tests/stored/trajectories.safetensors")[name]
    assert ((trajectory(name, compile=True) - stored).norm(dim=1) / stored.norm(dim=1)).max() < 1e-5


@pytest.mark.parametrize(("recipe", "most"), [(3, 1e-5), (4, 4 * torch.finfo(torch.float16).eps)])
def test_its_bases_stay_orthogonal_on_ill_conditioned_statistics(recipe, most):
    torch.manual_seed(0)
    layer = nn.Linear(40, 24, bias=False)
    optimizer, mixing = auto(layer, compile=True, recipe=recipe), torch.randn(40, 40)
    for _ in range(3000):
        layer.weight.grad = (torch.randn(24, 40) * torch.logspace(0, -5, 40)) @ mixing
        optimizer.step()
    for side in "left", "right":
        basis = optimizer.state[layer.weight][f"{side}_basis_0"][0].double()
        assert torch.linalg.matrix_norm(basis.T @ basis - torch.eye(len(basis)), 2) < most


@pytest.mark.parametrize("recipe", [3, 4])
def test_in_float32_it_rounds_no_worse(recipe):
    """The first step has no basis yet. Later, rounding picks those that no gradient has reached."""
    for steps, least in (1, 1e-4), (14, 0):
        found = partial(changes, steps=steps, make=auto, recipe=recipe)
        exact, _ = found(torch.float64)
        plain, fused = (found(torch.float32, compile=x)[0] for x in (False, True))
        assert error(fused, exact) < max(least, 2 * error(plain, exact))


def test_it_needs_no_graph_and_no_product_of_torchs_and_the_plan_says_so():
    counters.clear()
    _, optimizer = changes(torch.float32, 2, compile=True)
    with Count() as count:
        optimizer.step()
    assert not counters["stats"] and not any("bmm" in x or "_qr" in x for x in count.names)
    assert len(count.names) < 50
    assert "Step: a C++ kernel" in str(optimizer.plan)
    assert "Step: torch's operators" in str(Auto(zoo()).plan)
