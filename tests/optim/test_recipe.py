"""What Auto does for many elements, and for what is new in a trained model."""

import copy
import math

import pytest
import torch
from ase.data import atomic_numbers, chemical_symbols
from torch import nn

from mlip_muon import Auto, param_groups
from mlip_muon.optim.rules.auto.elements import place
from mlip_muon.optim.structure.elements import NUMBERS, elements_of
from tests.optim.reference import assert_same, run, set_gradients, through_a_file, weights, zoo
from tests.optim.test_auto import errors, network, task


def without_sharing(model, **options):
    return Auto(param_groups(model, *[{"recipe": 2}] * 2), **options)


def change_of_the_embedding(make, elements, absent):
    model = zoo(torch.float64, elements)
    optimizer, start = make(model), weights(model)
    for seed in range(3):
        set_gradients(model, seed)
        model.embedding.weight.grad[absent] = 0
        optimizer.step()
        yield model.embedding.weight.detach() - start["embedding.weight"]
        start = weights(model)


def test_many_elements_share_the_sum_of_their_steps():
    runs = (change_of_the_embedding(make, 20, [0, 7]) for make in (Auto, without_sharing))
    for shared, own in zip(*runs, strict=True):
        torch.testing.assert_close(shared, own + 2 * own.sum(0) / 18**0.5)
        assert shared[7].all()


def test_elements_that_share_a_step_have_a_shorter_momentum():
    options = {"momentum": 0.6}, {"recipe": 2, "momentum": 0.6**18**0.5}
    makers = (lambda model, x=x: Auto(param_groups(model, x, x)) for x in options)
    runs = (change_of_the_embedding(make, 20, [0, 7]) for make in makers)
    for shared, own in zip(*runs, strict=True):
        torch.testing.assert_close(shared, own + 2 * own.sum(0) / 18**0.5)


@pytest.mark.parametrize(
    ("elements", "absent", "pretrained"),
    [(15, [0], False), (20, [], False), (40, range(25), False), (20, [0], True)],
    ids=["few", "never absent", "few seen", "pretrained"],
)
def test_others_do_not(elements, absent, pretrained):
    makers = (lambda x, f=f: f(x, pretrained=pretrained) for f in (Auto, without_sharing))
    assert_same(*([*change_of_the_embedding(make, elements, list(absent))] for make in makers))


def test_an_element_that_was_never_seen_profits_from_the_others():
    found = []
    for make in Auto, without_sharing:
        torch.manual_seed(0)
        table, wanted = nn.Embedding(40, 8), 3 * torch.randn(8) + 0.3 * torch.randn(40, 8)
        optimizer = make(nn.ModuleList([table, nn.Linear(2, 2)]))
        for batch in torch.randint(1, 40, [100, 10]):
            optimizer.zero_grad()
            (table(batch) - wanted[batch]).square().mean().backward()
            optimizer.step()
        found.append((table.weight - wanted)[0].norm())
    assert found[0] < 0.6 * found[1]


def test_the_periodic_table():
    assert {symbol: atomic_numbers[symbol] for symbol in chemical_symbols[1:]} == NUMBERS
    known = {"H": (1, 1), "He": (1, 18), "Be": (2, 2), "B": (2, 13), "Ar": (3, 18), "Sc": (4, 3)}
    known |= {"Fe": (4, 8), "Ag": (5, 11), "Gd": (6, 3), "Hf": (6, 4), "Pb": (6, 14), "U": (7, 3)}
    assert {symbol: place(NUMBERS[symbol])[:2] for symbol in known} == known
    assert len({place(z) for z in NUMBERS.values()}) == 118


NAMES = sorted(chemical_symbols[19:39])


@pytest.mark.parametrize(
    ("attribute", "value"),
    [
        ("type_names", NAMES),
        ("atomic_numbers", torch.tensor([NUMBERS[x] for x in NAMES])),
        ("type_map", dict(sorted((NUMBERS[x], k) for k, x in enumerate(NAMES)))),
    ],
)
@pytest.mark.parametrize("given", [lambda model: model, param_groups])
def test_what_is_learnt_on_iron_reaches_cobalt_more_than_potassium(attribute, value, given):
    model = zoo(torch.float64, 20)
    setattr(model, attribute, value)
    optimizer = Auto(given(model))
    assert "periodic table" in optimizer.plan.remarks["embedding.weight"]
    run(model, optimizer, [0])
    start = weights(model)["embedding.weight"]
    set_gradients(model, 1)
    model.embedding.weight.grad[[x != "Fe" for x in NAMES]] = 0
    optimizer.step()
    changes = dict(zip(NAMES, model.embedding.weight.detach() - start, strict=True))
    own = changes["Fe"] / 3  # the shared step is twice that
    for symbol, distance in {"Co": 1, "Ni": 2, "K": 7, "Sr": 37**0.5}.items():
        torch.testing.assert_close(changes[symbol], own * (2 + math.exp(-distance)))


def test_a_resumed_or_copied_optimizer_still_knows_the_elements():
    def made():
        model = zoo(torch.float64, 20)
        model.elements = NAMES
        return model, Auto(model)

    def steps(model, optimizer, seeds):
        for seed in seeds:
            set_gradients(model, seed)
            model.embedding.weight.grad[seed] = 0
            optimizer.step()
        return weights(model)

    first, resumed = made(), made()
    steps(*first, range(3))
    for source, target in zip(first, resumed, strict=True):
        target.load_state_dict(through_a_file(source.state_dict()))
    others = [steps(*x, range(3, 6)) for x in (resumed, copy.deepcopy(first))]
    assert_same(others, [steps(*first, range(3, 6))] * 2)


def test_types_that_are_no_elements_have_no_neighbours():
    model = zoo(torch.float64, 20)
    model.type_names = [*NAMES[1:], "water"]
    assert not elements_of(model) and "periodic" not in str(Auto(model).plan)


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
    def tuned(make):
        torch.manual_seed(1)
        model = copy.deepcopy(trained)
        for k in (4,) if new == "head" else (0, 2, 4):
            model[k] = nn.Linear(32, 4) if new == "head" else Adapted(model[k])
        found = errors(model, make(model), lambda x: task(0)(x) + 0.3 * task(1)(x), 100)
        return found[-20:].mean(), model

    rates = 0.003, 0.01, 0.03, 0.1
    adam = [tuned(lambda x, lr=lr: torch.optim.Adam(x.parameters(), lr))[0] for lr in rates]
    error, model = tuned(lambda x: Auto(x, pretrained=True))
    assert error < min(adam) < min(adam[0], adam[-1])
    if new == "head":  # and the body keeps its short steps
        moved = (model[2].weight - trained[2].weight).square().mean().sqrt()
        assert moved < 100 * 0.002 * trained[2].weight.square().mean().sqrt()


def test_a_trained_model_has_nothing_new_not_even_a_tiny_layer(trained):
    models = copy.deepcopy(trained), copy.deepcopy(trained)
    for model, make in zip(models, (Auto, without_sharing), strict=True):
        model.double()[4].weight.data *= 1e-4  # the two store a float32 state differently
        run(model, make(model, pretrained=True), range(3))
    assert_same(*map(weights, models))


@pytest.mark.parametrize("inputs", [128, 192, 256, 512])
@pytest.mark.parametrize(("noise", "is_new"), [(0, True), (0.1, False)])
def test_a_fresh_layer_is_recognised_in_tiles_too(inputs, noise, is_new):
    torch.manual_seed(0)
    layer = nn.Linear(inputs, 4, bias=False)
    start = layer.weight.data.mul_(1 + noise * torch.randn(4, inputs)).clone()
    run(layer, Auto(layer, pretrained=True), [0])
    assert ((layer.weight - start).norm() > 0.005 * start.norm()) == is_new


def test_an_element_that_is_named_as_new_takes_long_steps():
    def make(model):
        optimizer = Auto(model, pretrained=True)
        optimizer.new_elements = [False, True, False]
        return optimizer

    first, *_ = change_of_the_embedding(make, 3, [])
    old, new, other = first.norm(dim=1).tolist()
    assert old == pytest.approx(other) and new == pytest.approx(old * 0.25 / 0.002)
