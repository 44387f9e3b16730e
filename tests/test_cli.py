import json
import logging
import os
import subprocess
import sys

import pytest
import torch

from mlip_muon.cli import commands, main
from mlip_muon.cli.options import Parser, add_options, build, read_file
from mlip_muon.potential import ModelConfig
from mlip_muon.training import TrainConfig


def test_train_then_evaluate(alloy_file, tmp_path, capsys):
    config, run = tmp_path / "my.yaml", tmp_path / "run"
    config.write_text("lr: 1e-3\nsoap_power: 0.5\nepochs: 50\nmodel:\n  width: 4\n  layers: 2\n")
    words = ["train", str(alloy_file), "--out", str(run)]
    assert main([*words, "--config", str(config), "--epochs", "1", "--model.l-max", "1"]) == 0
    assert "forces from forces" in (out := capsys.readouterr().out) and "validation RMSE" in out
    stored = read_file(run / "config.yaml", TrainConfig)
    assert [stored[k] for k in ("lr", "epochs", "model.width", "model.l_max")] == [1e-3, 1, 4, 1]
    saved = torch.load(run / "checkpoint.pt", weights_only=True)
    assert saved["trainer"]["optimizer"]["param_groups"][0]["power"] == 0.5
    assert main([*words, "--resume"]) == 0  # with the stored options
    capsys.readouterr()
    assert main(["evaluate", str(run / "model.safetensors"), str(alloy_file), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    kinds = "energy", "energy_per_atom", "forces", "stress"
    assert list(found) == ["frames", *(f"{k}_{m}" for k in kinds for m in ("rmse", "mae"))]
    assert found["frames"] == 12 and all(found.values())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_type_it(tmp_path, encoding):
    text = (
        "# Å\r\nlr: 1E-3\r\nbatch-size: 010\r\nmodel.cutoff: 4\r\ncompile: yes\r\nfreeze: [a]\r\n"
    )
    (tmp_path / "a.yaml").write_bytes(text.encode(encoding))
    expected = {
        "lr": 0.001,
        "batch_size": 10,
        "model.cutoff": 4.0,
        "compile": True,
        "freeze": ["a"],
    }
    assert read_file(tmp_path / "a.yaml", TrainConfig) == expected


@pytest.mark.parametrize(
    ("flags", "text", "words"),
    [
        ("--epoch 3", "", "Did you mean --epochs?"),
        ("--model.widht 3", "", "Did you mean --model.width?"),
        ("--epochs many", "", "epochs"),
        ("--epochs 0", "", "epochs is 0"),
        ("--lr nan", "", "lr"),
        ("--optimizer lion", "", "soap, muon, adamw"),
        ("--soap-power 2", "", "soap_power is 2"),
        ("--optimizer muon", "soap_anneal: 0", "soap_anneal does not apply to muon"),
        ("--device tpu", "", "device"),
        ("--energy-unit joule", "", "kcal/mol"),
        ("--init nothing.safetensors", "", "not a file"),
        ("--config nothing.yaml", None, "nothing.yaml"),
        ("", "batchsize: 3", "line 1: batchsize is not an option. Did you mean batch_size?"),
        ("", "model:\n  cutof: 3", "Did you mean model.cutoff?"),
        ("", "lr: 0.1\nlr: 0.2", "line 2: lr is given twice"),
        ("", "lr: 0,1", "lr"),
        ("", "seed:", "seed has no value"),
        ("", "- lr", "option: value"),
        ("", "model:\n\twidth: 3", "not valid YAML"),
        ("", "lr: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_a_mistake_is_one_message(alloy_file, tmp_path, capsys, flags, text, words):
    (tmp_path / "a.yaml").write_text(text or "")
    config = ["--config", str(tmp_path / "a.yaml")] if text else []
    assert (
        main(["train", str(alloy_file), "--out", str(tmp_path / "run"), *config, *flags.split()])
        == 2
    )
    out, err = capsys.readouterr()
    assert words in err and not out and not (tmp_path / "run").exists()


def test_every_spelling_of_a_flag():
    words = "--batch-size 8 --weight_decay=1e-3 --no-error-bars --compile --model.l-max 1 "
    words += "--model.radial_depth 1 --head 007 --freeze a 1 --isolated-atoms {1:-13.6} --lr 2"
    add_options(parser := Parser(prog="train"), TrainConfig)
    found = build(TrainConfig, parser.read(words.split()), {"lr": 3.0, "model.width": 4})
    assert found == TrainConfig(
        batch_size=8,
        weight_decay=0.001,
        error_bars=False,
        compile=True,
        model=ModelConfig(l_max=1, radial_depth=1, width=4),
        head="007",
        freeze=["a", "1"],
        isolated_atoms={"H": -13.6},
        lr=2.0,
    )
    text = " ".join(parser.format_help().split())
    assert "Channels of each degree. Default: 32." in text and "null" not in text


def test_a_missing_compiler_is_named(alloy_file, tmp_path):
    words = [sys.executable, "-m", "mlip_muon", "train", alloy_file, "--out", tmp_path, "--compile"]
    done = subprocess.run(
        words, env=os.environ | {"CXX": "no-such-compiler"}, capture_output=True, text=True
    )
    assert done.returncode == 2 and "C++ compiler" in done.stderr and "Traceback" not in done.stderr


def test_a_line_reaches_a_log_file_while_the_command_runs(tmp_path, monkeypatch):
    path, seen = tmp_path / "log", []

    def command(parser, words):
        logging.getLogger("mlip_muon").info("Epoch 1")
        seen.append(path.read_text())

    monkeypatch.setitem(commands.COMMANDS, "train", command)
    with path.open("w") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        assert main(["train"]) == 0
    assert seen == ["Epoch 1\n"]
