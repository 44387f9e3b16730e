"""The recipes of `Auto` that only stored states still name."""

from mlip_muon.optim.rules.auto.recipes import RECIPES, SCRATCH, TUNING


def register() -> None:
    tuning = TUNING._replace(new_step=None, max_side=256, tile=256)
    RECIPES[2] = SCRATCH._replace(shared=0), tuning
    first = RECIPES[2][0]._replace(zero=1e-3, most_damping=1, tile=None)
    RECIPES[1] = first, first
