"""Runs that choose their own options, and runs that go on."""

import json
import shutil
from dataclasses import replace

import ase.io
import numpy as np
import pytest
import torch
import yaml
from ase import Atoms
from ase.build import molecule

from mlip_muon import calculator
from mlip_muon.data import Dataset
from mlip_muon.errors import InputError
from mlip_muon.potential import ModelConfig, load_potential
from mlip_muon.training import TrainConfig, choice, evaluate, timing, train
from mlip_muon.training.distributed import Team
from mlip_muon.training.loop import Trainer
from mlip_muon.training.networks import DEEP, LARGE, MEDIUM, NETWORKS, SMALL
from mlip_muon.training.schedule import is_saved
from tests.clock import simulate
from tests.conftest import ROOT
from tests.optim.reference import assert_same
from tests.structures import emt_frames, labelled, molecule_frames
from tests.training.test_active import command
from tests.training.test_run import CONFIG

TINY = [
    "--model.cutoff",
    "3.5",
    "--model.layers",
    "2",
    "--model.l-max",
    "1",
    "--model.width",
    "4",
    "--no-error-bars",
]
CPU = Team(torch.device("cpu"))


def stored(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def saved(run):
    return torch.load(run / "checkpoint.pt", weights_only=True)


def weights(run):
    return load_potential(run / "model.safetensors").state_dict()


@pytest.mark.parametrize("step", [(1, 0.2), (0.2, 1), (6, 4)])
def test_a_run_fills_its_time_on_a_machine_of_any_speed(alloy_file, tmp_path, monkeypatch, step):
    clock = simulate(monkeypatch, step)
    minutes = 4 * sum(step)
    train(alloy_file, tmp_path, replace(CONFIG, epochs=None, batch_size=None, minutes=minutes))
    assert clock.now == pytest.approx(60 * minutes, rel=0.1)


def test_the_stored_choice_repeats_and_resumes_exactly(alloy_file, tmp_path, monkeypatch, capsys):
    simulate(monkeypatch, (0.5, 0.2))
    words = "train", alloy_file, *TINY, "--minutes", 1, "--out"
    status, out = command(capsys, *words, first := tmp_path / "first")
    options = stored(first)
    assert status == 0 and f"{options['epochs']} epochs" in out and out.count("Chose ") == 1
    assert options["epochs"] % 1 and options["minutes"] is None
    again = "train", alloy_file, "--config", first / "config.yaml", "--out", tmp_path / "again"
    assert "Chose" not in command(capsys, *again)[1]
    assert_same(weights(tmp_path / "again"), weights(first))

    step = Trainer.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda x, b: 1 / (2 - x.position.epoch) and step(x, b))
        command(capsys, *words, broken := tmp_path / "broken", "--resume")
    shutil.copytree(broken, tmp_path / "python")
    status, out = command(capsys, *words, broken, "--resume", "--minutes", 2)
    assert status == 2 and "minutes was 1.0 and is 2.0" in out and "--extend" in out
    assert command(capsys, *words, broken, "--resume")[0] == 0
    assert_same(weights(broken), weights(first))
    train(alloy_file, tmp_path / "python", TrainConfig(minutes=1, error_bars=False), resume=True)
    assert_same(weights(tmp_path / "python"), weights(first))


def test_a_time_too_short_for_one_pass_says_what_is_enough(tmp_path, monkeypatch, capsys):
    ase.io.write(data := tmp_path / "a.xyz", emt_frames(60))
    simulate(monkeypatch, (1, 1))
    words = "train", data, *TINY, "--out", tmp_path / "run", "--minutes"
    status, out = command(capsys, *words, 1)
    assert status == 2 and "too short for one pass" in out and not (tmp_path / "run").exists()
    assert command(capsys, *words, out.split("--minutes ")[1].split(",")[0])[0] == 0


def test_a_part_of_an_epoch_takes_its_share_of_the_steps(alloy_file, tmp_path):
    train(alloy_file, tmp_path, replace(CONFIG, epochs=1.5, batch_size=3))
    history = [json.loads(x) for x in (tmp_path / "history.jsonl").read_text().splitlines()]
    assert [x["step"] for x in history] == [4, 6]
    assert history[-1]["lr"] < history[0]["lr"] / 3


@pytest.mark.parametrize("epochs", [1, 7.5, 50, 51, 999.2, 10**5])
def test_few_checkpoints_but_the_first_and_the_last(epochs):
    ends = range(1, int(np.ceil(epochs)) + 1)
    found = [k for k in ends if is_saved(k, epochs)]
    assert {ends[0], ends[-1]} <= set(found) and len(found) <= 52
    assert epochs > 50 or found == list(ends)


@pytest.fixture(scope="module")
def many():
    return Dataset([labelled(x.repeat(5), energy=0.0) for x in emt_frames(100)], 3.0)


def chosen(dataset, monkeypatch, seconds=None, cost=(0.015, 0.2), frames=100, **options):
    monkeypatch.setattr(timing, "step_cost", lambda *_: cost)
    monkeypatch.setattr(timing, "left", lambda *_: seconds)
    return choice.with_work(TrainConfig(**options), dataset, np.arange(frames), CPU, seconds)


def test_more_time_gives_a_larger_network_and_then_compiling(many, monkeypatch):
    found = [chosen(many, monkeypatch, x) for x in np.geomspace(5, 1e5, 30)]
    places = [[x.config for x in NETWORKS].index(config.model) for config in found]
    assert places == sorted(places) and {0, len(NETWORKS) - 1} <= set(places)
    assert not found[10].compile and found[-1].compile
    assert not chosen(many, monkeypatch, 1e5, compile=False).compile
    assert chosen(many, monkeypatch, 1e5, frames=3).model == DEEP.config  # too few for more


def test_compiling_that_is_asked_for_counts_against_the_time(many, monkeypatch):
    asked, eager = (chosen(many, monkeypatch, 130, compile=x) for x in (True, False))
    assert asked.compile and asked.model == SMALL.config != eager.model


def test_a_costly_fixed_part_gives_a_larger_batch(many, monkeypatch):
    small, large = (chosen(many, monkeypatch, 100, (x, 0.01)).batch_size for x in (0.001, 5))
    assert small == 1 and 4 < large <= 100 / 4


def test_what_is_given_is_never_chosen(many, monkeypatch):
    def network(**options):
        return chosen(many, monkeypatch, 1e5, **options).model

    assert network(model=ModelConfig(width=32)) == ModelConfig()
    assert network(model=ModelConfig(4.5)) == replace(NETWORKS[-1].config, cutoff=4.5)
    assert network(size="Small") == SMALL.config
    assert network(size="large", model=ModelConfig(layers=3)) == replace(LARGE.config, layers=3)
    given = {"batch_size": 7, "averaging": 0.0, "energy_weight": 0.0, "output_scale": 1.0}
    assert given.items() <= vars(chosen(many, monkeypatch, 100, **given)).items()
    usual = chosen(many, monkeypatch, epochs=3)
    assert (usual.model, usual.batch_size, usual.output_scale) == (ModelConfig(), 4, 1)


def test_with_no_time_fewer_frames_get_more_epochs_and_fewer_steps(many, monkeypatch):
    few, more = (chosen(many, monkeypatch, frames=x) for x in (1, 100))
    assert few.epochs > more.epochs and few.epochs < 100 * more.epochs
    assert few.model == MEDIUM.config


def test_only_a_long_new_run_of_auto_gets_shorter_steps(many, monkeypatch):
    def lr(seconds=1e5, **options):
        return chosen(many, monkeypatch, seconds, **options).lr

    assert lr() == 0.2 and lr(lr=1) == 1
    assert lr(100) is lr(None, epochs=1000) is lr(optimizer="adamw") is None
    assert lr(soap_power=0.5) is lr(init="model.safetensors") is None
    assert lr(1000, cost=(0.015, 0.2), frames=2, batch_size=1, compile=False) is None  # few steps
    monkeypatch.setattr(choice, "LONG_STEPS", 100)
    assert lr(100) is None  # few epochs


def test_the_average_of_the_weights_does_not_lengthen_with_the_run(many, monkeypatch):
    assert {chosen(many, monkeypatch, x).averaging for x in (10, 1e3, 1e6)} == {0.99}


def test_shorter_steps_are_stored_for_auto_alone(alloy_file, tmp_path, monkeypatch, capsys):
    simulate(monkeypatch, (0.5, 0.2))
    monkeypatch.setattr(choice, "LONG_STEPS", 1)
    monkeypatch.setattr(choice, "LONG_EPOCHS", 1)
    words = "train", alloy_file, *TINY, "--minutes", 1, "--out", (run := tmp_path / "run")
    assert "; lr 0.2" in command(capsys, *words)[1]
    assert set(saved(run)["trainer"]["peaks"]) == {stored(run)["lr"]} == {0.2}
    train(alloy_file, run, TrainConfig(minutes=1, error_bars=False), resume=True)
    for name, lr in {"Auto": 0.2, "adamw": None}.items():
        words = "train", alloy_file, "--config", run / "config.yaml", "--epochs", 1
        assert command(capsys, *words, "--optimizer", name, "--out", tmp_path / name)[0] == 0
        assert stored(tmp_path / name)["lr"] == lr


def cutoff(frames, **options):
    data, config = choice.with_cutoff(iter(frames), TrainConfig(**options))
    assert list(data) == frames
    return config.model.cutoff


def test_a_few_light_frames_get_a_short_cutoff_and_an_iterator_loses_none():
    light = molecule_frames(3)
    assert cutoff(light) == 4
    assert cutoff(emt_frames(3)) == cutoff(light, epochs=1) == 5
    assert cutoff(light, model=ModelConfig(5.0)) == 5


def test_many_frames_of_one_small_molecule_get_a_long_cutoff():
    frames, boxed = molecule_frames(3) * 200, molecule("CH3OH", vacuum=2, pbc=True)
    assert cutoff(frames) == cutoff([Atoms("H"), Atoms("O"), *frames]) == 7
    assert cutoff([*frames, molecule("H2O")]) == cutoff([*frames, boxed]) == 5
    assert cutoff([molecule("isobutane")] * 300) == cutoff(frames, size="small") == 5
    assert cutoff(frames, epochs=1) == cutoff(frames, model=ModelConfig(5.0)) == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--minutes 3 --epochs 2", "Give one of them"),
        ("--minutes 0", "minutes is 0"),
        ("--minutes nan", "minutes"),
        ("--size huge", "small, medium, large"),
        ("--size small --init a.safetensors", "Leave size out"),
        ("--extend", "no run to extend"),
        ("--extend --resume", "--resume alone"),
    ],
)
def test_a_mistake_is_one_message(alloy_file, tmp_path, capsys, flags, message):
    status, out = command(capsys, "train", alloy_file, "--out", tmp_path / "run", *flags.split())
    assert status == 2 and message in out and not list(tmp_path.iterdir())


def test_a_finished_run_goes_on_with_more_frames(tmp_path, capsys, monkeypatch):
    old, new, run = tmp_path / "old.xyz", tmp_path / "new.xyz", tmp_path / "run"
    ase.io.write(old, emt_frames(12))
    ase.io.write(new, emt_frames(12, seed=1))
    command(capsys, "train", old, *TINY, "--epochs", 4, "--out", run)
    files, before = {x.name: x.read_bytes() for x in run.iterdir()}, saved(run)
    status, out = command(capsys, "train", new, "--out", run, "--extend")
    assert status == 2 and "11 of the run's 11 training frames" in out
    assert files == {x.name: x.read_bytes() for x in run.iterdir()}

    simulate(monkeypatch, (0.3, 0.1))
    assert command(capsys, "train", new, old, "--out", run, "--extend", "--minutes", 1)[0] == 0
    assert files == {x.name: x.read_bytes() for x in (run / "earlier-1").iterdir()}
    for was, now in zip(before["split"], saved(run)["split"], strict=True):
        assert set((was + 12).tolist()) < set(now.tolist())  # each old frame is on its old side
    first, second = (
        evaluate(load_potential(x / "model.safetensors"), emt_frames(6, seed=2))["forces_rmse"]
        for x in (run / "earlier-1", run)
    )
    assert second < 0.8 * first
    assert command(capsys, "train", new, old, "--out", run, "--resume")[0] == 0
    assert command(capsys, "train", old, new, "--out", run, "--extend", "--epochs", 1)[0] == 0
    assert stored(run)["init"] == str(run / "earlier-2/model.safetensors")


def test_a_stored_run_of_format_7_goes_on(tmp_path, capsys):
    shutil.copytree(ROOT / "tests/stored/7", run := tmp_path / "run")
    words = "train", ROOT / "tests/stored/1/frames.xyz", "--out", run
    assert command(capsys, *words, "--resume")[0] == 0
    torch.testing.assert_close(weights(run), weights(ROOT / "tests/stored/7"), atol=1e-5, rtol=0)
    assert command(capsys, *words, "--extend", "--epochs", 1)[0] == 0
    assert_same(saved(run)["split"], saved(ROOT / "tests/stored/7")["split"])


def test_an_unfinished_run_is_not_extended(alloy_file, tmp_path, monkeypatch):
    step = Trainer.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda x, b: 1 / (1 - x.position.epoch) and step(x, b))
        train(alloy_file, tmp_path, CONFIG)
    with pytest.raises(InputError, match="Give --resume first"):
        train(alloy_file, tmp_path, CONFIG, extend=True)


@pytest.mark.parametrize(("compile", "expected"), [(None, [False, True]), (False, [False])])
def test_the_calculator_compiles_once_a_run_is_long(monkeypatch, compile, expected):
    made, function = [], calculator._as_function
    monkeypatch.setattr(calculator, "COMPILE_AFTER", 3)
    monkeypatch.setattr(
        calculator, "_as_function", lambda m, x: made.append(x) or function(m, False)
    )
    found = calculator.PotentialCalculator(
        ROOT / "tests/stored/7/model.safetensors", compile=compile
    )
    for k, atoms in enumerate(emt_frames(6)):
        found.get_forces(atoms)
        assert made == (expected if k >= 3 else [False])
