"""The recipes of `Auto` that only stored states still name."""

from mlip_muon.optim.rules.auto.recipes import RECIPES, Recipe

_FIRST = Recipe(zero=1e-3, most_damping=1, tile=None)


def register() -> None:
    RECIPES[1] = _FIRST, _FIRST
