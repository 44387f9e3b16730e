"""SevenNet and CHGNet: each trains, stops and resumes."""

import os

import ase.io
import pytest
import torch
import yaml

from mlip_muon.trainers import sevennet
from mlip_muon.trainers.launcher import Launcher
from tests.conftest import ROOT
from tests.structures import emt_frames, molecule_frames
from tests.trainers.conftest import assert_ran, drifts, entries_of

EXAMPLES = ROOT / "examples"
WITHOUT_US = "import sys; sys.modules['mlip_muon'] = None; "


def test_sevennet(call, tmp_path):
    from sevenn.util import load_checkpoint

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
    frame = molecule_frames(1)[0]
    before, after = (
        (
            sevennet.forces_of(load_checkpoint(x).build_model())(frame)
            - torch.tensor(frame.get_forces())
        ).norm()
        for x in ("7net-0", str(tmp_path / "checkpoint_2.pth"))
    )
    assert after < 0.99 * before
    call(
        "python",
        "-c",
        WITHOUT_US + "import sevenn.calculator as c; c.SevenNetCalculator('checkpoint_2.pth')",
    )

    saved["optimizer_state_dict"] = torch.optim.Adam([torch.zeros(1)]).state_dict()
    torch.save(saved, tmp_path / "adam.pth")
    assert "reset_optimizer" in train(3, {"checkpoint": "adam.pth"}, status=2)


@pytest.mark.filterwarnings("error:Auto's lr multiplies")
def test_sevennet_keeps_and_resumes_under_a_warm_up(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ase.io.write("frames.xyz", molecule_frames(4))
    config = yaml.safe_load((EXAMPLES / "sevennet.yaml").read_text())
    config["model"] = {"chemical_species": "Auto", "cutoff": 2.5, "channel": 4, "lmax": 0}
    config["model"] |= {"num_convolution_layer": 1, "weight_nn_hidden_neurons": [8]}
    config["train"]["scheduler"] = "cosineannealingwarmuplr"
    config["train"]["scheduler_param"] = {"first_cycle_steps": 9, "warmup_steps": 1, "min_lr": 0.05}
    afresh = config["train"].pop("continue")

    def train(epochs, start, *words):
        config["train"] |= {"epoch": epochs} | ({"continue": start} if start else {})
        (tmp_path / "input.yaml").write_text(yaml.safe_dump(config))
        monkeypatch.setattr("sys.argv", ["mlip-muon-sevenn", "input.yaml", *words])
        sevennet.main()
        saved = torch.load(f"checkpoint_{epochs}.pth", weights_only=False)
        return saved["optimizer_state_dict"]["param_groups"][0]

    with pytest.raises(SystemExit, match="2"):
        train(1, {}, "--keep")
    assert "checkpoint under continue" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        train(1, {}, "--share_optimizer")
    assert "Add --distributed" in capsys.readouterr().err
    train(1, {})
    assert capsys.readouterr().err.count("matrices, with") == 1  # the plan, in one line
    first = train(2, afresh | {"checkpoint": "checkpoint_1.pth"}, "--keep")
    second = train(3, {"checkpoint": "checkpoint_2.pth"}, "--keep")
    assert first["keep"]["directions"].equal(second["keep"]["directions"])
    found = drifts(capsys.readouterr().err)
    assert len(found) == 3 and 0 < found[0] < found[1] < found[2]


def test_two_of_sevennets_processes_share_the_state_and_one_resumes(call):
    assert "from 2 to 1" in call("python", "-m", "tests.trainers.shared_runs", "sevennet", "2", "1")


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
    call("python", EXAMPLES / "tune_chgnet.py", "frames.xyz", "4", *tmp_path.glob("tuned/epoch0*"))
    saved = torch.load(*tmp_path.glob("tuned/epoch3*"), weights_only=True)
    assert_ran(saved["optimizer"]["param_groups"], 16, pretrained=True)
    first, *later = saved["training_history"]["f"]["train"]  # on the same frames
    assert min(later) < 0.85 * first  # an epoch of four frames is noisy
    assert saved["training_history"]["e"]["train"][0] < 0.3  # EMT's zero is 3.9 eV/atom higher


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
