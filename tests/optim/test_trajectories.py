"""Each released recipe goes as it did in its release. Add to the stored file, and never edit it."""

import pytest
from safetensors.torch import load_file

from mlip_muon.optim.rules.auto import recipes
from tests.conftest import ROOT
from tests.optim.trajectories import RECIPES, trajectory


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_keeps_its_trajectory(name):
    stored = load_file(ROOT / "tests/stored/trajectories.safetensors")[name]
    errors = (trajectory(name) - stored).norm(dim=1) / stored.norm(dim=1)
    assert errors.max() < 1e-5


def test_every_recipe_has_one():
    assert all(f"auto-{recipe}" in RECIPES for recipe in recipes.RECIPES)
