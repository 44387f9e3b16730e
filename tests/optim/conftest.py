"""`make` builds an optimizer under each rule in turn, the manual's example of a new one too."""

import re
import sys
from types import ModuleType

import pytest

from mlip_muon import SOAP, Auto, Muon, param_groups
from tests.conftest import ROOT


def from_the_manual():
    page = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    module = sys.modules["manual"] = ModuleType("manual")  # where pickle looks for the class
    exec(re.search(r"## Add a rule.*?```python\n(.*?)```", page, re.DOTALL)[1], vars(module))
    return module.Normed


RULES = {
    "auto": (Auto, {}),
    "muon": (Muon, {"lr": 0.1}),
    "muon-classical-sgd": (
        Muon,
        {"lr": 0.1, "average": False, "dampening": 0.1, "adam": {"rule": "sgd"}},
    ),
    "soap": (SOAP, {"lr": 0.4, "refresh": 3, "orthogonalize": False}),
    "soap-orthogonal": (SOAP, {"lr": 0.4, "refresh": 3, "max_side": 8, "orthogonalize": True}),
    "manual": (from_the_manual(), {"lr": 0.1}),
}


@pytest.fixture(params=RULES)
def make(request):
    cls, options = RULES[request.param]

    def make(params, **more):
        if cls is Auto and "momentum" in more:  # it is no argument, but schedulers set it
            params = param_groups(params, momentum=more.pop("momentum"))
        return cls(params, **({"weight_decay": 0.1} | options | more))

    make.is_auto = cls is Auto
    make.momentum = "momentum_0" if cls is Auto else "momentum_buffer"
    return make
