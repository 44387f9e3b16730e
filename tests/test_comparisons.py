"""The benchmarks that compare optimizers, at their smallest, and the model-labelled crystals."""

import json
import re
import sys
from functools import partial
from types import SimpleNamespace

import ase.io
import numpy as np
import pytest
import torch

from benchmarks import substituted
from benchmarks.acceleration import convergence as real_size
from benchmarks.convergence import __main__ as command
from benchmarks.convergence import cases, optimizers, our_trainer, runs, search
from benchmarks.finetuning import __main__ as finetuning
from benchmarks.finetuning import task
from benchmarks.finetuning.cases import Case
from benchmarks.fingerprint import fingerprint
from mlip_muon.optim.rules.auto import recipe
from mlip_muon.training.objective import Objective
from tests.conftest import ROOT
from tests.structures import emt_frames


@pytest.mark.parametrize("schedule", ["decay", "plateau"])
def test_a_tiny_case_is_recorded_once_and_a_changed_rule_runs_again(
    schedule, tmp_path, monkeypatch, capsys
):
    (tmp_path / "emt").mkdir()
    for name in "train", "test":
        ase.io.write(tmp_path / f"emt/{name}.xyz", emt_frames(10))
    monkeypatch.setitem(
        cases.CASES, "tiny", cases.Case("schnet", "emt", 4, 2, 4, schedule, switch=True)
    )
    monkeypatch.setattr(our_trainer, "Objective", lambda model, compile: Objective(model))
    records = tmp_path / "runs.jsonl"
    words = [tmp_path, "--records", records, "--threads", 1, "--device", "cpu", "--cases", "tiny"]
    monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, words), "--only", "auto", "soap"])
    command.main()
    command.main()
    rows = [json.loads(line) for line in records.read_text().splitlines()]
    assert [row["optimizer"] for row in rows] == ["auto", "soap"]
    assert f"| tiny | {command.report.number(rows[0]['test'])} |" in capsys.readouterr().out
    monkeypatch.setattr(recipe, "ANNEAL", 30)
    monkeypatch.setattr(runs, "fingerprint", fingerprint.__wrapped__)
    command.main()
    assert len(records.read_text().splitlines()) == 3


def test_the_search_ends_inside_its_grid_or_at_a_better_run_on_record(tmp_path, monkeypatch):
    def train(job, marks):
        distance = abs(np.log(job.lr / 0.32)) + abs(np.log((1 - (job.momentum or 0.9)) / 0.01))
        return {"validation": 0.5 if job.lr == 5 else 2 + distance - bool(job.clip)}

    monkeypatch.setattr(runs.Runs, "trainer", lambda *_: SimpleNamespace(train=train))
    on_record = runs.Runs(tmp_path / "runs.jsonl", None, None)
    best = search.tuned(on_record, "ours-pass-64", "adamw")
    assert (best.lr, best.momentum, best.clip) == (0.32, 0.99, 1.0)
    on_record(best._replace(lr=5))
    assert search.tuned(on_record, "ours-pass-64", "adamw").lr == 5


def test_a_peer_clips():
    layer = torch.nn.Linear(3, 3, bias=False)
    layer.weight.grad = torch.full((3, 3), 10.0)
    optimizer = optimizers.build(layer, "adamw", 0.1, None, 1.0)
    optimizer.step()
    assert optimizer.state[layer.weight]["exp_avg"].norm() == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("main", "page"),
    [(command.main, "benchmarks"), (finetuning.main, "forgetting"), (real_size.main, "accelerate")],
)
def test_the_manuals_tables_equal_the_records_of_todays_optimizers(main, page, monkeypatch, capsys):
    monkeypatch.setattr(runs.Runs, "trainer", lambda _, case: pytest.fail(f"{case} lacks a run"))
    monkeypatch.setattr(task.Task, "__init__", lambda *_: pytest.fail("a run is not on record"))
    monkeypatch.setattr(sys, "argv", ["benchmark", "nowhere", "--threads", "1"])
    main()
    tables = re.findall(r"(?m)(?:^\|.*\n)+", capsys.readouterr().out)
    text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    assert len(tables) > (page != "accelerate") and min(x.count("\n") for x in tables) > 3
    for table in tables:
        assert f"\n\n{table}\n" in text


def test_the_crystals_have_sevennets_labels_and_held_out_prototypes(shared, tmp_path, monkeypatch):
    from sevenn.calculator import SevenNetCalculator

    monkeypatch.setattr(substituted, "FRAMES", 3)
    make = partial(substituted.files, shared / "data/crystals", "test", 1, tmp_path)
    frames, written = ase.io.read(make()[0], ":"), make()[0].stat().st_mtime_ns
    assert len(frames) == 3 and make()[0].stat().st_mtime_ns == written
    teacher = SevenNetCalculator("7net-0", device="cpu")
    for name in "energy", "forces", "stress":
        expected = teacher.get_property(name, frames[0].copy())
        np.testing.assert_allclose(frames[0].calc.results[name], expected, atol=1e-4)
    prototypes, shares = substituted._source(shared / "data/crystals")
    formulas = [
        {x.get_chemical_formula(empirical=True) for x in its} for its in prototypes.values()
    ]
    assert sum(map(len, formulas)) == len(set.union(*formulas)) and (shares > 0).sum() >= 80


def test_fine_tuning_runs_at_its_smallest(shared, monkeypatch):
    monkeypatch.setattr(task, "HELD_ATOMS", 15)
    found = task.Task(Case("sevennet", "acac", 2, 3, 1), shared / "data")
    found.old = found.old[:2]
    found.first_answers = found.first_answers[: sum(len(x.forces) for x in found.old)]
    idle, tuned = (found.run(*how, 3, 0) for how in [("replay", 0.0), ("auto", 1.0)])
    assert tuned["validation"] < idle["validation"] and idle["drift"] == 0 < tuned["drift"]
