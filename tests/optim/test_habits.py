"""What people do with Adam either works, or draws a word."""

import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from mlip_muon import Auto, param_groups
from mlip_muon.nn import IrrepsLinear
from tests.optim.reference import assert_same, run, snapshot, through_a_file, weights, zoo


@pytest.mark.parametrize(
    "early",
    [
        lambda optimizer: None,
        Auto.update_sizes,
        Auto.step,
        lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    ],
)
def test_weights_may_be_loaded_after_the_optimizer_is_made(early):
    model, other = zoo(), zoo()
    for x in model, other:
        nn.init.zeros_(x.dense.weight)
    late = Auto(model)
    early(late)
    for x in model, other:
        x.load_state_dict({name: 100 * p for name, p in other.state_dict().items()})
    run(model, late, [0])
    run(other, Auto(other), [0])
    assert_same(weights(model), weights(other))


@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_a_rate_for_adam_is_refused(rate):
    model = zoo()
    for params, lr in (model, rate(1e-3)), ([{"params": model.dense.parameters(), "lr": 1e-3}], 1):
        with pytest.raises(ValueError, match=r"lr=0.001 looks like a learning rate for Adam"):
            Auto(params, lr)
    lr_scheduler.OneCycleLR(optimizer := Auto(model), 1e-3, total_steps=9)
    with pytest.raises(ValueError, match=r"max_lr=0\.001"):
        run(model, optimizer, [0])
    assert_same(weights(model), weights(zoo()))


def test_weights_that_were_assigned_anew_are_not_left_untrained():
    model = zoo()
    run(model, optimizer := Auto(model), [0])
    model.readout = nn.Linear(7, 1)  # a new head in a group of its own is no mistake
    optimizer.add_param_group({"params": model.readout.parameters()})
    run(model, optimizer, [1])
    model.load_state_dict(zoo().state_dict(), assign=True)
    with pytest.raises(RuntimeError, match=r"embedding\.weight was replaced .*assign=True"):
        run(model, optimizer, [2])


@pytest.mark.parametrize(
    "warm_up",
    [
        lambda optimizer: lr_scheduler.LinearLR(optimizer, 1e-3),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, total_steps=9, div_factor=1e3),
        lambda optimizer: [group.update(lr=1e-3) for group in optimizer.param_groups],
    ],
)
def test_a_warm_up_is_not_nor_is_a_trainers_own_rate(warm_up):
    with warnings.catch_warnings(action="error"):
        warm_up(optimizer := Auto(model := zoo()))
        run(model, optimizer, [0])
        run(model, Auto(param_groups(model, lr_ratio=1e3), 1e-3), [0])


def test_bare_parameters_draw_a_warning_by_their_share():
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4))
    with warnings.catch_warnings(action="error"):
        Auto(model.parameters())
    with pytest.warns(UserWarning, match="51% of the weights"):
        Auto(model.append(IrrepsLinear("5x0e", "5x0e")).parameters())


def lazy():
    return nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(1))


def test_lazy_layers_train_as_others_do_and_resume(make):
    model, x = lazy(), torch.randn(8, 3)
    optimizer = make(model)
    optimizer.zero_grad()
    model(x)
    other = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))
    other.load_state_dict(model.state_dict())
    run(model, optimizer, range(3))
    run(other, make(other), range(3))
    assert_same(weights(model), weights(other))

    resumed = make(again := lazy())
    again.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    run(model, optimizer, [3])
    run(again, resumed, [3])
    assert_same(snapshot(again, resumed), snapshot(model, optimizer))


def test_bare_lazy_parameters_train_and_draw_a_warning():
    model = nn.Sequential(nn.Linear(3, 3), nn.LazyLinear(2))
    with pytest.warns(UserWarning, match="Pass the model"):
        optimizer = Auto(model.parameters())
    model(torch.ones(3))
    before = weights(model)
    run(model, optimizer, [0])
    assert all((x != before[name]).all() for name, x in weights(model).items())


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_parameter_of_no_entries_changes_nothing(make):
    model, other = zoo(), zoo()
    model.update({"none": nn.Linear(4, 0), "table": nn.Embedding(0, 3)})
    optimizer = make(model)
    run(model, optimizer, range(2))
    run(other, make(other), range(2))
    assert_same({name: weights(model)[name] for name in weights(other)}, weights(other))
    assert "none.weight" in str(optimizer.plan)
