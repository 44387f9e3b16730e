"""A model of version 4, error bars of version 1 and a checkpoint of version 5. Never edit them."""

import json
import shutil

import ase.io
import pytest
import torch

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.cli import main
from mlip_muon.potential import load_potential
from tests.conftest import ROOT

FOLDER, FRAMES = ROOT / "tests/stored/limits", ROOT / "tests/stored/1/frames.xyz"


def test_the_model_and_its_bars_give_the_same_inside_the_data_and_past_them():
    calculator = PotentialCalculator(FOLDER / "model.safetensors")
    for scale, expected in json.loads((FOLDER / "expected.json").read_text()).items():
        atoms = ase.io.read(FRAMES, 0)
        atoms.set_cell(float(scale) * atoms.cell, scale_atoms=True)
        assert calculator.get_potential_energy(atoms) == pytest.approx(expected["energy"], abs=1e-9)
        assert calculator.get_error_bars(atoms, 0.9) == pytest.approx(expected["bounds"], rel=1e-6)


def test_the_checkpoint_resumes_to_the_same_model_and_card(tmp_path):
    for name in "checkpoint.pt", "config.yaml":
        shutil.copy(FOLDER / name, tmp_path)
    assert main(["train", str(FRAMES), "--out", str(tmp_path), "--resume"]) == 0
    resumed, unbroken = (load_potential(x / "model.safetensors") for x in (tmp_path, FOLDER))
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=1e-5, rtol=0)
    assert resumed.card["isolated"] == unbroken.card["isolated"] == [29, 79]
