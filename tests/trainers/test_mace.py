"""MACE pins e3nn 0.4.4, so these tests run programs in the environment `.venv-mace`."""

from argparse import Namespace

import ase.io
import pytest
import torch
from torch import nn

from mlip_muon.mace import main
from mlip_muon.optim.structure.plan import Entry
from mlip_muon.trainers.mace_optimizer import make_optimizer, stage_two_rate
from tests.conftest import ROOT
from tests.structures import molecule_frames
from tests.trainers.conftest import assert_ran, drifts

EXAMPLE = ROOT / "examples/mace.sh"


def test_layouts_in_e3nn_and_cuequivariance(in_mace):
    in_mace("python", ROOT / "tests/trainers/mace_layouts.py")


def test_a_mace_file_can_teach(in_mace):
    in_mace("python", ROOT / "tests/distillation/teachers.py", "small.model")


def test_the_launcher_keeps_groups_freezing_stage_two_and_restart(in_mace, tmp_path):
    ase.io.write(tmp_path / "frames.xyz", molecule_frames(13))

    def launch(epochs, *more, status=0):
        options = [
            "--freeze",
            "1",
            "--stage_two",
            "--start_stage_two",
            "1",
            "--stage_two_lr",
            "0.002",
        ]
        options += ["--restart_latest", "--save_all_checkpoints", "--keep_checkpoints"]
        return in_mace(
            "bash", EXAMPLE, *options, "--max_num_epochs", str(epochs), *more, status=status
        )

    def latest():
        path = max((tmp_path / "checkpoints").glob("*_swa.pt"))
        return torch.load(path, weights_only=True)["optimizer"]

    launch(2, "--matrix_rule", "muon")
    groups, state = latest()["param_groups"], latest()["state"]
    kinds = {(group["name"], group["rule"]) for group in groups}
    assert {("interactions_decay", "muon"), ("products", "muon"), ("products", "adamw")} <= kinds
    frozen = {key for x in groups if x["name"] == "embedding" for key in x["params"]}
    assert frozen and frozen.isdisjoint(state)
    assert [group["lr"] for group in groups] == pytest.approx([0.002] * len(groups))

    done = launch(3)  # it goes on with Muon, unasked
    assert (
        "Loading checkpoint" in done
        and latest()["param_groups"][0]["calls"] >= groups[0]["calls"] + 2
    )

    assert "skip_tp.weight was under adamw" in launch(4, "--matrix_skip_tp", status=2)
    assert "Leave out --matrix_rule" in launch(4, "--matrix_rule", "auto", status=2)


def test_autos_multiplier_is_maces_rate_over_its_first(in_mace, tmp_path):
    ase.io.write(tmp_path / "frames.xyz", molecule_frames(13))
    options = "--lr 1e-4 --stage_two --start_stage_two 1 --max_num_epochs 2"
    options += " --save_all_checkpoints --keep_checkpoints"
    in_mace("bash", EXAMPLE, *options.split())
    first, last = (
        torch.load(path, weights_only=True)["optimizer"]["param_groups"]
        for path in sorted((tmp_path / "checkpoints").glob("*.pt"))
    )
    for groups, multiplier in (first, 1), (last, 0.1):
        assert [x["rate_in_use"] for x in groups] == pytest.approx([multiplier] * len(groups))
    entries = [Entry.from_plain(fields) for group in last for fields in group["plan"]]
    assert all(entry.rule == "auto" for entry in entries)
    reasons = {
        entry.reason.split()[0].rstrip(",") for entry in entries if entry.blocks[0].shape[0] > 1
    }
    assert reasons == {"embedding", "self-connection", "contraction"}

    # Its model is now the foundation, for LoRA with replay and stage two, stopped and resumed.
    (tmp_path / "example_stagetwo.model").rename(tmp_path / "foundation.model")
    options = "--name tuned --foundation_model foundation.model --lora True --E0s foundation"
    options += " --multiheads_finetuning True --pt_train_file frames.xyz --restart_latest"
    options += " --stage_two --start_stage_two 1 --save_all_checkpoints --keep_checkpoints"
    for epochs in "23":
        printed = in_mace("bash", EXAMPLE, *options.split(), "--keep", "--max_num_epochs", epochs)
    assert drifts(printed) and "head='Default'" in printed
    assert "setting learning rate to 0.0001" in printed
    first, _, last = (
        torch.load(path, weights_only=True)["optimizer"]["param_groups"]
        for path in sorted((tmp_path / "checkpoints").glob("tuned*.pt"))
    )
    assert first[0]["keep"]["directions"].equal(last[0]["keep"]["directions"])
    assert last[0]["steps"] >= 3 * first[0]["steps"]
    assert_ran(last, last[0]["steps"], pretrained=True)
    assert [x[0]["rate_in_use"] for x in (first, last)] == pytest.approx([1, 0.1])
    code = (
        "import sys; sys.modules['mlip_muon'] = None; from mace.calculators import MACECalculator"
    )
    in_mace("python", "-c", code + "; MACECalculator('tuned_stagetwo.model', head='Default')")


@pytest.mark.parametrize("is_copied", [True, False])
def test_fresh_readouts_start_from_scratch(is_copied):
    model = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in ("products", "readouts")})
    groups = [{"name": name, "params": [x.weight]} for name, x in model.items()]
    options = {"params": groups, "lr": 0.01, "betas": (0.9, 0.999), "amsgrad": True}
    own = Namespace(matrix_rule="auto", matrix_skip_tp=False, share_optimizer=False)
    args = Namespace(foundation_model="small", foundation_model_readout=is_copied)
    groups = make_optimizer(model, options, own, args).param_groups
    assert {x["name"]: x["pretrained"] for x in groups} == {"products": True, "readouts": is_copied}


def test_the_fastest_group_has_the_multiplier_one():
    rates = 1e-4, 5e-5
    model = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in rates)
    groups = [
        {"name": "", "params": [x.weight], "lr": lr} for x, lr in zip(model, rates, strict=True)
    ]
    options = {"params": groups, "lr": 0.01, "betas": (0.9, 0.999), "amsgrad": True}
    own = Namespace(matrix_rule="auto", matrix_skip_tp=False, share_optimizer=False)
    optimizer = make_optimizer(model, options, own, Namespace(foundation_model=None))
    assert optimizer.rates_in_use == pytest.approx([1, 0.5])


@pytest.mark.parametrize(
    ("rule", "stated", "stated_lr", "peak", "expected"),
    [
        ("auto", None, 1e-4, 1e-4, 1e-5),
        ("auto", 1e-3, 1e-4, 1e-4, 1e-4),
        ("auto", 2e-3, 1e-2, 1e-4, 2e-5),  # replay has overwritten --lr
        ("muon", None, 1e-4, 1e-4, 1e-5),
        ("muon", None, 0.1, 0.1, 1e-3),
        ("soap", 0.05, 0.1, 0.1, 0.05),
    ],
)
def test_stage_two_takes_no_longer_steps(rule, stated, stated_lr, peak, expected):
    assert stage_two_rate(rule, stated, stated_lr, peak) == pytest.approx(expected)


def test_fine_tuning_fits_the_zero_of_energy_and_keeps_every_element(in_mace):
    in_mace("python", "-m", "tests.trainers.mace_offsets")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--keep --matrix_rule soap", "--keep works with"),
        ("--share_optimizer --matrix_rule muon", "--share_optimizer works with"),
    ],
)
def test_keep_and_sharing_need_auto(words, said, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["mlip-muon-mace", *words.split()])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert said in capsys.readouterr().err


def test_two_processes_share_the_state_and_one_resumes(in_mace):
    assert "from 2 to 1" in in_mace("python", "-m", "tests.trainers.shared_runs", "mace", "2", "1")


def test_soap_anneals_the_rest_with_the_matrices(in_mace, tmp_path):
    ase.io.write(tmp_path / "frames.xyz", molecule_frames(13))
    in_mace("bash", EXAMPLE, "--matrix_rule", "soap", "--lr", "0.1", "--max_num_epochs", "1")
    saved = torch.load(*(tmp_path / "checkpoints").glob("*.pt"), weights_only=True)
    groups = saved["optimizer"]["param_groups"]
    assert {x["rule"] for x in groups} == {"soap", "adamw"}
    assert [x["rate_in_use"] for x in groups] == pytest.approx([0.1 / 1.01] * len(groups))
