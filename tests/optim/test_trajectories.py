"""Each released recipe goes as it did in its release. Add to the stored file, and never edit it."""

import pytest
import torch
from safetensors.torch import load_file

from mlip_muon.optim.rules.auto import recipes
from tests.conftest import ROOT
from tests.optim.reference import run
from tests.optim.trajectories import RECIPES, auto, trajectory


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_keeps_its_trajectory(name):
    stored = load_file(ROOT / "tests/stored/trajectories.safetensors")[name]
    errors = (trajectory(name) - stored).norm(dim=1) / stored.norm(dim=1)
    assert errors.max() < 1e-5


def test_every_recipe_has_one():
    assert all(f"auto-{recipe}" in RECIPES for recipe in recipes.RECIPES)


@pytest.mark.parametrize(
    ("recipe", "pretrained", "square", "thin"),
    [
        (1, False, 1, 1),
        (1, True, 1, 1),
        (2, False, 1, 2),
        (2, True, 1, 1),
        (3, False, 1, 2),
        (3, True, 4, 2),
    ],
)
def test_a_recipe_keeps_its_tiles_which_a_small_trajectory_cannot_show(
    recipe, pretrained, square, thin
):
    for outputs, tiles in (256, square), (8, thin):
        layer = torch.nn.Linear(256, outputs, bias=False)
        run(layer, optimizer := auto(layer, recipe=recipe, pretrained=pretrained), [0])
        assert optimizer.state[layer.weight]["tiles"] == tiles
