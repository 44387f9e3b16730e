"""`make` builds an optimizer under each rule in turn, the manual's example of a new one too."""

import re
import sys
from types import ModuleType

import pytest

from mlip_muon import SOAP, Muon
from tests.conftest import ROOT


def from_the_manual():
    page = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    module = sys.modules["manual"] = ModuleType("manual")  # where pickle looks for the class
    exec(re.search(r"## Add a rule.*?```python\n(.*?)```", page, re.DOTALL)[1], vars(module))
    return module.Normed


RULES = {
    "muon": (Muon, {}),
    "muon-classical-sgd": (Muon, {"average": False, "dampening": 0.1, "adam": {"rule": "sgd"}}),
    "soap": (SOAP, {"refresh": 3, "orthogonalize": False}),
    "soap-orthogonal": (SOAP, {"refresh": 3, "max_side": 8, "orthogonalize": True}),
    "manual": (from_the_manual(), {}),
}


@pytest.fixture(params=RULES)
def make(request):
    cls, options = RULES[request.param]
    return lambda params, **more: cls(params, **({"weight_decay": 0.1} | options | more))
