"""Which frames and elements a run learns from, and what it reports."""

import json
import shutil
from dataclasses import replace

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.cli import main
from mlip_muon.data import Dataset
from mlip_muon.errors import InputError
from mlip_muon.potential import Potential, load_potential, save_potential
from mlip_muon.training import evaluate, train
from mlip_muon.training.loss import term_weights
from mlip_muon.training.objective import Objective
from mlip_muon.training.split import split
from tests.conftest import ROOT
from tests.optim.reference import assert_same
from tests.structures import emt_frames, labelled
from tests.training.test_run import CONFIG, SMALL


def metal(symbol, seed=0):
    atoms = bulk(symbol, cubic=True)
    atoms.rattle(0.1, seed=seed)
    atoms.calc = EMT()
    return labelled(atoms, energy=atoms.get_potential_energy(), forces=atoms.get_forces())


def test_every_element_stays_in_training():
    dataset = Dataset([*emt_frames(4), metal("Ni"), metal("Pt"), metal("Pt", 1)], 3.5)
    for seed in range(20):
        kept, held = split(dataset, replace(CONFIG, seed=seed, validation_fraction=0.6))
        assert len(held) == 4 and sorted([*kept, *held]) == list(range(7))
        assert dataset.composition[kept].any(0).sum() == 4
    with pytest.raises(InputError, match="only one of some element"):
        split(Dataset([metal("Ni"), metal("Pt")], 3.5), CONFIG)


def test_an_element_seen_only_alone_or_with_no_weight_is_not_known(tmp_path, caplog):
    (unused := metal("Ni")).info["config_weight"] = 0
    frames = [*emt_frames(4), labelled(Atoms("Fe"), energy=1.0), unused]
    assert train(frames, tmp_path, replace(CONFIG, epochs=1)).elements == (29, 79)
    assert "will not know Fe or Ni" in caplog.text


def test_a_frames_weight_counts_as_so_many_copies():
    frames = emt_frames(2)
    frames[0].info |= {"config_weight": 3, "config_stress_weight": 1 / 3}
    dataset, objective = Dataset(frames, 3.5), Objective(Potential(SMALL, [29, 79]))

    def value(batch, terms, *emphasis):
        return objective(*dataset.batch(batch), torch.tensor(terms).double(), *emphasis)

    found = value([0, 1], [1, 1, 1], torch.from_numpy(dataset.weights))
    torch.testing.assert_close(found, value([0, 1], [1, 1, 1]) + value([0], [2, 2, 0]))
    assert term_weights(dataset.records, (1, 1, 1))[0] == 0.5


def test_weights_reach_the_training(tmp_path):
    frames, wrong = emt_frames(12), emt_frames(12, seed=1)
    for atoms in wrong:
        atoms.calc.results["forces"] *= -1
    errors = []
    for weight in 1, 1e-3:
        for atoms in wrong:
            atoms.info["config_weight"] = weight
        model = train(
            frames + wrong, tmp_path / str(weight), replace(CONFIG, epochs=6, trust_labels=True)
        )
        errors.append(evaluate(model, frames)["forces_rmse"])
    assert errors[1] < 0.5 * errors[0]


def test_a_file_validates(alloy_file, tmp_path, capsys):
    held, run = tmp_path / "held.xyz", tmp_path / "run"
    ase.io.write(held, emt_frames(3, seed=5))
    (tmp_path / "a.yaml").write_text(f"validation: {held}\nepochs: 1\nmodel.width: 4\n")
    words = ["train", str(alloy_file), "--out", str(run)]
    assert main([*words, "--config", str(tmp_path / "a.yaml")]) == 0
    assert "12 training and 3 validation" in capsys.readouterr().out
    expected = evaluate(load_potential(run / "model.safetensors"), held)["forces_rmse"]
    found = json.loads((run / "history.jsonl").read_text())["val_forces_rmse"]
    assert found == pytest.approx(expected, rel=1e-5) and main([*words, "--resume"]) == 0
    for frames, message in (emt_frames(3, seed=6), "other data"), (metal("Ni"), "not seen Ni"):
        ase.io.write(held, frames)
        assert main([*words, "--resume", "--validation", str(held)]) == 2
        assert message in capsys.readouterr().err


def test_fine_tuning_takes_new_elements(tmp_path, caplog):
    caplog.set_level("INFO", "mlip_muon")
    train([metal("Cu", k) for k in range(12)], tmp_path, replace(CONFIG, epochs=8))
    config = replace(CONFIG, epochs=8, init=str(tmp_path / "model.safetensors"))
    tuned = train(emt_frames(12), tmp_path / "tuned", config)
    assert tuned.elements == (29, 79) and "New to the model: Au" in caplog.text
    before = float(caplog.text.split("The starting model")[1].split("forces (meV/Å)")[1].split()[0])
    assert 1000 * evaluate(tuned, emt_frames(4, seed=1))["forces_rmse"] < before / 3
    again = train(emt_frames(12), tmp_path / "tuned", config, resume=True)
    assert_same(again.state_dict(), tuned.state_dict())


def test_a_run_from_a_model_without_repulsion_has_none(alloy_file, tmp_path):
    config = replace(CONFIG, epochs=1, repulsion=False)
    assert train(alloy_file, tmp_path / "a", config).radii is None
    config = replace(config, repulsion=True, init=str(tmp_path / "a/model.safetensors"))
    for resume in False, True:
        assert train(alloy_file, tmp_path / "b", config, resume=resume).radii is None


def test_an_old_run_goes_on_with_its_split_and_todays_reading(tmp_path, caplog):
    """Its frames declare units, weights and heads, and nickel is in a validation frame alone."""
    folder = ROOT / "tests/stored/3/declared"
    for name in "checkpoint.pt", "config.yaml":
        shutil.copy(folder / name, tmp_path)
    frames, words = ase.io.read(folder / "frames.xyz", ":"), ["--out", str(tmp_path), "--resume"]
    ase.io.write(tmp_path / "other.xyz", frames[::-1])
    assert main(["train", str(tmp_path / "other.xyz"), *words]) == 2
    for _ in range(2):  # the second time from a checkpoint of today's format
        assert main(["train", str(folder / "frames.xyz"), *words]) == 0
        saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
        kept, held = (x.tolist() for x in saved["split"])
        assert held == [k for k, x in enumerate(frames) if "Ni" in x.symbols]
        assert sorted(kept + held) == list(range(len(frames))) and len(saved["history"]) == 2
    assert caplog.text.count("their labels differ") == 1


def test_errors_by_kind_and_element_and_the_predictions(tmp_path, capsys):
    frames, names = emt_frames(4), ['a "b" c\\', "F", "it's Å=1", None]
    frames[0] = labelled(frames[0], energy=1.0)
    for atoms, name in zip(frames, names, strict=True):
        atoms.info = {"config_type": name} if name else {}
    model, path = Potential(SMALL, [29, 79]).eval(), tmp_path / "out.xyz"
    found = evaluate(model, frames, details=True, predictions=path)
    for name, atoms in zip(names, frames, strict=True):
        assert found["config_types"][name or "(none)"] == pytest.approx(evaluate(model, atoms))
    assert Dataset(path, 3.5).config_types == names
    calculator, gold = PotentialCalculator(model), []
    for atoms, given in zip(ase.io.read(path, ":"), frames, strict=True):
        forces = calculator.get_forces(given)
        np.testing.assert_allclose(atoms.arrays["predicted_forces"], forces, atol=1e-5)
        assert atoms.info["predicted_energy"] == pytest.approx(calculator.results["energy"], 1e-5)
        assert atoms.calc.results.keys() == given.calc.results.keys()
        if "forces" in given.calc.results:
            gold += list((forces - given.get_forces())[given.numbers == 79])
    assert found["elements"]["Au"]["forces_mae"] == pytest.approx(np.abs(gold).mean(), rel=1e-4)
    with pytest.raises(InputError, match="exists"):
        evaluate(model, path, predictions=path)

    save_potential(model, tmp_path / "model.safetensors")
    assert main(["evaluate", str(tmp_path / "model.safetensors"), str(path)]) == 0
    out = capsys.readouterr().out
    assert all(f"\n{name}  " in out for name in [*names[:3], "Cu", "Au"])
