"""What a run leaves beside its model, and the commands that use it."""

import json
import pickle
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk

from mlip_muon.calculator import PotentialCalculator, TooUncertain
from mlip_muon.cli import main
from mlip_muon.cli.options import read_file
from mlip_muon.errors import InputError
from mlip_muon.potential import forces_of, load_potential, save_potential
from mlip_muon.potential.bars import bars_path, load_bars
from mlip_muon.training import TrainConfig, compare, tracking, train
from mlip_muon.training.loop import Trainer
from tests.conftest import ROOT
from tests.optim.reference import assert_same
from tests.structures import emt_frames, labelled
from tests.training.test_run import CONFIG

TINY = ["--model.cutoff", "3.5", "--model.layers", "1", "--model.width", "4"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    ase.io.write(run / "my frames.xyz", emt_frames(24))
    train(
        run / "my frames.xyz",
        run,
        replace(CONFIG, epochs=8, validation_fraction=0.25, error_bars=True),
    )
    return run / "model.safetensors"


def shaken(size):
    atoms = emt_frames(2, seed=3)[1].copy()
    atoms.rattle(size, seed=1)
    return atoms


def command(capsys, *words):
    """The exit status, and what was printed."""
    capsys.readouterr()
    status = main(list(map(str, words)))
    return status, "".join(capsys.readouterr())


def test_evaluate_says_and_draws_how_well_the_bars_hold(model, tmp_path, capsys):
    frames, calculator = emt_frames(9, seed=1), PotentialCalculator(model)
    ase.io.write(data := tmp_path / "test.xyz", frames)
    found = json.loads(command(capsys, "evaluate", model, data, "--json", "--details")[1])
    errors = [np.linalg.norm(calculator.get_forces(x) - x.get_forces(), axis=1) for x in frames]
    inside = [e <= calculator.get_error_bars(x, 0.9) for e, x in zip(errors, frames, strict=True)]
    assert 0.7 < np.concatenate(inside).mean() == found["error_bars"]["inside_bound"]
    ase.io.write(data, frames[:2])
    status, out = command(capsys, "evaluate", model, data, "--plot", tmp_path / "a.png")
    assert status == 0 and "inside the 90% bound" in out and (tmp_path / "a.png").exists()


def test_the_calculator_checks_every_so_often_and_stops_past_the_limit(model):
    calm, wild = shaken(0), shaken(0.3)
    limit = 2 * PotentialCalculator(model).get_error_bars(calm).max()
    calculator = PotentialCalculator(model, error_limit=limit, check_every=2)
    calculator = pickle.loads(pickle.dumps(calculator))
    for atoms in calm, wild:
        calculator.calculate(atoms)
    for _ in range(2):
        with pytest.raises(TooUncertain, match=r"atom \d .* past the limit") as caught:
            calculator.calculate(wild)
        assert caught.value.atoms == wild and not calculator.results
    with pytest.raises(InputError, match="no error bars"):
        PotentialCalculator(load_potential(model), error_limit=1)


def test_bars_stay_large_where_the_repulsion_has_taken_over(model):
    calculator, crushed = PotentialCalculator(model), shaken(0)
    crushed.set_cell(0.7 * crushed.cell, scale_atoms=True)
    assert calculator.get_error_bars(crushed).min() > calculator.get_error_bars(shaken(0)).max()


def test_the_limit_that_needs_no_number_stops_new_kinds_of_structure_alone(model):
    calculator = PotentialCalculator(model, error_limit="auto", check_every=1)
    calculator = pickle.loads(pickle.dumps(calculator))
    for atoms in emt_frames(12, seed=5):
        calculator.calculate(atoms)
    swapped = emt_frames(2)[1].repeat((1, 2, 2))
    swapped.numbers[[0, 1]] = swapped.numbers[[1, 0]]
    overlapping = Atoms("Cu2", [[0, 0, 0], [1.1, 0, 0]])
    for atoms in swapped, overlapping, bulk("Au", "bcc", a=3.2), bulk("Cu", "sc", a=2.4):
        with pytest.raises(TooUncertain):
            calculator.calculate(atoms)
    for wrong in "0.5 eV", True:
        with pytest.raises(InputError, match='Give "auto"'):
            PotentialCalculator(model, error_limit=wrong)


def test_one_validation_frame_still_gives_a_bound_that_holds(model):
    frames, potential = emt_frames(24), load_potential(model).requires_grad_(False)
    bars, forces = load_bars(bars_path(model), potential), forces_of(potential)
    perfect = Atoms("AuCu3", bulk("Cu", a=3.75, cubic=True).positions, cell=[3.75] * 3, pbc=True)
    bars.calibrate([labelled(perfect, forces=np.zeros((4, 3)))], frames)  # which shows no error
    inside = [
        np.linalg.norm(forces(x).numpy() - x.get_forces(), axis=1) <= bars.factor(0.9) * bars(x)
        for x in emt_frames(9, seed=1)
    ]
    assert np.concatenate(inside).mean() > 0.9
    with pytest.raises(InputError, match="at least 5"):
        bars.calibrate(frames[:1])


def test_select_writes_the_wild_frame_once_and_without_labels(model, tmp_path, capsys):
    pool = [*emt_frames(2), *[labelled(shaken(0.3), energy=1.0, forces=np.ones((8, 3)))] * 2]
    name = 'a "b" c\\ d=1'
    pool[2].info["config_type"] = name.replace("\\", "\\\\")
    ase.io.write(tmp_path / "pool.xyz", pool)
    words = "select", model, tmp_path / "pool.xyz", "--count", 2, "--out", tmp_path / "next.xyz"
    assert command(capsys, *words)[0] == 0
    first, second = ase.io.read(tmp_path / "next.xyz", ":")
    assert first.info == {"config_type": name, "candidate": 2} and second.info["candidate"] < 2
    assert (
        first.calc is None and first.arrays["error_bar"].mean() > second.arrays["error_bar"].mean()
    )
    np.testing.assert_allclose(first.positions, pool[2].positions, atol=1e-7)
    assert "exists" in command(capsys, *words)[1]


def test_select_names_what_is_wrong(model, tmp_path, capsys):
    pool, copy = tmp_path / "pool.xyz", tmp_path / "model.safetensors"

    def refusal(path):
        status, out = command(capsys, "select", path, pool, "--count", 1, "--out", tmp_path / "a")
        assert status == 2 and not (tmp_path / "a").exists()
        return out

    pool.touch()
    assert "no frames" in refusal(model) or "Empty" in refusal(model)
    ase.io.write(pool, [bulk("Cu"), bulk("Ni")])
    assert "candidate 2: the model has not seen Ni" in refusal(model)
    for large, words in (bulk("Cu", a=0.05), "edges"), (Atoms("Cu2"), "overlap"):
        ase.io.write(pool, [bulk("Cu"), large])
        assert "pool.xyz, frame 2" in (out := refusal(model)) and words in out
    (other := load_potential(model)).readout.weight.data *= 2
    save_potential(other, copy)
    assert "has no error bars" in refusal(copy)
    assert "errors: not recorded" in command(capsys, "inspect", copy)[1]  # they were the other's
    shutil.copy(model.with_name("model.bars.safetensors"), tmp_path)
    assert "another model" in refusal(copy)


def test_keep_changes_the_steps_reports_the_drift_and_resumes(model, tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO", "mlip_muon")
    frames = [labelled(x, forces=1.5 * x.get_forces()) for x in emt_frames(5)]
    start = shutil.copy(model, tmp_path)
    config = TrainConfig(epochs=2, init=start, keep=True, error_bars=False, device="cpu")
    unbroken, step = train(frames, tmp_path / "a", config), Trainer.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            Trainer, "step", lambda x, batch: 1 / (1 - x.position.epoch) and step(x, batch)
        )
        train(frames, tmp_path / "b", config)
    free = train(frames, tmp_path / "c", replace(config, keep=False))
    assert not torch.equal(free.readout.weight, unbroken.readout.weight)
    Path(start).unlink()
    assert_same(
        train(frames, tmp_path / "b", config, resume=True).state_dict(), unbroken.state_dict()
    )
    drifts = [
        [
            json.loads(x)["drift"]
            for x in (tmp_path / run / "history.jsonl").read_text().splitlines()
        ]
        for run in "ab"
    ]
    assert drifts[0] == drifts[1] and min(drifts[0]) > 0
    assert f"Epoch 2: remembered forces have drifted by {1000 * drifts[0][1]:.1f}" in caplog.text


def test_inspect_says_what_a_model_is(model, capsys):
    found = json.loads(command(capsys, "inspect", model, "--json")[1])
    history = model.with_name("history.jsonl").read_text().splitlines()
    best = min(map(json.loads, history), key=lambda row: row["val_loss"])
    assert found["errors"]["validation"]["forces_rmse"] == pytest.approx(
        best["val_forces_rmse"], 0.01
    )
    assert (found["elements"], found["cutoff"]) == (["Cu", "Au"], 3.5)
    assert list(found["shifts"].values()) == load_potential(model).shifts.tolist()
    assert found["pairs"]["Au-Au"]["shortest"] > 3.3  # they are a cell's edge apart
    assert 2.1 < found["pairs"]["Cu-Au"]["shortest"] < 2.5
    status, out = command(capsys, "inspect", model)
    assert status == 0 and "18 frames of 'my frames.xyz'" in out and "epochs=8" in out
    assert (
        "not recorded" in command(capsys, "inspect", ROOT / "tests/stored/1/model.safetensors")[1]
    )


def test_given_isolated_atoms_are_exact_and_others_are_refused(model, alloy_file, tmp_path):
    words = ["train", str(alloy_file), "--out", str(tmp_path), "--epochs", "1", *TINY]
    assert main([*words, "--isolated-atoms", "{29:3.51, 79:3.8}", "--no-error-bars"]) == 0
    assert not (tmp_path / "model.bars.safetensors").exists()
    assert main([*words[:4], "--resume", "--error-bars"]) == 0
    assert (tmp_path / "model.bars.safetensors").exists()
    exact, fitted = PotentialCalculator(tmp_path / "model.safetensors"), PotentialCalculator(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [exact.get_potential_energy(Atoms(x)) for x in ("Cu", "Au")] == [3.51, 3.8]
        fitted.get_potential_energy(bulk("Cu"))
        assert not caught
        for lone in Atoms("Cu"), Atoms("CuAu", [[0, 0, 0], [3.7, 0, 0]]), bulk("Au", a=20):
            with pytest.raises(InputError, match="--isolated-atoms"):
                fitted.get_potential_energy(lone)
        for far in 9, 10:  # one that evaporates does not end a run
            assert not fitted.get_forces(Atoms("Cu3", [[0, 0, 0], [2.4, 0, 0], [far, 0, 0]]))[
                2
            ].any()
    assert len(caught) == 1 and "--isolated-atoms" in str(caught[0].message)


@pytest.mark.parametrize("text", ["{Cu: 3.5, 79: 4}", "Cu=3.5,Au=4", "\n  Cu: 3.5\n  Au: 4e0"])
def test_isolated_atoms_in_yaml(tmp_path, text):
    (tmp_path / "a.yaml").write_text(f"isolated_atoms: {text}")
    config = TrainConfig(**read_file(tmp_path / "a.yaml", TrainConfig))
    assert config.references == {29: 3.5, 79: 4.0}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --isolated-atoms Cu=3.5", "lacks Au"),
        ("train --isolated-atoms Cu=1,Gold=1", "Gold=1"),
        ("train --isolated-atoms Cu=1,Au=nan", "Au=nan"),
        ("train --isolated-atoms Cu=-5e4,Au=-3e3", "bound by"),
        ("train --keep", "Give --init"),
        ("train --log mlflow", "tensorboard, wandb"),
        ("train --log wandb", "pip install wandb"),
        ("compare --minutes 0", "minutes is 0"),
        ("compare", "no picture"),
        ("compare --lr 1", "not an option"),
    ],
)
def test_a_mistake_is_one_message(alloy_file, tmp_path, capsys, monkeypatch, words, message):
    monkeypatch.setattr(tracking, "find_spec", lambda _: None)
    status, out = command(capsys, *words.split(), alloy_file, "--out", tmp_path / "run")
    assert status == 2 and message in out and not list(tmp_path.iterdir())


def test_compare_gives_each_the_same_start_and_time(alloy_file, tmp_path, capsys, monkeypatch):
    ticks, runs, step = iter(range(10**6)), {}, Trainer.step

    def watched(trainer, batch):
        start = trainer.model.embedding.weight.tolist()
        runs.setdefault((type(trainer.optimizer).__name__, trainer.config.lr), [start]).append(
            batch.tolist()
        )
        step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", watched)
    monkeypatch.setattr(compare, "perf_counter", lambda: next(ticks))  # a second a step
    words = "compare", alloy_file, "--minutes", 0.4, "--out", tmp_path / "a.png", *TINY
    status, out = command(capsys, *words)
    assert status == 0 and "In 6 s each, Auto" in out and (tmp_path / "a.png").exists()
    assert [name for name, _ in runs] == ["Auto", "AdamW", "AdamW", "AdamW"]
    assert all(x == runs["Auto", None] and len(x) == 8 for x in runs.values())


def test_the_sentence_claims_a_gain_only_if_there_is_one():
    curves = {"Auto": [(1, 30), (2, 10)], "AdamW at 1": [(2, 50)], "AdamW at 2": [(2, 40)]}
    found = compare.sentence(curves, 2)
    assert "AdamW at 2, the best" in found and "passed after 1 s" in found
    assert "passed" not in compare.sentence(curves | {"AdamW at 1": [(2, 5)]}, 2)


def test_tensorboard_gets_the_losses_and_the_step_sizes(alloy_file, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config = replace(CONFIG, epochs=2, log="tensorboard", optimizer="adamw", warmup=0, lr=0.012)
    train(alloy_file, tmp_path, config)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    history = list(map(json.loads, (tmp_path / "history.jsonl").read_text().splitlines()))
    for key in "train_loss", "val_loss", "skipped_steps":
        assert [x.value for x in events.Scalars(key)] == pytest.approx([x[key] for x in history])
    # Adam's first step moves each weight by the rate, and weights start at a size of about 1.
    (size,) = events.Scalars("step_size/layers.0.edge_mlp.weight")
    assert (size.step, size.value) == (1, pytest.approx(0.011, rel=0.2))


def test_wandb_gets_them_too(alloy_file, tmp_path, monkeypatch):
    for name in "CONFIG_DIR", "CACHE_DIR", "DATA_DIR":
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    train(alloy_file, tmp_path, replace(CONFIG, epochs=1, log="wandb"))
    wandb.teardown()
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(x in record.read_bytes() for x in (b"val_loss", b"skipped_steps", b"step_size/"))
