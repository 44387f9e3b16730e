import errno
import json
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.errors import InputError
from mlip_muon.potential import ModelConfig, load_potential
from mlip_muon.training import TrainConfig, checkpoint, evaluate, loop, train
from mlip_muon.training.loop import Trainer
from tests.conftest import ROOT
from tests.optim.reference import assert_same
from tests.structures import emt_frames, labelled

SMALL = ModelConfig(cutoff=3.5, layers=2, l_max=1, width=8, radial_width=8)
# test_active.py has the runs with error bars.
CONFIG = TrainConfig(epochs=3, batch_size=4, model=SMALL, device="cpu", error_bars=False)


def outcome(run):
    saved = torch.load(run / "checkpoint.pt", weights_only=True)["trainer"]
    history = [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]
    history = [{k: v for k, v in row.items() if k != "seconds"} for row in history]
    final = load_potential(run / "model.safetensors").state_dict()
    return final, saved["model"], saved["averaged"], saved["optimizer"]["state"], history


def contents(run):
    return {path.name: path.read_bytes() for path in run.iterdir()}


@pytest.fixture(scope="module")
def unbroken(alloy_file, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    train(alloy_file, run, CONFIG)
    return run


@pytest.mark.parametrize("optimizer", ["auto", "soap", "muon", "adamw"])
def test_it_learns_and_writes_its_files(tmp_path, optimizer):
    model = train(emt_frames(30), tmp_path, replace(CONFIG, epochs=15, optimizer=optimizer))
    unseen = emt_frames(6, seed=1)
    errors = evaluate(model, unseen)
    assert errors["forces_rmse"] < 0.2 * np.concatenate([x.get_forces() for x in unseen]).std()
    assert errors == evaluate(load_potential(tmp_path / "model.safetensors"), unseen)
    names = (
        "checkpoint.pt config.yaml history.jsonl learning_curve.png model.safetensors parity.png"
    )
    assert sorted(contents(tmp_path)) == names.split()
    assert [row["epoch"] for row in outcome(tmp_path)[-1]] == list(range(1, 16))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "auto"),
        ({"lr": 0.1}, "auto"),
        ({"soap_power": 0.5}, "soap"),
        ({"optimizer": "soap", "lr": 0.5}, "soap"),
    ],
)
def test_the_optimizer_is_auto_unless_another_is_named(alloy_file, tmp_path, options, name):
    train(alloy_file, tmp_path, replace(CONFIG, epochs=1, **options))
    saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert saved["trainer"]["optimizer"]["param_groups"][0]["rule"] == name
    assert f"optimizer: {name}" in (tmp_path / "config.yaml").read_text()


def test_a_resumed_run_keeps_its_optimizer(alloy_file, tmp_path):
    train(alloy_file, tmp_path, replace(CONFIG, epochs=1, optimizer="soap", lr=0.02))
    before = outcome(tmp_path)
    train(alloy_file, tmp_path, replace(CONFIG, epochs=1, lr=0.02), resume=True)
    assert_same(outcome(tmp_path), before)


def test_a_rate_that_the_optimizer_refuses_is_a_users_error(alloy_file, tmp_path, monkeypatch):
    def refusing(*_, **options):
        raise ValueError(f"lr is {options['lr']}, which looks like Adam's.")

    monkeypatch.setattr(loop, "Auto", refusing)
    with pytest.raises(InputError, match=r"like Adam's\. Leave --lr out, or give --optimizer"):
        train(alloy_file, tmp_path / "run", replace(CONFIG, lr=1e-3))
    assert not (tmp_path / "run").exists()


def test_a_log_file_gets_a_few_lines_and_no_bar(alloy_file, tmp_path, capsys, caplog, monkeypatch):
    caplog.set_level("INFO", "mlip_muon")
    monkeypatch.setattr("mlip_muon.training.run.LOGGED_EPOCHS", 2)
    train(alloy_file, tmp_path, replace(CONFIG, epochs=4))
    lines = [x.partition(":")[0] for x in caplog.messages if x.startswith("Epoch")]
    assert lines == ["Epoch 2 of 4", "Epoch 4 of 4"] and "\r" not in capsys.readouterr().err


def test_the_history_has_the_rate_in_use(alloy_file, tmp_path):
    """Three steps with no warm-up have 5/6, 3/6 and 1/6 of the rate, before annealing."""
    train(alloy_file, tmp_path, replace(CONFIG, epochs=1, warmup=0, optimizer="soap", lr=0.6))
    second = 0.3 / (1 + 0.5**2)
    assert outcome(tmp_path)[-1][0]["lr"] == pytest.approx(0.1 / (1 + 0.5**2 + second**2))


def test_errors_equal_those_computed_through_ase(unbroken):
    model, frames = load_potential(unbroken / "model.safetensors"), emt_frames(3, seed=2)
    frames[0] = labelled(frames[0], energy=frames[0].get_potential_energy())
    calculator, errors = PotentialCalculator(model), {"energy": [], "forces": [], "stress": []}
    for atoms in frames:
        for kind, label in atoms.calc.results.items():
            errors[kind] += np.ravel(calculator.get_property(kind, atoms) - label).tolist()
    errors["energy_per_atom"] = np.divide(errors["energy"], [len(x) for x in frames])
    found = evaluate(model, frames)
    for kind, values in errors.items():
        assert found[f"{kind}_mae"] == pytest.approx(np.abs(values).mean(), rel=1e-4)
        assert found[f"{kind}_rmse"] == pytest.approx(np.square(values).mean() ** 0.5, rel=1e-4)
    assert evaluate(model, frames[0])["forces_rmse"] is None
    with pytest.raises(InputError, match="frame 2: the model has not seen Fe"):
        evaluate(model, [frames[0], labelled(Atoms("Fe"), energy=0.0)])


def test_isolated_atoms_keep_their_energies(tmp_path):
    lone = [labelled(Atoms("Cu"), energy=3.51), labelled(Atoms("Au"), energy=3.8)]
    calculator = PotentialCalculator(train(emt_frames(6) + lone, tmp_path, CONFIG))
    assert [calculator.get_potential_energy(x) for x in lone] == [3.51, 3.8]


# Sends the process a signal in the middle of the n-th step, or of the n-th file that it writes.
INTERRUPT = """
import os, pathlib, sys
from mlip_muon.cli import main
from mlip_muon.training.loop import Trainer
number, place, left = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
owner = Trainer if place == "step" else pathlib.Path
original = getattr(owner, place)
def patched(self, argument):
    global left
    left -= 1
    if left == 0:
        original(self, argument[: len(argument) // 2]) if number == 9 else None
        os.kill(os.getpid(), number)
    return original(self, argument)
setattr(owner, place, patched)
sys.exit(main(sys.argv[4:]))
"""


@pytest.mark.parametrize(
    ("number", "place", "count", "status", "step"),
    [
        (signal.SIGKILL, "write_bytes", 5, -9, 3),  # the second checkpoint
        (signal.SIGKILL, "write_bytes", 9, -9, 9),  # the model, after the last checkpoint
        (signal.SIGTERM, "step", 5, 143, 5),
        (signal.SIGINT, "step", 3, 130, 3),
    ],
)
def test_resuming_equals_an_unbroken_run(
    alloy_file, unbroken, tmp_path, number, place, count, status, step
):
    words = ["train", alloy_file, "--out", tmp_path, "--config", unbroken / "config.yaml"]
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPT, str(int(number)), place, str(count), *words]
    )
    assert done.returncode == status
    assert (
        checkpoint.load_checkpoint(tmp_path / "checkpoint.pt")["trainer"]["position"]["step"]
        == step
    )
    train(alloy_file, tmp_path, CONFIG, resume=True)
    assert_same(outcome(tmp_path)[:-1], outcome(unbroken)[:-1])
    assert outcome(tmp_path)[-1] == outcome(unbroken)[-1]
    assert contents(tmp_path).keys() == contents(unbroken).keys()


@pytest.mark.parametrize("failing", [2, 5])
def test_a_full_disk_leaves_the_last_checkpoint_whole(
    alloy_file, unbroken, tmp_path, monkeypatch, failing
):
    write, calls = Path.write_bytes, []

    def full(path, content):
        calls.append(path)
        if len(calls) == failing:
            write(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(OSError, match="No space"):
        train(alloy_file, tmp_path, CONFIG)
    assert "checkpoint" in calls[-1].name and not calls[-1].exists()
    train(alloy_file, tmp_path, CONFIG, resume=True)
    assert_same(outcome(tmp_path)[0], outcome(unbroken)[0])


def test_a_run_is_changed_only_when_asked(alloy_file, unbroken):
    before, frames = contents(unbroken), ase.io.read(alloy_file, ":")
    for data, config, options, words in [
        (alloy_file, CONFIG, {}, "already holds a run"),
        (frames[1:], CONFIG, {"resume": True}, "12 frames.* 11 frames"),
        (frames[::-1], CONFIG, {"resume": True}, "other data"),
        (
            frames,
            replace(CONFIG, model=replace(SMALL, width=4)),
            {"resume": True},
            "width was 8 and is 4",
        ),
        ("missing.xyz", CONFIG, {"overwrite": True}, "not a file"),
    ]:
        with pytest.raises(InputError, match=words):
            train(data, unbroken, config, **options)
    assert contents(unbroken) == before


def test_damaged_and_newer_checkpoints(alloy_file, unbroken, tmp_path):
    content, path = (unbroken / "checkpoint.pt").read_bytes(), tmp_path / "checkpoint.pt"
    weight = outcome(unbroken)[1]["embedding.weight"].numpy().tobytes()
    for damaged in b"", content[:-100], content.replace(weight, weight[::-1]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            train(alloy_file, tmp_path, CONFIG, resume=True)
    torch.save({"format": checkpoint.FORMAT + 1}, path)
    with pytest.raises(InputError, match="newer release"):
        train(alloy_file, tmp_path, CONFIG, resume=True)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("factor", [100.0, 1e30])
def test_divergence_stops_the_run_and_keeps_the_best(
    alloy_file, tmp_path, monkeypatch, factor, optimizer
):
    step = Trainer.step

    def exploding(self, batch):
        if self.position.step == 6:
            torch._foreach_mul_([p.data for p in self.model.parameters()], factor)
        step(self, batch)

    monkeypatch.setattr(Trainer, "step", exploding)
    with pytest.raises(InputError, match=r"diverged in epoch 3.*--optimizer auto --lr"):
        train(alloy_file, tmp_path, replace(CONFIG, optimizer=optimizer))
    assert evaluate(load_potential(tmp_path / "model.safetensors"), alloy_file)["forces_rmse"] < 2


def test_fine_tuning_with_frozen_parts(unbroken, tmp_path):
    start = load_potential(unbroken / "model.safetensors")
    frames = [
        labelled(x, energy=x.get_potential_energy() - 100 * len(x), forces=x.get_forces())
        for x in emt_frames(8, 3)
    ]
    config = TrainConfig(
        epochs=2, init=str(unbroken / "model.safetensors"), freeze=["embedding", r"layers\.0"]
    )
    tuned = train(frames, tmp_path, config)
    for (name, a), b in zip(start.named_parameters(), tuned.parameters(), strict=True):
        assert torch.equal(a, b.cpu()) == name.startswith(("embedding", "layers.0"))
    assert evaluate(tuned, frames)["energy_per_atom_mae"] < 0.2
    assert_same(train(frames, tmp_path, config, resume=True).state_dict(), tuned.state_dict())
    with pytest.raises(InputError, match="'nothing' matches no parameter"):
        train(frames, tmp_path / "b", replace(config, freeze=["nothing"]))


def test_fine_tuning_at_the_default_rate_keeps_what_was_learned(tmp_path):
    path = ROOT / "models/silicon.safetensors"
    calculator, frames = PotentialCalculator(path), []
    for seed in range(8):
        atoms = bulk("Si", a=5.47)
        atoms.rattle(0.15, seed=seed)
        calculator.calculate(atoms)
        frames.append(labelled(atoms, **{k: calculator.results[k] for k in ("energy", "forces")}))
    config = TrainConfig(epochs=2, init=str(path), device="cpu", error_bars=False)
    assert evaluate(train(frames, tmp_path / "gentle", config), frames)["forces_rmse"] < 0.074
    # eV/Å: the model's own RMSE against DFT. A harsh rate loses to the starting model.
    harsh = train(frames, tmp_path / "harsh", replace(config, optimizer="soap", lr=0.1))
    assert outcome(tmp_path / "harsh")[-1][-1]["val_forces_rmse"] > 0.074
    assert_same(list(harsh.parameters()), list(load_potential(path).parameters()))


def test_fine_tuning_keeps_the_isolated_atoms_unless_the_zero_of_energy_is_another(tmp_path):
    config = replace(CONFIG, epochs=10, isolated_atoms={"Cu": 0.3, "Au": 0.5})
    train(emt_frames(12), tmp_path, config)
    config = replace(CONFIG, epochs=1, init=str(tmp_path / "model.safetensors"))
    for resume in False, True:
        tuned = train(emt_frames(6, seed=1), tmp_path / "same", config, resume=resume)
        assert tuned.card["isolated"] == [29, 79] and tuned.shifts.tolist() == [0.3, 0.5]
    frames = [
        labelled(x, energy=x.get_potential_energy() - 2 * len(x), forces=x.get_forces())
        for x in emt_frames(6, seed=1)
    ]
    tuned = train(frames, tmp_path / "other", config)
    assert not tuned.card["isolated"] and evaluate(tuned, frames)["energy_per_atom_mae"] < 0.1
