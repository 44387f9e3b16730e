"""The names of modules that have moved, which pickles and programs may still hold."""

import sys
from types import ModuleType, SimpleNamespace

from mlip_muon.optim import classes
from mlip_muon.optim.groups import options
from mlip_muon.optim.rules import newton_schulz
from mlip_muon.optim.structure import blocks, parameters, plan, routing, selection
from mlip_muon.optim.structure.layouts import registry


def register() -> None:
    annealing = ModuleType("mlip_muon.optim.annealing")
    annealing.Annealing = SimpleNamespace  # type: ignore[attr-defined]
    moved = {"muon": classes, "soap": classes, "layouts": registry, "annealing": annealing}
    moved["defaults"] = options
    for module in blocks, parameters, plan, routing, selection, newton_schulz:
        moved[module.__name__.rpartition(".")[2]] = module
    for name, module in moved.items():
        sys.modules[f"mlip_muon.optim.{name}"] = module
        setattr(sys.modules["mlip_muon.optim"], name, module)
