"""A failed or a second run loses nothing, and a lack of memory or disk gives one message."""

import errno
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

from mlip_muon.cli import main
from mlip_muon.errors import InputError
from mlip_muon.training import setup, train
from mlip_muon.training.loop import Trainer
from tests.training.test_run import CONFIG, contents

SHORT = replace(CONFIG, epochs=1)


def test_an_old_run_stays_whole_when_its_replacement_runs_out_of_memory(
    alloy_file, tmp_path, monkeypatch, capsys
):
    train(alloy_file, tmp_path, SHORT)
    before = contents(tmp_path)
    words = ["train", str(alloy_file), "--out", str(tmp_path), "--overwrite", "--epochs", "1"]
    words += ["--init", str(tmp_path / "model.safetensors")]
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda *_: torch.empty(2**58))
        assert main(words) == 2
    assert "out of memory. Lower --batch-edges" in capsys.readouterr().err
    assert contents(tmp_path) == before
    assert main(words) == 0
    after = contents(tmp_path)
    assert all(after[x] != before[x] for x in ("model.safetensors", "config.yaml", "checkpoint.pt"))


def test_a_second_run_into_one_folder_is_refused(alloy_file, tmp_path, monkeypatch):
    step, refused = Trainer.step, []

    def with_a_rival(self, batch):
        for flag in "resume", "overwrite":
            with pytest.raises(InputError, match="another run is writing") as caught:
                train(alloy_file, tmp_path / "run", SHORT, **{flag: True})
            refused.append(caught)
        step(self, batch)

    monkeypatch.setattr(Trainer, "step", with_a_rival)
    train(alloy_file, tmp_path / "run", SHORT)
    assert len(refused) == 6


def test_batches_are_bounded_by_default_and_a_resumed_run_keeps_its_bound(
    alloy_file, tmp_path, monkeypatch, caplog
):
    with monkeypatch.context() as patch:
        patch.setattr(setup, "EDGE_FEATURES", 64)
        train(alloy_file, tmp_path, SHORT)
    assert "about 1.0 frames, not 4" in caplog.text
    train(alloy_file, tmp_path, SHORT, resume=True)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["batch_edges"] == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_named(alloy_file, tmp_path, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    words = ["train", str(alloy_file), "--out", str(tmp_path)]
    monkeypatch.setattr(Path, "write_bytes", full)
    assert main(words) == 2 and "config.yaml" in capsys.readouterr().err
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    assert main(words) == 2 and "TMPDIR" in capsys.readouterr().err
