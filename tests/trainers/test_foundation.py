"""SevenNet and CHGNet: each trains, stops and resumes."""

import os

import ase.io
import pytest
import torch
import yaml

from mlip_muon.trainers.launcher import Launcher
from tests.conftest import ROOT
from tests.structures import emt_frames, molecule_frames
from tests.trainers.conftest import assert_ran, entries_of

EXAMPLES = ROOT / "examples"
WITHOUT_US = "import sys; sys.modules['mlip_muon'] = None; "


def test_sevennet(call, tmp_path):
    ase.io.write(tmp_path / "frames.xyz", molecule_frames(4))
    config = yaml.safe_load((EXAMPLES / "sevennet.yaml").read_text())

    def train(epochs, start, status=0):
        config["train"] |= {"epoch": epochs, "continue": start}
        (tmp_path / "input.yaml").write_text(yaml.safe_dump(config))
        return call("python", "-m", "mlip_muon.trainers.sevennet", "input.yaml", status=status)

    train(1, config["train"]["continue"])
    train(2, {"checkpoint": "checkpoint_1.pth"})
    saved = torch.load(tmp_path / "checkpoint_2.pth", weights_only=False)
    groups = saved["optimizer_state_dict"]["param_groups"]
    assert_ran(groups, 4, pretrained=True)
    assert groups[0]["rate_in_use"] == pytest.approx(0.8)
    assert entries_of(groups)["onehot_to_feature_x.linear.weight"].describe_blocks() == "89*(1x128)"
    call(
        "python",
        "-c",
        WITHOUT_US + "import sevenn.calculator as c; c.SevenNetCalculator('checkpoint_2.pth')",
    )

    saved["optimizer_state_dict"] = torch.optim.Adam([torch.zeros(1)]).state_dict()
    torch.save(saved, tmp_path / "adam.pth")
    assert "reset_optimizer" in train(3, {"checkpoint": "adam.pth"}, status=2)


def test_an_element_moves_only_its_own_row_of_sevennets_embedding():
    from sevenn.util import load_checkpoint

    from mlip_muon import Auto

    model = load_checkpoint("7net-0").build_model().requires_grad_(False)
    table = model.onehot_to_feature_x.linear.requires_grad_(True)
    optimizer, one_hot = Auto(model, pretrained=True), torch.eye(89)
    for element in 3, 7:
        before = table(one_hot).detach()
        optimizer.zero_grad()
        table(one_hot[element]).square().sum().backward()
        optimizer.step()
        assert (table(one_hot) != before).any(1).nonzero().tolist() == [[element]]


def test_chgnet(call, tmp_path):
    ase.io.write(tmp_path / "frames.xyz", emt_frames(15)[::3])
    call("python", EXAMPLES / "tune_chgnet.py", "frames.xyz", "1")
    call("python", EXAMPLES / "tune_chgnet.py", "frames.xyz", "2", *tmp_path.glob("tuned/epoch0*"))
    saved = torch.load(*tmp_path.glob("tuned/epoch1*"), weights_only=True)
    assert_ran(saved["optimizer"]["param_groups"], 8, pretrained=True)


def test_a_launcher_names_a_version_or_a_name_that_has_changed(capsys):
    launcher = Launcher("ours", "pytest", "0.1")
    with launcher.replacing({"os.getlogin": lambda original: "replaced"}):
        assert os.getlogin() == "replaced"
    assert f"tested with pytest 0.1, and this is {pytest.__version__}" in capsys.readouterr().err
    for broken, words in (
        (launcher, "os.gone"),
        (launcher._replace(package="absent"), "install absent"),
    ):
        with pytest.raises(SystemExit, match="2"), broken.replacing({"os.gone": print}):
            pass
        assert words in capsys.readouterr().err
