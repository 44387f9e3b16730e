"""What Auto does for many elements."""

import copy
import math

import pytest
import torch
from ase.data import atomic_numbers, chemical_symbols
from torch import nn

from mlip_muon import Auto, param_groups
from mlip_muon.optim.rules.auto import periodic_table
from mlip_muon.optim.rules.auto.periodic_table import place
from mlip_muon.optim.structure.atomic_numbers import NUMBERS, elements_of
from tests.optim.reference import assert_same, run, set_gradients, through_a_file, weights, zoo

NAMES = sorted(chemical_symbols[19:39])


def changes(names, absent=(), masked=(), count=20, **options):
    """Of the embedding and of the shifts, in a step after one in which all but `masked` were."""
    model = zoo(torch.float64, count)
    model.elements, model["shifts"] = names, nn.Embedding(count, 1).double()
    optimizer = Auto(param_groups(model, **options))
    for seed, rows in enumerate([masked, [*masked, *absent], [*masked, *absent]]):
        start = weights(model)
        set_gradients(model, seed)
        for table in model.embedding, model.shifts:
            table.weight.grad[list(rows)] = 0
        optimizer.step()
    return [weights(model)[x] - start[x] for x in ("embedding.weight", "shifts.weight")]


def test_many_elements_share_the_sum_of_their_steps_and_have_a_shorter_momentum(monkeypatch):
    monkeypatch.setattr(periodic_table, "neighbours", lambda numbers: torch.zeros(20, 20))
    shared, _ = changes(NAMES, [0, 7], momentum=0.6)
    own, _ = changes(None, [0, 7], momentum=0.6)
    assert shared[7].all() and not own[7].any()
    torch.testing.assert_close(shared[0], shared[7])
    rest = shared - shared[7]  # each one's own step, which is as long as ever
    torch.testing.assert_close(rest.norm(dim=1), own.norm(dim=1))
    torch.testing.assert_close(shared[7], 2 * rest.sum(0) / 18**0.5)
    assert not torch.allclose(rest, own, rtol=1e-2)


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (15, {"absent": [0]}),
        (20, {}),
        (20, {"absent": [9], "masked": range(5)}),
        (20, {"absent": [0], "pretrained": True}),
    ],
    ids=["few", "never absent", "few seen", "pretrained"],
)
def test_others_do_not(count, options):
    named, unnamed = (changes(x, count=count, **options) for x in (NAMES[:count], None))
    torch.testing.assert_close(named, unnamed, atol=1e-12, rtol=0)


def test_a_masked_row_and_an_absent_elements_shift_stay():
    embedding, shifts = changes(NAMES, absent=[7], masked=[0, 3])
    assert (~embedding.any(1)).nonzero().flatten().tolist() == [0, 3]
    assert (~shifts.any(1)).nonzero().flatten().tolist() == [0, 3, 7]


@pytest.mark.parametrize("names", [None, NAMES])
@pytest.mark.parametrize("compile", [None, False])
def test_padding_stays_zero(names, compile):
    model = nn.ModuleList([nn.Embedding(20, 8, padding_idx=0), nn.Linear(8, 3)])
    model.elements = names
    optimizer = Auto(model, compile=compile)
    for batch in torch.randint(20, [30, 10]):
        optimizer.zero_grad()
        (model[1](model[0](batch)) - 3).square().mean().backward()
        optimizer.step()
    assert not model[0].weight[0].any() and model[0].weight[1:].all()


def test_a_rare_element_profits_from_the_others():
    found = []
    for names in chemical_symbols[1:41], None:
        torch.manual_seed(0)
        table, wanted = nn.Embedding(40, 8), 3 * torch.randn(8) + 0.3 * torch.randn(40, 8)
        table.elements = names
        optimizer = Auto(nn.ModuleList([table, nn.Linear(2, 2)]))
        for batch in torch.arange(10), *torch.randint(1, 40, [100, 10]):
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
