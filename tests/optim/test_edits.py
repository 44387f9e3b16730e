"""What every rule guarantees when groups, state or the trainable parameters change mid-run."""

import copy
import gc
import inspect
import pickle
import weakref
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from mlip_muon import SOAP, Auto, Muon, param_groups
from tests.optim.reference import (
    assert_same,
    run,
    set_gradients,
    snapshot,
    through_a_file,
    weights,
    zoo,
)


def train(model, optimizer, seeds, scheduler=None):
    for seed in seeds:
        set_gradients(model, seed)
        for p in model.parameters():
            p.grad = p.grad if p.requires_grad else None
        optimizer.step()
        if scheduler:
            scheduler.step()


# All but the first freeze a whole group.
FROZEN = [["dense"], ["embedding", "skip", "readout"], list(zoo().keys() - {"radial"})]


def frozen(names, dtype=torch.float64):
    model = zoo(dtype)
    for name in sorted(names):
        model[name].requires_grad_(False)
    return model


@pytest.mark.parametrize("names", FROZEN, ids=["one", "kind", "most"])
@pytest.mark.parametrize("given", [lambda m: m, param_groups, nn.Module.named_parameters])
def test_an_unfrozen_parameter_trains_as_if_it_had_only_lacked_gradients(make, names, given):
    model, other = frozen(names), zoo(torch.float64)
    if given is nn.Module.named_parameters:  # a bare model needs a 2-D weight to begin with
        model.dense.weight.requires_grad_(True)
    optimizer, whole = make(given(model)), make(given(other))
    waiting = {name for name, p in model.named_parameters() if not p.requires_grad}
    for name in waiting:
        other.get_parameter(name).requires_grad_(False)
    pairs = [(m, o, LambdaLR(o, lambda k: 0.8**k)) for m, o in [(model, optimizer), (other, whole)]]
    for each, its, scheduler in pairs:
        train(each, its, range(3), scheduler)
    assert not waiting & {entry.name for entry in optimizer.plan}
    assert not any(model.get_parameter(name) in optimizer.state for name in waiting)
    for each, its, scheduler in pairs:
        train(each.requires_grad_(True), its, range(3, 8), scheduler)
    torch.testing.assert_close(weights(model), weights(other), atol=1e-7, rtol=0)
    assert set(optimizer.plan) == set(whole.plan)


@pytest.mark.parametrize("names", FROZEN, ids=["one", "kind", "most"])
def test_states_from_before_and_after_unfreezing_both_load(make, names):
    model, other = frozen(names), frozen(names)
    optimizer, resumed, saved = make(model), make(other), []
    for seeds in range(3), range(3, 6):
        train(model, optimizer, seeds)
        saved.append(through_a_file([model.state_dict(), optimizer.state_dict()]))
        model.requires_grad_(True)
    twin = pickle.loads(pickle.dumps((model, optimizer)))
    train(model, optimizer, range(6, 9))
    train(*twin, range(6, 9))
    assert_same(snapshot(*twin), snapshot(model, optimizer))
    for first, (parameters, state) in (6, saved[1]), (3, saved[0]):
        other.load_state_dict(parameters)
        resumed.load_state_dict(state)
        train(other.requires_grad_(True), resumed, range(first, 9))
        assert_same(snapshot(other, resumed), snapshot(model, optimizer))


def test_a_state_from_after_unfreezing_fits_an_optimizer_that_never_knew_the_freeze(make):
    model, other = frozen(["linear"]), zoo(torch.float64)
    optimizer, resumed = make(model), make(other)
    train(model.requires_grad_(True), optimizer, range(2))
    resumed.load_state_dict(optimizer.state_dict())
    assert_same(resumed.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("has_joined", [False, True])
def test_an_unfrozen_parameter_may_be_given_a_group_of_its_own(make, has_joined):
    model = frozen(["dense"])
    optimizer = make(model)
    model.requires_grad_(True)
    train(model, optimizer, range(has_joined))
    optimizer.add_param_group({"params": model.dense.parameters(), "lr": 0.0})
    before = weights(model.dense)
    train(model, optimizer, range(2))
    assert_same(weights(model.dense), before)
    assert len(optimizer.plan) == len(weights(model))


@pytest.mark.parametrize("given", [nn.Module.parameters, nn.Module.named_parameters])
def test_a_group_that_is_all_frozen_trains_later_at_its_own_rate(make, given):
    """The names of its parameters, or their numbers, are those of the next group's."""

    def build(is_frozen):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()
        model[0].requires_grad_(not is_frozen)
        return model, make([{"params": given(model[0]), "lr": 0.02}, {"params": given(model[1])}])

    late, resumed, always = build(True), build(True), build(False)
    resumed[1].load_state_dict(late[1].state_dict())
    for model, optimizer in late, always:
        train(model.requires_grad_(True), optimizer, [0])
    torch.testing.assert_close(weights(late[0]), weights(always[0]))
    resumed[1].load_state_dict(late[1].state_dict())
    assert_same(snapshot(*resumed)[1], snapshot(*late)[1])


@pytest.mark.parametrize("names", FROZEN, ids=["one", "kind", "most"])
def test_frozen_parameters_sit_in_their_groups_and_cost_nothing(make, names):
    model, other = frozen(names), zoo(torch.float64)
    optimizer, before = make(model), weights(model)
    plans = [[group["plan"] for group in x.param_groups] for x in (optimizer, make(other))]
    assert plans[0] == plans[1]
    run(model, optimizer, [0])  # it gives them gradients too
    for name, p in model.named_parameters():
        assert (p in optimizer._stepper().state) == p.requires_grad != p.equal(before[name])


def test_an_option_for_every_group_is_given_once():
    groups = Auto(
        param_groups(zoo(), adam={"refresh": 3}, refresh=7, weight_decay=0.1)
    ).param_groups
    assert [(x["refresh"], x["weight_decay"]) for x in groups] == [(7, 0.1), (3, 0.1), (3, 0)]
    with pytest.raises(ValueError, match="'exclud' is not an option"):
        Auto(param_groups(zoo(), exclud="skip"))


def test_a_selection_holds_for_what_is_unfrozen_later():
    model = frozen(["skip", "dense"])
    optimizer = Muon(param_groups(model, include="skip|embedding", exclude="dense|linear"))
    model.requires_grad_(True)
    assert [optimizer.plan[x].rule for x in ("skip.weight", "dense.weight")] == ["muon", "adamw"]


def test_our_groups_serve_another_optimizer_and_its_checkpoints():
    optimizer = torch.optim.AdamW(param_groups(frozen(["dense"]))[1:])
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert [len(group["params"]) for group in optimizer.param_groups] == [3, 5]


def test_a_frozen_parameter_is_checked_only_once_it_trains():
    model = frozen(["dense"])
    model.dense.bfloat16()
    optimizer = Muon(model)
    train(model, optimizer, [0])
    with pytest.raises(ValueError, match=r"dense\.weight is torch\.bfloat16"):
        train(model.requires_grad_(True), optimizer, [1])


@pytest.mark.parametrize(
    ("index", "key", "value"),
    [
        (1, "amsgrad", True),
        (1, "betas", (0.5, 0.6)),
        (1, "eps", 0.1),
        (0, "max_side", 5),
        (0, "refresh", 2),
        (0, "weight_decay", torch.tensor(0.25)),
        (1, "weight_decay", torch.tensor(0.25)),
        (0, "momentum", torch.tensor(0.125)),
        (0, "anneal", torch.tensor(2.0)),
    ],
)
def test_an_edited_option_takes_effect(index, key, value):
    model, other, unedited = (zoo(torch.float64) for _ in range(3))
    optimizer, number = SOAP(model), value.item() if isinstance(value, torch.Tensor) else value
    set_gradients(model, 0)
    optimizer.step(skip=True)  # it has state, but no history
    optimizer.param_groups[index][key] = value
    groups = param_groups(other)
    groups[index][key] = number
    given, plain = SOAP(groups), SOAP(unedited)
    given.step(skip=True)
    plain.step(skip=True)
    for each, its in (model, optimizer), (other, given), (unedited, plain):
        for seed in range(6):
            set_gradients(each, seed, 0.1**seed)
            its.step()
    torch.testing.assert_close(weights(model), weights(other))
    assert any((weights(model)[k] != x).any() for k, x in weights(unedited).items())
    SOAP(zoo(torch.float64)).load_state_dict(through_a_file(optimizer.state_dict()))


def test_a_longer_side_keeps_the_state_that_there_was():
    model = zoo()
    optimizer = SOAP(model, max_side=8)
    run(model, optimizer, range(3))
    before = copy.deepcopy(optimizer.state[model.radial.weight])
    optimizer.param_groups[0]["max_side"] = 20
    optimizer.step(skip=True)
    after = optimizer.state[model.radial.weight]
    assert_same({key: after[key] for key in before}, before)
    assert_same(after["right_basis_1"][0], torch.eye(20))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda group: group.update(rule="sgd"), "rule of group 1 cannot change"),
        (lambda group: group.update(use_muon=True), "rule of group 1"),
        (lambda group: group.pop("eps"), "group 1 has no eps"),
        (lambda group: group.update(amsgrad="yes"), "amsgrad of group 1"),
        (lambda group: group.update(lr=torch.ones(2)), "lr of group 1"),
        (lambda group: group["params"].pop(), "group 1 no longer match"),
    ],
)
def test_an_edit_that_cannot_be_followed_is_named(edit, words):
    model = zoo()
    optimizer = SOAP(model)
    run(model, optimizer, [0])
    before = weights(model)
    edit(optimizer.param_groups[1])
    for _ in range(2):
        with pytest.raises(ValueError, match=words):
            optimizer.step()
    assert_same(weights(model), before)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -1.0])
@pytest.mark.parametrize("key", ["lr", "weight_decay", "momentum"])
def test_a_bad_value_in_a_tensor_skips_the_step(make, key, bad):
    model, other = zoo(), zoo()
    optimizer, clean = (make(x, **{key: torch.tensor(0.125)}) for x in (model, other))
    run(model, optimizer, range(2))
    optimizer.param_groups[0][key].fill_(bad)
    before = snapshot(model, optimizer)
    optimizer.step()
    assert_same(snapshot(model, optimizer), before)
    assert optimizer.skipped_steps == 1
    optimizer.param_groups[0][key].fill_(0.125)
    run(model, optimizer, [2])
    run(other, clean, range(3))
    assert_same(weights(model), weights(other))


def test_replaced_state_and_groups_are_followed(make):
    model, other = zoo(), zoo()
    optimizer, untouched = make(model), make(other)
    run(other, untouched, range(4))
    run(model, optimizer, range(2))
    for state in optimizer.state.values():  # as Lightning moves it between devices
        for key, value in state.items():
            state[key] = value.clone()
    run(model, optimizer, [2])
    optimizer.state = defaultdict(dict, {p: copy.deepcopy(x) for p, x in optimizer.state.items()})
    optimizer.param_groups = [dict(group) for group in optimizer.param_groups]
    run(model, optimizer, [3])
    assert_same(snapshot(model, optimizer), snapshot(other, untouched))
    before = weights(model)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    optimizer.step()
    assert_same(weights(model), before)


def test_a_dropped_optimizer_frees_its_state_at_once(make):
    model = zoo()
    optimizer = make(model)
    run(model, optimizer, [0])
    tensor = weakref.ref(next(iter(optimizer.state[model.radial.weight].values())))
    gc.collect()
    gc.disable()
    try:
        del optimizer
        assert tensor() is None
    finally:
        gc.enable()


def test_the_arguments_are_the_options():
    for cls in Muon, SOAP:
        defaults = {key: x.default for key, x in inspect.signature(cls).parameters.items()}
        sized = dict.fromkeys(defaults.keys() & {"lr", "anneal"})  # by the weights, unless given
        assert (cls.rule.options_type.defaults() | sized).items() <= defaults.items()
    arguments = inspect.signature(SOAP).parameters
    assert list(arguments)[:3] == ["params", "lr", "anneal"] and arguments["power"].default == 0.65
    assert "max_side: The longest side" in SOAP.__doc__
    with pytest.raises(TypeError, match="ns_steps"):
        SOAP(zoo(), ns_steps=3)
