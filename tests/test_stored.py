"""Files as released versions wrote them. They must open in every later release: never edit them.

`exported.pt` lacks only TorchScript's debug records, which hold the paths of the writer's machine.
"""

import shutil
from functools import partial
from itertools import product

import ase.io
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from mlip_muon import SOAP, Auto, Muon, param_groups
from mlip_muon.calculator import PotentialCalculator
from mlip_muon.cli import main
from mlip_muon.nn import EdgeMLP
from mlip_muon.potential import Potential, load_potential, save_potential
from tests.conftest import ROOT
from tests.optim.reference import (
    assert_like_change,
    assert_same,
    run,
    set_gradients,
    through_a_file,
    weights,
    zoo,
)
from tests.optim.test_edits import train

FIRST = ROOT / "tests/stored/1"


@pytest.fixture(params=["1", "2", "3", "4"])
def folder(request):
    return FIRST.with_name(request.param)


def load(path):
    return torch.load(path, weights_only=True)


def assert_predicts_as_stored(model, folder):
    atoms, calculator = ase.io.read(FIRST / "frames.xyz"), PotentialCalculator(model)
    for key, value in load(folder / "predictions.pt").items():
        found = torch.tensor(calculator.get_property(key, atoms), dtype=torch.float64)
        torch.testing.assert_close(found, value)


@pytest.mark.parametrize(
    ("version", "name"), [*product("12345", ["muon", "sgd", "soap"]), ("6", "auto")]
)
def test_an_optimizer_state_takes_the_same_next_step(version, name):
    stored, model = load(FIRST.with_name(version) / f"{name}.pt"), zoo(torch.float64)
    cls = {"muon": Muon, "sgd": partial(Muon, adam={"rule": "sgd"}), "soap": SOAP, "auto": Auto}
    optimizer = cls[name](model)
    model.load_state_dict(stored["before"])
    optimizer.load_state_dict(stored["optimizer"])
    assert_same(optimizer.state_dict()["state"], stored["optimizer"]["state"])
    for key, p in model.named_parameters():
        p.grad = stored["grads"][key]
    optimizer.step()
    torch.testing.assert_close(weights(model), stored["after"])


def attention():
    modules = {"attention": nn.MultiheadAttention(4, 2), "norm": nn.LayerNorm(4)}
    return nn.ModuleDict(modules).double()


@pytest.mark.parametrize("given", [lambda model: model, param_groups])
def test_a_state_of_an_older_routing_goes_on_with_its_plan_and_its_scheduler(given):
    """It was saved after a skipped step, with a third group that today's routing lacks."""
    stored, model = load(FIRST.with_name("3") / "attention.pt"), attention()
    model.load_state_dict(stored["before"])
    state, schedule = stored["optimizer"], stored["scheduler"]
    for seeds in range(8, 20), range(20, 32):  # and so does the state that it then saves
        optimizer = SOAP(given(model))
        new, scheduler = optimizer.state_dict(), LambdaLR(optimizer, lambda k: 0.97**k)
        assert optimizer.plan["attention.in_proj_weight"].rule == "soap"
        optimizer.load_state_dict(state)
        scheduler.load_state_dict(schedule)
        assert optimizer.plan["attention.in_proj_weight"].rule == "adamw"
        for seed in seeds:
            set_gradients(model, seed)
            if seed % 7 == 0:
                model.attention.out_proj.weight.grad = None
            optimizer.step()
            scheduler.step()
        state, schedule = through_a_file([optimizer.state_dict(), scheduler.state_dict()])
    torch.testing.assert_close(weights(model), stored["after"])
    optimizer.load_state_dict(new)
    assert optimizer.plan["attention.in_proj_weight"].rule == "soap"


def test_another_selection_is_not_taken_for_an_older_routing():
    model, old = attention(), load(FIRST.with_name("3") / "attention.pt")["optimizer"]
    with pytest.raises(ValueError, match="in_proj_weight was under adamw"):
        SOAP(param_groups(model, include="in_proj_weight")).load_state_dict(old)
    excluded = SOAP(param_groups(model, exclude="in_proj_weight")).state_dict()
    with pytest.raises(ValueError, match="in_proj_weight was under adamw"):
        SOAP(model).load_state_dict(excluded)


def test_a_state_from_before_a_layout_changed_keeps_its_blocks_if_they_cover_the_weight():
    """The contraction was one block. Any layer of that shape with other blocks will do."""
    stored, layer = load(FIRST.with_name("5") / "contraction.pt")["optimizer"], nn.Module()
    layer.weight = nn.Parameter(torch.randn(2, 6, 4))
    layer.weight_index_slices = [(slice(0, 16), (4, 4)), (slice(16, 48), (8, 4))]
    (optimizer := Auto(layer)).load_state_dict(stored)
    assert optimizer.plan["weight"].describe_blocks() == "2*(6x4)"
    assert_same(
        optimizer.state[layer.weight]["second_0"].float(), stored["state"][0]["second_0"].float()
    )
    (group,) = stored["param_groups"]
    group["plan"] = [(*group["plan"][0][:-1], [(0, (2, 6, 4), (0, 4, 1), (0, 0))])]
    with pytest.raises(ValueError, match="do not cover"):
        Auto(layer).load_state_dict(stored)


def partly_frozen(case):
    stored = load(FIRST.with_name("5") / "frozen.pt")[case]
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3), nn.Linear(3, 3)).double()
    model.load_state_dict(stored["before"])
    for name in stored["frozen"]:
        model.get_parameter(name).requires_grad_(False)
    return stored, model, SOAP(model, 0.05, weight_decay=stored["weight_decay"])


@pytest.mark.parametrize(
    "case", ["stays frozen", "thaws later", "has thawed", "has thawed with other options"]
)
def test_a_state_whose_groups_lack_what_began_frozen_goes_on_with_its_scheduler(case):
    stored = partly_frozen(case)[0]
    saved = stored["before"], stored["optimizer"], stored["scheduler"]
    for steps in [3], [4, 5], [6]:  # and so do the states that it then saves
        _, model, optimizer = partly_frozen(case)
        scheduler = saved[2] and LambdaLR(optimizer, lambda k: 0.9**k)
        for target, state in zip((model, optimizer, scheduler), saved, strict=True):
            if target:
                target.load_state_dict(state)
        if stored["thaw"] and stored["thaw"] <= steps[0]:
            model.requires_grad_()
        train(model, optimizer, steps, scheduler)
        saved = through_a_file([x and x.state_dict() for x in (model, optimizer, scheduler)])
    torch.testing.assert_close(weights(model), stored["after"])


def test_a_thawed_parameter_for_which_such_a_state_has_no_group_asks_for_one():
    stored, model, optimizer = partly_frozen("stays frozen")
    optimizer.load_state_dict(stored["optimizer"])
    with pytest.raises(ValueError, match=r"0\.weight is no longer frozen.*add_param_group"):
        train(model.requires_grad_(), optimizer, [3])
    assert_same(weights(model), stored["before"])
    optimizer.add_param_group({"params": [model[0].weight], "use_muon": False})
    train(model, optimizer, [3])
    assert not any(x.equal(stored["before"][name]) for name, x in weights(model).items())
    with pytest.raises(ValueError, match=r"lacks 1\.weight"):
        SOAP(model).load_state_dict(stored["optimizer"])


def test_a_state_that_lost_its_counts_opens_and_says_so():
    saved = load(FIRST.with_name("3") / "soap.pt")["optimizer"]
    counts, optimizer = saved.pop("mlip_muon"), SOAP(zoo(torch.float64))
    with pytest.warns(UserWarning, match="estimated"):
        optimizer.load_state_dict(saved)
    found = optimizer.state_dict()["param_groups"]
    assert {x["calls"] for x in found} == {counts["calls"]}
    assert [x["travel"] for x in found] == pytest.approx(counts["travel"], rel=0.15)


@pytest.mark.parametrize("name", ["soap", "muon", "nequip"])
def test_an_optimizer_that_was_pickled_whole_continues(name):
    pickled = torch.load(FIRST.with_name("3") / "pickled.pt", weights_only=False)
    parameters, optimizer, after = pickled[name]
    run(nn.ParameterList(parameters), optimizer, range(4, 14))
    torch.testing.assert_close(parameters, after)


@pytest.mark.parametrize("name", ["pickled.pt", "pickled-guest.pt"])
def test_a_pickled_optimizer_still_takes_in_what_is_unfrozen(name):
    pickled = torch.load(FIRST.with_name("5") / name, weights_only=False)
    for parameters, optimizer, after in pickled:
        start = [p.detach().clone() for p in parameters]
        run(nn.ParameterList(parameters).requires_grad_(), optimizer, range(3, 6))
        if isinstance(optimizer, Auto):  # it goes on under today's recipe
            assert_like_change(*(dict(enumerate(x)) for x in (start, parameters, after)))
        else:
            torch.testing.assert_close(parameters, after)


def test_a_model_predicts_the_same_and_so_does_a_new_copy(folder, tmp_path):
    save_potential(load_potential(folder / "model.safetensors"), tmp_path / "model.safetensors")
    for place in folder, tmp_path:
        assert_predicts_as_stored(place / "model.safetensors", folder)


def test_an_exported_model_predicts_the_same():
    assert_predicts_as_stored(FIRST / "exported.pt", FIRST)


def test_a_bare_state_dict_keeps_its_meaning_and_a_part_of_one_changes_none(folder):
    stored, state = (
        load_potential(folder / "model.safetensors"),
        load_file(folder / "model.safetensors"),
    )
    model = torch.nn.ModuleList([Potential(stored.config, stored.elements).double()])
    model.load_state_dict({f"0.{name}": x for name, x in state.items()})
    model[0].load_state_dict({"readout.weight": state["readout.weight"]}, strict=False)
    assert_predicts_as_stored(model[0], folder)


def test_a_checkpoint_resumes_to_the_same_model(folder, tmp_path):
    for name in "checkpoint.pt", "config.yaml":
        shutil.copy(folder / name, tmp_path)
    assert main(["train", str(FIRST / "frames.xyz"), "--out", str(tmp_path), "--resume"]) == 0
    resumed, unbroken = (load_potential(x / "model.safetensors") for x in (tmp_path, folder))
    if folder.name != "4":
        torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=1e-5, rtol=0)
        return
    # It ran Auto, and goes on under today's recipe.
    first, last = (load(x / "checkpoint.pt")["trainer"] for x in (folder, tmp_path))
    assert {x["steps"] for x in last["optimizer"]["param_groups"]} == {4}
    assert_like_change(first["model"], weights(resumed), weights(unbroken))


def test_a_checkpoint_of_format_6_resumes_with_its_own_split(tmp_path):
    folder = FIRST.with_name("split")
    for name in "checkpoint.pt", "config.yaml":
        shutil.copy(folder / name, tmp_path)
    assert main(["train", str(FIRST / "frames.xyz"), "--out", str(tmp_path), "--resume"]) == 0
    resumed, stored = (load(x / "checkpoint.pt") for x in (tmp_path, folder))
    assert_same(resumed["split"], stored["split"])
    del resumed["best"]["core"]
    torch.testing.assert_close(resumed["best"], load(folder / "best.pt"), atol=1e-5, rtol=0)


def test_a_checkpoint_refuses_an_option_that_it_did_not_run_with(folder, tmp_path, capsys):
    for name in "checkpoint.pt", "config.yaml":
        shutil.copy(folder / name, tmp_path)
    words = ["train", str(FIRST / "frames.xyz"), "--out", str(tmp_path), "--resume"]
    assert main([*words, "--optimizer", "soap", "--soap-power", "0.5"]) == 2
    assert "soap_power was None and is 0.5" in capsys.readouterr().err


def test_weight_slices_load():
    assert load(FIRST / "slices.pt") == EdgeMLP([2, 3, 4]).weight_index_slices
