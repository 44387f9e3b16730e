"""`mlip-muon-sevenn` goes on from a trained model, on frames with another zero of energy."""

import ase.io
import pytest
import torch
import yaml
from ase.io import jsonio

from mlip_muon import Auto
from mlip_muon.optim.structure.atomic_numbers import elements_of
from mlip_muon.trainers import sevennet
from mlip_muon.trainers.sevennet_model import trained_elements
from tests.conftest import ROOT
from tests.trainers.conftest import drifts
from tests.trainers.other_zero import ZEROS, closing, errors, molecules

AFRESH = {"reset_optimizer": True, "reset_scheduler": True, "reset_epoch": True}


@pytest.fixture
def launch(tmp_path, monkeypatch, capsys):
    """It trains a tiny model in the folder `name`, and returns what was said."""
    monkeypatch.chdir(tmp_path)

    def launch(name, frames, *words, model=(), train=(), data=()):
        config = yaml.safe_load((ROOT / "examples/sevennet.yaml").read_text())
        config["model"] = {"chemical_species": "Auto", "cutoff": 2.5, "channel": 4, "lmax": 0}
        config["model"] |= {"num_convolution_layer": 1, "weight_nn_hidden_neurons": [8]}
        del config["train"]["continue"]
        ase.io.write(f"{name}.xyz", frames)
        config["data"] = {"batch_size": 3, "load_trainset_path": [f"{name}.xyz"], **dict(data)}
        config["train"] |= {"epoch": 2, **dict(train)}
        config["model"] |= dict(model)
        (tmp_path / "input.yaml").write_text(yaml.safe_dump(config))
        monkeypatch.setattr("sys.argv", ["mlip-muon-sevenn", "input.yaml", "-w", name, *words])
        # SevenNet's one configuration and one log outlive a run.
        monkeypatch.setattr("sevenn.main.sevenn.global_config", {"version": "0.13.0"})
        monkeypatch.setattr("sevenn.logger.Singleton._instances", {})
        sevennet.main()
        return capsys.readouterr().err

    return launch


def start(path, **options):
    return {"continue": {"checkpoint": path, **options}}


@pytest.mark.parametrize("model", [{}, {"train_shift_scale": True}], ids=["fixed", "trainable"])
def test_the_zero_of_energy_changes_nothing_but_the_stored_shifts(launch, model):
    launch("base", molecules(6))  # with one shift for all elements
    tuning = start("base/checkpoint_2.pth", **AFRESH) | {"per_epoch": 5}
    (first, same), (_, other) = (
        closing(launch(name, frames, train=tuning, model=model), frames)[:2]
        for name, frames in (("same", molecules(6)), ("other", molecules(6, ZEROS)))
    )
    assert other == pytest.approx(same, rel=0.01, abs=0.5) and other[0] < first[0]


def test_a_resumed_run_keeps_its_shifts_and_names_the_best_checkpoint(launch):
    frames, data = molecules(6), {"load_validset_path": ["base.xyz"]}
    launch("base", frames)
    printed = launch("more", frames, data=data, train=start("base/checkpoint_2.pth") | {"epoch": 3})
    assert "6 validation frames" in printed and "more/checkpoint_best.pth" in printed
    closing(printed, frames)
    before, after = (
        torch.load(x, weights_only=False)["model_state_dict"]["rescale_atomic_energy.shift"]
        for x in ("base/checkpoint_2.pth", "more/checkpoint_3.pth")
    )
    assert after.equal(before)
    assert "nothing is trained" in launch("done", frames, train=start("base/checkpoint_2.pth"))


def test_each_modality_has_its_own_zero(launch):
    from sevenn.calculator import SevenNetCalculator

    def run(name, zeros, **train):
        ase.io.write(f"{name}_b.xyz", molecules(6, zeros))
        files = {"a": f"{name}.xyz", "b": f"{name}_b.xyz"}
        paths = [{"data_modality": k, "file_list": [{"file": x}]} for k, x in files.items()]
        model = {"use_modal_node_embedding": True}
        data = {"load_trainset_path": paths, "use_modal_wise_shift": True}
        launch(name, molecules(6), model=model, data=data, train={"use_modality": True, **train})

    run("base", None)
    run("tuned", ZEROS, **start("base/checkpoint_2.pth", **AFRESH))
    for modal, zeros in ("a", None), ("b", ZEROS):
        calculator = SevenNetCalculator("tuned/checkpoint_2.pth", modal=modal)
        assert errors(calculator, molecules(6, zeros))[1] < 200


def test_a_model_of_all_elements_can_be_kept(launch):
    from sevenn.util import load_checkpoint

    frames, model = molecules(6), {"chemical_species": "univ", "cutoff": 4.0}
    launch("base", frames, model=model, data={"shift": "elemwise_reference_energies"})
    base = load_checkpoint("base/checkpoint_2.pth").build_model()
    assert len(elements_of(base)) == 119 and elements_of(base)[1:] == tuple(range(1, 119))
    assert "periodic table" in str(Auto(base).plan)
    assert trained_elements(base) == [1, 6, 8]
    launch("one_shift", frames, model=model)
    for name in "base", "one_shift":
        tuning = start(f"{name}/checkpoint_2.pth", **AFRESH)
        assert drifts(launch(f"kept_{name}", frames, "--keep", model=model, train=tuning))
        saved = torch.load(f"kept_{name}/checkpoint_2.pth", weights_only=False)
        held = jsonio.decode(saved["optimizer_state_dict"]["param_groups"][0]["keep"]["structures"])
        numbers = {z for atoms in held for z in atoms.numbers}
        assert 0 not in numbers and (numbers <= {1, 6, 8}) == (name == "base")


def test_it_says_the_plan_in_one_line_and_on_request_whole(launch, monkeypatch):
    short = launch("short", molecules(3), train={"epoch": 1})
    monkeypatch.setenv("MLIP_MUON_DEBUG", "1")
    whole = launch("whole", molecules(3), train={"epoch": 1})
    assert [x.count("mlip-muon-sevenn: Auto found") for x in (short, whole)] == [1, 1]
    assert [x.count("mlip-muon-sevenn: The plan of Auto") for x in (short, whole)] == [0, 1]
    assert ["Share of the weights" in x for x in (short, whole)] == [False, True]


def test_the_multiplier_peaks_at_one_under_a_schedule_of_small_factors(launch):
    schedule = {"start_factor": 0.02, "end_factor": 0.01, "total_iters": 1}
    launch("base", molecules(3), train={"scheduler": "linearlr", "scheduler_param": schedule})
    saved = (torch.load(f"base/checkpoint_{k}.pth", weights_only=False) for k in (1, 2))
    rates = [x["optimizer_state_dict"]["param_groups"][0]["rate_in_use"] for x in saved]
    assert rates == pytest.approx([1, 0.5])
