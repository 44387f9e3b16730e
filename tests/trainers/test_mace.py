"""MACE pins e3nn 0.4.4, so these tests run programs in the environment `.venv-mace`."""

import os
import subprocess

import ase.io
import pytest
import torch

from mlip_muon.optim.structure.plan import Entry
from tests.conftest import ROOT, missing
from tests.structures import molecule_frames

BIN = ROOT / ".venv-mace" / "bin"


@pytest.fixture
def call(tmp_path):
    if not BIN.is_dir():
        missing("MACE's environment is not here; `scripts/test --mace` makes it")
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    return lambda *words: subprocess.run(
        words, cwd=tmp_path, env=environment, capture_output=True, text=True
    )


def test_layouts_in_e3nn_and_cuequivariance(call):
    done = call("python", ROOT / "tests/trainers/mace_layouts.py")
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_launcher_keeps_groups_freezing_stage_two_and_restart(call, tmp_path):
    ase.io.write(tmp_path / "frames.xyz", molecule_frames(13))

    def launch(epochs, *more):
        options = [
            "--freeze",
            "1",
            "--stage_two",
            "--start_stage_two",
            "1",
            "--stage_two_lr",
            "0.002",
        ]
        options += [
            "--matrix_rule",
            "muon",
            "--restart_latest",
            "--save_all_checkpoints",
            "--keep_checkpoints",
        ]
        return call(
            "bash", ROOT / "examples/mace.sh", *options, "--max_num_epochs", str(epochs), *more
        )

    def latest():
        path = max((tmp_path / "checkpoints").glob("*_swa.pt"))
        return torch.load(path, weights_only=True)["optimizer"]

    done = launch(2)
    assert done.returncode == 0, done.stderr[-3000:]
    groups, calls = latest()["param_groups"], latest()["mlip_muon"]["calls"]
    kinds = {(group["name"], group["rule"]) for group in groups}
    assert {("interactions_decay", "muon"), ("products", "muon"), ("products", "adamw")} <= kinds
    assert "embedding" not in {name for name, _ in kinds}
    assert [group["lr"] for group in groups] == pytest.approx([0.002] * len(groups))

    done = launch(3)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "Loading checkpoint" in done.stdout and latest()["mlip_muon"]["calls"] >= calls + 2

    done = launch(4, "--matrix_skip_tp")
    assert done.returncode == 2 and "skip_tp.weight was under adamw" in done.stderr


def test_autos_multiplier_is_maces_rate_over_its_first(call, tmp_path):
    ase.io.write(tmp_path / "frames.xyz", molecule_frames(13))
    options = "--stage_two --start_stage_two 1 --stage_two_lr 0.001 --max_num_epochs 2"
    options += " --save_all_checkpoints --keep_checkpoints"
    done = call("bash", ROOT / "examples/mace.sh", "--matrix_rule", "auto", *options.split())
    assert done.returncode == 0, done.stderr[-3000:]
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
