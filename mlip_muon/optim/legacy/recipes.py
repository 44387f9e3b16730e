"""The recipes of `Auto` that only stored states still name."""

from mlip_muon.optim.rules.auto.recipes import RECIPES, SCRATCH, TUNING


def register() -> None:
    RECIPES[2] = SCRATCH._replace(shared=0), TUNING._replace(new_step=None)
    first = RECIPES[2][0]._replace(zero=1e-3, most_damping=1, tile=None)
    RECIPES[1] = first, first
