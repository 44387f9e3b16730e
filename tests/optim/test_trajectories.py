"""The benchmarks' records are keyed on a checksum of what each optimizer does."""

import pytest

from benchmarks.fingerprint import checksum, trajectory
from mlip_muon import Auto
from mlip_muon.optim.rules.auto import recipe

CHANGES = {"STEP": 0.09, "ANNEAL": 36, "GROWTH": 1.11, "DAMPING": 4e-4, "REACH": 7, "TILE": 64}


@pytest.mark.parametrize(("name", "value"), CHANGES.items())
def test_an_edit_of_the_python_shows_in_what_the_kernel_does(name, value, monkeypatch):
    before = checksum(trajectory(Auto, False))
    assert checksum(trajectory(Auto, False)) == before
    monkeypatch.setattr(recipe, name, value)
    assert checksum(trajectory(Auto, False)) != before
