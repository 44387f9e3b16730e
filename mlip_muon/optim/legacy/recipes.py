"""The older recipes of `Auto`, each as its differences from the next."""

from mlip_muon.optim.rules.auto.recipes import RECIPES


def register() -> None:
    scratch, tuning = (x._replace(settled=None, is_narrow=False) for x in RECIPES[4])
    RECIPES[3] = scratch, tuning
    RECIPES[2] = scratch._replace(shared=0), tuning._replace(new_step=None, max_side=256, tile=256)
    first = RECIPES[2][0]._replace(zero=1e-3, most_damping=1, tile=None)
    RECIPES[1] = first, first
