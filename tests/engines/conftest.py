"""These tests need the real programs. `scripts/test_engines` installs them, and sets ENGINES."""

import os
import re

import ase.io
import numpy as np
import pytest
from ase.build import bulk

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.potential import ModelConfig
from mlip_muon.training import TrainConfig, train
from tests.conftest import ROOT
from tests.structures import emt_frames


@pytest.fixture(scope="session", autouse=True)
def _asked_for():
    if not os.environ.get("ENGINES"):
        pytest.skip("scripts/test_engines runs the engines")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    run, small = tmp_path_factory.mktemp("run"), ModelConfig(4.0, layers=2, l_max=1, width=8)
    train(emt_frames(20), run, TrainConfig(epochs=6, model=small, dtype="float64", device="cpu"))
    return run


@pytest.fixture
def calculator(trained):
    return PotentialCalculator(trained / "model.safetensors")


@pytest.fixture
def atoms(trained, calculator, tmp_path, monkeypatch):
    """A triclinic cell of two elements, in a folder with the files that the manual names."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.safetensors").symlink_to(trained / "model.safetensors")
    atoms = bulk("Cu", a=3.75, cubic=True).repeat((2, 2, 1))
    atoms.symbols[[0, 5, 6, 12]] = "Au"
    atoms.set_cell([[7.5, 0, 0], [0.3, 7.4, 0], [-0.2, 0.1, 3.8]], scale_atoms=True)
    atoms.rattle(0.05, rng=np.random.default_rng(0))
    ase.io.write("start.xyz", atoms)
    atoms = ase.io.read("start.xyz")
    atoms.calc = calculator
    return atoms


@pytest.fixture
def manual(atoms):
    """Run the code of a section of the manual, and return its variables."""

    def run(section, changes=()):
        page = (ROOT / "docs/engines.md").read_text(encoding="utf-8")
        code, variables = re.search(rf"## {section}\n.*?```py\n(.*?)```", page, re.DOTALL)[1], {}
        exec(code.replace(*changes) if changes else code, variables)
        return variables

    return run
