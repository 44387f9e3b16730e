"""Stored models with limits. Never edit them.

limits/ has a model of version 4, error bars of version 1 and a checkpoint of version 5, and
refreshed/ has a model of version 5 and error bars of version 2.
"""

import json
import shutil

import ase.io
import numpy as np
import pytest
import torch

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.cli import main
from mlip_muon.errors import InputError
from mlip_muon.potential import load_potential
from tests.conftest import ROOT
from tests.structures import emt_frames

FOLDER, FRAMES = ROOT / "tests/stored/limits", ROOT / "tests/stored/1/frames.xyz"


@pytest.mark.parametrize("folder", [FOLDER, FOLDER.with_name("refreshed")])
def test_the_model_and_its_bars_give_the_same_inside_the_data_and_past_them(folder):
    calculator = PotentialCalculator(folder / "model.safetensors")
    for scale, expected in json.loads((folder / "expected.json").read_text()).items():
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


def test_old_bars_say_how_to_get_a_limit():
    with pytest.raises(InputError, match="mlip-muon refresh"):
        PotentialCalculator(FOLDER / "model.safetensors", error_limit="auto")


@pytest.mark.parametrize("old", [FOLDER, FRAMES.parent])
def test_refresh_gives_todays_limits_and_bars_and_changes_nothing_on_the_data(
    old, tmp_path, capsys
):
    ase.io.write(held := tmp_path / "held.xyz", emt_frames(5, seed=7))
    old, new = old / "model.safetensors", tmp_path / "new.safetensors"
    words = ["refresh", str(old), str(FRAMES), "--out", str(new), "--validation"]
    assert main([*words, str(FRAMES)]) == 2 and "also among the training" in capsys.readouterr().err
    assert main([*words, str(held)]) == 0
    assert main([*words, str(held)]) == 2 and "exists" in capsys.readouterr().err
    before, after = PotentialCalculator(old), PotentialCalculator(new, error_limit="auto")
    for atoms in ase.io.read(FRAMES, ":"):
        np.testing.assert_array_equal(after.get_forces(atoms), before.get_forces(atoms))
    limits = load_potential(new).limits
    assert limits.reach[1, 1].item() == pytest.approx(0.7 * 2.72) and limits.density.isfinite()


def test_refresh_refuses_forces_in_a_unit_that_is_not_named(tmp_path, capsys):
    frames = emt_frames(5, seed=7)
    for atoms in frames:
        atoms.calc.results["forces"] *= 96.485  # kJ/mol/Å
    ase.io.write(held := tmp_path / "held.xyz", frames)
    words = [FOLDER / "model.safetensors", FRAMES, "--out", tmp_path / "new.safetensors"]
    words = ["refresh", *map(str, words), "--validation", str(held)]
    assert main(words) == 2 and "--forces-unit" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [held]
    assert main([*words, "--trust-labels"]) == 0
