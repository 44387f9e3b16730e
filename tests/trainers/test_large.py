"""MatterSim and fairchem, which share an environment of gigabytes: each trains and resumes."""

import ase.io
import torch

from tests.conftest import ROOT
from tests.structures import emt_frames
from tests.trainers.conftest import assert_ran

EXAMPLES = ROOT / "examples"


def test_mattersim(in_large, tmp_path):
    ase.io.write(tmp_path / "frames.xyz", emt_frames(5))
    in_large("python", ROOT / "tests/trainers/large_layouts.py")  # it also writes a small model
    for epochs, start in ("1", "small/model.pth"), ("2", "tuned/last_model.pth"):
        in_large("python", EXAMPLES / "tune_mattersim.py", "frames.xyz", epochs, start)
    saved = torch.load(tmp_path / "tuned/last_model.pth", weights_only=True)
    assert_ran(saved["optimizer"]["param_groups"], 4, pretrained=True)


def test_fairchem(in_large, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    ase.io.write(tmp_path / "frames.db", emt_frames(8))
    in_large("fairchem", "-c", EXAMPLES / "fairchem.yaml", "epochs=2")
    (middle,) = tmp_path.glob("runs/*/checkpoints/step_2")
    final = middle.with_name("final")
    dcp_to_torch_save(final, tmp_path / "whole.pt")
    final.rename(tmp_path / "aside")
    in_large("fairchem", "-c", middle / "resume.yaml")
    dcp_to_torch_save(final, tmp_path / "resumed.pt")
    whole, resumed = (
        torch.load(tmp_path / x, weights_only=False)["unit_state"]
        for x in ("whole.pt", "resumed.pt")
    )
    # For the first checkpoint, torch makes the state by one more step, with zero gradients.
    assert_ran(resumed["optim"]["param_groups"], 4 + 1, pretrained=False)
    torch.testing.assert_close(resumed["model"], whole["model"], atol=1e-3, rtol=0)
