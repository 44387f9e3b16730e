"""States of Auto's recipes 1 to 4 go on under today's."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from mlip_muon import Auto
from mlip_muon.nn.linear import ElementLinear
from tests.conftest import ROOT
from tests.optim.reference import assert_same, set_gradients, through_a_file, weights, zoo

WIDE = ["1", "2", "2-pretrained", "3", "3-pretrained", "4", "4-pretrained"]

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def load(name):
    return torch.load(ROOT / f"tests/stored/{name}.pt", weights_only=True)


def wide():
    torch.manual_seed(0)
    return nn.ModuleDict({"thin": nn.Linear(260, 2), "elements": ElementLinear([136], 32, [4])})


def cosine(a, b):
    return torch.cosine_similarity(a.flatten().double(), b.flatten().double(), 0, eps=0)


@pytest.mark.parametrize("name", ["4/auto", "5/auto", "5/tuning"])
def test_a_matrix_takes_the_step_that_it_would_have_taken(name):
    stored, model = load(name), zoo(torch.float64)
    model.load_state_dict(stored["before"])
    (optimizer := Auto(model)).load_state_dict(stored["optimizer"])
    for key, p in model.named_parameters():
        p.grad = stored["grads"][key]
    optimizer.step()
    for key, after in stored["after"].items():
        found, expected = (x - stored["before"][key] for x in (weights(model)[key], after))
        assert cosine(found, expected) > 0.99, key
        if key in ("linear.weight", "radial.weight", "dense.weight", "skip.weight"):
            warm = 1 if "tuning" in name else 2  # from scratch, it was within a longer warm-up
            assert abs(found.norm() / expected.norm() / warm - 1) < 0.02


def in_no_basis(state):
    """The momentum and the mean square of the gradient. These tiles lie side by side."""
    momenta, squares = [], 0
    for k in range(state["tiles"]):
        momentum, norms = state[f"momentum_{k}"][0], state[f"grad_size_{k}"][0]
        left = state.get(f"left_basis_{k}", torch.eye(momentum.shape[1])[None])[0]
        right = state.get(f"right_basis_{k}", torch.eye(momentum.shape[2])[None])[0]
        momenta.append(left @ (norms * momentum) @ right.T)
        squares += state[f"second_{k}"].sum() * norms.square().mean()
    return torch.cat(momenta, 2), squares


@pytest.mark.parametrize("name", WIDE)
def test_momentum_statistics_and_counts_survive_new_tiles(name):
    stored, model = load(f"5/wide-{name}"), wide()
    (optimizer := Auto(model)).load_state_dict(stored["optimizer"])
    saved = through_a_file(optimizer.state_dict())
    assert [x["tiles"] for x in saved["state"].values()] == [3, 2, 1]
    for group in saved["param_groups"]:
        assert (group["format"], group["calls"], "recipe" in group) == (6, 12, False)
    for key, new in saved["state"].items():
        old = stored["optimizer"]["state"][key]
        torch.testing.assert_close(in_no_basis(new), in_no_basis(old), atol=5e-3, rtol=5e-3)
        for k in range(new["tiles"]):
            assert_same(new[f"steps_{k}"], old["steps_0"])

    start = weights(model)
    set_gradients(model, 12)
    model.elements.weight.grad.view(136, 32, 4)[:, ::3] = 0
    optimizer.step()
    # Recipes 3 and 4 shared steps among elements that were not named.
    for key in "thin.weight", *["elements.weight"] * (name not in ("3", "4")):
        found, expected = weights(model)[key] - start[key], stored["change"][key].float()
        assert 0.7 < found.norm() / expected.norm() < 1.3, key
        assert cosine(found, expected) > 0.5, key


@pytest.mark.parametrize(("name", "has_todays_tiles"), [("4-pretrained", True), ("4", False)])
def test_a_distributed_checkpoint_opens_as_the_changelog_says(name, has_todays_tiles, tmp_path):
    stored, expected = load(f"5/wide-{name}")["optimizer"], Auto(wide())
    expected.load_state_dict(stored)
    groups = [x | {"params": [entry[0] for entry in x["plan"]]} for x in stored["param_groups"]]
    names = [name for group in groups for name in group["params"]]
    state = {names[key]: x for key, x in stored["state"].items()}
    dcp.save({"optimizer": {"state": state, "param_groups": groups}}, checkpoint_id=tmp_path)

    optimizer = Auto(model := wide())
    if has_todays_tiles:
        whole = {"optimizer": get_optimizer_state_dict(model, optimizer)}
        dcp.load(whole, checkpoint_id=tmp_path)
    else:
        dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
        whole = torch.load(tmp_path / "whole.pt", weights_only=True)
    set_optimizer_state_dict(model, optimizer, whole["optimizer"])
    assert_same(optimizer.state_dict()["state"], expected.state_dict()["state"])
