"""The modules that pickled optimizers of format 3 name, and that have moved since."""

import sys
from types import ModuleType, SimpleNamespace

from mlip_muon.optim import classes
from mlip_muon.optim.groups import options


def register() -> None:
    annealing = ModuleType("mlip_muon.optim.annealing")
    vars(annealing)["Annealing"] = SimpleNamespace
    moved = {"muon": classes, "soap": classes, "defaults": options, "annealing": annealing}
    sys.modules.update({f"mlip_muon.optim.{name}": module for name, module in moved.items()})
