"""How Auto finds the length of its steps: from the weights at first, and then by the gradient."""

import copy
import math
from statistics import geometric_mean

import pytest
import torch
from e3nn import o3
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from mlip_muon import Auto
from mlip_muon.optim.structure.weights import deviations
from mlip_muon.potential import ModelConfig, Potential, load_potential
from tests.conftest import ROOT
from tests.optim.reference import assert_same, run, weights
from tests.optim.test_auto import PROBES, errors, network, task

DRAWS = [
    nn.init.normal_,
    nn.init.kaiming_uniform_,
    nn.init.orthogonal_,
    lambda x: nn.init.trunc_normal_(x, std=0.02),
    lambda x: nn.init.sparse_(x, 0.3),
]


def is_found_trained(model):
    run(model, optimizer := Auto(model), [0])
    (found,) = {group["pretrained"] for group in optimizer.param_groups}
    assert f"Weights: {'trained' if found else 'new'}" in str(optimizer.plan)
    return found


def new_layers(model):
    return [name for name, remark in Auto(model).plan.remarks.items() if "new" in remark]


@pytest.mark.parametrize("shape", [(4, 4), (8, 64), (64, 8), (40, 40)])
def test_independent_draws_deviate_as_a_normal_variable_does(shape):
    found = torch.tensor([deviations(torch.randn(shape)) for _ in range(400)])
    assert (
        abs(found.mean()) < 0.2
        and 0.6 < found.std() < 1.15
        and (found.abs() > 3).float().mean() < 0.015
    )


@given(st.sampled_from(DRAWS), st.lists(st.integers(8, 70), min_size=3, max_size=6))
def test_drawn_weights_are_found_to_be_new(draw, widths):
    torch.manual_seed(sum(widths))
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
    for layer in model:
        draw(layer.weight.data)
    assert not is_found_trained(model)


def test_trained_weights_are_found_and_the_flag_overrides(trained):
    shipped = load_potential(ROOT / "models/silicon.safetensors").requires_grad_()
    assert not new_layers(shipped) and is_found_trained(shipped)
    assert not is_found_trained(Potential(ModelConfig(width=8), [1, 8]))
    errors(by_adam := network(), torch.optim.Adam(by_adam.parameters(), 0.01), task(0), 300)
    assert is_found_trained(by_adam)
    moved = []
    for flag in None, True, False:
        run(model := copy.deepcopy(trained), Auto(model, pretrained=flag), [0])
        moved.append(model[2].weight - trained[2].weight)
    assert_same(moved[0], moved[1])
    assert (moved[2].norm() / moved[1].norm()).item() == pytest.approx(0.085 / 0.002, rel=1e-2)


def test_trained_weights_may_be_loaded_until_the_first_gradient(trained):
    (optimizer := Auto(model := network())).step()
    model.load_state_dict(trained.state_dict())
    run(model, optimizer, [0])
    assert "Weights: trained, so steps start short (found from the weights)" in str(optimizer.plan)


def test_a_trained_layer_that_is_thawed_beside_a_new_one_starts_short(trained):
    model = copy.deepcopy(trained).requires_grad_(False)
    model[4] = nn.Linear(32, 4)
    errors(model, optimizer := Auto(model), task(1), 3)
    errors(model.requires_grad_(), optimizer, task(1), 1)
    sizes = optimizer.update_sizes()
    assert sizes["2.weight"] < 0.001 and sizes["4.weight"] > 0.03


class Adapted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer.requires_grad_(False)
        self.down = nn.Linear(layer.in_features, 4, bias=False)
        self.up = nn.Linear(4, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.layer(x) + self.up(self.down(x))


@pytest.fixture(scope="module")
def trained():
    errors(model := network(), Auto(model), task(0), 400)
    return model


@pytest.mark.parametrize("new", ["head", "adapters"])
def test_what_is_new_learns_as_fast_as_under_tuned_adam(trained, new):
    def tuned(make, steps=100):
        torch.manual_seed(1)
        model = copy.deepcopy(trained)
        for k in (4,) if new == "head" else (0, 2, 4):
            model[k] = nn.Linear(32, 4) if new == "head" else Adapted(model[k])
        found = errors(model, make(model), lambda x: task(0)(x) + 0.3 * task(1)(x), steps)
        return found[-20:].mean(), model

    rates = 0.003, 0.01, 0.03, 0.1
    adam = [tuned(lambda x, lr=lr: torch.optim.Adam(x.parameters(), lr))[0] for lr in rates]
    assert tuned(Auto)[0] < min(adam) < min(adam[0], adam[-1])
    if new == "head":  # and the body's steps are short, until its gradient asks for longer ones
        moved = tuned(Auto, 10)[1][2].weight - trained[2].weight
        assert moved.norm() < 10 * 0.002 * trained[2].weight.norm()


def test_a_trained_model_has_nothing_new_not_even_a_tiny_layer(trained):
    model = copy.deepcopy(trained)
    model[4].weight.data *= 1e-4
    assert not new_layers(model)


@pytest.mark.parametrize(
    ("layer", "inputs", "is_new"),
    [
        (nn.Embedding(1, 16), 1, False),
        (nn.Embedding(3, 16), 3, False),
        (o3.Linear("16x0e", "0e"), 16, False),
        (nn.Linear(16, 1), 16, True),
        (nn.Linear(1, 16), 1, True),
        (o3.Linear("32x0e", "32x0e"), 32, True),
    ],
)
def test_few_weights_in_the_range_of_a_linear_layer_are_new_only_in_one(layer, inputs, is_new):
    layer.weight.data.view(-1).copy_(torch.linspace(-1, 1, layer.weight.numel()) / inputs**0.5)
    assert ("new" in Auto(layer, pretrained=True).plan.remarks["weight"]) == is_new


@pytest.mark.parametrize("inputs", [128, 192, 256, 2000])
@pytest.mark.parametrize(("noise", "is_new"), [(0, True), (0.1, False)])
def test_a_fresh_layer_is_recognised_in_tiles_too(inputs, noise, is_new):
    torch.manual_seed(0)
    layer = nn.Linear(inputs, 4, bias=False)
    start = layer.weight.data.mul_(1 + noise * torch.randn(4, inputs)).clone()
    run(layer, Auto(layer, pretrained=True), [0])
    assert ((layer.weight - start).norm() > 0.005 * start.norm()) == is_new


@pytest.mark.parametrize(("change", "expected"), [(1.0, ["6.weight", "7.weight"]), (0.03, [])])
def test_a_fresh_e3nn_head_is_recognised_where_the_body_has_clearly_moved(change, expected):
    model = nn.Sequential(
        *(o3.Linear("32x0e", "32x0e") for _ in range(7)), o3.Linear("32x0e", "0e")
    )
    for layer in model[:6]:
        layer.weight.data += change * torch.randn(32).outer(torch.randn(32)).flatten()
    remarks = Auto(model, pretrained=True).plan.remarks
    assert [name for name, remark in remarks.items() if "new" in remark] == expected


def fitted(model, optimizer, target, rates, noise=0.0):
    """The error at the end, as a share of the labels' size."""
    generator = torch.Generator().manual_seed(0)
    for rate in rates:
        for group in optimizer.param_groups if rate is not None else ():
            group["lr"] = rate
        x, blur = (torch.randn(32, n, generator=generator) for n in (8, 1))
        optimizer.zero_grad()
        (model(x) - target(x) - noise * blur).square().mean().backward()
        optimizer.step()
    return ((model(PROBES) - target(PROBES)).norm() / target(PROBES).norm()).item()


def cosine(steps, peak=1.0):
    return [peak * (1 + math.cos(math.pi * k / steps)) / 2 for k in range(steps)]


@pytest.mark.parametrize("outputs", [1, 4])
@pytest.mark.parametrize("odd", ["a small readout", "large labels", "Adam's rate"])
def test_what_does_not_suit_the_first_steps_is_learnt_as_by_tuned_adam(odd, outputs):
    def error(make, peak):
        model = network()
        model[4] = nn.Linear(32, outputs)
        if odd == "a small readout":
            nn.init.normal_(model[4].weight, std=0.002)
        unit = 96.5 if odd == "large labels" else 1
        return fitted(
            model, make(model), lambda x: unit * task(0)(x)[:, :outputs], cosine(400, peak)
        )

    adam = [error(lambda x: torch.optim.Adam(x.parameters()), lr) for lr in (0.01, 0.03, 0.1, 0.3)]
    assert error(Auto, 1e-3 if odd == "Adam's rate" else 1) < 1.2 * min(adam)


def test_a_trained_model_learns_a_far_task_as_a_new_one_does(trained):
    """Over several tasks, since a processor's rounding moves one run's error by a third."""
    found = [
        [fitted(x, Auto(x), task(k), cosine(400)) for x in (copy.deepcopy(trained), network())]
        for k in range(1, 9)
    ]
    tuned, scratch = map(geometric_mean, zip(*found, strict=True))
    assert tuned < 1.5 * scratch < 0.1


def test_a_decay_and_a_drop_on_a_plateau_lower_the_error():
    constant, decayed = (
        fitted(model := network(), Auto(model), task(0), rates, noise=0.3)
        for rates in ([1.0] * 600, cosine(600))
    )
    optimizer = Auto(model := network())
    plateaus = ReduceLROnPlateau(optimizer, factor=0.2, patience=0, threshold=0.9)
    for _ in range(2):
        plateaus.step(1.0)
        dropped = fitted(model, optimizer, task(0), [None] * 300, noise=0.3)
    assert max(decayed, dropped) < 0.8 * constant


def test_a_warm_up_from_a_tiny_rate_does_not_end_in_long_steps(trained):
    optimizer = Auto(model := copy.deepcopy(trained))
    fitted(model, optimizer, task(1), [0.0] * 30 + [1e-3] * 50 + [1.0])
    assert max(x.max() for x in optimizer.update_sizes().values()) < 0.003


def test_steps_that_always_lead_downhill_stay_bounded():
    optimizer, start = Auto(model := network()), weights(model)
    run(model, optimizer, [0] * 300)
    before = weights(model)["2.weight"]
    optimizer.step()
    step = (model[2].weight - before).norm() / start["2.weight"].norm()
    assert 0.04 < step < 0.086 and all(p.isfinite().all() for p in model.parameters())
