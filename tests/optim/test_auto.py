"""What Auto promises at any scale, through spikes, and when the task or the elements change."""

import copy
import warnings

import pytest
import torch
from e3nn import o3
from torch import nn
from torch.nn.utils import parametrize

from mlip_muon import SOAP, Auto, Muon, param_groups
from mlip_muon.optim.rules.auto.recipes import RECIPES
from tests.optim.reference import assert_same, run, set_gradients, weights, zoo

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
        for seed in range(3):  # one run moves by a fifth when the weights change by 1%
            model = network()
            for layer in model[::2]:
                for name in names:
                    parametrize.register_parametrization(layer, name, Scaled(factor))
            runs.append(errors(model, Auto(model), task(seed), 300)[-50:].mean())
        found.append(sum(runs) / 3)
    assert found[0] < 0.05 and max(found) < 1.25 * min(found)


def auto(weight, grads, factor):
    """One block of [elements, rows, cols] with rows ≤ cols, unpadded, element by element."""
    size, (elements, *sides) = weight.square().mean().sqrt(), weight.shape
    bases = [torch.eye(n, dtype=weight.dtype) for n in sides]
    covariances, second = [0 * x for x in bases], 0 * weight[0]
    weight, first, usual = weight.clone(), 0 * weight, [None] * elements
    steps, travel, spread = ([0] * elements for _ in range(3))
    for age, grad in enumerate(grads, 1):
        (left, right), tamed, share = (
            bases,
            {},
            1 / min(max(n + x.any().item() for n, x in zip(steps, grad, strict=True)), 20),
        )
        for e in (e for e in range(elements) if grad[e].any()):
            steps[e], length = steps[e] + 1, grad[e].norm()
            usual[e] = usual[e] or length
            spread[e] += (min((length / usual[e]).log().abs(), 3) - spread[e]) / steps[e]
            clipped = min(length, 1.5 * usual[e])
            usual[e] = usual[e] + (clipped - usual[e]) / min(steps[e], 20)
            tamed[e] = grad[e] * clipped / length / usual[e]
        batch = torch.stack(list(tamed.values()))
        second += share * ((left.T @ batch @ right).square().mean(0) - second)
        for axis, x in enumerate([batch @ right, batch.mT @ left]):
            variance = second.sum(axis)
            x = x / (variance / variance.max() + 1e-6).sqrt()
            covariances[axis] += share * ((x @ x.mT).mean(0) - covariances[axis])
        floor = 3e-4 * sum(min(max((x / 0.3) ** 3, 1), 12) for x in spread) / elements
        for e, g in tamed.items():
            beta = min(0.985, steps[e] / (steps[e] + 5))
            first[e] = beta * first[e] + (1 - beta) * g
            ahead = left.T @ (beta * first[e] + (1 - beta) * g) @ right
            update = left @ (ahead / ((second / second.max()).sqrt() + floor) ** 1.4) @ right.T
            rate = 0.085 * min(1, steps[e] / 10) / (1 + 35 * travel[e])
            travel[e] += rate**2
            weight[e] -= factor * rate * size * update / update.square().mean().sqrt()
        for axis in (0, 1) if age <= 5 or age % 5 == 1 else ():
            values = (bases[axis].T @ covariances[axis] @ bases[axis]).diag()
            order = values.argsort(descending=True)
            shifted = covariances[axis] @ bases[axis] + 1e-5 * values.max() * bases[axis]
            bases[axis] = torch.linalg.qr(shifted[:, order]).Q
            second = second.index_select(axis, order)
    return weight


def test_it_equals_the_per_block_version():
    cuts = {
        "radial.weight": (lambda x: x[32:].view(1, 8, 20), 1),
        "dense.weight": (lambda x: x.T[None], 1),
        "skip.weight": (lambda x: x.view(6, 3, 5).permute(1, 2, 0), 1),
        "embedding.weight": (lambda x: x[:, None], 1.5),
        "readout.weight": (lambda x: x[None], 0.15),
    }
    model = zoo(torch.float64)
    optimizer, start, history = Auto(model), weights(model), []
    for seed in range(25):
        set_gradients(model, seed, 100 if seed == 12 else 1)
        for name in "skip.weight", "embedding.weight":
            cuts[name][0](model.get_parameter(name).grad)[seed % 3] = 0
        history.append({name: p.grad for name, p in model.named_parameters()})
        optimizer.step()
    for name, (cut, factor) in cuts.items():
        expected = auto(cut(start[name]), [cut(grads[name]) for grads in history], factor)
        torch.testing.assert_close(cut(weights(model)[name]), expected, atol=1e-6, rtol=0)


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
    old, fresh = errors(model, optimizer, task(1), 400), errors(twin, Auto(twin), task(1), 400)
    assert steps_to(old, 0.03) <= 1.5 * steps_to(fresh, 0.03)


def test_a_late_element_takes_the_steps_of_an_early_one():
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


def test_a_state_keeps_its_recipe(monkeypatch):
    model, other = zoo(), zoo()
    optimizer = Auto(model)
    run(model, optimizer, range(3))
    other.load_state_dict(model.state_dict())
    monkeypatch.setitem(RECIPES, 99, [RECIPES[1][0]._replace(step=0.5)] * 2)
    later = Auto(param_groups(other, *[{"recipe": 99}] * 2))
    newer = later.state_dict()
    later.load_state_dict(optimizer.state_dict())
    run(model, optimizer, range(3, 6))
    run(other, later, range(3, 6))
    assert_same(weights(other), weights(model))
    monkeypatch.delitem(RECIPES, 99)
    with pytest.raises(ValueError, match="upgrade mlip-muon"):
        optimizer.load_state_dict(newer)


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
    wide, tiles = nn.Linear(300, 288, bias=False).double(), nn.ModuleList()
    windows = [(slice(o, o + 144), slice(i, i + 160)) for o in (0, 144) for i in (0, 160)]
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
    assert "rotated as 2*(160x144), 2*(140x144)" in str(plan)
    assert plan.state_size == sum(x.numel() for x in state.values() if x.numel() > 1)
    assert optimizers[0].update_sizes()["weight"].shape == (1,)
    assert "sides above 128 are not rotated" in str(SOAP(wide).plan)


def test_fine_tuning_learns_a_nearby_task_and_stays_near_the_old_weights():
    model, old = network(), task(0)
    errors(model, Auto(model), old, 400)

    def new(x):
        return old(x) + 0.1 * task(1)(x)

    twin, before = copy.deepcopy(model), weights(model)
    start = (model(PROBES) - new(PROBES)).square().mean().sqrt()
    tuned = errors(model, Auto(model, pretrained=True), new, 150)
    assert tuned.max() < 1.05 * start and tuned[-1] < 0.5 * start
    errors(twin, Auto(twin), new, 150)
    for name, share in ("2.weight", 0.3), ("2.bias", 0.1):
        near, far = ((weights(x)[name] - before[name]).norm() for x in (model, twin))
        assert 0 < near < share * far


@pytest.mark.parametrize("side", [16, 64])
def test_in_fine_tuning_no_one_direction_takes_the_whole_step(side):
    """CHGNet, tuned on silicon, once lost all that it knew of other crystals in that way."""

    def last_step(gradient):
        torch.manual_seed(0)
        # The second layer makes the first share a padded batch.
        model = nn.ModuleList(nn.Linear(n, n, bias=False) for n in (side, side + 2)).double()
        nn.init.normal_(model[0].weight)  # as torch draws it, it would count as untrained
        weight, optimizer = model[0].weight, Auto(model, pretrained=True)
        size = weight.detach().square().mean().sqrt()
        for _ in range(10):
            before, weight.grad = weight.detach().clone(), gradient()
            optimizer.step()
        return (weight.detach() - before) / (0.002 * size)

    left, right = torch.randn(2, side, dtype=torch.float64)
    narrow = last_step(lambda: left.outer(right))
    assert torch.linalg.svdvals(narrow)[0].item() == pytest.approx(8, rel=0.01)
    broad = last_step(lambda: torch.randn(side, side, dtype=torch.float64))
    assert broad.norm().item() == pytest.approx(side, rel=0.01)
