"""What Auto promises at any scale, through spikes, and when the task or the elements change."""

import copy
import warnings

import pytest
import torch
from e3nn import o3
from torch import nn
from torch.nn.utils import parametrize

from mlip_muon import SOAP, Auto, Muon, param_groups
from mlip_muon.optim.rules.auto import recipe
from tests.optim.reference import run, set_gradients, weights, zoo

PROBES = torch.randn(512, 8, generator=torch.Generator().manual_seed(9))


def network():
    torch.manual_seed(0)
    layers = nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4)
    return nn.Sequential(*layers)


def task(seed):
    generator = torch.Generator().manual_seed(seed)
    inner, outer = (torch.randn(n, m, generator=generator) / n**0.5 for n, m in [(8, 16), (16, 4)])
    return lambda x: torch.tanh(x @ inner) @ outer


def errors(model, optimizer, target, steps, factor=lambda step: 1.0):
    """The error after each step."""
    generator, found = torch.Generator().manual_seed(steps), []
    for step in range(steps):
        x = torch.randn(32, 8, generator=generator)
        model.zero_grad()
        (factor(step) * (model(x) - target(x)).square().mean()).backward()
        optimizer.step()
        with torch.no_grad():
            found.append((model(PROBES) - target(PROBES)).square().mean().sqrt())
    return torch.stack(found)


def steps_to(found, error):
    return (found < error).nonzero()[0].item()


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x / self.factor

    def right_inverse(self, x):
        return x * self.factor


@pytest.mark.parametrize("names", [["weight"], ["weight", "bias"]])
def test_the_same_function_trains_alike_with_weights_of_any_size(names):
    found = []
    for factor in 1, 1 / 50, 30:
        runs = []
        for seed in range(8):  # one run moves by a fifth when the weights change by 1%
            model = network()
            for layer in model[::2]:
                for name in names:
                    parametrize.register_parametrization(layer, name, Scaled(factor))
            runs.append(errors(model, Auto(model), task(seed), 300)[-50:].mean())
        found.append(sum(runs) / len(runs))
    assert found[0] < 0.05 and max(found) < 1.25 * min(found)


def test_the_scale_of_the_loss_does_not_matter():
    models = [zoo(torch.float64) for _ in range(3)]
    for model, factor in zip(models, [1, 1e-8, 1e8], strict=True):
        optimizer = Auto(model)
        for seed in range(12):
            set_gradients(model, seed, factor)
            optimizer.step()
        torch.testing.assert_close(weights(model), weights(models[0]), atol=1e-6, rtol=0)


def test_blocks_that_start_at_zero_learn():
    model = network()
    for p in *model[4].parameters(), model[0].bias:
        nn.init.zeros_(p)
    assert errors(model, Auto(model), task(0), 300)[-50:].mean() < 0.05


def test_a_shift_of_a_thousand_takes_the_steps_of_a_gain():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(1))
    model.shift = nn.Parameter(torch.full([1], -1000.0, dtype=torch.float64))
    model[1].double()
    optimizer = Auto(model)
    for _ in range(20):
        model.shift.grad = model[1].weight.grad = torch.ones(1, dtype=torch.float64)
        optimizer.step()
    assert 0.01 < 1 - model[1].weight.item() == pytest.approx(-1000 - model.shift.item())


@pytest.mark.parametrize("at", [0, 5, 300])
def test_a_spike_does_no_lasting_harm(at):
    calm, hit = (
        errors(model := network(), Auto(model), task(0), 400, lambda k, x=size: x if k == at else 1)
        for size in (1, 1e6)
    )
    start = 300 if at else 350
    assert (hit[start:] < 2 * calm[start:]).all()


def test_a_new_task_is_learnt_as_by_a_fresh_optimizer():
    model = network()
    optimizer = Auto(model)
    errors(model, optimizer, task(0), 1000)
    for state in optimizer.state.values():  # as far as it anneals in 200,000 steps
        state["travel_0"] *= 200 ** (1 / 3)
    errors(model, optimizer, task(0), 200)
    twin = copy.deepcopy(model)
    old = errors(model, optimizer, task(1), 400)
    fresh = errors(twin, Auto(twin, pretrained=False), task(1), 400)
    assert steps_to(old, 0.03) <= 1.5 * steps_to(fresh, 0.03)


def test_a_late_element_takes_the_steps_of_an_early_one(monkeypatch):
    monkeypatch.setattr(recipe, "GROWTH", 1.0)  # their gradients, and so their votes, differ
    model = zoo(torch.float64)
    optimizer, moves = Auto(model), {0: [], 2: []}
    for seed in range(120):
        set_gradients(model, seed)
        model.embedding.weight.grad[2] *= seed >= 100
        model.skip.weight.grad.view(6, 3, 5)[:, 2] *= seed >= 100
        before = weights(model)
        optimizer.step()
        rows = model.embedding.weight - before["embedding.weight"]
        maps = (model.skip.weight - before["skip.weight"]).view(6, 3, 5)
        for element, found in moves.items():
            found.append([rows[element].norm().item(), maps[:, element].norm().item()])
    assert not torch.tensor(moves[2][:100]).any()
    torch.testing.assert_close(torch.tensor(moves[2][100:]), torch.tensor(moves[0][:20]))


def test_every_block_is_found_and_a_selection_still_holds():
    blocks = {entry.name: (entry.rule, entry.describe_blocks()) for entry in Auto(zoo()).plan}
    assert blocks["embedding.weight"] == ("auto", "3*(1x6)")
    assert blocks["skip.weight"] == ("auto", "3*(6x5)")
    assert blocks["readout.weight"] == ("auto", "7x1")
    assert blocks["norm.weight"] == blocks["dense.bias"] == ("entrywise", "-")
    assert Auto(param_groups(zoo())).plan == Auto(zoo()).plan
    assert Auto(param_groups(zoo(), exclude="skip")).plan["skip.weight"].rule == "entrywise"
    assert Auto(o3.FullyConnectedTensorProduct("4x0e", "3x0e", "5x0e")).plan.shares() == {"auto": 1}


def test_the_rate_multiplies_the_step():
    start, changes = weights(zoo(torch.float64)), []
    for lr in 1.0, 0.25:
        run(model := zoo(torch.float64), Auto(model, lr), [0])
        changes.append({name: (x - start[name]) / lr for name, x in weights(model).items()})
    torch.testing.assert_close(*changes)


@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize("cls", [Muon, SOAP])
def test_the_others_warn_once_when_a_step_dwarfs_a_block(cls, rate):
    model = nn.Sequential(nn.Linear(256, 16), nn.Linear(16, 16))
    layer = o3.Linear("8x0e", "8x0e")
    nn.init.zeros_(model[1].weight)
    with warnings.catch_warnings(action="error"):
        run(model, cls(model[0], rate(0.01)), range(2))
        run(layer, cls(layer), range(2))
    nn.init.zeros_(model[1].weight)
    with pytest.warns(UserWarning, match=r"0\.weight by .*mlip_muon\.Auto") as caught:
        run(model, cls(model, rate(0.4)), range(3))
    assert len(caught) == 1


def test_a_wide_layer_is_taken_as_its_tiles_and_the_plan_says_so():
    wide, tiles = nn.Linear(150, 160, bias=False).double(), nn.ModuleList()
    windows = [(slice(o, o + 80), slice(i, i + 80)) for o in (0, 80) for i in (0, 80)]
    for window in windows:
        tiles.append(nn.Linear(*wide.weight[window].shape[::-1], bias=False))
        tiles[-1].weight.data = wide.weight[window].detach().clone()
    optimizers = Auto(wide), Auto(tiles)
    for _ in range(3):
        wide.weight.grad = torch.randn_like(wide.weight)
        for tile, window in zip(tiles, windows, strict=True):
            tile.weight.grad = wide.weight.grad[window].clone()
        for optimizer in optimizers:
            optimizer.step()
    for tile, window in zip(tiles, windows, strict=True):
        torch.testing.assert_close(wide.weight[window], tile.weight, atol=1e-6, rtol=0)
    plan, state = optimizers[0].plan, optimizers[0].state[wide.weight]
    assert "rotated as 2*(80x80), 2*(70x80)" in str(plan)
    assert f"State: {sum(x.numel() for x in state.values() if x.numel() > 1):,} " in str(plan)
    assert optimizers[0].update_sizes()["weight"].shape == (1,)
    assert "sides above 128 are not rotated" in str(SOAP(wide).plan)


def test_fine_tuning_learns_a_nearby_task_and_stays_near_the_old_weights():
    model, old = network(), task(0)
    errors(model, Auto(model), old, 400)

    def new(x):
        return old(x) + 0.1 * task(1)(x)

    twin, before = copy.deepcopy(model), weights(model)
    start = (model(PROBES) - new(PROBES)).square().mean().sqrt()
    tuned = errors(model, Auto(model), new, 150)
    assert tuned.max() < 1.05 * start and tuned[-1] < 0.5 * start
    errors(twin, Auto(twin, pretrained=False), new, 150)
    for name in "2.weight", "2.bias":
        near, far = ((weights(x)[name] - before[name]).norm() for x in (model, twin))
        assert 0 < near < 0.7 * far


@pytest.mark.parametrize("side", [16, 64])
def test_in_fine_tuning_no_one_direction_takes_the_whole_step(side):
    """CHGNet, tuned on silicon, once lost all that it knew of other crystals in that way."""

    def last_step(gradient):
        torch.manual_seed(0)
        # The second layer makes the first share a padded batch.
        model = nn.ModuleList(nn.Linear(n, n, bias=False) for n in (side, side + 2)).double()
        nn.init.normal_(model[0].weight, std=2)  # as it is drawn, it would count as new
        weight, optimizer = model[0].weight, Auto(model, pretrained=True)
        size = weight.detach().square().mean().sqrt()
        for _ in range(8):
            before, weight.grad = weight.detach().clone(), gradient()
            optimizer.step()
        return (weight.detach() - before) / (0.002 * size)

    left, right = torch.randn(2, side, dtype=torch.float64)
    narrow = last_step(lambda: left.outer(right))
    assert torch.linalg.svdvals(narrow)[0].item() == pytest.approx(8, rel=0.01)
    broad = last_step(lambda: torch.randn(side, side, dtype=torch.float64))
    assert broad.norm().item() == pytest.approx(side, rel=0.01)


@pytest.mark.parametrize("cls", [Muon, SOAP])
@pytest.mark.parametrize("width", [32, 512])
def test_the_others_learn_at_their_default_rate_whatever_the_size_of_the_weights(cls, width):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 8), nn.Linear(8, 4))
    with warnings.catch_warnings(action="error"):
        found = errors(model, cls(model), task(0), 150)
    assert found[-20:].mean() < 0.3 * found[0]


def test_their_default_rate_follows_the_smallest_matrix_and_a_given_one_stands():
    def rates(optimizer):
        return {(x["lr"], x.get("anneal")) for x in optimizer.param_groups}

    layers = nn.ModuleList([o3.Linear("16x0e", "16x0e"), nn.Linear(85, 9), nn.Linear(9, 9)])
    nn.init.normal_(layers[2].weight, std=1e-5)
    assert rates(SOAP(layers[0])) == {(0.4, 1)} and rates(Muon(layers[0])) == {(0.1, None)}
    assert rates(SOAP(layers)) == {(0.4 / 16, 256)}  # 1 / √(3 × 85) is about 1 / 16
    assert rates(Muon(layers[1].parameters())) == {(0.1 / 16, None)}
    assert rates(SOAP(layers, 0.3)) == {(0.3, 1)}
    assert rates(SOAP(layers, anneal=0)) == {(0.4 / 16, 0)}
    assert (0.3, 1) in rates(SOAP(param_groups(layers, {"lr": 0.3})))
